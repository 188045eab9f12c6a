//! A token bucket.

use std::time::Duration;

use tokio::time::Instant;

/// How much may be spent each second, and at once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rate {
    pub per_second: f64,
    pub burst: f64,
}

/// How much of something one pod may have, and all of a node's pods together.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget<T> {
    /// What a pod gets even when the others have used up the node's part.
    pub assured: T,
    pub pod: T,
    pub node: T,
}

/// An allowance that refills at a steady rate, up to a burst.
#[derive(Debug)]
pub struct Bucket {
    per_second: f64,
    burst: f64,
    level: f64,
    at: Instant,
}

impl Bucket {
    pub(crate) fn with_rate(Rate { per_second, burst }: Rate) -> Self {
        Self {
            per_second,
            burst,
            level: burst,
            at: Instant::now(),
        }
    }

    /// How much may be spent now.
    pub fn level(&mut self) -> f64 {
        let now = Instant::now();
        self.level = (self.level + (now - self.at).as_secs_f64() * self.per_second).min(self.burst);
        self.at = now;
        self.level.max(0.0)
    }

    pub fn spend(&mut self, amount: f64) {
        self.level();
        self.level -= amount;
    }

    /// How long it takes to make up for what has been spent beyond the allowance.
    pub(crate) fn time_in_debt(&mut self) -> Duration {
        self.level();
        let debt = self.level.min(0.0).abs();
        Duration::from_secs_f64(debt / self.per_second)
    }

    /// Waits until `amount` may be spent, and spends it. It must not be over the burst.
    pub(crate) async fn wait_to_spend(&mut self, amount: f64) {
        let lacking = amount - self.level();
        if lacking > 0.0 {
            tokio::time::sleep(Duration::from_secs_f64(lacking / self.per_second)).await;
        }
        self.spend(amount);
    }

    /// Spends one unit, if there is one.
    pub fn take(&mut self) -> bool {
        let allowed = self.level() >= 1.0;
        if allowed {
            self.level -= 1.0;
        }
        allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn allows_the_burst_and_then_the_rate() {
        let mut bucket = Bucket::with_rate(Rate {
            per_second: 2.0,
            burst: 5.0,
        });
        assert_eq!((0..10).filter(|_| bucket.take()).count(), 5);
        tokio::time::advance(Duration::from_secs(1)).await;
        assert_eq!((0..10).filter(|_| bucket.take()).count(), 2);
    }
}
