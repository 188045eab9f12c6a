//! Which main containers a wait holds, and when a pod has to wait again. Pure.
//!
//! In a new sandbox, or when a rule restarts all of a pod's containers, the sidecars start afresh. So the main
//! containers wait for them again, in a new round. The runs that ended before a round began have no part in it.

use super::plan::Wait;
use crate::model::runs::{Observed, Run, State};
use crate::sidecars::ending::{Facts, restarts};

fn is_running(run: &Run) -> bool {
    matches!(run.state, State::Running { .. })
}

fn ids<'a>(runs: impl Iterator<Item = &'a Run>) -> Vec<String> {
    runs.map(|run| run.id.clone()).collect()
}

/// The ids of the sidecars that are running.
pub(crate) fn running_sidecars(wait: &Wait, observed: &Observed) -> Vec<String> {
    let runs = wait
        .sidecars
        .iter()
        .filter_map(|sidecar| observed.runs.get(&sidecar.name));
    ids(runs.filter(|run| is_running(run)))
}

/// For a pod with no record of a wait, as after a reboot: the ids of the runs in its earlier sandboxes.
pub(crate) fn runs_in_earlier_sandboxes(observed: &Observed) -> Vec<String> {
    let runs = observed.runs.values();
    ids(runs.filter(|run| observed.sandbox.as_ref() != Some(&run.sandbox)))
}

/// The ids of the runs that have ended, if it is time for a new round. `ready` are the sidecars' runs that ended the last.
pub(crate) fn next(wait: &Wait, facts: Facts<'_>, ready: &[String]) -> Option<Vec<String>> {
    let runs = &facts.observed.runs;
    let is_warm = runs.iter().any(|(name, run)| {
        is_running(run) && (ready.contains(&run.id) || wait.mains.contains(name))
    });
    let ended = ids(runs
        .values()
        .filter(|run| matches!(run.state, State::Exited { .. })));
    (!is_warm && !mains(wait, facts, &[], &ended).is_empty()).then_some(ended)
}

/// The main containers to hold: those that this round holds already, and those that kubelet is yet to start.
///
/// Kubelet tries only once to start a container whose last exit does not call for a restart. If that try were refused,
/// its work would never be done. So such a container is not held.
pub(crate) fn mains(
    wait: &Wait,
    facts: Facts<'_>,
    held: &[String],
    earlier: &[String],
) -> Vec<String> {
    let is_to_start = |name: &str| {
        let Some(run) = facts.observed.runs.get(name) else {
            return true;
        };
        let (Some(main), State::Exited { code, .. }) = (facts.pod.container(name), run.state)
        else {
            return false;
        };
        let is_retried = restarts(facts.pod, main, code) || facts.restarts_whole_pod().is_some();
        earlier.contains(&run.id) && is_retried
    };
    let mains = wait.mains.iter();
    mains
        .filter(|main| held.contains(main) || is_to_start(main))
        .cloned()
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pod::Pod;
    use crate::model::pod::tests::from_yaml;
    use crate::model::time::Moment;
    use crate::sidecars::start::plan::plan;

    /// The sidecar's run `ready` ended the last round. Each of `runs` is a name, an id, and the exit code if there is one.
    fn waits_again(policy: &str, runs: &[(&str, &str, Option<i32>)]) -> bool {
        let rule = "{action: RestartAllContainers, exitCodes: {operator: In, values: [42]}}";
        let pod: Pod = from_yaml(&format!(
            "spec: {{restartPolicy: {policy}, containers: [{{name: main}}, {{name: pgbouncer, restartPolicyRules: [{rule}]}}]}}"
        ));
        let wait = plan(&pod, &from_yaml("waitForSidecars: true"))
            .unwrap()
            .wait;
        let runs = runs.iter().map(|(name, id, code)| {
            let state = match *code {
                Some(code) => State::Exited {
                    code,
                    at: Moment(1),
                },
                None => State::Running { since: Moment(0) },
            };
            let run = Run {
                id: (*id).into(),
                sandbox: String::new(),
                state,
            };
            ((*name).to_owned(), run)
        });
        let observed = Observed {
            sandbox: None,
            runs: runs.collect(),
        };
        let facts = Facts {
            pod: &pod,
            reported: &[],
            observed: &observed,
        };
        next(&wait.unwrap(), facts, &["ready".into()]).is_some()
    }

    #[test]
    fn a_main_waits_again_only_if_it_is_to_start_and_its_sidecars_have_gone() {
        let main = |code| ("main", "main", code);
        let sidecar = |id, code| ("pgbouncer", id, code);
        for (policy, runs, want) in [
            (
                "OnFailure",
                vec![main(Some(143)), sidecar("ready", Some(143))],
                true,
            ),
            (
                "OnFailure",
                vec![main(Some(143)), sidecar("next", None)],
                true,
            ),
            (
                "OnFailure",
                vec![main(Some(1)), sidecar("ready", None)],
                false,
            ),
            ("OnFailure", vec![main(None), sidecar("next", None)], false),
            (
                "OnFailure",
                vec![main(Some(0)), sidecar("ready", Some(0))],
                false,
            ),
            (
                "Never",
                vec![main(Some(137)), sidecar("ready", Some(0))],
                false,
            ),
        ] {
            assert_eq!(waits_again(policy, &runs), want, "{policy} {runs:?}");
        }
    }

    #[test]
    fn a_main_waits_again_when_a_rule_restarts_all_containers() {
        let source = ("pgbouncer", "ready", Some(42));
        assert!(waits_again("Never", &[("main", "main", Some(137)), source]));
        // Kubelet removes the containers before it starts them again.
        assert!(waits_again("Never", &[source]));
        assert!(waits_again("Never", &[]));
    }
}
