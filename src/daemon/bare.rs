//! Reports containers that started without what they should have had. They are never stopped: they may be doing well.

use std::collections::BTreeSet;
use std::convert::Infallible;

use anyhow::Result;

use super::Node;
use super::pods::Handle;
use crate::cri::State;
use crate::gate::policy::SEEN;
use crate::identity::Provider;

pub async fn report(node: &Node, handle: &Handle) -> Infallible {
    let (mut states, mut reported, mut exited) = (handle.state.subscribe(), BTreeSet::new(), Vec::new());
    loop {
        let mut bare = BTreeSet::new();
        {
            let state = states.borrow_and_update();
            let running = state.unseen.iter().map(|(id, name)| (id, name, "running without its identity"));
            for (id, name, message) in
                running.chain(exited.iter().map(|(id, name)| (id, name, "ran without its identity")))
            {
                let lacking = Provider::ALL.into_iter().filter(|provider| state.slot(*provider).owes(name));
                bare.extend(
                    lacking
                        .filter(|provider| reported.insert((id.clone(), *provider)))
                        .map(|p| (name.clone(), p, message)),
                );
            }
        }
        for (container, provider, message) in bare {
            let reason = "it started before Bookend could decide on it; delete the pod to give it its identity";
            tracing::error!(pod = handle.name(), container, %provider, reason, "{message}");
            node.metrics.bare(&handle.pod().unwrap_or_default().metadata.namespace, provider.name(), "missed");
            handle.problem(&format!("{provider}: {container} {message}: {reason}"));
        }
        tokio::select! {
            _ = states.changed() => {}
            () = handle.resynchronized.notified() => exited = Box::pin(exited_unseen(node, handle)).await.unwrap_or_default(),
        }
    }
}

/// The ids and names of containers that came and went without us. Synchronize leaves those out.
async fn exited_unseen(node: &Node, handle: &Handle) -> Result<Vec<(String, String)>> {
    let mut unseen = Vec::new();
    for (name, run) in node.cri.observe(&handle.uid).await?.runs {
        if matches!(run.state, State::Exited { .. }) && node.cri.lacks_annotation(&run.id, SEEN).await? {
            unseen.push((run.id, name));
        }
    }
    Ok(unseen)
}
