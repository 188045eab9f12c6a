//! Tests that start their own daemons and disturb the node, and so run one at a time.

mod bad_config;
mod bare;
mod gate;
mod healing;
mod holds;
mod lag;
mod large;
mod modes;
mod moving;
mod outages;
mod oversized;
mod upgrades;
mod wake;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;
use testkit::api::Namespace;
use testkit::pod::{Template, sidecar};

/// A pod that is sitting out a grace period of ten minutes, until this is dropped.
struct LongStop(Pid);

impl LongStop {
    fn begin(team: &Namespace) -> Self {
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
