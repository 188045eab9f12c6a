//! The daemon's HTTP server: `/healthz`, `/readyz`, `/metrics` and a status that names no pod. The sockets, which only root can
//! reach, also have `/status` and the answer to the gate's question whether to wait.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::Full;
use hyper::server::conn::http1;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::metrics::Metrics;
use super::quiet::QuietMoment;
use super::report::Reporter;
use crate::host::files;
use crate::model::status::{ANONYMOUS_STATUS_PATH, QUIET_MOMENT_PATH};

const MAX_CONNECTIONS: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(10);
const PORT_RETRY: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
enum Caller {
    /// On one of the sockets.
    Root,
    /// On the port, where no answer may name a pod.
    Anyone,
}

pub(super) struct Server {
    pub reporter: Reporter,
    pub metrics: Arc<Metrics>,
    pub quiet_moment: QuietMoment,
}

pub(super) fn bind(path: &Path) -> Result<UnixListener> {
    let bind = || {
        files::remove(path)?;
        let listener = UnixListener::bind(path)?;
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o600)).map(|()| listener)
    };
    bind().with_context(|| format!("cannot listen on {}", path.display()))
}

impl Server {
    pub(super) async fn on_socket(self: Arc<Self>, listener: UnixListener) -> Infallible {
        self.accept(Caller::Root, || async { Ok(listener.accept().await?.0) })
            .await
    }

    pub(super) async fn on_port(self: Arc<Self>, address: Option<SocketAddr>) -> Infallible {
        let Some(address) = address else {
            return std::future::pending().await;
        };
        // A port that is taken is no reason to stop serving pods.
        let listener = loop {
            match TcpListener::bind(address).await {
                Ok(listener) => break listener,
                Err(reason) => {
                    tracing::error!(%address, %reason, "cannot serve metrics; set another --metrics-address")
                }
            }
            sleep(PORT_RETRY).await;
        };
        self.accept(Caller::Anyone, || async { Ok(listener.accept().await?.0) })
            .await
    }

    async fn accept<S, F>(self: Arc<Self>, caller: Caller, next: impl Fn() -> F) -> Infallible
    where
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
        F: Future<Output = std::io::Result<S>>,
    {
        let mut connections = JoinSet::new();
        loop {
            let accepted = tokio::select! {
                accepted = next(), if connections.len() < MAX_CONNECTIONS => accepted,
                Some(_) = connections.join_next() => continue,
            };
            let Ok(stream) = accepted else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let server = self.clone();
            let service = hyper::service::service_fn(move |request: Request<_>| {
                let server = server.clone();
                async move { server.answer(request.uri().path(), caller).await }
            });
            let connection = http1::Builder::new()
                .keep_alive(false)
                .serve_connection(TokioIo::new(stream), service);
            connections.spawn(tokio::time::timeout(TIMEOUT, connection));
        }
    }

    async fn answer(&self, path: &str, caller: Caller) -> Result<Response<Full<Bytes>>> {
        match (path, caller) {
            ("/healthz", _) => text(200, "ok"),
            ("/readyz", _) => match (self.reporter.readiness(), caller) {
                (Ok(()), _) => text(200, "ok"),
                (Err(why), Caller::Root) => text(503, &why),
                (Err(_), Caller::Anyone) => text(503, "not ready; `bookend status` says why"),
            },
            ("/metrics", _) => {
                let retention = self.reporter.config.borrow().metrics.retention.0;
                self.metrics
                    .prune(&self.reporter.pods.namespaces(), retention);
                let body = self.metrics.render(&self.reporter.status())?;
                respond(
                    200,
                    "application/openmetrics-text; version=1.0.0; charset=utf-8",
                    body,
                )
            }
            ("/status", Caller::Root) => respond(
                200,
                "application/json",
                serde_json::to_string(&self.reporter.status())?,
            ),
            (ANONYMOUS_STATUS_PATH, _) => respond(
                200,
                "application/json",
                serde_json::to_string(&self.reporter.status().anonymous())?,
            ),
            // While this daemon guards the node, a gate that has to register again can wait.
            (QUIET_MOMENT_PATH, Caller::Root) => {
                let is_serving = self.reporter.health.is_connected();
                if is_serving && self.quiet_moment.pod_in_the_way().await.is_some() {
                    return text(409, "a pod is stopping");
                }
                text(200, "ok")
            }
            _ => text(404, "not found"),
        }
    }
}

fn text(status: u16, line: &str) -> Result<Response<Full<Bytes>>> {
    respond(status, "text/plain; charset=utf-8", format!("{line}\n"))
}

fn respond(status: u16, content_type: &str, body: String) -> Result<Response<Full<Bytes>>> {
    Ok(Response::builder()
        .status(status)
        .header("content-type", content_type)
        .body(body.into())?)
}

#[cfg(test)]
mod tests {
    use tokio::sync::watch;

    use super::*;
    use crate::clients::cri::Cri;
    use crate::daemon::role::Role;
    use crate::providers::wall::root::{Launch, Worker};

    #[tokio::test]
    async fn the_port_serves_nothing_that_names_a_pod() {
        let folder = tempfile::tempdir().unwrap();
        let reporter = Reporter {
            node_name: "node".into(),
            config: watch::channel(Arc::default()).1,
            health: Arc::default(),
            role: Role::open(folder.path()).unwrap().into(),
            pods: Arc::default(),
            worker: Worker::new(Launch::Process, watch::channel(Arc::default()).1, None).into(),
        };
        let cri = Cri::new(&folder.path().join("cri.sock")).unwrap();
        let server = Server {
            reporter,
            metrics: Arc::default(),
            quiet_moment: QuietMoment {
                pods: Arc::default(),
                cri,
            },
        };
        for (path, want_for_root, want_for_anyone) in [
            ("/healthz", 200, 200),
            ("/readyz", 503, 503),
            ("/metrics", 200, 200),
            ("/status", 200, 404),
            (QUIET_MOMENT_PATH, 200, 404),
        ] {
            let status =
                async |caller| server.answer(path, caller).await.unwrap().status().as_u16();
            assert_eq!(status(Caller::Root).await, want_for_root, "{path}");
            assert_eq!(status(Caller::Anyone).await, want_for_anyone, "{path}");
        }
    }
}
