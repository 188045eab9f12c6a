//! When the gate stands aside, so that its registration cannot take containerd down.
//!
//! It first measures the node. As a last defence against what it cannot measure, it notes each containerd that it begins
//! to register with, and strikes the note out if that containerd lives.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use super::bundles;
use crate::clients::nri::split::{self, NodeState};
use crate::host::gate_folder::{GateFolder, GateRegistrations};

/// Why the gate does not register with this containerd, if it does not.
fn reason_to_stand_aside(
    record: &GateRegistrations,
    state: &NodeState,
    version: &str,
    files: &GateFolder,
) -> Option<String> {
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

/// The gate's record of its registrations with the containerd that has this pid. Every call blocks.
///
/// A record that cannot be written is no reason to leave the node without a gate.
#[derive(Clone)]
pub(super) struct Registration {
    pub files: GateFolder,
    pub containerd: i32,
}

impl Registration {
    /// Gives the state to expect, or the reason to stand aside.
    pub(super) fn begin(&self, version: &str) -> Result<NodeState, String> {
        let state = bundles::measure(&self.files.runtime_state());
        let mut record = self.record_of_others();
        record.aside = reason_to_stand_aside(&record, &state, version, &self.files);
        if record.aside.is_none() {
            record.unfinished.push(self.containerd);
        }
        let _ = self.files.record_registrations(&record);
        let Some(reason) = record.aside else {
            return Ok(state);
        };
        if !split::splits(version) {
            // NRI 0.6 keeps containerd from starting if a plugin declines, and passes over one that is not executable.
            let _ = fs::set_permissions("/proc/self/exe", Permissions::from_mode(0o644));
        }
        Err(reason)
    }

    pub(super) fn succeeded(&self) {
        let _ = self.files.forget_registrations();
    }

    /// The registration has ended without success, and containerd has outlived it.
    pub(super) fn failed(&self, error: &str) {
        let mut record = self.record_of_others();
        record.aside.get_or_insert_with(|| {
            let state = bundles::measure(&self.files.runtime_state());
            format!("its registration failed ({error}). {}", state.obstacle())
        });
        let _ = self.files.record_registrations(&record);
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

    #[test]
    fn only_two_deaths_in_a_row_make_the_gate_stand_aside() {
        let folder = tempfile::tempdir().unwrap();
        let files = GateFolder(folder.path().into());
        fs::write(files.presence(), "").unwrap();
        fs::write(files.runtime_state_record(), "/no/such/folder").unwrap();
        let begin = |containerd| {
            let registration = Registration {
                files: files.clone(),
                containerd,
            };
            registration.begin("v2.3.4").map(|_| registration)
        };
        for survivor in 1..5 {
            begin(survivor).unwrap().failed("too large");
            assert!(files.aside().unwrap().contains("too large"));
        }
        begin(5).unwrap();
        begin(6).unwrap().succeeded();
        assert_eq!(files.aside(), None);

        begin(7).unwrap();
        begin(8).unwrap();
        for later in [9, 9, 10] {
            let reason = begin(later).err().unwrap();
            assert!(reason.starts_with("containerd died 2 times"), "{reason}");
            assert_eq!(files.aside(), Some(reason));
        }
        files.forget_registrations().unwrap();
        assert!(begin(10).is_ok());
    }
}
