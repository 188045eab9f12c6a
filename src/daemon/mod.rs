//! The daemon: one task for each pod, fed by the pod watch and by NRI.
//!
//! This file only wires the parts together. A pod's way through them is:
//!
//! ```text
//! watch ─▶ pods ─▶ tasks ─▶ prepare (plan, keep) ─▶ plugin (admit) ─▶ waiter ─▶ stopper ─▶ tasks (clear away)
//! ```

mod attempts;
mod bare;
mod connect;
mod creation;
mod exits;
mod forecast;
mod gate_policy;
mod health;
mod http;
mod metrics;
mod plugin;
mod pods;
mod prepare;
mod quiet;
mod reload;
mod report;
mod role;
mod stopper;
mod tasks;
mod verdicts;
mod waiter;
mod wake;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use self::connect::Connection;
use self::forecast::Forecaster;
use self::health::Health;
use self::http::Server;
use self::metrics::Metrics;
use self::plugin::Handler;
use self::pods::Pods;
use self::quiet::QuietMoment;
use self::report::Reporter;
use self::role::{HANDOVER_OVERLAP, Phase, Role};
use self::tasks::Tasks;
use crate::clients::cluster::Cluster;
use crate::clients::cluster::watch::Change;
use crate::clients::cri::{self, Cri};
pub use crate::compat::daemon::*;
use crate::host::store::{self, Store};
use crate::model::config::Config;
use crate::providers::Services;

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
pub async fn run(options: Options, config: Config, cluster: Cluster) -> Result<()> {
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

    let cluster = Arc::new(cluster);
    let cri = Cri::new(&options.cri_socket)?;
    let (reloads, config) = watch::channel(Arc::new(config));
    let health = Arc::new(Health::default());
    let metrics = Arc::new(Metrics::default());
    let pods = Arc::new(Pods::default());
    let role = Arc::new(Role::open(store.root()).context("cannot open the state folder's locks")?);
    let services = Services::new(cluster.clone(), cri.clone(), config.clone());
    let tasks = Tasks::new(
        pods.clone(),
        role.clone(),
        store.clone(),
        services,
        metrics.clone(),
    );
    let forecaster = Arc::new(Forecaster::new(cri.clone(), health.clone()));
    let quiet_moment = QuietMoment {
        pods: pods.clone(),
        cri,
    };
    let server = Arc::new(Server {
        reporter: Reporter {
            node_name: options.node_name,
            config: config.clone(),
            health: health.clone(),
            role: role.clone(),
            pods,
        },
        metrics,
        quiet_moment: quiet_moment.clone(),
    });
    let connection = Connection {
        socket: options.nri_socket,
        handler: Handler::new(tasks.clone(), health.clone()),
        quiet_moment,
        forecaster: forecaster.clone(),
        config: config.clone(),
        health: health.clone(),
        role: role.clone(),
    };

    if let Some(path) = &options.probe_socket {
        tokio::spawn(server.clone().on_socket(http::bind(path)?));
    }
    let connection = connection.keep_on_own_thread()?;
    // All of this is for the one daemon on the node that acts.
    let act = async {
        role.acquire()
            .await
            .context("cannot lock the state folder")?;
        tasks.restore();
        role.set_phase(Phase::Active);
        tasks.start_all();
        let status_socket = store.root().join(crate::model::status::STATUS_SOCKET);
        tokio::select! {
            never = server.clone().on_socket(http::bind(&status_socket)?) => match never {},
            never = server.clone().on_port(options.metrics_address) => match never {},
            never = gate_policy::keep(config.clone(), status_socket.clone(), &health) => match never {},
            never = forecaster.keep_current() => match never {},
            never = tasks.reconcile(&health) => match never {},
        }
    };
    tokio::select! {
        () = cluster.watch(|change| apply(change, &tasks, &health)) => {}
        never = cluster.keep_credentials_fresh() => match never {},
        never = reload::follow(options.config_file.as_deref(), &reloads, &health) => match never {},
        failure = act => return failure,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    hand_over(&tasks, &role).await;
    drop(connection);
    tracing::info!("stopped");
    Ok(())
}

/// Takes news from the pod watch.
fn apply(change: Change, tasks: &Arc<Tasks>, health: &Health) {
    let touched = match change {
        Change::All(pods) => tasks.pods.replace(pods),
        Change::Applied(pod) => Vec::from_iter(tasks.pods.apply(pod)),
        Change::Deleted(pod) => Vec::from_iter(tasks.pods.delete(pod)),
        Change::Health(result) => return health.set_api_server(result),
    };
    for entry in &touched {
        tasks.ensure(entry);
    }
}

/// Lets the next daemon act at once, and then finishes the stops in flight.
async fn hand_over(tasks: &Tasks, role: &Role) {
    if role.phase() != Phase::Active {
        return;
    }
    tracing::info!(stops_in_flight = tasks.stops.len(), "handing over");
    tasks.cancel_all().await;
    role.retire();
    tasks.stops.close();
    tokio::join!(tasks.stops.wait(), tokio::time::sleep(HANDOVER_OVERLAP));
}
