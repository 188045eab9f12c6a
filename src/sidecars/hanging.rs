//! Pods that cannot end because of a sidecar, as the API server shows them. Pure.

use super::catalogue::Kind;
use super::classify::{Roles, UNMARKED, made_by_argo};
use super::ending::restarts;
use crate::model::pod::{Container, ContainerStatus, Pod};

/// The containers that are mains only for want of a mark, if a pod that can end has several.
///
/// Argo ends its own containers.
pub(crate) fn doubtful_mains<'a>(pod: &'a Pod, roles: &Roles) -> Vec<&'a Container> {
    let members = pod.spec.containers.iter().zip(&roles.members);
    let mains = Vec::from_iter(members.filter(|(_, member)| member.kind == Kind::Main));
    let can_end = mains.iter().all(|(main, _)| !restarts(pod, main, 0));
    let unmarked = mains
        .iter()
        .filter(|(main, member)| member.reason == UNMARKED && !made_by_argo(main));
    let unmarked = Vec::from_iter(unmarked.map(|(main, _)| *main));
    if can_end && unmarked.len() > 1 {
        unmarked
    } else {
        Vec::new()
    }
}

/// Those of the doubtful mains that go on after another has ended. They may be sidecars, or be at work.
pub(crate) fn left_running<'a>(pod: &'a Pod, roles: &Roles) -> Vec<&'a str> {
    let has_ended = |name: &&str| {
        let mut statuses = pod.status.container_statuses.iter();
        statuses.any(|status| status.name == *name && status.state.terminated.is_some())
    };
    let doubtful = doubtful_mains(pod, roles).into_iter();
    let (ended, running): (Vec<_>, Vec<_>) =
        doubtful.map(|main| main.name.as_str()).partition(has_ended);
    if ended.is_empty() {
        Vec::new()
    } else {
        running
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

/// Kubelet's reason why a container does not start, if it is a failure and not only a matter of time.
pub(crate) fn failure_to_start<'a>(statuses: &'a [ContainerStatus], name: &str) -> Option<&'a str> {
    const PASSING: [&str; 4] = [
        "",
        "ContainerCreating",
        "PodInitializing",
        "CrashLoopBackOff",
    ];
    let status = statuses.iter().find(|status| status.name == name)?;
    let reason = status.state.waiting.as_ref()?.reason.as_str();
    (!PASSING.contains(&reason)).then_some(reason)
}

impl Hang {
    /// What to tell the pod's owner, if a sidecar cannot start. Kubelet keeps such a pod Pending, whatever else has ended.
    pub(crate) fn why_pending(&self, statuses: &[ContainerStatus]) -> Option<String> {
        self.not_started.iter().find_map(|sidecar| {
            let reason = failure_to_start(statuses, sidecar)?;
            Some(format!(
                "the main containers have finished, but the sidecar {sidecar} has not started ({reason}), and kubelet \
                 ends no pod before that; correct the sidecar, as with kubectl set image, or delete the pod"
            ))
        })
    }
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
    use crate::model::config;
    use crate::model::pod::tests::from_yaml;
    use crate::sidecars::classify::classify;

    #[test]
    fn only_a_sidecar_that_fails_to_start_is_reported() {
        let hang = Hang {
            not_started: vec!["db".into()],
            ..Hang::default()
        };
        for (reason, want) in [("ImagePullBackOff", true), ("ContainerCreating", false)] {
            let status = from_yaml(&format!(
                "{{name: db, state: {{waiting: {{reason: {reason}}}}}}}"
            ));
            let why = hang.why_pending(&[status]);
            assert_eq!(why.is_some_and(|why| why.contains(reason)), want);
        }
    }

    #[test]
    fn a_pod_hangs_when_its_work_is_done_for_good_and_a_sidecar_is_not() {
        let done = "terminated: {exitCode: 0}";
        for (policy, main, (sidecar, state), want) in [
            ("Never", done, ("istio-proxy", ""), Some((1, 0))),
            ("Never", done, ("istio-proxy", "waiting: {}"), Some((0, 1))),
            ("Never", done, ("fluentd", ""), Some((1, 0))),
            ("Never", done, ("tunnel", ""), Some((1, 0))),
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
            let likely = left_running(&pod, &roles);
            let found = hang(&pod, &pod.status.container_statuses, &roles, &likely);
            let counts = found.map(|hang| (hang.running.len(), hang.not_started.len()));
            assert_eq!(counts, want, "{policy} {main} {sidecar} {state}");
        }
    }
}
