//! Work that the worker does once: a revocation, or `doctor`'s check.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use serde_json::value::RawValue;
use tokio::sync::mpsc;

use crate::host::store::Folder;
use crate::model::pod::Pod;
use crate::model::{limits, text};
use crate::providers::Services;
use crate::providers::vault::NAME;
use crate::providers::vault::messages::{Record, Request, SessionRequest, Work};
use crate::providers::wall::root::{Broker, Delegation, Reply};

struct OneOff<'a> {
    /// That of the pod which has ended.
    folder: Option<&'a Folder>,
    outcome: mpsc::Sender<Result<String, String>>,
}

impl Broker for OneOff<'_> {
    type Request = Request;

    async fn serve(&self, request: Request) -> Result<Reply> {
        use Record::{Session, View};
        match (request, self.folder) {
            (Request::Session(SessionRequest::Load(record @ (Session | View))), Some(folder)) => {
                Reply::of(&folder.read::<Box<RawValue>>(record.name())?)
            }
            (Request::Done(outcome), _) => {
                let _ = self.outcome.try_send(outcome);
                Reply::done()
            }
            _ => bail!("this work allows no such request"),
        }
    }

    /// A revocation waits for the next worker, and `doctor` does not.
    fn report_outage(&self, why: &str) {
        if self.folder.is_none() {
            let _ = self.outcome.try_send(Err(why.into()));
        }
    }
}

pub(super) async fn run(
    services: &Services,
    pod: &Pod,
    folder: Option<&Folder>,
    work: &Work,
    limit: Duration,
) -> Result<String> {
    let (outcome, mut outcomes) = mpsc::channel(1);
    let broker = OneOff { folder, outcome };
    let delegation = Delegation {
        provider: NAME,
        pod,
        work,
        network: None,
        notices: None,
    };
    tokio::select! {
        never = services.worker.delegate(delegation, &broker) => match never {},
        Some(outcome) = outcomes.recv() => outcome.map_err(|why| anyhow!(text::clip(&why, limits::WORKER_REASON_CHARACTERS))),
        () = tokio::time::sleep(limit) => bail!("the worker has not done it within {limit:?}"),
    }
}
