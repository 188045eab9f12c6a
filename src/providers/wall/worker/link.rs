//! The worker's end of one link.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{mpsc, oneshot};

use crate::model::limits;
use crate::model::rehearsal::Rehearsal;
use crate::providers::wall::frames;
use crate::providers::wall::messages::{FromCore, FromWorker};

type Replied = (Result<Box<RawValue>, String>, Option<OwnedFd>);
type Waiting = Mutex<HashMap<u64, oneshot::Sender<Replied>>>;
type Latest = Mutex<HashMap<&'static str, Vec<u8>>>;

enum Outgoing {
    Tell(Vec<u8>),
    /// Whatever is the latest under this key by the time that it is sent.
    Latest(&'static str),
    Ask(u64, Vec<u8>, oneshot::Sender<Replied>),
}

/// The core, as one piece of work sees it. Requests arrive there in the order in which they were made.
pub(crate) struct Core {
    outbox: mpsc::UnboundedSender<Outgoing>,
    latest: Arc<Latest>,
    next_id: AtomicU64,
}

/// Nothing is sent or received unless this runs.
pub(crate) struct Link {
    reader: OwnedReadHalf,
    writer: OwnedWriteHalf,
    outbox: mpsc::UnboundedReceiver<Outgoing>,
    latest: Arc<Latest>,
}

pub(crate) fn open(socket: OwnedFd) -> Result<(Arc<Core>, Link)> {
    let (reader, writer) = frames::open(socket)?;
    let (sender, outbox) = mpsc::unbounded_channel();
    sender.send(Outgoing::Tell(encode(&FromWorker::<()>::Begun)?))?;
    let core = Core {
        outbox: sender,
        latest: Arc::default(),
        next_id: AtomicU64::new(0),
    };
    let link = Link {
        reader,
        writer,
        outbox,
        latest: core.latest.clone(),
    };
    Ok((Arc::new(core), link))
}

fn encode(message: &FromWorker<impl Serialize>) -> Result<Vec<u8>> {
    let json = serde_json::to_vec(message)?;
    let most = limits::WORKER_MESSAGE_BYTES;
    ensure!(
        json.len() <= most,
        "a message to the core is over the limit of {most} bytes"
    );
    Ok(json)
}

fn encode_to_tell(request: &impl Serialize) -> Option<Vec<u8>> {
    let warn = |error: &anyhow::Error| tracing::warn!(reason = %error, "cannot tell the core");
    encode(&FromWorker::Tell(request)).inspect_err(warn).ok()
}

impl Core {
    /// Waits for nothing. If the core refuses the request, it ends the link.
    pub(crate) fn tell(&self, request: &impl Serialize) {
        if let Some(json) = encode_to_tell(request) {
            let _ = self.outbox.send(Outgoing::Tell(json));
        }
    }

    pub(super) fn end_rehearsal(&self, rehearsal: Rehearsal) -> Result<()> {
        let json = encode(&FromWorker::<()>::Rehearsed(rehearsal))?;
        Ok(self.outbox.send(Outgoing::Tell(json))?)
    }

    /// As `tell`, but it takes the place of an earlier request with this key that has not been sent yet.
    pub(crate) fn tell_latest(&self, key: &'static str, request: &impl Serialize) {
        if let Some(json) = encode_to_tell(request)
            && self.latest.lock().insert(key, json).is_none()
        {
            let _ = self.outbox.send(Outgoing::Latest(key));
        }
    }

    pub(crate) async fn ask<T: DeserializeOwned>(&self, request: impl Serialize) -> Result<T> {
        Ok(self.ask_with_socket(request).await?.0)
    }

    pub(crate) async fn ask_with_socket<T: DeserializeOwned>(
        &self,
        request: impl Serialize,
    ) -> Result<(T, Option<OwnedFd>)> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let json = encode(&FromWorker::Ask(id, request))?;
        let (sender, reply) = oneshot::channel();
        let _ = self.outbox.send(Outgoing::Ask(id, json, sender));
        let (result, descriptor) = reply.await.ok().context("the core has hung up")?;
        let json = result.map_err(|why| anyhow!(why))?;
        let value = serde_json::from_str(json.get()).ok();
        Ok((value.context("cannot read the core's reply")?, descriptor))
    }
}

impl Link {
    /// Ends when the core hangs up.
    pub(crate) async fn run<N: DeserializeOwned>(
        mut self,
        take_news: impl FnMut(N, Option<OwnedFd>),
    ) -> Result<()> {
        let waiting = Waiting::default();
        let write = async {
            while let Some(outgoing) = self.outbox.recv().await {
                let json = match outgoing {
                    Outgoing::Tell(json) => json,
                    Outgoing::Latest(key) => self.latest.lock().remove(key).unwrap_or_default(),
                    Outgoing::Ask(id, json, reply) => {
                        waiting.lock().insert(id, reply);
                        json
                    }
                };
                if frames::send(&mut self.writer, &json, None).await.is_err() {
                    return;
                }
            }
        };
        tokio::select! {
            () = write => Ok(()),
            ended = read(&mut self.reader, &waiting, take_news) => ended,
        }
    }
}

async fn read<N: DeserializeOwned>(
    reader: &mut OwnedReadHalf,
    waiting: &Waiting,
    mut take_news: impl FnMut(N, Option<OwnedFd>),
) -> Result<()> {
    while let Ok((length, descriptor)) = frames::read_length_and_descriptor(reader).await
        && let Ok(json) = frames::read_json(reader, length).await
    {
        let message = serde_json::from_slice(&json).ok();
        match message.context("cannot read the core's message")? {
            FromCore::News(news) => take_news(news, descriptor),
            FromCore::Reply(id, result) => {
                if let Some(reply) = waiting.lock().remove(&id) {
                    let _ = reply.send((result, descriptor));
                }
            }
        }
    }
    Ok(())
}
