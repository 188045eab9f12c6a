//! An HTTP server inside a pod's network namespace, in place of a proxy or an agent. The core opens its socket.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::{Request, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde::Serialize;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::link::Core;
use crate::model::limits;
use crate::model::time::Backoff;
use crate::providers::budget::{Hold, PodBudget};
use crate::providers::keep::WAITING_POD_RETRY;

/// The pause after there was no room for a connection.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves the pod's newest sandbox. `request` asks the core for a listener there, and the core reports how that went.
pub(crate) async fn keep_listening<F: Future<Output = Infallible>>(
    core: &Core,
    request: impl Serialize + Sync,
    mut sandboxes: watch::Receiver<Option<String>>,
    serve: impl Fn(TcpListener) -> F,
) -> Infallible {
    let mut backoff = Backoff::new(Duration::from_millis(20), WAITING_POD_RETRY);
    loop {
        sandboxes.mark_unchanged();
        match listen(core, &request).await {
            Ok(Some((sandbox, listener))) => {
                backoff.reset();
                tokio::select! {
                    never = serve(listener) => return never,
                    () = until_other_than(&sandbox, &mut sandboxes) => {}
                }
            }
            Ok(None) => until_other_than("", &mut sandboxes).await,
            Err(_) => tokio::select! {
                () = backoff.wait() => {}
                () = until_other_than("", &mut sandboxes) => backoff.reset(),
            },
        }
    }
}

/// `None` if the pod has no sandbox yet.
async fn listen(core: &Core, request: impl Serialize) -> Result<Option<(String, TcpListener)>> {
    let (Some(sandbox), Some(socket)) = core.ask_with_socket(request).await? else {
        return Ok(None);
    };
    let listener = std::net::TcpListener::from(socket);
    listener.set_nonblocking(true)?;
    Ok(Some((sandbox, TcpListener::from_std(listener)?)))
}

/// Only what the core tells from now on counts.
async fn until_other_than(known: &str, sandboxes: &mut watch::Receiver<Option<String>>) {
    while sandboxes.changed().await.is_ok() {
        if sandboxes.borrow_and_update().as_deref() != Some(known) {
            return;
        }
    }
    std::future::pending().await
}

/// Dropping this future closes every connection.
pub(crate) async fn serve_http<F: Future<Output = Response<Full<Bytes>>>>(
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
