//! Runs tenants' templates in a short-lived child that can only compute.
//!
//! The core starts the child, since the worker can start nothing. It is this program. Before it reads a byte of input it becomes `nobody`, takes limits on its memory and
//! processor time, and gives up every system call but those for memory and its two pipes.

use std::fmt;
use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use nix::libc;
use serde_json::value::{RawValue, to_raw_value};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::template::{self, Job, Output};
use crate::host::confinement;
use crate::model::bucket::Bucket;
use crate::model::limits;
use crate::providers::budget::PodBudget;

/// The hidden subcommand that the child runs.
pub const SUBCOMMAND: &str = "render-templates";
const SHARE_IS_USED_UP: &str =
    "the pod's templates have used up their share of rendering time, and wait for more";

/// A pod's templates went over one of the limits.
#[derive(Debug)]
pub struct Overrun(pub String);

impl fmt::Display for Overrun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Overrun {}

/// Charges for a run also if it is cut short, as by a change of the pod's ConfigMap.
struct Timer<F: FnMut(f64)> {
    began: Instant,
    spend: F,
}

impl<F: FnMut(f64)> Drop for Timer<F> {
    fn drop(&mut self) {
        (self.spend)(self.began.elapsed().as_secs_f64());
    }
}

pub struct Renderer {
    /// Bounds the memory of all children together. None of them waits for anything but the processor.
    running: Semaphore,
}

impl Default for Renderer {
    fn default() -> Self {
        Self {
            running: Semaphore::new(4),
        }
    }
}

impl Renderer {
    /// `share` is the pod's allowance of seconds, which keeps one pod from holding a slot all the time.
    pub async fn render(&self, job: &Job, share: &mut Bucket) -> Result<Output> {
        ensure!(share.level() > 0.0, SHARE_IS_USED_UP);
        let job = to_raw_value(job)?;
        let output = self.in_slot(&job, |seconds| share.spend(seconds)).await?;
        Ok(serde_json::from_str(output.get())?)
    }

    /// As `render`, within the node's budget too. The core only passes the job and its output on.
    pub(crate) async fn render_unread(
        &self,
        job: &RawValue,
        budget: &PodBudget,
    ) -> Result<Box<RawValue>> {
        ensure!(budget.may_render(), SHARE_IS_USED_UP);
        self.in_slot(job, |seconds| budget.rendering.spend(seconds))
            .await
    }

    async fn in_slot(&self, job: &RawValue, spend: impl FnMut(f64)) -> Result<Box<RawValue>> {
        let _slot = self.running.acquire().await?;
        let _timer = Timer {
            began: Instant::now(),
            spend,
        };
        Self::run(job).await
    }

    async fn run(job: &RawValue) -> Result<Box<RawValue>> {
        let mut command = tokio::process::Command::new("/proc/self/exe");
        // To set its folder would make a static build fork, and so copy the core's page tables for every rendering.
        command
            .arg0("bookend")
            .arg(SUBCOMMAND)
            .env_clear()
            .kill_on_drop(true);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .context("cannot start the renderer")?;
        let (mut stdin, stdout) = child
            .stdin
            .take()
            .zip(child.stdout.take())
            .context("the renderer has no pipes")?;
        let mut output = Vec::new();
        let run = async {
            // If the child dies early, its status says more than the broken pipe does.
            let _ = stdin.write_all(job.get().as_bytes()).await;
            drop(stdin);
            stdout
                .take(2 * limits::VAULT_BYTES as u64)
                .read_to_end(&mut output)
                .await?;
            child.wait().await
        };
        let over =
            |what: String| Overrun(format!("the pod's templates went over the limit of {what}"));
        let status = tokio::time::timeout(limits::RENDER_TIME, run).await;
        // A busy node can cause this too, so it is no overrun, and is tried again soon.
        let status = status
            .ok()
            .with_context(|| format!("rendering took over {:?}", limits::RENDER_TIME))??;
        match status.signal() {
            Some(libc::SIGXCPU | libc::SIGKILL) => {
                Err(over(format!("{}s of processor time", limits::RENDER_CPU_SECONDS)).into())
            }
            Some(_) => Err(over(format!("{} MiB of memory", limits::RENDER_MEMORY_BYTES >> 20)).into()),
            None if status.code() == Some(TOO_MUCH_OUTPUT) => {
                Err(over(format!("{} bytes of output", limits::VAULT_BYTES)).into())
            }
            None => serde_json::from_slice(&output).ok().with_context(|| {
                format!("the renderer could not confine itself, which needs SETUID, SETGID and seccomp ({status})")
            }),
        }
    }
}

const TOO_MUCH_OUTPUT: i32 = 3;

/// The child's whole life. Returns its exit code.
pub fn child() -> Result<i32> {
    confinement::confine_renderer()?;
    let mut input = Vec::new();
    std::io::stdin().read_to_end(&mut input)?;
    let Some(output) = template::render(&serde_json::from_slice(&input)?) else {
        return Ok(TOO_MUCH_OUTPUT);
    };
    let output = serde_json::to_vec(&output)?;
    if output.len() > 2 * limits::VAULT_BYTES {
        return Ok(TOO_MUCH_OUTPUT);
    }
    std::io::stdout().write_all(&output)?;
    std::io::stdout().flush()?;
    Ok(0)
}
