//! IAM roles for service accounts (IRSA), and EKS Pod Identity.

pub(super) mod partition;
pub(crate) mod plan;

use super::plan::Plan;
use super::{Explainer, Keeper, Keys, Planner, Prerequisites, Sample, Scope, Selector, Trigger};
use crate::model::config;
use crate::model::pod::{OPT_IN, Pod, ServiceAccount};
use crate::providers::mistake::Mistake;

pub(super) struct Aws<'a>(pub &'a config::Aws);

impl Aws<'_> {
    fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.0.annotation_prefix)
    }
}

impl Selector for Aws<'_> {
    fn name(&self) -> &str {
        "aws"
    }

    fn scope(&self) -> Scope {
        if self.0.enabled {
            Scope::Namespaces(self.0.namespaces.clone())
        } else {
            Scope::Off("aws.enabled is false".into())
        }
    }

    fn trigger(&self) -> Trigger {
        Trigger {
            labels: vec![OPT_IN.into()],
            by_account: true,
            opt_out_label: Some(plan::SKIP_LABEL.into()),
            skip_annotation: Some(self.key(plan::SKIP)),
            served_variables: vec![
                plan::TOKEN_VARIABLE.into(),
                plan::AGENT_TOKEN_VARIABLE.into(),
            ],
            served_label: Some(plan::POD_IDENTITY_LABEL.into()),
            ..Trigger::default()
        }
    }
}

impl Planner for Aws<'_> {
    fn passes_over(&self, pod: &Pod) -> Option<String> {
        plan::passes_over(pod, self.0)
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

impl Keeper for Aws<'_> {}

impl Explainer for Aws<'_> {
    fn samples(&self) -> Vec<Sample> {
        let nobody = "arn:aws:iam::000000000000:role/bookend-self-test";
        vec![Sample {
            title: "an AWS token",
            labels: [(plan::SKIP_LABEL.into(), "true".into())].into(),
            account_annotations: [(self.key(plan::ROLE), nobody.into())].into(),
            token_variable: plan::TOKEN_VARIABLE,
            ..Sample::default()
        }]
    }

    fn keys(&self) -> Keys {
        let on_pod = [plan::EXPIRATION, plan::SKIP];
        let on_account = [plan::ROLE, plan::AUDIENCE, plan::REGIONAL, plan::EXPIRATION];
        let mut account_annotations = Vec::from(on_account.map(|name| self.key(name)));
        account_annotations.push(plan::POD_IDENTITY.into());
        Keys {
            pod_labels: vec![plan::SKIP_LABEL.into(), plan::POD_IDENTITY_LABEL.into()],
            pod_annotations: on_pod.map(|name| self.key(name)).into(),
            account_annotations,
            own_prefixes: &[],
            optional_variables: &plan::REGION_VARIABLES,
        }
    }
}

impl Prerequisites for Aws<'_> {
    fn audience(&self) -> Option<&str> {
        Some(&self.0.audience)
    }
}
