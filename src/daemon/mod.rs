//! The daemon: one task for each pod, fed by the pod watch and by NRI.
//!
//! This file ties one daemon's `life` to the node's sockets, files and signals. A pod's way through its parts is:
//!
//! ```text
//! watch ─▶ pods ─▶ tasks ─▶ prepare (plan, keep) ─▶ plugin (admit) ─▶ waiter ─▶ inits, stopper ─▶ tasks (clear away)
//! ```

mod attempts;
mod bare;
mod connect;
mod containers;
mod creation;
mod exits;
mod forecast;
mod gate_policy;
mod health;
mod http;
mod inits;
mod life;
mod metrics;
mod plugin;
mod pod_log;
mod pods;
mod prepare;
mod quiet;
mod rehearsal;
mod reload;
mod report;
mod role;
#[cfg(test)]
mod simulation;
mod stopper;
mod tasks;
mod verdicts;
mod waiter;
mod wake;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use self::http::Server;
use self::life::Daemon;
use crate::clients::cluster::Cluster;
use crate::clients::cri::{self, Cri};
pub use crate::compat::daemon::*;
use crate::host::store::{self, Store};
use crate::model::config::Config;
use crate::providers::Services;
use crate::providers::wall::root::Launch;

/// The configuration that is in force. A reload replaces it.
type LiveConfig = watch::Receiver<Arc<Config>>;

pub struct Options {
    pub config_file: Option<PathBuf>,
    pub node_name: String,
    pub nri_socket: PathBuf,
    pub cri_socket: PathBuf,
    pub state_dir: PathBuf,
    pub metrics_address: Option<SocketAddr>,
    pub probe_socket: Option<PathBuf>,
}

/// Runs until SIGTERM or SIGINT.
pub(crate) async fn run_with(
    options: Options,
    config: Config,
    cluster: Cluster,
    launch: Launch,
) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    cluster.check().await?;
    cri::check_socket(&options.cri_socket)?;
    let store = Store::open(&options.state_dir)?;
    let version = env!("CARGO_PKG_VERSION");
    tracing::info!(version, node = options.node_name, mode = ?config.mode, "starting");
    if !store::is_tmpfs(store.root()) {
        let folder = store.root().display();
        tracing::warn!(%folder, "the state folder is not on tmpfs, so tokens reach the disk");
    }

    let status_socket = store.root().join(STATUS_SOCKET);
    let cri = Cri::new(&options.cri_socket)?;
    let (reloads, config) = watch::channel(Arc::new(config));
    let services = Services::new(Arc::new(cluster), cri, config.clone(), launch);
    let daemon = Daemon::new(store, services)?;
    let server = Arc::new(Server {
        reporter: daemon.reporter(options.node_name),
        metrics: daemon.tasks.metrics.clone(),
        quiet_moment: daemon.quiet_moment(),
    });
    if let Some(path) = &options.probe_socket {
        tokio::spawn(server.clone().on_socket(http::bind(path)?));
    }
    let connection = daemon.connection(Box::new(options.nri_socket));
    let connection = connection.keep_on_own_thread()?;

    let health = &daemon.health;
    let while_acting = async {
        Ok(tokio::select! {
            never = server.clone().on_socket(http::bind(&status_socket)?) => never,
            never = server.clone().on_port(options.metrics_address) => never,
            never = gate_policy::keep(config, status_socket.clone(), &daemon.tasks.pods, health) => never,
        })
    };
    let shutdown = async {
        tokio::select! {
            never = reload::follow(options.config_file.as_deref(), &reloads, health) => match never {},
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    daemon.run(while_acting, shutdown).await?;
    drop(connection);
    tracing::info!("stopped");
    Ok(())
}
