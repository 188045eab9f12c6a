//! Wall-clock moments, which outlive the process, and back-off.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// Milliseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Moment(pub u64);

impl Moment {
    /// When something is due that need not be done at all.
    pub(crate) const NEVER: Self = Self(u64::MAX);

    pub fn now() -> Self {
        #[cfg(test)]
        if let Some(now) = simulated::now() {
            return now;
        }
        SystemTime::now().into()
    }

    pub fn from_nanos(nanos: i64) -> Self {
        Self(u64::try_from(nanos / 1_000_000).unwrap_or(0))
    }

    /// Reads an RFC 3339 time in UTC, as Kubernetes writes them.
    pub fn parse(text: &str) -> Option<Self> {
        humantime::parse_rfc3339_weak(text).ok().map(Self::from)
    }

    #[must_use]
    pub fn plus(self, span: Duration) -> Self {
        Self(
            self.0
                .saturating_add(u64::try_from(span.as_millis()).unwrap_or(u64::MAX)),
        )
    }

    #[cfg(node)]
    pub(crate) fn minus(self, span: Duration) -> Self {
        Self(0).plus(self.since(Self(0).plus(span)))
    }

    /// The time from `earlier` to this moment, or zero.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    /// Sleeps until this moment, looking at the clock now and then in case it was set or the machine was paused.
    pub async fn arrive(self) {
        while Self::now() < self {
            tokio::time::sleep(self.since(Self::now()).min(Duration::from_secs(300))).await;
        }
    }
}

impl From<SystemTime> for Moment {
    fn from(time: SystemTime) -> Self {
        Self(0).plus(time.duration_since(UNIX_EPOCH).unwrap_or_default())
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const END_OF_9999: u64 = 253_402_300_799_000;
        humantime::format_rfc3339_seconds(
            UNIX_EPOCH + Duration::from_millis(self.0.min(END_OF_9999)),
        )
        .fmt(f)
    }
}

/// Delays that double up to a ceiling, each shortened by up to a quarter so that nodes drift apart.
#[derive(Debug)]
pub struct Backoff {
    first: Duration,
    ceiling: Duration,
    next: Duration,
}

impl Backoff {
    pub fn new(first: Duration, ceiling: Duration) -> Self {
        Self {
            first,
            ceiling,
            next: first,
        }
    }

    pub fn delay(&mut self) -> Duration {
        let delay = self.next.mul_f64(1.0 - fastrand::f64() / 4.0);
        self.next = (self.next * 2).min(self.ceiling);
        delay
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.delay()).await;
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

/// Makes the wall clock of one thread follow its runtime's paused clock.
#[cfg(test)]
pub(crate) mod simulated {
    use std::cell::Cell;

    use tokio::time::Instant;

    use super::Moment;

    pub(crate) const BEGINNING: Moment = Moment(1_800_000_000_000);

    thread_local!(static BEGAN: Cell<Option<Instant>> = const { Cell::new(None) });

    pub(crate) fn begin() {
        BEGAN.set(Some(Instant::now()));
    }

    pub(crate) fn end() {
        BEGAN.set(None);
    }

    /// In a simulation nothing may wait for another thread, since the clock would not wait too.
    pub(crate) fn is_on() -> bool {
        BEGAN.get().is_some()
    }

    pub(super) fn now() -> Option<Moment> {
        Some(BEGINNING.plus(BEGAN.get()?.elapsed()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_doubles_to_its_ceiling() {
        let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(100));
        for most in [20, 40, 80, 100, 100] {
            assert!((most * 3 / 4..=most).contains(&backoff.delay().as_millis()));
        }
        backoff.reset();
        assert!(backoff.delay().as_millis() <= 20);
    }

    #[test]
    fn moments_read_and_print() {
        assert_eq!(Moment::parse("1970-01-01T00:01:00Z"), Some(Moment(60_000)));
        assert_eq!(Moment::NEVER.to_string(), "9999-12-31T23:59:59Z");
    }
}
