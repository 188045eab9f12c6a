//! Answers for each start of a pod's containers, with the values that their references stand for.

mod one_try;
mod values;
mod waiting;

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;

use self::one_try::has_one_try;
use self::values::Wanted;
use self::waiting::{Next, Waiting, stage_of};
use super::plan::Settings;
use crate::model::runs::State;
use crate::model::time::Moment;
use crate::providers::budget::PodBudget;
use crate::providers::keep::Progress;
use crate::providers::plan::{Grant, Injection};
use crate::providers::questions::{Answer, Notice, Notices, Question};
use crate::providers::vault::messages::{self, Record};
use crate::providers::vault::setup::Setup;
use crate::providers::vault::template::{Job, Rendered, Template};
use crate::providers::vault::worker::keep_for_variables;
use crate::providers::vault::worker::requests::{Inbox, Occasion, Reply, Request};
use crate::providers::vault::worker::task::{SessionPlan, SessionTask, Shared};
use crate::providers::wall::worker::WorkerTask;

/// A request that takes longer is reported, so that the pod's events say why it waits.
const SLOW: Duration = Duration::from_secs(3);
/// How long the runtime and then Vault get to answer for a restart that has one try. A handler waits for up to 250 ms.
const ONE_TRY_PATIENCE: Duration = Duration::from_millis(75);

pub(super) async fn work(worker_task: WorkerTask<'_>) -> anyhow::Result<Infallible> {
    let task = SessionTask::new(worker_task);
    let grant: Grant = worker_task.work()?;
    let settings = Settings::of(&grant).context("the pod's plan has no settings")?;
    let has_fetched = task.stored::<bool>(Record::VariablesFetched).await;
    let vault = Shared::of(worker_task.services);
    let budget = PodBudget::of(task.pod);
    let waiting = Waiting::new(task.pod, budget.variables.hold(), Moment::now());
    let answerer = Answerer {
        task,
        grant: &grant,
        notices: worker_task.notices,
        budget: &budget,
        settings: &settings,
        vault: &vault,
        requests: match settings.own_login {
            Some(_) => Arc::default(),
            None => vault.inboxes.of(&task.pod.metadata.uid),
        },
        waiting: Mutex::new(waiting),
        news: Notify::new(),
        session_trouble: Mutex::default(),
    };
    if has_fetched.is_none() {
        answerer.expect_first_starts();
    }
    answerer.report();
    Ok(tokio::select! {
        never = answerer.keep_own_session() => never,
        never = answerer.take_notices() => never,
        never = budget.metered(answerer.answer_all(has_fetched.is_some())) => never,
    })
}

struct Answerer<'a> {
    task: SessionTask<'a>,
    grant: &'a Grant,
    notices: &'a Notices,
    budget: &'a PodBudget,
    settings: &'a Settings,
    vault: &'a Shared,
    requests: Arc<Inbox>,
    waiting: Mutex<Waiting<'a>>,
    /// Told when `waiting` may have a new start.
    news: Notify,
    session_trouble: Mutex<Option<String>>,
}

impl Answerer<'_> {
    async fn keep_own_session(&self) -> Infallible {
        let Some(login) = &self.settings.own_login else {
            return pending().await;
        };
        let report = |progress| {
            *self.session_trouble.lock() = match progress {
                Progress::Trouble(why) | Progress::Partly(_, why) => Some(why),
                _ => None,
            };
            self.report();
        };
        let plan = SessionPlan {
            task: self.task.reporting_to(&report),
            vault: self.vault,
            budget: self.budget,
            stored: &Setup::plain(login.clone()),
            record: Record::VariablesSession,
            requests: &self.requests,
            is_awaited: true,
        };
        keep_for_variables(plan).await
    }

    fn report(&self) {
        let of_starts = self.waiting.lock().trouble().cloned();
        let trouble = of_starts.or_else(|| self.session_trouble.lock().clone());
        self.task
            .report(trouble.map_or(Progress::Ready(None), Progress::Trouble));
    }

    fn set_answer(&self, container: &str, answer: Option<Answer>) {
        let request = messages::Request::Answer(container.into(), answer);
        self.task.core.tell(&request);
    }

    fn publish(&self, container: &str, answer: Option<Answer>) {
        if answer.is_some() {
            self.set_answer(container, answer);
            self.report();
        }
    }

    /// Only the containers that start first are fetched for ahead. An init container may change what the next one reads.
    fn expect_first_starts(&self) {
        let pod = self.task.pod;
        let first = pod.all_containers().filter(|container| {
            let is_served = self.grant.containers.contains_key(&container.name);
            is_served && stage_of(pod, &container.name) == 0
        });
        for question in first.filter_map(|container| self.settings.first_start(container)) {
            let container = question.container.clone();
            let refusal = self.waiting.lock().expect(question, Moment::now());
            self.publish(&container, refusal);
        }
    }

    /// It never waits for Vault, so each question counts against the budgets as it comes.
    async fn take_notices(&self) -> Infallible {
        loop {
            match self.notices.take().await {
                Notice::Asked(question) => self.take_question(question).await,
                Notice::Created(container) => {
                    self.waiting.lock().note_creation(&container);
                    self.set_answer(&container, None);
                    self.report();
                }
            }
        }
    }

    async fn take_question(&self, question: Question) {
        let pod = self.task.pod;
        let name = question.container.clone();
        let container = pod.container(&name);
        if container.is_none_or(|container| !self.settings.serves(container, &question)) {
            return self.leave_alone(&question);
        }
        let has_one_try = question.restart_count > 0 && self.has_one_try(&name).await;
        let refusal = self.waiting.lock().ask(question, Moment::now());
        self.publish(&name, refusal);
        self.news.notify_one();
        if has_one_try {
            self.fall_back_if_slow(&name).await;
        }
    }

    async fn has_one_try(&self, container: &str) -> bool {
        let pod = self.task.pod;
        if !has_one_try(pod, container, State::Unknown) {
            return false;
        }
        let observed = timeout(ONE_TRY_PATIENCE, self.task.containers()).await;
        let runs = observed.ok().and_then(Result::ok).unwrap_or_default().runs;
        let last_run = runs.get(container).map_or(State::Unknown, |run| run.state);
        has_one_try(pod, container, last_run)
    }

    async fn fall_back_if_slow(&self, container: &str) {
        self.waiting.lock().note_one_try(container);
        tokio::time::sleep(ONE_TRY_PATIENCE).await;
        let answer = self.waiting.lock().last_values(container, Moment::now());
        if answer.is_some() {
            let pod = self.task.pod.full_name();
            let reason =
                "Vault has not given new values, and kubelet would not try this restart again";
            tracing::warn!(pod, container, reason, "giving it its last run's values");
        }
        self.publish(container, answer);
    }

    fn leave_alone(&self, question: &Question) {
        let pod = self.task.pod.full_name();
        let container = &question.container;
        let reason = "only its image has references";
        tracing::warn!(pod, container, reason, "leaving its variables as they are");
        let nothing = Answer {
            question: question.id(),
            until: Moment::NEVER,
            result: Ok(Injection::default()),
        };
        self.publish(container, Some(nothing));
    }

    async fn answer_all(&self, mut has_fetched: bool) -> Infallible {
        loop {
            if !has_fetched && self.waiting.lock().are_all_answered() {
                self.task.save(Record::VariablesFetched, &true);
                has_fetched = true;
            }
            let next = self.waiting.lock().next(Moment::now());
            match next {
                Next::Answer(question, occasion) => {
                    let result = self.injection(&question, occasion).await;
                    let answer = self.waiting.lock().settle(&question, result, Moment::now());
                    self.publish(&question.container, answer);
                }
                Next::Withdraw(container) => self.set_answer(&container, None),
                Next::WaitUntil(due) => tokio::select! {
                    () = due.arrive() => {}
                    () = self.news.notified() => {}
                },
            }
        }
    }

    /// Also says when the first of its values stops working.
    async fn injection(
        &self,
        question: &Question,
        occasion: Occasion,
    ) -> Result<(Injection, Moment), String> {
        let container = self.task.pod.container(&question.container);
        let container = container.ok_or("it is no container of this pod")?;
        let wanted = Wanted::new(question, self.settings)?;
        let reply = self.ask_session(question, &wanted, occasion).await?;
        let values = wanted.with(&reply);
        let rendered = self.render(values.templates()?).await?;
        let injection = Injection {
            env: values.variables(container, &rendered)?,
            mounts: self.settings.launcher.mounts(container),
            ..Injection::default()
        };
        if !injection.mounts.is_empty() {
            let copied = self
                .task
                .core
                .ask::<()>(messages::Request::CopyAuthority)
                .await;
            copied.map_err(|error| format!("{error:#}"))?;
        }
        Ok((injection, reply.until))
    }

    async fn ask_session(
        &self,
        question: &Question,
        wanted: &Wanted<'_>,
        occasion: Occasion,
    ) -> Result<Reply, String> {
        let (reply, mut receiver) = oneshot::channel();
        let _ = self.requests.sender.send(Request {
            calls: wanted.calls(),
            wants_token: wanted.token_variable().is_some(),
            occasion,
            reply,
        });
        let reply = match timeout(SLOW, &mut receiver).await {
            Ok(reply) => reply,
            Err(_) => {
                let answer = self.waiting.lock().note_delay(question);
                self.publish(&question.container, answer);
                receiver.await
            }
        };
        reply.map_err(|_| "the pod's Vault session is starting afresh")?
    }

    async fn render(&self, templates: Vec<Template>) -> Result<Vec<(Template, Rendered)>, String> {
        if templates.is_empty() {
            return Ok(Vec::new());
        }
        let job = Job {
            templates,
            ..Job::default()
        };
        let output = self.task.render(&job).await;
        let output = output.map_err(|error| format!("{error:#}"))?;
        Ok(job.templates.into_iter().zip(output.results).collect())
    }
}
