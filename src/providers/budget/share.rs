//! One pod's part of something that is spent, and that comes back with time.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::model::bucket::{Bucket, Budget, Rate};

/// The node's part, from which each pod's is made.
pub(super) struct Source {
    budget: Budget<Rate>,
    node: Arc<Mutex<Bucket>>,
}

impl Source {
    pub(super) fn new(budget: Budget<Rate>) -> Self {
        Self {
            budget,
            node: Arc::new(Mutex::new(Bucket::with_rate(budget.node))),
        }
    }

    pub(super) fn share(&self) -> Share {
        Share {
            assured: Mutex::new(Bucket::with_rate(self.budget.assured)),
            pod: Mutex::new(Bucket::with_rate(self.budget.pod)),
            node: self.node.clone(),
        }
    }
}

/// A cost is often known only afterwards. So a pod may go into debt once, and then waits until that is paid.
pub(crate) struct Share {
    assured: Mutex<Bucket>,
    pod: Mutex<Bucket>,
    node: Arc<Mutex<Bucket>>,
}

impl Share {
    /// How long the pod has to wait before it spends more.
    pub(crate) fn pause(&self) -> Duration {
        let for_assured = self.assured.lock().time_in_debt();
        let for_node = self.node.lock().time_in_debt();
        let for_pod = self.pod.lock().time_in_debt();
        for_pod.max(for_node.min(for_assured))
    }

    pub(crate) fn spend(&self, amount: f64) {
        self.pod.lock().spend(amount);
        self.node.lock().spend(amount);
        // What a pod takes of the node's spare is not held against it once the node has none.
        let mut assured = self.assured.lock();
        if assured.time_in_debt().is_zero() {
            assured.spend(amount);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn source() -> Source {
        let rate = |per_second| Rate {
            per_second,
            burst: per_second * 2.0,
        };
        Source::new(Budget {
            assured: rate(1.0),
            pod: rate(10.0),
            node: rate(50.0),
        })
    }

    /// What these pods get in 100 s if each takes all that it may.
    async fn taken_by(shares: &[Share]) -> Vec<u32> {
        let mut taken = vec![0; shares.len()];
        for _ in 0..1000 {
            tokio::time::advance(Duration::from_millis(100)).await;
            for (share, taken) in shares.iter().zip(&mut taken) {
                while share.pause().is_zero() {
                    share.spend(1.0);
                    *taken += 1;
                }
            }
        }
        taken
    }

    #[tokio::test(start_paused = true)]
    async fn one_pod_gets_a_pods_rate_and_leaves_the_rest() {
        let source = source();
        let taken = taken_by(&[source.share()]).await;
        assert!((1000..=1021).contains(&taken[0]), "{taken:?}");
        assert!(source.node.lock().level() > 90.0);
    }

    #[tokio::test(start_paused = true)]
    async fn many_pods_get_the_nodes_rate_and_a_modest_one_never_waits_for_them() {
        let source = source();
        let greedy: Vec<_> = (0..20).map(|_| source.share()).collect();
        let taken = taken_by(&greedy).await;
        assert!(
            (5000..=5200).contains(&taken.iter().sum::<u32>()),
            "{taken:?}"
        );
        assert!(taken.iter().all(|taken| *taken >= 100), "{taken:?}");

        let modest = source.share();
        modest.spend(1.0);
        assert!(modest.pause().is_zero());
        modest.spend(2.0);
        assert!(!modest.pause().is_zero());
    }
}
