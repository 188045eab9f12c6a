//! How far a pod's wait for its sidecars is. Pure.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::plan::{Awaited, CheckedBy, Criterion, Wait};
use crate::model::runs::{Run, State};
use crate::model::text;
use crate::model::time::Moment;
use crate::sidecars::ending::Facts;
use crate::sidecars::hanging::failure_to_start;

/// The most characters of a reason. It becomes a termination message, and an event.
const REASON_CHARS: usize = 600;

#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(tag = "state", content = "reason", rename_all = "lowercase")]
pub(crate) enum Readiness {
    Waiting(String),
    /// The mains may run.
    Ready,
    /// The mains are not to run.
    Failed(String),
}

/// What a probe last found.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ProbeResult {
    Passed,
    Failed(String),
    /// Bookend cannot run it at all, for this reason.
    OutOfReach(String),
}

pub(crate) struct Evidence<'a> {
    pub facts: Facts<'a>,
    /// The ids of the runs that had ended before this round began.
    pub earlier_runs: &'a [String],
    /// When kubelet last asked to create each container, by name.
    pub created: &'a BTreeMap<String, Moment>,
    /// By the container's id.
    pub answers: &'a BTreeMap<String, ProbeResult>,
}

/// The termination message of a main container that has waited for `timeout`.
pub(crate) fn timed_out(timeout: Duration, reason: &str) -> String {
    let timeout = humantime::format_duration(timeout);
    not_started(&format!("after its start-timeout of {timeout}, {reason}"))
}

/// The termination message of a main container that is not to run.
pub(crate) fn not_started(reason: &str) -> String {
    format!("Not started by Bookend: {reason}")
}

pub(crate) fn assess(wait: &Wait, evidence: &Evidence<'_>) -> Readiness {
    let facts = evidence.facts;
    let mut reasons = Vec::new();
    for sidecar in &wait.sidecars {
        let name = &sidecar.name;
        let run = facts.observed.runs.get(name);
        let answer = run.and_then(|run| evidence.answers.get(&run.id));
        let last_answer = match answer {
            Some(ProbeResult::Failed(why) | ProbeResult::OutOfReach(why)) => {
                format!(" (the probe's last answer: {why})")
            }
            _ => String::new(),
        };
        let container = facts.pod.container(name);
        let has_finished = container.is_some_and(|sidecar| facts.finished(sidecar).is_ok());
        let is_earlier = run.is_some_and(|run| evidence.earlier_runs.contains(&run.id));
        let why = match (&sidecar.checked_by, run.map(|run| (run, run.state))) {
            // The mains have been running without it.
            _ if has_finished && is_earlier => continue,
            (_, Some((_, State::Exited { code, .. }))) if has_finished => {
                let reason = format!("the sidecar {name} has exited with {code}{last_answer}");
                return Readiness::Failed(text::clip(&reason, REASON_CHARS));
            }
            (CheckedBy::Invalid(mistake), _) => mistake.clone(),
            (_, Some((run, State::Running { since }))) => {
                if is_ready(sidecar, run, since, evidence) {
                    continue;
                }
                sidecar.criterion.unmet().into()
            }
            (_, Some((_, State::Exited { code, .. }))) => {
                format!("it has exited with {code}, and may be restarted")
            }
            _ => match failure_to_start(facts.reported, name) {
                Some(reason) => format!("{} ({reason})", Criterion::Running.unmet()),
                None => Criterion::Running.unmet().into(),
            },
        };
        reasons.push(format!(
            "the sidecar {name} is not ready: {why}{last_answer}"
        ));
    }
    if reasons.is_empty() {
        return Readiness::Ready;
    }
    Readiness::Waiting(text::clip(&reasons.join("; "), REASON_CHARS))
}

/// For a sidecar that is running. Kubelet's own result counts too, so that no pod waits longer than kubelet would.
fn is_ready(sidecar: &Awaited, run: &Run, since: Moment, evidence: &Evidence<'_>) -> bool {
    let answer = evidence.answers.get(&run.id);
    let meets_own = || kubelet_finds_ready(sidecar, run, since, evidence);
    let has_hook = sidecar.own_criterion == Criterion::PostStart;
    match (sidecar.criterion, answer) {
        // A hook that waits for the proxy knows better than its first socket does.
        (Criterion::Listening, Some(ProbeResult::Passed)) if has_hook => meets_own(),
        (_, Some(ProbeResult::Passed)) => true,
        (Criterion::Annotation, _) => false,
        // The pod has not asked for the catalogue's check, so one that cannot be run must not fail it.
        (Criterion::Catalogue | Criterion::Listening, Some(ProbeResult::OutOfReach(_))) => {
            meets_own()
        }
        (Criterion::Catalogue | Criterion::Listening, _) => {
            sidecar.own_criterion.is_probe() && meets_own()
        }
        _ => meets_own(),
    }
}

fn kubelet_finds_ready(
    sidecar: &Awaited,
    run: &Run,
    since: Moment,
    evidence: &Evidence<'_>,
) -> bool {
    let reported = evidence.facts.report_of(run);
    match sidecar.own_criterion {
        Criterion::StartupProbe => reported.is_some_and(|status| status.started),
        Criterion::ReadinessProbe => reported.is_some_and(|status| status.ready),
        // While the hook runs, kubelet reports nothing new of the pod, and creates none of its other containers.
        Criterion::PostStart => {
            let containers = evidence.facts.pod.spec.containers.iter();
            let mut others = containers.filter(|other| other.name != sidecar.name);
            let has_gone_on = others.any(|other| evidence.created.get(&other.name) > Some(&since));
            has_gone_on || reported.is_some_and(|status| status.started)
        }
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pod::tests::from_yaml;
    use crate::model::runs::Observed;
    use crate::sidecars::start::plan::plan;

    const PROBE: &str = "{tcpSocket: {port: 80}}";
    const RUNNING: State = State::Running { since: Moment(10) };

    /// A pod whose one sidecar, `side`, has the id `id`.
    #[derive(Default)]
    struct Case {
        side: String,
        /// More of the configuration.
        config: &'static str,
        state: Option<State>,
        answer: Option<ProbeResult>,
        reported: &'static str,
        main_created: Option<Moment>,
        earlier_runs: Vec<String>,
    }

    impl Case {
        fn running(side: &str) -> Self {
            Self {
                side: side.into(),
                state: Some(RUNNING),
                ..Self::default()
            }
        }

        fn progress(&self) -> Readiness {
            let pod = from_yaml(&format!(
                "{{metadata: {{annotations: {{bookend.dev/sidecars: side}}}},
                  spec: {{restartPolicy: OnFailure, containers: [{{name: side, {}}}, {{name: main}}]}}}}",
                self.side
            ));
            let plan = plan(
                &pod,
                &from_yaml(&format!("{{waitForSidecars: true, {}}}", self.config)),
            )
            .unwrap();
            let run = self.state.map(|state| Run {
                id: "id".into(),
                sandbox: String::new(),
                state,
            });
            let runs = Observed {
                sandbox: Some(String::new()),
                runs: run.map(|run| ("side".into(), run)).into_iter().collect(),
            };
            let answers = self.answer.clone().map(|answer| ("id".into(), answer));
            let created = self.main_created.map(|at| ("main".into(), at));
            let evidence = Evidence {
                facts: Facts {
                    pod: &pod,
                    reported: &[from_yaml(self.reported)],
                    observed: &runs,
                },
                earlier_runs: &self.earlier_runs,
                created: &created.into_iter().collect(),
                answers: &answers.into_iter().collect(),
            };
            assess(&plan.wait.unwrap(), &evidence)
        }

        fn is_ready(&self) -> bool {
            self.progress() == Readiness::Ready
        }
    }

    #[test]
    fn a_sidecar_with_no_probe_is_ready_once_it_runs() {
        assert!(Case::running("").is_ready());
        let want = "the sidecar side is not ready: it has not started";
        assert_eq!(Case::default().progress(), Readiness::Waiting(want.into()));
        let unpullable = Case {
            reported: "{name: side, state: {waiting: {reason: ErrImagePull}}}",
            ..Case::default()
        };
        assert_eq!(
            unpullable.progress(),
            Readiness::Waiting(format!("{want} (ErrImagePull)"))
        );
    }

    #[test]
    fn a_probe_passes_by_our_answer_or_by_kubelets_for_the_same_run() {
        let started = "{containerID: 'containerd://id', started: true}";
        let ready = "{containerID: 'containerd://id', started: true, ready: true}";
        let earlier_run = "{containerID: 'containerd://old', started: true, ready: true}";
        for (kind, answer, reported, want) in [
            ("startupProbe", Some(ProbeResult::Passed), "", true),
            ("startupProbe", None, started, true),
            ("startupProbe", None, earlier_run, false),
            (
                "readinessProbe",
                Some(ProbeResult::Failed("no".into())),
                started,
                false,
            ),
            (
                "readinessProbe",
                Some(ProbeResult::Failed("no".into())),
                ready,
                true,
            ),
        ] {
            let case = Case {
                answer,
                reported,
                ..Case::running(&format!("{kind}: {PROBE}"))
            };
            assert_eq!(case.is_ready(), want, "{kind} {reported}");
        }
    }

    #[test]
    fn the_catalogues_check_gives_way_to_the_sidecars_probe_and_where_it_cannot_be_run() {
        let probed = format!("readinessProbe: {PROBE}");
        let ready = "{containerID: 'containerd://id', ready: true}";
        let hooked = "lifecycle: {postStart: {}}";
        let started = "{containerID: 'containerd://id', started: true}";
        let failed = || ProbeResult::Failed("no".into());
        let out_of_reach = || ProbeResult::OutOfReach("it is in a sandbox".into());
        for (side, answer, reported, want) in [
            ("", ProbeResult::Passed, "", true),
            ("", failed(), ready, false),
            ("", out_of_reach(), "", true),
            (hooked, ProbeResult::Passed, "", false),
            (hooked, ProbeResult::Passed, started, true),
            (hooked, failed(), started, false),
            (&probed, ProbeResult::Passed, "", true),
            (&probed, failed(), ready, true),
            (&probed, out_of_reach(), "", false),
        ] {
            let case = Case {
                config: "catalogue: [{name: side, ready: listening, probeWaitsForApp: true}]",
                answer: Some(answer),
                reported,
                ..Case::running(side)
            };
            assert_eq!(case.is_ready(), want, "{side} {:?}", case.answer);
        }
    }

    #[test]
    fn a_post_start_hook_has_ended_when_kubelet_goes_on() {
        for (main_created, reported, want) in [
            (None, "", false),
            (Some(Moment(5)), "", false),
            (Some(Moment(15)), "", true),
            (
                None,
                "{containerID: 'containerd://id', started: true}",
                true,
            ),
        ] {
            let case = Case {
                main_created,
                reported,
                ..Case::running("lifecycle: {postStart: {}}")
            };
            assert_eq!(case.is_ready(), want, "{main_created:?} {reported}");
        }
    }

    #[test]
    fn a_sidecar_that_kubelet_may_have_stopped_does_not_fail_the_wait_until_kubelet_says_so() {
        let ended = "{containerID: 'containerd://id', state: {terminated: {}}}";
        for (reported, want_failed) in [("", false), (ended, true)] {
            let case = Case {
                state: Some(State::Exited {
                    code: 0,
                    at: Moment(20),
                }),
                reported,
                ..Case::running(&format!("livenessProbe: {PROBE}"))
            };
            assert_eq!(matches!(case.progress(), Readiness::Failed(_)), want_failed);
        }
    }

    #[test]
    fn a_later_round_waits_only_for_the_sidecars_that_will_run_again() {
        for (code, want_ready) in [(0, true), (143, false)] {
            let case = Case {
                state: Some(State::Exited {
                    code,
                    at: Moment(20),
                }),
                earlier_runs: vec!["id".into()],
                ..Case::default()
            };
            assert_eq!(case.is_ready(), want_ready, "{code}");
        }
    }

    #[test]
    fn only_an_exit_for_good_fails_the_wait_and_an_exited_sidecar_is_never_ready() {
        let after_exit = |code, answer| {
            let case = Case {
                state: Some(State::Exited {
                    code,
                    at: Moment(20),
                }),
                answer: Some(answer),
                ..Case::running(&format!("readinessProbe: {PROBE}"))
            };
            case.progress()
        };
        let want = "the sidecar side has exited with 0 (the probe's last answer: no)";
        assert_eq!(
            after_exit(0, ProbeResult::Failed("no".into())),
            Readiness::Failed(want.into())
        );
        assert!(matches!(
            after_exit(1, ProbeResult::Passed),
            Readiness::Waiting(_)
        ));
    }
}
