//! Whether anything keeps a new node's first pods from starting before Bookend does.

use anyhow::Result;
use serde::de::IgnoredAny;

use super::summary::Summary;
use crate::clients::operator::{Collection, Operator};
use crate::model::checkup::{self, CheckResult};
use crate::model::pod::{Pairs, is_on};

/// The chart's NodeReadinessRule has this name, and selects the nodes that have this label.
const RULE: &str = "bookend";
const LABEL: &str = "bookend.dev/wait-for-daemon";
const WARNING: &str = "new nodes: a pod can start before Bookend, since neither a start-up taint nor user data \
                       with the gate shows; see docs/new-nodes.md";

pub(super) async fn has_readiness_rule(operator: &Operator) -> Result<bool> {
    let rules = Collection {
        version: "readiness.node.x-k8s.io/v1alpha1",
        resource: "nodereadinessrules",
        namespace: None,
    };
    let rule: Option<IgnoredAny> = operator.get_if_allowed(rules, RULE).await?;
    Ok(rule.is_some())
}

pub(super) fn asks_for_taint(node_labels: &Pairs) -> bool {
    is_on(node_labels, LABEL)
}

/// The next node of a pool joins as this one did.
pub(super) fn warn_if_unguarded(has_taint: bool, report: &[CheckResult], summary: &mut Summary) {
    let has_user_data = report.iter().any(|found| found.check == checkup::USER_DATA);
    if !has_taint && !has_user_data {
        *summary.warnings.entry(WARNING.into()).or_default() += 1;
    }
}
