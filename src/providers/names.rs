//! Lets all who want a server's addresses share one look-up.
//!
//! A look-up can hang, and cannot be cancelled. The operator's names are few, and the clients of the clouds bound their own look-ups.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::model::limits;

struct Found {
    at: Instant,
    addresses: Result<Vec<SocketAddr>, String>,
}

/// It is `None` while the look-up goes on.
type Latest = watch::Receiver<Option<Found>>;

#[derive(Clone, Default)]
pub(crate) struct Names(Arc<Mutex<HashMap<String, Latest>>>);

impl Names {
    /// Runs `look_up` only if no other for this host is going on, or has just ended. It outlives its caller.
    pub(crate) async fn by(
        &self,
        host: &str,
        look_up: impl Future<Output = Result<Vec<SocketAddr>>> + Send + 'static,
    ) -> Result<Vec<SocketAddr>> {
        let mut latest = self.join_or_begin(host, look_up);
        let found = latest.wait_for(Option::is_some).await?;
        let found = found.as_ref().context("the look-up has no result")?;
        found.addresses.clone().map_err(|why| anyhow!(why))
    }

    fn join_or_begin(
        &self,
        host: &str,
        look_up: impl Future<Output = Result<Vec<SocketAddr>>> + Send + 'static,
    ) -> Latest {
        let mut all = self.0.lock();
        all.retain(|_, latest| will_do(latest));
        if let Some(latest) = all.get(host) {
            return latest.clone();
        }
        let (sender, latest) = watch::channel(None);
        all.insert(host.into(), latest.clone());
        tokio::spawn(async move {
            let addresses = look_up.await.map_err(|error| format!("{error:#}"));
            let at = Instant::now();
            sender.send_replace(Some(Found { at, addresses }));
        });
        latest
    }
}

fn will_do(latest: &Latest) -> bool {
    let is_going_on = latest.has_changed().is_ok();
    let found = latest.borrow();
    found.as_ref().map_or(is_going_on, |found| {
        found.at.elapsed() < limits::LOOK_UP_INTERVAL
    })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::time::Duration;

    use tokio::time::{sleep, timeout};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_name_has_one_look_up_at_a_time_and_one_a_second_and_holds_up_no_other() {
        static BEGUN: AtomicUsize = AtomicUsize::new(0);
        let names = Names::default();
        let slow = || {
            names.by("slow", async {
                BEGUN.fetch_add(1, Ordering::Relaxed);
                sleep(Duration::from_secs(100)).await;
                Err(anyhow!("no answer"))
            })
        };
        for _ in 0..50 {
            assert!(timeout(Duration::from_secs(1), slow()).await.is_err());
        }
        let began = Instant::now();
        assert!(names.by("other", async { Ok(Vec::new()) }).await.is_ok());
        assert_eq!(began.elapsed(), Duration::ZERO);
        for _ in 0..50 {
            assert_eq!(slow().await.unwrap_err().to_string(), "no answer");
        }
        assert_eq!(BEGUN.load(Ordering::Relaxed), 1);

        sleep(limits::LOOK_UP_INTERVAL).await;
        assert!(slow().await.is_err());
        assert_eq!(BEGUN.load(Ordering::Relaxed), 2);
    }
}
