//! Installs Bookend with Helm, as a user would.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::api::{self, Pod};
use crate::pod::with;
use crate::{command, daemon, image, node, root, run, until};

pub const NAMESPACE: &str = "bookend";

/// Runs `helm upgrade --install` with the AKS preset, since the node is laid out as one, and `more` on top.
pub fn apply(more: Value) {
    try_apply(more).unwrap();
}

pub fn try_apply(more: Value) -> anyhow::Result<String> {
    try_apply_from(&root().join("daemonset/chart"), more)
}

pub fn try_apply_from(chart: &Path, more: Value) -> anyhow::Result<String> {
    let (repository, tag) = image::BOOKEND.split_once(':').unwrap();
    let config = daemon::config(json!({"mode": "enforce", "aws": {"enabled": true}}));
    let values = json!({
        "image": {"repository": repository, "tag": tag},
        "config": config,
        "caBundle": fs::read_to_string(node::CA).unwrap(),
        "nodeSetup": {"enabled": true, "gate": true, "restartCommand": node::RESTART_CONTAINERD, "spread": "1s"},
        "log": {"format": "json", "file": true},
    });
    let file = format!("{}/values.json", node::FOLDER);
    let mut values = with(values, more);
    for section in ["aws", "azure", "vault"] {
        let ca_file = values.pointer_mut(&format!("/config/{section}/caFile"));
        if let Some(ca_file) = ca_file.filter(|file| *file == node::CA) {
            *ca_file = "/etc/bookend/ca.crt".into();
        }
    }
    fs::write(&file, values.to_string()).unwrap();
    let line = format!("helm upgrade --install bookend -n {NAMESPACE} --create-namespace");
    run(&mut command(
        &line,
        &[&chart, &"-f", &chart.join("values-aks.yaml"), &"-f", &file],
    ))
}

/// Waits until the DaemonSet's one pod is of its newest version and is Ready, and gives it.
pub fn rolled_out() -> Pod {
    rolled_out_on(1).remove(0)
}

/// The same, in a cluster of so many nodes.
pub fn rolled_out_on(nodes: usize) -> Vec<Pod> {
    until("the DaemonSet to be Ready", || {
        let set = api::get(&format!(
            "/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets/bookend"
        ))?;
        let status = &set["status"];
        let done = status["observedGeneration"] == set["metadata"]["generation"]
            && status["updatedNumberScheduled"] == nodes
            && status["numberReady"] == nodes;
        let pods = daemons();
        (done && pods.len() == nodes && pods.iter().all(is_ready))
            .then(|| pods.iter().map(Pod::of).collect())
    })
}

pub fn daemons() -> Vec<Value> {
    api::items(&format!(
        "/api/v1/namespaces/{NAMESPACE}/pods?labelSelector=app.kubernetes.io/name=bookend"
    ))
}

pub fn is_ready(daemon: &Value) -> bool {
    api::container_status(daemon, "bookend")["ready"] == true
}
