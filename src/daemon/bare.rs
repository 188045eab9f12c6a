//! Reports containers that started without what they should have had.
//!
//! They are never stopped, since they may be doing well.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;

use anyhow::Result;

use super::containers::Started;
use super::metrics::Metrics;
use super::pods::{Entry, PodState};
use crate::admission::given::Given;
use crate::clients::cri::{self, Cri};
use crate::model::pod::Pod;

const REASON: &str =
    "it started before Bookend could give it one; delete the pod to give it its identity";

/// One container's lack of one identity.
struct Finding {
    container: String,
    provider: String,
    message: &'static str,
}

#[derive(Default)]
struct Findings {
    /// The containers that have come and gone, each with its name, by their ids. Synchronize leaves those out.
    exited: BTreeMap<String, (String, Given)>,
    /// Pairs of a container's id and a provider.
    reported: BTreeSet<(String, String)>,
}

impl Findings {
    /// Gives each finding only once.
    fn new_in(&mut self, state: &PodState, pod: &Pod) -> Vec<Finding> {
        let running = state
            .containers
            .running()
            .map(|container| (container, "running without its identity"));
        let exited = self
            .exited
            .iter()
            .map(|(id, (name, given))| (Started { name, id, given }, "ran without its identity"));
        let mut new = Vec::new();
        for (container, message) in running.chain(exited) {
            for provider in state.lacking(pod, container) {
                if self.reported.insert((container.id.into(), provider.into())) {
                    new.push(Finding {
                        container: container.name.into(),
                        provider: provider.into(),
                        message,
                    });
                }
            }
        }
        new
    }
}

pub(super) async fn report(entry: &Entry, cri: &Cri, metrics: &Metrics) -> Infallible {
    let mut states = entry.state.subscribe();
    let mut findings = Findings::default();
    loop {
        let pod = entry.pod().unwrap_or_default();
        let new = findings.new_in(&states.borrow_and_update(), &pod);
        for Finding {
            container,
            provider,
            message,
        } in new
        {
            tracing::error!(pod = entry.name(), container, %provider, reason = REASON, "{message}");
            metrics.bare(&pod.metadata.namespace, &provider, "missed");
            entry.set_problem(&format!("{provider}: {container} {message}: {REASON}"));
        }
        tokio::select! {
            _ = states.changed() => {}
            () = entry.resynchronized.notified() => {
                findings.exited = exited_containers(cri, &entry.uid).await.unwrap_or_default();
            }
        }
    }
}

async fn exited_containers(cri: &Cri, uid: &str) -> Result<BTreeMap<String, (String, Given)>> {
    let mut exited = BTreeMap::new();
    for (name, run) in cri.observe(uid).await?.runs {
        if matches!(run.state, cri::State::Exited { .. })
            && let Some(annotations) = cri.annotations(&run.id).await?
        {
            let given = Given::of(&annotations);
            exited.insert(run.id, (name, given));
        }
    }
    Ok(exited)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::preparation::Preparation;
    use crate::clients::nri::Container;
    use crate::model::pod::Pairs;
    use crate::model::pod::tests::from_yaml;
    use crate::providers::plan::Plan;

    #[test]
    fn a_container_is_reported_once_though_it_exits_later() {
        let pod = from_yaml("spec: {containers: [{name: app}]}");
        let unseen = Given::of(&Pairs::new());
        let container = Container {
            id: "id".into(),
            name: "app".into(),
            ..Container::default()
        };
        let mut state = PodState::default();
        let mut findings = Findings::default();
        state.containers.note_run(&container, unseen.clone());
        assert!(
            findings.new_in(&state, &pod).is_empty(),
            "there is no plan yet"
        );

        *state.preparation_mut("p") =
            Preparation::provisional(Plan::Refuse("no".into()).into(), Default::default());
        assert_eq!(findings.new_in(&state, &pod).len(), 1);
        findings.exited.insert("id".into(), ("app".into(), unseen));
        assert!(findings.new_in(&state, &pod).is_empty());
    }
}
