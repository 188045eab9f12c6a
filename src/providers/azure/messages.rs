//! All that the worker can ask of the core for a pod's metadata endpoint. None has a value, so the plan alone decides.

use serde::{Deserialize, Serialize};

use crate::model::config::Address;

#[derive(Deserialize, Serialize)]
pub(super) enum Request {
    /// A socket that listens where the pod's calls to the metadata address arrive.
    Listen,
    /// The content of the pod's token file.
    Assertion,
    /// A connection to the real metadata service, from inside the pod.
    Connect,
}

/// How the node reaches the proxy of identity bindings.
#[derive(Deserialize, Serialize)]
pub(crate) struct BindingProxy {
    pub address: Address,
    /// PEM certificates.
    pub authority: String,
}
