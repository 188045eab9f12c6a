//! Sends a signal or runs a command after a file has changed, inside the pod and nowhere else.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tokio::sync::Semaphore;

use crate::clients::cri::Cri;
use crate::host;
use crate::host::container_processes::Signal;
use crate::model::limits;
use crate::providers::budget::PodBudget;
use crate::providers::keep::Assignment;
use crate::providers::vault::setup::Step;

static SEARCHES: Semaphore = Semaphore::const_new(limits::PROCESS_SEARCHES);

/// `user` is the one that the agent would run as.
pub(super) async fn carry_out(
    work: Assignment<'_>,
    budget: &Arc<PodBudget>,
    user: u32,
    step: Step,
) -> Result<()> {
    budget.until_command_is_allowed().await;
    let cri = &work.services.cri;
    let pod = cri.observe(&work.task.pod.metadata.uid).await?;
    match step {
        Step::Signal { signal, to } => {
            let signal = Signal {
                number: signal,
                containers: pod.running_ids().map(String::from).collect(),
                user,
                selects: move |name: &str, command_line: &[String]| to.selects(name, command_line),
            };
            send(cri, budget.clone(), signal).await
        }
        Step::Run { container, command } => {
            let id = pod.running_id(&container);
            let id = id.with_context(|| format!("{container} is not running"))?;
            ensure!(
                work.task.config().vault.allow_commands,
                "vault.allowCommands has been switched off"
            );
            // Its output may hold secrets, so it is never looked at.
            let code = cri.exec(id, &command, limits::COMMAND_TIME).await?;
            ensure!(code == 0, "it exited with {code}");
            Ok(())
        }
    }
}

/// All of a pod's containers have one runtime, so the first that is still running tells.
async fn is_sandboxed(cri: &Cri, containers: &[String]) -> Result<bool> {
    for id in containers {
        if let Some(details) = cri.details(id).await? {
            return Ok(!details.is_runc());
        }
    }
    Ok(false)
}

async fn send(
    cri: &Cri,
    budget: Arc<PodBudget>,
    signal: Signal<impl Fn(&str, &[String]) -> bool + Send + 'static>,
) -> Result<()> {
    ensure!(
        !is_sandboxed(cri, &signal.containers).await?,
        "the pod's runtime hides its processes from the node"
    );
    let user = signal.user;
    // The search reads all of the node's processes, so the pod pays for the time that it takes.
    let turn = SEARCHES.acquire().await?;
    let search = move || {
        let _turn = turn;
        budget.charged(|| signal.send())
    };
    let outcome = host::blocking(search).await?;
    match (outcome.signalled, outcome.forbidden) {
        (0, 0) => bail!("no process of this pod has that name"),
        (0, _) => bail!(
            "the process does not run as the agent's user, {user}; see agent-run-as-same-user"
        ),
        _ => Ok(()),
    }
}
