//! One provider's part of a pod's task: it makes the plan, stores it, and runs the provider's keeper.

use std::convert::Infallible;
use std::future::{pending, ready};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use tokio::sync::Mutex;

use super::metrics::Metrics;
use super::pods::{Entry, Object};
use super::rehearsal;
use crate::admission::preparation::Preparation;
use crate::host::store::Folder;
use crate::model::config::{Config, Mode};
use crate::model::pod::{Pod, ServiceAccount};
use crate::providers::keep::{Assignment, PodTask, Progress, Retry, WAITING_POD_RETRY, stored};
use crate::providers::plan::{Grant, Plan};
use crate::providers::questions::{Answer, Notices};
use crate::providers::{self, Provider, Services};

/// How long one read of a ServiceAccount serves all of a pod's providers.
const ACCOUNT_IS_FRESH: Duration = Duration::from_secs(2);

/// The last read of a pod's ServiceAccount, for as long as it is fresh.
#[derive(Default)]
pub(super) struct AccountReads(Mutex<Weak<ServiceAccount>>);

impl AccountReads {
    async fn get(
        &self,
        read: impl Future<Output = Result<ServiceAccount>>,
    ) -> Result<Arc<ServiceAccount>> {
        let mut last = self.0.lock().await;
        if let Some(account) = last.upgrade() {
            return Ok(account);
        }
        let account = Arc::new(read.await?);
        *last = Arc::downgrade(&account);
        tokio::spawn(hold_while_fresh(account.clone()));
        Ok(account)
    }
}

async fn hold_while_fresh(_account: Arc<ServiceAccount>) {
    tokio::time::sleep(ACCOUNT_IS_FRESH).await;
}

/// What becomes of a plan that has just been made.
#[derive(Debug, PartialEq)]
enum Next {
    /// It is final once it is stored.
    Store,
    /// It is final. To store it only saves a read after a restart, so a full disk does not hold the pod up.
    StoreIfPossible,
    /// The mistake may be in the ServiceAccount, which nothing watches.
    PlanAgainSoon,
    /// It stands until the pod's labels or annotations, or the configuration, change.
    AwaitChange,
}

fn next_for(plan: &Plan, mode: Mode, is_from_account: bool) -> Next {
    match plan {
        _ if mode == Mode::Observe => Next::AwaitChange,
        Plan::Grant(_) => Next::Store,
        Plan::Nothing(_) if is_from_account => Next::StoreIfPossible,
        Plan::Refuse(_) if is_from_account => Next::PlanAgainSoon,
        Plan::Nothing(_) | Plan::Refuse(_) => Next::AwaitChange,
    }
}

/// No keeper runs in `observe` mode, so what it would have met shows as a refusal.
fn as_observed(plan: Plan, provider: &dyn Provider, pod: &Pod) -> Plan {
    let changes = plan.grant().map(|grant| provider.changes(pod, grant));
    match changes.iter().flatten().next() {
        Some(change) => Plan::Refuse(change.to_string().into()),
        None => plan,
    }
}

pub(super) struct Preparer<'a> {
    pub provider: String,
    pub entry: &'a Entry,
    pub folder: &'a Folder,
    pub accounts: &'a AccountReads,
    pub services: &'a Services,
    pub metrics: &'a Metrics,
}

impl Preparer<'_> {
    /// Ends only if the plan leaves nothing to keep.
    pub(super) async fn run(self) {
        let plan = self.lasting_plan().await;
        let config = self.services.config.borrow().clone();
        let provider = providers::named(&config, &self.provider);
        let needs_endpoint = plan
            .grant()
            .is_some_and(|grant| provider.sets_up_sandbox(grant));
        let mut notices = Arc::default();
        self.entry.state.send_modify(|state| {
            notices = state
                .preparation_mut(&self.provider)
                .make_final(plan.clone(), needs_endpoint);
        });
        let (Some(grant), Some(pod)) = (plan.grant(), self.entry.pod()) else {
            return;
        };
        let report = |progress| self.report(progress);
        let task = PodTask {
            pod: &pod,
            folder: self.folder,
            config: &self.services.config,
            report: &report,
        };
        let network = &self.entry.network.subscribe();
        provider
            .keep(Assignment {
                grant,
                task,
                services: self.services,
                network,
                notices: &notices,
                answer: &|container, answer| self.take_answer(container, answer),
            })
            .await;
    }

    /// The plan for the rest of the pod's life.
    async fn lasting_plan(&self) -> Arc<Plan> {
        let report = |progress| self.report(progress);
        match stored(self.folder, &self.provider, &report).await {
            Some(plan) => Arc::new(plan),
            None => self.final_plan().await,
        }
    }

    /// Plans afresh whenever the pod's labels or annotations or the configuration change, until a plan is final.
    async fn final_plan(&self) -> Arc<Plan> {
        let mut objects = self.entry.object.subscribe();
        let mut configs = self.services.config.clone();
        loop {
            let pod = objects.borrow_and_update().pod.clone().unwrap_or_default();
            let config = configs.borrow_and_update().clone();
            self.entry
                .state
                .send_if_modified(|state| state.rehearsals.remove(&self.provider).is_some());
            let is_relabelled = |object: &Object| {
                object.pod.as_ref().is_some_and(|new| {
                    new.metadata.labels != pod.metadata.labels
                        || new.metadata.annotations != pod.metadata.annotations
                })
            };
            tokio::select! {
                biased;
                _ = configs.changed() => {}
                () = async { drop(objects.wait_for(is_relabelled).await) } => {}
                plan = self.plan_until_final(&pod, &config) => return plan,
            }
        }
    }

    /// Returns only a plan that is final. While there is none, it shows the present one.
    async fn plan_until_final(&self, pod: &Pod, config: &Config) -> Arc<Plan> {
        let provider = providers::named(config, &self.provider);
        let mode = config.mode_in(&pod.metadata.namespace);
        let without_webhooks =
            (mode == Mode::Observe).then(|| providers::without_webhooks(pod, config).pod);
        let pod = without_webhooks.as_deref().unwrap_or(pod);
        loop {
            let without_account = if mode == Mode::Drain && !self.folder.exists() {
                Some(Plan::Nothing(
                    "Bookend is draining, and takes no new pods".into(),
                ))
            } else {
                provider.plan_without_account(pod)
            };
            let is_from_account = without_account.is_none();
            let plan = match without_account {
                Some(plan) => plan,
                // A call to the API server is large, and this future lasts as long as its pod.
                None => Box::pin(self.plan_from_account(&*provider, pod)).await,
            };
            let plan = Arc::new(match mode {
                Mode::Observe => as_observed(plan, &*provider, pod),
                _ => plan,
            });
            for reason in plan.grant().iter().flat_map(|grant| &grant.notes) {
                tracing::warn!(pod = self.entry.name(), provider = %self.provider, reason, "worth a look");
            }
            let store = || self.folder.save(&self.provider, &plan);
            match next_for(&plan, mode, is_from_account) {
                Next::Store => {
                    self.show(&plan, mode);
                    let report = |progress| self.report(progress);
                    Retry::new(WAITING_POD_RETRY)
                        .until_ok(&report, || ready(store()))
                        .await;
                    return plan;
                }
                Next::StoreIfPossible => {
                    let _ = store();
                    return plan;
                }
                Next::PlanAgainSoon => {
                    self.show(&plan, mode);
                    tokio::time::sleep(WAITING_POD_RETRY).await;
                }
                Next::AwaitChange => {
                    self.show(&plan, mode);
                    if let Some(grant) = plan.grant().filter(|_| config.rehearse) {
                        Box::pin(self.rehearse(&*provider, pod, grant)).await;
                    }
                    return pending().await;
                }
            }
        }
    }

    async fn rehearse(&self, provider: &dyn Provider, pod: &Pod, grant: &Grant) -> Infallible {
        let work = Assignment {
            grant,
            task: PodTask {
                pod,
                folder: self.folder,
                config: &self.services.config,
                report: &|_| (),
            },
            services: self.services,
            network: &self.entry.network.subscribe(),
            notices: &Notices::default(),
            answer: &|_, _| (),
        };
        rehearsal::run(provider, work, self.entry, self.metrics).await
    }

    async fn plan_from_account(&self, provider: &dyn Provider, pod: &Pod) -> Plan {
        self.withdraw();
        let report = |progress| self.report(progress);
        let read = || {
            self.accounts
                .get(self.services.cluster.service_account(pod))
        };
        let account = Retry::new(WAITING_POD_RETRY).until_ok(&report, read).await;
        provider.plan_for(pod, &account)
    }

    /// Lets admission and `status` see a plan that is not final.
    fn show(&self, plan: &Arc<Plan>, mode: Mode) {
        let preparation = Preparation::provisional(plan.clone(), mode);
        self.entry
            .state
            .send_modify(|state| *state.preparation_mut(&self.provider) = preparation);
    }

    /// Withdraws a plan that would let containers start bare, now that the pod may get something.
    fn withdraw(&self) {
        self.entry.state.send_if_modified(|state| {
            let is_withdrawn = state.preparation_mut(&self.provider).withdraw();
            if is_withdrawn {
                state.first_refusal = None;
            }
            is_withdrawn
        });
    }

    fn report(&self, progress: Progress) {
        if let Progress::Trouble(reason)
        | Progress::Partly(_, reason)
        | Progress::Endpoint(_, Err(reason)) = &progress
        {
            self.report_failure(reason);
        }
        self.entry
            .state
            .send_modify(|state| state.preparation_mut(&self.provider).advance(progress));
    }

    fn take_answer(&self, container: &str, answer: Option<Answer>) {
        self.entry.state.send_modify(|state| {
            if let Some(keeping) = state.preparation_mut(&self.provider).keeping_mut() {
                keeping.set_answer(container, answer);
            }
        });
    }

    /// Counts every failure, and logs only one that is new.
    fn report_failure(&self, reason: &str) {
        let provider = &self.provider;
        self.metrics.failed(
            &self.entry.pod().unwrap_or_default().metadata.namespace,
            provider,
        );
        let is_known = self
            .entry
            .state
            .borrow()
            .preparations
            .get(provider)
            .is_some_and(|preparation| {
                preparation.trouble() == Some(reason)
                    || preparation.endpoint_error() == Some(reason)
            });
        if !is_known {
            tracing::warn!(pod = self.entry.name(), %provider, reason, "cannot prepare or refresh the pod's identity");
            self.entry.set_problem(&format!("{provider}: {reason}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn one_read_of_the_account_serves_until_it_is_stale_and_is_then_freed() {
        let accounts = AccountReads::default();
        let read = || ready(Ok(ServiceAccount::default()));
        let first = Arc::downgrade(&accounts.get(read()).await.unwrap());

        tokio::time::sleep(ACCOUNT_IS_FRESH / 2).await;
        let second = Arc::downgrade(&accounts.get(read()).await.unwrap());
        assert!(first.ptr_eq(&second));

        tokio::time::sleep(ACCOUNT_IS_FRESH).await;
        assert!(first.upgrade().is_none());
        let failing_read = ready(Err(anyhow::anyhow!("no answer")));
        assert!(accounts.get(failing_read).await.is_err());
    }

    #[test]
    fn a_plan_is_final_only_if_it_gives_something_or_has_cost_a_read() {
        let grant = || Plan::Grant(Box::default());
        let nothing = || Plan::Nothing(String::new());
        let refusal = || Plan::Refuse("".into());
        for (plan, mode, is_from_account, want) in [
            (grant(), Mode::Enforce, false, Next::Store),
            (grant(), Mode::Drain, true, Next::Store),
            (grant(), Mode::Observe, true, Next::AwaitChange),
            (nothing(), Mode::Enforce, true, Next::StoreIfPossible),
            (nothing(), Mode::Enforce, false, Next::AwaitChange),
            (refusal(), Mode::Enforce, true, Next::PlanAgainSoon),
            (refusal(), Mode::Enforce, false, Next::AwaitChange),
        ] {
            assert_eq!(
                next_for(&plan, mode, is_from_account),
                want,
                "{plan:?} {mode:?}"
            );
        }
    }
}
