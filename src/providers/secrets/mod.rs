//! The clouds' own secrets: Secrets Manager, Parameter Store and Key Vault.
//!
//! There are two providers, one for variables and one for files. `reference` reads one value, `access` says as whom and
//! where a pod's secrets are read, and `plan` reads the pod. These are pure. `worker` makes the calls, with a module for each
//! store, and `root` gives it tokens and writes the files.

mod access;
#[cfg(node)]
mod messages;
mod plan;
pub(crate) mod reference;
#[cfg(node)]
mod root;
#[cfg(test)]
mod tests;
#[cfg(node)]
mod worker;

#[cfg(node)]
use {
    super::keep::Assignment, super::wall::worker::WorkerTask, crate::model::rehearsal::Rehearsal,
    anyhow::Result, futures_util::future::BoxFuture, std::convert::Infallible,
};

use self::plan::{Files, Variables};
use super::mistake::Mistake;
use super::plan::{Grant, Plan};
use super::{
    Change, Description, Explainer, Keeper, Keys, Planner, Prerequisites, Scope, Selector, Trigger,
};
use crate::model::config::defined::{SECRET_FILES_PATH, SECRETS_NAMES};
use crate::model::config::{Config, Namespaces};
use crate::model::pod::references::{
    SECRET_ENV, SECRET_FILE, SECRET_REFRESH, SECRET_SKIP, mentions_key_vault,
};
use crate::model::pod::{Container, Pod, ServiceAccount, Syntax};

const VARIABLES: &str = SECRETS_NAMES[0];
const FILES: &str = SECRETS_NAMES[1];
const STORE: &str = "the cloud";

/// It has every namespace that either cloud has. A plan refuses a reference to a cloud that leaves its pod out.
fn scope(config: &Config) -> Scope {
    let aws = &config.aws.namespaces;
    let azure = &config.azure.namespaces;
    Scope::Namespaces(
        match (config.aws.secrets.enabled, config.azure.secrets.enabled) {
            (false, false) => {
                return Scope::Off(
                    "aws.secrets.enabled and azure.secrets.enabled are false".into(),
                );
            }
            (true, false) => aws.clone(),
            (false, true) => azure.clone(),
            (true, true) => {
                let mut exclude = aws.exclude.clone();
                exclude.retain(|pattern| azure.exclude.contains(pattern));
                let include = [&aws.include[..], &azure.include].concat();
                Namespaces { include, exclude }
            }
        },
    )
}

fn section(config: &Config) -> &'static str {
    match config.aws.secrets.enabled {
        true => "aws",
        false => "azure",
    }
}

fn is_asked(provider: &impl Selector, pod: &Pod) -> bool {
    let trigger = provider.trigger();
    trigger.is_asked_by(&pod.metadata.labels, &pod.metadata.annotations)
}

fn turn_on(config: &mut Config) {
    config.aws.secrets.enabled = true;
    config.azure.secrets.enabled = true;
    if config.azure.tenant_id.is_empty() {
        config.azure.tenant_id = "(azure.tenantId)".into();
    }
}

pub(super) struct SecretVariables<'a>(pub &'a Config);

impl Selector for SecretVariables<'_> {
    fn name(&self) -> &str {
        VARIABLES
    }

    fn scope(&self) -> Scope {
        scope(self.0)
    }

    fn is_listed(&self) -> bool {
        self.0.has_cloud_secrets()
    }

    fn trigger(&self) -> Trigger {
        Trigger {
            annotations: vec![SECRET_ENV.into()],
            skip_annotation: Some(SECRET_SKIP.into()),
            ..Trigger::default()
        }
    }
}

impl Planner for SecretVariables<'_> {
    fn section(&self) -> &str {
        section(self.0)
    }

    fn passes_over(&self, pod: &Pod) -> Option<String> {
        let why = || format!("the pod lacks the annotation {SECRET_ENV}: \"true\"");
        (!is_asked(self, pod)).then(why)
    }

    fn needs_account(&self, _: &Pod) -> bool {
        true
    }

    fn plan(&self, pod: &Pod, account: &ServiceAccount) -> Result<Plan, Mistake> {
        Ok(plan::variables(pod, account, self.0)?)
    }
}

impl Keeper for SecretVariables<'_> {
    #[cfg(node)]
    fn keep<'a>(&'a self, work: Assignment<'a>) -> BoxFuture<'a, Infallible> {
        Box::pin(root::variables::keep(work))
    }

    #[cfg(node)]
    fn work<'a>(&'a self, task: WorkerTask<'a>) -> BoxFuture<'a, Result<Infallible>> {
        Box::pin(worker::variables::work(task))
    }

    #[cfg(node)]
    fn rehearse<'a>(&'a self, work: Assignment<'a>) -> BoxFuture<'a, Rehearsal> {
        Box::pin(root::rehearsal::of_variables(work))
    }

    #[cfg(node)]
    fn work_at_rehearsal<'a>(&'a self, task: WorkerTask<'a>) -> BoxFuture<'a, Result<Rehearsal>> {
        Box::pin(worker::rehearsal::of_variables(task))
    }
}

impl Explainer for SecretVariables<'_> {
    fn keys(&self) -> Keys {
        Keys {
            pod_annotations: vec![SECRET_ENV.into(), SECRET_SKIP.into()],
            ..Keys::default()
        }
    }

    fn describe(&self, grant: &Grant) -> Description {
        let settings = Variables::of(grant);
        Description {
            login_audiences: settings
                .iter()
                .flat_map(|known| known.access.audiences())
                .collect(),
            store: Some(STORE),
            ..Description::default()
        }
    }

    /// Many apps take an ARN and read the secret themselves. None takes App Service's syntax.
    fn faults(&self, pod: &Pod) -> Vec<Change> {
        if is_asked(self, pod) {
            return Vec::new();
        }
        let warning = |container: &Container| {
            let mut references = container.references(Syntax::Cloud).into_iter();
            let (name, _) = references.find(|(_, value)| mentions_key_vault(value))?;
            Some(Change::for_reference(
                &container.name,
                &name,
                "Key Vault",
                SECRET_ENV,
            ))
        };
        pod.all_containers().filter_map(warning).collect()
    }

    fn assume_on(&self, pod: &Pod, _: &ServiceAccount, config: &mut Config) {
        if is_asked(self, pod) {
            turn_on(config);
        }
    }
}

impl Prerequisites for SecretVariables<'_> {}

pub(super) struct SecretFiles<'a>(pub &'a Config);

impl Selector for SecretFiles<'_> {
    fn name(&self) -> &str {
        FILES
    }

    fn scope(&self) -> Scope {
        scope(self.0)
    }

    fn is_listed(&self) -> bool {
        self.0.has_cloud_secrets()
    }

    fn trigger(&self) -> Trigger {
        Trigger {
            annotation_prefix: Some(SECRET_FILE.into()),
            skip_annotation: Some(SECRET_SKIP.into()),
            ..Trigger::default()
        }
    }
}

impl Planner for SecretFiles<'_> {
    fn section(&self) -> &str {
        section(self.0)
    }

    fn passes_over(&self, pod: &Pod) -> Option<String> {
        (!is_asked(self, pod)).then(|| format!("the pod has no annotation {SECRET_FILE}NAME"))
    }

    fn needs_account(&self, _: &Pod) -> bool {
        true
    }

    fn plan(&self, pod: &Pod, account: &ServiceAccount) -> Result<Plan, Mistake> {
        Ok(plan::files(pod, account, self.0)?)
    }
}

impl Keeper for SecretFiles<'_> {
    #[cfg(node)]
    fn keep<'a>(&'a self, work: Assignment<'a>) -> BoxFuture<'a, Infallible> {
        Box::pin(root::files::keep(work))
    }

    #[cfg(node)]
    fn work<'a>(&'a self, task: WorkerTask<'a>) -> BoxFuture<'a, Result<Infallible>> {
        Box::pin(worker::files::work(task))
    }

    #[cfg(node)]
    fn rehearse<'a>(&'a self, work: Assignment<'a>) -> BoxFuture<'a, Rehearsal> {
        Box::pin(root::rehearsal::of_files(work))
    }

    #[cfg(node)]
    fn work_at_rehearsal<'a>(&'a self, task: WorkerTask<'a>) -> BoxFuture<'a, Result<Rehearsal>> {
        Box::pin(worker::rehearsal::of_files(task))
    }
}

impl Explainer for SecretFiles<'_> {
    fn keys(&self) -> Keys {
        Keys {
            pod_annotations: vec![format!("{SECRET_FILE}*"), SECRET_REFRESH.into()],
            ..Keys::default()
        }
    }

    fn describe(&self, grant: &Grant) -> Description {
        let Some(settings) = Files::of(grant) else {
            return Description::default();
        };
        let names = settings.references.keys();
        Description {
            files: names
                .map(|name| format!("{SECRET_FILES_PATH}/{name}"))
                .collect(),
            login_audiences: settings.access.audiences().collect(),
            store: Some(STORE),
            ..Description::default()
        }
    }

    fn warnings(&self, pod: &Pod) -> Vec<String> {
        let is_idle = pod.annotation(SECRET_REFRESH).is_some() && !is_asked(self, pod);
        let warning = || {
            format!(
                "{SECRET_REFRESH} is only for files: a running container's variables cannot change"
            )
        };
        Vec::from_iter(is_idle.then(warning))
    }

    fn assume_on(&self, pod: &Pod, _: &ServiceAccount, config: &mut Config) {
        if is_asked(self, pod) {
            turn_on(config);
        }
    }
}

impl Prerequisites for SecretFiles<'_> {}
