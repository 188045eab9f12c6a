//! The daemon's NRI handlers. They run under a node-wide lock, so they only look things up.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use prost::Message;
use tokio::time::{Instant, timeout_at};

use super::creation::{Creation, Outcome};
use super::health::Health;
use super::pods::{Entry, PodState};
use super::role::Phase;
use super::tasks::Tasks;
use super::verdicts;
use crate::admission::given::{Given, SEEN};
use crate::admission::size::{self, Size};
use crate::admission::{Admission, Verdict, policy};
use crate::clients::nri::split::NodeState;
use crate::clients::nri::{self, Adjustment, Container, Event, Sandbox};
use crate::model::bucket::{Bucket, Rate};
use crate::model::runs::State;
use crate::model::sandbox::Network;

/// Seconds that CreateContainer may wait for work in flight, over the whole node. It holds NRI's lock meanwhile.
const WAIT_BUDGET: Rate = Rate {
    per_second: 0.25,
    burst: 0.25,
};

pub(super) struct Handler {
    tasks: Arc<Tasks>,
    health: Arc<Health>,
    wait_budget: Mutex<Bucket>,
    /// The node, as it was measured for the registration that is about to begin.
    expected: Mutex<NodeState>,
}

impl Handler {
    pub(super) fn new(tasks: Arc<Tasks>, health: Arc<Health>) -> Self {
        Self {
            tasks,
            health,
            wait_budget: Mutex::new(Bucket::with_rate(WAIT_BUDGET)),
            expected: Mutex::default(),
        }
    }

    pub(super) fn expect(&self, state: NodeState) {
        *self.expected.lock() = state;
    }

    /// The pod's entry, with a task on it that knows the sandbox.
    fn entry(&self, pod: &Sandbox) -> Arc<Entry> {
        let entry = self.tasks.pods.entry(&pod.uid);
        let network = Some(Network {
            sandbox: pod.id.clone(),
            namespace: pod.network_namespace().map(String::from),
            runtime_handler: pod.runtime_handler.clone(),
        });
        entry
            .network
            .send_if_modified(|known| std::mem::replace(known, network.clone()) != network);
        self.tasks.ensure(&entry);
        entry
    }

    /// Waits a little for work in flight, and never for something that is failing already.
    /// Says whether there was nothing to wait for.
    async fn wait_for_work(&self, creation: &mut Creation<'_>, timeout: Duration) -> bool {
        let began = Instant::now();
        let allowed = Duration::from_secs_f64(self.wait_budget.lock().level());
        let deadline = began + allowed.min(timeout / 4);
        // A successor that is called in the instant of a handover is about to have the pod's state.
        let _ = timeout_at(deadline, self.tasks.role.until_not_standby()).await;
        creation.ask_keepers();
        let has_one_try = creation.has_last_values()
            && creation.has_one_try(self.last_run(creation, deadline).await);
        let is_decided = |state: &PodState| !creation.verdict(state).is_worth_waiting();
        let was_prepared = is_decided(&creation.entry.state.borrow());
        if !was_prepared && self.tasks.role.phase() == Phase::Active {
            let _ = timeout_at(
                deadline,
                creation.entry.state.subscribe().wait_for(is_decided),
            )
            .await;
        }
        self.wait_budget.lock().spend(began.elapsed().as_secs_f64());
        creation.is_last_chance = has_one_try;
        was_prepared
    }

    /// How the container's last run has ended, if the runtime says so in time.
    async fn last_run(&self, creation: &Creation<'_>, deadline: Instant) -> State {
        let observed =
            timeout_at(deadline, self.tasks.services.cri.observe(&creation.pod.uid)).await;
        let runs = observed.ok().and_then(Result::ok).unwrap_or_default().runs;
        runs.get(&creation.container.name)
            .map_or(State::Unknown, |run| run.state)
    }

    fn decide(&self, creation: &Creation<'_>) -> Outcome {
        let name = &creation.container.name;
        let state = creation.entry.state.borrow();
        let pod = creation.entry.pod().unwrap_or_default();
        let termination_log = pod
            .container(name)
            .map_or("", |container| &container.termination_message_path);
        let answer_to = |verdict: &Verdict<'_>| match self.tasks.store.folder(&creation.pod.uid) {
            Ok(folder) => {
                verdicts::answer(verdict, creation.container, &folder.path, termination_log)
            }
            Err(error) => Err(error.to_string()),
        };
        let mut verdict = creation.verdict(&state);
        let mut answer = answer_to(&verdict);
        if let Ok(adjustment) = &answer {
            let replaced = match adjustment.args.is_empty() {
                true => 0,
                false => creation.container.args.iter().map(String::len).sum(),
            };
            let size = Size {
                own: creation.container.bytes(),
                added: adjustment.encoded_len() - replaced,
            };
            verdict = size.judge(verdict, creation.mode, creation.size_limit);
        }
        if matches!(verdict, Verdict::Refuse(_)) {
            answer = answer_to(&verdict);
        }
        verdicts::record(&verdict, creation.pod, name, &self.tasks.metrics);
        Outcome::new(&verdict, answer)
    }

    /// For a container that gets nothing, and waits for nothing.
    fn admit_by_size(&self, pod: &Sandbox, container: &Container) -> Result<Adjustment, String> {
        let config = self.tasks.config();
        let size = Size {
            own: container.bytes(),
            added: 0,
        };
        let verdict = size.judge(
            Verdict::Start(Admission::default()),
            config.mode_in(&pod.namespace),
            size::limit_for(pod, config.nri.max_container_size),
        );
        if matches!(verdict, Verdict::Refuse(_)) {
            verdicts::record(&verdict, pod, &container.name, &self.tasks.metrics);
        }
        verdicts::answer(&verdict, container, self.tasks.store.root(), "")
            .map_err(|why| format!("bookend: {why}"))
    }
}

impl nri::Plugin for Handler {
    const NAME: &str = "bookend";
    const INDEX: &str = "10";
    // Not RunPodSandbox. The runtime sends it straight after it has waited for a plugin to register,
    // by when kubelet's deadline may have passed, and a call that has no time left drops the plugin.
    const EVENTS: &[Event] = &[Event::ContainerStarted, Event::ContainerStopped];

    async fn expected_state(&self, _: &str, _: Duration) -> Result<NodeState, String> {
        Ok(std::mem::take(&mut *self.expected.lock()))
    }

    fn synchronized(&self, runtime: &str, pods: Vec<Sandbox>, containers: Vec<Container>) {
        let mut by_sandbox: HashMap<_, Vec<_>> = HashMap::new();
        for container in &containers {
            by_sandbox
                .entry(&container.sandbox_id)
                .or_default()
                .push(container);
        }
        let mut by_uid: HashMap<_, Vec<_>> = HashMap::new();
        for pod in pods.iter().filter(|pod| !policy::is_exempt(pod)) {
            // Stopped sandboxes are listed too, and only their containers tell them apart.
            if let Some(alive) = by_sandbox.remove(&pod.id) {
                self.entry(pod);
                by_uid.entry(&pod.uid).or_default().extend(alive);
            }
        }
        for entry in self.tasks.pods.all() {
            let alive = by_uid.remove(&entry.uid).unwrap_or_default();
            entry
                .state
                .send_modify(|state| state.containers.synchronize(&alive));
            entry.wake();
            entry.resynchronized.notify_one();
        }
        self.health
            .nri
            .send_modify(|nri| *nri = Ok(format!("connected to {runtime}")));
        self.tasks.role.set_connected(true);
        tracing::info!(runtime, containers = containers.len(), "connected to NRI");
    }

    async fn create(
        &self,
        pod: &Sandbox,
        container: &Container,
        timeout: Duration,
    ) -> Result<Adjustment, String> {
        if policy::is_exempt(pod) {
            self.admit_by_size(pod, container)?;
            return Ok(Adjustment::default());
        }
        let began = Instant::now();
        let entry = self.entry(pod);
        // Another daemon on this node has answered for the container, or is about to.
        if container.annotations.contains_key(SEEN) || self.tasks.role.defers_to_another() {
            entry
                .state
                .send_modify(|state| state.containers.forget_refusal(&container.name));
            return Ok(Adjustment::default());
        }
        // As with the webhooks, an ephemeral container gets nothing. It may be there to find out why the pod waits.
        if entry
            .pod()
            .is_some_and(|known| known.container(&container.name).is_none())
        {
            return self.admit_by_size(pod, container);
        }
        let mut creation =
            Creation::new(&self.tasks, pod, container, &entry, &entry.state.borrow());
        if entry.pod().is_none() {
            creation.outage = self.health.api_server().err();
        }
        let was_prepared = self.wait_for_work(&mut creation, timeout).await;
        let outcome = self.decide(&creation);
        entry
            .state
            .send_modify(|state| creation.remember(&outcome, state));
        self.tasks.metrics.handled(began.elapsed(), was_prepared);
        outcome.answer.map_err(|why| format!("bookend: {why}"))
    }

    fn event(&self, event: Event, pod: &Sandbox, container: Option<&Container>) {
        let Some((entry, container)) = self.tasks.pods.get(&pod.uid).zip(container) else {
            return;
        };
        let is_active = self.tasks.role.phase() == Phase::Active;
        // The daemon that acts has noted the container already, when it created it.
        if event == Event::ContainerStarted && !is_active {
            let given = Given::of(&container.annotations);
            entry
                .state
                .send_modify(|state| state.containers.note_run(container, given));
        }
        if event == Event::ContainerStopped {
            entry
                .state
                .send_if_modified(|state| state.containers.note_end(container));
            if is_active {
                entry.exiting.lock().push(container.id.clone());
            }
        }
        entry.wake();
    }
}
