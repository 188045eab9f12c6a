//! The restarts that kubelet tries only once. Pure.
//!
//! Kubelet may stop a container itself, as for a failed liveness probe, and then create the next run. If that creation is
//! refused, it goes by the restart policy from then on. So a Job whose main exited with 0 would succeed without its work.
//! Such a restart gets its last run's variables if no new ones have come. The core keeps those, so this needs no worker.

use vecmap::VecMap;

use crate::model::limits::KEPT_VARIABLE_BYTES;
use crate::model::pod::{Pod, RestartPolicy};
use crate::model::runs::State;
use crate::providers::plan::Injection;
use crate::providers::questions::{Answer, Question, size_of_variables};

/// The answers that one provider's containers were last created with.
#[derive(Default)]
pub(super) struct LastValues(VecMap<String, Answer>);

impl LastValues {
    /// Past the limit, the container is left with none.
    pub(super) fn keep(&mut self, container: &str, answer: Answer) {
        self.0.insert(container.into(), answer);
        let all = self.0.values().flat_map(|answer| &answer.result);
        let bytes: usize = all.map(|injection| size_of_variables(&injection.env)).sum();
        if bytes > KEPT_VARIABLE_BYTES {
            self.0.remove(container);
        }
        // It is held for the pod's life.
        self.0.shrink_to_fit();
    }

    /// They serve only the references that they were fetched for.
    pub(super) fn of(&self, question: &Question) -> Option<&Injection> {
        let answer = self.0.get(&question.container)?;
        let is_same = answer.question.has_same_variables(question);
        answer.result.as_ref().ok().filter(|_| is_same)
    }
}

/// `last_run` is how the container's last run ended, as far as that is known.
pub(crate) fn has_one_try(pod: &Pod, container: &str, last_run: State) -> bool {
    let mut mains = pod.spec.containers.iter();
    let Some(container) = mains.find(|main| main.name == container) else {
        return false;
    };
    let has_failed = matches!(last_run, State::Exited { code, .. } if code != 0);
    match container.restart_policy.or(pod.spec.restart_policy) {
        None | Some(RestartPolicy::Always) => false,
        Some(RestartPolicy::OnFailure) => !has_failed,
        // A container's own rules restart it for its exit code, at every try.
        Some(RestartPolicy::Never | RestartPolicy::Unknown) => {
            !has_failed || container.restart_policy_rules.is_empty()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pod::tests::from_yaml;
    use crate::model::time::Moment;

    #[test]
    fn a_restart_has_one_try_if_the_policy_would_not_repeat_it() {
        let exited = |code| State::Exited {
            code,
            at: Moment(0),
        };
        for (policy, container, last_run, want) in [
            ("Always", "main", exited(0), false),
            ("OnFailure", "main", exited(0), true),
            ("OnFailure", "main", State::Unknown, true),
            ("OnFailure", "main", exited(1), false),
            ("OnFailure", "init", exited(0), false),
            ("Never", "main", exited(1), true),
        ] {
            let pod = from_yaml(&format!(
                "spec: {{restartPolicy: {policy}, initContainers: [{{name: init}}], containers: [{{name: main}}]}}"
            ));
            let got = has_one_try(&pod, container, last_run);
            assert_eq!(got, want, "{policy} {container} {last_run:?}");
        }
    }
}
