//! All that is true on the simulated node, which the daemon sees only late and in part.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tempfile::TempDir;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use super::api_server::Objects;
use super::nri::Plugins;
use super::script::Script;
use crate::admission::policy::Policy;
use crate::model::config::{self, Config};
use crate::model::pod::Pairs;
use crate::model::time::Moment;
use crate::model::time::simulated::BEGINNING;

/// How often each thing has happened.
pub(super) type Tally = BTreeMap<&'static str, u64>;

pub(super) fn add(tally: &mut Tally, more: Tally) {
    for (what, count) in more {
        *tally.entry(what).or_default() += count;
    }
}

pub(super) fn between(least_milliseconds: u64, most: u64) -> Duration {
    Duration::from_millis(fastrand::u64(least_milliseconds..=most))
}

pub(super) fn chance(probability: f64) -> bool {
    fastrand::f64() < probability
}

pub(super) struct World {
    pub has_faults: bool,
    pub state_folder: TempDir,
    pub config: watch::Sender<Arc<Config>>,
    /// What the gate goes by.
    pub policy: Policy,
    pub plugins: Plugins,
    pub is_runtime_up: watch::Sender<bool>,
    pub objects: watch::Sender<Objects>,
    state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    /// By UID, from a pod's creation until kubelet has removed it.
    pub pods: BTreeMap<String, PodState>,
    /// Of every pod that the node has had.
    pub scripts: BTreeMap<String, Arc<Script>>,
    pub loses_events: bool,
    pub is_runtime_slow: bool,
    pub faults: Vec<(Moment, String)>,
    /// The first, with all that led to it.
    pub broken_promise: Option<String>,
    pub tally: Tally,
}

pub(super) struct PodState {
    pub script: Arc<Script>,
    pub sandboxes: Vec<Sandbox>,
    /// In the order of their creation.
    pub runs: Vec<Run>,
    /// The containers that kubelet's present pass is yet to start.
    pub to_start: BTreeSet<usize>,
    /// Those that it is to stop and start again in its next pass.
    pub to_restart: BTreeSet<usize>,
    /// Those for which it had only one try, and was refused.
    pub lost_restarts: BTreeSet<usize>,
    pub is_deleted: bool,
    /// Its owner deletes it, as after too many restarts.
    pub is_given_up: CancellationToken,
    pub wake_kubelet: Arc<Notify>,
    pub history: Vec<(Moment, String)>,
}

pub(super) struct Sandbox {
    pub id: String,
    pub created: Moment,
    pub is_ready: bool,
}

/// A run's id is its pod's UID and its index among the pod's runs.
#[derive(Clone, Debug)]
pub(super) struct RunId {
    pub uid: String,
    pub index: usize,
}

pub(super) struct Run {
    /// An index into the script's containers.
    pub container: usize,
    pub attempt: u32,
    pub sandbox: usize,
    pub annotations: Pairs,
    pub command: Vec<String>,
    pub created: Moment,
    pub started: Option<Moment>,
    pub exit: Option<Exit>,
    /// Whether CRI shows that exit yet.
    pub is_exit_shown: bool,
    pub stop_signal: CancellationToken,
    /// Set where kubelet has sent that signal.
    pub kubelets_stop: Option<Occasion>,
    /// Cancelled when CRI shows the exit.
    pub has_ended: CancellationToken,
}

/// Why kubelet stops a container.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Occasion {
    Restart,
    /// The pod is being deleted, or has lost its sandbox.
    EndOfAll,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Exit {
    pub code: i32,
    pub at: Moment,
    /// Its program ran to its end.
    pub has_done_its_work: bool,
}

impl RunId {
    pub(super) fn parse(id: &str) -> Option<Self> {
        let (uid, index) = id.split_once('.')?;
        Some(Self {
            uid: uid.into(),
            index: index.parse().ok()?,
        })
    }
}

impl std::fmt::Display for RunId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.uid, self.index)
    }
}

impl Run {
    pub(super) fn has_init(&self) -> bool {
        self.command.len() > 1
    }

    pub(super) fn shown_exit(&self) -> Option<Exit> {
        self.exit.filter(|_| self.is_exit_shown)
    }
}

impl PodState {
    pub(super) fn new(script: Arc<Script>) -> Self {
        Self {
            script,
            sandboxes: Vec::new(),
            runs: Vec::new(),
            to_start: BTreeSet::new(),
            to_restart: BTreeSet::new(),
            lost_restarts: BTreeSet::new(),
            is_deleted: false,
            is_given_up: CancellationToken::new(),
            wake_kubelet: Arc::default(),
            history: Vec::new(),
        }
    }

    pub(super) fn id(&self, index: usize) -> RunId {
        let uid = self.script.uid.clone();
        RunId { uid, index }
    }

    pub(super) fn name(&self, container: usize) -> &str {
        &self.script.containers[container].name
    }

    /// The index of the container's latest run.
    pub(super) fn latest(&self, container: usize) -> Option<usize> {
        self.runs.iter().rposition(|run| run.container == container)
    }

    pub(super) fn latest_run(&self, container: usize) -> Option<&Run> {
        Some(&self.runs[self.latest(container)?])
    }

    pub(super) fn has_ready_sandbox(&self) -> bool {
        self.sandboxes.last().is_some_and(|last| last.is_ready)
    }

    /// When the sidecar's run became ready, if it has.
    pub(super) fn ready_since(&self, run: &Run) -> Option<Moment> {
        let at = run
            .started?
            .plus(self.script.containers[run.container].time);
        (at <= run.exit.map_or(Moment::now(), |exit| exit.at)).then_some(at)
    }

    pub(super) fn note(&mut self, what: String) {
        self.history.push((Moment::now(), what));
    }
}

impl State {
    pub(super) fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    pub(super) fn break_promise(&mut self, uid: &str, promise: &str) {
        if self.broken_promise.is_some() {
            return;
        }
        let history = self.pods.get(uid).map_or(&[][..], |pod| &pod.history);
        let now = (Moment::now(), format!("BROKEN: {promise}"));
        let since = history.first().map_or(now.0, |(first, _)| *first);
        let is_near = |(at, _): &&(Moment, String)| at.plus(Duration::from_secs(20)) >= since;
        let faults = self.faults.iter().filter(is_near);
        let mut events: Vec<_> = faults.chain(history).chain([&now]).collect();
        events.sort_by_key(|(at, _)| *at);
        let line = |(at, what): &(Moment, String)| {
            format!("{:9.3} {what}\n", at.since(BEGINNING).as_secs_f64())
        };
        let timeline: String = events.into_iter().map(line).collect();
        let script = self.scripts.get(uid);
        self.broken_promise = Some(format!("{promise}\n{script:?}\n{timeline}"));
    }
}

impl World {
    pub(super) fn new(has_faults: bool) -> Arc<Self> {
        let config = config::parse(b"azure: {tenantId: tenant}").unwrap();
        let state_folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir());
        Arc::new(Self {
            has_faults,
            state_folder: state_folder.unwrap(),
            policy: Policy::of(&config),
            config: watch::Sender::new(Arc::new(config)),
            plugins: Plugins::default(),
            is_runtime_up: watch::Sender::new(true),
            objects: watch::Sender::default(),
            state: Mutex::default(),
        })
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// For a pod that kubelet has not removed.
    pub(super) fn with_pod<T>(&self, uid: &str, work: impl FnOnce(&mut PodState) -> T) -> T {
        work(self.lock().pods.get_mut(uid).unwrap())
    }

    pub(super) async fn until_runtime_is_up(&self) {
        let _ = self.is_runtime_up.subscribe().wait_for(|up| *up).await;
    }
}
