//! The provider's half in the worker: each pod's session with Vault, and its revocation.
//!
//! `run` keeps one pod's token, leases and files. `client` talks to Vault, and `task` to the core.

pub(crate) mod client;
pub(crate) mod connections;
mod deliver;
pub(crate) mod failure;
#[cfg(feature = "intruder")]
mod intruder;
pub(crate) mod lease;
pub(crate) mod requests;
mod retry;
mod run;
mod sandboxes;
pub(crate) mod session;
pub(crate) mod task;
mod view_files;

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::Method;
use serde_json::json;

use self::connections::PodConnection;
use self::failure::denial;
use self::run::SessionRun;
pub(crate) use self::run::rehearsal::{Subject, Trial, rehearse};
use self::session::Session;
use self::task::{SessionPlan, SessionTask, Shared};
use super::config_map;
use super::messages::{Record, Request, Work};
use super::secrets::Target;
use crate::model::rehearsal::Rehearsal;
use crate::model::time::Backoff;
use crate::providers::budget::PodBudget;
use crate::providers::keep::{Progress, WAITING_POD_RETRY};
use crate::providers::vault::setup::{Files, Setup};
use crate::providers::wall::worker::WorkerTask;

const REVOCATION_RETRIES: usize = 8;

pub(super) async fn work(worker_task: WorkerTask<'_>) -> Result<Infallible> {
    let task = SessionTask::new(worker_task);
    #[cfg(feature = "intruder")]
    intruder::act_if_asked(task).await?;
    let vault = Shared::of(worker_task.services);
    let outcome = match worker_task.work()? {
        Work::Keep { setup, is_awaited } => {
            let plan = SessionPlan {
                task,
                vault: &vault,
                budget: &PodBudget::of(task.pod),
                stored: &setup,
                record: Record::Session,
                requests: &vault.inboxes.of(&task.pod.metadata.uid),
                is_awaited,
            };
            return Ok(keep(plan).await);
        }
        Work::Revoke(setup) => revoke(task, &vault, &setup).await,
        Work::Check => check_server(task, &vault).await,
    };
    let outcome = outcome.map_err(|error| format!("{error:#}"));
    task.core.tell(&Request::Done(outcome));
    std::future::pending().await
}

struct AllFiles;

impl Subject for AllFiles {
    async fn try_with(&self, trial: &mut Trial<'_>) -> Result<Rehearsal> {
        trial.render_files().await
    }
}

pub(super) async fn rehearse_files(task: WorkerTask<'_>) -> Result<Rehearsal> {
    rehearse(task, &task.work()?, &AllFiles).await
}

/// Keeps a session that has no files, and only answers requests.
pub(crate) async fn keep_for_variables(plan: SessionPlan<'_>) -> Infallible {
    let no_files = Files::new();
    let run = SessionRun::resume(plan, plan.stored, &no_files, false).await;
    run.keep_without_files().await
}

async fn keep(plan: SessionPlan<'_>) -> Infallible {
    match plan.stored.secrets.once {
        true => sandboxes::keep_in_each(plan, || keep_runs(plan)).await,
        false => keep_runs(plan).await,
    }
}

/// Starts a new run, with the same session, whenever the files that the setup is made from have changed.
async fn keep_runs(plan: SessionPlan<'_>) -> Infallible {
    let SessionPlan { task, stored, .. } = plan;
    let is_empty = task.until_ok(|| task.core.ask(Request::IsVolumeEmpty));
    let mut is_empty = is_empty.await;
    if stored.agent.paths().is_empty() {
        let no_files = Files::new();
        let run = SessionRun::resume(plan, stored, &no_files, is_empty).await;
        return run.keep().await;
    }
    // An init container may have to write one of those files first.
    task.report(Progress::Mounted);
    loop {
        let (setup, files) = plan.budget.metered(complete(plan)).await;
        let run = SessionRun::resume(plan, &setup, &files, std::mem::take(&mut is_empty)).await;
        tokio::select! {
            never = run.keep() => match never {},
            () = plan.budget.metered(run.until_view_changes(&files)) => {}
        }
    }
}

/// From the stored files if they will do, and otherwise from new ones.
async fn complete(plan: SessionPlan<'_>) -> (Setup, Files) {
    let SessionPlan { task, stored, .. } = plan;
    let files = task.stored(Record::View).await.unwrap_or_default();
    if let Ok(setup) = config_map::complete(stored, task.pod, &task.config().vault, &files) {
        return (setup, files);
    }
    let (setup, files) = task.until_ok(|| view_files::complete(task, stored)).await;
    task.save(Record::View, &files);
    (setup, files)
}

async fn revoke(task: SessionTask<'_>, vault: &Shared, stored: &Setup) -> Result<String> {
    let session = task.read::<Session>(Record::Session).await?;
    let Some(login) = session.and_then(|session| session.login) else {
        return Ok(String::new());
    };
    let config = &task.config().vault;
    let files = task.read(Record::View).await?.unwrap_or_default();
    let setup = config_map::complete(stored, task.pod, config, &files).ok();
    let setup = setup.context("the agent's files are gone")?;
    let connection = PodConnection::new(task.pod, &setup.agent, &files);
    let client = vault
        .connections
        .client_with(config, &setup.secrets.target, &connection)?;
    let mut backoff = Backoff::new(Duration::from_secs(1), WAITING_POD_RETRY);
    let mut retries = 0;
    loop {
        let call = client.put("auth/token/revoke-self", Some(&login.token), json!({}));
        match call.await {
            Err(error) if denial(&error).is_none() && retries < REVOCATION_RETRIES => {
                backoff.wait().await
            }
            result => return result.map(|_| "revoked".into()),
        }
        retries += 1;
    }
}

async fn check_server(task: SessionTask<'_>, vault: &Shared) -> Result<String> {
    let config = &task.config().vault;
    let address = config.address.clone();
    let target = Target {
        address: address.context("vault.address is not set")?,
        namespace: String::new(),
        skip_verify: false,
    };
    let client = vault.connections.client(config, &target)?;
    let answer = client
        .send(Method::GET, "sys/seal-status", None, None)
        .await;
    let answer = answer.context(
        "check vault.address and vault.caFile, and that Vault's network policy admits nodes",
    )?;
    let is_unsealed = client::parse(&answer)?["sealed"] == false;
    ensure!(is_unsealed, "{} is sealed; unseal it", target.address);
    Ok(format!("{} is unsealed", target.address))
}
