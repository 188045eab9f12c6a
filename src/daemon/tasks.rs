//! The life of each pod's task, and the periodic pass that makes up for lost events.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::health::Health;
use super::metrics::Metrics;
use super::pods::{Entry, Object, PodState, Pods};
use super::prepare::{AccountReads, Preparer};
use super::role::{Phase, Role};
use super::stopper::{Stopper, Stops};
use super::wake::{self, Waker};
use super::{bare, inits, pod_log, waiter};
use crate::host::store::{Folder, POD_RECORD, Store};
use crate::host::{self, memory};
use crate::model::config::{Config, Mode};
use crate::model::time::Backoff;
use crate::providers::keep::{Progress, WAITING_POD_RETRY};
use crate::providers::plan::Plan;
use crate::providers::{self, Services};

const RECONCILE_PERIOD: Duration = Duration::from_secs(30);
const RECONCILE_PERIOD_WITHOUT_NRI: Duration = Duration::from_secs(2);
const PAUSE_AFTER_PANIC: Duration = Duration::from_secs(30);

pub(super) struct Tasks {
    pub pods: Arc<Pods>,
    pub role: Arc<Role>,
    pub store: Store,
    pub metrics: Arc<Metrics>,
    /// Stops of sidecars that are in flight. They outlive the pods' tasks.
    pub stops: Stops,
    pub services: Services,
    running: TaskTracker,
    /// Where the pods' tasks run, though NRI's thread starts some of them.
    runtime: Handle,
    cancellation: CancellationToken,
}

impl Tasks {
    pub(super) fn new(
        pods: Arc<Pods>,
        role: Arc<Role>,
        store: Store,
        services: Services,
        metrics: Arc<Metrics>,
    ) -> Arc<Self> {
        Arc::new(Self {
            pods,
            role,
            store,
            metrics,
            stops: Stops::default(),
            services,
            running: TaskTracker::new(),
            runtime: Handle::current(),
            cancellation: CancellationToken::new(),
        })
    }

    pub(super) fn config(&self) -> Arc<Config> {
        self.services.config.borrow().clone()
    }

    /// Takes over the pods in the state folder.
    pub(super) fn restore(&self) {
        for uid in self.store.pods() {
            if let Ok(folder) = self.store.folder(&uid) {
                // What cannot be read now is made up for: by the watch, and by the pod's task.
                self.pods.restore(&uid, folder.load(POD_RECORD));
                let _ = expect_stored_grants(&self.pods.entry(&uid), &folder);
            }
        }
    }

    pub(super) fn start_all(self: &Arc<Self>) {
        let all = self.pods.all();
        all.iter().for_each(|entry| self.ensure(entry));
        tracing::info!(pods = all.len(), "acting for this node");
    }

    pub(super) async fn cancel_all(&self) {
        self.cancellation.cancel();
        self.running.close();
        self.running.wait().await;
    }

    /// Unlike a handover, this ends the stops in flight too.
    pub(super) fn abort_all(&self) {
        self.cancellation.cancel();
        self.stops.abort();
    }

    /// Starts the pod's task, unless it has one or this daemon does not act.
    pub(super) fn ensure(self: &Arc<Self>, entry: &Arc<Entry>) {
        if self.role.phase() != Phase::Active {
            self.pods.forget_if_ended(entry);
        } else if !entry.has_task.swap(true, Ordering::SeqCst) {
            let task = self.clone().run_through_panics(entry.clone());
            self.running.spawn_on(task, &self.runtime);
        }
    }

    async fn run_through_panics(self: Arc<Self>, entry: Arc<Entry>) {
        loop {
            // Each future around it would otherwise have room for copies of it.
            let life = Box::pin(self.clone().live(entry.clone()));
            if contain_panic(
                &entry,
                self.cancellation.clone().run_until_cancelled_owned(life),
            )
            .await
            {
                break;
            }
            self.metrics.panicked();
            self.cancellation
                .run_until_cancelled(tokio::time::sleep(PAUSE_AFTER_PANIC))
                .await;
        }
    }

    /// Serves the pod until it has ended, and then clears it away.
    async fn live(self: Arc<Self>, entry: Arc<Entry>) {
        let Ok(folder) = self.store.folder(&entry.uid) else {
            entry.mark_deleted();
            self.pods.forget_if_ended(&entry);
            return;
        };
        let mut backoff = Backoff::new(Duration::from_secs(1), RECONCILE_PERIOD);
        loop {
            tokio::select! {
                biased;
                () = self.until_ended(&entry) => {}
                never = self.serve(&entry, &folder) => match never {},
            }
            entry.state.send_replace(PodState::default());
            match self.clear(&entry, &folder).await {
                Ok(()) if self.pods.forget_if_ended(&entry) => return,
                Ok(()) => {}
                Err(error) => {
                    tracing::warn!(
                        pod = entry.name(),
                        reason = format!("{error:#}"),
                        "cannot remove the pod's files"
                    );
                    backoff.wait().await;
                }
            }
        }
    }

    async fn serve(&self, entry: &Entry, folder: &Folder) -> Infallible {
        // The entry outlives this call, so the wait cannot fail.
        let _ = entry
            .object
            .subscribe()
            .wait_for(|object| object.pod.is_some())
            .await;
        let Services { cri, config, .. } = &self.services;
        let stopper = Stopper::new(entry, folder, cri, config, &self.metrics, &self.stops);
        let waker = Waker {
            tasks: self,
            entry,
            cri,
        };
        tokio::select! {
            biased;
            never = self.keep_pod_record(entry, folder) => never,
            never = self.run_providers(entry, folder) => never,
            never = waiter::run(entry, folder, &self.services, &self.metrics) => never,
            never = inits::run(entry, folder, &self.services, &self.metrics) => never,
            never = waker.run() => never,
            never = stopper.run() => never,
            never = bare::report(entry, cri, &self.metrics) => never,
            never = pod_log::report_status(self, entry) => never,
        }
    }

    /// Keeps the pod's spec in the state folder. To have a folder is what makes a pod one of Bookend's.
    async fn keep_pod_record(&self, entry: &Entry, folder: &Folder) -> Infallible {
        let mut objects = entry.object.subscribe();
        let mut configs = self.services.config.clone();
        let mut has_failed = false;
        loop {
            let pod = objects.borrow_and_update().pod.clone();
            let namespace = pod.as_ref().map_or("", |pod| &pod.metadata.namespace);
            let mode = configs.borrow_and_update().mode_in(namespace);
            let is_ours = mode == Mode::Enforce || folder.exists();
            entry.state.send_if_modified(|state| {
                state.is_turned_away = mode == Mode::Drain && !is_ours;
                false // nothing waits for this
            });
            let stored = if is_ours {
                folder.save(POD_RECORD, &pod)
            } else {
                Ok(())
            };
            if !has_failed && let Err(error) = &stored {
                tracing::warn!(
                    pod = entry.name(),
                    reason = format!("{error:#}"),
                    "cannot store the pod's spec"
                );
            }
            has_failed = stored.is_err();
            tokio::select! {
                _ = objects.changed() => {}
                _ = configs.changed() => {}
                () = tokio::time::sleep(WAITING_POD_RETRY), if has_failed => {}
            }
        }
    }

    /// Runs a `Preparer` for each provider, and for each that a later configuration adds.
    async fn run_providers(&self, entry: &Entry, folder: &Folder) -> Infallible {
        let accounts = AccountReads::default();
        let mut configs = self.services.config.clone();
        let mut begun = BTreeSet::new();
        let mut preparers = FuturesUnordered::new();
        let mut knows_grants = false;
        loop {
            knows_grants = knows_grants || expect_stored_grants(entry, folder).is_ok();
            let config = configs.borrow_and_update().clone();
            let names = entry.state.borrow().provider_names(&config);
            for provider in names.into_iter().filter(|name| begun.insert(name.clone())) {
                let preparer = Preparer {
                    provider,
                    entry,
                    folder,
                    accounts: &accounts,
                    services: &self.services,
                    metrics: &self.metrics,
                };
                preparers.push(preparer.run());
            }
            tokio::select! {
                Some(()) = preparers.next() => {}
                _ = configs.changed() => {}
                () = tokio::time::sleep(WAITING_POD_RETRY), if !knows_grants => {}
            }
        }
    }

    /// Resolves when the pod is over and the runtime agrees. A pod that was deleted by force runs on for a while.
    async fn until_ended(&self, entry: &Entry) {
        let mut objects = entry.object.subscribe();
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
        loop {
            let _ = objects.wait_for(Object::has_ended).await;
            let running = self.services.cri.running(Some(&entry.uid)).await;
            let runtime_agrees = running.is_ok_and(|pods| !pods.contains_key(&entry.uid));
            if runtime_agrees && objects.borrow().has_ended() {
                return;
            }
            backoff.wait().await;
        }
    }

    async fn clear(&self, entry: &Entry, folder: &Folder) -> Result<()> {
        let pod = entry.name();
        let config = self.config();
        for provider in providers::every(&config) {
            provider.clear(&self.services, folder, &pod).await?;
        }
        if folder.exists() {
            let folder = folder.clone();
            host::blocking(move || folder.remove()).await?;
            tracing::debug!(pod, "removed the pod's files");
        }
        Ok(())
    }

    /// Events are hints, and some never come. This wakes each pod that is partly running, and ends
    /// those that only NRI knew.
    pub(super) async fn reconcile(&self, health: &Health) -> Infallible {
        loop {
            until_next_pass(health).await;
            self.metrics
                .prune(&self.pods.namespaces(), self.config().metrics.retention.0);
            memory::release();
            let Ok(running) = self.services.cri.running(None).await else {
                continue;
            };
            // What is not removed now is found again in the next pass.
            let _ = wake::remove_abandoned_placeholders(&self.services.cri).await;
            for entry in self.pods.all() {
                match (entry.pod(), running.get(&entry.uid)) {
                    (None, None) => entry.mark_deleted(),
                    (Some(pod), Some(names))
                        if pod
                            .spec
                            .containers
                            .iter()
                            .any(|container| !names.contains(&container.name)) =>
                    {
                        entry.wake();
                    }
                    _ => {}
                }
            }
        }
    }
}

/// Only the folder tells of a provider that has left the configuration.
fn expect_stored_grants(entry: &Entry, folder: &Folder) -> std::io::Result<()> {
    let plans = folder.records::<Plan>()?;
    for (provider, _) in plans.iter().filter(|(_, plan)| plan.grant().is_some()) {
        entry
            .state
            .send_modify(|state| _ = state.preparation_mut(provider));
    }
    Ok(())
}

async fn until_next_pass(health: &Health) {
    if health.is_connected() {
        let mut nri = health.nri.subscribe();
        let _ = tokio::time::timeout(RECONCILE_PERIOD, nri.wait_for(Result::is_err)).await;
    } else {
        tokio::time::sleep(RECONCILE_PERIOD_WITHOUT_NRI).await;
    }
}

/// Runs a pod's work so that a panic ends that work alone. Says whether it ended without one.
async fn contain_panic(entry: &Entry, work: impl Future<Output: Send> + Send + 'static) -> bool {
    const WHY: &str = "Bookend hit an internal error with this pod, and tries again shortly";
    if tokio::spawn(work).await.is_ok() {
        return true;
    }
    tracing::error!(pod = entry.name(), "the pod's task panicked");
    entry.state.send_modify(|state| {
        state.last_problem = Some(WHY.into());
        for preparation in state.preparations.values_mut() {
            preparation.advance(Progress::Trouble(WHY.into()));
        }
    });
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_panic_ends_one_pods_work_and_says_so() {
        let unlucky = Entry::default();
        let other = Entry::default();
        unlucky
            .state
            .send_modify(|state| _ = state.preparation_mut("p"));
        let results = tokio::join!(
            contain_panic(&unlucky, async { panic!("on purpose") }),
            contain_panic(&other, tokio::task::yield_now())
        );
        assert_eq!(results, (false, true));
        let state = unlucky.state.borrow();
        assert!(
            state.preparations["p"]
                .trouble()
                .unwrap()
                .contains("internal error")
        );
        assert!(other.state.borrow().last_problem.is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn passes_are_frequent_only_without_nri() {
        let health = Health::default();
        for (nri, want) in [
            (Err(String::new()), RECONCILE_PERIOD_WITHOUT_NRI),
            (Ok(String::new()), RECONCILE_PERIOD),
        ] {
            health.nri.send_modify(|condition| *condition = nri);
            let began = tokio::time::Instant::now();
            until_next_pass(&health).await;
            assert_eq!(began.elapsed().as_secs(), want.as_secs());
        }
    }
}
