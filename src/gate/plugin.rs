//! The gate's NRI handlers.

use std::path::PathBuf;
use std::time::Duration;

use tokio::sync::{Notify, oneshot};

use super::settings::{Cache, in_background};
use crate::admission::given::SEEN;
use crate::admission::hold;
use crate::admission::policy::Policy;
use crate::clients::nri::{self, Adjustment, Container, Event, Sandbox};
use crate::sidecars::start::hook;

pub(super) struct Gate {
    pub settings: Cache,
    pub off_switch: PathBuf,
    /// Told when containerd has taken this plugin on.
    pub registered: Notify,
}

/// The state folder could be on a disk that stalls. A record that takes longer than `limit` to read counts as absent.
async fn held_mains(policy: &Policy, pod: &Sandbox, limit: Duration) -> Vec<String> {
    let Some(state_folder) = policy.state_folder().map(PathBuf::from) else {
        return Vec::new();
    };
    let uid = pod.uid.clone();
    let (sender, receiver) = oneshot::channel();
    in_background(move || _ = sender.send(hook::held_mains(&state_folder, &uid)));
    match tokio::time::timeout(limit, receiver).await {
        Ok(Ok(mains)) => mains,
        _ => Vec::new(),
    }
}

impl nri::Plugin for Gate {
    const NAME: &str = crate::host::gate_folder::PLUGIN_NAME;
    const INDEX: &str = "99";
    const EVENTS: &[Event] = &[];
    const VALIDATES: bool = true;

    fn synchronized(&self, _: &str, _: Vec<Sandbox>, _: Vec<Container>) {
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
