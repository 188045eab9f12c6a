//! Logs in as a pod that is only observed, tries its secrets, and revokes the token.
//!
//! A secret in a KV store is really read. Any other call could make a lease or change something, so Vault is only asked whether
//! its policies would allow it.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use anyhow::{Result, bail};
use serde_json::json;

use super::files::Files;
use super::variables::{shown, unanswered};
use super::{SessionRun, token};
use crate::model::config::Config;
use crate::model::rehearsal::Rehearsal;
use crate::model::time::Moment;
use crate::providers::budget::PodBudget;
use crate::providers::vault::messages::Record;
use crate::providers::vault::secrets::Target;
use crate::providers::vault::setup::{Method, Setup};
use crate::providers::vault::template::Call;
use crate::providers::vault::worker::client::Client;
use crate::providers::vault::worker::connections::PodConnection;
use crate::providers::vault::worker::requests::{Inbox, Reply};
use crate::providers::vault::worker::task::{SessionPlan, SessionTask, Shared};
use crate::providers::vault::worker::view_files;
use crate::providers::wall::worker::WorkerTask;

/// A call that a rehearsal does not make.
#[derive(Debug)]
pub(super) struct Untried(&'static str);

impl fmt::Display for Untried {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "not in a rehearsal, which makes no lease and no write; {}",
            self.0
        )
    }
}

impl std::error::Error for Untried {}

/// Fails unless a rehearsal may make the call.
pub(super) async fn admit(client: &Client<'_>, call: &Call, token: &str) -> Result<()> {
    if client.is_harmless(call, token).await? {
        return Ok(());
    }
    match client.is_allowed(call, token).await? {
        Some(false) => bail!("the role's policies do not allow it"),
        Some(true) => Err(Untried("the role's policies allow it").into()),
        None => Err(Untried("the role may not ask what its policies allow").into()),
    }
}

/// One login, and what can be tried with it.
pub(crate) struct Trial<'a> {
    run: &'a SessionRun<'a>,
    fetcher: Files<'a>,
    token: String,
}

impl Trial<'_> {
    pub(crate) async fn render_files(&mut self) -> Result<Rehearsal> {
        self.fetcher.check_templates().await?;
        let rendered = self.fetcher.render(&self.run.client()?).await;
        Ok(rendered.map_or_else(|error| self.judge(&error), |()| Rehearsal::Passed))
    }

    /// What a container's start would be told, unless a call has not been tried.
    pub(crate) async fn fetch(&mut self, calls: BTreeSet<Call>) -> Result<Reply, Rehearsal> {
        let client = self.run.client()?;
        let failures = self
            .fetcher
            .fetch_each(&client, &Vec::from_iter(calls))
            .await;
        if failures.values().any(|error| error.is::<Untried>()) {
            let each = failures.values().map(|error| self.judge(error));
            return Err(each.fold(Rehearsal::Passed, Rehearsal::and));
        }
        let session = self.run.session.borrow();
        let held = session.held.iter();
        let answers = held.map(|held| (held.call.clone(), Ok(held.answer.clone())));
        let failures = failures.into_iter();
        let failures = failures.map(|(call, error)| (call, Err(unanswered(&session, &error))));
        Ok(Reply {
            answers: answers.chain(failures).collect(),
            token: self.token.clone(),
            target: self.run.spec.target.clone(),
            until: Moment::NEVER,
        })
    }

    fn judge(&self, error: &anyhow::Error) -> Rehearsal {
        let why = shown(self.run, error);
        match error.is::<Untried>() {
            true => Rehearsal::Unknown(why),
            false => Rehearsal::Failed(why),
        }
    }
}

/// What a rehearsal tries, once it has logged in.
pub(crate) trait Subject: Sync {
    fn try_with(&self, trial: &mut Trial<'_>) -> impl Future<Output = Result<Rehearsal>> + Send;
}

pub(crate) async fn rehearse(
    worker_task: WorkerTask<'_>,
    stored: &Setup,
    subject: &impl Subject,
) -> Result<Rehearsal> {
    let task = SessionTask::new(worker_task);
    let (setup, view) = view_files::complete(task, stored).await?;
    if let Method::AppRole {
        secret_id: Some(_), ..
    } = setup.agent.method
    {
        let why = "a login could use up the pod's secret id";
        return Ok(Rehearsal::Unknown(why.into()));
    }
    let vault = Shared::of(worker_task.services);
    let plan = SessionPlan {
        task,
        vault: &vault,
        budget: &PodBudget::of(task.pod),
        stored,
        record: Record::Session,
        requests: &Inbox::default(),
        is_awaited: true,
    };
    let run = SessionRun::resume(plan, &setup, &view, false).await;
    token::log_in(&run).await?;
    let token = run
        .session
        .borrow()
        .login
        .as_ref()
        .map(|login| login.token.clone());
    let token = token.unwrap_or_default();
    let mut revocation = DueRevocation(Some(Revocation {
        vault: vault.clone(),
        config: task.config(),
        target: setup.secrets.target.clone(),
        connection: PodConnection::new(task.pod, &setup.agent, &view),
        token: token.clone(),
    }));
    let mut fetcher = Files::new(&run);
    fetcher.is_rehearsal = true;
    fetcher.use_token(token.clone());
    let mut trial = Trial {
        run: &run,
        fetcher,
        token,
    };
    let rehearsal = plan.budget.metered(subject.try_with(&mut trial)).await;
    if let Some(revoking) = revocation.begin() {
        revoking.await?;
    }
    rehearsal
}

struct Revocation {
    vault: Arc<Shared>,
    config: Arc<Config>,
    target: Target,
    connection: PodConnection,
    token: String,
}

impl Revocation {
    async fn carry_out(self) {
        let connections = &self.vault.connections;
        let call = async {
            let client =
                connections.client_with(&self.config.vault, &self.target, &self.connection)?;
            client
                .put("auth/token/revoke-self", Some(&self.token), json!({}))
                .await
        };
        if let Err(error) = call.await {
            let reason = format!("{error:#}");
            tracing::warn!(
                reason,
                "cannot revoke a rehearsal's token, which is left to expire"
            );
        }
    }
}

/// It is carried out also if the rehearsal is dropped, as when its pod ends.
struct DueRevocation(Option<Revocation>);

impl DueRevocation {
    fn begin(&mut self) -> Option<tokio::task::JoinHandle<()>> {
        Some(tokio::spawn(self.0.take()?.carry_out()))
    }
}

impl Drop for DueRevocation {
    fn drop(&mut self) {
        self.begin();
    }
}
