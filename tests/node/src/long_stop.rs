//! A pod that keeps kubelet waiting.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;
use testkit::api::Namespace;
use testkit::pod::{Template, sidecar};

/// A pod that is sitting out a grace period of ten minutes, until this is dropped.
pub struct LongStop(Pid);

impl LongStop {
    pub fn begin(team: &Namespace) -> Self {
        let template = Template::new([sidecar("app", "--on carry-on")])
            .spec(json!({"terminationGracePeriodSeconds": 600}));
        let pod = team.pod("stubborn", &template);
        pod.logs("app", "ready");
        let this = Self(Pid::from_raw(pod.pid("app")));
        team.delete("pods/stubborn", None);
        pod.logs("app", "SIGTERM");
        this
    }
}

impl Drop for LongStop {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGKILL);
    }
}
