//! The daemons' views of their pods. Each node is asked once, and only when one of its pods matters.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use futures_util::{StreamExt, stream};

use super::installation::{Daemon, Installation, NODES_AT_ONCE};
use crate::clients::api::is_forbidden;
use crate::model::status::{PodStatus, Status};

const NOT_ALLOWED: &str = "you may not ask the daemons, so what only they know is left unknown";

#[derive(Default)]
pub(crate) struct Views {
    /// By their nodes.
    unasked: BTreeMap<String, Daemon>,
    /// By the pods' UIDs.
    known: HashMap<String, PodStatus>,
    is_forbidden: bool,
    silent_nodes: usize,
}

impl Views {
    pub(crate) async fn of_cluster(installation: Installation<'_>) -> Result<Self> {
        let mut views = Self::default();
        match installation.daemon_of_each_node().await {
            Err(error) if is_forbidden(&error) => views.is_forbidden = true,
            daemons => views.unasked = daemons?,
        }
        Ok(views)
    }

    pub(super) fn add(&mut self, pods: Vec<PodStatus>) {
        self.known
            .extend(pods.into_iter().map(|view| (view.uid.clone(), view)));
    }

    pub(super) async fn ask(&mut self, installation: Installation<'_>, nodes: Vec<&str>) {
        let daemons = Vec::from_iter(
            nodes
                .into_iter()
                .filter_map(|node| self.unasked.remove(node)),
        );
        let asks = daemons
            .iter()
            .map(|daemon| installation.status::<Status>(daemon));
        let mut answers = stream::iter(asks).buffer_unordered(NODES_AT_ONCE);
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(status) => self.add(status.pods),
                Err(error) if is_forbidden(&error) => {
                    self.is_forbidden = true;
                    return self.unasked.clear();
                }
                Err(_) => self.silent_nodes += 1,
            }
        }
    }

    pub(super) fn take(&mut self, uid: &str) -> Option<PodStatus> {
        self.known.remove(uid)
    }

    /// What could not be asked.
    pub(super) fn note(&self) -> Option<String> {
        match (self.is_forbidden, self.silent_nodes) {
            (true, _) => Some(NOT_ALLOWED.into()),
            (false, 0) => None,
            (false, count) => Some(format!(
                "the daemons of {count} nodes did not answer, so what only they know is left unknown"
            )),
        }
    }
}
