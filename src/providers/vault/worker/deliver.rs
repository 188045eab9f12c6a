//! Has the core put what the renderer gave in the pod's volumes.

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::task::SessionTask;
use crate::providers::vault::messages::{FileWrite, Request, WriteFailure};
use crate::providers::vault::setup::Setup;
use crate::providers::vault::template::{Bytes, Output, Rendered};

/// Files that are written in order, up to the first failure.
#[derive(Default)]
struct List {
    files: Vec<FileWrite>,
    /// For messages. A name from `writeToFile` may have been built from a secret, and is left out.
    shown_paths: Vec<String>,
}

impl List {
    fn add(&mut self, file: FileWrite, shown_path: String) {
        self.files.push(file);
        self.shown_paths.push(shown_path);
    }
}

/// Whether one of the pod's files has been removed. The agent would put it back, and a container that restarts needs it.
pub(super) async fn any_is_gone(task: SessionTask<'_>, setup: &Setup) -> bool {
    let request = Request::AnyIsGone(setup.file_paths());
    task.core.ask(request).await.unwrap_or(false)
}

/// The outer failure means that nothing was written. One file's failure does not keep the others from being written.
pub(super) async fn files(
    task: SessionTask<'_>,
    setup: &Setup,
    output: &Output,
    token: &str,
) -> Result<Result<()>> {
    let spec = &setup.secrets;
    ensure!(
        output.results.len() == spec.files.len(),
        "the renderer's answer is incomplete"
    );
    let of_templates = output.results.iter().enumerate();
    let of_templates = of_templates.map(|(index, rendered)| of_template(setup, index, rendered));
    let mut lists: Vec<_> = of_templates.chain([Ok(of_token(setup, token))]).collect();
    let files = lists.iter_mut().map(|list| match list {
        Ok(list) => std::mem::take(&mut list.files),
        Err(_) => Vec::new(),
    });
    let request = Request::Write(files.collect());
    let failures: Vec<Option<WriteFailure>> = task.core.ask(request).await?;

    let mut outcomes: Vec<_> = lists.into_iter().zip(failures).map(outcome).collect();
    let of_token = outcomes.pop().unwrap_or(Ok(()));
    let mut of_templates = outcomes.into_iter().zip(&spec.files);
    let of_templates = of_templates
        .try_for_each(|(outcome, file)| outcome.with_context(|| file.template.name.clone()));
    Ok(of_token.and(of_templates))
}

fn outcome((list, failure): (Result<List>, Option<WriteFailure>)) -> Result<()> {
    let list = list?;
    let Some(WriteFailure { index, why }) = failure else {
        return Ok(());
    };
    let path = list.shown_paths.get(index).map_or("", String::as_str);
    bail!("cannot write {path}: {why}")
}

fn of_template(setup: &Setup, index: usize, rendered: &Rendered) -> Result<List> {
    let spec = &setup.secrets;
    let (content, extras) = match rendered {
        Rendered::Done { content, extra } => (content, extra),
        Rendered::Failed(why) => return Err(anyhow!("{why}")),
        Rendered::Needs(_) => bail!("a secret is missing"),
    };
    let mut list = List::default();
    for extra in extras {
        let Some(place) = setup.place_in_secrets(&extra.path) else {
            let count = spec.folders.len() - setup.agent.empty_dirs.len();
            let folders = spec.folders[..count].join(" and ");
            bail!("writeToFile may write only inside {folders}")
        };
        let (user, group) = spec.owner;
        let file = FileWrite {
            path: spec.path_of(&place),
            content: extra.content.clone(),
            mode: Some(extra.mode),
            owner: (extra.user.unwrap_or(user), extra.group.unwrap_or(group)),
            has_backup: false,
        };
        list.add(file, format!("{}/…", spec.folders[place.folder]));
    }
    let own = &spec.files[index];
    let path = spec.path_of(&own.place);
    let file = FileWrite {
        path: path.clone(),
        content: content.clone(),
        mode: own.mode,
        owner: spec.owner,
        has_backup: setup.agent.backups.contains(&index),
    };
    list.add(file, path);
    Ok(list)
}

fn of_token(setup: &Setup, token: &str) -> List {
    let mut list = List::default();
    for place in setup.token_places() {
        let path = setup.secrets.path_of(&place);
        let file = FileWrite {
            path: path.clone(),
            content: Bytes(token.into()),
            mode: Some(setup.token_mode(&place)),
            owner: setup.secrets.owner,
            has_backup: false,
        };
        list.add(file, path);
    }
    list
}
