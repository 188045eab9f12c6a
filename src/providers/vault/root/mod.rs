//! The provider's half in the core: it mounts a pod's volume, hands the pod to the worker, and clears away after it.
//!
//! It speaks to no Vault, and reads nothing that one has sent.

mod commands;
mod files;
mod one_off;
mod permit;
mod records;
pub(crate) mod rehearsal;
mod session;
mod view_files;
pub(crate) mod volume;
mod write;

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;

use self::files::FilesBroker;
pub(crate) use self::session::SessionBroker;
use super::messages::{Record, Work};
use super::setup::Setup;
use crate::host;
use crate::host::store::{Folder, POD_RECORD};
use crate::model::pod::Pod;
use crate::providers::Services;
use crate::providers::budget::PodBudget;
use crate::providers::keep::{Assignment, PodTask, Retry, WAITING_POD_RETRY};
use crate::providers::plan::Plan;
use crate::providers::wall::root::Delegation;

/// The time that the worker gets for all its tries at a revocation, and for a check.
const REVOCATION_TIME: Duration = Duration::from_secs(600);
const CHECK_TIME: Duration = Duration::from_secs(90);

/// The mounts that are being made. One that came after its pod's folder was cleared away would leave a tmpfs behind.
#[derive(Default)]
struct Mounts(host::Ongoing);

pub(crate) async fn keep(work: Assignment<'_>) -> Infallible {
    let Assignment { task, services, .. } = work;
    let Some(setup) = Setup::of(work.grant) else {
        return work.report_damage().await;
    };
    let is_new = mount(task, services, setup.secrets.folders.len()).await;
    let budget = PodBudget::of(task.pod);
    let broker = FilesBroker::new(work, &setup, &budget, is_new).await;
    let mut injections = work.grant.containers.values();
    let delegation = Delegation {
        provider: super::NAME,
        pod: task.pod,
        work: &Work::Keep {
            setup: Box::new(setup.clone()),
            is_awaited: injections.any(|injection| !injection.early),
        },
        network: Some(work.network),
        notices: None,
    };
    tokio::select! {
        never = services.worker.delegate(delegation, &broker) => never,
        never = broker.session.store_unsaved() => never,
    }
}

/// Says whether the volume is new.
async fn mount(task: PodTask<'_>, services: &Services, folders: usize) -> bool {
    let mounts = services.shared.get(Mounts::default);
    let mount = || {
        let config = task.config();
        let folder = task.folder.clone();
        let mounting = mounts
            .0
            .run(move || volume::mount(&folder, folders, &config.tokens.selinux_context));
        async { Ok(mounting.await?) }
    };
    Retry::new(WAITING_POD_RETRY)
        .until_ok(task.report, mount)
        .await
}

pub(super) async fn clear_away(services: &Services, folder: &Folder, pod: &str) -> Result<()> {
    services.shared.get(Mounts::default).0.settled().await;
    match revoke_if_asked(services, folder).await {
        Ok(true) => tracing::info!(pod, reason = "the pod has ended", "revoked its Vault token"),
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
    let folder = folder.clone();
    Ok(host::blocking(move || volume::unmount(&folder)).await?)
}

async fn revoke_if_asked(services: &Services, folder: &Folder) -> Result<bool> {
    let plan = folder.read::<Plan>(super::NAME)?;
    match plan.as_ref().and_then(Plan::grant).and_then(Setup::of) {
        Some(setup) => revoke(services, folder, setup).await,
        None => Ok(false),
    }
}

/// Revokes an ended pod's token, and with it its leases, if the pod asked for that. Says whether there was one.
pub(crate) async fn revoke(services: &Services, folder: &Folder, setup: Setup) -> Result<bool> {
    let Some(grace) = setup.secrets.revoke_after else {
        return Ok(false);
    };
    if !folder.has(Record::Session.name())? {
        return Ok(false);
    }
    tokio::time::sleep(grace).await;
    let pod = folder.read(POD_RECORD)?.unwrap_or_default();
    let work = Work::Revoke(Box::new(setup));
    let outcome = one_off::run(services, &pod, Some(folder), &work, REVOCATION_TIME).await?;
    Ok(!outcome.is_empty())
}

/// The worker asks, so this also shows that there can be one.
pub(super) async fn check_server(services: &Services) -> Result<String> {
    if services.config.borrow().vault.address.is_none() {
        return Ok("off, since vault.address is not set".into());
    }
    one_off::run(services, &Pod::default(), None, &Work::Check, CHECK_TIME).await
}
