//! One daemon's life on a node: it stands by, acts, and hands over. The simulation runs this too.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::connect::Connection;
use super::forecast::Forecaster;
use super::health::Health;
use super::metrics::Metrics;
use super::plugin::Handler;
use super::pods::Pods;
use super::quiet::QuietMoment;
use super::report::Reporter;
use super::role::{HANDOVER_OVERLAP, Phase, Role};
use super::tasks::Tasks;
use crate::clients::cluster::watch::Change;
use crate::clients::nri;
use crate::host::store::Store;
use crate::providers::Services;

/// Dropping it ends all that it has begun, with no handover.
pub(super) struct Daemon {
    pub health: Arc<Health>,
    pub tasks: Arc<Tasks>,
    forecaster: Arc<Forecaster>,
}

impl Daemon {
    pub(super) fn new(store: Store, services: Services) -> Result<Self> {
        let role = Role::open(store.root()).context("cannot open the state folder's locks")?;
        let health = Arc::new(Health::default());
        let forecaster = Arc::new(Forecaster::new(services.cri.clone(), health.clone()));
        let tasks = Tasks::new(
            Arc::new(Pods::default()),
            Arc::new(role),
            store,
            services,
            Arc::new(Metrics::default()),
        );
        Ok(Self {
            health,
            tasks,
            forecaster,
        })
    }

    pub(super) fn quiet_moment(&self) -> QuietMoment {
        QuietMoment {
            pods: self.tasks.pods.clone(),
            cri: self.tasks.services.cri.clone(),
        }
    }

    pub(super) fn reporter(&self, node_name: String) -> Reporter {
        Reporter {
            node_name,
            config: self.tasks.services.config.clone(),
            health: self.health.clone(),
            role: self.tasks.role.clone(),
            pods: self.tasks.pods.clone(),
            worker: self.tasks.services.worker.clone(),
        }
    }

    /// The caller keeps it, until `run` has returned.
    pub(super) fn connection(&self, socket: Box<dyn nri::Socket>) -> Connection {
        Connection {
            socket,
            handler: Handler::new(self.tasks.clone(), self.health.clone()),
            quiet_moment: self.quiet_moment(),
            forecaster: self.forecaster.clone(),
            config: self.tasks.services.config.clone(),
            health: self.health.clone(),
            role: self.tasks.role.clone(),
        }
    }

    /// Serves the node until `shutdown` resolves, and then hands over. `while_acting` is begun when this daemon is the one
    /// that acts.
    pub(super) async fn run(
        &self,
        while_acting: impl Future<Output = Result<Infallible>>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<()> {
        let cluster = &self.tasks.services.cluster;
        tokio::select! {
            () = cluster.watch(|change| self.apply(change)) => {}
            never = cluster.keep_credentials_fresh() => match never {},
            failure = self.act(while_acting) => return failure.map(drop),
            () = shutdown => {}
        }
        self.hand_over().await;
        Ok(())
    }

    async fn act(&self, besides: impl Future<Output = Result<Infallible>>) -> Result<Infallible> {
        let role = &self.tasks.role;
        role.acquire()
            .await
            .context("cannot lock the state folder")?;
        self.tasks.restore();
        role.set_phase(Phase::Active);
        self.tasks.start_all();
        tokio::select! {
            failure = besides => failure,
            never = self.forecaster.keep_current() => Ok(never),
            never = self.tasks.reconcile(&self.health) => Ok(never),
        }
    }

    /// Takes news from the pod watch.
    fn apply(&self, change: Change) {
        let pods = &self.tasks.pods;
        let touched = match change {
            Change::All(all) => pods.replace(all),
            Change::Applied(pod) => Vec::from_iter(pods.apply(pod)),
            Change::Deleted(pod) => Vec::from_iter(pods.delete(pod)),
            Change::Health(result) => return self.health.set_api_server(result),
        };
        for entry in &touched {
            self.tasks.ensure(entry);
        }
    }

    /// Lets the next daemon act at once, and then finishes the stops in flight.
    async fn hand_over(&self) {
        let tasks = &self.tasks;
        if tasks.role.phase() != Phase::Active {
            return;
        }
        tracing::info!(stops_in_flight = tasks.stops.in_flight(), "handing over");
        tasks.services.worker.retire().await;
        tasks.cancel_all().await;
        tasks.role.retire();
        tokio::join!(tasks.stops.finish(), tokio::time::sleep(HANDOVER_OVERLAP));
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.tasks.abort_all();
    }
}
