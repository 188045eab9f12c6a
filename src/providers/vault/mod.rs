//! Vault secrets from the injector's annotations, with no agent.
//!
//! `plan` reads the annotations into a `setup`, and `config_map` adds the agent's own configuration. Every path in that
//! is one in the `view`. All of these are pure. On a node, `root` is the half in the core and `worker` the half behind the
//! wall, and `messages` is all that passes between them. `renderer` runs `template` in a confined child.

pub(crate) mod annotations;
mod certificate;
mod command;
mod config_map;
pub(crate) mod hcl;
mod injector;
#[cfg(node)]
pub(crate) mod messages;
pub(crate) mod paths;
pub(crate) mod plan;
#[cfg(node)]
pub(crate) mod renderer;
mod review;
#[cfg(node)]
pub(crate) mod root;
pub(crate) mod secrets;
pub(crate) mod setup;
pub(crate) mod template;
mod view;
#[cfg(node)]
pub(crate) mod worker;

#[cfg(node)]
use {
    super::keep::Assignment,
    super::wall::worker::WorkerTask,
    super::{Check, Services},
    crate::host::store::Folder,
    crate::model::rehearsal::Rehearsal,
    futures_util::future::BoxFuture,
    std::convert::Infallible,
};

use anyhow::Result;

use self::annotations::{Annotations, KNOWN, PREFIXES};
use self::setup::{Method, Setup};
use super::mistake::Mistake;
use super::plan::{Grant, Plan};
use super::{
    Change, Description, Explainer, Keeper, Keys, Planner, Prerequisites, Review, Scope, Selector,
    Trigger, aws, azure,
};
use crate::model::config::Config;
use crate::model::object::Objects;
use crate::model::pod::{COMMAND_CONTAINER, Pod, ProjectedToken, ServiceAccount};

const NAME: &str = "vault";

/// It has the whole configuration, because a pod may log in with the token of one of the clouds.
pub(super) struct Vault<'a>(pub &'a Config);

#[cfg(test)]
pub(super) fn secrets_of(grant: &Grant) -> Option<secrets::Secrets> {
    Setup::of(grant).map(|setup| setup.secrets)
}

impl Vault<'_> {
    /// The tokens that the clouds' webhooks would have mounted in the agent, though no volume shows them.
    fn cloud_tokens(&self, account: &ServiceAccount) -> Result<Vec<ProjectedToken>, String> {
        let token = |path, audience: &str| ProjectedToken {
            path,
            audience: audience.into(),
        };
        let aws_audience = aws::plan::audience(account, &self.0.aws)?;
        let mut tokens = vec![token(aws::plan::token_file(&self.0.aws), aws_audience)];
        tokens.extend(azure::plan::token_files().map(|path| token(path, &self.0.azure.audience)));
        Ok(tokens)
    }
}

impl Selector for Vault<'_> {
    fn name(&self) -> &str {
        NAME
    }

    fn scope(&self) -> Scope {
        match self.0.vault.address {
            Some(_) => Scope::Namespaces(self.0.vault.namespaces.clone()),
            None => Scope::Off("vault.address is not set".into()),
        }
    }

    fn trigger(&self) -> Trigger {
        Trigger {
            annotations: PREFIXES
                .map(|prefix| format!("{prefix}agent-inject"))
                .into(),
            served_annotations: injector::STATUSES
                .map(|key| (key.into(), "injected".into()))
                .into(),
            ..Trigger::default()
        }
    }
}

impl Planner for Vault<'_> {
    /// `plan` says why, since an annotation that cannot be read has to refuse the pod.
    fn passes_over(&self, _: &Pod) -> Option<String> {
        None
    }

    /// The account can name another audience for the IRSA token.
    fn needs_account(&self, pod: &Pod) -> bool {
        plan::logs_in_with(pod, &aws::plan::token_file(&self.0.aws))
    }

    fn plan(&self, pod: &Pod, account: &ServiceAccount) -> Result<Plan, Mistake> {
        let no_account = ServiceAccount::default();
        let account = if self.needs_account(pod) {
            account
        } else {
            &no_account
        };
        plan::plan(pod, &self.0.vault, &self.cloud_tokens(account)?)
    }

    fn changes(&self, pod: &Pod, grant: &Grant) -> Vec<Change> {
        let mut changes = injector::orphaned_mounts(pod);
        changes.extend(
            Setup::of(grant)
                .iter()
                .flat_map(|setup| review::changes(setup, pod, &self.0.vault)),
        );
        changes
    }

    fn set_aside_webhook(&self, pod: &mut Pod) -> bool {
        injector::set_aside(pod)
    }
}

impl Keeper for Vault<'_> {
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
        Box::pin(root::rehearsal::of_files(work))
    }

    #[cfg(node)]
    fn work_at_rehearsal<'a>(&'a self, task: WorkerTask<'a>) -> BoxFuture<'a, Result<Rehearsal>> {
        Box::pin(worker::rehearse_files(task))
    }

    /// For a listener, but not where the agent has files to read: an init container may have to write them first. And for
    /// secrets that are rendered once, since a new sandbox needs new ones.
    fn sets_up_sandbox(&self, grant: &Grant) -> bool {
        Setup::of(grant).is_some_and(|setup| {
            let listens_first = setup.agent.listener.is_some() && setup.agent.paths().is_empty();
            listens_first || setup.secrets.once
        })
    }

    #[cfg(node)]
    fn clear<'a>(
        &'a self,
        services: &'a Services,
        folder: &'a Folder,
        pod_name: &'a str,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(root::clear_away(services, folder, pod_name))
    }
}

impl Explainer for Vault<'_> {
    fn keys(&self) -> Keys {
        let with_prefix = |prefix| {
            KNOWN
                .split_whitespace()
                .map(move |name| format!("{prefix}{name}"))
        };
        let annotations = PREFIXES.into_iter().flat_map(with_prefix);
        Keys {
            pod_annotations: annotations.chain([COMMAND_CONTAINER.into()]).collect(),
            own_prefixes: &PREFIXES,
            ..Keys::default()
        }
    }

    fn describe(&self, grant: &Grant) -> Description {
        let Some(setup) = Setup::of(grant) else {
            return Description::default();
        };
        Description {
            files: setup.file_paths(),
            store: Some("Vault"),
            endpoint: setup
                .agent
                .listener
                .map(|listener| format!("127.0.0.1:{}", listener.port)),
            login_audiences: Vec::from_iter(
                (setup.agent.method == Method::ServiceAccount).then_some(setup.secrets.audience),
            ),
        }
    }

    fn review(&self, pod: &Pod, grant: &Grant, objects: &Objects) -> Review {
        let review = |setup| review::review(&setup, pod, &self.0.vault, objects);
        Setup::of(grant).map(review).unwrap_or_default()
    }

    fn assume_on(&self, pod: &Pod, _: &ServiceAccount, config: &mut Config) {
        let named = Annotations(pod)
            .raw("service")
            .and_then(|address| address.parse().ok());
        config.vault.allowed_proxies.extend(
            Annotations(pod)
                .raw("proxy-address")
                .and_then(|address| address.parse().ok()),
        );
        config.vault.address = named.or("https://vault.invalid".parse().ok());
    }
}

impl Prerequisites for Vault<'_> {
    #[cfg(node)]
    fn check<'a>(&'a self, services: &'a Services) -> Option<Check<'a>> {
        Some(Check {
            title: "Vault",
            result: Box::pin(root::check_server(services)),
        })
    }
}
