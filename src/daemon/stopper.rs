//! The sidecars' part of a pod's task. On each hint it decides afresh from CRI, and begins the stops that are due.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::fs::{File, TryLockError};
use std::sync::Arc;

use anyhow::Result;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::LiveConfig;
use super::attempts::{Ending, PAUSE_AFTER_ERROR, StopAttempts};
use super::exits::Exits;
use super::metrics::Metrics;
use super::pods::Entry;
use crate::clients::cri::{Cri, Observed};
use crate::host::store::Folder;
use crate::model::config::Mode;
use crate::model::pod::{ContainerStatus, Pod};
use crate::model::time::Moment;
use crate::sidecars::classify::Roles;
use crate::sidecars::decide::{
    Decision, Target, code_is_moot, decide_from, ended_by_itself_after, never,
};
use crate::sidecars::ending::Facts;
use crate::sidecars::hanging::hang;
use crate::sidecars::reading::Reading;
use crate::sidecars::stop::Outcome;
use crate::sidecars::stop::by_init::{Link, stop};

type Finished = (Target, Result<Outcome>);

/// The node's stops in flight.
#[derive(Default)]
pub(super) struct Stops {
    tracker: TaskTracker,
    cancellation: CancellationToken,
}

impl Stops {
    fn spawn<T: Send + 'static>(
        &self,
        stop: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<Option<T>> {
        self.tracker
            .spawn(self.cancellation.clone().run_until_cancelled_owned(stop))
    }

    pub(super) fn in_flight(&self) -> usize {
        self.tracker.len()
    }

    pub(super) async fn finish(&self) {
        self.tracker.close();
        self.tracker.wait().await;
    }

    pub(super) fn abort(&self) {
        self.cancellation.cancel();
    }
}

pub(super) struct Stopper<'a> {
    entry: &'a Entry,
    folder: &'a Folder,
    cri: &'a Cri,
    config: &'a LiveConfig,
    metrics: &'a Arc<Metrics>,
    /// The node's stops in flight, which outlive this task.
    node_stops: &'a Stops,
    /// The mistakes in the pod's annotations that have been reported.
    mistakes: Vec<String>,
    has_reported_unstarted: bool,
    exits: Exits,
    attempts: StopAttempts,
    stops: FuturesUnordered<JoinHandle<Option<Finished>>>,
    /// The ids of the sidecars that `enforce` would have stopped.
    observed: BTreeSet<String>,
    /// When it would have, for those that have not been seen to end since.
    would_stop: BTreeMap<String, Moment>,
}

/// What one look at the pod has found.
struct Finding {
    /// A line for `bookend status`.
    status: String,
    look_again_at: Option<Moment>,
}

impl Finding {
    fn at_rest(status: impl Into<String>) -> Self {
        Self {
            status: status.into(),
            look_again_at: None,
        }
    }
}

impl<'a> Stopper<'a> {
    pub(super) fn new(
        entry: &'a Entry,
        folder: &'a Folder,
        cri: &'a Cri,
        config: &'a LiveConfig,
        metrics: &'a Arc<Metrics>,
        node_stops: &'a Stops,
    ) -> Self {
        Self {
            entry,
            folder,
            cri,
            config,
            metrics,
            node_stops,
            mistakes: Vec::new(),
            has_reported_unstarted: false,
            exits: Exits::default(),
            attempts: StopAttempts::default(),
            stops: FuturesUnordered::new(),
            observed: BTreeSet::new(),
            would_stop: BTreeMap::new(),
        }
    }

    pub(super) async fn run(mut self) -> Infallible {
        let mut configs = self.config.clone();
        configs.mark_unchanged();
        loop {
            let finding = self.look().await.unwrap_or_else(|error| Finding {
                status: format!("{error:#}"),
                look_again_at: Some(Moment::now().plus(PAUSE_AFTER_ERROR)),
            });
            self.entry.state.send_if_modified(|state| {
                state.sidecars = finding.status;
                false // nothing waits for this
            });
            let next = finding
                .look_again_at
                .into_iter()
                .chain(self.attempts.next_pause_ends())
                .min();
            tokio::select! {
                () = self.entry.wake_stopper.notified() => {}
                _ = configs.changed() => {}
                () = next.unwrap_or_default().arrive(), if next.is_some() => {}
                Some(finished) = self.stops.next() => match finished {
                    Ok(Some((target, result))) => self.finish(&target, &result),
                    Ok(None) => {} // the daemon is ending
                    Err(panic) => std::panic::resume_unwind(Box::new(panic)),
                },
            }
        }
    }

    async fn look(&mut self) -> Result<Finding> {
        let exiting = std::mem::take(&mut *self.entry.exiting.lock());
        let config = self.config.borrow().clone();
        let reading = self.entry.reading(&config);
        let Reading { pod, roles, .. } = &*reading;
        self.attempts.end_pauses(Moment::now());
        self.report_mistakes(roles);
        if let Some(why) = never(pod, roles) {
            return Ok(Finding::at_rest(why));
        }
        if config.mode == Mode::Drain && !self.folder.exists() {
            return Ok(Finding::at_rest(
                "Bookend is draining, and takes no new pods",
            ));
        }
        let reported = self.entry.container_statuses.lock().clone();
        self.report_unstarted(pod, roles, &reported);
        let code_is_irrelevant = |name: &str| code_is_moot(pod, roles, name);
        let runs = self
            .exits
            .observe(self.cri, &self.entry.uid, &exiting, code_is_irrelevant)
            .await?;

        // That may have taken long, so the pod is looked at again.
        let reading = self.entry.reading(&config);
        let Reading { pod, roles, .. } = &*reading;
        let only_observes = config.mode_in(&pod.metadata.namespace) == Mode::Observe;
        let mut set_aside = self.attempts.set_aside();
        if only_observes {
            self.report_late_ends(pod, &runs);
            set_aside.extend(self.observed.iter().cloned());
        }
        let facts = Facts {
            pod,
            reported: &reported,
            observed: &runs,
        };
        Ok(match decide_from(facts, roles, &set_aside) {
            Decision::Wait(why) => Finding::at_rest(format!("waiting: {why}")),
            Decision::Done if set_aside.is_empty() => Finding::at_rest("all have ended"),
            Decision::Done if only_observes => {
                Finding::at_rest("would have been stopped, but for mode: observe")
            }
            Decision::Done => Finding::at_rest("some cannot be stopped; see the last problem"),
            Decision::Stop(targets) => self.act_on(targets, pod, roles, only_observes),
        })
    }

    fn act_on(
        &mut self,
        targets: Vec<Target>,
        pod: &Arc<Pod>,
        roles: &Roles,
        only_observes: bool,
    ) -> Finding {
        let names: Vec<_> = targets.iter().map(|target| target.name.as_str()).collect();
        let status = format!("stopping {}", names.join(", "));
        let is_due = |target: &Target| target.manner.delay.is_zero() || target.due <= Moment::now();
        let (due, delayed): (Vec<_>, Vec<_>) = targets.into_iter().partition(is_due);
        for target in due {
            let member = roles
                .members
                .iter()
                .find(|member| member.name == target.name);
            let why_sidecar = member.map_or("", |member| &member.reason);
            let reason = format!("the main containers have finished, and {why_sidecar}");
            if only_observes {
                self.observe(pod, target, &reason);
            } else if self.attempts.try_begin(&target.run.id, Moment::now()) {
                self.begin(pod.clone(), target, &reason);
            }
        }
        Finding {
            status,
            look_again_at: delayed.iter().map(|target| target.due).min(),
        }
    }

    fn observe(&mut self, pod: &Pod, target: Target, reason: &str) {
        tracing::info!(
            pod = pod.full_name(),
            container = target.name,
            reason,
            "would stop"
        );
        self.metrics
            .observed(&pod.metadata.namespace, "sidecars", "stop");
        self.would_stop.insert(target.run.id.clone(), Moment::now());
        self.observed.insert(target.run.id);
        self.entry.wake_stopper.notify_one();
    }

    /// Warns of sidecars that were still at work when `enforce` would have stopped them.
    fn report_late_ends(&mut self, pod: &Pod, runs: &Observed) {
        for (container, run) in &runs.runs {
            let Some(would_stop) = self.would_stop.get(&run.id) else {
                continue;
            };
            let Some(late) = ended_by_itself_after(pod, run.state, *would_stop) else {
                continue;
            };
            self.would_stop.remove(&run.id);
            let reason = format!(
                "{container} ended by itself {:.1}s after Bookend would have stopped it; \
                 if it was still at work, list it in bookend.dev/main with the other mains, or set bookend.dev/stop-delay",
                late.as_secs_f64()
            );
            tracing::warn!(
                pod = self.entry.name(),
                container,
                reason,
                "would cut short"
            );
            self.metrics
                .observed(&pod.metadata.namespace, "sidecars", "cut_short");
            self.entry.set_problem(&reason);
        }
    }

    /// There is nothing to stop, and only a person can end such a pod.
    fn report_unstarted(&mut self, pod: &Pod, roles: &Roles, reported: &[ContainerStatus]) {
        let Some(reason) =
            hang(pod, reported, roles, &[]).and_then(|hang| hang.why_pending(reported))
        else {
            return;
        };
        if !std::mem::replace(&mut self.has_reported_unstarted, true) {
            tracing::warn!(pod = self.entry.name(), reason, "cannot end");
            self.entry.set_problem(&reason);
        }
    }

    fn report_mistakes(&mut self, roles: &Roles) {
        for reason in roles
            .mistakes
            .iter()
            .filter(|mistake| !self.mistakes.contains(mistake))
        {
            tracing::warn!(
                pod = self.entry.name(),
                reason,
                stops_nothing = roles.hands_off.is_some(),
                "a mistake in the pod's annotations"
            );
            self.entry.set_problem(reason);
        }
        self.mistakes.clone_from(&roles.mistakes);
    }

    fn begin(&mut self, pod: Arc<Pod>, target: Target, reason: &str) {
        // A daemon that has handed over may still be stopping this sidecar. With a full disk there is no lock to take.
        let lock = File::create(self.folder.path.join(format!("stop-{}.lock", target.name))).ok();
        if lock
            .as_ref()
            .is_some_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
        {
            self.attempts
                .end(&target.run.id, Ending::Inconclusive, Moment::now());
            return;
        }
        let is_retry = self.attempts.has_given_up_on(&target.run.id);
        if !is_retry {
            tracing::info!(
                pod = pod.full_name(),
                container = target.name,
                reason,
                "stopping"
            );
        }
        let cri = self.cri.clone();
        let metrics = self.metrics.clone();
        let state = self.entry.state.subscribe();
        let name = target.name.clone();
        let link = Link {
            folder: self.folder.clone(),
            selinux_context: self.config.borrow().tokens.selinux_context.clone(),
            reported_end: move || state.borrow().inits.ends.get(&name).copied(),
        };
        self.stops.push(self.node_stops.spawn(async move {
            let _lock = lock;
            let span = tracing::warn_span!("stop", pod = pod.full_name(), container = target.name);
            let result = stop(&cri, &pod, &target, &link).instrument(span).await;
            let is_old_news = is_retry && matches!(result, Ok(Outcome::Left(_)));
            if !is_old_news {
                record(&result, &pod, &target.name, &metrics);
            }
            (target, result)
        }));
    }

    fn finish(&mut self, target: &Target, result: &Result<Outcome>) {
        let ending = match result {
            Ok(Outcome::Stopped { .. }) => Ending::Stopped,
            Ok(Outcome::Left(why)) => {
                self.entry
                    .set_problem(&format!("{} was left running: {why}", target.name));
                Ending::GaveUp
            }
            Ok(Outcome::Gone) | Err(_) => Ending::Inconclusive,
        };
        self.attempts.end(&target.run.id, ending, Moment::now());
    }
}

/// Logs and counts how a stop has ended.
fn record(result: &Result<Outcome>, pod: &Pod, container: &str, metrics: &Metrics) {
    let namespace = &pod.metadata.namespace;
    let pod = pod.full_name();
    match result {
        Ok(Outcome::Gone) => {
            let reason = "it ended by itself, and keeps its code";
            tracing::info!(pod, container, reason, "not stopped");
        }
        Ok(Outcome::Stopped { cause, truth, code }) => {
            tracing::info!(pod, container, reason = truth, exit_code = code, "stopped");
            metrics.stopped(namespace, cause.name());
        }
        Ok(Outcome::Left(reason)) => {
            tracing::error!(pod, container, reason, "left running");
            metrics.left(namespace);
        }
        Err(error) => {
            let reason = format!("{error:#}");
            tracing::warn!(pod, container, reason, "cannot stop it yet");
        }
    }
}
