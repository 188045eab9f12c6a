//! How the chart's uninstall waits for a DaemonSet, which Helm does not do for a hook.

use std::time::Duration;

use anyhow::{Context, Result};
use kube::api::ListParams;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::clients::operator::{Collection, Operator};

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

fn unfinished(daemon_set: &Value, pods: &[Value]) -> Vec<String> {
    let mut nodes = Vec::new();
    let mut placed = 0;
    // Those of an earlier try may still be going.
    let current = pods
        .iter()
        .filter(|pod| pod["metadata"]["deletionTimestamp"].is_null());
    for pod in current {
        let Some(node) = pod["spec"]["nodeName"].as_str() else {
            continue;
        };
        placed += 1;
        if let Some(why) = why_unfinished(&pod["status"]) {
            nodes.push(format!("{node}: {why}"));
        }
    }
    let status = &daemon_set["status"];
    let wanted = status["desiredNumberScheduled"].as_u64().unwrap_or(0);
    if status["observedGeneration"].is_null() {
        nodes.push("all, since the DaemonSet has made no pod yet".into());
    } else if wanted > placed {
        nodes.push(format!("{} that have no pod of it yet", wanted - placed));
    }
    nodes
}

/// Each of these pods has one container, and one init container at most.
fn why_unfinished(status: &Value) -> Option<&str> {
    let containers = ["initContainerStatuses", "containerStatuses"].map(|list| &status[list][0]);
    if containers[1].is_null() {
        return Some("its kubelet has not taken the pod");
    }
    let mut present = containers
        .into_iter()
        .filter(|container| !container.is_null());
    let container = present.find(|container| container["ready"] != true)?;
    let places = [
        "/state/terminated/message",
        "/lastState/terminated/message",
        "/state/waiting/reason",
    ];
    let said = places
        .iter()
        .find_map(|place| container.pointer(place)?.as_str());
    Some(said.unwrap_or("it is still at work").trim())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(node: &str, status: Value) -> Value {
        json!({"spec": {"nodeName": node}, "status": status})
    }

    #[test]
    fn only_a_ready_pod_on_each_node_finishes_it() {
        let set =
            |nodes| json!({"status": {"observedGeneration": 1, "desiredNumberScheduled": nodes}});
        let failed = json!([{"lastState": {"terminated": {"message": "no room\n"}}}]);
        let pods = [
            pod("done", json!({"containerStatuses": [{"ready": true}]})),
            pod("down", json!({})),
            pod(
                "failed",
                json!({"initContainerStatuses": failed, "containerStatuses": [{}]}),
            ),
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
