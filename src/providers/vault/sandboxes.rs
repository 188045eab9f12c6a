//! Secrets that are rendered once are rendered again for each new sandbox, where the agent's init container would run again.

use std::convert::Infallible;

use anyhow::Result;

use super::mounted;
use super::run::Work;
use super::session::Session;
use super::setup::Files;
use crate::model::sandbox::Network;
use crate::model::time::Moment;
use crate::providers::keep::{Progress, Retry, WAITING_POD_RETRY, stored};

/// The id of the sandbox that the files are for.
const RECORD: &str = "vault-sandbox";

/// Runs `keep`, and starts it afresh with no session in each new sandbox. Containers wait until their sandbox has been
/// reported, so none starts with the files of the last.
pub(super) async fn keep_in_each<F: Future<Output = Infallible>>(
    work: Work<'_>,
    keep: impl Fn() -> F,
) -> Infallible {
    let task = work.task;
    loop {
        let sandbox = tokio::select! {
            never = Box::pin(keep()) => match never {},
            sandbox = until_replaced(work) => sandbox,
        };
        (task.report)(Progress::Ready(Some(Moment::now())));
        let forget = || std::future::ready(forget_secrets(work, &sandbox));
        Retry::new(WAITING_POD_RETRY)
            .until_ok(task.report, forget)
            .await;
    }
}

/// Reports the sandbox that the files are for, and gives the first other one.
async fn until_replaced(work: Work<'_>) -> String {
    let task = work.task;
    let known = match stored(task.folder, RECORD, task.report).await {
        Some(known) => known,
        None => {
            let first = sandbox_other_than(work, "").await;
            // Without it, only a sandbox that is replaced while no daemon runs keeps the old files.
            let _ = task.folder.save(RECORD, &first);
            first
        }
    };
    (task.report)(Progress::Endpoint(known.clone(), Ok(())));
    sandbox_other_than(work, &known).await
}

async fn sandbox_other_than(work: Work<'_>, known: &str) -> String {
    let mut networks = work.network.clone();
    let other = |network: &Option<Network>| {
        let sandbox = network.as_ref().map(|network| network.sandbox.clone());
        sandbox.filter(|sandbox| sandbox != known)
    };
    loop {
        if let Some(sandbox) = other(&networks.borrow_and_update()) {
            return sandbox;
        }
        if networks.changed().await.is_err() {
            return std::future::pending().await;
        }
    }
}

fn forget_secrets(work: Work<'_>, sandbox: &str) -> Result<()> {
    let folder = work.task.folder;
    let old: Session = folder.read(work.record)?.unwrap_or_default();
    // A wrapping token works only once.
    let new = Session {
        unwrapped: old.unwrapped,
        ..Session::default()
    };
    folder.save(work.record, &new)?;
    folder.save(mounted::RECORD, &Files::new())?;
    folder.save(RECORD, &sandbox)
}
