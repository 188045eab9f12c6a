//! Bridges the time between NRI's word that a container has exited and CRI's, which comes up to 140 ms later.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;
use tokio::time::{Instant, sleep};

use crate::cri::{Cri, Observed, State};
use crate::time::Moment;

/// How often to ask CRI until it agrees, and for how long.
const CATCH_UP: (Duration, Duration) = (Duration::from_millis(2), Duration::from_secs(3));

/// One pod's containers, by id, that have exited although CRI still shows them running.
#[derive(Default)]
pub struct Exits(BTreeMap<String, Moment>);

impl Exits {
    /// The pod's containers, with the exits of those in `hinted` taken in.
    ///
    /// Only CRI has the exit code, so as a rule this waits for it. Where `moot` says of a container's name that the code
    /// does not matter, the kernel's word that the process is gone will do, and the code is given as 0.
    pub async fn observe(
        &mut self,
        cri: &Cri,
        uid: &str,
        hinted: &[String],
        moot: impl Fn(&str) -> bool,
    ) -> Result<Observed> {
        let (mut observed, began, mut waited) = (cri.observe(uid).await?, Instant::now(), false);
        let running = |state| matches!(state, State::Running { .. });
        for (name, run) in observed.runs.iter().filter(|(_, run)| running(run.state) && hinted.contains(&run.id)) {
            if moot(name) && is_gone(cri, &run.id).await? {
                self.0.entry(run.id.clone()).or_insert_with(Moment::now);
                continue;
            }
            while cri.state(&run.id).await?.is_some_and(running) && began.elapsed() < CATCH_UP.1 {
                sleep(CATCH_UP.0.max(began.elapsed() / 50)).await;
            }
            waited = true;
        }
        if waited {
            observed = cri.observe(uid).await?;
        }
        self.0.retain(|id, at| {
            let run = observed.runs.values_mut().find(|run| run.id == *id && running(run.state));
            run.map(|run| run.state = State::Exited { code: 0, at: *at }).is_some()
        });
        Ok(observed)
    }
}

async fn is_gone(cri: &Cri, id: &str) -> Result<bool> {
    let details = cri.details(id).await?;
    Ok(details.is_some_and(|details| details.is_runc() && kill(Pid::from_raw(details.pid), None) == Err(Errno::ESRCH)))
}
