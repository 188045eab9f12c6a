//! Stands in for a provider that is no longer in the configuration. It takes no new pods, and keeps the files of those
//! whose plans are stored.

use super::mistake::Mistake;
use super::plan::Plan;
use super::{Explainer, Keeper, Keys, Planner, Prerequisites, Scope, Selector, Trigger};
use crate::model::pod::{Pod, ServiceAccount};

const WHY: &str = "it is no longer in the configuration";

pub(super) struct Removed(pub String);

impl Selector for Removed {
    fn name(&self) -> &str {
        &self.0
    }

    fn scope(&self) -> Scope {
        Scope::Off(WHY.into())
    }

    fn trigger(&self) -> Trigger {
        Trigger::default()
    }
}

impl Planner for Removed {
    fn passes_over(&self, _: &Pod) -> Option<String> {
        Some(WHY.into())
    }

    fn needs_account(&self, _: &Pod) -> bool {
        false
    }

    fn plan(&self, _: &Pod, _: &ServiceAccount) -> Result<Plan, Mistake> {
        Ok(Plan::Nothing(WHY.into()))
    }
}

impl Keeper for Removed {}

impl Explainer for Removed {
    fn keys(&self) -> Keys {
        Keys::default()
    }
}

impl Prerequisites for Removed {}
