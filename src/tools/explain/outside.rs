//! Findings about what a pod needs from outside itself: a node with Bookend, its audiences, and its secret stores.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::Planned;
use super::mistakes::Vocabulary;
use super::surroundings::Surroundings;
use super::verdict::{Finding, Owner, Proof, Weight};
use crate::model::pod::{LOG_STATUS, Pod};
use crate::model::text;

/// For a pod that uses Bookend.
pub(super) fn placement(pod: &Pod, surroundings: &Surroundings) -> Option<Finding> {
    let place = surroundings.unserved_place(pod)?;
    let detail = format!("it runs on {place}, where Bookend does not, so it gets none of this");
    Some(
        Finding::new(Weight::Stay, "a node where Bookend does not run", detail)
            .owned_by(Owner::Platform),
    )
}

/// `from_chart` are the audiences that the chart allows by itself, with this configuration.
pub(super) fn audiences(
    pod: &Pod,
    plans: &[Planned<'_>],
    from_chart: &[String],
    surroundings: &Surroundings,
    delivery: Proof,
) -> Vec<Finding> {
    const CAUSE: &str = "an audience that the nodes may not ask for";
    const REMEDY: &str = "add it to the chart's rbac.extraAudiences";
    let finding = |audience: String| {
        let quoted = text::quote(&audience);
        let is_allowed = match surroundings.audience_rules.as_deref() {
            None if !from_chart.contains(&audience) => {
                let detail = format!("whether the nodes may ask for the audience {quoted}");
                let how = format!("`bookend check` reads their roles; if they may not, {REMEDY}");
                return Some(Finding::unknown(CAUSE, detail, how).shown_by(delivery));
            }
            // With no rule at all, the chart is yet to be installed.
            None | Some([]) => from_chart.contains(&audience),
            Some(rules) => rules
                .iter()
                .any(|rule| rule.allows(&audience, pod.account_name())),
        };
        let detail = format!(
            "the nodes may not ask for the audience {quoted} for this ServiceAccount; {REMEDY}"
        );
        (!is_allowed).then(|| Finding::new(Weight::Change, CAUSE, detail))
    };
    let findings = needed_audiences(pod, plans).into_iter().filter_map(finding);
    findings
        .map(|finding| finding.owned_by(Owner::Platform))
        .collect()
}

/// A node needs no rule for the API server's own audience, or for one that is in the pod's spec.
fn needed_audiences(pod: &Pod, plans: &[Planned<'_>]) -> BTreeSet<String> {
    let mut needed = BTreeSet::new();
    for Planned { provider, plan, .. } in plans {
        if let Some(grant) = plan.grant() {
            needed.extend(grant.token.iter().map(|token| token.audience.clone()));
            needed.extend(provider.describe(grant).login_audiences);
        }
    }
    let sources = pod
        .spec
        .volumes
        .iter()
        .flat_map(|volume| &volume.projected.sources);
    for token in sources.filter_map(|source| source.service_account_token.as_ref()) {
        needed.remove(&token.audience);
    }
    needed.remove("");
    needed
}

/// Of what a template's pods have in common with it. A plan has its pod's name, and another webhook may add a container.
pub(super) fn delivery(pod: &Pod, plans: &[Planned<'_>], vocabulary: &Vocabulary) -> Proof {
    let mut digest = DefaultHasher::new();
    pod.account_name().hash(&mut digest);
    for grant in plans.iter().filter_map(|planned| planned.plan.grant()) {
        let injections = grant.containers.values();
        BTreeSet::from_iter(injections.flat_map(|given| &given.env)).hash(&mut digest);
    }
    for (key, value) in &pod.metadata.annotations {
        if key != LOG_STATUS && vocabulary.pattern_of(key).is_some() {
            (key, value).hash(&mut digest);
        }
    }
    Proof::Delivery(digest.finish())
}

pub(super) fn stores(plans: &[Planned<'_>], delivery: Proof) -> Vec<Finding> {
    let stores = plans
        .iter()
        .filter_map(|planned| planned.provider.describe(planned.plan.grant()?).store);
    let finding = |store| {
        let detail = format!("whether {store} lets the pod read its secrets from its node");
        let how = "with `rehearse: true` or under `enforce`, `bookend check` and `bookend why` ask the daemon of one of its pods";
        Finding::unknown(
            "a secret store that has not been tried from a node",
            detail,
            how,
        )
        .shown_by(delivery)
    };
    BTreeSet::from_iter(stores)
        .into_iter()
        .map(finding)
        .collect()
}

/// The variables that a provider's SDKs need, and that a container gets from neither Bookend nor its `env`.
pub(super) fn missing_variables(
    pod: &Pod,
    planned: &Planned<'_>,
    has_config: bool,
) -> Vec<Finding> {
    let Some(grant) = planned.plan.grant() else {
        return Vec::new();
    };
    let finding = |name: &&str| {
        let lacking = pod.all_containers().find(|container| {
            let injection = grant.containers.get(&container.name);
            let lacks = injection.is_some_and(|given| given.env.iter().all(|(set, _)| set != name));
            lacks && !container.sets(name)
        })?;
        let detail = format!("{} gets no {name}", lacking.name);
        let how =
            "unless the app has that from its code or from envFrom, annotate the ServiceAccount";
        Some(Finding::unknown(
            "an identity that names no client or tenant",
            detail,
            how,
        ))
    };
    let needed = planned.provider.needed_variables(has_config);
    needed.iter().filter_map(finding).collect()
}
