//! Has kubelet try a refused container again as soon as it can start.
//!
//! By itself, kubelet tries again only every 10 to 16 s. But it also does so when it sees that one of the pod's containers
//! has gone. So this creates a placeholder in the pod's sandbox, never starts it, and removes it at the right moment.
//! It is off unless `nri.wakeKubelet` is set. Nothing depends on it: if it fails, the container starts at kubelet's next try.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{sleep, timeout};

use super::creation::Creation;
use super::pods::{Entry, PodState};
use super::tasks::Tasks;
use crate::admission::{Cause, Verdict};
use crate::clients::cri::Cri;
use crate::model::time::Moment;

/// Kubelet lists the containers once a second, and has to see the placeholder before it can miss it.
const UNTIL_SEEN: Duration = Duration::from_millis(1300);
/// A new pod's second try comes within this time anyway, when kubelet sees that its sandbox has started.
const SECOND_TRY: Duration = Duration::from_secs(1);
/// A placeholder is kept no longer. If the sandbox died meanwhile, kubelet would take it for a sign that the pod has run,
/// and under `restartPolicy: Never` would make no new sandbox until it has gone.
const LONGEST_WAIT: Duration = Duration::from_secs(8);
/// One that is older was left by a daemon that has ended.
const ABANDONED_AFTER: Duration = Duration::from_secs(15);

/// What would become of kubelet's next try. A pod has the best of its containers'.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum NextTry {
    NothingWaits,
    /// Only a person can change the answer.
    Invalid,
    NotYet,
    CanStart,
}

impl NextTry {
    fn of(verdict: &Verdict<'_>) -> Self {
        let Verdict::Refuse(refusals) = verdict else {
            return Self::CanStart;
        };
        let is_invalid = refusals
            .iter()
            .any(|refusal| refusal.cause == Cause::Invalid);
        if is_invalid {
            Self::Invalid
        } else {
            Self::NotYet
        }
    }
}

pub(super) struct Waker<'a> {
    pub tasks: &'a Tasks,
    pub entry: &'a Entry,
    pub cri: &'a Cri,
}

impl Waker<'_> {
    pub(super) async fn run(self) -> Infallible {
        // Most waits are short. So for a pod's first, the placeholder is made ahead, and only has to be removed.
        self.until(|next_try| next_try >= NextTry::NotYet).await;
        sleep(SECOND_TRY).await;
        loop {
            if let Err(error) = self.wake().await {
                let reason = format!("{error:#}");
                tracing::info!(pod = self.entry.name(), reason, "cannot wake kubelet");
            }
            // Each refusal gets one placeholder at most.
            if self.next_try(&self.entry.state.borrow()) == NextTry::CanStart {
                self.entry
                    .state
                    .send_modify(|state| state.containers.forget_refused_tries());
            }
            self.until(|next_try| next_try == NextTry::CanStart).await;
        }
    }

    async fn wake(&self) -> Result<()> {
        let (Some(pod), Some((sandbox, container))) = (self.entry.pod(), self.first_refused())
        else {
            return Ok(());
        };
        if !self.tasks.config().nri.wake_kubelet || self.entry.object.borrow().is_terminating() {
            return Ok(());
        }
        // Kubelet has pulled this image, since it got as far as the creation.
        let container = pod.container(&container);
        let image = &container.context("the pod has no such container")?.image;
        let id = self
            .cri
            .create_placeholder(&pod.metadata, &sandbox, image)
            .await?;
        sleep(UNTIL_SEEN).await;
        let is_over = self.until(|next_try| next_try != NextTry::NotYet);
        let _ = timeout(LONGEST_WAIT, is_over).await;
        self.cri.remove_placeholder(id).await?;
        tracing::info!(pod = pod.full_name(), "woke kubelet");
        self.tasks.metrics.woke_kubelet(&pod.metadata.namespace);
        Ok(())
    }

    /// Its sandbox's id, and its name.
    fn first_refused(&self) -> Option<(String, String)> {
        let state = self.entry.state.borrow();
        let refused = state.containers.refused_tries().next()?;
        Some((refused.sandbox.id.clone(), refused.container.name.clone()))
    }

    fn next_try(&self, state: &PodState) -> NextTry {
        let each = state.containers.refused_tries().map(|refused| {
            let creation = Creation::new(
                self.tasks,
                &refused.sandbox,
                &refused.container,
                self.entry,
                state,
            );
            NextTry::of(&creation.verdict(state))
        });
        each.max().unwrap_or(NextTry::NothingWaits)
    }

    async fn until(&self, is_wanted: impl Fn(NextTry) -> bool) {
        let mut states = self.entry.state.subscribe();
        // The entry outlives this call, so the wait cannot fail.
        let _ = states
            .wait_for(|state| is_wanted(self.next_try(state)))
            .await;
    }
}

pub(super) async fn remove_abandoned_placeholders(cri: &Cri) -> Result<()> {
    for (id, created) in cri.placeholders().await? {
        if Moment::now().since(created) > ABANDONED_AFTER {
            cri.remove_placeholder(id).await?;
        }
    }
    Ok(())
}
