//! Has a provider try what it would do for a pod that is only observed.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use tokio::sync::Semaphore;

use super::metrics::Metrics;
use super::pods::Entry;
use crate::model::rehearsal::Rehearsal;
use crate::model::time::Backoff;
use crate::providers::Provider;
use crate::providers::keep::Assignment;

/// When the setting is turned on, all of a node's pods are due at once.
const AT_ONCE: usize = 8;
/// The range of the pause after a failure, which someone may correct in the store.
const FIRST_RETRY: Duration = Duration::from_secs(10);
const LONGEST_RETRY: Duration = Duration::from_secs(600);

struct Slots(Semaphore);

/// It is dropped when the pod's plan may have changed.
pub(super) async fn run(
    provider: &dyn Provider,
    work: Assignment<'_>,
    entry: &Entry,
    metrics: &Metrics,
) -> Infallible {
    let name = provider.name();
    let show = |rehearsal| {
        let state = &entry.state;
        state.send_modify(|state| _ = state.rehearsals.insert(name.into(), rehearsal));
    };
    show(Rehearsal::Running);
    let slots = work.services.shared.get(|| Slots(Semaphore::new(AT_ONCE)));
    let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY);
    loop {
        let slot = slots.0.acquire().await;
        let rehearsal = provider.rehearse(work).await;
        drop(slot);
        metrics.rehearsed(&work.task.pod.metadata.namespace, name, rehearsal.label());
        show(rehearsal.clone());
        let pod = entry.name();
        let Rehearsal::Failed(reason) = rehearsal else {
            tracing::info!(pod, provider = name, reason = %rehearsal, "rehearsed");
            return pending().await;
        };
        tracing::warn!(pod, provider = name, reason, "would fail");
        backoff.wait().await;
    }
}
