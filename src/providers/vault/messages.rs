//! What the core gives the worker to do for Vault, and all that the worker can ask in return.
//!
//! No request names a pod, or a path on the host. `root::permit` says which of them a pod's plan allows.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::setup::{Setup, Step};
use super::template::Bytes;
use crate::providers::keep::Progress;
use crate::providers::questions::Answer;

#[derive(Deserialize, Serialize)]
pub(super) enum Work {
    Keep {
        setup: Box<Setup>,
        /// Whether any container waits for the files, and so would be refused over a bad template.
        is_awaited: bool,
    },
    /// Revoke an ended pod's token.
    Revoke(Box<Setup>),
    /// Find out whether the operator's server can be used.
    Check,
}

/// Each path is one that the pod's containers or its agent would see.
#[derive(Deserialize, Serialize)]
pub(crate) enum Request {
    Session(SessionRequest),

    /// Gives `Bytes`. The Secrets and ConfigMaps that this reads serve further reads, until `ForgetObjects`.
    ReadView(String),
    ForgetObjects,
    /// Gives the value of `HOST_IP` or `POD_IP`.
    Address(String),
    /// Whether the volume was mounted anew, and nothing has been written to it since.
    IsVolumeEmpty,
    /// Each list is written in order, up to its first failure. Gives an `Option<WriteFailure>` for each.
    Write(Vec<Vec<FileWrite>>),
    /// Whether the app has removed one of these files.
    AnyIsGone(Vec<String>),
    /// A socket that listens at this port of the pod's loopback.
    Listen(u16),
    Step(Step),

    /// Sets or withdraws the variables of this container's next start.
    Answer(String, Option<Answer>),
    /// Puts the certificates of `vault.caFile` where the pod's containers mount them.
    CopyAuthority,

    /// How `Work::Revoke` or `Work::Check` has ended. An empty text means that there was nothing to do.
    Done(Result<String, String>),
}

/// What a session for files and one for variables both need.
#[derive(Deserialize, Serialize)]
pub(crate) enum SessionRequest {
    Report(Progress),
    Load(Record),
    Save(Record, Box<RawValue>),
    /// Fails if a record could not be stored.
    CheckSaved,
    /// The record is damaged.
    SetAside(Record),
    /// A token of the pod's ServiceAccount, for this audience.
    Token(String),
    /// Gives `Observed`.
    Containers,
    /// Runs the renderer on this `Job`. Gives its `Output`, or the limit that it went over.
    Render(Box<RawValue>),
}

/// The worker's records in a pod's folder.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub(crate) enum Record {
    Session,
    /// The files that the pod's setup was last completed with. A restart then needs no API server.
    View,
    /// The id of the sandbox that files which are rendered once are for.
    Sandbox,
    VariablesSession,
    /// It is there once the pod's first references have been fetched, so that a restart repeats no write.
    VariablesFetched,
}

impl Record {
    pub(crate) const fn name(self) -> &'static str {
        match self {
            Self::Session => "vault-session",
            Self::View => "vault-view",
            Self::Sandbox => "vault-sandbox",
            Self::VariablesSession => "vault-env-session",
            Self::VariablesFetched => "vault-env-fetched",
        }
    }
}

#[derive(Deserialize, Serialize)]
pub(crate) struct FileWrite {
    pub path: String,
    pub content: Bytes,
    /// Without one, the file keeps the mode that it has.
    pub mode: Option<u32>,
    pub owner: (u32, u32),
    /// Whether its last content is kept beside it.
    pub has_backup: bool,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct WriteFailure {
    /// Of the file, in its list.
    pub index: usize,
    pub why: String,
}
