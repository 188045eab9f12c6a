//! Runs blocking work away from the async threads.

use std::io;

/// Runs blocking work off the async threads.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    #[cfg(test)]
    if crate::model::time::simulated::is_on() {
        return work();
    }
    tokio::task::spawn_blocking(work)
        .await
        .map_err(io::Error::other)?
}

/// Blocking work goes on when its caller is dropped. This lets a clean-up wait for such work.
#[derive(Default)]
pub(crate) struct Ongoing(std::sync::Arc<tokio::sync::RwLock<()>>);

impl Ongoing {
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let in_progress = self.0.clone().read_owned().await;
        blocking(move || {
            let _in_progress = in_progress;
            work()
        })
        .await
    }

    /// Waits for all the work that has been begun.
    pub(crate) async fn settled(&self) {
        drop(self.0.write().await);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_clean_up_waits_for_work_whose_caller_has_gone() {
        let ongoing = Ongoing::default();
        let (finish, finished) = std::sync::mpsc::channel::<()>();
        assert!(
            ongoing
                .run(move || Ok(finished.recv()))
                .now_or_never()
                .is_none()
        );
        assert!(
            tokio::time::timeout(Duration::from_millis(100), ongoing.settled())
                .await
                .is_err()
        );
        drop(finish);
        ongoing.settled().await;
    }
}
