//! Stops one sidecar: the preStop hook, the stop signal, the timeout.

pub(crate) mod by_init;

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::future::join_all;
use nix::libc;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::decide::Target;
use super::hook;
use super::process::{Disposition, Process, parse_signal, signal_name};
use super::tracer::{Ending, Tracer};
use crate::clients::cri::{Cri, Details, State};
use crate::host;
use crate::host::pidfd::end_of;
use crate::model::config::ExitCode;
use crate::model::pod::{Container, Pod};
use crate::model::time::{Backoff, Moment};

/// The least time between the signal and the end, as with kubelet.
const MIN_TIMEOUT: Duration = Duration::from_secs(2);
/// The time that a process with no handler gets after its children have ended.
const WAIT_AFTER_CHILDREN: Duration = Duration::from_secs(2);
/// The time that a process which has only just started gets to install its handler.
const STARTUP_GRACE: Duration = Duration::from_secs(2);
/// How long one call that sends the signal may hold containerd's plugin lock.
const SIGNAL_CALL_TIME: Duration = Duration::from_secs(2);
/// The pause before the runtime is asked again to send a signal that may not have come.
const SIGNAL_RETRY_PAUSE: Duration = Duration::from_secs(20);
/// How long a stop waits for a runtime that does not answer.
const RUNTIME_OUTAGE_LIMIT: Duration = Duration::from_secs(60);
/// How long an exit is held back for a runtime that does not answer.
const EXIT_HOLD_LIMIT: Duration = Duration::from_secs(20);
/// The time that a process gets to die once it has been ended, the hold included.
const EXIT_TIMEOUT: Duration = Duration::from_secs(30);
/// The time that a process which cannot be traced gets to show that it was already exiting.
const ALREADY_EXITING_WAIT: Duration = Duration::from_millis(500);

/// What ended a sidecar.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Cause {
    Signal,
    NoHandler,
    Timeout,
}

/// A stop signal that has been sent.
struct Sent {
    /// The timeout counts from here.
    at: Instant,
    has_surely_arrived: bool,
}

impl Cause {
    pub fn name(self) -> &'static str {
        match self {
            Self::Signal => "signal",
            Self::NoHandler => "no_handler",
            Self::Timeout => "timeout",
        }
    }
}

#[derive(Debug)]
pub enum Outcome {
    /// It had ended by itself, and keeps its code.
    Gone,
    /// `truth` says how it would have ended, and `code` is what Kubernetes sees.
    Stopped {
        cause: Cause,
        truth: String,
        code: Option<i32>,
    },
    /// It is still running, because to end it would change the Job's outcome.
    Left(String),
}

struct Stop<'a> {
    cri: &'a Cri,
    pod: &'a Pod,
    container: &'a Container,
    target: &'a Target,
    details: Details,
    signal: i32,
    /// The first process, or why it is out of reach.
    process: Result<Arc<Process>, String>,
    /// Set before the sidecar is ended by force.
    cause: Arc<OnceLock<Cause>>,
    true_ending: Arc<OnceLock<String>>,
}

pub async fn stop(cri: &Cri, pod: &Pod, target: &Target) -> Result<Outcome> {
    match Stop::new(cri, pod, target).await? {
        Some(stop) => stop.run().await,
        None => Ok(Outcome::Gone),
    }
}

/// The signal that the runtime sends the container at a stop. `image` is the one that it runs.
pub(crate) async fn stop_signal(cri: &Cri, container: &Container, image: &str) -> Result<i32> {
    if let Some(signal) = parse_signal(&container.lifecycle.stop_signal) {
        return Ok(signal);
    }
    let in_image = cri.stop_signal(image).await?;
    let in_image = in_image.as_deref().and_then(parse_signal);
    Ok(in_image.unwrap_or(libc::SIGTERM))
}

impl<'a> Stop<'a> {
    /// `None` if the sidecar is not running.
    async fn new(cri: &'a Cri, pod: &'a Pod, target: &'a Target) -> Result<Option<Self>> {
        let container = pod
            .container(&target.name)
            .context("the pod has no such container")?;
        let Some(details) = cri.details(&target.run.id).await? else {
            return Ok(None);
        };
        let signal = stop_signal(cri, container, &details.image).await?;
        let process = match details.is_runc() {
            true => Process::of_container(details.pid, &target.run.id)
                .map(Arc::new)
                .map_err(|error| error.to_string()),
            false => Err(format!(
                "its runtime, {}, is not runc",
                details.runtime_type
            )),
        };
        Ok(Some(Self {
            cri,
            pod,
            container,
            target,
            details,
            signal,
            process,
            cause: Arc::default(),
            true_ending: Arc::default(),
        }))
    }

    async fn run(&self) -> Result<Outcome> {
        let manner = self.target.manner;
        let expected = self.signal != libc::SIGKILL && self.expects_signal().await;
        let mut tracer = None;
        if manner.exit_code == ExitCode::Neutral {
            // Before the hook, which may itself be what makes the sidecar exit.
            match self.trace().await {
                Ok(attached) => tracer = Some(attached),
                Err(error) if manner.exits_zero && expected => {
                    tracing::info!(
                        reason = format!("{error:#}"),
                        "stopping it untraced, since it is known to exit 0"
                    );
                }
                Err(error) => return self.give_up(&error).await,
            }
        }
        let cause = tokio::select! {
            biased;
            () = self.exited() => Cause::Signal,
            cause = self.ask_to_stop(tracer.as_ref(), expected) => {
                let cause = cause?;
                self.cause.get_or_init(|| cause);
                if manner.exit_code == ExitCode::Keep {
                    self.cri.kill(&self.target.run.id).await?;
                } else {
                    let tracer = match tracer.take() {
                        Some(tracer) => tracer,
                        None => match self.trace().await {
                            Ok(tracer) => tracer,
                            Err(error) => return self.give_up(&error.context("it did not stop in time")).await,
                        },
                    };
                    tracer.end();
                    if timeout(EXIT_TIMEOUT, self.exited()).await.is_err() {
                        return Ok(Outcome::Left("it could not be ended, and may be stuck in the kernel".into()));
                    }
                }
                cause
            }
        };
        let code = timeout(EXIT_TIMEOUT, self.reported_exit())
            .await
            .ok()
            .flatten();
        let own = || code.map_or("it exited".into(), |code| format!("it exited with {code}"));
        Ok(Outcome::Stopped {
            cause,
            truth: self.true_ending.get().cloned().unwrap_or_else(own),
            code,
        })
    }

    /// A failure to trace may only mean that the sidecar has just ended by itself, which a busy runtime is slow to show.
    async fn give_up(&self, why: &anyhow::Error) -> Result<Outcome> {
        let ended = self.details.is_runc()
            && timeout(ALREADY_EXITING_WAIT, end_of(self.details.pid))
                .await
                .is_ok();
        Ok(
            match timeout(
                if ended {
                    EXIT_TIMEOUT
                } else {
                    ALREADY_EXITING_WAIT
                },
                self.reported_exit(),
            )
            .await
            {
                Ok(_) => Outcome::Gone,
                Err(_) => Outcome::Left(format!(
                    "{why:#}; to stop it all the same, set bookend.dev/exit-code: keep"
                )),
            },
        )
    }

    /// Whether the first process has provided for the stop signal. One that is out of reach is taken to have.
    async fn expects_signal(&self) -> bool {
        let (Ok(process), State::Running { since }) = (&self.process, self.target.run.state) else {
            return true;
        };
        while !process.expects(self.signal) {
            if !(since..since.plus(STARTUP_GRACE)).contains(&Moment::now()) || !process.signal(0) {
                return false;
            }
            sleep(Duration::from_millis(20)).await;
        }
        true
    }

    async fn trace(&self) -> Result<Tracer> {
        let process = self.process.clone().map_err(|why| anyhow!("{why}"));
        let cause = self.cause.clone();
        let truth = self.true_ending.clone();
        let signal = signal_name(self.signal);
        let message_file = self.termination_log();
        let wait_for_runtime = self.wait_for_runtime();
        let on_ending = move |ending| {
            let truth = truth.get_or_init(|| match (ending, cause.get()) {
                (Ending::Code(code), _) => format!("it exited with {code}"),
                (Ending::Signal(signal), _) => {
                    format!("it would have been killed by {}", signal_name(signal))
                }
                (Ending::Forced, Some(Cause::NoHandler)) => {
                    format!("it has no handler for {signal} and was ended")
                }
                (Ending::Forced, _) => {
                    format!("it was still running at its timeout after {signal} and was ended")
                }
            });
            let message = format!(
                "Stopped by Bookend after the main containers finished: {truth}. Reported as exit code 0."
            );
            if let Some(Err(error)) = message_file.map(|path| write_if_empty(&path, &message)) {
                tracing::warn!(reason = %error, "cannot write a sidecar's termination message");
            }
            wait_for_runtime();
        };
        let attach = async {
            Ok::<_, anyhow::Error>(Tracer::attach(process?, self.signal, on_ending).await?)
        };
        attach
            .await
            .context("it cannot be traced, so its exit code could fail the Job")
    }

    /// Gives a function that blocks until the runtime answers. containerd 2 reports 255 for a container that exits
    /// while it is down, so the tracer holds an exit back until then.
    fn wait_for_runtime(&self) -> impl FnOnce() + use<> {
        let cri = self.cri.clone();
        let id = self.target.run.id.clone();
        let runtime = tokio::runtime::Handle::current();
        move || {
            let (waiting, done) = std::sync::mpsc::channel::<()>();
            runtime.spawn(async move {
                let _waiting = waiting;
                let answers = async {
                    while cri.state(&id).await.is_err() {
                        sleep(Duration::from_millis(100)).await;
                    }
                };
                timeout(EXIT_HOLD_LIMIT, answers).await
            });
            let _ = done.recv();
        }
    }

    /// The host's side of the termination log. The pod's author chooses the path inside the container, and can mount
    /// something else there, so only a file that kubelet made for the purpose will do.
    fn termination_log(&self) -> Option<String> {
        let ours = format!(
            "/pods/{}/containers/{}/",
            self.pod.metadata.uid, self.container.name
        );
        let inside = &self.container.termination_message_path;
        let mut mounts = self
            .details
            .mounts
            .iter()
            .filter(|(path, _)| path == inside);
        mounts
            .next()
            .filter(|(_, host)| host.contains(&ours) && mounts.next().is_none())
            .map(|(_, host)| host.clone())
    }

    async fn run_hook(&self) {
        let Some(hook) = &self.container.lifecycle.pre_stop else {
            return;
        };
        let grace = self.pod.grace_period();
        let run = hook::run(
            self.cri,
            hook,
            self.container,
            &self.target.run,
            self.process.as_deref().ok(),
            grace,
        );
        if let Err(error) = timeout(grace, run)
            .await
            .context("the grace period ran out")
            .flatten()
        {
            tracing::warn!(reason = format!("{error:#}"), "the preStop hook failed");
        }
    }

    /// How long the sidecar has after its signal, if its hook has taken this long.
    fn timeout_after(&self, hook: Duration) -> Duration {
        let rest = self.pod.grace_period().saturating_sub(hook);
        self.target.manner.timeout.unwrap_or(rest.max(MIN_TIMEOUT))
    }

    /// Asks the sidecar to stop. Returns only if it has to be ended, and says why.
    async fn ask_to_stop(&self, tracer: Option<&Tracer>, expected: bool) -> Result<Cause> {
        let began = Instant::now();
        self.run_hook().await;
        if self.signal == libc::SIGKILL {
            return Ok(Cause::NoHandler); // as an image's stop signal, it would give 137
        }
        let allowed = self.timeout_after(began.elapsed());
        let unhandled = async {
            match tracer {
                Some(tracer) => tracer.unhandled().await,
                None if expected => std::future::pending().await,
                None => {}
            }
            self.signal_descendants().await;
        };
        let timed_out = async {
            let sent = self.send_signal(tracer, expected).await?;
            // The runtime sends the signal once however often it is asked, so asking again does no harm.
            let repeat = async {
                loop {
                    sleep(SIGNAL_RETRY_PAUSE).await;
                    let _ = self.cri.signal(&self.target.run.id, SIGNAL_CALL_TIME).await;
                }
            };
            tokio::select! {
                () = sleep_until(sent.at + allowed) => Ok(Cause::Timeout),
                never = repeat, if !sent.has_surely_arrived => never,
            }
        };
        tokio::select! { cause = timed_out => cause, () = unhandled => Ok(Cause::NoHandler) }
    }

    /// Has the runtime send the stop signal.
    ///
    /// The call may fail because containerd is restarting, or be held up by its plugin lock. Neither may cost the
    /// sidecar its signal or its tracer. So where the tracer can tell that none came, we send it ourselves.
    async fn send_signal(&self, tracer: Option<&Tracer>, expected: bool) -> Result<Sent> {
        let would_show = |process: &&Arc<Process>| {
            !expected || process.disposition(self.signal) != Disposition::Default
        };
        let traced = tracer.zip(self.process.as_ref().ok().filter(would_show));
        let first = Instant::now();
        loop {
            let began = Instant::now();
            let result = self.cri.signal(&self.target.run.id, SIGNAL_CALL_TIME).await;
            match (traced, result) {
                (Some((tracer, _)), _) if tracer.saw_signal() => {
                    return Ok(Sent {
                        at: began,
                        has_surely_arrived: true,
                    });
                }
                (Some((_, process)), _) => {
                    return Ok(Sent {
                        at: Instant::now(),
                        has_surely_arrived: process.signal(self.signal),
                    });
                }
                (None, Ok(())) => {
                    return Ok(Sent {
                        at: began,
                        has_surely_arrived: false,
                    });
                }
                (None, Err(error)) if first.elapsed() > RUNTIME_OUTAGE_LIMIT => return Err(error),
                (None, Err(_)) => sleep(Duration::from_millis(500)).await,
            }
        }
    }

    /// Does for the first process's children what a handler would have done.
    async fn signal_descendants(&self) {
        let Ok(first) = &self.process else {
            return sleep(WAIT_AFTER_CHILDREN).await;
        };
        let descendants = first.descendants_to_signal(&self.target.run.id, self.signal);
        let signalled = descendants
            .iter()
            .filter(|process| process.signal(self.signal));
        join_all(signalled.map(Process::exited)).await;
        first.give_time(WAIT_AFTER_CHILDREN).await;
    }

    async fn exited(&self) {
        match &self.process {
            Ok(process) => process.exited().await,
            Err(_) => drop(self.reported_exit().await),
        }
    }

    /// Waits until the runtime shows the exit, and gives its code.
    async fn reported_exit(&self) -> Option<i32> {
        let mut pause = Backoff::new(Duration::from_millis(10), Duration::from_millis(250));
        loop {
            match self.cri.state(&self.target.run.id).await {
                Ok(Some(State::Exited { code, .. })) => return Some(code),
                Ok(None) => return None,
                _ => pause.wait().await,
            }
        }
    }
}

fn write_if_empty(path: &str, message: &str) -> io::Result<()> {
    host::in_host_mounts(|| {
        let mut file = File::options()
            .append(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(path)?;
        let found = file.metadata()?;
        if found.is_file() && found.len() == 0 {
            file.write_all(message.as_bytes())
        } else {
            Ok(())
        }
    })
}
