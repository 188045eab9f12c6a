//! Keeps the daemon registered with NRI.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::time::{Instant, sleep};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;

use super::LiveConfig;
use super::forecast::Forecaster;
use super::health::Health;
use super::plugin::Handler;
use super::quiet::QuietMoment;
use super::role::{Phase, Role};
use crate::clients::nri::split::NodeState;
use crate::clients::nri::{self, Duplex};
use crate::model::time::Backoff;

/// How long to wait for the first list of pods, without which no stop can be known of.
const FIRST_LIST_WAIT: Duration = Duration::from_secs(2);
/// After a connection that has lasted this long, the next is dialled at once.
const STABLE_AFTER: Duration = Duration::from_secs(10);
/// The first and the longest pause after a failed registration, each of which holds up the node for a moment.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// How one try at connecting ended, and why.
enum End {
    /// The runtime was not asked to register us, so another try costs it nothing.
    NotDialled(String),
    NotRegistered(String),
    Lost(String),
}

pub(super) struct Connection {
    pub socket: Box<dyn nri::Socket>,
    pub handler: Handler,
    pub quiet_moment: QuietMoment,
    pub forecaster: Arc<Forecaster>,
    pub config: LiveConfig,
    pub health: Arc<Health>,
    pub role: Arc<Role>,
}

impl Connection {
    /// On a thread where no pod's work runs, since an answer that is 2 s late lets containers start bare.
    /// Dropping the guard hangs up.
    pub(super) fn keep_on_own_thread(self) -> Result<DropGuard> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let cancellation = CancellationToken::new();
        let work = cancellation.clone().run_until_cancelled_owned(self.keep());
        std::thread::Builder::new()
            .name("nri".into())
            .spawn(move || runtime.block_on(work))
            .context("cannot start a thread for NRI")?;
        Ok(cancellation.drop_guard())
    }

    pub(super) async fn keep(self) {
        let this = Arc::new(self);
        let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));
        let mut after_failure = Backoff::new(PAUSE_AFTER_FAILURE, LONGEST_PAUSE);
        let mut last_reason = String::new();
        loop {
            let began = Instant::now();
            // In a task of its own, so that a panic in a handler costs one connection.
            let served = AbortOnDropHandle::new(tokio::spawn(this.clone().serve_once())).await;
            let end = served.unwrap_or_else(|panic| this.end_of_session(panic.to_string()));
            let (End::NotDialled(reason) | End::NotRegistered(reason) | End::Lost(reason)) = &end;
            this.say(reason.clone());
            this.role.set_connected(false);
            let was_connected = matches!(end, End::Lost(_));
            if was_connected || *reason != last_reason {
                tracing::error!(
                    reason,
                    was_connected,
                    "not connected to NRI, so nothing can be injected"
                );
            }
            last_reason = reason.clone();
            if began.elapsed() > STABLE_AFTER {
                backoff.reset();
            }
            match end {
                End::NotRegistered(_) => after_failure.wait().await,
                End::NotDialled(_) => backoff.wait().await,
                End::Lost(_) => {
                    after_failure.reset();
                    backoff.wait().await;
                }
            }
        }
    }

    async fn serve_once(self: Arc<Self>) -> End {
        let socket = match self.dial().await {
            Ok(socket) => socket,
            Err(error) => return End::NotDialled(format!("{error:#}")),
        };
        self.say("registering".into());
        let error = nri::serve_on(socket, &self.handler).await;
        self.end_of_session(format!("{error:#}"))
    }

    fn end_of_session(&self, reason: String) -> End {
        if self.health.is_connected() {
            return End::Lost(reason);
        }
        let next = self.health.next_registration.lock().clone();
        End::NotRegistered(match next.and_then(|next| next.problem) {
            Some(problem) => format!("{reason}; {problem}"),
            None => reason,
        })
    }

    async fn dial(&self) -> Result<Box<dyn Duplex>> {
        self.socket.check()?;
        let began = Instant::now();
        self.wait_for_first_list(began).await;
        self.wait_for_quiet_moment(began).await;
        self.handler.expect(self.state_that_can_be_sent().await?);
        self.socket.dial().await
    }

    async fn state_that_can_be_sent(&self) -> Result<NodeState> {
        let (state, forecast) = self.forecaster.measure().await?;
        match forecast.problem(&state) {
            Some(problem) if !forecast.is_worth_trying() => bail!(problem),
            _ => Ok(state),
        }
    }

    fn say(&self, why_not_connected: String) {
        self.health
            .nri
            .send_modify(|nri| *nri = Err(why_not_connected));
    }

    fn quiet_wait(&self) -> Duration {
        self.config.borrow().nri.quiet_wait.0
    }

    async fn wait_for_first_list(&self, began: Instant) {
        while !self.quiet_moment.pods.is_listed() {
            // While another daemon serves, to wait costs nothing.
            let another_serves =
                self.role.phase() == Phase::Standby && self.role.defers_to_another();
            let waits_for_free = another_serves && began.elapsed() < self.quiet_wait();
            let list_may_come =
                self.health.api_server().is_ok() && began.elapsed() < FIRST_LIST_WAIT;
            if !waits_for_free && !list_may_come {
                return;
            }
            sleep(Duration::from_millis(10)).await;
        }
    }

    async fn wait_for_quiet_moment(&self, began: Instant) {
        let mut has_logged = false;
        while let Some(pod) = self.quiet_moment.pod_in_the_way().await {
            let left = self.quiet_wait().saturating_sub(began.elapsed());
            if left.is_zero() {
                tracing::warn!(
                    pod,
                    "nri.quietWait is over; registering may hold up the node until this pod has stopped"
                );
                return;
            }
            if !has_logged {
                tracing::info!(pod, "waiting for a graceful stop to end before registering");
                has_logged = true;
            }
            let seconds = left.as_secs();
            self.say(format!(
                "waiting for a quiet moment, {seconds}s more at most: {pod} is stopping"
            ));
            sleep(Duration::from_millis(200)).await;
        }
    }
}
