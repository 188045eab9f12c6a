//! Keeps a worker running for as long as any pod has work for it, and serves the node's link.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::link::{self, News, Reply};
use super::names::Servers;
use super::process::Launch;
use super::settings;
use crate::model::config::{Address, Config};
use crate::model::status::{WorkerState, WorkerStatus};
use crate::model::time::Backoff;
use crate::model::{limits, text};
use crate::providers::budget::{self, Pool};
use crate::providers::wall::messages::{HEARTBEAT, Heartbeat, NodeNews, NodeRequest};

/// A worker that has had no work for this long is ended.
const IDLE_TIME: Duration = Duration::from_secs(60);
/// After a worker that has lasted this long, the next is started at once.
const STABLE_AFTER: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// How often the operator's certificates are read again.
const FILE_POLL: Duration = Duration::from_secs(1);
/// Periods with no heartbeat, after which the worker is reported, and after which it is replaced. They are counted, and not
/// timed, so that a pause of the whole machine is not held against it.
const SILENT_AFTER: u32 = 2;
const REPLACED_AFTER: u32 = 6;

type Links = mpsc::UnboundedReceiver<OwnedFd>;

pub(super) struct Supervisor {
    launch: Launch,
    config: watch::Receiver<Arc<Config>>,
    servers: Servers,
    /// Hosts that stored plans name.
    planned_hosts: Mutex<BTreeSet<String>>,
    /// Every host below one of these counts too. Each starts with a dot.
    planned_domains: Mutex<BTreeSet<String>>,
    /// The worker's ends of new links.
    new_links: mpsc::UnboundedSender<OwnedFd>,
    open_links: watch::Sender<usize>,
    retirement: CancellationToken,
    status: Mutex<WorkerStatus>,
    missed_heartbeats: Mutex<u32>,
}

/// Counts as an open link until it is dropped.
pub(super) struct OpenLink<'a>(&'a Supervisor);

impl Drop for OpenLink<'_> {
    fn drop(&mut self) {
        self.0.open_links.send_modify(|count| *count -= 1);
    }
}

enum End {
    NotNeeded,
    /// It has ended by itself.
    HungUp,
    Replaced(String),
}

impl Supervisor {
    pub(super) fn new(
        launch: Launch,
        config: watch::Receiver<Arc<Config>>,
        servers: Servers,
    ) -> (Arc<Self>, Links) {
        let (new_links, links) = mpsc::unbounded_channel();
        let supervisor = Self {
            launch,
            config,
            servers,
            planned_hosts: Mutex::default(),
            planned_domains: Mutex::default(),
            new_links,
            open_links: watch::Sender::new(0),
            retirement: CancellationToken::new(),
            status: Mutex::default(),
            missed_heartbeats: Mutex::default(),
        };
        (Arc::new(supervisor), links)
    }

    pub(super) fn status(&self) -> WorkerStatus {
        self.status.lock().clone()
    }

    pub(super) fn allow_server(&self, address: &Address) {
        let host = address.url().host_str().map(String::from);
        self.planned_hosts.lock().extend(host);
    }

    pub(super) fn allow_domain(&self, domain: &str) {
        self.planned_domains.lock().insert(format!(".{domain}"));
    }

    fn is_planned(&self, host: &str) -> bool {
        let domains = self.planned_domains.lock();
        self.planned_hosts.lock().contains(host)
            || domains.iter().any(|domain| host.ends_with(domain))
    }

    /// Never resolves once the worker has retired.
    pub(super) async fn hand_over_link(&self, socket: OwnedFd) -> OpenLink<'_> {
        if self.retirement.is_cancelled() || self.new_links.send(socket).is_err() {
            return std::future::pending().await;
        }
        self.open_links.send_modify(|count| *count += 1);
        OpenLink(self)
    }

    /// Resolves when all that the worker has sent has been read.
    pub(super) async fn retire(&self) {
        self.retirement.cancel();
        let _ = self.open_links.subscribe().wait_for(|n| *n == 0).await;
    }

    pub(super) async fn run(self: Arc<Self>, mut links: Links) {
        let mut backoff = Backoff::new(Duration::from_millis(20), LONGEST_PAUSE);
        while let Some(first) = self.next_link(&mut links).await {
            let began = Instant::now();
            match self.run_one(first, &mut links).await {
                Ok(()) => self.set_state(WorkerState::Idle, None),
                Err(error) => self.note_failure(format!("{error:#}")),
            }
            if began.elapsed() > STABLE_AFTER {
                backoff.reset();
            }
            backoff.wait().await;
        }
    }

    /// `None` once the worker has retired.
    async fn next_link(&self, links: &mut Links) -> Option<OwnedFd> {
        let forget_failure = async {
            self.until_idle().await;
            self.set_state(WorkerState::Idle, None);
            std::future::pending().await
        };
        tokio::select! {
            biased;
            () = self.retirement.cancelled() => None,
            link = links.recv() => link,
            never = forget_failure => never,
        }
    }

    /// One worker's life. It fails unless the worker was no longer needed.
    async fn run_one(&self, first_link: OwnedFd, links: &mut Links) -> Result<()> {
        let (ours, theirs) = UnixStream::pair()?;
        let running = self.launch.start(theirs.into())?;
        let pid = running.pid();
        *self.missed_heartbeats.lock() = 0;
        let (news, queue) = mpsc::channel(1);
        let room = Pool::alone(limits::WORKER_NODE_MESSAGE_BYTES);
        let on_begun = || {
            tracing::info!(pid, "started the worker");
            self.set_state(WorkerState::Running, None);
            self.status.lock().pid = pid;
        };
        let serve = link::serve(ours.into(), queue, &room, on_begun, |request| {
            self.serve(request)
        });
        let end = tokio::select! {
            ended = serve => match ended {
                Ok(_) => End::HungUp,
                Err(error) => End::Replaced(format!("{error:#}")),
            },
            never = self.send_news(news, first_link, links) => match never {},
            why = self.until_silent_for_too_long() => End::Replaced(why),
            () = self.until_idle() => End::NotNeeded,
            () = self.retirement.cancelled() => End::NotNeeded,
        };
        let how = running.end().await;
        match end {
            End::NotNeeded => Ok(()),
            End::HungUp => anyhow::bail!(how),
            End::Replaced(why) => anyhow::bail!(why),
        }
    }

    /// The settings always come before a link that may need them.
    async fn send_news(
        &self,
        queue: mpsc::Sender<News<NodeNews>>,
        first_link: OwnedFd,
        links: &mut Links,
    ) -> Infallible {
        let mut configs = self.config.clone();
        let mut sent = None;
        let mut link = Some(first_link);
        loop {
            let settings = settings::of(&configs.borrow_and_update().clone());
            let has_files = !settings.files.is_empty();
            if sent.as_ref() != Some(&settings) {
                sent = Some(settings.clone());
                let news = NodeNews::Settings(settings.into());
                let _ = queue.send(News::plain(news)).await;
            }
            if let Some(socket) = link.take() {
                let news = News {
                    news: NodeNews::Link,
                    descriptor: Some(socket),
                };
                let _ = queue.send(news).await;
            }
            tokio::select! {
                next = links.recv() => link = next,
                Ok(()) = configs.changed() => {}
                () = sleep(FILE_POLL), if has_files => {}
            }
        }
    }

    async fn serve(&self, request: NodeRequest) -> Result<Reply> {
        match request {
            NodeRequest::LookUp(host) => {
                let is_listed = settings::names_host(&self.config.borrow(), &host);
                ensure!(
                    is_listed || self.is_planned(&host),
                    "{} is no server that the operator has named",
                    text::quote(&host)
                );
                Reply::of(&self.servers.look_up(&host).await?)
            }
            NodeRequest::Heartbeat(heartbeat) => {
                self.note_heartbeat(heartbeat);
                Reply::done()
            }
        }
    }

    fn note_heartbeat(&self, heartbeat: Heartbeat) {
        *self.missed_heartbeats.lock() = 0;
        budget::reached::add(heartbeat.budgets_reached);
        self.set_state(WorkerState::Running, None);
        let mut status = self.status.lock();
        status.panics = status.panics.saturating_add(heartbeat.panics);
        status.heap_bytes = heartbeat.heap_bytes;
    }

    async fn until_silent_for_too_long(&self) -> String {
        loop {
            sleep(HEARTBEAT).await;
            let missed = {
                let mut missed = self.missed_heartbeats.lock();
                *missed += 1;
                *missed - 1
            };
            let why = format!("it has not answered for {:?}", HEARTBEAT * missed);
            if missed >= REPLACED_AFTER {
                return why;
            }
            if missed >= SILENT_AFTER {
                self.set_state(WorkerState::Failing, Some(why));
            }
        }
    }

    async fn until_idle(&self) {
        let mut open = self.open_links.subscribe();
        loop {
            let _ = open.wait_for(|count| *count == 0).await;
            if timeout(IDLE_TIME, open.changed()).await.is_err() {
                return;
            }
        }
    }

    fn set_state(&self, state: WorkerState, why: Option<String>) {
        let mut status = self.status.lock();
        status.state = state;
        if state == WorkerState::Idle {
            status.pid = None;
            status.heap_bytes = None;
        }
        if why.is_some() {
            status.last_failure = why;
        }
    }

    fn note_failure(&self, reason: String) {
        tracing::error!(reason, "lost the worker");
        self.set_state(WorkerState::Failing, Some(reason));
        let mut status = self.status.lock();
        status.failures += 1;
        status.pid = None;
        status.heap_bytes = None;
    }
}
