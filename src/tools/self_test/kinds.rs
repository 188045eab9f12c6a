//! The cluster's nodes, by what Bookend depends on: the image, containerd and the processor.

use std::collections::BTreeMap;

use anyhow::Result;
use kube::api::ListParams;
use serde::Deserialize;

use crate::clients::operator::Collection;
use crate::model::nodes::{excluded_kind, unservable_kind};
use crate::model::pod::Meta;
use crate::tools::installation::{Daemon, Installation};

#[derive(Deserialize)]
struct Node {
    metadata: Meta,
    #[serde(default)]
    status: NodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeStatus {
    node_info: System,
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct System {
    os_image: String,
    container_runtime_version: String,
    architecture: String,
}

#[derive(Deserialize)]
struct Condition {
    r#type: String,
    status: String,
}

#[derive(Default)]
pub(super) struct Kind {
    pub nodes: usize,
    /// The runtime's version.
    pub containerd: String,
    /// That of one node that is Ready.
    pub daemon: Option<Daemon>,
    /// The chart keeps Bookend off such nodes.
    pub is_left_out: bool,
}

/// By their names.
pub(super) async fn find(installation: Installation<'_>) -> Result<BTreeMap<String, Kind>> {
    let mut daemons = installation.daemon_of_each_node().await?;
    let mut kinds = BTreeMap::<_, Kind>::new();
    let nodes = Collection::core("nodes", None);
    let mut pages = installation.operator.list(nodes, ListParams::default());
    while let Some(page) = pages.next::<Node>().await? {
        for Node { metadata, status } in page.items {
            let system = status.node_info;
            let runtime = system.container_runtime_version.replace("://", " ");
            let left_out = unservable_kind(&metadata.labels).or(excluded_kind(&metadata.labels));
            let image = left_out.unwrap_or(&system.os_image);
            let name = format!("{image}, {runtime}, {}", system.architecture);
            let kind = kinds.entry(name).or_default();
            kind.nodes += 1;
            kind.containerd = runtime.rsplit(' ').next().unwrap_or_default().into();
            kind.is_left_out = left_out.is_some();
            let mut conditions = status.conditions.iter();
            let is_ready = conditions.any(|one| one.r#type == "Ready" && one.status == "True");
            let daemon = daemons.remove(&metadata.name);
            let daemon = daemon.filter(|daemon| is_ready && daemon.absence.is_none());
            kind.daemon = kind.daemon.take().or(daemon);
        }
    }
    Ok(kinds)
}
