//! What each pod, and all of them together, may make the daemon spend. The figures are in `model::limits`.
//!
//! A pod's budget is the same for all of its providers, and lasts as long as any of them keeps it.

mod pool;
pub(crate) mod reached;
mod share;

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Weak};
use std::task::ready;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use parking_lot::Mutex;
use tokio::time::{Instant, Sleep, sleep_until};

use self::pool::Stock;
pub(crate) use self::pool::{Hold, OverBudget, Pool};
use self::share::{Share, Source};
use crate::model::limits;
use crate::model::pod::Pod;

/// Pauses end at multiples of this. All of a pod's connections then wake together and seldom, since waking costs time too.
const TICK: Duration = Duration::from_millis(20);

/// These are the process's memory and threads, so the core has one and the worker has one.
static NODE: LazyLock<NodeBudget> = LazyLock::new(NodeBudget::new);

struct NodeBudget {
    processor: Source,
    rendering: Source,
    api_calls: Source,
    cloud_calls: Source,
    commands: Source,
    connections: Arc<Stock>,
    bodies: Arc<Stock>,
    fetched: Arc<Stock>,
    secrets: Arc<Stock>,
    files: Arc<Stock>,
    variables: Arc<Stock>,
    messages: Arc<Stock>,
    /// By UID.
    pods: Mutex<HashMap<String, Weak<PodBudget>>>,
}

impl NodeBudget {
    fn new() -> Self {
        Self {
            processor: Source::new(limits::PROCESSOR),
            rendering: Source::new(limits::RENDERING),
            api_calls: Source::new(limits::API_CALLS),
            cloud_calls: Source::new(limits::CLOUD_CALLS),
            commands: Source::new(limits::COMMANDS),
            connections: Stock::new("connections", limits::CONNECTIONS),
            bodies: Stock::new("bytes of requests and answers", limits::BODY_BYTES),
            fetched: Stock::new("bytes being fetched", limits::FETCHED_BYTES),
            secrets: Stock::new("bytes of secrets", limits::SECRET_BYTES),
            files: Stock::new("bytes of files", limits::FILE_BYTES),
            variables: Stock::new("bytes of variables", limits::HELD_VARIABLE_BYTES),
            messages: Stock::new("bytes of messages", limits::MESSAGE_BYTES),
            pods: Mutex::default(),
        }
    }

    fn of(&self, pod: &Pod) -> Arc<PodBudget> {
        let mut pods = self.pods.lock();
        if let Some(known) = pods.get(&pod.metadata.uid).and_then(Weak::upgrade) {
            return known;
        }
        let new = Arc::new(PodBudget {
            name: pod.full_name(),
            first_tick: Instant::now(),
            has_waited: AtomicBool::new(false),
            processor: self.processor.share(),
            rendering: self.rendering.share(),
            api_calls: self.api_calls.share(),
            cloud_calls: self.cloud_calls.share(),
            commands: self.commands.share(),
            connections: self.connections.pool(),
            bodies: self.bodies.pool(),
            fetched: self.fetched.pool(),
            secrets: self.secrets.pool(),
            files: self.files.pool(),
            variables: self.variables.pool(),
            messages: self.messages.pool(),
        });
        pods.retain(|_, budget| budget.strong_count() > 0);
        pods.insert(pod.metadata.uid.clone(), Arc::downgrade(&new));
        new
    }
}

pub(crate) struct PodBudget {
    name: String,
    first_tick: Instant,
    has_waited: AtomicBool,
    pub processor: Share,
    pub rendering: Share,
    pub api_calls: Share,
    cloud_calls: Share,
    commands: Share,
    pub connections: Pool,
    pub bodies: Pool,
    pub fetched: Pool,
    pub secrets: Pool,
    pub files: Pool,
    pub variables: Pool,
    pub messages: Pool,
}

impl PodBudget {
    pub(crate) fn of(pod: &Pod) -> Arc<Self> {
        NODE.of(pod)
    }

    /// Makes the call when the pod may.
    pub(crate) async fn call_api<T>(&self, call: impl Future<Output = T>) -> T {
        self.take_one(&self.api_calls, "calls to the API server")
            .await;
        call.await
    }

    pub(crate) async fn until_cloud_may_be_called(&self) {
        self.take_one(&self.cloud_calls, "calls to the clouds")
            .await;
    }

    /// Waits until the pod may have one more signal sent, or one more command run.
    pub(crate) async fn until_command_is_allowed(&self) {
        self.take_one(&self.commands, "signals and commands").await;
    }

    /// Whether the pod has time left for a run of the renderer.
    pub(crate) fn may_render(&self) -> bool {
        self.pause_for(&self.rendering, "rendering time").is_none()
    }

    async fn take_one(&self, share: &Share, what: &'static str) {
        while let Some(pause) = self.pause_for(share, what) {
            pause.await;
        }
        share.spend(1.0);
    }

    /// Charges the pod for the processor time of `work`, and does not run it while the pod is in debt. A single poll cannot
    /// be cut short, so give each piece of work that runs beside others its own meter. Never put one meter inside another.
    pub(crate) fn metered<F: Future>(&self, work: F) -> impl Future<Output = F::Output> {
        let mut work = Box::pin(work);
        let mut pause: Option<Pin<Box<Sleep>>> = None;
        poll_fn(move |context| {
            loop {
                if let Some(pause) = &mut pause {
                    ready!(pause.as_mut().poll(context));
                }
                pause = self.pause_for(&self.processor, "processor time");
                if pause.is_none() {
                    return self.charged(|| work.as_mut().poll(context));
                }
            }
        })
    }

    /// Charges the pod for the processor time of `work`, which runs on this thread.
    pub(crate) fn charged<T>(&self, work: impl FnOnce() -> T) -> T {
        let before = thread_time();
        let result = work();
        let cost = thread_time().saturating_sub(before);
        self.processor.spend(cost.as_secs_f64());
        result
    }

    fn pause_for(&self, share: &Share, what: &'static str) -> Option<Pin<Box<Sleep>>> {
        let pause = Some(share.pause()).filter(|pause| !pause.is_zero())?;
        reached::count(what);
        if !self.has_waited.swap(true, Ordering::Relaxed) {
            let reason = format!("it has reached its budget of {what}");
            tracing::info!(pod = self.name, reason, "slowing down the pod's work");
        }
        let end = self.first_tick.elapsed() + pause;
        let ticks = end.div_duration_f64(TICK).ceil();
        let end = self.first_tick + TICK.mul_f64(ticks);
        Some(Box::pin(sleep_until(end.max(Instant::now() + pause))))
    }
}

/// Unlike the clock, this does not charge a pod for a busy node.
fn thread_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from)
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::model::pod::tests::from_yaml;

    fn pod(uid: &str) -> Pod {
        from_yaml(&format!("metadata: {{uid: {uid}}}"))
    }

    /// On a node of its own.
    pub(crate) fn budget() -> Arc<PodBudget> {
        NodeBudget::new().of(&pod("a"))
    }

    /// Of this many pods, on a node of their own.
    pub(crate) fn budgets(pods: usize) -> Vec<Arc<PodBudget>> {
        let node = NodeBudget::new();
        let of = |index| node.of(&pod(&format!("pod-{index}")));
        (0..pods).map(of).collect()
    }

    async fn compute(turns: u32) {
        for _ in 0..turns {
            let until = thread_time() + Duration::from_millis(20);
            while thread_time() < until {}
            tokio::task::yield_now().await;
        }
    }

    #[tokio::test(start_paused = true)]
    async fn work_beyond_a_pods_processor_time_waits_and_another_pods_does_not() {
        let node = NodeBudget::new();
        let began = Instant::now();
        let greedy = node.of(&pod("greedy"));
        greedy.metered(compute(15)).await;
        let rate = limits::PROCESSOR.pod;
        let least = (0.3 - rate.burst) / rate.per_second;
        assert!(began.elapsed().as_secs_f64() >= least);

        let began = Instant::now();
        node.of(&pod("other")).metered(compute(1)).await;
        assert_eq!(began.elapsed(), Duration::ZERO);
    }

    #[tokio::test(start_paused = true)]
    async fn signals_and_calls_wait_their_turn() {
        let budget = budget();
        let began = Instant::now();
        for _ in 0..131 {
            budget.until_command_is_allowed().await;
        }
        assert_eq!(began.elapsed().as_secs_f64().round(), 100.0);

        let began = Instant::now();
        for _ in 0..501 {
            budget.call_api(async {}).await;
        }
        assert_eq!(began.elapsed().as_secs_f64().round(), 100.0);
    }

    #[tokio::test(start_paused = true)]
    async fn a_pod_has_one_budget_however_often_its_work_starts_afresh() {
        let node = NodeBudget::new();
        let first = node.of(&pod("a"));
        first.rendering.spend(limits::RENDER_SHARE.burst + 1.0);
        assert!(!node.of(&pod("a")).rendering.pause().is_zero());
        assert!(node.of(&pod("b")).rendering.pause().is_zero());
    }
}
