//! HTTP calls over a connection of our own making, such as one from inside a pod's network namespace.

use std::fs::File;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream};

use crate::host;

/// Connects as the pod would, under its routes and its network policy. `mark` marks the connection's packets.
pub async fn connect_in(
    namespace: Arc<File>,
    address: SocketAddr,
    mark: Option<u32>,
) -> Result<TcpStream> {
    let make = move || {
        let socket = Socket::new(
            Domain::for_address(address),
            Type::STREAM.nonblocking(),
            None,
        )?;
        mark.map_or(Ok(()), |mark| socket.set_mark(mark))?;
        Ok(socket)
    };
    let socket = host::blocking(move || host::in_network(&namespace, make)).await?;
    TcpSocket::from_std_stream(socket.into())
        .connect(address)
        .await
        .with_context(|| format!("cannot connect to {address}"))
}

/// Sends one request, and reads the whole answer, up to `most` bytes.
pub async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<Full<Bytes>>,
    most: usize,
) -> Result<Response<Bytes>> {
    let read = |body| async move {
        let body = Limited::new(body, most).collect().await;
        Ok(body.map_err(|error| anyhow!("{error}"))?.to_bytes())
    };
    exchange_with(stream, request, read).await
}

/// As `exchange`, where `read` takes the answer's body.
pub(crate) async fn exchange_with<F: Future<Output = Result<Bytes>>>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<Full<Bytes>>,
    read: impl FnOnce(Incoming) -> F,
) -> Result<Response<Bytes>> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let call = async move {
        let (head, body) = sender.send_request(request).await?.into_parts();
        Ok(Response::from_parts(head, read(body).await?))
    };
    // The connection ends when the call drops its sender, and any error of its own reaches the call too.
    tokio::join!(call, connection).0
}
