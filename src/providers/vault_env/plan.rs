//! What a pod asks of the provider of variables, and which of its containers are served. Pure.

use serde::{Deserialize, Serialize};

use super::annotations::Annotations;
use super::launcher::Launcher;
use super::{login, reference};
use crate::model::config::Config;
use crate::model::pod::{Container, Pod, ServiceAccount, Syntax, VAULT_ENV, VAULT_ENV_SKIP};
use crate::model::{limits, text};
use crate::providers::mistake::Mistake;
use crate::providers::plan::{AtStart, Grant, Injection, Mount, Plan, checked};
use crate::providers::questions::Question;
use crate::providers::references::{
    Rules, has_reference_in_env, question_in_spec, unskipped, without_env_from,
};
use crate::providers::vault::plan::note_on_certificate;
use crate::providers::vault::secrets::Secrets;
use crate::providers::vault::setup::Setup;
use crate::providers::vault::template::Call;
use crate::providers::{Provider, vault};

const DETAIL: &str = "vaultEnv";

/// With one of these, bank-vaults' launcher would not use the pod's own token, or would revoke the one from Vault.
const OTHER_LOGINS: [&str; 9] = [
    "VAULT_TOKEN",
    "VAULT_TOKEN_FILE",
    "VAULT_JWT_FILE",
    "KUBERNETES_SERVICE_ACCOUNT_TOKEN",
    "VAULT_REVOKE_TOKEN",
    "BAO_TOKEN",
    "BAO_TOKEN_FILE",
    "BAO_JWT_FILE",
    "BAO_REVOKE_TOKEN",
];
/// With one of these, it would stay as the program's parent, or start the program late.
const OTHER_STARTS: [&str; 4] = [
    "VAULT_ENV_DAEMON",
    "VAULT_ENV_DELAY",
    "SECRET_INIT_DAEMON",
    "SECRET_INIT_DELAY",
];

#[derive(Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Settings {
    /// `None` if the pod's files have a session that will do.
    pub own_login: Option<Secrets>,
    pub ignores_missing: bool,
    /// Each key of these secrets becomes a variable.
    pub from_paths: Vec<Call>,
    pub is_for_bao: bool,
    /// The login's namespace, if a container's own would have counted.
    pub open_namespace: Option<String>,
    /// Containers whose variables all come from their `env` or their image, in a pod with others.
    pub without_env_from: Vec<String>,
    pub(super) launcher: Launcher,
}

impl Settings {
    pub(super) fn of(grant: &Grant) -> Option<Self> {
        grant.detail(DETAIL)
    }

    fn has_paths_for(&self, container: &Container) -> bool {
        let mut names = self.path_variables().iter();
        !self.from_paths.is_empty() || names.any(|name| container.sets(name))
    }

    fn path_variables(&self) -> &'static [&'static str] {
        if self.is_for_bao {
            &["BAO_FROM_PATH"]
        } else {
            &["VAULT_FROM_PATH", "VAULT_ENV_FROM_PATH"]
        }
    }

    /// The variable by which this start asks for whole secrets, and its value.
    fn own_paths<'q>(&self, question: &'q Question) -> Option<(&'static str, &'q str)> {
        let mut names = self.path_variables().iter();
        names.find_map(|name| Some((*name, question.setting(name)?)))
    }

    /// The secrets of which this start gets every key. The pod's annotation wins over the container's variable.
    pub(super) fn paths_for(&self, question: &Question) -> Result<Vec<Call>, String> {
        let own = self.own_paths(question);
        match own.filter(|_| self.from_paths.is_empty()) {
            Some((name, list)) => read_paths(name, checked(name, list)?),
            None => Ok(self.from_paths.clone()),
        }
    }

    /// The login is made before the runtime shows a variable that comes from an object or from the image.
    pub(super) fn check_namespace(&self, question: &Question) -> Result<(), String> {
        let variable = login::namespace_variable(self.is_for_bao);
        match self.open_namespace.as_ref().zip(question.setting(variable)) {
            Some((of_login, own)) if of_login.trim_matches('/') != own.trim_matches('/') => {
                Err(format!(
                    "its {variable} is not the namespace of the pod's login; write the same value in the env of each container, or in the pod's annotation"
                ))
            }
            _ => Ok(()),
        }
    }

    /// What `explain` shows. Any container may turn out to have references, from an object or from its image.
    fn injection(&self, container: &Container, login: &Secrets) -> Injection {
        let has_paths = self.has_paths_for(container);
        let mut variables = container.references(Syntax::Vault);
        let mut mounts = Vec::new();
        if has_paths || !variables.is_empty() {
            let mut references = variables.iter();
            let token = references.find(|(name, value)| reference::is_token(name, value));
            let token = token.map(|(name, _)| name.as_str());
            variables.extend(self.launcher.variables(container, &login.target, token));
            mounts = self.launcher.mounts(container);
        }
        Injection {
            env: variables.into_iter().collect(),
            mounts,
            at_start: Some(match has_paths {
                true => AtStart::Always,
                false => AtStart::WithReferences,
            }),
            ..Injection::default()
        }
    }
}

impl Rules for Settings {
    fn first_start(&self, container: &Container) -> Option<Question> {
        let question = question_in_spec(Syntax::Vault, container);
        (!question.references.is_empty() || self.has_paths_for(container)).then_some(question)
    }

    fn serves(&self, container: &Container, question: &Question) -> bool {
        let asks = !question.references.is_empty() || self.own_paths(question).is_some();
        has_reference_in_env(container, question)
            || (asks && !self.without_env_from.contains(&container.name))
            || self.has_paths_for(container)
    }

    fn wants_whole_secrets(&self, question: &Question) -> bool {
        !self.from_paths.is_empty() || self.own_paths(question).is_some()
    }

    fn may_add(&self, name: &str) -> bool {
        self.launcher.may_set(name)
    }

    fn mounts(&self, container: &Container) -> Vec<Mount> {
        self.launcher.mounts(container)
    }
}

pub(super) fn plan(pod: &Pod, config: &Config) -> Result<Plan, Mistake> {
    let mut grant = Grant {
        reason: reason(pod)?,
        ..Grant::default()
    };
    let annotations = Annotations::of(pod)?;
    annotations.refuse_unsupported()?;
    let containers = unskipped(pod, VAULT_ENV_SKIP);
    let mut settings = Settings {
        ignores_missing: annotations.is_true("vault-ignore-missing-secrets"),
        from_paths: from_paths(annotations)?,
        is_for_bao: annotations.is_for_bao,
        without_env_from: without_env_from(pod, &containers),
        ..Settings::default()
    };
    let starts = first_starts(&settings, &containers)?;
    let login = settle_login(&mut settings, annotations, &starts, &containers, config)?;

    grant.serve(pod, VAULT_ENV_SKIP, |container| {
        settings.injection(container, &login)
    });
    grant
        .notes
        .extend(containers.into_iter().flat_map(unread_settings));
    grant.notes.extend(long_timeout(annotations));
    if let Some(login) = &settings.own_login {
        let note = note_on_certificate(&Setup::plain(login.clone()), &config.vault);
        grant.notes.extend(note);
    }
    grant.set_detail(DETAIL, &settings)?;
    Ok(Plan::Grant(grant.into()))
}

fn reason(pod: &Pod) -> Result<String, String> {
    match pod.annotation(VAULT_ENV) {
        None => Ok("the pod has one of bank-vaults' annotations".into()),
        Some(value) if text::boolean(value).is_none() => Err(format!(
            "{VAULT_ENV} is {}, and must be true or false",
            text::quote(value)
        )),
        Some(_) => Ok(format!("the pod has the annotation {VAULT_ENV}")),
    }
}

/// The starts that may turn out to have references: of the containers with `envFrom`, or else of all. A sidecar's own
/// namespace must not become that of an app which has its references in `envFrom`.
fn likely_starts(containers: &[&Container]) -> Vec<Question> {
    let has_env_from = |container: &Container| !container.env_from.is_empty();
    let has_any = containers.iter().copied().any(has_env_from);
    let all = containers.iter().copied();
    let likely = all.filter(|container| !has_any || has_env_from(container));
    likely
        .map(|container| question_in_spec(Syntax::Vault, container))
        .collect()
}

/// It fails for a mistake in one of them.
fn first_starts(settings: &Settings, containers: &[&Container]) -> Result<Vec<Question>, Mistake> {
    let starts: Vec<_> = containers
        .iter()
        .filter_map(|container| settings.first_start(container))
        .collect();
    for start in &starts {
        let fault = |why: Mistake| why.within(&start.container);
        settings.paths_for(start).map_err(|why| fault(why.into()))?;
        for (name, value) in &start.references {
            reference::parse(name, value).map_err(fault)?;
        }
    }
    Ok(starts)
}

/// Completes the settings with all that depends on the login. Gives that login, whether it is their own or the files'.
fn settle_login(
    settings: &mut Settings,
    annotations: Annotations<'_>,
    starts: &[Question],
    containers: &[&Container],
    whole: &Config,
) -> Result<Secrets, String> {
    let config = &whole.vault;
    let files = files_of(annotations.pod, whole).map(|setup| setup.secrets);
    let kept_fresh = files.as_ref().filter(|secrets| !secrets.once);
    let is_open = login::is_namespace_left_to_containers(annotations, config)?;
    let namespace = match is_open {
        true => login::namespace_of_containers(annotations, starts, &likely_starts(containers))?,
        false => None,
    };
    settings.own_login = login::own_login(annotations, kept_fresh, namespace.as_deref(), config)?;
    let login = settings.own_login.as_ref().or(kept_fresh).cloned();
    let login = login.ok_or("the pod has no login")?;
    let folders = files.map(|secrets| secrets.folders).unwrap_or_default();
    settings.open_namespace = is_open.then(|| login.target.namespace.clone());
    settings.launcher = Launcher::new(annotations, &login, &folders, config)?;
    Ok(login)
}

/// Warns of the launcher's settings among a container's own variables. The program itself may be what they are for, so they
/// refuse no pod.
fn unread_settings(container: &Container) -> Vec<String> {
    let references = container.references(Syntax::Vault);
    if references.is_empty() {
        return Vec::new();
    }
    let note = |names: &[&str], instead: &str| {
        let is_set = |name: &&&str| container.sets(name) && !references.contains_key(**name);
        let name = names.iter().find(is_set)?;
        Some(format!(
            "{} sets {name}, which Bookend does not read: {instead}",
            container.name
        ))
    };
    let notes = [
        note(&OTHER_LOGINS, "it logs in as the pod"),
        note(&OTHER_STARTS, "it never delays or ends the program"),
    ];
    notes.into_iter().flatten().collect()
}

/// A shorter one needs no warning. It would only make the launcher fail sooner, and Bookend tries again.
fn long_timeout(annotations: Annotations<'_>) -> Option<String> {
    let key = annotations.key("vault-client-timeout");
    let timeout = text::duration(annotations.pod.annotation(&key)?).ok()?;
    let usual = limits::VAULT_USUAL_CALL_TIME;
    (timeout > usual).then(|| {
        format!(
            "{key} is only passed on: Bookend gives a call {} s, and then tries again",
            usual.as_secs()
        )
    })
}

fn from_paths(annotations: Annotations<'_>) -> Result<Vec<Call>, String> {
    const NAME: &str = "vault-env-from-path";
    let list = annotations.get(NAME)?.unwrap_or_default();
    read_paths(&annotations.key(NAME), list)
}

fn read_paths(key: &str, list: &str) -> Result<Vec<Call>, String> {
    let read = |item: &str| match item.split_once('#') {
        Some((path, version)) => reference::read(path, Some(version)),
        None => reference::read(item, None),
    };
    let paths = list.split(',').map(str::trim);
    let calls: Result<_, _> = paths.filter(|path| !path.is_empty()).map(read).collect();
    calls.map_err(|why| format!("{key}: {why}"))
}

/// What the pod asks of the provider of files.
pub(super) fn files_of(pod: &Pod, config: &Config) -> Option<Setup> {
    let provider: &dyn Provider = &vault::Vault(config);
    let plan = provider.plan_for(pod, &ServiceAccount::default());
    Setup::of(plan.grant()?)
}

#[cfg(test)]
mod tests;
