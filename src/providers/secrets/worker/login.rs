//! One pod's credentials for one cloud, which its calls share.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

use super::caller::Failure;

/// Credentials are replaced this long before they expire, or at half their life if that is later.
const EXPIRY_MARGIN: Duration = Duration::from_secs(300);
const LONGEST_LIFE: Duration = Duration::from_secs(6 * 3600);
/// For this long a failure is the answer, so that a pod's many secrets do not each try to log in.
const AFTER_FAILURE: Duration = Duration::from_secs(1);

struct Last<T> {
    result: Result<Arc<T>, String>,
    until: Instant,
}

pub(super) struct Login<T>(Mutex<Option<Last<T>>>);

impl<T> Default for Login<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T> Login<T> {
    /// `log_in` gives new credentials and their life. It is run only if they are needed.
    pub(super) async fn get(
        &self,
        log_in: impl Future<Output = Result<(T, Duration), Failure>>,
    ) -> Result<Arc<T>, Failure> {
        let mut last = self.0.lock().await;
        if let Some(last) = last.as_ref().filter(|last| Instant::now() < last.until) {
            return Ok(last.result.clone()?);
        }
        let (result, life) = match log_in.await {
            Ok((credentials, life)) => {
                let life = life.min(LONGEST_LIFE);
                (
                    Ok(Arc::new(credentials)),
                    life.saturating_sub(EXPIRY_MARGIN).max(life / 2),
                )
            }
            Err(failure) => (Err(failure.why), AFTER_FAILURE),
        };
        let until = Instant::now() + life;
        Ok(last.insert(Last { result, until }).result.clone()?)
    }

    /// The cloud no longer takes these.
    pub(super) async fn forget(&self, credentials: &Arc<T>) {
        let is_that = |last: &mut Last<T>| {
            last.result
                .as_ref()
                .is_ok_and(|held| Arc::ptr_eq(held, credentials))
        };
        self.0.lock().await.take_if(is_that);
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn credentials_last_until_near_their_end_and_a_failure_for_a_second() {
        let login = Login::default();
        let get = async |serial| {
            let new = async { Ok((serial, Duration::from_secs(3600))) };
            login.get(new).await.ok()
        };
        assert!(
            login
                .get(async { Err(String::new().into()) })
                .await
                .is_err()
        );
        assert_eq!(get(1).await, None);
        sleep(AFTER_FAILURE).await;
        let first = get(2).await.unwrap();
        sleep(Duration::from_secs(3299)).await;
        assert_eq!(get(3).await, Some(2.into()));
        sleep(Duration::from_secs(1)).await;
        let second = get(4).await.unwrap();
        login.forget(&first).await;
        assert_eq!(get(5).await, Some(4.into()));
        login.forget(&second).await;
        assert_eq!(get(6).await, Some(6.into()));
    }
}
