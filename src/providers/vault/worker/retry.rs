//! How long to wait before a call to Vault that has failed is made again.

use std::time::Duration;

use super::failure::{denial, retry_after};
use crate::model::time::Backoff;
use crate::providers::keep::WAITING_POD_RETRY;

/// The agent's longest pauses.
pub(super) const LOGIN_CEILING: Duration = Duration::from_secs(300);
pub(super) const READ_CEILING: Duration = Duration::from_secs(60);

pub(super) struct Retries(Backoff);

impl Retries {
    pub(super) fn new(ceiling: Duration) -> Self {
        Self(Backoff::new(Duration::from_millis(250), ceiling))
    }

    /// A pod that waits for its files should start soon after an outage ends, so its pauses stay short. They grow
    /// to the ceiling once it has its files, or where Vault has said no, which only a person can change.
    pub(super) fn pause_after(&mut self, error: &anyhow::Error, pod_is_waiting: bool) -> Duration {
        let pause = self.0.delay();
        let is_urgent = pod_is_waiting && denial(error).is_none();
        let pause = if is_urgent {
            pause.min(WAITING_POD_RETRY)
        } else {
            pause
        };
        pause.max(retry_after(error).unwrap_or_default())
    }

    pub(super) fn reset(&mut self) {
        self.0.reset();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::providers::vault::worker::failure::Denied;

    #[test]
    fn pauses_grow_long_unless_a_pod_waits_out_an_outage() {
        let said = |code, retry_after: Option<u64>| {
            Denied::for_test(code, retry_after.map(Duration::from_secs))
        };
        for (error, pod_is_waiting, want_seconds) in [
            (said(503, None), true, 10..=10),
            (said(503, None), false, 225..=300),
            (said(400, None), true, 225..=300),
            (said(429, Some(45)), true, 45..=45),
        ] {
            let mut retries = Retries::new(LOGIN_CEILING);
            let last = (0..20)
                .map(|_| retries.pause_after(&error, pod_is_waiting))
                .reduce(|_, later| later)
                .unwrap();
            assert!(
                want_seconds.contains(&last.as_secs()),
                "{error} {pod_is_waiting}: {last:?}"
            );
        }
    }
}
