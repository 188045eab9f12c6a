//! One pod's access tokens, by client and resource.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::Instrument;

use super::entra::{Failure, Issued};
use crate::bucket::Bucket;
use crate::limits;

/// A token is replaced this long before it expires, or at half its life if that is later.
const AHEAD: Duration = Duration::from_secs(300);
/// How long a failure is the answer, so that a caller in a loop does not hammer Entra.
const AFTER_FAILURE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Cached {
    pub token: Arc<str>,
    pub expires: Instant,
    refresh: Instant,
}

#[derive(Default)]
struct Entry {
    known: Mutex<Known>,
    /// Held through an exchange, which callers then share.
    exchanging: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Default)]
struct Known {
    token: Option<Cached>,
    failure: Option<(String, Instant)>,
}

impl Known {
    fn usable(&self) -> Option<Cached> {
        self.token.clone().filter(|token| Instant::now() < token.expires)
    }

    fn recent_failure(&self) -> Option<String> {
        self.failure.clone().filter(|(_, until)| Instant::now() < *until).map(|(message, _)| message)
    }

    fn answer(&self) -> Option<Result<Cached, String>> {
        self.usable().map(Ok).or_else(|| self.recent_failure().map(Err))
    }
}

type Key = (String, String);

struct Table {
    /// With the time of each one's last use.
    entries: HashMap<Key, (Arc<Entry>, Instant)>,
    exchanges: Bucket,
    /// Entra's `Retry-After`, which holds for all that this pod asks.
    hold_off: Option<(String, Instant)>,
}

pub struct Cache(Mutex<Table>);

impl Default for Cache {
    fn default() -> Self {
        Self(Mutex::new(Table {
            entries: HashMap::new(),
            exchanges: Bucket::new(limits::EXCHANGE_RATE),
            hold_off: None,
        }))
    }
}

impl Cache {
    fn entry(&self, key: Key) -> Arc<Entry> {
        let entries = &mut self.0.lock().entries;
        if entries.len() >= limits::METADATA_TOKENS && !entries.contains_key(&key) {
            let oldest = entries.iter().min_by_key(|(_, (_, used))| *used).map(|(key, _)| key.clone());
            entries.retain(|key, _| Some(key) != oldest.as_ref());
        }
        let (entry, used) = entries.entry(key).or_insert_with(|| (Arc::default(), Instant::now()));
        *used = Instant::now();
        entry.clone()
    }

    /// A token that is due is still answered with at once, and replaced in the background.
    pub async fn get(
        self: &Arc<Self>,
        key: Key,
        exchange: impl Future<Output = Result<Issued, Failure>> + Send + 'static,
    ) -> Result<Cached, String> {
        let entry = self.entry(key);
        let (usable, failed) = {
            let known = entry.known.lock();
            (known.usable(), known.recent_failure().is_some())
        };
        let turn = match usable {
            Some(token) if Instant::now() < token.refresh || failed => return Ok(token),
            Some(token) => {
                if let Ok(turn) = entry.exchanging.clone().try_lock_owned() {
                    tokio::spawn(self.clone().renew(entry, exchange, turn).in_current_span());
                }
                return Ok(token);
            }
            None => entry.exchanging.clone().lock_owned().await,
        };
        if let Some(answer) = entry.known.lock().answer() {
            return answer;
        }
        // In a task of its own, so that a caller who hangs up does not take the exchange from those behind it.
        let _ = tokio::spawn(self.clone().renew(entry.clone(), exchange, turn).in_current_span()).await;
        entry.known.lock().answer().unwrap_or_else(|| Err("Entra gave a token that had expired".into()))
    }

    async fn renew(
        self: Arc<Self>,
        entry: Arc<Entry>,
        exchange: impl Future<Output = Result<Issued, Failure>>,
        _turn: tokio::sync::OwnedMutexGuard<()>,
    ) {
        let began = Instant::now();
        let barred = {
            let mut table = self.0.lock();
            let held = table.hold_off.clone().filter(|(_, until)| began < *until);
            let too_many =
                || ("this pod asks for too many different tokens; try again shortly".into(), began + AFTER_FAILURE);
            held.or_else(|| (!table.exchanges.take()).then(too_many))
        };
        if barred.is_some() {
            entry.known.lock().failure = barred;
            return;
        }
        match exchange.await {
            Ok(Issued { token, life, refresh_in }) => {
                let refresh = life.saturating_sub(AHEAD).max(life / 2).min(refresh_in.unwrap_or(life));
                let token = Cached { token: token.into(), expires: began + life, refresh: began + refresh };
                *entry.known.lock() = Known { token: Some(token), failure: None };
            }
            Err(Failure { message, retry_after }) => {
                tracing::warn!(reason = message, "cannot exchange the pod's token");
                let failure = Some((message, Instant::now() + retry_after.unwrap_or_default().max(AFTER_FAILURE)));
                if retry_after.is_some() {
                    self.0.lock().hold_off.clone_from(&failure);
                }
                entry.known.lock().failure = failure;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use tokio::time::sleep;

    use super::*;

    #[derive(Default)]
    struct Fixture {
        cache: Arc<Cache>,
        exchanges: Arc<AtomicUsize>,
    }

    impl Fixture {
        /// Entra takes a second, and then gives a token for an hour, or fails with this `Retry-After`.
        async fn get(&self, resource: &str, failure: Option<Option<u64>>) -> Result<String, String> {
            let exchanges = self.exchanges.clone();
            let exchange = async move {
                let serial = exchanges.fetch_add(1, Ordering::SeqCst);
                sleep(Duration::from_secs(1)).await;
                match failure {
                    None => Ok(Issued { token: serial.to_string(), life: Duration::from_secs(3600), refresh_in: None }),
                    Some(after) => Err(Failure { message: "down".into(), retry_after: after.map(Duration::from_secs) }),
                }
            };
            self.cache.get(("client".into(), resource.into()), exchange).await.map(|cached| cached.token.to_string())
        }

        fn count(&self) -> usize {
            self.exchanges.load(Ordering::SeqCst)
        }
    }

    #[tokio::test(start_paused = true)]
    async fn callers_share_an_exchange_and_never_wait_for_a_refresh() {
        let fixture = Fixture::default();
        let answers = futures_util::future::join_all((0..100).map(|_| fixture.get("r", None))).await;
        assert!(answers.iter().all(|answer| answer.as_deref() == Ok("0")));
        sleep(Duration::from_secs(3301)).await;
        assert_eq!(fixture.get("r", None).await.unwrap(), "0");
        sleep(Duration::from_secs(2)).await;
        assert_eq!((fixture.get("r", None).await.unwrap().as_str(), fixture.count()), ("1", 2));
    }

    #[tokio::test(start_paused = true)]
    async fn with_entra_down_a_token_serves_until_it_expires() {
        let fixture = Fixture::default();
        fixture.get("r", None).await.unwrap();
        sleep(Duration::from_secs(3590)).await;
        assert_eq!(fixture.get("r", Some(None)).await.unwrap(), "0");
        sleep(Duration::from_secs(10)).await;
        assert_eq!(fixture.get("r", Some(None)).await.unwrap_err(), "down");
    }

    #[tokio::test(start_paused = true)]
    async fn retry_after_holds_for_every_resource() {
        let fixture = Fixture::default();
        fixture.get("r", Some(Some(30))).await.unwrap_err();
        sleep(Duration::from_secs(29)).await;
        assert!(fixture.get("r", None).await.is_err() && fixture.get("other", None).await.is_err());
        assert_eq!(fixture.count(), 1);
        sleep(Duration::from_secs(2)).await;
        assert!(fixture.get("r", None).await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn entries_and_exchanges_are_bounded() {
        let fixture = Fixture::default();
        let resources: Vec<_> = (0..200).map(|n| n.to_string()).collect();
        futures_util::future::join_all(resources.iter().map(|resource| fixture.get(resource, None))).await;
        assert_eq!((fixture.count(), fixture.cache.0.lock().entries.len()), (60, limits::METADATA_TOKENS));
    }
}
