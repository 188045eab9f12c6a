//! The connections to the clouds, which all pods share. None holds a credential.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use futures_util::future::BoxFuture;
use reqwest::{Client, ClientBuilder};
use tokio::sync::{Semaphore, watch};

use crate::clients::tls::{self, Reloading, Trust};
use crate::model::config::Config;
use crate::model::limits;
use crate::providers::azure::messages::BindingProxy;
use crate::providers::wall::worker::{Outside, Resolver, WorkerServices};

/// Calls go out from the node, by its DNS, and through the proxy that `HTTPS_PROXY` and `NO_PROXY` name.
pub(super) struct Clients {
    config: watch::Receiver<Arc<Config>>,
    outside: Arc<dyn Outside>,
    aws: Reloading,
    agent: Reloading,
    azure: Reloading,
}

impl Clients {
    pub(super) fn of(services: &WorkerServices) -> Arc<Self> {
        services.shared.get(|| Self {
            config: services.config.clone(),
            outside: Arc::new(FewLookUps {
                outside: services.outside.clone(),
                turns: Arc::new(Semaphore::new(limits::CLOUD_LOOK_UPS)),
            }),
            aws: Reloading::default(),
            agent: Reloading::default(),
            azure: Reloading::default(),
        })
    }

    pub(super) fn aws(&self) -> Result<Client> {
        let ca_file = self.config.borrow().aws.ca_file.clone();
        self.get(&self.aws, &ca_file, |builder| builder)
    }

    /// The Pod Identity agent is on the node itself, where no proxy could reach it.
    pub(super) fn agent(&self) -> Result<Client> {
        let ca_file = self.config.borrow().aws.ca_file.clone();
        self.get(&self.agent, &ca_file, ClientBuilder::no_proxy)
    }

    pub(super) fn azure(&self) -> Result<Client> {
        let ca_file = self.config.borrow().azure.ca_file.clone();
        self.get(&self.azure, &ca_file, |builder| builder)
    }

    /// For it, `sni_name` leads to the proxy. That name is in no DNS, so no other proxy can be in between.
    pub(super) fn binding(&self, proxy: &BindingProxy, sni_name: &str) -> Result<Client> {
        let tls = tls::config(&Trust::Only(proxy.authority.as_bytes()), None)?;
        let resolver =
            Resolver::new(self.outside.clone()).with_alias(Some(sni_name), &proxy.address);
        Ok(tls::client(tls).no_proxy().dns_resolver(resolver).build()?)
    }

    fn get(
        &self,
        client: &Reloading,
        ca_file: &Option<PathBuf>,
        adjust: fn(ClientBuilder) -> ClientBuilder,
    ) -> Result<Client> {
        let read = |path: &Path| self.outside.read(path);
        client.get_with(&[ca_file], &read, || {
            let tls = tls::config_with(&Trust::Public(ca_file.as_deref()), None, &read)?;
            Ok(adjust(
                tls::client(tls).dns_resolver(Resolver::new(self.outside.clone())),
            ))
        })
    }
}

/// Pods choose part of these names, and a look-up that hangs has a thread in the core until it ends.
struct FewLookUps {
    outside: Arc<dyn Outside>,
    turns: Arc<Semaphore>,
}

impl Outside for FewLookUps {
    fn read(&self, path: &Path) -> Result<Vec<u8>> {
        self.outside.read(path)
    }

    fn look_up<'a>(&'a self, host: &'a str) -> BoxFuture<'a, Result<Vec<SocketAddr>>> {
        let outside = self.outside.clone();
        let host = host.to_owned();
        Box::pin(async move {
            let turn = self.turns.clone().acquire_owned().await?;
            let look_up = async move {
                let _turn = turn;
                outside.look_up(&host).await
            };
            tokio::spawn(look_up).await?
        })
    }
}
