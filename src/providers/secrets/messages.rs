//! All that the worker can ask of the core for a pod's cloud secrets. No request names a pod, an audience or a path.

use serde::{Deserialize, Serialize};

use crate::providers::questions::Answer;

#[derive(Deserialize, Serialize)]
pub(super) enum Request {
    Login(LoginRequest),
    /// What fails, if anything does.
    Report(Option<String>),

    /// Sets or withdraws the variables of this container's next start.
    Answer(String, Option<Answer>),
    /// Gives `Observed`.
    Containers,

    /// Gives, by its name, when each file that is in place was last read from its cloud.
    Refreshed,
    /// Files' names, with their contents in base64. Gives an `Option<String>` for each, which says why it is not written.
    Write(Vec<(String, String)>),
}

#[derive(Deserialize, Serialize)]
pub(super) enum LoginRequest {
    /// A token of the pod's ServiceAccount, for the audience that its plan has for this cloud.
    AwsToken,
    AzureToken,
    /// Gives `BindingProxy`.
    BindingProxy,
}
