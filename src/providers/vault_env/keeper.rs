//! Answers for each start of a pod's containers, with the values that their references stand for.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::plan::{Settings, is_expanded_by_kubelet};
use super::values::Wanted;
use crate::model::bucket::Bucket;
use crate::model::limits;
use crate::model::time::{Backoff, Moment};
use crate::providers::keep::{Assignment, Keeper, Progress, WAITING_POD_RETRY};
use crate::providers::plan::{AtStart, Injection};
use crate::providers::starts::{Answer, Inbox, Question};
use crate::providers::vault::keeper::Shared;
use crate::providers::vault::node;
use crate::providers::vault::requests::{Repeats, Reply, Request};
use crate::providers::vault::setup::Setup;
use crate::providers::vault::template::{Job, Rendered, Template};

/// It is there once the references in the pod's spec have been fetched, so that a restart of the daemon repeats no write.
const FETCHED: &str = "vault-env-fetched";
/// A request that takes longer is reported, so that the pod's events say why it waits.
const SLOW: Duration = Duration::from_secs(3);
/// An answer holds for at least this long, so that the start which asked for it can take it.
const LEAST_LIFE: Duration = Duration::from_secs(1);

pub(super) async fn keep(work: Assignment<'_>) -> Infallible {
    let Some(settings) = Settings::of(work.grant) else {
        (work.keeper.report)(Progress::Trouble(
            "the pod's stored plan is damaged; delete the pod".into(),
        ));
        return pending().await;
    };
    let vault = node::shared(work.services);
    let answerer = Answerer {
        work,
        settings: &settings,
        vault: &vault,
        requests: match settings.own_login {
            Some(_) => Arc::default(),
            None => vault.inboxes.of(&work.keeper.pod.metadata.uid),
        },
        troubles: Mutex::default(),
    };
    tokio::select! {
        never = answerer.keep_own_session() => never,
        never = Box::pin(answerer.answer_all()) => never,
    }
}

#[derive(Default)]
struct Troubles {
    of_session: Option<String>,
    by_container: BTreeMap<String, String>,
}

struct Answerer<'a> {
    work: Assignment<'a>,
    settings: &'a Settings,
    vault: &'a Shared,
    requests: Arc<Inbox<Request>>,
    troubles: Mutex<Troubles>,
}

impl Answerer<'_> {
    async fn keep_own_session(&self) -> Infallible {
        let Some(login) = &self.settings.own_login else {
            return pending().await;
        };
        let report = |progress| {
            self.troubles.lock().of_session = match progress {
                Progress::Trouble(why) | Progress::Partly(_, why) => Some(why),
                _ => None,
            };
            self.report();
        };
        let keeper = Keeper {
            report: &report,
            ..self.work.keeper
        };
        let setup = Box::new(Setup::plain(login.clone()));
        Box::pin(
            self.vault
                .keep_for_variables(keeper, &setup, &self.requests),
        )
        .await
    }

    fn report(&self) {
        let troubles = self.troubles.lock();
        let first = troubles
            .by_container
            .values()
            .chain(&troubles.of_session)
            .next()
            .cloned();
        drop(troubles);
        (self.work.keeper.report)(first.map_or(Progress::Ready(None), Progress::Trouble));
    }

    /// The first starts, as far as the pod's spec tells of them.
    fn first_questions(&self) -> BTreeMap<String, Question> {
        let mut questions = BTreeMap::new();
        for (container, injection) in &self.work.grant.containers {
            let known = injection
                .env
                .iter()
                .filter(|(_, value)| !is_expanded_by_kubelet(value));
            let question = Question::new(container, 0, known.cloned().collect());
            if injection.at_start == Some(AtStart::Always) || !question.references.is_empty() {
                questions.insert(container.clone(), question);
            }
        }
        questions
    }

    /// A question stays open until it has a good answer, or its container has asked another.
    async fn answer_all(&self) -> Infallible {
        let folder = self.work.keeper.folder;
        let mut has_fetched = folder.load::<bool>(FETCHED).is_some();
        let mut open = if has_fetched {
            BTreeMap::new()
        } else {
            self.first_questions()
        };
        let mut rendering = Bucket::with_rate(limits::RENDER_SHARE);
        let mut backoff = Backoff::new(Duration::from_millis(500), WAITING_POD_RETRY);
        loop {
            for (container, question) in std::mem::take(&mut open) {
                let result = Box::pin(self.injection(&question, &mut rendering)).await;
                if result.is_err() {
                    open.insert(container, question.clone());
                }
                self.publish(question, result);
            }
            self.report();
            if open.is_empty() {
                backoff.reset();
                has_fetched = has_fetched || folder.save(FETCHED, &true).is_ok();
            }
            tokio::select! {
                questions = self.work.questions.take() => {
                    open.extend(questions.into_iter().map(|question| (question.container.clone(), question)));
                }
                () = backoff.wait(), if !open.is_empty() => {}
            }
        }
    }

    /// A failure stands until the next try has replaced it.
    fn publish(&self, question: Question, result: Result<(Injection, Moment), String>) {
        let container = question.container.clone();
        let until = match &result {
            Ok((_, until)) => {
                self.troubles.lock().by_container.remove(&container);
                Moment::now().plus(LEAST_LIFE).max(*until)
            }
            Err(why) => {
                let why = format!("{container}: {why}");
                self.troubles.lock().by_container.insert(container, why);
                Moment::NEVER
            }
        };
        (self.work.answer)(Answer {
            question,
            until,
            result: result.map(|(injection, _)| injection),
        });
    }

    /// Also says until when the injection holds.
    async fn injection(
        &self,
        question: &Question,
        rendering: &mut Bucket,
    ) -> Result<(Injection, Moment), String> {
        let container = self.work.keeper.pod.container(&question.container);
        let container = container.ok_or("it is no container of this pod")?;
        let wanted = Wanted::new(&question.references, self.settings)?;
        let reply = self.ask_session(question, &wanted).await?;
        let rendered = self.render(wanted.templates(&reply)?, rendering).await?;
        let injection = Injection {
            env: wanted.variables(container, &reply, &rendered)?,
            ..Injection::default()
        };
        Ok((injection, reply.until))
    }

    /// After a failure, someone may have corrected the secret. But no write is made again for each try.
    fn repeats_for(&self, question: &Question) -> Repeats {
        let has_failed = self
            .troubles
            .lock()
            .by_container
            .contains_key(&question.container);
        match (has_failed, question.restart_count) {
            (true, _) => Repeats::Reads,
            (false, 0) => Repeats::Nothing,
            (false, _) => Repeats::ReadsAndWrites,
        }
    }

    async fn ask_session(&self, question: &Question, wanted: &Wanted<'_>) -> Result<Reply, String> {
        let (reply, mut receiver) = oneshot::channel();
        self.requests.push(Request {
            calls: wanted.calls(),
            repeats: self.repeats_for(question),
            reply,
        });
        let reply = match tokio::time::timeout(SLOW, &mut receiver).await {
            Ok(reply) => reply,
            Err(_) => {
                self.publish(question.clone(), Err("Vault is slow to answer".into()));
                self.report();
                receiver.await
            }
        };
        reply.map_err(|_| "the pod's Vault session is starting afresh")?
    }

    async fn render(
        &self,
        templates: Vec<Template>,
        share: &mut Bucket,
    ) -> Result<Vec<(Template, Rendered)>, String> {
        if templates.is_empty() {
            return Ok(Vec::new());
        }
        let job = Job {
            templates,
            ..Job::default()
        };
        let output = self.vault.renderer.render(&job, share).await;
        let output = output.map_err(|error| format!("{error:#}"))?;
        Ok(job.templates.into_iter().zip(output.results).collect())
    }
}
