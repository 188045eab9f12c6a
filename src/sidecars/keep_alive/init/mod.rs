//! The init: the helper, as the first process of a sidecar.
//!
//! `machine` decides, and `program` deals with processes. While the sidecar just runs, the init sleeps until a signal comes.

pub(crate) mod machine;
mod program;

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, Write};

use anyhow::{Context, Result};

use self::machine::{Action, Event, Machine};
use self::program::{Program, Signals};
use super::orders::{Arguments, Word};
use super::reports::Sender;
use crate::model::time::Moment;
use crate::sidecars::process::signal_name;

/// How a run of the sidecar's program ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum End {
    Code(u8),
    Signal(u8),
    /// It outlasted the timeout of Bookend's stop.
    Timeout,
}

impl End {
    /// What the runtime would show for it.
    pub(crate) fn code(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => signal | 128,
            Self::Timeout => 137,
        }
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(f, "it exited with {code}"),
            Self::Signal(signal) => write!(f, "it was killed by {}", signal_name(signal.into())),
            Self::Timeout => f.write_str("it was still running at its timeout, and was ended"),
        }
    }
}

/// Runs the sidecar to its end, and gives the container's exit code.
pub(crate) fn run(arguments: &Arguments) -> Result<u8> {
    let signals = Signals::take_over().context("the init cannot take its signals")?;
    let mut program = Program::new(&arguments.command)?;
    let mut reports = Sender::open(&arguments.folder);
    let mut machine = Machine::new(arguments.restarts, arguments.grace_period);
    let mut events = VecDeque::from([Event::Timer]);
    loop {
        while let Some(event) = events.pop_front() {
            for action in machine.step(event, &Word::read(arguments), Moment::now()) {
                match action {
                    Action::Start => events.extend(program.start().err().map(Event::CannotStart)),
                    Action::Signal(signal) => program.signal(signal),
                    Action::SignalLeftovers(signal) => events.extend(program.hand_on(signal)),
                    Action::KillLeftovers => program.kill_leftovers(),
                    Action::Report(report) => reports.send(arguments.index, report),
                    Action::Say(line) => drop(writeln!(io::stderr(), "bookend: {line}")),
                    Action::Explain(message) => explain(&arguments.termination_log, &message),
                    Action::Exit(code) => return Ok(code),
                }
            }
        }
        let now = Moment::now();
        let patience = machine.next_timer(now).map(|at| at.since(now));
        events.extend(signals.next(patience)?);
        events.extend(program.reap());
    }
}

/// Writes the termination message, unless the program has written its own.
fn explain(termination_log: &str, message: &str) {
    let found = std::fs::metadata(termination_log);
    if found.is_ok_and(|file| file.is_file() && file.len() == 0) {
        // The exit code does not depend on it.
        let _ = std::fs::write(termination_log, message);
    }
}
