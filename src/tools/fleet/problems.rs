//! What needs attention in one node's answer. Pure.

use super::summary::Summary;
use crate::model::checkup::{CheckResult, Grade};
use crate::model::config::Mode;
use crate::model::rehearsal::Rehearsal;
use crate::model::status::{GateState, PodStatus, Status};
use crate::tools::check::report::{Checked, Outlook};
use crate::tools::explain::evidence::is_in_status;
use crate::tools::explain::verdict::Weight;

pub(super) const NO_DAEMON: &str = "Nodes with no daemon";
pub(super) const NO_ANSWER: &str = "Nodes that did not answer";

pub(super) fn in_status(status: &Status, summary: &mut Summary) {
    let node = &status.node;
    summary.answered += 1;
    *summary.versions.entry(status.version.clone()).or_default() += 1;
    *summary
        .modes
        .entry(format!("{:?}", status.mode).to_lowercase())
        .or_default() += 1;
    *summary
        .gates
        .entry(format!("{:?}", status.gate).to_lowercase())
        .or_default() += 1;

    if let Some(version) = status.running_gates_version() {
        *summary.gate_versions.entry(version.into()).or_default() += 1;
    }

    if status.mode == Mode::Observe {
        for pattern in &status.enforce_namespaces {
            *summary.enforced.entry(pattern.clone()).or_default() += 1;
        }
    }
    let gate = match status.gate {
        GateState::Dead => Some(match &status.gate_aside {
            Some(why) => format!("it stands aside: {why}"),
            None => "it is dead".to_owned(),
        }),
        GateState::Off => Some("it is switched off".to_owned()),
        GateState::Absent | GateState::Running => None,
    };
    let not_connected = (!status.nri.ok).then(|| status.nri.detail.clone());
    let no_api_server = (!status.api_server.ok).then(|| status.api_server.detail.clone());
    for (kind, detail) in [
        (
            "Daemons that are not ready",
            status.not_ready.clone().or(not_connected),
        ),
        ("Daemons with no API server", no_api_server),
        ("Gates that do not guard", gate),
        (
            "Workers that are failing",
            status.worker_problem().map(String::from),
        ),
        (
            "Nodes whose pods are too large for NRI",
            status.registration_problem().cloned(),
        ),
        (
            "Configurations with mistakes",
            status.config_problem.clone(),
        ),
        ("Failed set-ups", status.node_setup_failure.clone()),
    ] {
        if let Some(detail) = detail {
            summary.add(kind, node, detail);
        }
    }
    for pod in &status.pods {
        in_pod(node, pod, summary);
    }
}

/// `newest` is the digest of the cluster's file, if that can be read.
pub(super) fn in_configuration(status: &Status, newest: Option<&str>, summary: &mut Summary) {
    let Some((own, newest)) = status.config_digest.as_deref().zip(newest) else {
        let warning = "whether the newest configuration is in force cannot be known";
        *summary.warnings.entry(warning.into()).or_default() += 1;
        return;
    };
    *summary.with_newest_config.get_or_insert_default() += usize::from(own == newest);
    if own != newest {
        let detail = "kubelet can take 90 s to pass a change on";
        summary.add(
            "Nodes with an older configuration",
            &status.node,
            detail.into(),
        );
    }
}

fn in_pod(node: &str, pod: &PodStatus, summary: &mut Summary) {
    let is_served = pod
        .identity
        .iter()
        .any(|identity| identity.state == "ready" || identity.state == "failing");
    *summary.pods.get_or_insert_default() += 1;
    *summary.served_pods.get_or_insert_default() += usize::from(is_served);
    let is_observed = pod
        .identity
        .iter()
        .any(|identity| identity.state == "observed");
    *summary.observed_pods.get_or_insert_default() += usize::from(is_observed);
    for action in &pod.would {
        *summary.would.entry(action.clone()).or_default() += 1;
    }
    let observed = pod
        .identity
        .iter()
        .filter(|identity| identity.state == "observed");
    for identity in observed {
        let result = identity.rehearsal.as_ref().map_or("none", Rehearsal::label);
        *summary.rehearsals.entry(result.into()).or_default() += 1;
    }
    let mut add = |kind, detail: &str| {
        summary.add(
            kind,
            node,
            format!("{}/{}: {detail}", pod.namespace, pod.name),
        )
    };
    if !pod.bare.is_empty() {
        add("Pods with bare containers", &pod.bare.join(", "));
    }
    if !pod.unstarted_sidecars.is_empty() {
        add(
            "Jobs whose sidecar never started",
            &pod.unstarted_sidecars.join(", "),
        );
    }
    for identity in &pod.identity {
        let (kind, why) = match (identity.state.as_str(), &identity.rehearsal) {
            ("failing", _) => ("Identities or refreshes that are failing", &identity.detail),
            ("refused", _) => ("Pods that are or would be refused", &identity.detail),
            (_, Some(Rehearsal::Failed(why))) => ("Rehearsals that have failed", why),
            _ => continue,
        };
        add(kind, &format!("{}: {why}", identity.provider));
    }
}

pub(super) fn in_observed_workloads(workloads: &[Checked], summary: &mut Summary) {
    let unknown = workloads
        .iter()
        .filter(|workload| workload.verdict == Outlook::Unknown);
    summary.unknown_workloads = Some(unknown.count());
    for workload in workloads {
        let mut findings = workload.findings.iter();
        let fault =
            findings.find(|finding| finding.weight >= Weight::Change && !is_in_status(finding));
        if let Some(fault) = fault {
            let Checked {
                namespace,
                kind,
                name,
                ..
            } = workload;
            let detail = format!("{kind} {namespace}/{name}: {fault}");
            summary.add("Observed workloads that would not work", "cluster", detail);
        }
    }
}

pub(super) fn in_doctors_report(node: &str, report: Vec<CheckResult>, summary: &mut Summary) {
    summary.answered += 1;
    let mut passed = 0;
    for CheckResult {
        check,
        result,
        detail,
    } in report
    {
        match result {
            Grade::Ok => passed += 1,
            Grade::Warn => {
                *summary
                    .warnings
                    .entry(format!("{check}: {detail}"))
                    .or_default() += 1
            }
            Grade::Fail => summary.add(&format!("Failed checks of {check}"), node, detail),
        }
    }
    *summary.passed_checks.get_or_insert_default() += passed;
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn status(node: &str, version: &str, gate: &str, pods: Value) -> Status {
        let link = json!({"ok": true, "detail": ""});
        let status = json!({"version": version, "node": node, "mode": "enforce", "role": "active",
            "nri": link, "apiServer": link, "gate": gate, "pods": pods});
        serde_json::from_value(status).unwrap()
    }

    #[test]
    fn a_thousand_troubled_nodes_fit_one_screen() {
        let failing = json!({"provider": "p", "state": "failing", "detail": "sealed"});
        let pod = json!({"namespace": "n", "name": "a", "uid": "", "identity": [failing], "sidecars": "",
            "bare": ["app"], "unstartedSidecars": ["proxy"]});
        let mut summary = Summary::default();
        in_status(&status("old", "0.1.0", "running", json!([])), &mut summary);
        for number in 0..1000 {
            in_status(
                &status(&format!("n{number}"), "0.2.0", "dead", json!([pod])),
                &mut summary,
            );
        }
        summary.finish();
        let text = summary.to_string();
        assert!(text.lines().count() <= 30 && !summary.is_well(), "{text}");
        for want in [
            "Mixed versions: 1",
            "Gates that do not guard: 1000",
            "Pods with bare containers: 1000",
            "n0  n/a: p: sealed",
            "n0  n/a: proxy",
        ] {
            assert!(text.contains(want), "{want}\n{text}");
        }
    }

    #[test]
    fn an_observed_pod_whose_store_is_untried_is_not_called_fine() {
        let observed = json!({"provider": "p", "state": "observed", "detail": ""});
        let pod = json!({"namespace": "n", "name": "a", "uid": "", "identity": [observed], "sidecars": "",
            "bare": [], "would": ["inject", "stop"]});
        let mut summary = Summary::default();
        in_status(&status("a", "0.2.0", "running", json!([pod])), &mut summary);
        let text = summary.to_string();
        assert!(
            text.contains("Observed: Bookend would inject in 1 pods, stop in 1"),
            "{text}"
        );
        assert!(
            text.contains("1 identities or secret stores have not been tried"),
            "{text}"
        );
        assert!(!text.contains("Nothing needs attention."), "{text}");
    }

    #[test]
    fn a_node_has_the_newest_configuration_only_if_it_says_so() {
        for (own, want) in [
            (Some("new"), "Config:   the newest on 1"),
            (Some("old"), "Nodes with an older configuration: 1"),
            (None, "not all is known"),
        ] {
            let status = Status {
                config_digest: own.map(String::from),
                ..status("a", "0.2.0", "running", json!([]))
            };
            let mut summary = Summary::default();
            in_configuration(&status, Some("new"), &mut summary);
            let text = summary.to_string();
            assert!(text.contains(want), "{text}");
            assert_eq!(text.contains("Nothing needs attention"), own == Some("new"));
        }
    }

    #[test]
    fn a_doctors_warning_shows_once_and_fails_nothing() {
        let mut summary = Summary::default();
        for node in ["a", "b"] {
            let report = json!([{"check": "version", "result": "warn", "detail": "too new"}]);
            in_doctors_report(node, serde_json::from_value(report).unwrap(), &mut summary);
        }
        let text = summary.to_string();
        assert!(text.contains("Warning:  version: too new (on 2)"), "{text}");
        assert!(summary.is_well());
    }

    #[test]
    fn only_a_doctors_failures_show() {
        let mut summary = Summary::default();
        in_doctors_report(
            "a",
            crate::model::checkup::from_first_release(
                "ok    NRI: on\nFAIL  tmpfs: it is full: free some\n",
            ),
            &mut summary,
        );
        let text = summary.to_string();
        assert!(
            text.contains("Failed checks of tmpfs: 1\n  a  it is full: free some")
                && !text.contains("NRI"),
            "{text}"
        );
    }
}
