//! Tells the app that a file has changed, once for each change, inside the pod and nowhere else.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use super::{Loop, SessionRun};
use crate::model::runs::{Observed, State};
use crate::model::time::Backoff;
use crate::providers::vault::messages::Request;
use crate::providers::vault::setup::Command;
use crate::providers::vault::template::{Output, Rendered};
use crate::providers::vault::worker::session::{Session, digest};

/// In the session, this comes before the digest of a content that the app has yet to be told of. So a restart between the
/// write and the command loses nothing.
const DUE: &str = "due:";
/// The pauses between looks for a command's container.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Notes the commands of the files whose content is new.
pub(super) fn note_changes(run: &SessionRun<'_>, output: &Output) {
    // Containers that wait for the files have not started before the first rendering, so there is nobody to signal.
    let may_be_running = run.is_rendered() || !run.plan.is_awaited;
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
    if !changes.is_empty() {
        run.update(|session| session.announced.extend(changes));
    }
}

fn with_paths<'a>(run: &SessionRun<'a>) -> impl Iterator<Item = (&'a Command, String)> + use<'a> {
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

fn all_due<'a>(run: &SessionRun<'a>, session: &Session) -> Vec<Due<'a>> {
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

pub(super) fn any_is_due(run: &SessionRun<'_>, session: &Session) -> bool {
    !all_due(run, session).is_empty()
}

/// A command that fails is reported, and stops nothing. One whose container is not running waits for it.
pub(super) async fn keep(run: &SessionRun<'_>) -> Infallible {
    let mut changes = run.session.subscribe();
    let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
    loop {
        drop(changes.wait_for(|session| any_is_due(run, session)).await);
        if let Err(error) = run_all_due(run).await {
            run.note(Loop::Commands, &Err(error));
        }
        if any_is_due(run, &run.session.borrow()) {
            backoff.wait().await;
        } else {
            backoff.reset();
        }
    }
}

async fn run_all_due(run: &SessionRun<'_>) -> Result<()> {
    let all = all_due(run, &run.session.borrow());
    let pod = run.task.containers().await?;
    let mut done: Vec<&Command> = Vec::new();
    let mut outcome = Ok(());
    for due in all {
        let command = due.command;
        if let Some(container) = command.container()
            && pod.running_id(container).is_none()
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
        });
    }
    if !done.is_empty() {
        run.note(Loop::Commands, &outcome);
    }
    Ok(())
}

/// It may never run again.
fn report_if_ended(run: &SessionRun<'_>, pod: &Observed, container: &str, path: &str) {
    let state = pod.runs.get(container).map(|run| run.state);
    let is_reported = run.troubles.lock().contains_key(&Loop::Commands);
    if matches!(state, Some(State::Exited { .. })) && !is_reported {
        let why = anyhow!("the command for {path} has not run, because {container} has exited");
        run.note(Loop::Commands, &Err(why));
    }
}

async fn carry_out(run: &SessionRun<'_>, command: &Command, pod: &Observed) -> Result<()> {
    // A container that starts later reads the new file.
    if pod.running_ids().next().is_none() {
        return Ok(());
    }
    let mut outcome = Ok(());
    for (index, step) in command.steps.iter().enumerate() {
        if outcome.is_err() && !command.after_semicolon.contains(&index) {
            continue;
        }
        outcome = run.task.core.ask(Request::Step(step.clone())).await;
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
