//! What the runtime tells of a pod's containers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::time::Moment;

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub enum State {
    Created,
    Running { since: Moment },
    Exited { code: i32, at: Moment },
    Unknown,
}

/// The latest run of one of a pod's containers.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct Run {
    pub id: String,
    pub sandbox: String,
    pub state: State,
}

/// What the runtime knows of one pod.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub struct Observed {
    /// The newest sandbox, if it is ready.
    pub sandbox: Option<String>,
    /// By container name, from any of the pod's sandboxes.
    pub runs: BTreeMap<String, Run>,
}

impl Run {
    fn id_if_running(&self) -> Option<&str> {
        matches!(self.state, State::Running { .. }).then_some(&self.id)
    }
}

impl Observed {
    pub(crate) fn running_id(&self, container: &str) -> Option<&str> {
        self.runs.get(container)?.id_if_running()
    }

    pub(crate) fn running_ids(&self) -> impl Iterator<Item = &str> {
        self.runs.values().filter_map(Run::id_if_running)
    }
}
