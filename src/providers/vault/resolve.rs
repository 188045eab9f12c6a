//! Finds a Vault inside the cluster by its Service name.
//!
//! Bookend uses the host's DNS, so that it depends on no pod. A node may read Services, so this asks the API server
//! for the Service's address and needs no cluster DNS either.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use serde_json::Value;
use tokio::time::Instant;

use crate::clients::cluster::Cluster;
use crate::model::config::Address;
use crate::providers::names::Names;

const CACHE_TIME: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(super) struct Resolver {
    cluster: Arc<Cluster>,
    names: Names,
    known: Arc<Mutex<HashMap<String, (IpAddr, Instant)>>>,
    /// A pod's `tls-server-name`, and the host that it stands for.
    alias: Option<(String, String)>,
}

impl Resolver {
    pub(super) fn new(cluster: Arc<Cluster>) -> Self {
        Self {
            cluster,
            names: Names::default(),
            known: Arc::default(),
            alias: None,
        }
    }

    /// A resolver in which `name` leads to the host of `address`, and is never looked up itself.
    pub(super) fn with_alias(&self, name: Option<&str>, address: &Address) -> Self {
        let name = name.and_then(|name| url::Host::parse(name).ok());
        let host = address
            .url()
            .host_str()
            .unwrap_or_default()
            .trim_matches(['[', ']']);
        Self {
            alias: name.map(|name| (name.to_string(), host.into())),
            ..self.clone()
        }
    }

    async fn cluster_ip(&self, host: &str, name: &str, namespace: &str) -> Result<IpAddr> {
        let last = self.known.lock().get(host).copied();
        if let Some((ip, _)) = last.filter(|(_, at)| at.elapsed() < CACHE_TIME) {
            return Ok(ip);
        }
        let read = async {
            let path = ["api", "v1", "namespaces", namespace, "services", name];
            let service: Value =
                tokio::time::timeout(Duration::from_secs(2), self.cluster.get(&path)).await??;
            service["spec"]["clusterIP"]
                .as_str()
                .and_then(|ip| ip.parse().ok())
                .context("it has no cluster IP")
        };
        // While the API server is away, the last address will do.
        let ip = read.await.or_else(|error| {
            last.map(|(ip, _)| ip)
                .with_context(|| format!("cannot find the Service {namespace}/{name}: {error:#}"))
        })?;
        self.known.lock().insert(host.into(), (ip, Instant::now()));
        Ok(ip)
    }

    async fn lookup(&self, host: &str) -> Result<Vec<SocketAddr>> {
        let host = match &self.alias {
            Some((name, real)) if name == host => real,
            _ => host,
        };
        // Only with `.svc`. Were `vault.corp` tried as a Service too, whoever can name a namespace `corp` could stand
        // in for that host whenever DNS fails.
        let [name, namespace, "svc", ..] = host.split('.').collect::<Vec<_>>()[..] else {
            return self.names.by_dns(host).await;
        };
        let this = self.clone();
        let [whole, name, namespace] = [host, name, namespace].map(String::from);
        let by_service = async move {
            let ip = this.cluster_ip(&whole, &name, &namespace).await?;
            Ok(vec![SocketAddr::new(ip, 0)])
        };
        self.names.by(host, by_service).await
    }
}

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let this = self.clone();
        Box::pin(
            async move { Ok(Box::new(this.lookup(name.as_str()).await?.into_iter()) as Addrs) },
        )
    }
}
