//! What a pod's Vault annotations ask for.

mod connection;
mod files;
mod login;

use std::time::Duration;

pub(super) use self::connection::{
    LISTENER_PORT, annotated_tls, apply_tls, listed_auth_path, listener,
};
pub(crate) use self::connection::{allowed_address, allowed_auth_path, note_on_certificate};
pub(crate) use self::login::{Login, logs_in_with};
use super::annotations::{Annotations, INJECT, PREFIX};
use super::command;
use super::paths::clean;
use super::secrets::{Secrets, VOLUME};
use super::setup::Setup;
use super::template;
use super::view::{CONFIGS, View};
use crate::model::config;
use crate::model::pod::{Pod, ProjectedToken};
use crate::model::{limits, text};
use crate::providers::mistake::Mistake;
use crate::providers::plan::{Grant, Injection, Mount, Plan};

const USUAL_FOLDER: &str = "/vault/secrets";
/// OpenBao's manual names this folder, and its injector uses the usual one. Containers get the same files in both.
const OPENBAO_FOLDER: &str = "/openbao/secrets";

/// `cloud_tokens` are those that the clouds' webhooks would have mounted in the agent, each with its whole path.
pub(crate) fn plan(
    pod: &Pod,
    config: &config::Vault,
    cloud_tokens: &[ProjectedToken],
) -> Result<Plan, Mistake> {
    let annotations = Annotations(pod);
    if !annotations.is_on("agent-inject")? {
        return Ok(Plan::Nothing(format!(
            "the pod lacks the annotation {INJECT}: \"true\""
        )));
    }
    if super::injector::has_served(pod) {
        return Ok(Plan::Nothing("the injector has served this pod".into()));
    }
    if ["kube-system", "kube-public"].contains(&pod.metadata.namespace.as_str()) {
        return Err(format!(
            "{INJECT}: as with the injector, pods in {} get no secrets",
            pod.metadata.namespace
        )
        .into());
    }
    let setup = setup(annotations, config, cloud_tokens)?;
    let mut grant = Grant {
        reason: format!(
            "the pod has the annotation {}",
            annotations.key("agent-inject")
        ),
        notes: annotations.notes(),
        ..Grant::default()
    };
    let templates = setup.secrets.files.iter().map(|file| &file.template);
    grant
        .notes
        .extend(templates.flat_map(template::unset_variables).take(8));
    grant.notes.extend(note_on_certificate(&setup, config));
    grant.notes.extend(command::note(&setup, pod));
    mount(annotations, &setup.secrets, &mut grant)?;
    setup.store_in(&mut grant)?;
    Ok(Plan::Grant(grant.into()))
}

fn setup(
    annotations: Annotations<'_>,
    config: &config::Vault,
    cloud_tokens: &[ProjectedToken],
) -> Result<Setup, Mistake> {
    let pod = annotations.0;
    let target = connection::target(annotations, config)?;
    annotations.check_login()?;
    let mut setup = Setup::plain(Secrets::new(target, config));
    let secrets = &mut setup.secrets;
    secrets
        .folders
        .push(folder(annotations, "secret-volume-path")?.unwrap_or_else(|| USUAL_FOLDER.into()));
    secrets.owner = owner(annotations, config)?;
    secrets.once = annotations.is_on("agent-pre-populate-only")?;
    secrets.revoke_after = revoke_after(annotations, config)?.filter(|_| !secrets.once);
    setup.agent.proxy = connection::proxy(annotations, config, &secrets.target)?;
    setup.agent.cloud_tokens = cloud_tokens.into();

    if annotations.text("agent-configmap")?.is_some() {
        files::add_folders(annotations, &mut setup.secrets)?;
        setup.agent.config_files = config_files(annotations)?;
    } else {
        from_annotations(annotations, config, &mut setup)?;
        setup.agent.cloud_tokens.clear();
    }
    let view = View {
        pod,
        secrets: &setup.secrets,
    };
    for path in setup.agent.paths() {
        view.locate(path)
            .map_err(|why| why.within(key_with_value(annotations, path)))?;
    }
    Ok(setup)
}

/// What `agent-configmap` would otherwise say.
fn from_annotations(
    annotations: Annotations<'_>,
    config: &config::Vault,
    setup: &mut Setup,
) -> Result<(), Mistake> {
    let pod = annotations.0;
    let secrets = &mut setup.secrets;
    secrets.auth_path = connection::auth_path(annotations, config)?;
    secrets.write_token = annotations.is_on("agent-inject-token")?;
    let interval = annotations.duration("template-static-secret-render-interval")?;
    if let Some(interval) = interval.filter(|interval| !interval.is_zero()) {
        secrets.interval = interval.max(limits::VAULT_INTERVAL);
    }
    let threshold =
        annotations.parsed("template-lease-renewal-threshold", "from 0 to 1", fraction)?;
    secrets.threshold = threshold
        .filter(|share| *share > 0.0)
        .unwrap_or(secrets.threshold);

    let login = Login::annotated(annotations, config)?;
    let mut tls = annotated_tls(annotations)?;
    login.add_certificate_to(&mut tls);
    login.apply(pod, setup)?;
    apply_tls(tls, pod, config, setup)?;
    files::add_files(annotations, config, setup)?;
    setup.agent.listener = connection::annotated_listener(annotations, setup)?;
    Ok(())
}

/// The init container would read the first, and the sidecar the second.
fn config_files(annotations: Annotations<'_>) -> Result<Vec<String>, String> {
    let has_init = annotations.flag("agent-pre-populate")?.unwrap_or(true);
    let has_sidecar = !annotations.is_on("agent-pre-populate-only")? || !has_init;
    let files = [(has_init, "config-init.hcl"), (has_sidecar, "config.hcl")].into_iter();
    Ok(files
        .filter(|(is_read, _)| *is_read)
        .map(|(_, name)| format!("{CONFIGS}/{name}"))
        .collect())
}

/// The annotation that a path came from.
fn key_with_value(annotations: Annotations<'_>, path: &str) -> String {
    let found = annotations
        .all()
        .find(|(_, value)| value.trim().trim_end_matches('/') == path.trim_end_matches('/'));
    annotations.key(found.map_or("agent-configmap", |(name, _)| name))
}

pub(super) fn fraction(value: &str) -> Option<f64> {
    value
        .parse()
        .ok()
        .filter(|share| (0.0..=1.0).contains(share))
}

fn revoke_after(
    annotations: Annotations<'_>,
    config: &config::Vault,
) -> Result<Option<Duration>, String> {
    let revokes = annotations
        .flag("agent-revoke-on-shutdown")?
        .unwrap_or(config.revoke_on_shutdown);
    let grace = annotations
        .duration("agent-revoke-grace")?
        .unwrap_or(Duration::from_secs(5));
    Ok(revokes.then_some(grace.min(Duration::from_secs(300))))
}

/// The user and the group that the agent would have run as, and so would have owned the files.
fn owner(annotations: Annotations<'_>, config: &config::Vault) -> Result<(u32, u32), String> {
    let spec = &annotations.0.spec;
    let pod = &spec.security_context;
    let id = |name| {
        annotations.parsed(name, "a number", |value| {
            value
                .parse::<u32>()
                .ok()
                .filter(|id| *id <= i32::MAX as u32)
        })
    };
    if !annotations
        .flag("agent-set-security-context")?
        .unwrap_or(config.set_security_context)
    {
        // The runtime gives the group 0 to a user that the image does not know.
        let group = pod
            .fs_group
            .or(pod.run_as_group)
            .or(pod.run_as_user.map(|_| 0));
        return Ok((
            pod.run_as_user.unwrap_or(config.run_as_user),
            group.unwrap_or(config.run_as_group),
        ));
    }
    let user = if annotations
        .flag("agent-run-as-same-user")?
        .unwrap_or(config.run_as_same_user)
    {
        let first = spec
            .containers
            .first()
            .and_then(|container| container.security_context.run_as_user);
        first.filter(|user| *user != 0).ok_or_else(|| {
            format!("{PREFIX}agent-run-as-same-user needs a runAsUser other than 0 on the first container")
        })?
    } else {
        id("agent-run-as-user")?.unwrap_or(config.run_as_user)
    };
    Ok((
        user,
        pod.fs_group
            .or(id("agent-run-as-group")?)
            .unwrap_or(config.run_as_group),
    ))
}

fn folder(annotations: Annotations<'_>, name: &str) -> Result<Option<String>, String> {
    let usable = |path: &String| {
        !["proc", "sys", "dev"].contains(&path.split('/').next().unwrap_or_default())
    };
    let read = |value: &str| Some(format!("/{}", clean(value).filter(usable)?));
    annotations.parsed(
        name,
        "a folder other than /, /proc, /sys and /dev, with no ..",
        read,
    )
}

fn mount(annotations: Annotations<'_>, spec: &Secrets, grant: &mut Grant) -> Result<(), String> {
    const LIST: &str = "agent-inject-containers";
    let pod = annotations.0;
    let wait = annotations.flag("agent-pre-populate")?.unwrap_or(true);
    let init_first = annotations.is_on("agent-init-first")?;
    let listed = annotations
        .raw(LIST)
        .map(text::names)
        .or(annotations.is_blank(LIST).then(Vec::new));
    if listed.as_ref().is_some_and(Vec::is_empty) {
        grant.notes.push(format!(
            "{PREFIX}{LIST} is empty, so no regular container gets the secrets"
        ));
    }
    for name in listed
        .iter()
        .flatten()
        .filter(|name| pod.container(name).is_none())
        .take(8)
    {
        grant.notes.push(format!(
            "{PREFIX}{LIST} names {}, which is no container of this pod",
            text::quote(name)
        ));
    }
    for (index, container) in pod.all_containers().enumerate().take(limits::CONTAINERS) {
        let name = container.name.clone();
        let init = index < pod.spec.init_containers.len();
        if init && !wait {
            grant.passed_over.insert(
                name,
                format!("it is an init container, and {PREFIX}agent-pre-populate is false"),
            );
        } else if !init
            && listed
                .as_ref()
                .is_some_and(|names| !names.contains(&name.as_str()))
        {
            grant
                .passed_over
                .insert(name, format!("it is not in {PREFIX}{LIST}"));
        } else if let Some(at) = spec.folders.iter().find(|at| container.mounts_at(at)) {
            return Err(format!(
                "{name} has a mount of its own at {at}; remove it, or set {PREFIX}secret-volume-path"
            ));
        } else {
            let mount = |(i, at): (usize, &String)| Mount {
                destination: at.clone(),
                source: format!("{VOLUME}/{i}"),
                writable: true,
            };
            let mut mounts: Vec<_> = spec.folders.iter().enumerate().map(mount).collect();
            if annotations.is_for_openbao()
                && spec.folders[0] == USUAL_FOLDER
                && !container.mounts_at(OPENBAO_FOLDER)
            {
                mounts.push(mount((0, &OPENBAO_FOLDER.into())));
            }
            let injection = Injection {
                mounts,
                early: !wait || (init && !init_first),
                ..Injection::default()
            };
            grant.containers.insert(name, injection);
        }
    }
    Ok(())
}

#[cfg(test)]
pub(super) mod tests;
