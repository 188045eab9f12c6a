//! A whole provider in one file, built only for tests. Start from a copy of it to add your own.
//!
//! A pod with the label `example.com/token: "true"` gets a token for the audience `example.com`,
//! and a variable that names its file.

use super::plan::{Grant, Injection, Plan, token_mount};
use super::token::TokenFile;
use super::{Explainer, Keeper, Keys, Planner, Prerequisites, Scope, Selector, Trigger};
use crate::model::config::Namespaces;
use crate::model::pod::{Pod, ServiceAccount, is_on};
use crate::providers::mistake::Mistake;

const LABEL: &str = "example.com/token";
const SKIP: &str = "example.com/skip-containers";
const AUDIENCE: &str = "example.com";
const MOUNT: &str = "/var/run/secrets/example.com";

pub(super) struct Example;

impl Selector for Example {
    fn name(&self) -> &str {
        "example"
    }

    fn scope(&self) -> Scope {
        Scope::Namespaces(Namespaces::default())
    }

    fn trigger(&self) -> Trigger {
        Trigger {
            labels: vec![LABEL.into()],
            skip_annotation: Some(SKIP.into()),
            ..Trigger::default()
        }
    }
}

impl Planner for Example {
    fn passes_over(&self, pod: &Pod) -> Option<String> {
        let asks = is_on(&pod.metadata.labels, LABEL);
        (!asks).then(|| format!("the pod lacks the label {LABEL}"))
    }

    fn needs_account(&self, _: &Pod) -> bool {
        false
    }

    fn plan(&self, pod: &Pod, _: &ServiceAccount) -> Result<Plan, Mistake> {
        let mut grant = Grant {
            reason: format!("the pod has the label {LABEL}"),
            token: Some(TokenFile::new(pod, AUDIENCE, 3600, "example/token")),
            ..Grant::default()
        };
        grant.serve(pod, SKIP, |container| Injection {
            env: vec![("EXAMPLE_TOKEN_FILE".into(), format!("{MOUNT}/token"))],
            mounts: token_mount(container, MOUNT, "example")
                .into_iter()
                .collect(),
            ..Injection::default()
        });
        Ok(Plan::Grant(grant.into()))
    }
}

impl Keeper for Example {}

impl Explainer for Example {
    fn keys(&self) -> Keys {
        Keys {
            pod_labels: vec![LABEL.into()],
            pod_annotations: vec![SKIP.into()],
            ..Keys::default()
        }
    }
}

impl Prerequisites for Example {
    fn audience(&self) -> Option<&str> {
        Some(AUDIENCE)
    }
}
