//! Which nodes the off switch has reached. That needs no daemon.

use anyhow::Result;
use kube::api::ListParams;

use super::summary::Summary;
use crate::clients::operator::{Collection, Operator};
use crate::model::off_switch;
use crate::model::pod::Pod;

/// It has one on each node that it is meant for, even one that is down.
pub(super) async fn pods(operator: &Operator) -> Result<Vec<Pod>> {
    let pods = Collection::core("pods", Some(off_switch::NAMESPACE));
    let label = format!("app.kubernetes.io/name={}", off_switch::NAME);
    let list = operator.list(pods, ListParams::default().labels(&label));
    Ok(list.all_if_allowed().await?.unwrap_or_default())
}

pub(super) fn on_node(node: &str, pods: &[Pod], summary: &mut Summary) {
    if pods.is_empty() {
        return;
    }
    let mut own = pods.iter().filter(|pod| pod.spec.node_name == node);
    let is_off = own.any(off_switch::has_switched);
    *summary.switched_off.get_or_insert_default() += usize::from(is_off);
    if !is_off {
        let detail = "its gate may still refuse pods".into();
        summary.add("Nodes that the off switch has not reached", node, detail);
    }
}
