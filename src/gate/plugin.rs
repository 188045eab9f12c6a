//! The gate's NRI handlers.

use std::path::PathBuf;
use std::time::Duration;

use tokio::sync::{Notify, watch};

use super::aside::Registration;
use super::settings::{Cache, in_background, within};
use crate::admission::given::SEEN;
use crate::admission::hold;
use crate::admission::policy::Policy;
use crate::clients::nri::split::NodeState;
use crate::clients::nri::{self, Adjustment, Container, Event, Sandbox};
use crate::sidecars::start::hook;

pub(super) struct Gate {
    pub settings: Cache,
    pub off_switch: PathBuf,
    /// Told when containerd has taken this plugin on.
    pub registered: Notify,
    pub registration: Registration,
    /// Whether this process has started a supervisor.
    pub has_supervisor: watch::Sender<bool>,
}

/// The state folder could be on a disk that stalls. A record that takes longer than `limit` to read counts as absent.
async fn held_mains(policy: &Policy, pod: &Sandbox, limit: Duration) -> Vec<String> {
    let Some(state_folder) = policy.state_folder().map(PathBuf::from) else {
        return Vec::new();
    };
    let uid = pod.uid.clone();
    let read = move || hook::held_mains(&state_folder, &uid);
    within(limit, read).await.unwrap_or_default()
}

impl nri::Plugin for Gate {
    const NAME: &str = crate::host::gate_folder::PLUGIN_NAME;
    const INDEX: &str = "99";
    const EVENTS: &[Event] = &[];
    const VALIDATES: bool = true;

    async fn expected_state(&self, version: &str, timeout: Duration) -> Result<NodeState, String> {
        let expected = self.registration.begin(version, timeout).await;
        if expected.is_err() {
            // containerd kills a gate that it has started and that declines. Its supervisor tries again.
            let mut has_supervisor = self.has_supervisor.subscribe();
            let _ = tokio::time::timeout(timeout / 5, has_supervisor.wait_for(|has| *has)).await;
        }
        expected
    }

    fn synchronized(&self, _: &str, _: Vec<Sandbox>, _: Vec<Container>) {
        let registration = self.registration.clone();
        in_background(move || registration.succeeded());
        self.registered.notify_one();
    }

    fn event(&self, _: Event, _: &Sandbox, _: Option<&Container>) {}

    async fn create(
        &self,
        pod: &Sandbox,
        container: &Container,
        timeout: Duration,
    ) -> Result<Adjustment, String> {
        let settings = self.settings.get(timeout / 2).await;
        // While the daemon serves, no creation waits for a file to be read.
        if settings.is_off || container.annotations.contains_key(SEEN) {
            return Ok(Adjustment::default());
        }
        if let Some(why) = settings.policy.refusal_for_size(pod, container) {
            return Err(format!("bookend gate: size: {why}"));
        }
        let held = held_mains(&settings.policy, pod, timeout / 4).await;
        let Some(provider) = settings.policy.refusal_by_gate(pod, container, &held) else {
            return Ok(Adjustment::default());
        };
        let need = match provider {
            hold::NAME => "may have to wait for its sidecars".into(),
            _ => format!("may need its {provider} identity"),
        };
        Err(format!(
            "bookend gate: this container {need}, and the Bookend daemon on this node is not \
             answering. It starts when the daemon is back. To switch the gate off, run `touch {}` on the node",
            self.off_switch.display()
        ))
    }
}
