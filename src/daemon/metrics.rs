//! Prometheus metrics. Labels name a namespace, a provider or a reason, and never a pod.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use tokio::time::Instant;

use crate::host::memory;
use crate::model::status::{GateState, Status, WorkerState, WorkerStatus};
use crate::model::time::Moment;
use crate::providers::budget;

type Labels = Vec<(&'static str, String)>;
type Counters = Family<Labels, Counter>;

/// One namespace's counters, so that they can be removed when it is no longer in use.
struct Series {
    counters: Vec<(Counters, Labels)>,
    last_used: Instant,
}

pub(super) struct Metrics {
    by_namespace: Mutex<HashMap<String, Series>>,
    registry: Registry,
    injected: Counters,
    refused: Counters,
    observed: Counters,
    rehearsals: Counters,
    bare: Counters,
    failed: Counters,
    stopped: Counters,
    left: Counters,
    restarted: Counters,
    not_kept_alive: Counters,
    held_signals: Counters,
    waits: Counters,
    wakes: Counters,
    wait_time: Histogram,
    panics: Counter,
    handler: Family<Labels, Histogram, fn() -> Histogram>,
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("bookend");
        let histogram: fn() -> Histogram =
            || Histogram::new([0.0001, 0.00025, 0.0005, 0.001, 0.005, 0.025, 0.1, 0.3, 1.0]);
        let panics = Counter::default();
        let handler = Family::new_with_constructor(histogram);
        registry.register("panics", "Panics in a pod's task", panics.clone());
        registry.register(
            "create_container_seconds",
            "Time inside the CreateContainer handler",
            handler.clone(),
        );
        let wait_time = Histogram::new([0.1, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0]);
        registry.register(
            "start_wait_seconds",
            "Time from a pod's first container to the release of its mains",
            wait_time.clone(),
        );
        let mut counters = |name: &str, help: &str| {
            let family = Counters::default();
            registry.register(name, help, family.clone());
            family
        };
        Self {
            injected: counters("injected", "Containers given an identity"),
            refused: counters("refused", "Refusals to create a container"),
            observed: counters("observed", "What would have been done but for observe mode"),
            rehearsals: counters(
                "rehearsals",
                "Tries at an observed pod's tokens and secrets",
            ),
            bare: counters(
                "started_bare",
                "Containers that started without a decision on their identity",
            ),
            failed: counters(
                "failures",
                "Failed attempts to prepare or refresh an identity",
            ),
            stopped: counters("sidecars_stopped", "Sidecars stopped, by what ended them"),
            left: counters("sidecars_left", "Sidecars that could not be stopped safely"),
            restarted: counters(
                "sidecar_restarts",
                "Times that an init has started a sidecar again after a crash",
            ),
            not_kept_alive: counters(
                "sidecars_not_kept_alive",
                "Sidecars that were to be kept alive, and run without the init",
            ),
            held_signals: counters(
                "sidecars_stopped_last",
                "Sidecars whose stop signal was held back at their pod's end",
            ),
            waits: counters("start_waits", "Waits for sidecars, by how they ended"),
            wakes: counters(
                "kubelet_wakes",
                "Times that kubelet was woken for a refused container",
            ),
            wait_time,
            by_namespace: Mutex::default(),
            registry,
            panics,
            handler,
        }
    }
}

fn labels(namespace: &str, more: &[(&'static str, &str)]) -> Labels {
    [("namespace", namespace)]
        .iter()
        .chain(more)
        .map(|(name, value)| (*name, (*value).to_owned()))
        .collect()
}

impl Metrics {
    fn count(&self, family: &Counters, namespace: &str, more: &[(&'static str, &str)]) {
        let labels = labels(namespace, more);
        let mut by_namespace = self.by_namespace.lock();
        let new = || Series {
            counters: Vec::new(),
            last_used: Instant::now(),
        };
        let series = by_namespace.entry(namespace.to_owned()).or_insert_with(new);
        series.last_used = Instant::now();
        let count_before = family.get_or_create(&labels).inc();
        if count_before == 0 {
            series.counters.push((family.clone(), labels));
        }
    }

    /// Removes the counters of each namespace that has had no pod on this node for `retention`.
    pub(super) fn prune(&self, in_use: &HashSet<String>, retention: Duration) {
        self.by_namespace.lock().retain(|namespace, series| {
            if in_use.contains(namespace) {
                series.last_used = Instant::now();
                return true;
            }
            if series.last_used.elapsed() < retention {
                return true;
            }
            for (family, labels) in &series.counters {
                family.remove(labels);
            }
            false
        });
    }

    pub(super) fn injected(&self, namespace: &str, provider: &str) {
        self.count(&self.injected, namespace, &[("provider", provider)]);
    }

    pub(super) fn refused(&self, namespace: &str, provider: &str, reason: &str) {
        self.count(
            &self.refused,
            namespace,
            &[("provider", provider), ("reason", reason)],
        );
    }

    pub(super) fn observed(&self, namespace: &str, provider: &str, action: &str) {
        self.count(
            &self.observed,
            namespace,
            &[("provider", provider), ("action", action)],
        );
    }

    pub(super) fn rehearsed(&self, namespace: &str, provider: &str, result: &str) {
        let labels = [("provider", provider), ("result", result)];
        self.count(&self.rehearsals, namespace, &labels);
    }

    pub(super) fn bare(&self, namespace: &str, provider: &str, reason: &str) {
        self.count(
            &self.bare,
            namespace,
            &[("provider", provider), ("reason", reason)],
        );
    }

    pub(super) fn failed(&self, namespace: &str, provider: &str) {
        self.count(&self.failed, namespace, &[("provider", provider)]);
    }

    pub(super) fn stopped(&self, namespace: &str, reason: &str) {
        self.count(&self.stopped, namespace, &[("reason", reason)]);
    }

    pub(super) fn left(&self, namespace: &str) {
        self.count(&self.left, namespace, &[]);
    }

    pub(super) fn restarted(&self, namespace: &str) {
        self.count(&self.restarted, namespace, &[]);
    }

    pub(super) fn not_kept_alive(&self, namespace: &str) {
        self.count(&self.not_kept_alive, namespace, &[]);
    }

    pub(super) fn held_signal(&self, namespace: &str) {
        self.count(&self.held_signals, namespace, &[]);
    }

    pub(super) fn wait_ended(&self, namespace: &str, outcome: &str) {
        self.count(&self.waits, namespace, &[("outcome", outcome)]);
    }

    pub(super) fn woke_kubelet(&self, namespace: &str) {
        self.count(&self.wakes, namespace, &[]);
    }

    pub(super) fn waited(&self, time: Duration) {
        self.wait_time.observe(time.as_secs_f64());
    }

    pub(super) fn panicked(&self) {
        self.panics.inc();
    }

    pub(super) fn handled(&self, took: Duration, prepared: bool) {
        self.handler
            .get_or_create(&vec![("prepared", prepared.to_string())])
            .observe(took.as_secs_f64());
    }

    /// The counters, and gauges that are worked out from `status`.
    pub(super) fn render(&self, status: &Status) -> Result<String, std::fmt::Error> {
        let mut gauges = Registry::with_prefix("bookend");
        register_node_gauges(&mut gauges, status);
        register_namespace_gauges(&mut gauges, status);
        register_budgets(&mut gauges);
        if let Some(worker) = &status.worker {
            register_worker(&mut gauges, worker);
        }
        let mut text = String::new();
        encode_registry(&mut text, &self.registry)?;
        encode_registry(&mut text, &gauges)?;
        encode_eof(&mut text)?;
        Ok(text)
    }
}

fn register_node_gauges(registry: &mut Registry, status: &Status) {
    let mut gauge = |name: &str, help: &str, value: usize| {
        let gauge: Gauge = Gauge::default();
        gauge.set(value.try_into().unwrap_or(i64::MAX));
        registry.register(name, help, gauge);
    };
    for (name, help, is_so) in [
        (
            "ready",
            "Whether the daemon is connected to NRI, and its credentials have worked",
            status.not_ready.is_none(),
        ),
        (
            "api_server_up",
            "Whether the watch on this node's pods works",
            status.api_server.ok,
        ),
        (
            "config_valid",
            "Whether the configuration file is free of mistakes",
            status.config_problem.is_none(),
        ),
        (
            "gate_running",
            "Whether the gate is running and switched on",
            status.gate == GateState::Running,
        ),
        (
            "gate_enforcing",
            "Whether the gate would refuse pods if the daemon were away",
            status.gate == GateState::Running && status.enforces(),
        ),
        (
            "gate_supervised",
            "Whether a supervisor stands by to replace the gate",
            status.gate_supervised == Some(true),
        ),
        (
            "gate_off",
            "Whether the gate is installed, and switched off",
            status.gate == GateState::Off,
        ),
        (
            "gate_absent",
            "Whether the node enforces a namespace, and has no gate",
            status.gate == GateState::Absent && status.enforces(),
        ),
        (
            "gate_dead",
            "Whether the gate is installed but not running",
            status.gate == GateState::Dead,
        ),
        (
            "gate_standing_aside",
            "Whether the gate does not register, because that would fail or crash containerd",
            status.gate_aside.is_some(),
        ),
        (
            "node_setup_failed",
            "Whether the chart's node-setup has failed on this node",
            status.node_setup_failure.is_some(),
        ),
    ] {
        gauge(name, help, is_so.into());
    }
    if let Some(next) = &status.next_registration {
        let help = "Whether the node's pods are too large for the next registration with NRI";
        let would_fail = next.problem.is_some();
        gauge("registration_would_fail", help, would_fail.into());
        let help = "Bytes that NRI would send at the next registration";
        gauge("registration_bytes", help, next.bytes);
    }
    let tasks = tokio::runtime::Handle::current()
        .metrics()
        .num_alive_tasks();
    gauge("tasks", "Async tasks that are alive", tasks);
    if let Some(bytes) = memory::in_use() {
        gauge("heap_bytes", "Bytes of the heap that are in use", bytes);
    }
    gauge("pods", "Pods that the daemon follows", status.pods.len());
}

fn register_budgets(registry: &mut Registry) {
    let reached = Counters::default();
    for (name, times) in budget::reached::all() {
        reached.get_or_create(&vec![("budget", name)]).inc_by(times);
    }
    let help = "Times that a pod's work waited or was refused, by the budget that it had reached";
    registry.register("budget_reached", help, reached);
}

fn register_worker(registry: &mut Registry, worker: &WorkerStatus) {
    let is = |state| ConstGauge::new(i64::from(worker.state == state));
    let help = "Whether the worker is running, which it does only while a pod needs it";
    registry.register("worker_running", help, is(WorkerState::Running));
    let help = "Whether a pod needs the worker, and it has ended or does not answer";
    registry.register("worker_failing", help, is(WorkerState::Failing));
    let help = "Workers that ended by themselves, or were replaced because they did not answer";
    registry.register("worker_failures", help, ConstCounter::new(worker.failures));
    let help = "Panics in a pod's work in the worker";
    registry.register("worker_panics", help, ConstCounter::new(worker.panics));
    if let Some(bytes) = worker.heap_bytes {
        let bytes = ConstGauge::new(i64::try_from(bytes).unwrap_or(i64::MAX));
        let help = "Bytes of the worker's heap that are in use";
        registry.register("worker_heap_bytes", help, bytes);
    }
}

fn register_namespace_gauges(registry: &mut Registry, status: &Status) {
    let bare = Family::<Labels, Gauge>::default();
    let held = Family::<Labels, Gauge>::default();
    let hanging = Family::<Labels, Gauge>::default();
    let failing = Family::<Labels, Gauge>::default();
    let time_left = Family::<Labels, Gauge>::new_with_constructor(|| {
        let gauge = Gauge::default();
        gauge.set(i64::MAX);
        gauge
    });
    for pod in &status.pods {
        for _ in &pod.bare {
            bare.get_or_create(&labels(&pod.namespace, &[])).inc();
        }
        for _ in &pod.held {
            held.get_or_create(&labels(&pod.namespace, &[])).inc();
        }
        if let Some(since) = pod.hangs_since.as_deref().and_then(Moment::parse) {
            let seconds = Moment::now().since(since).as_secs();
            let longest = hanging.get_or_create(&labels(&pod.namespace, &[]));
            longest.set(longest.get().max(seconds.try_into().unwrap_or(i64::MAX)));
        }
        // A short lease that is being renewed is no news, so only what is failing counts.
        for identity in pod
            .identity
            .iter()
            .filter(|identity| identity.state == "failing")
        {
            let labels = labels(&pod.namespace, &[("provider", &identity.provider)]);
            failing.get_or_create(&labels).inc();
            let Some(expires) = identity.expires.as_deref().and_then(Moment::parse) else {
                continue;
            };
            let seconds = expires
                .since(Moment::now())
                .as_secs()
                .try_into()
                .unwrap_or(i64::MAX);
            let soonest = time_left.get_or_create(&labels);
            soonest.set(soonest.get().min(seconds));
        }
    }
    registry.register(
        "bare_containers",
        "Containers that are running without their identity",
        bare,
    );
    registry.register(
        "held_containers",
        "Main containers that are waiting for their sidecars",
        held,
    );
    let help = "The longest time for which a pod's sidecars have outlived its main containers";
    registry.register("hanging_seconds", help, hanging);
    let help = "Pods whose identity or secrets cannot be prepared or refreshed now";
    registry.register("failing_pods", help, failing);
    let help = "Time left on the first to expire of the tokens that cannot be refreshed";
    registry.register("stale_token_expiry_seconds", help, time_left);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_namespaces_counters_go_a_while_after_its_last_pod() {
        let metrics = Metrics::default();
        let retention = Duration::from_secs(900);
        let in_use = HashSet::from(["kept".to_owned()]);
        let series_of = |namespace: &str| {
            let mut text = String::new();
            encode_registry(&mut text, &metrics.registry).unwrap();
            text.matches(&format!("namespace=\"{namespace}\"")).count()
        };
        for namespace in ["kept", "gone", "gone"] {
            metrics.injected(namespace, "aws");
            metrics.left(namespace);
        }
        tokio::time::advance(retention / 2).await;
        metrics.prune(&in_use, retention);
        assert_eq!([series_of("kept"), series_of("gone")], [2, 2]);
        tokio::time::advance(retention).await;
        metrics.prune(&in_use, retention);
        assert_eq!([series_of("kept"), series_of("gone")], [2, 0]);
        assert_eq!(metrics.by_namespace.lock().len(), 1);
    }
}
