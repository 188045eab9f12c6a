//! One pod's part of something that is held, and then given back.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::model::bucket::Budget;

/// The pause after there was no room.
const ROOM_PAUSE: Duration = Duration::from_millis(50);

/// The node's part, from which each pod's is made.
pub(super) struct Stock {
    /// What is counted, for messages.
    unit: &'static str,
    budget: Budget<usize>,
    used: Mutex<usize>,
}

impl Stock {
    pub(super) fn new(unit: &'static str, budget: Budget<usize>) -> Arc<Self> {
        Arc::new(Self {
            unit,
            budget,
            used: Mutex::new(0),
        })
    }

    pub(super) fn pool(self: &Arc<Self>) -> Pool {
        Pool {
            stock: self.clone(),
            used: Arc::default(),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Pool {
    stock: Arc<Stock>,
    used: Arc<Mutex<usize>>,
}

impl Pool {
    /// One that is no pod's, and that no other shares.
    pub(crate) fn alone(limit: usize) -> Self {
        let budget = Budget {
            assured: limit,
            pod: limit,
            node: limit,
        };
        Stock::new("bytes of messages", budget).pool()
    }

    /// It holds nothing yet.
    pub(crate) fn hold(&self) -> Hold {
        Hold {
            pool: self.clone(),
            amount: 0,
        }
    }

    /// Waits until there is room.
    pub(crate) async fn hold_in_time(&self, amount: usize) -> Hold {
        let mut hold = self.hold();
        while hold.resize(amount).is_err() {
            tokio::time::sleep(ROOM_PAUSE).await;
        }
        hold
    }
}

/// Dropping it gives back what it holds.
pub(crate) struct Hold {
    pool: Pool,
    amount: usize,
}

impl Hold {
    /// To hold no more than before always succeeds.
    pub(crate) fn resize(&mut self, amount: usize) -> Result<(), OverBudget> {
        let Stock { unit, budget, .. } = *self.pool.stock;
        let more = amount.saturating_sub(self.amount);
        let by_pod = *self.pool.used.lock() + more;
        let by_node = *self.pool.stock.used.lock() + more;
        let over = |whose, limit| {
            super::reached::count(unit);
            Err(OverBudget { whose, limit, unit })
        };
        if more > 0 && by_pod > budget.pod {
            return over("this pod is", budget.pod);
        }
        if more > 0 && by_pod > budget.assured && by_node > budget.node {
            return over("this node's pods are", budget.node);
        }
        self.set(amount);
        Ok(())
    }

    /// For what is held already, whether there is room for it or not.
    pub(crate) fn set(&mut self, amount: usize) {
        for used in [&*self.pool.used, &self.pool.stock.used] {
            let mut used = used.lock();
            *used = *used - self.amount + amount;
        }
        self.amount = amount;
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[derive(Debug)]
pub(crate) struct OverBudget {
    whose: &'static str,
    limit: usize,
    unit: &'static str,
}

impl fmt::Display for OverBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { whose, limit, unit } = self;
        write!(f, "{whose} at the limit of {limit} {unit}")
    }
}

impl std::error::Error for OverBudget {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_has_a_limit_and_a_full_node_still_gives_each_pod_a_little() {
        let budget = Budget {
            assured: 1,
            pod: 10,
            node: 20,
        };
        let stock = Stock::new("things", budget);
        let [mut first, mut second, mut modest] = [(); 3].map(|()| stock.pool().hold());
        let refusal = |result: Result<(), OverBudget>| result.unwrap_err().to_string();

        first.resize(10).unwrap();
        assert_eq!(
            refusal(first.pool.hold().resize(1)),
            "this pod is at the limit of 10 things"
        );
        second.resize(10).unwrap();
        modest.resize(1).unwrap();
        assert_eq!(
            refusal(modest.resize(2)),
            "this node's pods are at the limit of 20 things"
        );
        second.resize(10).unwrap();
        drop(first);
        modest.resize(10).unwrap();
    }
}
