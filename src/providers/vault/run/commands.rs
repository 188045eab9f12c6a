//! Tells the app that a file has changed, once for each change, inside the pod and nowhere else.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio::sync::Semaphore;

use super::{Loop, Run};
use crate::clients::cri::{Observed, State};
use crate::host;
use crate::host::container_processes::Signal;
use crate::model::limits;
use crate::model::time::Backoff;
use crate::providers::vault::command::{Selector, Step};
use crate::providers::vault::session::{Session, digest};
use crate::providers::vault::setup::Command;
use crate::providers::vault::template::{Output, Rendered};

/// In the session, this comes before the digest of a content that the app has yet to be told of. So a restart between the
/// write and the command loses nothing.
const DUE: &str = "due:";
/// The pauses between looks for a command's container.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

static SEARCHES: Semaphore = Semaphore::const_new(limits::PROCESS_SEARCHES);

/// Notes the commands of the files whose content is new.
pub(super) fn note_changes(run: &Run<'_>, output: &Output) -> Result<()> {
    // Containers that wait for the files have not started before the first rendering, so there is nobody to signal.
    let may_be_running = run.is_rendered() || !run.work.is_awaited;
    let mut changes = Vec::new();
    for (command, path) in with_paths(run) {
        let Some(Rendered::Done { content, .. }) = output.results.get(command.file) else {
            continue;
        };
        let content = digest(&content.0);
        let session = run.session.borrow();
        let known = session.announced.get(&path);
        if known.is_some_and(|known| known.ends_with(&content)) {
            continue;
        }
        match may_be_running || command.container().is_some() {
            true => changes.push((path, format!("{DUE}{content}"))),
            false => changes.push((path, content)),
        }
    }
    if changes.is_empty() {
        return Ok(());
    }
    run.update(|session| session.announced.extend(changes))
}

fn with_paths<'a>(run: &Run<'a>) -> impl Iterator<Item = (&'a Command, String)> + use<'a> {
    let spec = run.spec;
    run.setup.agent.commands.iter().filter_map(move |command| {
        let file = spec.files.get(command.file)?;
        Some((command, spec.path_of(&file.place)))
    })
}

struct Due<'a> {
    command: &'a Command,
    path: String,
    /// The digest of the content that it is due for.
    content: String,
}

fn all_due<'a>(run: &Run<'a>, session: &Session) -> Vec<Due<'a>> {
    let due = |(command, path): (&'a Command, String)| {
        let content = session.announced.get(&path)?.strip_prefix(DUE)?.into();
        Some(Due {
            command,
            path,
            content,
        })
    };
    with_paths(run).filter_map(due).collect()
}

pub(super) fn any_is_due(run: &Run<'_>, session: &Session) -> bool {
    !all_due(run, session).is_empty()
}

/// A command that fails is reported, and stops nothing. One whose container is not running waits for it.
pub(super) async fn keep(run: &Run<'_>) -> Infallible {
    let mut changes = run.session.subscribe();
    let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
    loop {
        drop(changes.wait_for(|session| any_is_due(run, session)).await);
        if let Err(error) = Box::pin(run_all_due(run)).await {
            run.note(Loop::Commands, &Err(error));
        }
        if any_is_due(run, &run.session.borrow()) {
            backoff.wait().await;
        } else {
            backoff.reset();
        }
    }
}

async fn run_all_due(run: &Run<'_>) -> Result<()> {
    let all = all_due(run, &run.session.borrow());
    let pod = run.vault.cri.observe(&run.task.pod.metadata.uid).await?;
    let mut done: Vec<&Command> = Vec::new();
    let mut outcome = Ok(());
    for due in all {
        let command = due.command;
        if let Some(container) = command.container()
            && running_id(&pod, container).is_none()
        {
            report_if_ended(run, &pod, container, &due.path);
            continue;
        }
        // As in the agent, several files with one command run it once.
        if !done.iter().any(|done| done.does_the_same_as(command)) {
            done.push(command);
            let result = carry_out(run, command, &pod).await;
            let failed = || format!("the command for {} failed", due.path);
            outcome = outcome.and(result.with_context(failed));
        }
        // The file may have changed again meanwhile.
        run.update(|session| {
            let known = session.announced.get_mut(&due.path);
            if let Some(known) = known.filter(|known| known.ends_with(&due.content)) {
                *known = due.content;
            }
        })?;
    }
    if !done.is_empty() {
        run.note(Loop::Commands, &outcome);
    }
    Ok(())
}

fn running_id<'a>(pod: &'a Observed, container: &str) -> Option<&'a str> {
    let run = pod.runs.get(container)?;
    matches!(run.state, State::Running { .. }).then_some(&run.id)
}

/// It may never run again.
fn report_if_ended(run: &Run<'_>, pod: &Observed, container: &str, path: &str) {
    let state = pod.runs.get(container).map(|run| run.state);
    let is_reported = run.troubles.lock().contains_key(&Loop::Commands);
    if matches!(state, Some(State::Exited { .. })) && !is_reported {
        let why = anyhow!("the command for {path} has not run, because {container} has exited");
        run.note(Loop::Commands, &Err(why));
    }
}

async fn carry_out(run: &Run<'_>, command: &Command, pod: &Observed) -> Result<()> {
    let names = pod.runs.keys();
    let running: Vec<_> = names.filter_map(|name| running_id(pod, name)).collect();
    // A container that starts later reads the new file.
    if running.is_empty() {
        return Ok(());
    }
    let mut outcome = Ok(());
    for (index, step) in command.steps.iter().enumerate() {
        if outcome.is_err() && !command.after_semicolon.contains(&index) {
            continue;
        }
        run.work.budget.until_command_is_allowed().await;
        outcome = match step {
            Step::Signal { signal: number, to } => signal(run, *number, to.clone(), &running).await,
            Step::Run { container, command } => {
                let id = running_id(pod, container);
                let id = id.with_context(|| format!("{container} is not running"))?;
                execute(run, id, command).await
            }
        };
    }
    match outcome {
        Ok(()) => tracing::info!(
            pod = run.task.pod.full_name(),
            reason = "a secret has changed",
            "ran the file's command"
        ),
        Err(_) if command.may_fail => {}
        failure => return failure,
    }
    Ok(())
}

/// All of a pod's containers have one runtime, so the first that is still running tells.
async fn is_sandboxed(run: &Run<'_>, containers: &[&str]) -> Result<bool> {
    for id in containers {
        if let Some(details) = run.vault.cri.details(id).await? {
            return Ok(!details.is_runc());
        }
    }
    Ok(false)
}

async fn signal(run: &Run<'_>, number: i32, to: Selector, containers: &[&str]) -> Result<()> {
    ensure!(
        !is_sandboxed(run, containers).await?,
        "the pod's runtime hides its processes from the node"
    );
    let (user, _) = run.spec.owner;
    let selects = move |name: &str, command_line: &[String]| to.selects(name, command_line);
    let signal = Signal {
        number,
        containers: containers.iter().copied().map(String::from).collect(),
        user,
        selects,
    };
    // The search reads all of the node's processes, so the pod pays for the time that it takes.
    let budget = run.work.budget.clone();
    let turn = SEARCHES.acquire().await?;
    let send = move || {
        let _turn = turn;
        budget.charged(|| signal.send())
    };
    let outcome = host::blocking(send).await?;
    match (outcome.signalled, outcome.forbidden) {
        (0, 0) => bail!("no process of this pod has that name"),
        (0, _) => bail!(
            "the process does not run as the agent's user, {user}; see agent-run-as-same-user"
        ),
        _ => Ok(()),
    }
}

/// Its output may hold secrets, so it is never looked at.
async fn execute(run: &Run<'_>, container: &str, command: &[String]) -> Result<()> {
    ensure!(
        run.task.config().vault.allow_commands,
        "vault.allowCommands has been switched off"
    );
    let code = run
        .vault
        .cri
        .exec(container, command, limits::COMMAND_TIME)
        .await?;
    ensure!(code == 0, "it exited with {code}");
    Ok(())
}
