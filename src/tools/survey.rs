//! Reads a cluster's nodes and its audience rules, as far as the user may.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kube::api::ListParams;
use serde::Deserialize;

use super::explain::surroundings::{AudienceRule, Node, Surroundings};
use super::installation::Installation;
use crate::clients::api::{AUDIENCE_VERB, is_forbidden};
use crate::clients::operator::{Collection, Operator};
use crate::model::pod::Meta;

/// The fields of a node, a ClusterRole or a ClusterRoleBinding that matter here.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Object {
    metadata: Meta,
    rules: Option<Vec<Rule>>,
    role_ref: Named,
    subjects: Option<Vec<Named>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Named {
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Rule {
    verbs: BTreeSet<String>,
    resources: BTreeSet<String>,
    resource_names: BTreeSet<String>,
}

pub(super) async fn surroundings(installation: Installation<'_>) -> Result<Surroundings> {
    Ok(Surroundings {
        nodes: nodes(installation).await?,
        audience_rules: audience_rules(installation.operator).await?,
    })
}

/// As much of them as matters to a pod on this node.
pub(super) async fn surroundings_of_node(
    installation: Installation<'_>,
    name: &str,
) -> Result<Surroundings> {
    let operator = installation.operator;
    let node: Option<Object> = operator
        .get_if_allowed(Collection::core("nodes", None), name)
        .await?;
    let has_daemon = match installation.daemons(Some(name)).await {
        Err(error) if is_forbidden(&error) => None,
        daemons => match daemons?.is_empty() {
            true => installation.config().await?.map(|_| false),
            false => Some(true),
        },
    };
    let node = node.map(|Object { metadata, .. }| {
        let labels = metadata.labels;
        (metadata.name, Node { labels, has_daemon })
    });
    Ok(Surroundings {
        nodes: node.into_iter().collect(),
        audience_rules: audience_rules(operator).await?,
    })
}

async fn list(operator: &Operator, version: &str, resource: &str) -> Result<Option<Vec<Object>>> {
    let collection = Collection {
        version,
        resource,
        namespace: None,
    };
    operator
        .list(collection, ListParams::default())
        .all_if_allowed()
        .await
}

async fn nodes(installation: Installation<'_>) -> Result<BTreeMap<String, Node>> {
    let with_daemon = match installation.daemons(None).await {
        Err(error) if is_forbidden(&error) => BTreeSet::new(),
        daemons => daemons?.into_iter().map(|daemon| daemon.node).collect(),
    };
    let node = |Object { metadata, .. }| {
        let has_daemon = (!with_daemon.is_empty()).then(|| with_daemon.contains(&metadata.name));
        (
            metadata.name,
            Node {
                labels: metadata.labels,
                has_daemon,
            },
        )
    };
    let nodes = list(installation.operator, "v1", "nodes").await?;
    Ok(nodes.into_iter().flatten().map(node).collect())
}

async fn audience_rules(operator: &Operator) -> Result<Option<Vec<AudienceRule>>> {
    const RBAC: &str = "rbac.authorization.k8s.io/v1";
    let bindings = list(operator, RBAC, "clusterrolebindings").await?;
    let Some((bindings, roles)) = bindings.zip(list(operator, RBAC, "clusterroles").await?) else {
        return Ok(None);
    };
    let is_for_nodes = |binding: &Object| {
        binding
            .subjects
            .iter()
            .flatten()
            .any(|subject| subject.name == "system:nodes")
    };
    let bound = BTreeSet::from_iter(
        bindings
            .into_iter()
            .filter(is_for_nodes)
            .map(|binding| binding.role_ref.name),
    );
    let of_nodes = roles
        .into_iter()
        .filter(|role| bound.contains(&role.metadata.name));
    let rules = of_nodes.filter_map(|role| role.rules).flatten();
    let for_audiences = rules
        .filter(|rule| rule.verbs.contains(AUDIENCE_VERB))
        .map(|rule| AudienceRule {
            audiences: rule.resources,
            accounts: rule.resource_names,
        });
    Ok(Some(for_audiences.collect()))
}
