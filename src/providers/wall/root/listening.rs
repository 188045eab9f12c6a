//! Opens a listening socket inside a pod's network namespace, for the worker to serve.
//!
//! Each pod has a listener of its own, so the namespace that a connection arrives in is all that says whose it is.

use std::fs::File;
use std::io;
use std::net::TcpListener;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::Reply;
use crate::clients::cri::Cri;
use crate::host;
use crate::model::sandbox::{Network, is_sandboxed};
use crate::providers::keep::{PodTask, Progress, stored};

const RECORD: &str = "sandbox";

pub(crate) struct Listening<'a> {
    task: PodTask<'a>,
    /// Names the server in messages.
    what: &'static str,
    networks: &'a watch::Receiver<Option<Network>>,
    /// The released library's endpoint has none.
    cri: Option<&'a Cri>,
    /// Where an earlier daemon listened. It stands in until the runtime tells of a sandbox.
    stored: Option<Network>,
    /// That of the last listener.
    namespace: Mutex<Option<Arc<File>>>,
}

impl<'a> Listening<'a> {
    pub(crate) async fn new(
        task: PodTask<'a>,
        what: &'static str,
        networks: &'a watch::Receiver<Option<Network>>,
        cri: Option<&'a Cri>,
    ) -> Self {
        Self {
            task,
            what,
            networks,
            cri,
            stored: stored(task.folder, RECORD, task.report).await,
            namespace: Mutex::default(),
        }
    }

    fn newest(&self) -> Option<Network> {
        self.networks.borrow().clone().or(self.stored.clone())
    }

    pub(crate) fn namespace(&self) -> Result<Arc<File>> {
        let namespace = self.namespace.lock().clone();
        namespace.context("the pod has no listener")
    }

    /// Runs `listen` in the newest sandbox. The reply has that sandbox's id, or none if there is no sandbox yet.
    pub(crate) async fn open(
        &self,
        listen: impl FnOnce() -> io::Result<TcpListener> + Send + 'static,
    ) -> Result<Reply> {
        let Some(network) = self.newest() else {
            return Reply::of(&None::<String>);
        };
        let opened = self.open_in(&network, listen).await;
        let opened = opened.map_err(|error| format!("cannot serve {}: {error:#}", self.what));
        let outcome = opened.as_ref().map(drop).map_err(String::clone);
        (self.task.report)(Progress::Endpoint(network.sandbox.clone(), outcome));
        let listener = opened.map_err(|why| anyhow!(why))?;
        Ok(Reply::of(&Some(network.sandbox))?.with_socket(listener))
    }

    async fn open_in(
        &self,
        network: &Network,
        listen: impl FnOnce() -> io::Result<TcpListener> + Send + 'static,
    ) -> Result<TcpListener> {
        let mut network = network.clone();
        // If containerd 2.3 is killed while it starts a sandbox, the sandbox runs, and NRI knows none of its namespaces.
        if let (None, Some(cri)) = (&network.namespace, self.cri) {
            network.namespace = cri.network_namespace(&network.sandbox).await?;
        }
        self.task.folder.save(RECORD, &network)?;
        let inside = move || {
            let namespace = namespace_of(&network)?;
            let listener = host::in_network(&namespace, listen)?;
            Ok((namespace, listener))
        };
        let (namespace, listener) = host::blocking(inside).await?;
        *self.namespace.lock() = Some(Arc::new(namespace));
        Ok(listener)
    }

    /// The listener has ended with its worker, so containers have to wait for the next.
    pub(crate) fn report_outage(&self, why: &str) {
        if let Some(network) = self.newest() {
            let why = format!("cannot serve {}: {why}", self.what);
            (self.task.report)(Progress::Endpoint(network.sandbox, Err(why)));
        }
    }
}

/// Never the node's own. Blocks.
fn namespace_of(network: &Network) -> io::Result<File> {
    let handler = &network.runtime_handler;
    if is_sandboxed(handler) {
        return Err(io::Error::other(format!(
            "the runtime {handler} has a network stack of its own; keep the sidecar"
        )));
    }
    let none = || io::Error::other("the pod has no network namespace of its own");
    let path = network.namespace.as_ref().ok_or_else(none)?;
    let unopened = |error: io::Error| {
        io::Error::new(
            error.kind(),
            format!("cannot open the pod's network at {path}: {error}"),
        )
    };
    let namespace = host::in_host_mounts(|| File::open(path).map_err(unopened))?;
    if host::is_own_network(&namespace)? {
        return Err(none());
    }
    Ok(namespace)
}
