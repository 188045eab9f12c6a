//! What crosses the wall, besides each provider's own requests. Both sides are one build, so none of this is a stored format.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::model::config;
use crate::model::pod::Pod;
use crate::model::rehearsal::Rehearsal;
use crate::providers::questions::Notice;

/// How often the worker sends a sign of life.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(5);

#[derive(Deserialize, Serialize)]
pub(super) enum FromWorker<R> {
    /// It has taken up the link.
    Begun,
    /// A request that gets no reply.
    Tell(R),
    Ask(u64, R),
    /// The result of a rehearsal, which ends its link.
    Rehearsed(Rehearsal),
}

#[derive(Deserialize, Serialize)]
pub(super) enum FromCore<N> {
    News(N),
    Reply(u64, Result<Box<RawValue>, String>),
}

/// On a pod's link.
#[derive(Deserialize, Serialize)]
pub(super) enum PodNews {
    Begin(Box<Begin>),
    /// The id of the pod's new sandbox.
    Sandbox(String),
    Notice(Notice),
}

/// The first message on a pod's link.
#[derive(Deserialize, Serialize)]
pub(super) struct Begin {
    pub provider: String,
    pub pod: Pod,
    pub sandbox: Option<String>,
    pub is_rehearsal: bool,
    /// What to do, in the provider's own type.
    pub work: Box<RawValue>,
}

/// On the node's link.
#[derive(Deserialize, Serialize)]
pub(super) enum NodeNews {
    Settings(Box<Settings>),
    /// It brings the socket of a pod's link.
    Link,
}

/// The parts of the configuration that the worker needs.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub(super) struct Settings {
    pub vault: config::Vault,
    pub azure_ca_file: Option<PathBuf>,
    pub aws_ca_file: Option<PathBuf>,
    /// The contents of the files that those name, or why each cannot be read.
    pub files: BTreeMap<PathBuf, Result<Vec<u8>, String>>,
}

#[derive(Deserialize, Serialize)]
pub(super) enum NodeRequest {
    LookUp(String),
    Heartbeat(Heartbeat),
}

/// The counts are of what has happened since the last one.
#[derive(Deserialize, Serialize)]
pub(super) struct Heartbeat {
    pub budgets_reached: BTreeMap<String, u64>,
    pub panics: u64,
    pub heap_bytes: Option<usize>,
}
