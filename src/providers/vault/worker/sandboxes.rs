//! Secrets that are rendered once are rendered again for each new sandbox, where the agent's init container would run again.

use std::convert::Infallible;

use super::session::Session;
use super::task::{SessionPlan, SessionTask};
use crate::model::time::Moment;
use crate::providers::keep::Progress;
use crate::providers::vault::messages::Record;
use crate::providers::vault::setup::Files;

/// Runs `keep`, and starts it afresh with no session in each new sandbox. Containers wait until their sandbox has been
/// reported, so none starts with the files of the last.
pub(super) async fn keep_in_each<F: Future<Output = Infallible>>(
    plan: SessionPlan<'_>,
    keep: impl Fn() -> F,
) -> Infallible {
    let task = plan.task;
    loop {
        let sandbox = tokio::select! {
            never = keep() => match never {},
            sandbox = until_replaced(task) => sandbox,
        };
        task.report(Progress::Ready(Some(Moment::now())));
        forget_secrets(plan, &sandbox).await;
    }
}

/// Reports the sandbox that the files are for, and gives the first other one.
async fn until_replaced(task: SessionTask<'_>) -> String {
    let known = match task.stored(Record::Sandbox).await {
        Some(known) => known,
        None => {
            let first = sandbox_other_than(task, "").await;
            task.save(Record::Sandbox, &first);
            first
        }
    };
    task.report(Progress::Endpoint(known.clone(), Ok(())));
    sandbox_other_than(task, &known).await
}

async fn sandbox_other_than(task: SessionTask<'_>, known: &str) -> String {
    let mut sandboxes = task.sandbox.clone();
    loop {
        let sandbox = sandboxes.borrow_and_update().clone();
        if let Some(sandbox) = sandbox.filter(|sandbox| sandbox != known) {
            return sandbox;
        }
        if sandboxes.changed().await.is_err() {
            return std::future::pending().await;
        }
    }
}

async fn forget_secrets(plan: SessionPlan<'_>, sandbox: &str) {
    let task = plan.task;
    let old: Session = task.stored(plan.record).await.unwrap_or_default();
    // A wrapping token works only once.
    let new = Session {
        unwrapped: old.unwrapped,
        ..Session::default()
    };
    task.save(plan.record, &new);
    task.save(Record::View, &Files::new());
    task.save(Record::Sandbox, &sandbox);
}
