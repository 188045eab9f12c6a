//! The folder through which the gate, the daemon and `node-setup` know of each other.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::files;
use crate::model::status::GateState;

pub const FILE_NAME: &str = "99-bookend-gate";
/// The name by which containerd knows it.
pub(crate) const PLUGIN_NAME: &str = "bookend-gate";
/// On disk, so that the policy is there after a reboot, before the daemon is.
pub const FOLDER: &str = "/var/lib/bookend";
pub(crate) const USUAL_RUNTIME_STATE: &str = "/run/containerd";
/// What the chart's uninstall writes in the off switch. A new install removes the switch only if it says this.
const UNINSTALLED: &str = "uninstalled\n";

/// The files that the gate, the daemon and `node-setup` share.
#[derive(Clone, Debug)]
pub struct GateFolder(pub PathBuf);

/// Why an unattended `node-setup` failed.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct SetupFailure {
    pub reason: String,
    /// A digest of what it was given, if it went as far as to restart containerd.
    pub input: Option<u64>,
}

/// What became of the gate's registrations since the last that succeeded.
#[derive(Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct GateRegistrations {
    /// The pid of each containerd that the gate began to register with, and that is not known to have outlived that.
    pub unfinished: Vec<i32>,
    /// Why the gate stands aside, if it does.
    pub aside: Option<String>,
}

impl GateRegistrations {
    /// One death may be chance.
    pub(crate) fn has_been_fatal(&self) -> bool {
        self.unfinished.len() >= 2
    }
}

impl GateFolder {
    pub(crate) fn on_node() -> Self {
        Self(FOLDER.into())
    }

    pub fn off_switch(&self) -> PathBuf {
        self.0.join("gate-off")
    }

    /// It is beside a switch that `daemonset/manifests/gate-off.yaml` has made.
    pub(crate) fn daemon_sets_mark(&self) -> PathBuf {
        self.0.join("gate-off-by-daemonset")
    }

    /// The mark goes last, so that a failure is tried again.
    pub(crate) fn remove_daemon_sets_switch(&self) -> io::Result<()> {
        files::remove(&self.off_switch())?;
        files::remove(&self.daemon_sets_mark()).map(drop)
    }

    /// It exists while the gate is installed, and the running gate holds a lock on it.
    pub fn presence(&self) -> PathBuf {
        self.0.join("gate.lock")
    }

    /// The gate's supervisor holds a lock on it.
    pub(crate) fn supervisor_lock(&self) -> PathBuf {
        self.0.join("gate-supervisor.lock")
    }

    /// For a gate that containerd has just started. Its successors are the same program.
    pub(crate) fn make_locks(&self) -> io::Result<()> {
        fs::create_dir_all(&self.0)?;
        File::create(self.supervisor_lock())?;
        fs::write(self.presence(), env!("CARGO_PKG_VERSION"))
    }

    /// Of the gate that is running. One of version 0.1.0 leaves its lock empty.
    pub(crate) fn running_version(&self) -> Option<String> {
        let version = fs::read_to_string(self.presence()).ok()?;
        (self.is_running() && !version.is_empty()).then_some(version)
    }

    /// The node's user data makes it, once it has installed the gate with a policy.
    pub(crate) fn user_datas_mark(&self) -> PathBuf {
        self.0.join("gate-from-user-data")
    }

    pub(crate) fn policy_file(&self) -> PathBuf {
        self.0.join("policy.json")
    }

    /// It holds the path of containerd's NRI socket, which a supervisor dials.
    pub(crate) fn socket_record(&self) -> PathBuf {
        self.0.join("gate-socket")
    }

    /// It holds the path of containerd's `state` folder, where the gate measures the node.
    pub(crate) fn runtime_state_record(&self) -> PathBuf {
        self.0.join("gate-runtime-state")
    }

    pub(crate) fn runtime_state(&self) -> PathBuf {
        let recorded = fs::read_to_string(self.runtime_state_record());
        recorded.as_deref().unwrap_or(USUAL_RUNTIME_STATE).into()
    }

    pub(crate) fn registrations_record(&self) -> PathBuf {
        self.0.join("gate-registrations.json")
    }

    pub(crate) fn registrations(&self) -> GateRegistrations {
        let json = fs::read(self.registrations_record()).unwrap_or_default();
        serde_json::from_slice(&json).unwrap_or_default()
    }

    /// It has to outlast only containerd, so it does not wait for the disk. A gate that has been removed leaves none.
    pub(crate) fn record_registrations(&self, record: &GateRegistrations) -> io::Result<()> {
        if !self.presence().exists() || self.registrations() == *record {
            return Ok(());
        }
        let staging = self.0.join(".registrations");
        files::stage(&staging, &serde_json::to_vec(record)?, None)?;
        fs::rename(staging, self.registrations_record())
    }

    pub(crate) fn forget_registrations(&self) -> io::Result<()> {
        files::remove(&self.registrations_record()).map(drop)
    }

    /// Why the gate does not register, if it is installed and does not.
    pub(crate) fn aside(&self) -> Option<String> {
        self.registrations().aside.filter(|_| !self.is_running())
    }

    /// The copy of the helper that holds main containers. It is here because `/run` is often mounted noexec.
    pub(crate) fn start_hook(&self) -> PathBuf {
        self.0.join("start-hook")
    }

    pub(crate) fn is_supervised(&self) -> bool {
        File::open(self.supervisor_lock()).is_ok_and(|file| files::is_locked(&file))
    }

    /// `None` if there is no policy, or it cannot be read.
    pub(crate) fn read_policy<T: DeserializeOwned>(&self) -> Option<T> {
        let json = fs::read(self.policy_file()).ok()?;
        serde_json::from_slice(&json).ok()
    }

    pub(crate) fn write_policy(&self, policy: &impl Serialize) -> io::Result<()> {
        fs::create_dir_all(&self.0)?;
        files::replace_durably(
            &self.policy_file(),
            &self.0.join(".policy"),
            &serde_json::to_vec(policy)?,
            0o600,
        )
    }

    pub(crate) fn setup_failure_record(&self) -> PathBuf {
        self.0.join("node-setup-failed.json")
    }

    pub(crate) fn setup_failure(&self) -> Option<SetupFailure> {
        serde_json::from_slice(&fs::read(self.setup_failure_record()).ok()?).ok()
    }

    pub(crate) fn record_setup_failure(&self, failure: &SetupFailure) -> io::Result<()> {
        fs::create_dir_all(&self.0)?;
        let staging = self.0.join(".node-setup-failed");
        files::replace_durably(
            &self.setup_failure_record(),
            &staging,
            &serde_json::to_vec(failure)?,
            0o600,
        )
    }

    pub fn is_running(&self) -> bool {
        File::open(self.presence()).is_ok_and(|file| files::is_locked(&file))
    }

    pub fn state(&self) -> GateState {
        match (self.presence().exists(), self.off_switch().exists()) {
            (false, _) => GateState::Absent,
            (true, true) => GateState::Off,
            (true, false) if self.is_running() => GateState::Running,
            (true, false) => GateState::Dead,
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
        let old = || files::is_older_than(&self.off_switch(), age);
        match fs::read_to_string(self.off_switch()) {
            Ok(text) if text == UNINSTALLED && old() => fs::remove_file(self.off_switch()),
            _ => Ok(()),
        }
    }
}
