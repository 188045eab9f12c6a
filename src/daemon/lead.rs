//! Which of the daemons on a node acts, while an old and a new one overlap.
//!
//! The one that holds `lock` acts, and while it is connected to NRI it also holds `serving`. Both daemons may be
//! connected, in either order. One that does not act passes a container on only while another holds `serving`.

use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

pub struct Lead {
    lock: File,
    serving: Mutex<File>,
    serving_path: PathBuf,
}

impl Lead {
    pub fn open(root: &Path) -> io::Result<Self> {
        let serving_path = root.join("serving");
        Ok(Self {
            lock: File::create(root.join("lock"))?,
            serving: Mutex::new(File::create(&serving_path)?),
            serving_path,
        })
    }

    pub async fn acquire(&self) -> io::Result<()> {
        match self.lock.try_lock() {
            Err(TryLockError::WouldBlock) => tracing::info!("another daemon acts for this node; standing by"),
            other => return Ok(other?),
        }
        // A plain thread, since the async runtime would wait for one of its own when shutting down.
        let (lock, (locked, result)) = (self.lock.try_clone()?, tokio::sync::oneshot::channel());
        std::thread::Builder::new().spawn(move || locked.send(lock.lock()))?;
        result.await.map_err(io::Error::other)?
    }

    pub fn release(&self) {
        // If this fails, the lock goes when the process does.
        let _ = self.lock.unlock();
    }

    /// Asks `serving` under a lock, so that of two callers the later answer is the one that stands.
    pub fn set_serving(&self, serving: impl FnOnce() -> bool) {
        let file = self.serving.lock();
        // This waits only for the instant in which another daemon looks.
        if let Err(error) = if serving() { file.lock() } else { file.unlock() } {
            tracing::warn!(reason = %error, "cannot tell other daemons whether this one serves");
        }
    }

    /// For a daemon that does not act.
    pub fn another_serves(&self) -> bool {
        File::open(&self.serving_path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }
}
