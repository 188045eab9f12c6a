//! Stops a process for a while, as a stand-in for one that hangs.

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpgid};

use crate::node::incidents::Disturbance;
use crate::{status_field, until_true};

/// Dropping it lets the process go on, so a test that fails leaves nothing stopped for the next.
#[must_use]
pub struct Frozen {
    pid: Pid,
    _disturbance: Option<Disturbance>,
}

impl Frozen {
    /// The process has to be in another group than ours. The tests of all nodes share one group, which the end of any node
    /// can orphan, and the kernel then sends SIGHUP to the whole of it if one member is stopped.
    #[track_caller]
    pub fn new(pid: Pid) -> Self {
        assert_ne!(
            getpgid(Some(pid)),
            getpgid(None),
            "start it with process_group(0)"
        );
        let name = status_field(pid, "Name:");
        let speaks_nri = ["bookend", "99-bookend-gate", "containerd"].contains(&name.as_str());
        let frozen = Self {
            pid,
            _disturbance: speaks_nri.then(Disturbance::loses_nri),
        };
        kill(pid, Signal::SIGSTOP).unwrap();
        until_true("the process to freeze", || {
            status_field(pid, "State:") == "T"
        });
        frozen
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        let _ = kill(self.pid, Signal::SIGCONT);
    }
}
