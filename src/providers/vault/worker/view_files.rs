//! Has the core read the files of the agent's view.

use anyhow::{Context, Result, anyhow, ensure};

use super::task::SessionTask;
use crate::model::{limits, text};
use crate::providers::vault::config_map::{self, Incomplete};
use crate::providers::vault::messages::Request;
use crate::providers::vault::setup::{Files, Setup};
use crate::providers::vault::template::Bytes;

/// Reads that belong together. The core asks for each Secret or ConfigMap once, until this is dropped.
pub(super) struct ViewFiles<'a> {
    task: SessionTask<'a>,
    has_read: bool,
}

impl<'a> ViewFiles<'a> {
    pub(super) fn new(task: SessionTask<'a>) -> Self {
        Self {
            task,
            has_read: false,
        }
    }

    pub(super) async fn read(&mut self, path: &str) -> Result<Bytes> {
        self.has_read = true;
        self.task.core.ask(Request::ReadView(path.into())).await
    }

    pub(super) fn forget_objects(&mut self) {
        if std::mem::take(&mut self.has_read) {
            self.task.core.tell(&Request::ForgetObjects);
        }
    }
}

impl Drop for ViewFiles<'_> {
    fn drop(&mut self) {
        self.forget_objects();
    }
}

/// The pod's setup as its files have it now, and those files.
pub(super) async fn complete(task: SessionTask<'_>, stored: &Setup) -> Result<(Setup, Files)> {
    let mut view = ViewFiles::new(task);
    let mut files = Files::new();
    loop {
        let paths = match config_map::complete(stored, task.pod, &task.config().vault, &files) {
            Ok(setup) => return Ok((setup, files)),
            Err(Incomplete::Wrong(mistake)) => return Err(anyhow!(mistake.why)),
            Err(Incomplete::Unread(paths)) => paths,
        };
        for path in paths {
            let content = view.read(&path).await;
            let content = content.with_context(|| format!("cannot read {}", text::quote(&path)))?;
            files.insert(path, content);
            let bytes: usize = files.values().map(|content| content.0.len()).sum();
            ensure!(
                bytes <= limits::VAULT_BYTES,
                "the agent's files are over the limit of {} bytes",
                limits::VAULT_BYTES
            );
        }
    }
}
