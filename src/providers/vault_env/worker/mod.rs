//! Gets the values of a container's references from the pod's Vault session.

pub(super) mod rehearsal;
mod values;

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use self::values::Wanted;
use super::plan::Settings;
use crate::model::pod::Container;
use crate::providers::budget::PodBudget;
use crate::providers::keep::Progress;
use crate::providers::plan::{Grant, Injection};
use crate::providers::questions::{Answer, Question};
use crate::providers::references::worker::{Occasion, Store, Values, answer};
use crate::providers::vault::messages::{self, Record};
use crate::providers::vault::setup::Setup;
use crate::providers::vault::template::{Job, Rendered, Template};
use crate::providers::vault::worker::keep_for_variables;
use crate::providers::vault::worker::requests::{Inbox, Reply, Request};
use crate::providers::vault::worker::task::{SessionPlan, SessionTask, Shared};
use crate::providers::wall::worker::WorkerTask;

pub(super) async fn work(worker_task: WorkerTask<'_>) -> anyhow::Result<Infallible> {
    let task = SessionTask::new(worker_task);
    let grant: Grant = worker_task.work()?;
    let settings = Settings::of(&grant).context("the pod's plan has no settings")?;
    let has_fetched = task.stored::<bool>(Record::VariablesFetched).await;
    let vault = Shared::of(worker_task.services);
    let store = VaultStore {
        task,
        settings: &settings,
        vault: &vault,
        requests: match settings.own_login {
            Some(_) => Arc::default(),
            None => vault.inboxes.of(&task.pod.metadata.uid),
        },
        troubles: Mutex::default(),
    };
    Ok(tokio::select! {
        never = store.keep_own_session() => never,
        never = answer(worker_task, &grant, &settings, &store, has_fetched.is_some()) => never,
    })
}

#[derive(Default)]
struct Troubles {
    of_starts: Option<String>,
    of_session: Option<String>,
}

struct VaultStore<'a> {
    task: SessionTask<'a>,
    settings: &'a Settings,
    vault: &'a Shared,
    requests: Arc<Inbox>,
    troubles: Mutex<Troubles>,
}

impl Store for VaultStore<'_> {
    const NAME: &'static str = "Vault";

    async fn values(
        &self,
        container: &Container,
        question: &Question,
        occasion: Occasion,
    ) -> Values {
        let wanted = Wanted::new(question, self.settings)?;
        let reply = self.ask_session(&wanted, occasion).await?;
        let values = wanted.with(&reply);
        let rendered = render(self.task, values.templates()?).await?;
        let injection = Injection {
            env: values.variables(container, &rendered)?,
            mounts: self.settings.launcher.mounts(container),
            ..Injection::default()
        };
        if !injection.mounts.is_empty() {
            let copying = self.task.core.ask::<()>(messages::Request::CopyAuthority);
            copying.await.map_err(|error| format!("{error:#}"))?;
        }
        Ok((injection, reply.until))
    }

    fn set_answer(&self, container: &str, answer: Option<Answer>) {
        let request = messages::Request::Answer(container.into(), answer);
        self.task.core.tell(&request);
    }

    fn report(&self, trouble: Option<String>) {
        self.troubles.lock().of_starts = trouble;
        self.report_troubles();
    }

    fn note_first_fetch(&self) {
        self.task.save(Record::VariablesFetched, &true);
    }
}

impl VaultStore<'_> {
    async fn keep_own_session(&self) -> Infallible {
        let Some(login) = &self.settings.own_login else {
            return pending().await;
        };
        let report = |progress| {
            self.troubles.lock().of_session = match progress {
                Progress::Trouble(why) | Progress::Partly(_, why) => Some(why),
                _ => None,
            };
            self.report_troubles();
        };
        let plan = SessionPlan {
            task: self.task.reporting_to(&report),
            vault: self.vault,
            budget: &PodBudget::of(self.task.pod),
            stored: &Setup::plain(login.clone()),
            record: Record::VariablesSession,
            requests: &self.requests,
            is_awaited: true,
        };
        keep_for_variables(plan).await
    }

    fn report_troubles(&self) {
        let troubles = self.troubles.lock();
        let trouble = troubles.of_starts.clone().or(troubles.of_session.clone());
        self.task
            .report(trouble.map_or(Progress::Ready(None), Progress::Trouble));
    }

    async fn ask_session(&self, wanted: &Wanted<'_>, occasion: Occasion) -> Result<Reply, String> {
        let (reply, receiver) = oneshot::channel();
        let _ = self.requests.sender.send(Request {
            calls: wanted.calls(),
            wants_token: wanted.token_variable().is_some(),
            occasion,
            reply,
        });
        let reply = receiver.await;
        reply.map_err(|_| "the pod's Vault session is starting afresh")?
    }
}

async fn render(
    task: SessionTask<'_>,
    templates: Vec<Template>,
) -> Result<Vec<(Template, Rendered)>, String> {
    if templates.is_empty() {
        return Ok(Vec::new());
    }
    let job = Job {
        templates,
        ..Job::default()
    };
    let output = task.render(&job).await;
    let output = output.map_err(|error| format!("{error:#}"))?;
    Ok(job.templates.into_iter().zip(output.results).collect())
}
