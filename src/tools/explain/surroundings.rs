//! What a cluster tells of where Bookend runs, and of the audiences that its nodes may ask for. Pure.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::nodes::{excluded_kind, unservable_kind};
use crate::model::pod::{NodeTerm, Pairs, Pod};

/// `explain` knows nothing of this.
#[derive(Default)]
pub(crate) struct Surroundings {
    /// By their names. It is empty if the nodes cannot be listed.
    pub nodes: BTreeMap<String, Node>,
    /// Nothing, if the cluster's roles cannot be read.
    pub audience_rules: Option<Vec<AudienceRule>>,
}

pub(crate) struct Node {
    pub labels: Pairs,
    /// Nothing, if Bookend is on no node or its pods cannot be listed.
    pub has_daemon: Option<bool>,
}

/// One rule of a role that all nodes have.
pub(crate) struct AudienceRule {
    pub audiences: BTreeSet<String>,
    /// With none, it holds for every ServiceAccount.
    pub accounts: BTreeSet<String>,
}

impl AudienceRule {
    pub(super) fn allows(&self, audience: &str, account: &str) -> bool {
        let has_audience = self.audiences.contains(audience) || self.audiences.contains("*");
        has_audience && (self.accounts.is_empty() || self.accounts.contains(account))
    }
}

/// The labels that a node needs to match the term, where that leaves no choice.
fn demands(term: &NodeTerm) -> Pairs {
    let single = term
        .match_expressions
        .iter()
        .filter(|each| each.operator == "In" && each.values.len() == 1);
    single
        .map(|each| (each.key.clone(), each.values.concat()))
        .collect()
}

/// The pod's node has all the labels of one of these.
fn choices(pod: &Pod) -> Vec<Pairs> {
    let mut always = pod.spec.node_selector.clone();
    if let Some(system) = &pod.spec.os {
        always.insert("kubernetes.io/os".into(), system.name.clone());
    }
    let affinity = pod
        .spec
        .affinity
        .iter()
        .map(|affinity| &affinity.node_affinity);
    let terms = affinity.flat_map(|of_nodes| {
        &of_nodes
            .required_during_scheduling_ignored_during_execution
            .node_selector_terms
    });
    let choices =
        Vec::from_iter(terms.map(|term| always.clone().into_iter().chain(demands(term)).collect()));
    if choices.is_empty() {
        vec![always]
    } else {
        choices
    }
}

impl Node {
    /// What it is, if Bookend does not run there.
    fn why_unserved(&self) -> Option<&'static str> {
        match self.has_daemon {
            Some(true) => None,
            Some(false) => {
                unservable_kind(&self.labels).or(Some("a node with no pod of Bookend's"))
            }
            None => unservable_kind(&self.labels).or(excluded_kind(&self.labels)),
        }
    }
}

impl Surroundings {
    /// Where the pod runs or has to run, if Bookend does not run there.
    pub(super) fn unserved_place(&self, pod: &Pod) -> Option<&'static str> {
        if let Some(node) = self.nodes.get(&pod.spec.node_name) {
            return node.why_unserved();
        }
        let places: Option<Vec<_>> = choices(pod)
            .into_iter()
            .map(|labels| self.unserved_with(labels))
            .collect();
        places?.pop()
    }

    fn unserved_with(&self, labels: Pairs) -> Option<&'static str> {
        let has_labels = |node: &&Node| {
            labels
                .iter()
                .all(|(key, value)| node.labels.get(key) == Some(value))
        };
        let places: Option<Vec<_>> = self
            .nodes
            .values()
            .filter(has_labels)
            .map(Node::why_unserved)
            .collect();
        // A pool may have no node just now.
        places?.pop().or_else(|| {
            Node {
                labels,
                has_daemon: None,
            }
            .why_unserved()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pod::tests::from_yaml;

    #[test]
    fn a_pod_is_unserved_only_if_every_node_that_it_may_get_is() {
        let node = |labels, has_daemon| Node {
            labels: from_yaml(labels),
            has_daemon: Some(has_daemon),
        };
        let cluster = Surroundings {
            nodes: [
                (
                    "a".into(),
                    node("{pool: main, eks.amazonaws.com/compute-type: auto}", true),
                ),
                ("b".into(), node("{pool: gpu}", false)),
            ]
            .into(),
            audience_rules: None,
        };
        let terms = |terms: &[&str]| {
            let term = |value| {
                format!("{{matchExpressions: [{{key: type, operator: In, values: [{value}]}}]}}")
            };
            let terms = Vec::from_iter(terms.iter().map(term)).join(", ");
            format!(
                "affinity: {{nodeAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: {{nodeSelectorTerms: [{terms}]}}}}}}"
            )
        };
        let no_daemon = Some("a node with no pod of Bookend's");
        for (spec, alone, in_cluster) in [
            ("", None, None),
            ("os: {name: windows}", Some("Windows"), Some("Windows")),
            (
                "nodeSelector: {eks.amazonaws.com/compute-type: auto}",
                Some("EKS Auto Mode"),
                None,
            ),
            ("nodeSelector: {pool: gpu}", None, no_daemon),
            ("nodeSelector: {pool: empty}", None, None),
            ("nodeName: b", None, no_daemon),
            (
                &terms(&["virtual-kubelet"]),
                Some("a virtual node"),
                Some("a virtual node"),
            ),
            (&terms(&["virtual-kubelet", "real"]), None, None),
        ] {
            let pod = from_yaml(&format!("spec: {{{spec}}}"));
            let found =
                [&Surroundings::default(), &cluster].map(|known| known.unserved_place(&pod));
            assert_eq!(found, [alone, in_cluster], "{spec}");
        }
    }
}
