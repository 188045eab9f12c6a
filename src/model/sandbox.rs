//! What the runtime tells of a pod's sandbox.

use serde::{Deserialize, Serialize};

/// Where a pod's network is. It is stored, so that a restart serves the pod again without waiting for NRI.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Network {
    pub sandbox: String,
    /// The host's path of the network namespace.
    pub namespace: Option<String>,
    pub runtime_handler: String,
}

/// Whether a runtime's handler or program has the name of one that gives a pod a kernel of its own.
pub(crate) fn is_sandboxed(name: &str) -> bool {
    ["gvisor", "kata", "runsc"]
        .iter()
        .any(|runtime| name.contains(runtime))
}
