//! All that the worker can ask of the core for a pod's metadata endpoint. None has a value, so the plan alone decides.

use serde::{Deserialize, Serialize};

#[derive(Deserialize, Serialize)]
pub(super) enum Request {
    /// A socket that listens where the pod's calls to the metadata address arrive.
    Listen,
    /// The content of the pod's token file.
    Assertion,
    /// A connection to the real metadata service, from inside the pod.
    Connect,
}
