//! Starts and ends the worker's process.

use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::BoxFuture;
use tokio::process::{Child, Command};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::log;
use super::settings::PROXY_VARIABLES;

/// The hidden subcommand that the worker runs. Its standard input is the node's link.
pub(crate) const SUBCOMMAND: &str = "worker";
/// The time that a worker gets to die.
const END_TIME: Duration = Duration::from_secs(5);

/// Where the worker runs.
#[derive(Clone, Copy)]
pub(crate) enum Launch {
    /// In this program, started again as a confined child.
    Process,
    /// In this very process, with no wall. It is for another program that calls the library, and has no such subcommand.
    Task(fn(OwnedFd) -> BoxFuture<'static, Result<()>>),
}

pub(super) enum Running {
    Process {
        child: Child,
        last_words: AbortOnDropHandle<String>,
    },
    Task(AbortOnDropHandle<Result<()>>),
}

impl Launch {
    pub(super) fn start(self, link: OwnedFd) -> Result<Running> {
        match self {
            Self::Process => start_process(link),
            Self::Task(serve) => {
                let task = tokio::spawn(serve(link));
                Ok(Running::Task(AbortOnDropHandle::new(task)))
            }
        }
    }
}

fn start_process(link: OwnedFd) -> Result<Running> {
    let is_inherited = |name: &std::ffi::OsStr| PROXY_VARIABLES.iter().any(|kept| name == *kept);
    let mut child = Command::new("/proc/self/exe")
        .arg0("bookend")
        .arg(SUBCOMMAND)
        .env_clear()
        .envs(std::env::vars_os().filter(|(name, _)| is_inherited(name)))
        .current_dir("/")
        .stdin(link)
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .context("it cannot be started")?;
    let output = child.stderr.take().context("it has no pipe")?;
    Ok(Running::Process {
        child,
        last_words: AbortOnDropHandle::new(tokio::spawn(log::relay(output))),
    })
}

impl Running {
    pub(super) fn pid(&self) -> Option<u32> {
        match self {
            Self::Process { child, .. } => child.id(),
            Self::Task(_) => None,
        }
    }

    /// Ends it, unless it has ended, and says how it did.
    pub(super) async fn end(self) -> String {
        match self {
            Self::Process { child, last_words } => {
                let ending = timeout(END_TIME, end_process(child, last_words)).await;
                ending.unwrap_or_else(|_| "it cannot be ended, which needs KILL".into())
            }
            Self::Task(task) => {
                task.abort();
                let _ = task.await;
                "it ended".into()
            }
        }
    }
}

async fn end_process(mut child: Child, last_words: AbortOnDropHandle<String>) -> String {
    // It also ends by itself when its link has closed.
    let _ = child.start_kill();
    let ending = match child.wait().await {
        Ok(status) => format!("it ended ({status})"),
        Err(error) => format!("it was lost ({error})"),
    };
    match last_words.await.unwrap_or_default().as_str() {
        "" => ending,
        words => format!("{ending}: {}", words.trim_start_matches("bookend: ")),
    }
}
