//! What the daemon's view of a running pod adds to that pod's findings, and which unknowns it settles. Pure.

use super::report::Explained;
use super::verdict::{Finding, Proof, Verdict, Weight};
use crate::model::pod::Pod;
use crate::model::rehearsal::Rehearsal;
use crate::model::status::{Identity, PodStatus};

const FAILING: &str = "an identity or a secret that fails on its node";
const BARE: &str = "a container that has started without its identity";
const NOT_KEPT: &str = "sidecars that are not kept alive";

/// Whether `bookend status` shows the same by itself.
pub(crate) fn is_in_status(finding: &Finding) -> bool {
    [FAILING, BARE].contains(&finding.cause.as_str())
}

/// Gives what the pod proves, which also holds for its template.
pub(crate) fn weigh(explained: &mut Explained, pod: &Pod, view: &PodStatus) -> Vec<Proof> {
    let is_delivered = is_delivered(explained, pod, view);
    let proofs = [
        is_delivered.then_some(explained.delivery),
        view.released.then_some(Proof::Release),
        view.kept_alive.map(|_| Proof::Init),
    ];
    let proofs = Vec::from_iter(proofs.into_iter().flatten());
    let found = findings(explained, view);
    explained
        .findings
        .retain(|finding| !proofs.contains(&finding.proof));
    explained.findings.extend(found);
    explained.verdict = Verdict::of(&explained.findings);
    proofs
}

fn is_delivered(explained: &Explained, pod: &Pod, view: &PodStatus) -> bool {
    // A provider of variables is ready before it has been asked for any.
    let statuses = &pod.status.container_statuses;
    let have_all_started =
        !statuses.is_empty() && statuses.iter().all(|status| status.state.waiting.is_none());
    let is_proven = |identity: &Identity| match identity.state.as_str() {
        "ready" => have_all_started && view.bare.is_empty(),
        _ => identity.rehearsal == Some(Rehearsal::Passed),
    };
    let all = explained.containers.iter().flat_map(|role| &role.identity);
    let mut needed = all.filter(|gets| gets.injected);
    needed.all(|gets| {
        let mut identities = view.identity.iter();
        identities.any(|identity| identity.provider == gets.provider && is_proven(identity))
    })
}

fn findings(explained: &Explained, view: &PodStatus) -> Vec<Finding> {
    let of_identities = view.identity.iter();
    let mut found = Vec::from_iter(of_identities.filter_map(|each| of_identity(explained, each)));
    if !view.bare.is_empty() {
        let names = view.bare.join(", ");
        let detail = format!("{names} started without its identity; delete the pod");
        found.push(Finding::new(Weight::Change, BARE, detail));
    }
    if view.kept_alive == Some(false) {
        let detail = view.keep_alive.clone().unwrap_or_default();
        found.push(Finding::new(Weight::Change, NOT_KEPT, detail));
    }
    found
}

fn of_identity(explained: &Explained, identity: &Identity) -> Option<Finding> {
    let provider = &identity.provider;
    let failure = |why| Finding::new(Weight::Change, FAILING, format!("{provider}: {why}"));
    match (identity.state.as_str(), &identity.rehearsal) {
        ("failing", _) => Some(failure(&identity.detail)),
        ("refused", _) if explained.refused.is_empty() => Some(failure(&identity.detail)),
        (_, Some(Rehearsal::Failed(why))) => Some(failure(why)),
        (_, Some(Rehearsal::Unknown(why))) => {
            let cause = "a secret that a rehearsal cannot try";
            let how = "a pod that starts under `enforce`, with no webhook, settles it";
            Some(
                Finding::unknown(cause, format!("{provider}: {why}"), how)
                    .shown_by(explained.delivery),
            )
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::object::Objects;
    use crate::model::pod::ServiceAccount;
    use crate::model::pod::tests::from_yaml;
    use crate::tools::explain::Explainer;
    use crate::tools::explain::manifests::Workload;

    const SECRET: &str = "vault.hashicorp.com/agent-inject: 'true', vault.hashicorp.com/role: ";

    fn explained(annotations: &str, state: &str) -> (Explained, Pod) {
        let pod: Pod = from_yaml(&format!(
            "{{metadata: {{annotations: {{{annotations}}}}}, spec: {{containers: [{{name: app}}, {{name: istio-proxy}}]}},
              status: {{containerStatuses: [{{name: app, state: {{{state}}}}}]}}}}"
        ));
        let account = ServiceAccount::default();
        let workload = Workload::of_pod(pod.clone());
        (
            Explainer::new(None).explain(&workload, Some(&account), &Objects::new()),
            pod,
        )
    }

    fn verdict(annotations: &str, state: &str, identity: &str, more: &str) -> Verdict {
        let (mut explained, pod) = explained(annotations, state);
        let view = from_yaml(&format!(
            "{{namespace: n, name: p, uid: u, sidecars: s, identity: [{{provider: vault, detail: d, {identity}}}], {more}}}"
        ));
        weigh(&mut explained, &pod, &view);
        explained.verdict
    }

    #[test]
    fn a_store_is_proven_only_by_a_delivery_or_by_a_rehearsal_that_has_passed() {
        let rehearsed = |result| format!("state: observed, rehearsal: {{result: {result}}}");
        for (state, identity, bare, want) in [
            ("", "state: ready", "", Verdict::Works),
            ("", "state: ready", "app", Verdict::Broken),
            ("waiting: {}", "state: ready", "", Verdict::Unknown),
            ("", "state: preparing", "", Verdict::Unknown),
            ("", "state: none", "", Verdict::Unknown),
            ("", "state: failing", "", Verdict::Broken),
            ("", "state: refused", "", Verdict::Broken),
            ("", "state: observed", "", Verdict::Unknown),
            ("", &rehearsed("running"), "", Verdict::Unknown),
            ("", &rehearsed("unknown, detail: d"), "", Verdict::Unknown),
            ("", &rehearsed("failed, detail: d"), "", Verdict::Broken),
            ("", &rehearsed("passed"), "", Verdict::Works),
        ] {
            let got = verdict(
                &format!("{SECRET}r"),
                state,
                identity,
                &format!("bare: [{bare}]"),
            );
            assert_eq!(got, want, "{state} {identity} {bare}");
        }
    }

    #[test]
    fn a_daemons_answer_settles_only_what_it_says() {
        let kept = "bookend.dev/keep-sidecars-alive: 'true'";
        let held = "bookend.dev/wait-for-sidecars: 'true'";
        for (annotations, more, want) in [
            (kept, "keptAlive: true", Verdict::Works),
            (kept, "keptAlive: false", Verdict::Broken),
            (kept, "released: true", Verdict::Unknown),
            (held, "released: true", Verdict::Works),
            (held, "keptAlive: true", Verdict::Unknown),
        ] {
            let got = verdict(annotations, "", "state: none", &format!("bare: [], {more}"));
            assert_eq!(got, want, "{annotations} {more}");
        }
    }

    #[test]
    fn a_pod_does_not_vouch_for_a_template_with_another_role() {
        let delivery = |role| explained(&format!("{SECRET}{role}"), "").0.delivery;
        assert_eq!(delivery("old"), delivery("old"));
        assert_ne!(delivery("old"), delivery("new"));
    }
}
