//! Finds the addresses of the operator's servers, for a worker that has no files to find a resolver in.
//!
//! Bookend uses the host's DNS, so that it depends on no pod. A node may read Services, so for a Service's name this asks
//! the API server, and needs no cluster DNS either.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::clients::cluster::Cluster;
use crate::providers::names::Names;

const CACHE_TIME: Duration = Duration::from_secs(60);
const SERVICE_READ_TIME: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct Servers {
    cluster: Option<Arc<Cluster>>,
    names: Names,
    services: Arc<Mutex<HashMap<String, (IpAddr, Instant)>>>,
}

impl Servers {
    pub(crate) fn new(cluster: Option<Arc<Cluster>>) -> Self {
        Self {
            cluster,
            names: Names::default(),
            services: Arc::default(),
        }
    }

    pub(crate) async fn look_up(&self, host: &str) -> Result<Vec<SocketAddr>> {
        self.names.by(host, self.clone().ask(host.into())).await
    }

    async fn ask(self, host: String) -> Result<Vec<SocketAddr>> {
        // Only with `.svc`. Were `vault.corp` tried as a Service too, whoever can name a namespace `corp` could stand
        // in for that host whenever DNS fails.
        let parts: Vec<_> = host.split('.').collect();
        let ([name, namespace, "svc", ..], Some(cluster)) = (&parts[..], &self.cluster) else {
            return ask_dns(host).await;
        };
        let last = self.services.lock().get(&host).copied();
        if let Some((ip, _)) = last.filter(|(_, at)| at.elapsed() < CACHE_TIME) {
            return Ok(vec![SocketAddr::new(ip, 0)]);
        }
        // While the API server is away, the last address will do.
        let ip = cluster_ip(cluster, namespace, name)
            .await
            .or_else(|error| {
                last.map(|(ip, _)| ip).with_context(|| {
                    format!("cannot find the Service {namespace}/{name}: {error:#}")
                })
            })?;
        self.services.lock().insert(host, (ip, Instant::now()));
        Ok(vec![SocketAddr::new(ip, 0)])
    }
}

async fn cluster_ip(cluster: &Cluster, namespace: &str, name: &str) -> Result<IpAddr> {
    let path = ["api", "v1", "namespaces", namespace, "services", name];
    let service: Value = tokio::time::timeout(SERVICE_READ_TIME, cluster.get(&path)).await??;
    let ip = service["spec"]["clusterIP"].as_str();
    ip.and_then(|ip| ip.parse().ok())
        .context("it has no cluster IP")
}

/// A look-up by the C library blocks, and cannot be cancelled. So it has a thread of its own.
async fn ask_dns(host: String) -> Result<Vec<SocketAddr>> {
    let (sender, answer) = oneshot::channel();
    std::thread::Builder::new()
        .name("look-up".into())
        .spawn(move || sender.send((host, 0).to_socket_addrs()).is_ok())?;
    Ok(answer.await??.collect())
}
