//! The part of a pod's task that finds out when the sidecars are ready, and then lets the main containers run.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};

use super::metrics::Metrics;
use super::pod_log::HoldLog;
use super::pods::Entry;
use crate::admission::hold::{WaitState, Waiting};
use crate::clients::cri::{Observed, Run, State};
use crate::host::store::Folder;
use crate::model::config::{Config, Mode};
use crate::model::pod::Pod;
use crate::providers::Services;
use crate::sidecars::ending::Facts;
use crate::sidecars::start::hook::Record;
use crate::sidecars::start::plan::{Wait, WaitPlan};
use crate::sidecars::start::probe::Allowance;
use crate::sidecars::start::probes::Probes;
use crate::sidecars::start::progress::{Evidence, Readiness, assess};
use crate::sidecars::start::round;
use crate::sidecars::start::support::{Support, Survey};

/// Events are only hints, and CRI shows an exit later than NRI does. So a wait also looks this often.
const LOOK_PERIOD: Duration = Duration::from_millis(500);
/// The shortest pause between calls to CRI after NRI has told of an exit, and how long they go on.
const CATCH_UP_POLL: Duration = Duration::from_millis(25);
const CATCH_UP_LIMIT: Duration = Duration::from_secs(30);

struct Waiter<'a> {
    entry: &'a Entry,
    folder: &'a Folder,
    services: &'a Services,
    metrics: &'a Metrics,
    /// As it is in the pod's folder. A wait that has a record is carried out, whatever the mode has become.
    record: Option<Record>,
    /// The mistakes that have been reported.
    mistakes: Vec<String>,
    hook_support: Option<Result<Arc<Support>, String>>,
    probes: Probes,
    log: HoldLog,
    /// The ids of the mains whose failure has been reported.
    failed_mains: BTreeSet<String>,
    /// When the first of the pod's regular containers was seen.
    began: Option<Instant>,
    last_event: Instant,
}

enum Next {
    AtAnEvent,
    After(Duration),
    /// The wait is over for good.
    Never,
}

/// Serves one pod. Most pods have no wait, and for them this keeps nothing but a subscription to changes.
pub(super) async fn run(
    entry: &Entry,
    folder: &Folder,
    services: &Services,
    metrics: &Metrics,
) -> Infallible {
    let mut objects = entry.object.subscribe();
    let mut configs = services.config.clone();
    let record = read_record(entry, folder).await;
    loop {
        let config = configs.borrow_and_update().clone();
        if record.is_some() || entry.reading(&config).plan.is_some() {
            break;
        }
        publish(entry, WaitState::Free, None);
        tokio::select! {
            _ = objects.changed() => {}
            _ = configs.changed() => {}
        }
    }
    let waiter = Waiter {
        entry,
        folder,
        services,
        metrics,
        record,
        mistakes: Vec::new(),
        hook_support: None,
        probes: Probes::new(
            services.cri.clone(),
            services.shared.get(Allowance::default),
        ),
        log: HoldLog::default(),
        failed_mains: BTreeSet::new(),
        began: None,
        last_event: Instant::now(),
    };
    Box::pin(waiter.until_over()).await;
    std::future::pending().await
}

/// A record that cannot be read may be of a wait that is going on, so nothing is decided without it.
async fn read_record(entry: &Entry, folder: &Folder) -> Option<Record> {
    loop {
        match Record::read(folder) {
            Ok(record) => return record,
            Err(error) => report_error(entry, &error),
        }
        sleep(LOOK_PERIOD).await;
    }
}

/// Nothing tells when CRI has caught up, and kubelet creates the next run soon after. On a busy node both take seconds,
/// so the pause grows with the lag.
pub(super) fn catch_up_pause(lag: Duration) -> Option<Duration> {
    (lag < CATCH_UP_LIMIT).then(|| CATCH_UP_POLL.max(lag / 10))
}

fn report_error(entry: &Entry, error: &anyhow::Error) {
    entry.set_problem(&format!(
        "cannot follow the wait for the sidecars: {error:#}"
    ));
}

/// Tells the NRI handler, and `bookend status`.
fn publish(entry: &Entry, start: WaitState, status: Option<String>) {
    entry.state.send_if_modified(|state| {
        let was_unplanned = matches!(state.start, WaitState::Unplanned);
        state.start = start;
        state.start_status = status;
        // Only then can a handler or the waker be waiting for this.
        was_unplanned || state.containers.refused_tries().next().is_some()
    });
}

impl Waiter<'_> {
    async fn until_over(mut self) {
        let mut configs = self.services.config.clone();
        let mut answers = self.probes.answers();
        loop {
            let config = configs.borrow_and_update().clone();
            answers.mark_unchanged();
            let next = self.look(&config).await.unwrap_or_else(|error| {
                report_error(self.entry, &error);
                Next::After(LOOK_PERIOD)
            });
            let pause = match next {
                Next::AtAnEvent => None,
                Next::After(pause) => Some(pause),
                Next::Never => return,
            };
            tokio::select! {
                () = self.entry.wake_waiter.notified() => self.last_event = Instant::now(),
                _ = configs.changed() => {}
                _ = answers.changed() => {}
                () = sleep(pause.unwrap_or_default()), if pause.is_some() => {}
            }
        }
    }

    async fn look(&mut self, config: &Arc<Config>) -> Result<Next> {
        if let Some(record) = &self.record
            && record.progress == Readiness::Ready
        {
            return self
                .look_after_release(record.ready_runs.clone(), config)
                .await;
        }
        let reading = self.entry.reading(config);
        let pod = &reading.pod;
        let turned_off = WaitPlan {
            wait: Err("it has been turned off".into()),
            mistakes: Vec::new(),
        };
        let WaitPlan { wait, mistakes } = reading.plan.as_ref().unwrap_or(&turned_off);
        self.report_mistakes(mistakes);
        match (wait, &self.record) {
            (Err(why), None) => Ok(self.set_free(&format!("no wait: {why}"), Next::AtAnEvent)),
            (Err(why), Some(_)) => self.release(Vec::new(), config, "cancelled", why).await,
            (Ok(wait), None) if config.mode_in(&pod.metadata.namespace) == Mode::Observe => {
                Ok(self.observe(wait))
            }
            (Ok(_), None) if config.mode == Mode::Drain && !self.folder.exists() => {
                Ok(self.set_free("no wait: Bookend is draining", Next::AtAnEvent))
            }
            (Ok(wait), _) => self.follow(pod, wait, config).await,
        }
    }

    /// Begins a new round if the sidecars that were ready have gone, and a main container is to start.
    async fn look_after_release(
        &mut self,
        ready_runs: Vec<String>,
        config: &Arc<Config>,
    ) -> Result<Next> {
        if matches!(self.entry.state.borrow().start, WaitState::Unplanned) {
            self.note_release(&ready_runs);
            self.set_free("the wait for the sidecars is over", Next::AtAnEvent);
        }
        if ready_runs.is_empty() {
            return Ok(Next::Never);
        }
        let reading = self.entry.reading(config);
        let pod = &reading.pod;
        let Some(WaitPlan { wait: Ok(wait), .. }) = &reading.plan else {
            return Ok(Next::AtAnEvent);
        };
        if config.mode_in(&pod.metadata.namespace) != Mode::Enforce
            || self.entry.object.borrow().is_terminating()
            || ready_runs.iter().any(|id| self.entry.nri_shows_running(id))
        {
            return Ok(Next::AtAnEvent);
        }
        let observed = self.services.cri.observe(&self.entry.uid).await?;
        let facts = Facts {
            pod,
            reported: &[],
            observed: &observed,
        };
        let Some(earlier_runs) = round::next(wait, facts, &ready_runs) else {
            return Ok(self.when_cri_has_caught_up(&observed));
        };
        self.begin_round(earlier_runs);
        self.follow(pod, wait, config).await
    }

    fn when_cri_has_caught_up(&self, observed: &Observed) -> Next {
        let lags = |run: &Run| {
            matches!(run.state, State::Running { .. }) && !self.entry.nri_shows_running(&run.id)
        };
        match catch_up_pause(self.last_event.elapsed()) {
            Some(pause) if observed.runs.values().any(lags) => Next::After(pause),
            _ => Next::AtAnEvent,
        }
    }

    fn begin_round(&mut self, earlier_runs: Vec<String>) {
        let reason = "the sidecars that were ready have ended";
        tracing::info!(pod = self.entry.name(), reason, "waiting again");
        self.record = Some(Record {
            earlier_runs,
            ..Record::new(Vec::new(), Readiness::Waiting(reason.into()))
        });
        self.began = None;
        self.hook_support = None;
        self.entry
            .state
            .send_modify(|state| state.containers.begin_round_of_wait());
    }

    fn note_release(&self, ready_runs: &[String]) {
        self.entry.state.send_if_modified(|state| {
            state.is_released = !ready_runs.is_empty();
            false // nothing waits for this
        });
    }

    fn set_free(&self, status: &str, next: Next) -> Next {
        publish(self.entry, WaitState::Free, Some(status.into()));
        next
    }

    /// Sends no probe, since `observe` mode touches no pod.
    fn observe(&self, wait: &Wait) -> Next {
        let conditions = wait
            .sidecars
            .iter()
            .map(|side| format!("for {}, until {}", side.name, side.criterion));
        let mut reason = conditions.collect::<Vec<_>>().join("; ");
        if let Some(why) = &wait.bars_hook {
            reason += &format!("; by a refusal, because {why}");
        }
        let status = format!("would wait, but for mode: observe: {reason}");
        let mains = wait.mains.clone();
        publish(
            self.entry,
            WaitState::Observed { mains, reason },
            Some(status),
        );
        Next::AtAnEvent
    }

    async fn follow(&mut self, pod: &Pod, wait: &Wait, config: &Config) -> Result<Next> {
        let reported = self.entry.container_statuses.lock().clone();
        let runs = self.services.cri.observe(&self.entry.uid).await?;
        let facts = Facts {
            pod,
            reported: &reported,
            observed: &runs,
        };
        let earlier_runs = match &self.record {
            Some(record) => record.earlier_runs.clone(),
            None => round::runs_in_earlier_sandboxes(&runs),
        };
        let held = self.record.as_ref().map_or(&[][..], |record| &record.mains);
        let mains = round::mains(wait, facts, held, &earlier_runs);
        if mains.is_empty() {
            return self.end_with_no_mains(config).await;
        }
        let has_run = |name: &String| {
            runs.runs
                .get(name)
                .is_some_and(|run| !earlier_runs.contains(&run.id))
        };
        let has_begun = pod
            .spec
            .containers
            .iter()
            .any(|container| has_run(&container.name));
        if has_begun {
            self.began.get_or_insert_with(Instant::now);
        }
        self.report_failed_mains(&mains, &runs);

        let progress = self.assess(wait, facts, &earlier_runs);
        // The wait outlasts them: even under Never, kubelet runs a container again if the runtime has lost it.
        let have_mains_failed = mains.iter().all(|main| {
            pod.container(main)
                .is_some_and(|main| facts.finished(main).is_ok())
        });
        let status = match &progress {
            _ if have_mains_failed => "failed: the main containers did not start".into(),
            Readiness::Ready => {
                let ready_runs = round::running_sidecars(wait, &runs);
                return self
                    .release(ready_runs, config, "ready", "the sidecars are ready")
                    .await;
            }
            Readiness::Waiting(why) => format!("waiting: {why}"),
            Readiness::Failed(why) => format!("failed: {why}"),
        };
        self.probes.follow(wait, &runs);

        let hook = self.hook_support(wait, config).await;
        // Without a record there can be no hook, but a refusal still holds the mains.
        let record = Record {
            earlier_runs,
            ..Record::new(mains.clone(), progress.clone())
        };
        let saved = self.save(record, config);
        let hook = saved.map_err(|error| format!("{error:#}")).and(hook);
        let waiting = Waiting {
            mains: mains.clone(),
            progress: progress.clone(),
            timeout: wait.timeout,
            hook,
        };
        publish(self.entry, WaitState::Waiting(waiting), Some(status));
        if let Readiness::Waiting(reason) = &progress {
            let cri = &self.services.cri;
            let waited = self.waited();
            self.log.note_hold(cri, &mains, &runs, waited, reason).await;
        }
        Ok(if has_begun && !have_mains_failed {
            Next::After(LOOK_PERIOD)
        } else {
            Next::AtAnEvent
        })
    }

    async fn end_with_no_mains(&mut self, config: &Config) -> Result<Next> {
        if self.record.is_none() {
            let status = "no wait: the main containers had started already";
            return Ok(self.set_free(status, Next::Never));
        }
        let reason = "the containers that it held are no longer main containers";
        self.release(Vec::new(), config, "cancelled", reason).await
    }

    fn assess(&self, wait: &Wait, facts: Facts<'_>, earlier_runs: &[String]) -> Readiness {
        // This also ends a held container whose stop signal runc would ignore.
        if self.entry.object.borrow().is_terminating() {
            return Readiness::Failed("the pod is being deleted".into());
        }
        let answers = self.probes.answers();
        let evidence = Evidence {
            facts,
            earlier_runs,
            created: &self.entry.state.borrow().containers.last_asked(),
            answers: &answers.borrow(),
        };
        assess(wait, &evidence)
    }

    async fn hook_support(&mut self, wait: &Wait, config: &Config) -> Result<Arc<Support>, String> {
        if let Some(why) = &wait.bars_hook {
            return Err(why.clone());
        }
        if let Some(known) = &self.hook_support {
            return known.clone();
        }
        let survey = self.services.shared.get(Survey::default);
        let context = self.folder.context(&config.tokens.selinux_context);
        let support = survey.support(&self.services.cri, context).await;
        let support = support.map_err(|error| format!("{error:#}"));
        self.hook_support.insert(support).clone()
    }

    fn save(&mut self, record: Record, config: &Config) -> Result<()> {
        if self.record.as_ref() != Some(&record) {
            record.save(self.folder, &config.tokens.selinux_context)?;
            self.record = Some(record);
        }
        Ok(())
    }

    /// With no `ready_runs`, the pod never waits again.
    async fn release(
        &mut self,
        ready_runs: Vec<String>,
        config: &Config,
        outcome: &str,
        reason: &str,
    ) -> Result<Next> {
        self.log.note_release().await;
        self.note_release(&ready_runs);
        // A pod that was never seen waiting has no hook to read this, and goes on without the record if it has to.
        let mains = self.record.as_ref().map(|record| record.mains.clone());
        let is_awaited = mains.is_some();
        let record = Record {
            ready_runs,
            ..Record::new(mains.unwrap_or_default(), Readiness::Ready)
        };
        match self.save(record.clone(), config) {
            Err(error) if is_awaited => return Err(error),
            _ => self.record = Some(record),
        }
        self.probes.end_all();
        let waited = self.waited();
        let seconds = format!("{:.2}", waited.as_secs_f64());
        tracing::info!(pod = self.entry.name(), reason, %seconds, "released");
        self.metrics.wait_ended(&self.namespace(), outcome);
        self.metrics.waited(waited);
        Ok(self.set_free(
            &format!("released after {seconds}s: {reason}"),
            Next::AtAnEvent,
        ))
    }

    fn report_failed_mains(&mut self, mains: &[String], runs: &Observed) {
        let Some(record) = &self.record else {
            return;
        };
        let (Readiness::Waiting(reason) | Readiness::Failed(reason)) = &record.progress else {
            return;
        };
        for (container, run) in runs.runs.iter().filter(|(name, _)| mains.contains(name)) {
            let has_exited =
                matches!(run.state, State::Exited { .. }) && !record.earlier_runs.contains(&run.id);
            let is_deleted = self.entry.object.borrow().is_terminating();
            if has_exited && !is_deleted && self.failed_mains.insert(run.id.clone()) {
                tracing::warn!(pod = self.entry.name(), container, reason, "not started");
                self.metrics.wait_ended(&self.namespace(), "failed");
                self.entry
                    .set_problem(&format!("{container} was not started: {reason}"));
            }
        }
        self.failed_mains
            .retain(|id| runs.runs.values().any(|run| run.id == *id));
    }

    fn report_mistakes(&mut self, mistakes: &[String]) {
        for reason in mistakes.iter().filter(|new| !self.mistakes.contains(new)) {
            tracing::warn!(
                pod = self.entry.name(),
                reason,
                "a mistake in the wait for sidecars"
            );
            self.entry.set_problem(reason);
        }
        self.mistakes = mistakes.to_vec();
    }

    fn waited(&self) -> Duration {
        self.began.map(|at| at.elapsed()).unwrap_or_default()
    }

    fn namespace(&self) -> String {
        let pod = self.entry.pod().unwrap_or_default();
        pod.metadata.namespace.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tokio::time::timeout;

    use super::*;
    use crate::host::store::Store;

    #[test]
    fn a_runtime_that_lags_by_seconds_is_followed_closely_with_few_calls() {
        let mut lag = Duration::ZERO;
        let mut calls = 0;
        while let Some(pause) = catch_up_pause(lag) {
            assert!(lag > Duration::from_secs(2) || pause <= Duration::from_millis(200));
            lag += pause;
            calls += 1;
        }
        assert!(lag > Duration::from_secs(10), "{lag:?}");
        assert!(calls < 100, "{calls}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_record_that_cannot_be_read_is_not_taken_for_no_wait() {
        let root = tempfile::tempdir().unwrap();
        let folder = Store::open(root.path()).unwrap().folder("a-1").unwrap();
        let entry = Entry::default();
        assert_eq!(read_record(&entry, &folder).await, None);

        let in_its_place = folder.path.join("start/state.json");
        fs::create_dir_all(&in_its_place).unwrap();
        let mut reading = std::pin::pin!(read_record(&entry, &folder));
        assert!(timeout(LOOK_PERIOD * 10, &mut reading).await.is_err());
        let problem = entry.state.borrow().last_problem.clone();
        assert!(problem.unwrap().contains("cannot read"));

        fs::remove_dir(&in_its_place).unwrap();
        let record = Record::new(vec!["main".into()], Readiness::Waiting("db".into()));
        fs::write(&in_its_place, serde_json::to_vec(&record).unwrap()).unwrap();
        assert_eq!(reading.await, Some(record));
    }
}
