//! The worker's side of the wall. It has no files, and asks the core for all but the network.

pub(crate) mod bodies;
pub(super) mod link;
mod outside;
pub(crate) mod server;

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;

pub(crate) use self::link::Core;
use self::outside::ThroughCore;
pub(crate) use self::outside::{Outside, Resolver};
use super::messages::{Begin, HEARTBEAT, Heartbeat, NodeNews, NodeRequest, PodNews, Settings};
use crate::host::memory;
use crate::model::config::Config;
use crate::model::pod::Pod;
use crate::model::rehearsal::Rehearsal;
use crate::providers::by_type::ByType;
use crate::providers::questions::Notices;
use crate::providers::{self, budget};

/// The worker's panic hook counts here.
pub(crate) static PANICS: AtomicU64 = AtomicU64::new(0);

/// What all the work in the worker shares.
pub(crate) struct WorkerServices {
    /// It has only the parts that the core sends, and defaults for the rest.
    pub config: watch::Receiver<Arc<Config>>,
    pub outside: Arc<dyn Outside>,
    /// The providers' own.
    pub shared: ByType,
}

/// One provider's work for one pod, and all that it takes.
#[derive(Clone, Copy)]
pub(crate) struct WorkerTask<'a> {
    pub pod: &'a Pod,
    pub core: &'a Arc<Core>,
    pub services: &'a WorkerServices,
    /// The id of the pod's sandbox, once the runtime has told of one.
    pub sandbox: &'a watch::Receiver<Option<String>>,
    pub notices: &'a Notices,
    work: &'a RawValue,
}

impl WorkerTask<'_> {
    /// What the provider's other half has delegated.
    pub(crate) fn work<W: DeserializeOwned>(&self) -> Result<W> {
        let work = serde_json::from_str(self.work.get()).ok();
        work.context("the worker cannot read its work")
    }
}

/// The worker's whole life, which ends when the core hangs up.
pub(crate) fn serve(node_link: OwnedFd) -> BoxFuture<'static, Result<()>> {
    Box::pin(serve_node(node_link))
}

async fn serve_node(socket: OwnedFd) -> Result<()> {
    let (core, link) = link::open(socket)?;
    let outside = Arc::new(ThroughCore::new(core.clone()));
    let (configs, config) = watch::channel(Arc::default());
    let services = Arc::new(WorkerServices {
        config,
        outside: outside.clone(),
        shared: ByType::default(),
    });
    let mut pods = JoinSet::new();
    let take_news = |news, descriptor: Option<OwnedFd>| match news {
        NodeNews::Settings(settings) => apply(*settings, &outside, &configs),
        NodeNews::Link => {
            while pods.try_join_next().is_some() {}
            if let Some(socket) = descriptor {
                pods.spawn(serve_pod(socket, services.clone()));
            }
        }
    };
    tokio::select! {
        ended = link.run(take_news) => ended,
        never = send_heartbeats(&core) => match never {},
    }
}

fn apply(settings: Settings, outside: &ThroughCore, configs: &watch::Sender<Arc<Config>>) {
    outside.set_files(settings.files);
    let mut config = Config {
        vault: settings.vault,
        ..Config::default()
    };
    config.azure.ca_file = settings.azure_ca_file;
    config.aws.ca_file = settings.aws_ca_file;
    configs.send_replace(Arc::new(config));
}

async fn send_heartbeats(core: &Core) -> Infallible {
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        memory::release();
        core.tell(&NodeRequest::Heartbeat(Heartbeat {
            budgets_reached: budget::reached::take(),
            panics: PANICS.swap(0, Ordering::Relaxed),
            heap_bytes: memory::in_use(),
        }));
    }
}

/// If this ends or panics, the link closes, and the core delegates the work again.
async fn serve_pod(socket: OwnedFd, services: Arc<WorkerServices>) {
    if let Err(error) = work_for_pod(socket, &services).await {
        tracing::warn!(reason = format!("{error:#}"), "cannot do a pod's work");
    }
}

async fn work_for_pod(socket: OwnedFd, services: &WorkerServices) -> Result<()> {
    let (core, link) = link::open(socket)?;
    let sandbox = watch::Sender::new(None);
    let notices = Notices::default();
    let (begins, begun) = oneshot::channel::<Box<Begin>>();
    let mut begins = Some(begins);
    let take_news = |news, _| match news {
        PodNews::Begin(begin) => {
            sandbox.send_replace(begin.sandbox.clone());
            if let Some(begins) = begins.take() {
                let _ = begins.send(begin);
            }
        }
        PodNews::Sandbox(id) => _ = sandbox.send_replace(Some(id)),
        PodNews::Notice(notice) => notices.tell(notice),
    };
    let work = async {
        let begin = begun.await?;
        let config = services.config.borrow().clone();
        let task = WorkerTask {
            pod: &begin.pod,
            core: &core,
            services,
            sandbox: &sandbox.subscribe(),
            notices: &notices,
            work: &begin.work,
        };
        let provider = providers::named(&config, &begin.provider);
        if !begin.is_rehearsal {
            return provider.work(task).await;
        }
        let rehearsal = provider.work_at_rehearsal(task).await;
        core.end_rehearsal(rehearsal.unwrap_or_else(Rehearsal::from))?;
        std::future::pending().await
    };
    tokio::select! {
        ended = link.run(take_news) => ended,
        failure = work => failure.map(drop),
    }
}
