//! One pod's access tokens, by client and resource.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tracing::Instrument;

use super::entra::{Failure, Issued};
use crate::model::bucket::Bucket;
use crate::model::limits;

/// From this long before a token expires, or from half its life if that is later, a caller waits for a new one.
const EXPIRY_MARGIN: Duration = Duration::from_secs(300);
/// The longest that a caller waits for a new token while the old one still works.
const WAIT_FOR_NEW: Duration = Duration::from_secs(5);
/// How long a failure is the answer, so that a caller in a loop does not hammer Entra.
const AFTER_FAILURE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(super) struct Cached {
    pub token: Arc<str>,
    pub expires: Instant,
    /// From when it is replaced in the background, which Entra may ask for early.
    refresh: Instant,
    near_end: Instant,
}

#[derive(Default)]
struct Entry {
    last: Mutex<LastResult>,
    /// Held through an exchange, which callers then share.
    exchanging: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Default)]
struct LastResult {
    token: Option<Cached>,
    failure: Option<HoldOff>,
}

/// A failure that is the answer until some time, with no new exchange.
#[derive(Clone)]
struct HoldOff {
    message: String,
    until: Instant,
}

impl LastResult {
    fn usable(&self) -> Option<Cached> {
        self.token
            .clone()
            .filter(|token| Instant::now() < token.expires)
    }

    fn recent_failure(&self) -> Option<String> {
        self.failure
            .clone()
            .filter(|failure| Instant::now() < failure.until)
            .map(|failure| failure.message)
    }

    /// The answer, unless it is time for an exchange.
    fn settled_answer(&self) -> Option<Result<Cached, String>> {
        let is_fresh = self
            .token
            .as_ref()
            .is_some_and(|token| Instant::now() < token.refresh);
        self.answer()
            .filter(|_| is_fresh || self.recent_failure().is_some())
    }

    fn answer(&self) -> Option<Result<Cached, String>> {
        self.usable()
            .map(Ok)
            .or_else(|| self.recent_failure().map(Err))
    }
}

type Key = (String, String);

struct Table {
    /// With the time of each one's last use.
    entries: HashMap<Key, (Arc<Entry>, Instant)>,
    exchanges: Bucket,
    /// Entra's `Retry-After` by client id, which holds for every resource.
    hold_offs: HashMap<String, HoldOff>,
}

pub(super) struct Cache(Mutex<Table>);

impl Default for Cache {
    fn default() -> Self {
        Self(Mutex::new(Table {
            entries: HashMap::new(),
            exchanges: Bucket::with_rate(limits::EXCHANGE_RATE),
            hold_offs: HashMap::new(),
        }))
    }
}

impl Cache {
    fn entry(&self, key: Key) -> Arc<Entry> {
        let entries = &mut self.0.lock().entries;
        if entries.len() >= limits::METADATA_TOKENS && !entries.contains_key(&key) {
            let oldest = entries
                .iter()
                .min_by_key(|(_, (_, used))| *used)
                .map(|(key, _)| key.clone());
            entries.retain(|key, _| Some(key) != oldest.as_ref());
        }
        let (entry, used) = entries
            .entry(key)
            .or_insert_with(|| (Arc::default(), Instant::now()));
        *used = Instant::now();
        entry.clone()
    }

    pub(super) async fn get(
        self: &Arc<Self>,
        key: Key,
        exchange: impl Future<Output = Result<Issued, Failure>> + Send + 'static,
    ) -> Result<Cached, String> {
        let client = key.0.clone();
        let entry = self.entry(key);
        if let Some(answer) = entry.last.lock().settled_answer() {
            return answer;
        }
        let old = entry.last.lock().usable();
        let is_early = old
            .as_ref()
            .is_some_and(|token| Instant::now() < token.near_end);
        let renewal = self.clone().renew(entry.clone(), client, exchange);
        if !is_early {
            let wait = if old.is_some() {
                WAIT_FOR_NEW
            } else {
                Duration::MAX
            };
            let _ = tokio::time::timeout(wait, Self::in_turn(&entry, renewal)).await;
        } else if let Ok(turn) = entry.exchanging.clone().try_lock_owned() {
            Self::spawn(renewal, turn);
        }
        entry
            .last
            .lock()
            .answer()
            .unwrap_or_else(|| Err("Entra gave a token that had expired".into()))
    }

    /// Waits for an exchange in flight, and makes one if that has not settled the matter.
    async fn in_turn(entry: &Entry, renewal: impl Future<Output = ()> + Send + 'static) {
        let turn = entry.exchanging.clone().lock_owned().await;
        if entry.last.lock().settled_answer().is_none() {
            let _ = Self::spawn(renewal, turn).await;
        }
    }

    /// In a task of its own, so that a caller who hangs up does not take the exchange from those behind it.
    fn spawn(
        renewal: impl Future<Output = ()> + Send + 'static,
        turn: OwnedMutexGuard<()>,
    ) -> JoinHandle<()> {
        let holding_turn = async move {
            let _turn = turn;
            renewal.await;
        };
        tokio::spawn(holding_turn.in_current_span())
    }

    async fn renew(
        self: Arc<Self>,
        entry: Arc<Entry>,
        client: String,
        exchange: impl Future<Output = Result<Issued, Failure>>,
    ) {
        let began = Instant::now();
        let barred = {
            let mut table = self.0.lock();
            table.hold_offs.retain(|_, hold_off| began < hold_off.until);
            let held = table.hold_offs.get(&client).cloned();
            let too_many = || HoldOff {
                message: "this pod asks for too many different tokens; try again shortly".into(),
                until: began + AFTER_FAILURE,
            };
            held.or_else(|| (!table.exchanges.take()).then(too_many))
        };
        if barred.is_some() {
            entry.last.lock().failure = barred;
            return;
        }
        match exchange.await {
            Ok(Issued {
                token,
                life,
                refresh_in,
            }) => {
                let near_end = life.saturating_sub(EXPIRY_MARGIN).max(life / 2);
                let refresh = near_end.min(refresh_in.unwrap_or(life));
                let token = Cached {
                    token: token.into(),
                    expires: began + life,
                    refresh: began + refresh,
                    near_end: began + near_end,
                };
                *entry.last.lock() = LastResult {
                    token: Some(token),
                    failure: None,
                };
            }
            Err(Failure {
                message,
                retry_after,
            }) => {
                tracing::warn!(reason = message, "cannot exchange the pod's token");
                let until = Instant::now() + retry_after.unwrap_or_default().max(AFTER_FAILURE);
                let failure = HoldOff { message, until };
                if retry_after.is_some() {
                    self.0.lock().hold_offs.insert(client, failure.clone());
                }
                entry.last.lock().failure = Some(failure);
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
        async fn get(
            &self,
            resource: &str,
            failure: Option<Option<u64>>,
        ) -> Result<String, String> {
            let exchanges = self.exchanges.clone();
            let exchange = async move {
                let serial = exchanges.fetch_add(1, Ordering::SeqCst);
                sleep(Duration::from_secs(1)).await;
                match failure {
                    None => Ok(Issued {
                        token: serial.to_string(),
                        life: Duration::from_secs(3600),
                        refresh_in: None,
                    }),
                    Some(after) => Err(Failure {
                        message: "down".into(),
                        retry_after: after.map(Duration::from_secs),
                    }),
                }
            };
            let (client, resource) = resource.split_once('/').unwrap_or(("client", resource));
            self.cache
                .get((client.into(), resource.into()), exchange)
                .await
                .map(|cached| cached.token.to_string())
        }

        fn count(&self) -> usize {
            self.exchanges.load(Ordering::SeqCst)
        }
    }

    #[tokio::test(start_paused = true)]
    async fn callers_share_an_exchange_and_get_no_token_that_is_near_its_end() {
        let fixture = Fixture::default();
        let answers =
            futures_util::future::join_all((0..100).map(|_| fixture.get("r", None))).await;
        assert!(answers.iter().all(|answer| answer.as_deref() == Ok("0")));
        sleep(Duration::from_secs(3301)).await;
        assert_eq!(
            (
                fixture.get("r", None).await.unwrap().as_str(),
                fixture.count()
            ),
            ("1", 2)
        );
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
    async fn retry_after_holds_for_every_resource_of_that_client_alone() {
        let fixture = Fixture::default();
        fixture.get("r", Some(Some(30))).await.unwrap_err();
        assert!(fixture.get("another client/r", None).await.is_ok());
        sleep(Duration::from_secs(28)).await;
        assert!(fixture.get("r", None).await.is_err() && fixture.get("other", None).await.is_err());
        assert_eq!(fixture.count(), 2);
        sleep(Duration::from_secs(2)).await;
        assert!(fixture.get("r", None).await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn entries_and_exchanges_are_bounded() {
        let fixture = Fixture::default();
        let resources: Vec<_> = (0..200).map(|n| n.to_string()).collect();
        futures_util::future::join_all(
            resources.iter().map(|resource| fixture.get(resource, None)),
        )
        .await;
        assert_eq!(
            (fixture.count(), fixture.cache.0.lock().entries.len()),
            (60, limits::METADATA_TOKENS)
        );
    }
}
