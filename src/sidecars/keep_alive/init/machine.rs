//! What the init does next. Pure.

use std::time::Duration;

use nix::libc::{SIGINT, SIGQUIT, SIGTERM};

use super::End;
use crate::model::time::Moment;
use crate::sidecars::keep_alive::orders::{LAST_CALL, Word};
use crate::sidecars::keep_alive::reports::Report;

/// How long a stop signal waits for the daemon's first word on it.
pub(crate) const WAIT_FOR_DAEMON: Duration = Duration::from_secs(2);
/// How often the orders are read while a signal is held. A user has only 128 inotify instances on the whole node.
const POLL: Duration = Duration::from_millis(20);
/// The pause before a restart doubles from the first to the longest. A run that lasts that long begins afresh.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// What containerd shows for a container that could not be started.
const START_ERROR: u8 = 128;
/// Any of these counts as the stop signal, until the daemon has said which it is.
const USUAL_STOP_SIGNALS: [i32; 3] = [SIGTERM, SIGINT, SIGQUIT];

#[derive(Debug)]
pub(crate) enum Event {
    Timer,
    Signal { number: i32, is_from_outside: bool },
    CannotStart(String),
    Ended(End),
    LeftoversEnded,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Action {
    Start,
    Signal(i32),
    /// These two are for the processes that outlive the program.
    SignalLeftovers(i32),
    KillLeftovers,
    Report(Report),
    /// A line for the container's log.
    Say(String),
    /// The termination message.
    Explain(String),
    Exit(u8),
}

#[derive(Clone, Copy)]
enum Program {
    Unstarted,
    Running {
        since: Moment,
    },
    /// It has crashed, and is started again at this time.
    Resting {
        end: End,
        until: Moment,
    },
    /// It had no handler for the stop signal, as a shell has none. Its children may still have work to finish.
    Outlived {
        end: End,
    },
}

#[derive(Clone, Copy)]
enum StopSignal {
    None,
    Held {
        number: i32,
        since: Moment,
    },
    Passed {
        number: i32,
        timeout: Option<Moment>,
    },
}

pub(crate) struct Machine {
    restarts_crashes: bool,
    grace_period: Duration,
    program: Program,
    stop_signal: StopSignal,
    restarts: u32,
    next_pause: Duration,
}

fn is_stop_signal(number: i32, word: &Word) -> bool {
    let known = word.stop.as_ref().map(|stop| stop.signal);
    match known.or(word.orders.stop_signal) {
        Some(known) => number == known,
        None => USUAL_STOP_SIGNALS.contains(&number),
    }
}

impl Machine {
    pub(crate) fn new(restarts_crashes: bool, grace_period: Duration) -> Self {
        Self {
            restarts_crashes,
            grace_period,
            program: Program::Unstarted,
            stop_signal: StopSignal::None,
            restarts: 0,
            next_pause: FIRST_PAUSE,
        }
    }

    /// The first event is a `Timer`.
    pub(crate) fn step(&mut self, event: Event, word: &Word, now: Moment) -> Vec<Action> {
        let mut actions = match event {
            Event::Timer => Vec::new(),
            Event::Signal {
                number,
                is_from_outside: true,
            } if is_stop_signal(number, word) => self.take_stop_signal(number, word, now),
            Event::Signal { number, .. } => vec![Action::Signal(number)],
            Event::CannotStart(why) => self.fail_start(why, word, now),
            Event::Ended(end) => self.take_end(end, word, now),
            Event::LeftoversEnded => match self.program {
                Program::Outlived { end } => self.finish(end, word),
                _ => Vec::new(),
            },
        };
        if !matches!(actions.last(), Some(Action::Exit(_))) {
            actions.extend(self.do_what_is_due(word, now));
        }
        actions
    }

    /// When a `Timer` is wanted. While the sidecar just runs, none is.
    pub(crate) fn next_timer(&self, now: Moment) -> Option<Moment> {
        match (self.stop_signal, self.program) {
            (StopSignal::Held { .. }, _) => Some(now.plus(POLL)),
            (StopSignal::Passed { timeout, .. }, _) => timeout,
            (StopSignal::None, Program::Resting { until, .. }) => Some(until),
            (StopSignal::None, _) => None,
        }
    }

    fn take_stop_signal(&mut self, number: i32, word: &Word, now: Moment) -> Vec<Action> {
        // A daemon that takes a stop over sends the signal again. To many programs a second one means "at once".
        if !matches!(self.stop_signal, StopSignal::None) {
            return Vec::new();
        }
        self.stop_signal = StopSignal::Held { number, since: now };
        match word.stop {
            Some(_) => Vec::new(),
            None => vec![Action::Report(Report::Signalled)],
        }
    }

    fn fail_start(&mut self, why: String, word: &Word, now: Moment) -> Vec<Action> {
        let mut actions = vec![Action::Say(why.clone())];
        if self.restarts == 0 {
            actions.extend([Action::Explain(why), Action::Exit(START_ERROR)]);
        } else {
            actions.extend(self.take_end(End::Code(START_ERROR), word, now));
        }
        actions
    }

    fn take_end(&mut self, end: End, word: &Word, now: Moment) -> Vec<Action> {
        let may_restart = self.restarts_crashes && !word.orders.stands_down && word.stop.is_none();
        match (self.stop_signal, end) {
            (StopSignal::Passed { number, .. }, End::Signal(signal))
                if number == i32::from(signal) =>
            {
                self.program = Program::Outlived { end };
                vec![Action::SignalLeftovers(number)]
            }
            (StopSignal::Passed { .. }, _) | (_, End::Code(0)) => self.finish(end, word),
            _ if may_restart => self.rest(end, now),
            _ => self.finish(end, word),
        }
    }

    fn rest(&mut self, end: End, now: Moment) -> Vec<Action> {
        if matches!(self.program, Program::Running { since } if now.since(since) >= LONGEST_PAUSE) {
            self.next_pause = FIRST_PAUSE;
        }
        let pause = self.next_pause;
        self.next_pause = (pause * 2).min(LONGEST_PAUSE);
        self.program = Program::Resting {
            end,
            until: now.plus(pause),
        };
        let line = format!(
            "the sidecar has crashed: {end}. Restart {} comes in {}",
            self.restarts.saturating_add(1),
            humantime::format_duration(pause)
        );
        vec![Action::KillLeftovers, Action::Say(line)]
    }

    fn do_what_is_due(&mut self, word: &Word, now: Moment) -> Vec<Action> {
        match (self.stop_signal, self.program) {
            (_, Program::Unstarted) => {
                self.program = Program::Running { since: now };
                vec![Action::Start]
            }
            (StopSignal::Held { number, since }, _) if !self.may_hold(since, word, now) => {
                self.pass_on(number, word, now)
            }
            (StopSignal::Passed { timeout, .. }, _) if timeout.is_some_and(|at| at <= now) => {
                // The container's other processes end with the init.
                self.finish(End::Timeout, word)
            }
            (_, Program::Resting { end, until }) if until <= now => self.restart(end, word, now),
            _ => Vec::new(),
        }
    }

    fn may_hold(&self, since: Moment, word: &Word, now: Moment) -> bool {
        let orders = &word.orders;
        if word.stop.is_some() || orders.releases || orders.stands_down {
            return false;
        }
        let grace_period = orders
            .hold
            .map_or(self.grace_period, |hold| hold.grace_period);
        let held_for = now.since(since);
        let has_leave = orders.hold.is_some_and(|hold| now < hold.until);
        held_for + LAST_CALL < grace_period && (has_leave || held_for < WAIT_FOR_DAEMON)
    }

    fn pass_on(&mut self, number: i32, word: &Word, now: Moment) -> Vec<Action> {
        let timeout = word.stop.as_ref().map(|stop| now.plus(stop.timeout));
        self.stop_signal = StopSignal::Passed { number, timeout };
        match self.program {
            Program::Resting { end, .. } => self.finish(end, word),
            _ => vec![Action::Signal(number)],
        }
    }

    fn restart(&mut self, end: End, word: &Word, now: Moment) -> Vec<Action> {
        if word.stop.is_some() || word.orders.stands_down {
            return self.finish(end, word);
        }
        self.restarts = self.restarts.saturating_add(1);
        self.program = Program::Running { since: now };
        vec![Action::Start, Action::Report(Report::Restarted(end))]
    }

    fn finish(&self, end: End, word: &Word) -> Vec<Action> {
        let was_signalled = matches!(self.stop_signal, StopSignal::Passed { .. });
        let exit_zero = |when: &str| {
            let message = format!("Stopped by Bookend {when}: {end}. Reported as exit code 0.");
            vec![Action::Explain(message), Action::Exit(0)]
        };
        let mut actions = match &word.stop {
            Some(stop) if stop.exits_zero => exit_zero("after the main containers finished"),
            None if was_signalled && word.orders.exits_zero && end.code() != 0 => {
                exit_zero("at the pod's deletion")
            }
            _ => vec![Action::Exit(end.code())],
        };
        if word.stop.is_some() {
            actions.insert(0, Action::Report(Report::Stopped(end)));
        }
        actions
    }
}

#[cfg(test)]
mod tests;
