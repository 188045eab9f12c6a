//! Vault secrets as variables, in bank-vaults' syntax.
//!
//! `reference` reads one value. `plan` reads the pod, by `annotations`, `login` and `launcher`. These are pure.
//! `worker` gets the values from a session of the `vault` provider's, and `root` serves its requests.

mod annotations;
mod launcher;
mod login;
pub(super) mod plan;
pub(crate) mod reference;
#[cfg(node)]
mod root;
#[cfg(node)]
mod worker;

#[cfg(node)]
use {
    super::keep::Assignment, super::wall::worker::WorkerTask, crate::model::rehearsal::Rehearsal,
    anyhow::Result, futures_util::future::BoxFuture, std::convert::Infallible,
};

use super::mistake::Mistake;
use super::plan::{Grant, Plan};
use super::vault::template;
use super::{
    Change, Description, Explainer, Keeper, Keys, Planner, Prerequisites, Review, Scope, Selector,
    Trigger,
};
use crate::model::config::Config;
use crate::model::object::{Contents, ObjectKind, ObjectName, Objects};
use crate::model::pod::references::SECRETS_WEBHOOK;
use crate::model::pod::{
    BANK_VAULTS, Container, Pod, ServiceAccount, Syntax, VAULT_ENV, VAULT_ENV_SKIP, is_reference,
};

const NAME: &str = "vault-env";
const SKIP_LABELS: [&str; 2] = [
    "security.banzaicloud.io/mutate",
    "security.bank-vaults.io/mutate",
];

/// The launcher of the webhook that has served the pod, if one has. Its volume has the same name.
fn launcher_in(pod: &Pod) -> Option<&'static str> {
    const OLDER: &str = "vault-env";
    const NEWER: &str = "secret-init";
    if pod.volume(OLDER).is_some() {
        return Some(OLDER);
    }
    // A pod that was written for the older webhook may have a volume of its own with this name.
    let mut mounts = pod
        .all_containers()
        .flat_map(|container| &container.volume_mounts);
    let is_mounted = mounts.any(|mount| {
        mount.name == NEWER && matches!(mount.mount_path.trim_end_matches('/'), "/vault" | "/bao")
    });
    is_mounted.then_some(NEWER)
}

/// Unlike `vault:8200`, such a value can hardly be meant as it stands.
fn is_sound_reference(name: &str, value: &str) -> bool {
    is_reference(value) && reference::parse(name, value).is_ok()
}

pub(super) struct VaultEnv<'a>(pub &'a Config);

impl Selector for VaultEnv<'_> {
    fn name(&self) -> &str {
        NAME
    }

    fn scope(&self) -> Scope {
        if self.0.vault.env.enabled {
            Scope::Namespaces(self.0.vault.namespaces.clone())
        } else {
            Scope::Off("vault.env.enabled is false".into())
        }
    }

    fn is_listed(&self) -> bool {
        self.0.vault.env.enabled
    }

    fn trigger(&self) -> Trigger {
        let annotations = [BANK_VAULTS, SECRETS_WEBHOOK].map(|prefix| format!("{prefix}mutate"));
        let opt_outs = SKIP_LABELS.map(String::from).into_iter().chain(annotations);
        Trigger {
            annotations: vec![VAULT_ENV.into()],
            annotation_prefix: Some(BANK_VAULTS.into()),
            other_prefixes: vec![SECRETS_WEBHOOK.into()],
            prefix_opt_outs: opt_outs.map(|key| (key, "skip".into())).collect(),
            skip_annotation: Some(VAULT_ENV_SKIP.into()),
            served_marker: Some("VAULT_ENV_PASSTHROUGH".into()),
            other_markers: vec!["VAULT_PASSTHROUGH".into(), "BAO_PASSTHROUGH".into()],
            ..Trigger::default()
        }
    }
}

impl Planner for VaultEnv<'_> {
    fn section(&self) -> &str {
        "vault"
    }

    fn passes_over(&self, pod: &Pod) -> Option<String> {
        if launcher_in(pod).is_some() {
            return Some("bank-vaults' webhook has served this pod".into());
        }
        let asks = self
            .trigger()
            .is_asked_by(&pod.metadata.labels, &pod.metadata.annotations);
        (!asks).then(|| format!("the pod lacks the annotation {VAULT_ENV}: \"true\""))
    }

    fn needs_account(&self, _: &Pod) -> bool {
        false
    }

    fn plan(&self, pod: &Pod, _: &ServiceAccount) -> Result<Plan, Mistake> {
        plan::plan(pod, self.0)
    }

    fn set_aside_webhook(&self, pod: &mut Pod) -> bool {
        let Some(launcher) = launcher_in(pod) else {
            return false;
        };
        pod.remove_volumes(|name| name == launcher, &[]);
        pod.remove_containers(&[&format!("copy-{launcher}")]);
        true
    }
}

impl Keeper for VaultEnv<'_> {
    #[cfg(node)]
    fn keep<'a>(&'a self, work: Assignment<'a>) -> BoxFuture<'a, Infallible> {
        Box::pin(root::keep(work))
    }

    #[cfg(node)]
    fn work<'a>(&'a self, task: WorkerTask<'a>) -> BoxFuture<'a, Result<Infallible>> {
        Box::pin(worker::work(task))
    }

    #[cfg(node)]
    fn rehearse<'a>(&'a self, work: Assignment<'a>) -> BoxFuture<'a, Rehearsal> {
        Box::pin(root::rehearse(work, self.0))
    }

    #[cfg(node)]
    fn work_at_rehearsal<'a>(&'a self, task: WorkerTask<'a>) -> BoxFuture<'a, Result<Rehearsal>> {
        Box::pin(worker::rehearsal::work(task))
    }
}

impl Explainer for VaultEnv<'_> {
    fn keys(&self) -> Keys {
        let mut pod_annotations = annotations::known_keys();
        pod_annotations.extend([VAULT_ENV, VAULT_ENV_SKIP].map(String::from));
        Keys {
            pod_labels: SKIP_LABELS.map(String::from).into(),
            pod_annotations,
            own_prefixes: &[BANK_VAULTS, SECRETS_WEBHOOK],
            ..Keys::default()
        }
    }

    fn describe(&self, grant: &Grant) -> Description {
        let own_login = plan::Settings::of(grant).and_then(|settings| settings.own_login);
        Description {
            login_audiences: Vec::from_iter(own_login.map(|login| login.audience)),
            store: Some("Vault"),
            ..Description::default()
        }
    }

    /// The daemon parses no template outside the renderer, so `plan` cannot do this.
    fn review(&self, pod: &Pod, grant: &Grant, _: &Objects) -> Review {
        let mut review = Review::default();
        for (name, value) in pod
            .all_containers()
            .filter(|container| grant.containers.contains_key(&container.name))
            .flat_map(|container| container.references(Syntax::Vault))
        {
            let parts = reference::parse(&name, &value).unwrap_or_default();
            let templates = parts.iter().filter_map(|part| part.template("{}"));
            let faults = templates.filter_map(|template| template::check(&template).err());
            review
                .faults
                .extend(faults.map(|why| Mistake::from(why).within(&name)));
        }
        review
    }

    fn lines_to_ask(&self, pod: &Pod) -> Option<String> {
        self.passes_over(pod)
            .map(|_| format!("metadata: {{annotations: {{{VAULT_ENV}: \"true\"}}}}"))
    }

    /// The webhooks serve a pod that has no annotation at all.
    fn faults(&self, pod: &Pod) -> Vec<Change> {
        let is_skipped = |key: &&str| {
            let label = pod.metadata.labels.get(*key);
            label.is_some_and(|value| value == "skip")
        };
        if pod.may_have_references(Syntax::Vault) || SKIP_LABELS.iter().any(is_skipped) {
            return Vec::new();
        }
        let warning = |container: &Container| {
            let references = container.references(Syntax::Vault);
            let mut all = references.iter();
            let (name, _) = all.find(|(name, value)| is_sound_reference(name, value))?;
            Some(Change::for_reference(
                &container.name,
                name,
                "Vault",
                VAULT_ENV,
            ))
        };
        pod.all_containers().filter_map(warning).collect()
    }

    /// Unless their operator asks, the webhooks leave ConfigMaps alone.
    fn object_warning(&self, name: &ObjectName, contents: &Contents) -> Option<String> {
        let has_reference = |(key, value): (&String, &Vec<u8>)| {
            str::from_utf8(value).is_ok_and(|value| is_sound_reference(key, value))
        };
        let is_rewritten = name.kind == ObjectKind::Secret && contents.iter().any(has_reference);
        is_rewritten.then(|| {
            format!(
                "{name} has a reference to Vault, which Bookend replaces only in the variables of a pod that asks for that; \
                 any other use of it needs bank-vaults' webhook"
            )
        })
    }

    fn object_faults(&self, pod: &Pod, objects: &Objects) -> Vec<Mistake> {
        let is_served = self.0.vault.env.enabled && self.passes_over(pod).is_none();
        let fault = |(name, contents): (&ObjectName, &Contents)| {
            let is_mounted = pod.has_volume_from_secret(&name.name);
            let mut containers = pod.all_containers();
            let is_in_variables = containers.any(|each| each.has_variables_from_secret(&name.name));
            let is_missed = is_mounted || (is_in_variables && !is_served);
            is_missed.then(|| self.object_warning(name, contents))??;
            let why = format!("{name} has a reference to Vault");
            Some(match is_mounted {
                true => {
                    Mistake::needs_webhook(format!("{why}, and Bookend replaces none in a volume;"))
                }
                false => format!(
                    "{why}; to have it replaced, annotate the pod with {VAULT_ENV}: \"true\""
                )
                .into(),
            })
        };
        objects.iter().filter_map(fault).collect()
    }

    fn assume_on(&self, pod: &Pod, _: &ServiceAccount, config: &mut Config) {
        config.vault.env.enabled = self.passes_over(pod).is_none()
            || launcher_in(pod).is_some()
            || !self.warnings(pod).is_empty();
        let annotations = annotations::Annotations::of(pod).ok();
        let named = annotations.and_then(|all| pod.annotation(&all.key("vault-addr")));
        config
            .vault
            .allowed_addresses
            .extend(named.and_then(|address| address.trim().parse().ok()));
    }
}

impl Prerequisites for VaultEnv<'_> {}
