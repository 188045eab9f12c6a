//! An HTTP server inside a pod's network namespace, in place of a proxy or an agent.
//!
//! Each pod has a listener of its own, so the namespace that a connection arrives in is all that says whose it is.

pub(super) mod bodies;

use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::{Request, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::budget::{Hold, PodBudget};
use super::keep::{PodTask, Progress, WAITING_POD_RETRY, stored};
use crate::host;
use crate::model::limits;
use crate::model::sandbox::Network;
use crate::model::time::Backoff;

const RECORD: &str = "sandbox";
/// The pause after there was no room for a connection.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves the pod's newest sandbox. `listen` runs inside its network namespace, and `what` names the server in messages.
pub(super) async fn keep_listening<F: Future<Output = Infallible>>(
    task: PodTask<'_>,
    mut networks: watch::Receiver<Option<Network>>,
    what: &str,
    listen: impl Fn() -> io::Result<std::net::TcpListener> + Copy + Send + 'static,
    serve: impl Fn(Arc<File>, TcpListener) -> F,
) -> Infallible {
    let known = networks.borrow_and_update().clone();
    let mut network = match known {
        Some(known) => Some(known),
        None => Box::pin(stored(task.folder, RECORD, task.report)).await,
    };
    loop {
        let serving = async {
            let Some(network) = &network else {
                return std::future::pending().await;
            };
            let mut backoff = Backoff::new(Duration::from_millis(20), WAITING_POD_RETRY);
            loop {
                let opened = open(task, network, listen).await;
                let opened = opened.map_err(|error| format!("cannot serve {what}: {error:#}"));
                let outcome = opened.as_ref().map(drop).map_err(String::clone);
                (task.report)(Progress::Endpoint(network.sandbox.clone(), outcome));
                match opened {
                    Ok((namespace, listener)) => return serve(namespace, listener).await,
                    Err(_) => backoff.wait().await,
                }
            }
        };
        let replaced = async {
            let new = networks
                .wait_for(|new| new.is_some() && *new != network)
                .await;
            new.map(|new| new.clone())
        };
        network = tokio::select! { never = serving => match never {}, Ok(new) = replaced => new };
    }
}

async fn open(
    task: PodTask<'_>,
    network: &Network,
    listen: impl Fn() -> io::Result<std::net::TcpListener> + Send + 'static,
) -> anyhow::Result<(Arc<File>, TcpListener)> {
    task.folder.save(RECORD, network)?;
    let network = network.clone();
    let inside = move || {
        let namespace = namespace_of(&network)?;
        let listener = host::in_network(&namespace, listen)?;
        listener.set_nonblocking(true)?;
        Ok((namespace, listener))
    };
    let (namespace, listener) = host::blocking(inside).await?;
    Ok((Arc::new(namespace), TcpListener::from_std(listener)?))
}

/// Never the node's own. Blocks.
fn namespace_of(network: &Network) -> io::Result<File> {
    let handler = &network.runtime_handler;
    if ["kata", "runsc", "gvisor"]
        .iter()
        .any(|name| handler.contains(name))
    {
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

/// Dropping this future closes every connection.
pub(super) async fn serve_http<F: Future<Output = Response<Full<Bytes>>>>(
    listener: TcpListener,
    budget: &PodBudget,
    answer: impl Fn(Request<Incoming>) -> F,
) -> Infallible {
    let mut connections = FuturesUnordered::new();
    loop {
        let accepted = tokio::select! {
            // At the limit, further connections wait in the listener's queue.
            accepted = accept(&listener, budget), if connections.len() < limits::METADATA_CONNECTIONS => accepted,
            Some(_) = connections.next() => continue,
        };
        let Ok((stream, place)) = accepted else {
            tokio::time::sleep(ACCEPT_PAUSE).await; // out of descriptors, as a rule
            continue;
        };
        let service =
            hyper::service::service_fn(|request| answer(request).map(Ok::<_, Infallible>));
        let connection = hyper::server::conn::http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(limits::METADATA_HEADER_TIME)
            .max_buf_size(limits::METADATA_HEADER_BYTES)
            .half_close(true)
            .serve_connection(TokioIo::new(stream), service);
        connections.push(budget.metered(connection).map(|_| drop(place)));
    }
}

/// Waits for room in the pod's budget, and then for a connection.
async fn accept(listener: &TcpListener, budget: &PodBudget) -> io::Result<(TcpStream, Hold)> {
    let mut place = budget.connections.hold();
    while place.resize(1).is_err() {
        tokio::time::sleep(ACCEPT_PAUSE).await;
    }
    let (stream, _) = listener.accept().await?;
    // A client that stops reading would keep its answer in memory.
    SockRef::from(&stream).set_tcp_user_timeout(Some(limits::METADATA_BODY_TIME))?;
    Ok((stream, place))
}
