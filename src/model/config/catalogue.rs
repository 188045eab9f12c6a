//! An entry of the sidecar catalogue, as the configuration and the built-in catalogue write it.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::Span;
use crate::model::check::Check;
use crate::model::yaml;

pub(crate) static BUILT_IN: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    let document = yaml::read(include_bytes!("catalogue.yaml"))
        .ok()
        .and_then(|mut documents| documents.pop());
    document
        .and_then(|d| serde_json::from_value(d.value).ok())
        .expect("the built-in catalogue is covered by a test")
});

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Waited for, and never stopped.
    Main,
    /// Stopped after the mains.
    #[default]
    Sidecar,
    /// Neither waited for nor stopped.
    Ignored,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(
    default,
    deny_unknown_fields,
    rename_all = "camelCase",
    expecting = "a catalogue entry"
)]
pub struct Entry {
    /// An operator's entry replaces the built-in one of the same name.
    pub name: String,
    /// Patterns for the container's name. Without any, `name` is the pattern.
    pub containers: Vec<String>,
    /// Patterns for the end of an image's name, without its tag. They match under any name, and with no marker.
    pub images: Vec<String>,
    /// Patterns for the file name of the image's own program, besides `name` and the last part of the image's name.
    pub programs: Vec<String>,
    /// The program could be a pod's own work. Its container counts as a sidecar only if its name says so.
    pub may_be_main: bool,
    /// `KEY` or `KEY=VALUE`, of a label or an annotation. If there are any, the pod must have one of them.
    pub markers: Vec<String>,
    /// The container's name also has to end with the last part of the marker's key, as `csql-team-db` does for
    /// `example.com/db`. It keeps a wide pattern from matching the pod's own containers.
    pub named_after_marker: bool,
    /// `main` and `ignored` are pinned: no annotation changes them.
    pub role: Kind,
    pub delay: Option<Span>,
    pub timeout: Option<Span>,
    /// Lower numbers are stopped first, and equal ones together.
    pub order: Option<u8>,
    /// It exits 0 on its stop signal, so it is safe to stop where it cannot be traced.
    pub exits_zero: bool,
    /// How to tell that it is ready, if it has no probe of its own.
    pub ready: Option<Check>,
    /// Its probes may wait for the app, so `ready` counts although it has one.
    pub probe_waits_for_app: bool,
    /// Matches nothing. This is how to take a built-in entry away.
    pub disabled: bool,
}
