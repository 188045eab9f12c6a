//! The core's side of the wall. It trusts nothing that the worker sends.

pub(super) mod link;
mod listening;
mod log;
mod names;
mod process;
mod settings;
mod supervisor;

use std::convert::Infallible;
use std::future::pending;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::to_raw_value;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use self::link::News;
pub(crate) use self::link::Reply;
pub(crate) use self::listening::Listening;
pub(crate) use self::names::Servers;
pub(crate) use self::process::{Launch, SUBCOMMAND};
use self::supervisor::Supervisor;
use super::messages::{Begin, PodNews};
use crate::clients::cluster::Cluster;
use crate::model::config::{Address, Config};
use crate::model::pod::Pod;
use crate::model::rehearsal::Rehearsal;
use crate::model::sandbox::Network;
use crate::model::status::WorkerStatus;
use crate::model::time::Backoff;
use crate::model::{limits, text};
use crate::providers::budget::PodBudget;
use crate::providers::keep::WAITING_POD_RETRY;
use crate::providers::questions::Notices;

/// A worker that takes longer to take up a pod's work is reported, so that the pod's events say why it waits.
const REPORT_AFTER: Duration = Duration::from_secs(2);
/// After a link that has lasted this long, the next is made at once.
const STABLE_AFTER: Duration = Duration::from_secs(10);
/// It is longer than any call's own timeout, which has the better message.
const REHEARSAL_TIME: Duration = Duration::from_secs(120);
/// How long a handover waits for what the worker has sent last.
const DRAIN_TIME: Duration = Duration::from_secs(1);

/// Does for one pod what the worker cannot do itself, if the pod's plan allows it.
pub(crate) trait Broker: Sync {
    type Request: DeserializeOwned + Send;

    /// Requests begin in the order in which they were sent, and each runs until it first has to wait.
    fn serve(&self, request: Self::Request) -> impl Future<Output = Result<Reply>> + Send;

    /// No worker has taken up the pod's work for a while.
    fn report_outage(&self, why: &str);

    /// The link has ended. The next worker knows nothing of what this one was doing.
    fn forget_worker(&self) {}
}

/// One provider's work for one pod.
pub(crate) struct Delegation<'a, W> {
    pub provider: &'a str,
    pub pod: &'a Pod,
    pub work: &'a W,
    pub network: Option<&'a watch::Receiver<Option<Network>>>,
    pub notices: Option<&'a Notices>,
}

/// The node's one worker. It is started when a pod needs it, and ends with this.
pub(crate) struct Worker {
    supervisor: Arc<Supervisor>,
    _task: AbortOnDropHandle<()>,
}

impl Worker {
    /// With no `cluster`, a Service's name is looked up like any other.
    pub(crate) fn new(
        launch: Launch,
        config: watch::Receiver<Arc<Config>>,
        cluster: Option<Arc<Cluster>>,
    ) -> Self {
        let servers = Servers::new(cluster);
        let (supervisor, links) = Supervisor::new(launch, config, servers);
        let task = tokio::spawn(supervisor.clone().run(links));
        Self {
            supervisor,
            _task: AbortOnDropHandle::new(task),
        }
    }

    pub(crate) fn status(&self) -> WorkerStatus {
        self.supervisor.status()
    }

    /// Lets the worker look up a server that a stored plan has, though the configuration may have it no longer.
    pub(crate) fn allow_server(&self, address: &Address) {
        self.supervisor.allow_server(address);
    }

    /// The same, for every host below one of the operator's domains.
    pub(crate) fn allow_domain(&self, domain: &str) {
        self.supervisor.allow_domain(domain);
    }

    /// Ends the worker for good, so that another daemon's can take over its sessions and its ports.
    pub(crate) async fn retire(&self) {
        let _ = timeout(DRAIN_TIME, self.supervisor.retire()).await;
    }

    /// Has the worker do the work, and has each new worker take it up again. Dropping this future ends the work.
    pub(crate) async fn delegate<W: Serialize + Sync>(
        &self,
        delegation: Delegation<'_, W>,
        broker: &impl Broker,
    ) -> Infallible {
        let budget = PodBudget::of(delegation.pod);
        let has_begun = watch::Sender::new(false);
        let keep_linked = async {
            let mut backoff = Backoff::new(Duration::from_millis(20), WAITING_POD_RETRY);
            loop {
                let began = Instant::now();
                let link = self.link(&delegation, false, broker, &budget, &has_begun);
                if let Err(error) = budget.metered(link).await {
                    let pod = delegation.pod.full_name();
                    let reason = format!("{error:#}");
                    tracing::warn!(pod, reason, "cannot serve the worker's link");
                }
                has_begun.send_replace(false);
                broker.forget_worker();
                if began.elapsed() > STABLE_AFTER {
                    backoff.reset();
                }
                backoff.wait().await;
            }
        };
        tokio::select! {
            never = keep_linked => never,
            never = self.report_outages(has_begun.subscribe(), broker) => never,
        }
    }

    /// Has the worker try the work once. The broker has to carry out nothing that lasts.
    pub(crate) async fn rehearse<W: Serialize + Sync>(
        &self,
        delegation: Delegation<'_, W>,
        broker: &impl Broker,
    ) -> Rehearsal {
        let budget = PodBudget::of(delegation.pod);
        let has_begun = watch::Sender::new(false);
        let link = self.link(&delegation, true, broker, &budget, &has_begun);
        let clip = |why: String| text::clip(&why, limits::WORKER_REASON_CHARACTERS);
        match timeout(REHEARSAL_TIME, budget.metered(link)).await {
            Ok(Ok(Some(Rehearsal::Passed))) => Rehearsal::Passed,
            Ok(Ok(Some(Rehearsal::Unknown(why)))) => Rehearsal::Unknown(clip(why)),
            Ok(Ok(Some(Rehearsal::Failed(why)))) => Rehearsal::Failed(clip(why)),
            Ok(Err(error)) => error.into(),
            Ok(Ok(_)) | Err(_) => Rehearsal::Failed(match self.status().problem() {
                Some(why) => format!("Bookend's worker is away: {why}"),
                None => format!("there was no result within {REHEARSAL_TIME:?}"),
            }),
        }
    }

    /// Ends when the worker hangs up.
    async fn link<W: Serialize + Sync>(
        &self,
        delegation: &Delegation<'_, W>,
        is_rehearsal: bool,
        broker: &impl Broker,
        budget: &PodBudget,
        has_begun: &watch::Sender<bool>,
    ) -> Result<Option<Rehearsal>> {
        let (ours, theirs) = UnixStream::pair()?;
        let _open = self.supervisor.hand_over_link(theirs.into()).await;
        let (news, queue) = mpsc::channel(1);
        let serve = link::serve(
            ours.into(),
            queue,
            &budget.messages,
            || _ = has_begun.send_replace(true),
            |request| broker.serve(request),
        );
        tokio::select! {
            ended = serve => ended,
            failure = send_news(delegation, is_rehearsal, news) => failure.map(|_| None),
        }
    }

    async fn report_outages(
        &self,
        mut has_begun: watch::Receiver<bool>,
        broker: &impl Broker,
    ) -> Infallible {
        loop {
            let _ = has_begun.wait_for(|has_begun| !has_begun).await;
            let begins = async { has_begun.wait_for(|has_begun| *has_begun).await.is_ok() };
            if timeout(REPORT_AFTER, begins).await.is_err() {
                let status = self.status();
                let why = status.problem().unwrap_or("it is slow to answer");
                broker.report_outage(&format!("Bookend's worker is away: {why}"));
            }
        }
    }
}

async fn send_news<W: Serialize + Sync>(
    delegation: &Delegation<'_, W>,
    is_rehearsal: bool,
    queue: mpsc::Sender<News<PodNews>>,
) -> Result<Infallible> {
    let send = async |news| _ = queue.send(News::plain(news)).await;
    let mut network = delegation.network.cloned();
    let begin = Begin {
        provider: delegation.provider.into(),
        pod: delegation.pod.clone(),
        sandbox: network.as_mut().and_then(sandbox_of),
        is_rehearsal,
        work: to_raw_value(delegation.work)?,
    };
    send(PodNews::Begin(begin.into())).await;
    loop {
        tokio::select! {
            sandbox = next_sandbox(network.as_mut()) => send(PodNews::Sandbox(sandbox)).await,
            notice = next_notice(delegation.notices) => send(notice).await,
        }
    }
}

fn sandbox_of(network: &mut watch::Receiver<Option<Network>>) -> Option<String> {
    Some(network.borrow_and_update().as_ref()?.sandbox.clone())
}

async fn next_sandbox(network: Option<&mut watch::Receiver<Option<Network>>>) -> String {
    if let Some(network) = network {
        while network.changed().await.is_ok() {
            if let Some(sandbox) = sandbox_of(network) {
                return sandbox;
            }
        }
    }
    pending().await
}

async fn next_notice(notices: Option<&Notices>) -> PodNews {
    match notices {
        Some(notices) => PodNews::Notice(notices.take().await),
        None => pending().await,
    }
}
