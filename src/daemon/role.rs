//! Which of the daemons on a node acts, while an old and a new one overlap.
//!
//! The one that holds `lock` acts. While it is connected to NRI it also holds `serving`. Both
//! daemons may be connected, in either order. One that does not act passes a container on only
//! while another holds `serving`.

use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::host::files;

/// How long a daemon that has handed over still answers for itself. A request that its successor
/// passed on a moment before the handover may still be on its way here.
pub(super) const HANDOVER_OVERLAP: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Phase {
    /// Another daemon holds the state folder.
    Standby,
    Active,
    /// It has let go of the state folder, and is finishing its stops.
    Retired(Instant),
}

pub(super) struct Role {
    phase: watch::Sender<Phase>,
    lock: File,
    serving: Mutex<Serving>,
    serving_path: PathBuf,
}

struct Serving {
    file: File,
    is_connected: bool,
}

impl Role {
    pub(super) fn open(state_folder: &Path) -> io::Result<Self> {
        let serving_path = state_folder.join("serving");
        Ok(Self {
            phase: watch::Sender::new(Phase::Standby),
            lock: File::create(state_folder.join("lock"))?,
            serving: Mutex::new(Serving {
                file: File::create(&serving_path)?,
                is_connected: false,
            }),
            serving_path,
        })
    }

    pub(super) fn phase(&self) -> Phase {
        *self.phase.borrow()
    }

    pub(super) async fn until_not_standby(&self) {
        let _ = self
            .phase
            .subscribe()
            .wait_for(|phase| *phase != Phase::Standby)
            .await;
    }

    /// Waits for the state folder's lock.
    pub(super) async fn acquire(&self) -> io::Result<()> {
        match self.lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                tracing::info!("another daemon acts for this node; standing by")
            }
            other => return Ok(other?),
        }
        #[cfg(test)]
        while crate::model::time::simulated::is_on() {
            tokio::time::sleep(Duration::from_millis(10)).await;
            if self.lock.try_lock().is_ok() {
                return Ok(());
            }
        }
        // A plain thread, since the async runtime would wait for one of its own when shutting down.
        let lock = self.lock.try_clone()?;
        let (locked, result) = tokio::sync::oneshot::channel();
        std::thread::Builder::new().spawn(move || locked.send(lock.lock()))?;
        result.await.map_err(io::Error::other)?
    }

    pub(super) fn retire(&self) {
        self.set_phase(Phase::Retired(Instant::now()));
        // If this fails, the lock goes when the process does.
        let _ = self.lock.unlock();
    }

    pub(super) fn set_phase(&self, phase: Phase) {
        let serving = self.serving.lock();
        self.phase.send_replace(phase);
        self.announce(&serving);
    }

    pub(super) fn set_connected(&self, is_connected: bool) {
        let mut serving = self.serving.lock();
        serving.is_connected = is_connected;
        self.announce(&serving);
    }

    /// Lets another daemon on this node know whether this one is answering for containers.
    fn announce(&self, serving: &Serving) {
        let is_serving = serving.is_connected && self.phase() == Phase::Active;
        // This waits only for the instant in which another daemon looks.
        let result = if is_serving {
            serving.file.lock()
        } else {
            serving.file.unlock()
        };
        if let Err(error) = result {
            tracing::warn!(reason = %error, "cannot tell other daemons whether this one serves");
        }
    }

    /// Whether another daemon answers for containers, so that this one should pass them on.
    pub(super) fn defers_to_another(&self) -> bool {
        let is_out_of_turn = match self.phase() {
            Phase::Standby => true,
            Phase::Active => false,
            Phase::Retired(since) => since.elapsed() > HANDOVER_OVERLAP,
        };
        is_out_of_turn && File::open(&self.serving_path).is_ok_and(|file| files::is_locked(&file))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_daemon_defers_only_to_one_that_acts_and_is_connected() {
        let folder = tempfile::tempdir().unwrap();
        let old = Role::open(folder.path()).unwrap();
        let new = Role::open(folder.path()).unwrap();
        old.acquire().await.unwrap();
        old.set_phase(Phase::Active);
        assert!(!new.defers_to_another(), "the old one is not connected");
        old.set_connected(true);
        assert!(new.defers_to_another());
        assert!(!old.defers_to_another());

        old.retire();
        new.acquire().await.unwrap();
        new.set_connected(true);
        new.set_phase(Phase::Active);
        tokio::time::pause();
        old.set_phase(Phase::Retired(Instant::now()));
        assert!(
            !old.defers_to_another(),
            "a request may still be on its way"
        );
        tokio::time::advance(HANDOVER_OVERLAP * 2).await;
        assert!(old.defers_to_another());
    }
}
