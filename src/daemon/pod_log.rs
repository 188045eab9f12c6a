//! Tells a pod's owner, in the pod's own log, why a main container is held, and all that is known of a pod that asks.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::pods::Entry;
use super::report::pod_status;
use super::tasks::Tasks;
use crate::clients::cri::{Cri, Observed};
use crate::host::{self, container_log};
use crate::model::pod::{LOG_STATUS, Pod, is_on};
use crate::model::pod_log::{RELEASED, REPEAT_AFTER, held_line, status_line};

/// An ordinary wait is over by then, and leaves nothing in the log.
const QUIET_HOLD: Duration = Duration::from_secs(5);
/// Between two lines of one kind, since a pod can make its own news.
const SHORTEST_PAUSE: Duration = Duration::from_secs(5);
/// A disk that stalls holds up a wait for no longer than this.
const WRITE_TIME: Duration = Duration::from_secs(1);

async fn append(path: String, line: String) -> Result<()> {
    Ok(host::blocking(move || container_log::append(&path, &line)).await?)
}

/// The last line of one kind.
#[derive(Default)]
struct Said(Option<(String, Instant)>);

impl Said {
    /// Says whether it is time for this line, and if so takes it as written.
    fn take_turn(&mut self, line: &str) -> bool {
        let is_due = self.0.as_ref().is_none_or(|(last, at)| match last == line {
            true => at.elapsed() >= REPEAT_AFTER,
            false => at.elapsed() >= SHORTEST_PAUSE,
        });
        if is_due {
            self.0 = Some((line.into(), Instant::now()));
        }
        is_due
    }
}

/// What the held main containers of one pod have been told.
#[derive(Default)]
pub(super) struct HoldLog {
    said: Said,
    /// The paths of their logs.
    told: Vec<String>,
}

impl HoldLog {
    pub(super) async fn note_hold(
        &mut self,
        cri: &Cri,
        mains: &[String],
        runs: &Observed,
        waited: Duration,
        reason: &str,
    ) {
        let ids = Vec::from_iter(mains.iter().filter_map(|main| runs.running_id(main)));
        let line = held_line(reason);
        if waited < QUIET_HOLD || ids.is_empty() || !self.said.take_turn(&format!("{ids:?} {line}"))
        {
            return;
        }
        self.told.clear();
        for id in ids {
            self.told.extend(cri.log_path(id).await.ok().flatten());
        }
        self.tell(&line).await;
    }

    /// Call it before the release, so that no running program's log is touched.
    pub(super) async fn note_release(&mut self) {
        self.tell(RELEASED).await;
        *self = Self::default();
    }

    /// The wait does not depend on it, and `bookend status` has the same reason.
    async fn tell(&self, line: &str) {
        let writes = self
            .told
            .iter()
            .map(|path| append(path.clone(), line.into()));
        let _ = timeout(WRITE_TIME, join_all(writes)).await;
    }
}

fn asks_for_status(pod: &Pod) -> bool {
    is_on(&pod.metadata.annotations, LOG_STATUS)
}

/// Serves one pod. Most never ask, and for them this keeps nothing but a subscription to changes.
pub(super) async fn report_status(tasks: &Tasks, entry: &Entry) -> Infallible {
    let mut objects = entry.object.subscribe();
    let mut said = Said::default();
    loop {
        // The entry outlives this call, so the wait cannot fail.
        let _ = objects
            .wait_for(|object| object.pod.as_deref().is_some_and(asks_for_status))
            .await;
        if let Err(error) = Box::pin(write_status(tasks, entry, &mut said)).await {
            entry.set_problem(&format!("cannot write to the pod's log: {error:#}"));
        }
        sleep(SHORTEST_PAUSE).await;
    }
}

/// It goes to the first of the pod's regular containers that is running.
async fn write_status(tasks: &Tasks, entry: &Entry, said: &mut Said) -> Result<()> {
    let Some((pod, status)) = entry.pod().zip(pod_status(entry, &tasks.config())) else {
        return Ok(());
    };
    let first_running = pod.spec.containers.iter().find_map(|container| {
        let state = entry.state.borrow();
        let mut running = state.containers.running();
        Some(
            running
                .find(|run| run.name == container.name)?
                .id
                .to_owned(),
        )
    });
    let line = status_line(&status)?;
    let Some(id) = first_running.filter(|id| said.take_turn(&format!("{id} {line}"))) else {
        return Ok(());
    };
    let path = tasks.services.cri.log_path(&id).await?;
    append(path.context("the runtime keeps no log of it")?, line).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn news_is_spaced_out_and_the_same_line_comes_once_a_minute() {
        for (always_has_news, want) in [(false, 2), (true, 24)] {
            let mut said = Said::default();
            let mut lines = 0;
            for second in 0..120 {
                let line = if always_has_news { second } else { 0 };
                lines += usize::from(said.take_turn(&line.to_string()));
                sleep(Duration::from_secs(1)).await;
            }
            assert_eq!(lines, want);
        }
    }
}
