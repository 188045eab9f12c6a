//! The init's dealings with processes: its signals, its program, and what that program leaves behind.
//!
//! `unsafe` is for two things that `std` and `nix` lack: code between `fork` and `exec`, and real-time signals. It is sound
//! because the init has one thread, and because those calls take only integers and values on the stack.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::End;
use super::machine::Event;

pub(super) struct Signals(SignalFd);

impl Signals {
    pub(super) fn take_over() -> nix::Result<Self> {
        let all = SigSet::all();
        all.thread_block()?;
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        SignalFd::with_flags(&all, flags).map(Self)
    }

    /// Waits for a signal, or for `patience`. Gives `None` for a signal that is not the program's.
    pub(super) fn next(&self, patience: Option<Duration>) -> nix::Result<Option<Event>> {
        let timeout = |time: Duration| time.try_into().unwrap_or(PollTimeout::MAX);
        let mut readable = [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)];
        match poll(&mut readable, patience.map_or(PollTimeout::NONE, timeout)) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error),
        }
        let Some(signal) = self.0.read_signal()? else {
            return Ok(Some(Event::Timer));
        };
        let number = signal.ssi_signo.cast_signed();
        // Its own write to a log that has been closed gives the init SIGPIPE.
        if number == libc::SIGCHLD || signal.ssi_pid == std::process::id() {
            return Ok(None);
        }
        Ok(Some(Event::Signal {
            number,
            // A sender outside the container's PID namespace has no id in it.
            is_from_outside: signal.ssi_pid == 0 && signal.ssi_code == libc::SI_USER,
        }))
    }
}

pub(super) struct Program {
    command: Command,
    /// While it runs.
    pid: Option<i32>,
    /// The stop signal, once it is the leftovers' turn, and those that have had it.
    handed_on: Option<(i32, BTreeSet<i32>)>,
}

fn kill(pid: i32, signal: i32) -> bool {
    // SAFETY: integers only.
    unsafe { libc::kill(pid, signal) == 0 }
}

/// Waits for the end of this child, or of any for -1.
fn wait(pid: i32, flags: i32) -> Option<(i32, ExitStatus)> {
    let mut status = 0;
    // SAFETY: the pointer is to a local integer.
    let ended = unsafe { libc::waitpid(pid, &raw mut status, flags) };
    (ended > 0).then(|| (ended, ExitStatus::from_raw(status)))
}

/// The init's children, among which are the orphans that it has adopted.
fn children() -> Vec<i32> {
    let list = std::fs::read_to_string(format!("/proc/self/task/{}/children", std::process::id()));
    let list = list.unwrap_or_default();
    let pids = list.split_whitespace().map(str::parse);
    pids.filter_map(Result::ok).collect()
}

/// Runs in the child. The program leads a process group and has the terminal, as it would without the init.
fn take_first_place() -> io::Result<()> {
    // SAFETY: integers only. SIGTTOU is still blocked, and with no terminal the second call just fails.
    unsafe {
        Errno::result(libc::setpgid(0, 0))?;
        libc::tcsetpgrp(libc::STDOUT_FILENO, libc::getpid());
    }
    Ok(SigSet::empty().thread_set_mask()?)
}

impl Program {
    pub(super) fn new(words: &[OsString]) -> Result<Self> {
        // In a pod that shares its process namespace, orphans would otherwise go to the pause container.
        set_child_subreaper(true).context("the init cannot adopt orphans")?;
        let (program, arguments) = words.split_first().context("there is no command")?;
        let mut command = Command::new(program);
        command.args(arguments);
        // SAFETY: the function makes only system calls, and allocates nothing.
        unsafe { command.pre_exec(take_first_place) };
        Ok(Self {
            command,
            pid: None,
            handed_on: None,
        })
    }

    /// Fails with the runtime's own words for it.
    pub(super) fn start(&mut self) -> Result<(), String> {
        let child = self.command.spawn().map_err(|error| {
            let name = self.command.get_program().to_string_lossy();
            match error.kind() {
                io::ErrorKind::NotFound if !name.contains('/') => {
                    format!("exec: {name:?}: executable file not found in $PATH")
                }
                _ => format!("exec: {name:?}: {}", error.to_string().to_lowercase()),
            }
        })?;
        self.pid = Some(child.id().cast_signed());
        Ok(())
    }

    pub(super) fn signal(&self, signal: i32) {
        if let Some(pid) = self.pid {
            kill(pid, signal);
        }
    }

    /// Collects the children that have ended.
    pub(super) fn reap(&mut self) -> Option<Event> {
        let mut end = None;
        while let Some((pid, status)) = wait(-1, libc::WNOHANG) {
            if self.pid.take_if(|own| *own == pid).is_some() {
                end = Some(match status.signal() {
                    Some(signal) => End::Signal(signal as u8),
                    None => End::Code(status.code().unwrap_or_default() as u8),
                });
            }
        }
        match (end, &self.handed_on) {
            (Some(end), _) => Some(Event::Ended(end)),
            (None, Some((signal, _))) => self.hand_on(*signal),
            (None, None) => None,
        }
    }

    /// Sends the signal to each orphan that has not had it. One that handles it is left to tell its own children.
    pub(super) fn hand_on(&mut self, signal: i32) -> Option<Event> {
        let (_, signalled) = self.handed_on.get_or_insert((signal, BTreeSet::new()));
        let orphans = children();
        for pid in orphans.iter().filter(|pid| signalled.insert(**pid)) {
            kill(*pid, signal);
        }
        orphans.is_empty().then_some(Event::LeftoversEnded)
    }

    /// So that the next run finds its ports and its locks free.
    pub(super) fn kill_leftovers(&self) {
        loop {
            let mut orphans = children();
            orphans.retain(|pid| kill(*pid, libc::SIGKILL));
            if orphans.is_empty() {
                return;
            }
            for pid in orphans {
                wait(pid, 0);
            }
        }
    }
}
