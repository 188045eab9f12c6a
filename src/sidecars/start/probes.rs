//! The probes that are going on in one pod, and their latest answers.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::plan::{CheckedBy, Test, Wait};
use super::probe::{Allowance, Prober};
use super::progress::ProbeResult;
use crate::clients::cri::{Cri, Observed, Run, State};

/// Dropping it ends them all.
pub(crate) struct Probes {
    prober: Arc<Prober>,
    /// These two are by the container's id.
    going: BTreeMap<String, Going>,
    answers: watch::Sender<BTreeMap<String, ProbeResult>>,
}

struct Going {
    test: Test,
    _task: AbortOnDropHandle<()>,
}

impl Probes {
    pub(crate) fn new(cri: Cri, allowance: Arc<Allowance>) -> Self {
        Self {
            prober: Arc::new(Prober::new(cri, allowance)),
            going: BTreeMap::new(),
            answers: watch::Sender::default(),
        }
    }

    /// It tells of a probe's first answer and of its last. Other answers come too often for that.
    pub(crate) fn answers(&self) -> watch::Receiver<BTreeMap<String, ProbeResult>> {
        self.answers.subscribe()
    }

    /// Keeps one probe going for each running sidecar that has one, and for no other container.
    pub(crate) fn follow(&mut self, wait: &Wait, runs: &Observed) {
        let mut earlier = std::mem::take(&mut self.going);
        for sidecar in &wait.sidecars {
            let run = runs.runs.get(&sidecar.name);
            let running = run.filter(|run| matches!(run.state, State::Running { .. }));
            if let (CheckedBy::Bookend(test), Some(run)) = (&sidecar.checked_by, running) {
                let same = earlier.remove(&run.id).filter(|going| going.test == *test);
                let going = same.unwrap_or_else(|| self.begin(test, run));
                self.going.insert(run.id.clone(), going);
            }
        }
        self.answers.send_if_modified(|answers| {
            answers.retain(|id, _| runs.runs.values().any(|run| run.id == *id));
            false
        });
    }

    pub(crate) fn end_all(&mut self) {
        self.going.clear();
        self.answers.send_modify(BTreeMap::clear);
    }

    fn begin(&self, test: &Test, run: &Run) -> Going {
        let answers = self.answers.clone();
        let id = run.id.clone();
        let report = move |answer: ProbeResult| {
            answers.send_if_modified(|answers| {
                let is_last = !matches!(answer, ProbeResult::Failed(_));
                let is_first = answers.insert(id.clone(), answer).is_none();
                is_last || is_first
            });
        };
        let prober = self.prober.clone();
        let own_test = test.clone();
        let run = run.clone();
        let probe = async move { prober.until_passed(&own_test, &run, report).await };
        Going {
            test: test.clone(),
            _task: AbortOnDropHandle::new(tokio::spawn(probe)),
        }
    }
}
