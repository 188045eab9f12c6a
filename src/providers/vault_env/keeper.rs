//! Answers for each start of a pod's containers, with the values that their references stand for.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;

use super::launcher::AUTHORITY_FILE;
use super::one_try::has_one_try;
use super::plan::Settings;
use super::values::Wanted;
use super::waiting::{Next, Waiting, stage_of};
use crate::clients::tls;
use crate::model::runs::State;
use crate::model::time::Moment;
use crate::providers::budget::PodBudget;
use crate::providers::keep::{Assignment, PodTask, Progress, stored};
use crate::providers::plan::Injection;
use crate::providers::starts::{Answer, Inbox, Notice, Question};
use crate::providers::vault::keeper::Shared;
use crate::providers::vault::node;
use crate::providers::vault::requests::{Occasion, Reply, Request};
use crate::providers::vault::setup::Setup;
use crate::providers::vault::template::{Job, Rendered, Template};

/// It is there once the pod's first references have been fetched, so that a restart of the daemon repeats no write.
const FETCHED: &str = "vault-env-fetched";
/// A request that takes longer is reported, so that the pod's events say why it waits.
const SLOW: Duration = Duration::from_secs(3);
/// How long the runtime and then Vault get to answer for a restart that has one try. A handler waits for up to 250 ms.
const ONE_TRY_PATIENCE: Duration = Duration::from_millis(75);

pub(super) async fn keep(work: Assignment<'_>) -> Infallible {
    let task = work.task;
    let Some(settings) = Settings::of(work.grant) else {
        (task.report)(Progress::Trouble(
            "the pod's stored plan is damaged; delete the pod".into(),
        ));
        return pending().await;
    };
    let has_fetched = Box::pin(stored::<bool>(task.folder, FETCHED, task.report)).await;
    let vault = node::shared(work.services);
    let budget = PodBudget::of(task.pod);
    let waiting = Waiting::new(task.pod, budget.variables.hold(), Moment::now());
    let answerer = Answerer {
        work,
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
    tokio::select! {
        never = answerer.keep_own_session() => never,
        never = answerer.take_notices() => never,
        never = budget.metered(answerer.answer_all(has_fetched.is_some())) => never,
    }
}

struct Answerer<'a> {
    work: Assignment<'a>,
    budget: &'a PodBudget,
    settings: &'a Settings,
    vault: &'a Shared,
    requests: Arc<Inbox<Request>>,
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
        let task = PodTask {
            report: &report,
            ..self.work.task
        };
        let setup = Box::new(Setup::plain(login.clone()));
        Box::pin(self.vault.keep_for_variables(task, &setup, &self.requests)).await
    }

    fn report(&self) {
        let of_starts = self.waiting.lock().trouble().cloned();
        let trouble = of_starts.or_else(|| self.session_trouble.lock().clone());
        (self.work.task.report)(trouble.map_or(Progress::Ready(None), Progress::Trouble));
    }

    fn publish(&self, container: &str, answer: Option<Answer>) {
        if answer.is_some() {
            (self.work.answer)(container, answer);
            self.report();
        }
    }

    /// Only the containers that start first are fetched for ahead. An init container may change what the next one reads.
    fn expect_first_starts(&self) {
        let pod = self.work.task.pod;
        let first = pod.all_containers().filter(|container| {
            let is_served = self.work.grant.containers.contains_key(&container.name);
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
            for notice in self.work.notices.take().await {
                match notice {
                    Notice::Asked(question) => Box::pin(self.take_question(question)).await,
                    Notice::Created(container) => {
                        self.waiting.lock().note_creation(&container);
                        (self.work.answer)(&container, None);
                        self.report();
                    }
                }
            }
        }
    }

    async fn take_question(&self, question: Question) {
        let pod = self.work.task.pod;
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
        let pod = self.work.task.pod;
        if !has_one_try(pod, container, State::Unknown) {
            return false;
        }
        let observing = self.work.services.cri.observe(&pod.metadata.uid);
        let observed = timeout(ONE_TRY_PATIENCE, observing).await;
        let runs = observed.ok().and_then(Result::ok).unwrap_or_default().runs;
        let last_run = runs.get(container).map_or(State::Unknown, |run| run.state);
        has_one_try(pod, container, last_run)
    }

    async fn fall_back_if_slow(&self, container: &str) {
        self.waiting.lock().note_one_try(container);
        tokio::time::sleep(ONE_TRY_PATIENCE).await;
        let answer = self.waiting.lock().last_values(container, Moment::now());
        if answer.is_some() {
            let pod = self.work.task.pod.full_name();
            let reason =
                "Vault has not given new values, and kubelet would not try this restart again";
            tracing::warn!(pod, container, reason, "giving it its last run's values");
        }
        self.publish(container, answer);
    }

    fn leave_alone(&self, question: &Question) {
        let pod = self.work.task.pod.full_name();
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
                has_fetched = self.work.task.folder.save(FETCHED, &true).is_ok();
            }
            let next = self.waiting.lock().next(Moment::now());
            match next {
                Next::Answer(question, occasion) => {
                    let result = Box::pin(self.injection(&question, occasion)).await;
                    let answer = self.waiting.lock().settle(&question, result, Moment::now());
                    self.publish(&question.container, answer);
                }
                Next::Withdraw(container) => (self.work.answer)(&container, None),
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
        let container = self.work.task.pod.container(&question.container);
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
            self.copy_authority()
                .map_err(|error| format!("{error:#}"))?;
        }
        Ok((injection, reply.until))
    }

    fn copy_authority(&self) -> anyhow::Result<()> {
        let task = self.work.task;
        let config = task.config();
        let file = config.vault.ca_file.as_ref();
        let pem = tls::read(file.context("vault.caFile is no longer set")?)?;
        let certificates = only_certificates(&String::from_utf8_lossy(&pem));
        task.write_public(AUTHORITY_FILE, certificates.as_bytes())
    }

    async fn ask_session(
        &self,
        question: &Question,
        wanted: &Wanted<'_>,
        occasion: Occasion,
    ) -> Result<Reply, String> {
        let (reply, mut receiver) = oneshot::channel();
        self.requests.push(Request {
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
        let output = self.vault.renderer.render_within(&job, self.budget).await;
        let output = output.map_err(|error| format!("{error:#}"))?;
        Ok(job.templates.into_iter().zip(output.results).collect())
    }
}

/// The operator's file may also hold a private key, which no pod may see.
fn only_certificates(pem: &str) -> String {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    let blocks = pem.split(BEGIN).skip(1);
    let bodies = blocks.filter_map(|block| Some(block.split_once(END)?.0));
    let whole = bodies.filter(|body| !body.contains('-'));
    whole.map(|body| format!("{BEGIN}{body}{END}\n")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_in_the_authoritys_file_stays_behind() {
        let block = |kind| format!("-----BEGIN {kind}-----\nQUJD\n-----END {kind}-----\n");
        let pem = ["CERTIFICATE", "PRIVATE KEY", "CERTIFICATE"].map(block);
        assert_eq!(only_certificates(&pem.concat()), pem[0].repeat(2));
    }
}
