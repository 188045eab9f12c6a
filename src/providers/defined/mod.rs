//! An identity that the operator defines: a token, variables and small files, filled in from the ServiceAccount.

mod plan;

use super::plan::{Grant, Plan};
use super::{
    Description, Explainer, Keeper, Keys, Planner, Prerequisites, Scope, Selector, Trigger,
};
use crate::model::config::defined::{Definition, EXPIRATION, SKIP, TOKEN};
use crate::model::pod::{OPT_IN, Pod, ServiceAccount};
use crate::providers::mistake::Mistake;

pub(super) struct Defined<'a>(pub &'a Definition);

impl Defined<'_> {
    fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.0.prefix)
    }
}

impl Selector for Defined<'_> {
    fn name(&self) -> &str {
        &self.0.name
    }

    fn scope(&self) -> Scope {
        Scope::Namespaces(self.0.namespaces.clone())
    }

    fn trigger(&self) -> Trigger {
        let names_token =
            |value: &str| value == format!("${{{TOKEN}}}") || value == self.0.token.path;
        let served = self.0.env.iter().filter(|(_, value)| names_token(value));
        Trigger {
            labels: vec![OPT_IN.into()],
            by_account: true,
            skip_annotation: Some(self.key(SKIP)),
            served_variables: served.map(|(name, _)| name.clone()).collect(),
            ..Trigger::default()
        }
    }
}

impl Planner for Defined<'_> {
    fn passes_over(&self, pod: &Pod) -> Option<String> {
        let volume = pod.volume(self.0.unless_volume.as_ref()?)?;
        Some(format!(
            "the pod has the volume {}, so a webhook has served it",
            volume.name
        ))
    }

    fn needs_account(&self, _: &Pod) -> bool {
        true
    }

    fn plan(&self, pod: &Pod, account: &ServiceAccount) -> Result<Plan, Mistake> {
        Ok(plan::plan(self, pod, account)?)
    }

    fn set_aside_webhook(&self, pod: &mut Pod) -> bool {
        let variables: Vec<_> = self.0.env.keys().map(String::as_str).collect();
        pod.remove_volumes(
            |name| self.0.unless_volume.as_deref() == Some(name),
            &variables,
        )
    }
}

impl Keeper for Defined<'_> {}

impl Explainer for Defined<'_> {
    fn keys(&self) -> Keys {
        let on_account = self.0.values.keys().map(String::as_str).chain([EXPIRATION]);
        Keys {
            pod_annotations: vec![self.key(SKIP), self.key(EXPIRATION)],
            account_annotations: on_account.map(|name| self.key(name)).collect(),
            ..Keys::default()
        }
    }

    fn describe(&self, _: &Grant) -> Description {
        Description {
            files: self.0.files.keys().cloned().collect(),
            ..Description::default()
        }
    }
}

impl Prerequisites for Defined<'_> {
    fn audience(&self) -> Option<&str> {
        Some(&self.0.token.audience)
    }
}
