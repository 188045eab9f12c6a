//! What the node's pods share for Vault, and the two ends of each pod's session: its volume, and its revocation.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;

use super::connections::{Connections, PodConnection};
use super::failure::denial;
use super::mounted::{self, Mounted};
use super::plan::Secrets;
use super::renderer::Renderer;
use super::requests::{Inboxes, Request};
use super::run::{Run, Work};
use super::session::{RECORD, Session};
use super::setup::{Files, Setup};
use super::{sandboxes, volume};
use crate::clients::cluster::Cluster;
use crate::clients::cri::Cri;
use crate::host;
use crate::host::store::{Folder, POD_RECORD};
use crate::model::config::Config;
use crate::model::time::Backoff;
use crate::providers::budget::PodBudget;
use crate::providers::keep::{self, PodTask, Progress, Retry, WAITING_POD_RETRY};
use crate::providers::starts::Inbox;

pub struct Shared {
    pub connections: Connections,
    pub(crate) renderer: Renderer,
    pub(crate) inboxes: Inboxes,
    pub(super) cluster: Arc<Cluster>,
    pub(super) cri: Cri,
    mounts: host::Ongoing,
}

impl Shared {
    pub fn new(cluster: Arc<Cluster>, cri: Cri) -> Self {
        Self {
            connections: Connections::new(cluster.clone()),
            renderer: Renderer::default(),
            inboxes: Inboxes::default(),
            cluster,
            cri,
            mounts: host::Ongoing::default(),
        }
    }

    /// `awaited` says whether any container waits for the files, and so would be refused over a bad template.
    pub async fn keep(&self, task: PodTask<'_>, spec: &Secrets, awaited: bool) -> Infallible {
        let work = Work {
            task,
            budget: &PodBudget::of(task.pod),
            stored: &Setup::plain(spec.clone()),
            record: RECORD,
            requests: &Inbox::default(),
            is_awaited: awaited,
            network: &tokio::sync::watch::channel(None).1,
        };
        self.keep_setup(work).await
    }

    /// Keeps a session that has no files, and only answers requests.
    pub(crate) async fn keep_for_variables(
        &self,
        task: PodTask<'_>,
        setup: &Setup,
        requests: &Inbox<Request>,
    ) -> Infallible {
        let work = Work {
            task,
            budget: &PodBudget::of(task.pod),
            stored: setup,
            record: "vault-env-session",
            requests,
            is_awaited: true,
            network: &tokio::sync::watch::channel(None).1,
        };
        Run::resume(self, work, setup, &Files::new(), false)
            .await
            .keep_without_files()
            .await
    }

    pub(super) async fn keep_setup(&self, work: Work<'_>) -> Infallible {
        match work.stored.secrets.once {
            true => Box::pin(sandboxes::keep_in_each(work, || self.keep_runs(work))).await,
            false => self.keep_runs(work).await,
        }
    }

    /// Starts a new run, with the same session, whenever the files that the setup is made from have changed.
    async fn keep_runs(&self, work: Work<'_>) -> Infallible {
        let Work { task, stored, .. } = work;
        let mut is_empty = Box::pin(self.mount(task, stored.secrets.folders.len())).await;
        if stored.agent.paths().is_empty() {
            return Run::resume(self, work, stored, &Files::new(), is_empty)
                .await
                .keep()
                .await;
        }
        // An init container may have to write one of those files first.
        (task.report)(Progress::Mounted);
        loop {
            let (setup, files) = work.budget.metered(self.complete(work)).await;
            let run = Run::resume(self, work, &setup, &files, std::mem::take(&mut is_empty)).await;
            tokio::select! {
                never = Box::pin(run.keep()) => match never {},
                () = work.budget.metered(run.until_view_changes(&files)) => {}
            }
        }
    }

    /// Says whether the volume is new.
    async fn mount(&self, task: PodTask<'_>, folders: usize) -> bool {
        let mount = || {
            let config = task.config();
            let folder = task.folder.clone();
            let mounting = self
                .mounts
                .run(move || volume::mount(&folder, folders, &config.tokens.selinux_context));
            async { Ok(mounting.await?) }
        };
        Retry::new(WAITING_POD_RETRY)
            .until_ok(task.report, mount)
            .await
    }

    /// From the stored files if they will do, and otherwise from new ones.
    async fn complete(&self, work: Work<'_>) -> (Setup, Files) {
        let Work { task, stored, .. } = work;
        let files = keep::stored(task.folder, mounted::RECORD, task.report).await;
        let files = files.unwrap_or_default();
        if let Ok(setup) = stored.complete(task.pod, &task.config().vault, &files) {
            return (setup, files);
        }
        let read = || async {
            let (setup, files) = Mounted::new(&self.cluster, work).complete().await?;
            task.folder.save(mounted::RECORD, &files)?;
            Ok((setup, files))
        };
        Retry::new(WAITING_POD_RETRY)
            .until_ok(task.report, read)
            .await
    }

    /// Waits for mounts that were begun for a pod that has ended since. One that came after the pod's folder was
    /// cleared away would make the folder again, and leave a tmpfs behind.
    pub(crate) async fn mounts_settled(&self) {
        self.mounts.settled().await;
    }

    /// Revokes an ended pod's token, and with it its leases, if the pod asked for that.
    pub async fn revoke(&self, folder: &Folder, spec: &Secrets, config: &Config) -> Result<bool> {
        self.revoke_setup(folder, &Setup::plain(spec.clone()), config)
            .await
    }

    pub(super) async fn revoke_setup(
        &self,
        folder: &Folder,
        stored: &Setup,
        config: &Config,
    ) -> Result<bool> {
        let Some(grace) = stored.secrets.revoke_after else {
            return Ok(false);
        };
        let session = folder.read::<Session>(RECORD)?;
        let Some(login) = session.and_then(|session| session.login) else {
            return Ok(false);
        };
        tokio::time::sleep(grace).await;
        let pod = folder.read(POD_RECORD)?.unwrap_or_default();
        let files = folder.read(mounted::RECORD)?.unwrap_or_default();
        let setup = stored
            .complete(&pod, &config.vault, &files)
            .ok()
            .context("the agent's files are gone")?;
        let connection = PodConnection::new(&pod, &setup.agent, &files);
        let client =
            self.connections
                .client_with(&config.vault, &setup.secrets.target, &connection)?;
        let mut backoff = Backoff::new(Duration::from_secs(1), WAITING_POD_RETRY);
        let mut tries = 0;
        loop {
            match client
                .put("auth/token/revoke-self", Some(&login.token), json!({}))
                .await
            {
                Err(error) if denial(&error).is_none() && tries < 8 => backoff.wait().await,
                result => return result.map(|_| true),
            }
            tries += 1;
        }
    }
}
