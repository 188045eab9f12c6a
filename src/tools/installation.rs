//! Bookend as the chart has installed it in a cluster: its configuration, and its daemons.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use anyhow::{Context, Result, bail};
use kube::api::ListParams;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::clients::operator::{Collection, Operator, Output};
use crate::model::config::{self, Config};
use crate::model::pod::{OWN_POD, Pod};
use crate::model::status::{ANONYMOUS_STATUS_PATH, Status};
use crate::model::text;

/// The name of the chart's ConfigMap, and of the daemon's container.
const NAME: &str = "bookend";
pub(super) const NODES_AT_ONCE: usize = 64;

#[derive(Clone, Copy)]
pub(crate) struct Installation<'a> {
    pub operator: &'a Operator,
    pub namespace: &'a str,
}

/// One of the DaemonSet's pods.
pub(crate) struct Daemon {
    pub pod: String,
    pub node: String,
    /// Why it cannot be asked, if it cannot.
    pub absence: Option<String>,
    pub image: String,
    pub capabilities: Vec<String>,
    metrics_port: Option<u16>,
}

impl Daemon {
    fn of(pod: Pod) -> Self {
        let status = pod
            .status
            .container_statuses
            .iter()
            .find(|status| status.name == NAME);
        let waiting = status.and_then(|status| status.state.waiting.as_ref());
        let absence = match waiting {
            Some(waiting) => Some(format!("its container is waiting: {}", waiting.reason)),
            None if pod.status.phase != "Running" => {
                Some(format!("its pod is {}", pod.status.phase))
            }
            None => None,
        };
        let container = pod.container(NAME).cloned().unwrap_or_default();
        let mut arguments = container.args.iter();
        let address = arguments.find_map(|argument| argument.strip_prefix("--metrics-address="));
        let address = address.and_then(|address| address.parse::<SocketAddr>().ok());
        let capabilities = container.security_context.capabilities.unwrap_or_default();
        Self {
            image: container.image,
            capabilities: capabilities.add,
            metrics_port: address.map(|address| address.port()),
            pod: pod.metadata.name,
            node: pod.spec.node_name,
            absence,
        }
    }
}

pub(super) fn parse_config(file: &str) -> Result<Config> {
    let read = config::parse_tolerantly(file.as_bytes())
        .context("the cluster's configuration of Bookend needs correcting")?;
    Ok(read.config)
}

impl Installation<'_> {
    /// `None` if there is no Bookend, or if the user may not read its configuration.
    pub(super) async fn config_file(self) -> Result<Option<String>> {
        let config_maps = Collection::core("configmaps", Some(self.namespace));
        let map: Option<Value> = self.operator.get_if_allowed(config_maps, NAME).await?;
        Ok(map.and_then(|map| map["data"]["config.yaml"].as_str().map(String::from)))
    }

    /// The same, read.
    pub(crate) async fn config(self) -> Result<Option<Config>> {
        let file = self.config_file().await?;
        file.as_deref().map(parse_config).transpose()
    }

    /// Those on one node, or on all. Where an upgrade has two on a node, one that can be asked comes first.
    pub(crate) async fn daemons(self, node: Option<&str>) -> Result<Vec<Daemon>> {
        let mut parameters =
            ListParams::default().labels(&format!("{OWN_POD}=true,app.kubernetes.io/name={NAME}"));
        if let Some(node) = node {
            parameters = parameters.fields(&format!("spec.nodeName={node}"));
        }
        let mut pages = self
            .operator
            .list(Collection::core("pods", Some(self.namespace)), parameters);
        let mut daemons = Vec::new();
        while let Some(page) = pages.next::<Pod>().await? {
            daemons.extend(page.items.into_iter().map(Daemon::of));
        }
        daemons.sort_by_key(|daemon| daemon.absence.is_some());
        Ok(daemons)
    }

    /// By the node's name.
    pub(super) async fn daemon_of_each_node(self) -> Result<BTreeMap<String, Daemon>> {
        let mut daemons = BTreeMap::new();
        for daemon in self.daemons(None).await? {
            daemons.entry(daemon.node.clone()).or_insert(daemon);
        }
        Ok(daemons)
    }

    /// Runs `bookend` with these arguments beside the daemon, and gives what it printed.
    pub(crate) async fn run(self, daemon: &Daemon, arguments: &[&str]) -> Result<String> {
        if let Some(why) = &daemon.absence {
            bail!("{why}");
        }
        let command = [&["/bookend"], arguments].concat();
        let Output { stdout, stderr } = self
            .operator
            .exec(self.namespace, &daemon.pod, NAME, &command)
            .await?;
        if stdout.is_empty() {
            return Err(NoOutput(stderr).into());
        }
        Ok(stdout)
    }

    pub(crate) async fn status<T: DeserializeOwned>(self, daemon: &Daemon) -> Result<T> {
        let json = self.run(daemon, &["status", "-o", "json"]).await?;
        serde_json::from_str(&json).context("cannot read the daemon's answer")
    }

    /// It needs `pods/proxy` and no `pods/exec`, and names no pod.
    pub(super) async fn anonymous_status(self, daemon: &Daemon) -> Result<Status> {
        let port = daemon
            .metrics_port
            .context("it has no metrics port, and you may not use pods/exec")?;
        self.operator
            .get_through_proxy(self.namespace, &daemon.pod, port, ANONYMOUS_STATUS_PATH)
            .await
    }
}

/// A command printed nothing but this, on its standard error.
#[derive(Debug)]
pub(crate) struct NoOutput(String);

impl std::fmt::Display for NoOutput {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "it printed only {}", text::quote(self.0.trim()))
    }
}

impl std::error::Error for NoOutput {}
