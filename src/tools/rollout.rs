//! How the chart's uninstall waits for a DaemonSet, which Helm does not do for a hook.

use std::time::Duration;

use anyhow::{Context, Result};
use kube::api::ListParams;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::clients::operator::{Collection, Operator};
use crate::model::pod::Pod;

const POLL: Duration = Duration::from_secs(1);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Waits until each node's pod is Ready, prints the nodes whose pods are not, and says whether there are none.
///
/// With no way to the API server it waits for the whole time, and does not stand in the uninstall's way.
pub(crate) async fn wait(daemon_set: &str, limit: Duration) -> bool {
    let began = Instant::now();
    let mut known = None;
    loop {
        let found = unfinished_now(daemon_set).await;
        let is_over = began.elapsed() >= limit;
        match found {
            Ok(nodes) if nodes.is_empty() => {
                println!("{daemon_set} has done its work on every node");
                return true;
            }
            Ok(nodes) => known = Some(nodes),
            Err(error) if is_over && known.is_none() => {
                println!("whether {daemon_set} has reached every node is not known: {error:#}");
                return true;
            }
            Err(_) => {}
        }
        if let Some(nodes) = known.as_ref().filter(|_| is_over) {
            println!("{daemon_set} has not done its work on these nodes:");
            nodes.iter().for_each(|node| println!("  {node}"));
            println!("See Uninstalling, in docs/install.md.");
            return false;
        }
        sleep(POLL).await;
    }
}

async fn unfinished_now(daemon_set: &str) -> Result<Vec<String>> {
    let operator = Operator::in_pod(REQUEST_TIMEOUT)?;
    let namespace = Some(operator.namespace());
    let sets = Collection {
        version: "apps/v1",
        resource: "daemonsets",
        namespace,
    };
    let set: Option<Value> = operator.get(sets, daemon_set).await?;
    let set = set.context("there is no such DaemonSet")?;
    let label = format!("app.kubernetes.io/name={daemon_set}-daemonset");
    let parameters = ListParams::default().labels(&label);
    let pods = operator.list(Collection::core("pods", namespace), parameters);
    Ok(unfinished(&set, &pods.all().await?))
}

fn unfinished(daemon_set: &Value, pods: &[Pod]) -> Vec<String> {
    // Those of an earlier try may still be going.
    let is_current = |pod: &&Pod| pod.metadata.deletion_timestamp.is_none();
    let placed = pods.iter().filter(|pod| !pod.spec.node_name.is_empty());
    let placed = Vec::from_iter(placed.filter(is_current));
    let is_ready = |pod: &Pod| pod.status.container_statuses.iter().any(|one| one.ready);
    let waiting = placed.iter().filter(|pod| !is_ready(pod));
    let mut nodes = Vec::from_iter(waiting.map(|pod| describe(pod)));
    let status = &daemon_set["status"];
    let wanted = status["desiredNumberScheduled"].as_u64().unwrap_or(0);
    let missing = wanted.saturating_sub(placed.len() as u64);
    if status["observedGeneration"].is_null() {
        nodes.push("all, since the DaemonSet has made no pod yet".into());
    } else if missing > 0 {
        nodes.push(format!("{missing} that have no pod of it yet"));
    }
    nodes
}

fn describe(pod: &Pod) -> String {
    let statuses = pod.status.init_container_statuses.iter();
    let mut statuses = statuses.chain(&pod.status.container_statuses);
    let why = match statuses.find(|status| !status.ready) {
        None => "its kubelet has not taken the pod",
        Some(status) => match (&status.state.terminated, &status.state.waiting) {
            (Some(ended), _) => ended.message.trim(),
            (_, Some(waiting)) => &waiting.reason,
            (None, None) => "it is still at work",
        },
    };
    format!("{}: {why}", pod.spec.node_name)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(node: &str, status: Value) -> Pod {
        serde_json::from_value(json!({"spec": {"nodeName": node}, "status": status})).unwrap()
    }

    #[test]
    fn only_a_ready_pod_on_each_node_finishes_it() {
        let set =
            |nodes| json!({"status": {"observedGeneration": 1, "desiredNumberScheduled": nodes}});
        let failed = json!([{"state": {"terminated": {"message": "no room\n"}}}]);
        let pods = [
            pod("done", json!({"containerStatuses": [{"ready": true}]})),
            pod("down", json!({})),
            pod("failed", json!({"initContainerStatuses": failed})),
        ];
        assert!(unfinished(&set(1), &pods[..1]).is_empty());
        assert_eq!(
            unfinished(&set(4), &pods),
            [
                "down: its kubelet has not taken the pod",
                "failed: no room",
                "1 that have no pod of it yet"
            ]
        );
        assert_eq!(unfinished(&json!({}), &[]).len(), 1);
    }
}
