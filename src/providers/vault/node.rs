//! The provider's half that runs on a node: it starts a pod's keeper, clears away after it, and checks the server.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use reqwest::Method;

use super::keeper::Shared;
use super::plan::Target;
use super::run::Work;
use super::setup::Setup;
use super::{Vault, client, session, volume};
use crate::host;
use crate::host::store::Folder;
use crate::providers::budget::PodBudget;
use crate::providers::keep::{Assignment, Progress};
use crate::providers::plan::Plan;
use crate::providers::{Selector, Services};

pub(crate) fn shared(services: &Services) -> Arc<Shared> {
    services.shared(|| Shared::new(services.cluster.clone(), services.cri.clone()))
}

pub(super) async fn keep(work: Assignment<'_>) -> Infallible {
    let Some(mut stored) = Setup::of(work.grant) else {
        (work.task.report)(Progress::Trouble(
            "the pod's stored plan is damaged; delete the pod".into(),
        ));
        return std::future::pending().await;
    };
    // The list is kept for the pod's life, and has room for four where most pods have one file.
    stored.secrets.files.shrink_to_fit();
    let shared = shared(work.services);
    let run = Work {
        task: work.task,
        budget: &PodBudget::of(work.task.pod),
        stored: &stored,
        record: session::RECORD,
        requests: &shared.inboxes.of(&work.task.pod.metadata.uid),
        is_awaited: work
            .grant
            .containers
            .values()
            .any(|injection| !injection.early),
        network: work.network,
    };
    shared.keep_setup(run).await
}

impl Vault<'_> {
    pub(super) async fn clear_away(
        &self,
        services: &Services,
        folder: &Folder,
        pod_name: &str,
    ) -> Result<()> {
        let shared = shared(services);
        shared.mounts_settled().await;
        self.revoke(&shared, folder, pod_name).await;
        let folder = folder.clone();
        Ok(host::blocking(move || volume::unmount(&folder)).await?)
    }

    async fn revoke(&self, shared: &Shared, folder: &Folder, pod: &str) {
        match self.revoke_if_asked(shared, folder).await {
            Ok(true) => {
                tracing::info!(pod, reason = "the pod has ended", "revoked its Vault token")
            }
            Ok(false) => {}
            Err(error) => {
                let reason = format!("{error:#}");
                tracing::warn!(
                    pod,
                    reason,
                    "cannot revoke its Vault token, which is left to expire"
                );
            }
        }
    }

    async fn revoke_if_asked(&self, shared: &Shared, folder: &Folder) -> Result<bool> {
        let plan = folder.read::<Plan>(self.name())?;
        match plan.as_ref().and_then(Plan::grant).and_then(Setup::of) {
            Some(setup) => shared.revoke_setup(folder, &setup, self.0).await,
            None => Ok(false),
        }
    }

    pub(super) async fn check_server(&self, services: &Services) -> Result<String> {
        let Some(address) = self.0.vault.address.clone() else {
            return Ok("off, since vault.address is not set".into());
        };
        let target = Target {
            address,
            namespace: String::new(),
            skip_verify: false,
        };
        let client = shared(services)
            .connections
            .client(&self.0.vault, &target)?;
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
}
