//! The keepers that ran in their caller's process. They still do: both halves run there, with no wall between them.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use futures_util::future::BoxFuture;
use tokio::sync::watch;

use crate::clients::cluster::Cluster;
use crate::clients::cri::Cri;
use crate::clients::tls;
use crate::daemon;
use crate::host::store::Folder;
use crate::model::config::Config;
use crate::model::sandbox::Network;
use crate::providers::azure::plan::EndpointSettings;
use crate::providers::azure::worker::entra::Entra;
use crate::providers::keep::{Assignment, PodTask, Progress};
use crate::providers::plan::{Grant, Injection};
use crate::providers::questions::Notices;
use crate::providers::vault::secrets::Secrets;
use crate::providers::vault::setup::Setup;
use crate::providers::vault::worker::connections::Connections;
use crate::providers::wall::root::{Launch, Servers, Worker};
use crate::providers::wall::worker::{self, Outside};
use crate::providers::{Services, azure, vault};

const IN_PROCESS: Launch = Launch::Task(worker::serve);

/// Runs until SIGTERM or SIGINT.
pub async fn run(options: daemon::Options, config: Config, cluster: Cluster) -> Result<()> {
    daemon::run_with(options, config, cluster, IN_PROCESS).await
}

impl Outside for Servers {
    fn read(&self, path: &Path) -> Result<Vec<u8>> {
        tls::read(path)
    }

    fn look_up<'a>(&'a self, host: &'a str) -> BoxFuture<'a, Result<Vec<SocketAddr>>> {
        Box::pin(self.look_up(host))
    }
}

impl Connections {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self::with_outside(Arc::new(Servers::new(Some(cluster))))
    }
}

impl Entra {
    pub fn new(config: watch::Receiver<Arc<Config>>) -> Self {
        Self::with_outside(config, Arc::new(Servers::new(None)))
    }
}

/// Serves the pod's newest sandbox. `token_file` holds the token that is exchanged.
pub async fn keep_endpoint(
    task: PodTask<'_>,
    spec: &EndpointSettings,
    token_file: PathBuf,
    entra: &Arc<Entra>,
    networks: watch::Receiver<Option<Network>>,
) -> Infallible {
    let worker = Worker::new(IN_PROCESS, entra.config.clone(), None);
    azure::root::keep_endpoint(task, spec, token_file, &worker, &networks, None).await
}

pub struct Vault {
    pub connections: Connections,
    cluster: Arc<Cluster>,
    cri: Cri,
    services: OnceLock<Services>,
}

impl Vault {
    pub fn new(cluster: Arc<Cluster>, cri: Cri) -> Self {
        Self {
            connections: Connections::new(cluster.clone()),
            cluster,
            cri,
            services: OnceLock::new(),
        }
    }

    fn services_with(&self, config: watch::Receiver<Arc<Config>>) -> Services {
        Services::new(self.cluster.clone(), self.cri.clone(), config, IN_PROCESS)
    }

    /// `awaited` says whether any container waits for the files, and so would be refused over a bad template.
    pub async fn keep(&self, task: PodTask<'_>, spec: &Secrets, awaited: bool) -> Infallible {
        let mut grant = Grant::default();
        let injection = Injection {
            early: !awaited,
            ..Injection::default()
        };
        grant.containers.insert(String::new(), injection);
        if let Err(why) = Setup::plain(spec.clone()).store_in(&mut grant) {
            (task.report)(Progress::Trouble(why));
        }
        let new_services = || self.services_with(task.config.clone());
        let work = Assignment {
            grant: &grant,
            task,
            services: self.services.get_or_init(new_services),
            network: &watch::channel(None).1,
            notices: &Notices::default(),
            answer: &|_, _| {},
        };
        vault::root::keep(work).await
    }

    /// Revokes an ended pod's token, and with it its leases, if the pod asked for that.
    pub async fn revoke(&self, folder: &Folder, spec: &Secrets, config: &Config) -> Result<bool> {
        let services = self.services_with(watch::channel(Arc::new(config.clone())).1);
        vault::root::revoke(&services, folder, Setup::plain(spec.clone())).await
    }
}
