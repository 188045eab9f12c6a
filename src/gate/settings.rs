//! The gate's policy and its off switch, kept in memory.
//!
//! The node's disk can stall for longer than containerd waits for an answer. So only threads of their own touch it.

use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::sync::{oneshot, watch};

use crate::admission::policy::Policy;
use crate::host::gate_folder::GateFolder;

/// How often the files are read again.
const POLL: Duration = Duration::from_millis(100);
/// The whole process is locked in memory, threads' stacks included.
pub(super) const STACK_BYTES: usize = 128 << 10;

#[derive(Default)]
pub(super) struct Settings {
    pub policy: Policy,
    pub is_off: bool,
}

#[derive(Clone)]
pub(super) struct Cache(watch::Receiver<Option<Arc<Settings>>>);

impl Cache {
    /// Starts to follow the files. Any that cannot be read counts as absent.
    pub(super) fn follow(files: GateFolder) -> Self {
        let (sender, receiver) = watch::channel(None);
        in_background(move || {
            loop {
                let settings = Settings {
                    policy: files.read_policy().unwrap_or_default(),
                    is_off: files.off_switch().exists(),
                };
                sender.send_replace(Some(Arc::new(settings)));
                std::thread::sleep(POLL);
            }
        });
        Self(receiver)
    }

    /// The settings as last read. Before the first read has ended, this waits up to `limit` for it.
    pub(super) async fn get(&self, limit: Duration) -> Arc<Settings> {
        let mut receiver = self.0.clone();
        let _ = tokio::time::timeout(limit, receiver.wait_for(Option::is_some)).await;
        receiver.borrow().clone().unwrap_or_default()
    }
}

/// A lock on a file, by which `status` and `node-setup` see a process of the gate. Dropping it lets go.
pub(super) struct Presence {
    _held: mpsc::Sender<()>,
}

impl Presence {
    /// Takes the lock in the background, since the last holder may not have gone yet.
    ///
    /// The file is never made here: after `node-setup --undo` has removed it, it must stay away.
    pub(super) fn hold(path: PathBuf) -> Self {
        let (held, released) = mpsc::channel();
        in_background(move || {
            let Ok(file) = File::open(path) else { return };
            if file.lock().is_ok() {
                let _ = released.recv();
            }
        });
        Self { _held: held }
    }
}

/// A gate that cannot start a thread still has to answer containerd, so it goes on without.
pub(super) fn in_background(work: impl FnOnce() + Send + 'static) {
    let _ = std::thread::Builder::new()
        .stack_size(STACK_BYTES)
        .spawn(work);
}

/// The result of work that may stall on the disk, or `None` if it takes longer than `limit`.
pub(super) async fn within<T: Send + 'static>(
    limit: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (sender, receiver) = oneshot::channel();
    in_background(move || _ = sender.send(work()));
    tokio::time::timeout(limit, receiver).await.ok()?.ok()
}
