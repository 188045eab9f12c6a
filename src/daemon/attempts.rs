//! The attempts to stop one pod's sidecars, and when the next may begin. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::model::time::Moment;

pub(super) const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);
/// When a sidecar that could not be stopped is tried again. A debugger may have left by then.
const PAUSE_AFTER_GIVING_UP: Duration = Duration::from_secs(60);

/// How an attempt ended.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    Stopped,
    GaveUp,
    /// It failed, or could not begin, or the sidecar had ended by itself.
    Inconclusive,
}

/// All by the containers' ids.
#[derive(Default)]
pub(super) struct StopAttempts {
    in_flight: BTreeSet<String>,
    paused_until: BTreeMap<String, Moment>,
    stopped: BTreeSet<String>,
    given_up: BTreeSet<String>,
}

impl StopAttempts {
    pub(super) fn end_pauses(&mut self, now: Moment) {
        self.paused_until.retain(|_, until| now < *until);
    }

    pub(super) fn next_pause_ends(&self) -> Option<Moment> {
        self.paused_until.values().copied().min()
    }

    /// The sidecars that cannot be stopped for now, and that must not hold up the others.
    pub(super) fn set_aside(&self) -> BTreeSet<String> {
        self.given_up
            .iter()
            .filter(|id| self.paused_until.contains_key(*id))
            .cloned()
            .collect()
    }

    pub(super) fn has_given_up_on(&self, id: &str) -> bool {
        self.given_up.contains(id)
    }

    /// Begins an attempt on a sidecar that CRI shows as running, unless this is no time for one.
    pub(super) fn try_begin(&mut self, id: &str, now: Moment) -> bool {
        if self.stopped.contains(id) {
            // CRI does not show the exit yet, and the next order has to wait for that.
            self.paused_until
                .entry(id.into())
                .or_insert(now.plus(PAUSE_AFTER_ERROR));
            return false;
        }
        !self.paused_until.contains_key(id) && self.in_flight.insert(id.into())
    }

    pub(super) fn end(&mut self, id: &str, ending: Ending, now: Moment) {
        self.in_flight.remove(id);
        // Always a pause: that CRI still shows the sidecar running is no reason to spin.
        let pause = match ending {
            Ending::Stopped => {
                self.stopped.insert(id.into());
                PAUSE_AFTER_ERROR
            }
            Ending::GaveUp => {
                self.given_up.insert(id.into());
                PAUSE_AFTER_GIVING_UP
            }
            Ending::Inconclusive => PAUSE_AFTER_ERROR,
        };
        self.paused_until.insert(id.into(), now.plus(pause));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sidecar_is_tried_again_after_a_pause_unless_it_was_stopped() {
        for (ending, seconds_later, is_tried_again, is_set_aside) in [
            (Ending::Inconclusive, 0, false, false),
            (Ending::Inconclusive, 1, true, false),
            (Ending::GaveUp, 59, false, true),
            (Ending::GaveUp, 60, true, false),
            (Ending::Stopped, 60, false, false),
        ] {
            let mut attempts = StopAttempts::default();
            assert!(attempts.try_begin("id", Moment(0)));
            assert!(!attempts.try_begin("id", Moment(0)), "one is in flight");
            attempts.end("id", ending, Moment(0));
            let now = Moment(seconds_later * 1000);
            attempts.end_pauses(now);
            assert_eq!(
                attempts.set_aside().contains("id"),
                is_set_aside,
                "{seconds_later}"
            );
            assert_eq!(
                attempts.try_begin("id", now),
                is_tried_again,
                "{seconds_later}"
            );
        }
    }
}
