//! Reads one link's requests within limits, and sends the replies.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::pin;

use anyhow::{Result, anyhow, ensure};
use futures_util::stream::{self, FuturesUnordered};
use futures_util::{FutureExt, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::{RawValue, to_raw_value};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;

use crate::model::limits;
use crate::model::rehearsal::Rehearsal;
use crate::providers::budget::{Hold, Pool};
use crate::providers::wall::frames;
use crate::providers::wall::messages::{FromCore, FromWorker};

pub(crate) struct Reply {
    json: Box<RawValue>,
    descriptor: Option<OwnedFd>,
}

impl Reply {
    pub(crate) fn of(value: &impl Serialize) -> Result<Self> {
        Ok(Self {
            json: to_raw_value(value)?,
            descriptor: None,
        })
    }

    pub(crate) fn done() -> Result<Self> {
        Self::of(&())
    }

    pub(crate) fn with_socket(self, socket: impl Into<OwnedFd>) -> Self {
        Self {
            descriptor: Some(socket.into()),
            ..self
        }
    }
}

/// What the core sends unasked.
pub(crate) struct News<N> {
    pub news: N,
    pub descriptor: Option<OwnedFd>,
}

impl<N> News<N> {
    pub(crate) fn plain(news: N) -> Self {
        Self {
            news,
            descriptor: None,
        }
    }
}

/// Serves until the worker hangs up, or gives a rehearsal's result. All that it has sent by then is carried out, as far as that needs no waiting.
///
/// A request counts against `room` until it has been carried out.
pub(crate) async fn serve<N, R, F>(
    socket: OwnedFd,
    mut news: mpsc::Receiver<News<N>>,
    room: &Pool,
    on_begun: impl Fn(),
    carry_out: impl Fn(R) -> F,
) -> Result<Option<Rehearsal>>
where
    N: Serialize,
    R: DeserializeOwned,
    F: Future<Output = Result<Reply>>,
{
    let (reader, mut writer) = frames::open(socket)?;
    let read = |mut reader| async move { Some((receive::<R>(&mut reader, room).await, reader)) };
    let mut messages = pin!(stream::unfold(reader, read));
    let mut running = FuturesUnordered::new();
    loop {
        let (id, result) = tokio::select! {
            Some(message) = messages.next(), if running.len() < limits::WORKER_REQUESTS => {
                let (id, request, hold) = match message? {
                    None => return Ok(None),
                    Some((FromWorker::Rehearsed(rehearsal), _)) => return Ok(Some(rehearsal)),
                    Some((FromWorker::Begun, _)) => {
                        on_begun();
                        continue;
                    }
                    Some((FromWorker::Tell(request), hold)) => (None, request, hold),
                    Some((FromWorker::Ask(id, request), hold)) => (Some(id), request, hold),
                };
                let mut work = Box::pin(carry_out(request).map(move |result| {
                    drop(hold);
                    (id, result)
                }));
                // To begin it here keeps the requests in their order.
                match (&mut work).now_or_never() {
                    Some(done) => done,
                    None => {
                        running.push(work);
                        continue;
                    }
                }
            }
            Some(done) = running.next() => done,
            Some(News { news, descriptor }) = news.recv() => {
                let json = serde_json::to_vec(&FromCore::News(news))?;
                send(&mut writer, &json, descriptor).await?;
                continue;
            }
        };
        match id {
            Some(id) => reply(&mut writer, id, result).await?,
            None => _ = result?,
        }
    }
}

/// `None` when the worker has hung up.
async fn receive<R: DeserializeOwned>(
    reader: &mut OwnedReadHalf,
    room: &Pool,
) -> Result<Option<(FromWorker<R>, Hold)>> {
    let Ok(length) = frames::read_length(reader).await else {
        return Ok(None);
    };
    let most = limits::WORKER_MESSAGE_BYTES;
    ensure!(
        length <= most,
        "the worker sent a message over the limit of {most} bytes"
    );
    let hold = room.hold_in_time(length).await;
    let Ok(json) = frames::read_json(reader, length).await else {
        return Ok(None);
    };
    // Serde's own message may quote a value, which may be a secret.
    let message = serde_json::from_slice(&json);
    let message = message.map_err(|_| anyhow!("the worker sent what is no request"))?;
    Ok(Some((message, hold)))
}

async fn reply(writer: &mut OwnedWriteHalf, id: u64, result: Result<Reply>) -> Result<()> {
    let (result, descriptor) = match result {
        Ok(Reply { json, descriptor }) => (Ok(json), descriptor),
        Err(error) => (Err(format!("{error:#}")), None),
    };
    let json = serde_json::to_vec(&FromCore::<()>::Reply(id, result))?;
    Ok(send(writer, &json, descriptor).await?)
}

/// A worker that has hung up is no failure here, since what it has sent is still to be read.
async fn send(
    writer: &mut OwnedWriteHalf,
    json: &[u8],
    descriptor: Option<OwnedFd>,
) -> io::Result<()> {
    use io::ErrorKind::{BrokenPipe, ConnectionReset};
    match frames::send(writer, json, descriptor).await {
        Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => Ok(()),
        sent => sent,
    }
}
