//! Google Cloud's workload identity federation, from a cluster in another cloud.

mod plan;

use super::plan::{Grant, Plan};
use super::{
    Description, Explainer, Keeper, Keys, Planner, Prerequisites, Scope, Selector, Trigger,
};
use crate::model::config::{self, Config};
use crate::model::pod::{OPT_IN, Pod, ServiceAccount};
use crate::providers::mistake::Mistake;

pub(super) struct Gcp<'a>(pub &'a config::Gcp);

impl Selector for Gcp<'_> {
    fn name(&self) -> &str {
        "gcp"
    }

    fn scope(&self) -> Scope {
        if self.0.enabled {
            Scope::Namespaces(self.0.namespaces.clone())
        } else {
            Scope::Off("gcp.enabled is false".into())
        }
    }

    fn is_listed(&self) -> bool {
        self.0.enabled
    }

    fn trigger(&self) -> Trigger {
        Trigger {
            labels: vec![OPT_IN.into()],
            by_account: true,
            skip_annotation: Some(plan::SKIP.into()),
            served_variables: vec![plan::CREDENTIALS_VARIABLE.into()],
            ..Trigger::default()
        }
    }
}

impl Planner for Gcp<'_> {
    fn passes_over(&self, pod: &Pod) -> Option<String> {
        pod.volume(plan::VOLUME)
            .map(|_| "the webhook has served this pod".into())
    }

    fn needs_account(&self, _: &Pod) -> bool {
        true
    }

    fn plan(&self, pod: &Pod, account: &ServiceAccount) -> Result<Plan, Mistake> {
        Ok(plan::plan(pod, account, self.0)?)
    }

    fn set_aside_webhook(&self, pod: &mut Pod) -> bool {
        plan::set_aside_webhook(pod)
    }
}

impl Keeper for Gcp<'_> {}

impl Explainer for Gcp<'_> {
    fn keys(&self) -> Keys {
        let on_account = [
            plan::PROVIDER,
            plan::EMAIL,
            plan::AUDIENCE,
            plan::EXPIRATION,
            plan::MODE,
        ];
        Keys {
            pod_annotations: [plan::EXPIRATION, plan::SKIP].map(String::from).into(),
            account_annotations: on_account.map(String::from).into(),
            ..Keys::default()
        }
    }

    fn describe(&self, _: &Grant) -> Description {
        let files = plan::CREDENTIALS_FILES.into_iter().chain([plan::BOTO_FILE]);
        Description {
            files: files.map(String::from).collect(),
            ..Description::default()
        }
    }

    fn assume_on(&self, _: &Pod, account: &ServiceAccount, config: &mut Config) {
        let keys = [plan::PROVIDER, plan::EMAIL];
        config.gcp.enabled = keys.iter().any(|key| account.annotation(key).is_some());
    }
}

impl Prerequisites for Gcp<'_> {
    fn audience(&self) -> Option<&str> {
        Some(&self.0.audience)
    }
}
