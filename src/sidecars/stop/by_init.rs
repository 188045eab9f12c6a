//! Stops a sidecar that runs behind the init. The init keeps the timeout and sets the exit code, so nothing is traced.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use nix::libc;
use tokio::time::{Instant, sleep, timeout};

use super::{Cause, EXIT_TIMEOUT, Outcome, STARTUP_GRACE, Stop};
use crate::clients::cri::{Cri, State};
use crate::host::store::Folder;
use crate::model::config::ExitCode;
use crate::model::pod::Pod;
use crate::model::time::Moment;
use crate::sidecars::decide::Target;
use crate::sidecars::keep_alive::init::End;
use crate::sidecars::keep_alive::orders::{self, StopOrder};

/// How the daemon reaches one sidecar's init.
pub(crate) struct Link<F> {
    pub folder: Folder,
    pub selinux_context: String,
    /// How the program ended, if the init has reported that.
    pub reported_end: F,
}

/// Stops any sidecar: by its init where it has one, and otherwise with the tracer.
pub(crate) async fn stop(
    cri: &Cri,
    pod: &Pod,
    target: &Target,
    link: &Link<impl Fn() -> Option<End>>,
) -> Result<Outcome> {
    let id = &target.run.id;
    let Some(stop) = Stop::new(cri, pod, target).await? else {
        return Ok(Outcome::Gone);
    };
    // As an image's stop signal, SIGKILL would end the init itself.
    let can_use_init = orders::is_prepared(&link.folder)
        && stop.signal != libc::SIGKILL
        && orders::has_init(id, &cri.command(id).await?);
    if !can_use_init {
        return stop.run().await;
    }
    // Before the hook, which may itself be what makes the sidecar exit.
    if let Err(error) = stop.order(link, stop.timeout_after(Duration::ZERO)) {
        let reason = format!("{error:#}");
        tracing::warn!(reason, "stopping it without the help of its init");
        return stop.run().await;
    }
    stop.run_by_init(link).await
}

impl Stop<'_> {
    fn order<F>(&self, link: &Link<F>, timeout: Duration) -> Result<()> {
        let mut containers = self.pod.spec.containers.iter();
        let index = containers.position(|container| container.name == self.target.name);
        let order = StopOrder {
            run: self.target.run.id.clone(),
            signal: self.signal,
            timeout,
            exits_zero: self.target.manner.exit_code == ExitCode::Neutral,
        };
        let index = index.unwrap_or(usize::MAX).try_into()?;
        order.save(&link.folder, index, &link.selinux_context)
    }

    async fn run_by_init(&self, link: &Link<impl Fn() -> Option<End>>) -> Result<Outcome> {
        let mut times_out = None;
        tokio::select! {
            biased;
            () = self.exited() => {}
            outcome = self.ask_init(link, &mut times_out) => return outcome,
        }
        let has_timed_out = times_out.is_some_and(|at| at <= Instant::now());
        let code = timeout(EXIT_TIMEOUT, self.reported_exit()).await;
        let end = (link.reported_end)().or(has_timed_out.then_some(End::Timeout));
        Ok(Outcome::Stopped {
            cause: match end {
                Some(End::Timeout) => Cause::Timeout,
                Some(End::Signal(signal)) if i32::from(signal) == self.signal => Cause::NoHandler,
                _ => Cause::Signal,
            },
            truth: end.map_or("its init has not reported how it ended".into(), |end| {
                end.to_string()
            }),
            code: code.ok().flatten(),
        })
    }

    /// Returns only if the init has failed to end the container.
    async fn ask_init<F>(
        &self,
        link: &Link<F>,
        times_out: &mut Option<Instant>,
    ) -> Result<Outcome> {
        self.until_signal_is_expected().await;
        let began = Instant::now();
        self.run_hook().await;
        let allowed = self.timeout_after(began.elapsed());
        if self.container.lifecycle.pre_stop.is_some() {
            // The first order stands if this fails, with a timeout that is longer by the hook's time.
            let _ = self.order(link, allowed);
        }
        *times_out = Some(Instant::now() + allowed);
        if let Ok(failed) = timeout(allowed + EXIT_TIMEOUT, self.signal_init()).await {
            failed?;
        }
        let why = "its init did not end it, and may be frozen or stuck in the kernel";
        Ok(Outcome::Left(why.into()))
    }

    /// The init takes only the first signal, so to repeat it does no harm.
    async fn signal_init(&self) -> Result<Infallible> {
        loop {
            let process = self.process.as_ref();
            if !process.is_ok_and(|init| init.signal(self.signal)) {
                self.send_signal(None, true).await?;
            }
            sleep(STARTUP_GRACE).await;
        }
    }

    /// An init or a program that has only just started gets time to provide for the signal.
    async fn until_signal_is_expected(&self) {
        let State::Running { since } = self.target.run.state else {
            return;
        };
        let is_young = || (since..since.plus(STARTUP_GRACE)).contains(&Moment::now());
        let is_expected = || match &self.process {
            Ok(init) => {
                let program = init.descendants(&self.target.run.id, 1);
                let is_provided = program.first().is_some_and(|one| one.expects(self.signal));
                init.expects(self.signal) && (is_provided || !is_young())
            }
            Err(_) => !is_young(),
        };
        while !is_expected() {
            sleep(Duration::from_millis(20)).await;
        }
    }
}
