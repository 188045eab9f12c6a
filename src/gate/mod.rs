//! The gate: this program again, started by containerd as its last plugin, refusing containers that need the daemon
//! and that the daemon has not seen.
//!
//! A plugin that fails to start takes containerd 1.7 down with it. So the gate does nothing before it registers that
//! could fail or wait, and any file that it cannot read counts as absent.

pub mod policy;
mod socket;

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::policy::Policy;
use crate::files;
use crate::nri::{self, Adjustment, Container, Event, Sandbox};

pub const FILE_NAME: &str = "99-bookend-gate";
/// On disk, so that the policy is there after a reboot, before the daemon is.
pub const FOLDER: &str = "/var/lib/bookend";
/// What the chart's uninstall writes in the off switch. A new install removes the switch only if it says this.
const UNINSTALLED: &str = "uninstalled\n";

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Absent,
    Off,
    Running,
    /// It is installed, and containerd does not start it again until its own next start.
    Dead,
}

/// The files that the gate, the daemon and `node-setup` share.
#[derive(Clone, Debug)]
pub struct Files(pub PathBuf);

impl Files {
    pub fn off_switch(&self) -> PathBuf {
        self.0.join("gate-off")
    }

    /// It exists while the gate is installed, and the running gate holds a lock on it.
    pub fn presence(&self) -> PathBuf {
        self.0.join("gate.lock")
    }

    fn policy(&self) -> Policy {
        fs::read(self.0.join("policy.json"))
            .ok()
            .and_then(|json| serde_json::from_slice(&json).ok())
            .unwrap_or_default()
    }

    pub fn save_policy(&self, policy: &Policy) -> io::Result<()> {
        fs::create_dir_all(&self.0)?;
        files::replace_durably(
            &self.0.join("policy.json"),
            &self.0.join(".policy"),
            &serde_json::to_vec(policy)?,
            0o600,
        )
    }

    pub fn is_running(&self) -> bool {
        File::open(self.presence()).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    pub fn state(&self) -> State {
        match (self.presence().exists(), self.off_switch().exists()) {
            (false, _) => State::Absent,
            (true, true) => State::Off,
            (true, false) if self.is_running() => State::Running,
            (true, false) => State::Dead,
        }
    }

    /// Switches the gate off for an uninstall.
    pub fn retire(&self) -> io::Result<()> {
        fs::create_dir_all(&self.0)?;
        match fs::read_to_string(self.off_switch()) {
            Ok(text) if text != UNINSTALLED => Ok(()),
            _ => fs::write(self.off_switch(), UNINSTALLED),
        }
    }

    /// Undoes a `retire` that is at least this old, and leaves alone a switch that a person made.
    pub fn reinstate(&self, age: Duration) -> io::Result<()> {
        let old = || {
            fs::metadata(self.off_switch())
                .and_then(|file| file.modified())
                .is_ok_and(|at| at.elapsed().unwrap_or_default() >= age)
        };
        match fs::read_to_string(self.off_switch()) {
            Ok(text) if text == UNINSTALLED && old() => fs::remove_file(self.off_switch()),
            _ => Ok(()),
        }
    }
}

struct Gate(Files);

impl nri::Plugin for Gate {
    const NAME: &str = "bookend-gate";
    const INDEX: &str = "99";
    const EVENTS: &[Event] = &[];

    fn synchronized(&self, _: &str, _: Vec<Sandbox>, _: Vec<Container>) {}

    fn event(&self, _: Event, _: &Sandbox, _: Option<&Container>) {}

    async fn create(&self, pod: &Sandbox, container: &Container, _: Duration) -> Result<Adjustment, String> {
        let switch = self.0.off_switch();
        if container.annotations.contains_key(policy::SEEN) || switch.exists() {
            return Ok(Adjustment::default());
        }
        match self.0.policy().guards(pod, container) {
            None => Ok(Adjustment::default()),
            Some(provider) => Err(format!(
                "bookend gate: this container may need its {provider} identity, and the Bookend daemon on this node is not \
                 answering. It starts when the daemon is back. To switch the gate off, run `touch {}` on the node",
                switch.display()
            )),
        }
    }
}

/// Whether containerd started this process as a plugin of its own.
pub fn is_invoked() -> bool {
    std::env::args_os().next().is_some_and(|program| Path::new(&program).ends_with(FILE_NAME))
        && std::env::args_os().len() == 1
}

/// Serves until containerd goes away.
pub fn run() -> anyhow::Result<()> {
    let socket = socket::inherited()?;
    let files = Files(FOLDER.into());
    let presence = files.presence();
    // On a thread, since it may have to wait for the last gate to go. Without it the daemon only thinks us dead.
    let _ = std::thread::Builder::new().spawn(move || {
        let file = fs::create_dir_all(FOLDER).and_then(|()| File::create(presence));
        if let Ok(file) = file.and_then(|file| file.lock().map(|()| file)) {
            std::mem::forget(file);
        }
    });
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        socket.set_nonblocking(true)?;
        Err(nri::serve(tokio::net::UnixStream::from_std(socket)?, &Gate(files)).await)
    })
}
