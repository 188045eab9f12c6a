//! The runtime's CRI service, as the one thing that Bookend needs of it: a call.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result};
use bytes::{Buf, BufMut, Bytes};
use futures_util::future::BoxFuture;
use hyper::http::uri::PathAndQuery;
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::transport::{Channel, Endpoint};

const MOST_ANSWER_BYTES: usize = 64 << 20;

/// containerd, or the simulation's model of it.
pub(crate) trait Runtime: fmt::Debug + Send + Sync {
    /// The request and the answer are encoded messages. To drop the future cancels the call.
    fn call(&self, method: &'static str, request: Bytes) -> BoxFuture<'_, Result<Bytes, Status>>;
}

#[derive(Debug)]
pub(super) struct Grpc(Channel);

impl Grpc {
    pub(super) fn new(socket: &Path) -> Result<Self> {
        let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display()))
            .with_context(|| format!("{} cannot be a socket's path", socket.display()))?;
        Ok(Self(endpoint.connect_lazy()))
    }
}

impl Runtime for Grpc {
    fn call(&self, method: &'static str, request: Bytes) -> BoxFuture<'_, Result<Bytes, Status>> {
        let client = tonic::client::Grpc::new(self.0.clone());
        let mut client = client.max_decoding_message_size(MOST_ANSWER_BYTES);
        Box::pin(async move {
            let ready = client.ready().await;
            ready.map_err(|error| Status::unavailable(error.to_string()))?;
            let request = tonic::Request::new(request);
            let path = PathAndQuery::from_static(method);
            Ok(client.unary(request, path, Encoded).await?.into_inner())
        })
    }
}

/// Passes messages through as they are.
struct Encoded;

impl Codec for Encoded {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Encoded {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, into: &mut EncodeBuf<'_>) -> Result<(), Status> {
        into.put(message);
        Ok(())
    }
}

impl Decoder for Encoded {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, from: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(from.copy_to_bytes(from.remaining())))
    }
}
