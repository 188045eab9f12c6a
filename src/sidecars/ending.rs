//! Whether a container that has exited will run again. Pure.
//!
//! As a rule, its restart policy and its exit code say. But where kubelet has stopped the container itself, it starts
//! the next run whatever the code was, and the runtime does not tell who stopped a container. Kubelet works on a pod in
//! passes, and reports the pod's status before each. It stops and starts such a container within one pass. So a report
//! that shows the run as ended is from a later pass, and the runtime would by then show any next run.

use crate::model::pod::{Container, ContainerStatus, Pod, RestartPolicy, RestartRule};
use crate::model::runs::{Observed, Run, State};
use crate::model::time::Moment;

/// A container's state can be unknown after containerd's restart, as when containerd died while it created that container.
/// Kubelet then stops it and starts another under any policy. If it had no process, containerd gives it this code.
const CODE_IF_LOST: i32 = 255;
/// Kubelet reports such a container as ended with this reason, if it had been running. That is before it stops it.
const REASON_IF_LOST: &str = "ContainerStatusUnknown";

/// What is known of one pod's containers.
#[derive(Clone, Copy)]
pub(crate) struct Facts<'a> {
    pub pod: &'a Pod,
    /// Kubelet's report. It has to have been read before the runtime was asked.
    pub reported: &'a [ContainerStatus],
    pub observed: &'a Observed,
}

pub(crate) fn policy(pod: &Pod, container: &Container) -> RestartPolicy {
    container
        .restart_policy
        .or(pod.spec.restart_policy)
        .unwrap_or(RestartPolicy::Always)
}

fn matching_rule(container: &Container, code: i32) -> Option<&RestartRule> {
    container
        .restart_policy_rules
        .iter()
        .find(|rule| match rule.exit_codes.operator.as_str() {
            "In" => rule.exit_codes.values.contains(&code),
            "NotIn" => !rule.exit_codes.values.contains(&code),
            _ => true,
        })
}

/// Whether this exit by itself has kubelet run the container again. Every action that a rule can have restarts it.
pub(crate) fn restarts(pod: &Pod, container: &Container, code: i32) -> bool {
    matching_rule(container, code).is_some()
        || match policy(pod, container) {
            RestartPolicy::Never => false,
            RestartPolicy::OnFailure => code != 0,
            RestartPolicy::Always | RestartPolicy::Unknown => true,
        }
}

/// Whether kubelet may restart anything in this pod after a failure. Some versions ask that of the pod as a whole.
fn outlives_failures(pod: &Pod) -> bool {
    let is_restartable = |container: &Container| {
        policy(pod, container) != RestartPolicy::Never || !container.restart_policy_rules.is_empty()
    };
    pod.spec.restart_policy != Some(RestartPolicy::Never)
        || pod.spec.containers.iter().any(is_restartable)
}

impl<'a> Facts<'a> {
    /// The container whose exit has kubelet restart all of the pod's containers.
    pub(crate) fn restarts_whole_pod(&self) -> Option<&'a Container> {
        self.pod.all_containers().find(|container| {
            let rule = self
                .exit_code(container)
                .and_then(|code| matching_rule(container, code));
            rule.is_some_and(|rule| rule.action != "Restart")
        })
    }

    pub(crate) fn exit_code(&self, container: &Container) -> Option<i32> {
        match self.observed.runs.get(&container.name)?.state {
            State::Exited { code, .. } => Some(code),
            _ => None,
        }
    }

    /// When the container finished for good, or why it has not.
    pub(crate) fn finished(&self, container: &Container) -> Result<Moment, &'static str> {
        let run = self.observed.runs.get(&container.name);
        let run = run.ok_or("has not been created yet")?;
        let State::Exited { code, at } = run.state else {
            return Err("has not finished");
        };
        if restarts(self.pod, container, code) || self.restarts_whole_pod().is_some() {
            return Err("will be restarted");
        }
        if self.may_run_in_new_sandbox(container, run) {
            return Err("ran in an earlier sandbox, and may run again");
        }
        match self.doubt(container, run, code) {
            Some(why) if !self.is_reported_as_ended(run) => Err(why),
            _ => Ok(at),
        }
    }

    pub(crate) fn report_of(&self, run: &Run) -> Option<&'a ContainerStatus> {
        let mut statuses = self.reported.iter();
        statuses.find(|status| status.container_id.rsplit('/').next() == Some(&run.id))
    }

    fn reported_reason(&self, run: &Run) -> Option<&'a str> {
        Some(&self.report_of(run)?.state.terminated.as_ref()?.reason)
    }

    fn is_reported_as_ended(&self, run: &Run) -> bool {
        self.reported_reason(run)
            .is_some_and(|reason| reason != REASON_IF_LOST)
    }

    /// Under `Never`, kubelet reports nothing more of a pod while a container runs that it has reported as ended.
    fn may_be_unable_to_report(&self) -> bool {
        self.reported.iter().any(|status| {
            status.state.terminated.is_some() && self.observed.running_id(&status.name).is_some()
        })
    }

    /// Why kubelet may have stopped this run in order to start another.
    fn doubt(&self, container: &Container, run: &Run, code: i32) -> Option<&'static str> {
        let has_started = self.report_of(run).is_some_and(|status| status.started);
        let may_fail_probe = container.liveness_probe.is_some()
            || (container.startup_probe.is_some() && !has_started);
        let was_lost = self.reported_reason(run) == Some(REASON_IF_LOST);
        let may_be_lost = code == CODE_IF_LOST && !self.may_be_unable_to_report();
        let mut resize_policies = container.resize_policy.iter();
        if container.image_may_have_changed {
            Some("has exited, and kubelet may yet restart it for a change of its image")
        } else if resize_policies.any(|policy| policy.restart_policy == "RestartContainer") {
            Some("has exited, and kubelet may yet restart it for a resize")
        } else if may_fail_probe && outlives_failures(self.pod) {
            Some("has exited, and kubelet may yet restart it for a failed probe")
        } else if was_lost || may_be_lost {
            Some("has exited, and kubelet may yet restart it because the runtime had lost it")
        } else {
            None
        }
    }

    /// In a new sandbox kubelet starts every container again, even one whose own policy is `Never`. It leaves out only
    /// those under `OnFailure` that had succeeded before it stopped the others.
    fn may_run_in_new_sandbox(&self, container: &Container, run: &Run) -> bool {
        let sandbox = self.observed.sandbox.as_ref();
        if sandbox == Some(&run.sandbox) || (sandbox.is_none() && !outlives_failures(self.pod)) {
            return false;
        }
        if policy(self.pod, container) == RestartPolicy::OnFailure {
            return !self.is_reported_as_ended(run);
        }
        // Only a report that knows of the new sandbox is from after the pass that filled it.
        let mut runs = self.observed.runs.values();
        !runs.any(|other| Some(&other.sandbox) == sandbox && self.report_of(other).is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pod::tests::from_yaml;

    const RUNNING: &str = "{containerID: 'containerd://a'}";
    const STARTED: &str = "{containerID: 'containerd://a', started: true}";
    const ENDED: &str = "{containerID: 'containerd://a', state: {terminated: {}}}";

    /// The container `a` has exited with 0 in `sandbox`, and `b` runs in the ready one, `new`.
    fn finished(
        policy: &str,
        container: &str,
        sandbox: &str,
        reported: &str,
    ) -> Result<Moment, &'static str> {
        finished_with(0, policy, container, sandbox, reported)
    }

    fn finished_with(
        code: i32,
        policy: &str,
        container: &str,
        sandbox: &str,
        reported: &str,
    ) -> Result<Moment, &'static str> {
        let pod: Pod = from_yaml(&format!(
            "spec: {{restartPolicy: {policy}, containers: [{{name: a, {container}}}, {{name: b}}]}}"
        ));
        let run = |name: &str, sandbox: &str, state| {
            let id = name.to_owned();
            let sandbox = sandbox.to_owned();
            (id.clone(), Run { id, sandbox, state })
        };
        let exited = State::Exited {
            code,
            at: Moment(1),
        };
        let running = State::Running { since: Moment(0) };
        let observed = Observed {
            sandbox: Some("new".into()),
            runs: [run("a", sandbox, exited), run("b", "new", running)].into(),
        };
        let reported: Vec<_> = from_yaml(&format!("[{reported}]"));
        let facts = Facts {
            pod: &pod,
            reported: &reported,
            observed: &observed,
        };
        facts.finished(&pod.spec.containers[0])
    }

    #[test]
    fn a_run_that_kubelet_may_have_stopped_is_over_only_when_kubelet_says_so() {
        let resize = "resizePolicy: [{restartPolicy: RestartContainer}]";
        let earlier_run = "{containerID: 'containerd://aa', state: {terminated: {}}}";
        for (policy, container, want) in [
            ("OnFailure", "livenessProbe: {}", "a failed probe"),
            ("OnFailure", "startupProbe: {}", "a failed probe"),
            (
                "Never",
                "restartPolicy: OnFailure, livenessProbe: {}",
                "a failed probe",
            ),
            ("OnFailure", resize, "a resize"),
            ("Never", "imageMayHaveChanged: true", "its image"),
        ] {
            for reported in ["", RUNNING, earlier_run] {
                let why = finished(policy, container, "new", reported).unwrap_err();
                assert!(why.ends_with(want), "{container}: {why}");
            }
            assert_eq!(finished(policy, container, "new", ENDED), Ok(Moment(1)));
        }
    }

    #[test]
    fn a_run_that_the_runtime_had_lost_is_over_only_when_kubelet_has_passed_it_by() {
        let lost = "state: {terminated: {reason: ContainerStatusUnknown}}";
        let a_was_lost = format!("{{containerID: 'containerd://a', {lost}}}");
        let b_runs_unreported = format!("{RUNNING}, {{name: b, {lost}}}");
        for (code, reported, want) in [
            (255, "", false),
            (255, RUNNING, false),
            (255, &a_was_lost, false),
            (143, &a_was_lost, false),
            (255, ENDED, true),
            (255, &b_runs_unreported, true),
            (254, RUNNING, true),
        ] {
            let found = finished_with(code, "Never", "", "new", reported);
            assert_eq!(found.is_ok(), want, "{code} {reported}");
        }
    }

    #[test]
    fn any_other_run_is_over_at_once() {
        for (policy, container, reported) in [
            ("OnFailure", "", ""),
            ("OnFailure", "readinessProbe: {}", ""),
            ("OnFailure", "startupProbe: {}", STARTED),
            (
                "OnFailure",
                "resizePolicy: [{restartPolicy: NotRequired}]",
                "",
            ),
            ("Never", "livenessProbe: {}", ""),
        ] {
            assert_eq!(
                finished(policy, container, "new", reported),
                Ok(Moment(1)),
                "{container}"
            );
        }
    }

    #[test]
    fn a_run_in_an_earlier_sandbox_is_over_only_when_kubelet_has_passed_it_by() {
        let knows_new_sandbox = format!("{ENDED}, {{containerID: 'containerd://b'}}");
        for (container, reported, want) in [
            ("", RUNNING, false),
            ("", ENDED, true),
            ("restartPolicy: Never", ENDED, false),
            ("restartPolicy: Never", &knows_new_sandbox, true),
        ] {
            let found = finished("OnFailure", container, "old", reported);
            assert_eq!(found.is_ok(), want, "{container} {reported}");
        }
    }
}
