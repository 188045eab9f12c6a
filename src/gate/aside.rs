//! When the gate stands aside, so that its registration cannot take containerd down.
//!
//! It first measures the node. As a last defence against what it cannot measure, it notes each containerd that it begins
//! to register with, and strikes the note out if that containerd lives.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::bundles;
use super::settings::within;
use crate::clients::nri::split::{self, NodeState};
use crate::host::gate_folder::{GateFolder, GateRegistrations, USUAL_RUNTIME_STATE};

/// Why the gate does not register with this containerd, if it does not.
fn reason_to_stand_aside(
    record: &GateRegistrations,
    state: &NodeState,
    version: &str,
    files: &GateFolder,
) -> Option<String> {
    // The record's age says when the gate may try again, so its text stays as it is.
    if record.has_been_fatal() && record.aside.is_some() {
        return record.aside.clone();
    }
    if record.has_been_fatal() {
        return Some(format!(
            "containerd died {} times as the gate registered. {}. Then remove {} from the node, and run `bookend node-setup --gate`",
            record.unfinished.len(),
            state.obstacle(),
            files.registrations_record().display()
        ));
    }
    let may_crash = split::splits(version) && state.may_crash_at_once();
    may_crash.then(|| format!("to register could crash containerd. {}", state.obstacle()))
}

/// The gate's record of its registrations with the containerd that has this pid.
///
/// A record that cannot be read or written, or that is on a disk that stalls, is no reason to leave the node without a gate.
#[derive(Clone)]
pub(super) struct Registration {
    files: GateFolder,
    pub containerd: i32,
    /// Held for each change, so that a write which has stalled cannot undo a later one.
    writing: Arc<Mutex<()>>,
}

impl Registration {
    pub(super) fn new(files: GateFolder, containerd: i32) -> Self {
        Self {
            files,
            containerd,
            writing: Arc::default(),
        }
    }

    /// Gives the state to expect, or the reason to stand aside. It takes at most three quarters of `timeout`.
    pub(super) async fn begin(
        &self,
        version: &str,
        timeout: Duration,
    ) -> Result<NodeState, String> {
        let this = self.clone();
        let read = move || (this.record_of_others(), this.files.runtime_state());
        let unread = || (GateRegistrations::default(), USUAL_RUNTIME_STATE.into());
        let (mut record, folder) = within(timeout / 8, read).await.unwrap_or_else(unread);
        let state = match within(timeout / 2, move || bundles::measure(&folder)).await {
            Some(state) => state,
            None if split::splits(version) => {
                return Err("the node was not measured in time".into());
            }
            // The oldest runtime does not crash over the state, and does not start if a plugin declines.
            None => NodeState::default(),
        };

        record.aside = reason_to_stand_aside(&record, &state, version, &self.files);
        let outcome = record.aside.clone().map_or(Ok(state), Err);
        if outcome.is_ok() {
            record.unfinished.push(self.containerd);
        }
        let leaves_for_good = outcome.is_err() && !split::splits(version);
        let this = self.clone();
        let write = move || {
            this.save(&record);
            if leaves_for_good {
                // NRI 0.6 keeps containerd from starting if a plugin declines, and passes over one that is not executable.
                let _ = fs::set_permissions("/proc/self/exe", Permissions::from_mode(0o644));
            }
        };
        within(timeout / 8, write).await;
        outcome
    }

    /// It blocks.
    pub(super) fn succeeded(&self) {
        let _writing = self.writing.lock();
        let _ = self.files.forget_registrations();
    }

    /// The registration has ended without success, and containerd has outlived it. It blocks.
    pub(super) fn failed(&self, error: &str) {
        let mut record = self.record_of_others();
        record.aside.get_or_insert_with(|| {
            let state = bundles::measure(&self.files.runtime_state());
            format!("its registration failed ({error}). {}", state.obstacle())
        });
        self.save(&record);
    }

    fn save(&self, record: &GateRegistrations) {
        let _writing = self.writing.lock();
        let _ = self.files.record_registrations(record);
    }

    fn record_of_others(&self) -> GateRegistrations {
        let mut record = self.files.registrations();
        record.unfinished.retain(|pid| *pid != self.containerd);
        record
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(80);

    /// With an empty node in `folder`.
    fn files(folder: &tempfile::TempDir) -> GateFolder {
        let files = GateFolder(folder.path().into());
        fs::write(files.presence(), "").unwrap();
        let state = folder.path().to_str().unwrap();
        fs::write(files.runtime_state_record(), state).unwrap();
        files
    }

    #[tokio::test]
    async fn only_two_deaths_in_a_row_make_the_gate_stand_aside() {
        let folder = tempfile::tempdir().unwrap();
        let files = files(&folder);
        let begin = async |containerd| {
            let registration = Registration::new(files.clone(), containerd);
            let begun = registration.begin("v2.3.4", TIMEOUT).await;
            begun.map(|_| registration)
        };
        for survivor in 1..5 {
            begin(survivor).await.unwrap().failed("too large");
            assert!(files.aside().unwrap().contains("too large"));
        }
        begin(5).await.unwrap();
        begin(6).await.unwrap().succeeded();
        assert_eq!(files.aside(), None);

        begin(7).await.unwrap();
        begin(8).await.unwrap();
        for later in [9, 9, 10] {
            let reason = begin(later).await.err().unwrap();
            assert!(reason.starts_with("containerd died 2 times"), "{reason}");
            assert_eq!(files.aside(), Some(reason));
        }
        files.forget_registrations().unwrap();
        assert!(begin(10).await.is_ok());
    }

    #[test]
    fn the_reason_after_two_deaths_does_not_change_with_the_nodes_pods() {
        let record = GateRegistrations {
            unfinished: vec![1, 2],
            aside: Some("as it was".into()),
        };
        let files = GateFolder::on_node();
        let reason = reason_to_stand_aside(&record, &NodeState::default(), "v2.3.4", &files);
        assert_eq!(reason, record.aside);
    }

    #[tokio::test]
    async fn a_record_that_stalls_does_not_keep_the_gate_out() {
        let folder = tempfile::tempdir().unwrap();
        let files = files(&folder);
        // To open a pipe that has no writer never ends.
        let mode = nix::sys::stat::Mode::S_IRWXU;
        nix::unistd::mkfifo(&files.registrations_record(), mode).unwrap();
        let registration = Registration::new(files, 1);
        let timeout = Duration::from_secs(8);
        assert!(registration.begin("v2.3.4", timeout).await.is_ok());
    }
}
