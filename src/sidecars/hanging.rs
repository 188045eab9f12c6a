//! Pods that cannot end because of a sidecar, as the API server shows them. Pure.

use super::catalogue::{self, Kind};
use super::classify::{Roles, UNMARKED};
use super::ending::restarts;
use crate::model::config;
use crate::model::pod::{Container, ContainerStatus, Pod};

/// The main containers that nothing marks, and that look like sidecars. They keep a pod from ending.
pub(crate) fn likely_sidecars<'a>(
    pod: &'a Pod,
    roles: &Roles,
    config: &config::Sidecars,
) -> Vec<&'a str> {
    let members = pod.spec.containers.iter().zip(&roles.members);
    let mains: Vec<_> = members
        .filter(|(_, member)| member.kind == Kind::Main)
        .collect();
    let looks_like_one = |container: &Container| {
        container.name.contains("sidecar")
            || catalogue::recognise(&config.catalogue, pod, container).is_some()
    };
    let likely: Vec<_> = mains
        .iter()
        .filter(|(container, member)| member.reason == UNMARKED && looks_like_one(container))
        .map(|(container, _)| container.name.as_str())
        .collect();
    let can_end = mains.iter().all(|(main, _)| !restarts(pod, main, 0));
    if can_end && likely.len() < mains.len() {
        likely
    } else {
        Vec::new()
    }
}

/// A pod whose work is done.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Hang {
    /// When the last main container finished, as Kubernetes writes it.
    pub since: String,
    pub running: Vec<String>,
    /// Bookend cannot stop these, since there is nothing to stop.
    pub not_started: Vec<String>,
}

/// `likely` are mains that count as sidecars here.
pub(crate) fn hang(
    pod: &Pod,
    statuses: &[ContainerStatus],
    roles: &Roles,
    likely: &[&str],
) -> Option<Hang> {
    let mut hang = Hang::default();
    let mut has_main = false;
    for (container, member) in pod.spec.containers.iter().zip(&roles.members) {
        let name = &container.name;
        let state = &statuses.iter().find(|status| status.name == *name)?.state;
        if member.kind == Kind::Main && !likely.contains(&name.as_str()) {
            let end = state
                .terminated
                .as_ref()
                .filter(|end| !restarts(pod, container, end.exit_code))?;
            hang.since = hang.since.max(end.finished_at.clone());
            has_main = true;
        } else if member.kind != Kind::Ignored && state.terminated.is_none() {
            let list = if state.waiting.is_some() {
                &mut hang.not_started
            } else {
                &mut hang.running
            };
            list.push(name.clone());
        }
    }
    let has_sidecar_left = !hang.running.is_empty() || !hang.not_started.is_empty();
    (has_main && has_sidecar_left && pod.metadata.deletion_timestamp.is_none()).then_some(hang)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pod::tests::from_yaml;
    use crate::sidecars::classify::classify;

    #[test]
    fn a_pod_hangs_when_its_work_is_done_for_good_and_a_sidecar_is_not() {
        let done = "terminated: {exitCode: 0}";
        for (policy, main, (sidecar, state), want) in [
            ("Never", done, ("istio-proxy", ""), Some((1, 0))),
            ("Never", done, ("istio-proxy", "waiting: {}"), Some((0, 1))),
            ("Never", done, ("fluentd", ""), Some((1, 0))),
            ("Never", done, ("worker", ""), None),
            ("Never", done, ("istio-proxy", done), None),
            ("Never", "", ("istio-proxy", ""), None),
            (
                "OnFailure",
                "terminated: {exitCode: 1}",
                ("istio-proxy", ""),
                None,
            ),
            ("Always", done, ("fluentd", ""), None),
        ] {
            let pod: Pod = from_yaml(&format!(
                "spec: {{restartPolicy: {policy}, containers: [{{name: app}}, {{name: {sidecar}}}]}}
status: {{containerStatuses: [{{name: app, state: {{{main}}}}}, {{name: {sidecar}, state: {{{state}}}}}]}}"
            ));
            let config = config::Sidecars::default();
            let roles = classify(&pod, &config);
            let likely = likely_sidecars(&pod, &roles, &config);
            let found = hang(&pod, &pod.status.container_statuses, &roles, &likely);
            let counts = found.map(|hang| (hang.running.len(), hang.not_started.len()));
            assert_eq!(counts, want, "{policy} {main} {sidecar} {state}");
        }
    }
}
