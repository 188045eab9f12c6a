//! What a client of the operator's servers needs of the node: the operator's certificates, and the servers' addresses.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};

use super::link::Core;
use crate::model::config::Address;
use crate::providers::names::Names;
use crate::providers::wall::messages::NodeRequest;

pub(crate) trait Outside: Send + Sync {
    /// One of the files that the configuration names.
    fn read(&self, path: &Path) -> Result<Vec<u8>>;

    fn look_up<'a>(&'a self, host: &'a str) -> BoxFuture<'a, Result<Vec<SocketAddr>>>;
}

pub(super) struct ThroughCore {
    core: Arc<Core>,
    /// So that a resolver which hangs leaves one request in the core for each name, and not for each caller.
    names: Names,
    files: Mutex<BTreeMap<PathBuf, Result<Vec<u8>, String>>>,
}

impl ThroughCore {
    pub(super) fn new(core: Arc<Core>) -> Self {
        Self {
            core,
            names: Names::default(),
            files: Mutex::default(),
        }
    }

    pub(super) fn set_files(&self, files: BTreeMap<PathBuf, Result<Vec<u8>, String>>) {
        *self.files.lock() = files;
    }
}

impl Outside for ThroughCore {
    fn read(&self, path: &Path) -> Result<Vec<u8>> {
        let content = self.files.lock().get(path).cloned();
        let content = content
            .with_context(|| format!("the configuration no longer names {}", path.display()))?;
        content.map_err(|why| anyhow!(why))
    }

    fn look_up<'a>(&'a self, host: &'a str) -> BoxFuture<'a, Result<Vec<SocketAddr>>> {
        let core = self.core.clone();
        let request = NodeRequest::LookUp(host.into());
        Box::pin(self.names.by(host, async move { core.ask(request).await }))
    }
}

/// For an HTTP client.
#[derive(Clone)]
pub(crate) struct Resolver {
    outside: Arc<dyn Outside>,
    /// A pod's own name for a server, and the host that it stands for.
    alias: Option<(String, String)>,
}

impl Resolver {
    pub(crate) fn new(outside: Arc<dyn Outside>) -> Self {
        Self {
            outside,
            alias: None,
        }
    }

    /// A resolver in which `name` leads to the host of `address`, and is never looked up itself.
    pub(crate) fn with_alias(self, name: Option<&str>, address: &Address) -> Self {
        let name = name.and_then(|name| url::Host::parse(name).ok());
        let host = address.url().host_str().unwrap_or_default();
        Self {
            alias: name.map(|name| (name.to_string(), host.into())),
            ..self
        }
    }

    async fn addresses(&self, host: &str) -> Result<Vec<SocketAddr>> {
        let host = match &self.alias {
            Some((name, real)) if name == host => real,
            _ => host,
        };
        match host.trim_matches(['[', ']']).parse() {
            Ok(ip) => Ok(vec![SocketAddr::new(ip, 0)]),
            Err(_) => self.outside.look_up(host).await,
        }
    }
}

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let this = self.clone();
        Box::pin(async move {
            let addresses = this.addresses(name.as_str()).await?;
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}
