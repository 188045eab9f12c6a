//! Whether a pod's main containers have finished for good, and which sidecars are to be stopped now.

use std::collections::BTreeSet;
use std::time::Duration;

use super::catalogue::Kind;
use super::classify::{Roles, StopSettings};
use super::ending::{Facts, policy, restarts};
use crate::model::pod::{Container, Pod, RestartPolicy};
use crate::model::runs::{Observed, Run, State};
use crate::model::time::Moment;

/// A sidecar whose turn it is.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Target {
    pub name: String,
    pub run: Run,
    pub manner: StopSettings,
    /// When its delay is over.
    pub due: Moment,
}

/// Its released name.
pub use self::Decision as Verdict;

#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Decision {
    /// Stop nothing for now, for this reason.
    Wait(String),
    Stop(Vec<Target>),
    /// No sidecar is left that Bookend can stop.
    Done,
}

/// Why nothing in this pod will ever be stopped, as far as its spec alone tells.
pub fn never(pod: &Pod, roles: &Roles) -> Option<String> {
    let with = |kind| {
        pod.spec
            .containers
            .iter()
            .zip(&roles.members)
            .filter(move |(_, m)| m.kind == kind)
            .map(|(c, _)| c)
    };
    let always = |c: &Container| {
        matches!(
            policy(pod, c),
            RestartPolicy::Always | RestartPolicy::Unknown
        )
    };
    if !roles.has(Kind::Sidecar) {
        Some("the pod has no sidecar".into())
    } else if let Some(main) = with(Kind::Main).find(|main| always(main)) {
        Some(match policy(pod, main) {
            RestartPolicy::Unknown => format!(
                "{} has a restart policy that Bookend does not know",
                main.name
            ),
            _ => format!("{} has the restart policy Always", main.name),
        })
    } else if with(Kind::Sidecar).all(|sidecar| restarts(pod, sidecar, 0)) {
        Some("kubelet would restart every sidecar".into())
    } else {
        roles.hands_off.clone()
    }
}

/// Whether this is a main container whose exit code cannot change what is decided.
pub fn code_is_moot(pod: &Pod, roles: &Roles, name: &str) -> bool {
    pod.spec
        .containers
        .iter()
        .zip(&roles.members)
        .any(|(container, member)| {
            container.name == name
                && member.kind == Kind::Main
                && policy(pod, container) == RestartPolicy::Never
                && container.restart_policy_rules.is_empty()
        })
}

/// How long after `would_stop` a sidecar ended by itself, if it did. A stop at that moment would have cut it short.
pub(crate) fn ended_by_itself_after(
    pod: &Pod,
    state: State,
    would_stop: Moment,
) -> Option<Duration> {
    /// The exit codes of SIGKILL and SIGTERM, which mean that someone else stopped it.
    const SIGNALLED: [i32; 2] = [137, 143];
    let State::Exited { code, at } = state else {
        return None;
    };
    let was_stopped = pod.metadata.deletion_timestamp.is_some() || SIGNALLED.contains(&code);
    (at > would_stop && !was_stopped).then(|| at.since(would_stop))
}

/// `given_up` holds the ids of containers that cannot be stopped. They do not hold up the others.
///
/// The pod's status has to be older than `observed`.
pub fn decide(
    pod: &Pod,
    roles: &Roles,
    observed: &Observed,
    given_up: &BTreeSet<String>,
) -> Decision {
    let reported = &pod.status.container_statuses;
    decide_from(
        Facts {
            pod,
            reported,
            observed,
        },
        roles,
        given_up,
    )
}

/// For the daemon, which keeps kubelet's report apart from the pod.
pub(crate) fn decide_from(
    facts: Facts<'_>,
    roles: &Roles,
    given_up: &BTreeSet<String>,
) -> Decision {
    let Facts { pod, observed, .. } = facts;
    if let Some(why) = never(pod, roles) {
        return Decision::Wait(why);
    }
    if pod.metadata.deletion_timestamp.is_some() {
        return Decision::Wait("the pod is being deleted, so kubelet stops its containers".into());
    }
    let Some(sandbox) = &observed.sandbox else {
        return Decision::Wait("the pod has no ready sandbox".into());
    };
    if let Some(Container { name, .. }) = facts.restarts_whole_pod() {
        return Decision::Wait(format!("the exit of {name} restarts the whole pod"));
    }
    let members = || pod.spec.containers.iter().zip(&roles.members);
    let mut ended = Moment(0);
    for (main, _) in members().filter(|(_, member)| member.kind == Kind::Main) {
        match facts.finished(main) {
            Ok(at) => ended = ended.max(at),
            Err(why) => return Decision::Wait(format!("{} {why}", main.name)),
        }
    }

    // A sidecar that is yet to start keeps its place in the order: a shipper that comes late still needs the mesh.
    let sidecars = members().filter_map(|(container, member)| Some((container, member.manner?)));
    let left: Vec<_> = sidecars
        .filter(|(sidecar, _)| !restarts(pod, sidecar, 0))
        .filter(|(sidecar, _)| {
            !observed
                .runs
                .get(&sidecar.name)
                .is_some_and(|run| given_up.contains(&run.id))
        })
        .filter(|(sidecar, _)| {
            facts
                .exit_code(sidecar)
                .is_none_or(|code| restarts(pod, sidecar, code))
        })
        .collect();
    let Some((first, StopSettings { order, .. })) =
        left.iter().min_by_key(|(_, manner)| manner.order)
    else {
        return Decision::Done;
    };
    let wave = left
        .iter()
        .filter(|(_, manner)| manner.order == *order)
        .filter_map(|(sidecar, manner)| {
            let run = observed
                .runs
                .get(&sidecar.name)
                .filter(|run| run.sandbox == *sandbox)?;
            let State::Running { since } = run.state else {
                return None;
            };
            Some(Target {
                name: sidecar.name.clone(),
                run: run.clone(),
                manner: *manner,
                due: ended.max(since).plus(manner.delay),
            })
        });
    match wave.collect::<Vec<_>>() {
        wave if wave.is_empty() => {
            Decision::Wait(format!("the sidecar {} is yet to start", first.name))
        }
        wave => Decision::Stop(wave),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pod::tests::from_yaml;
    use crate::sidecars::classify::classify;

    /// `states` is `name=running`, `name=created` or `name=CODE`, with `@old` for a run in an earlier sandbox.
    fn verdict(pod: &str, states: &str) -> String {
        let pod: Pod = from_yaml(pod);
        let runs = states
            .split_whitespace()
            .filter_map(|item| item.split_once('='))
            .map(|(name, state)| {
                let (state, sandbox) = state.split_once('@').unwrap_or((state, "new"));
                let state = match state {
                    "running" | "stuck" => State::Running { since: Moment(0) },
                    "created" => State::Created,
                    code => State::Exited {
                        code: code.parse().unwrap(),
                        at: Moment(1000),
                    },
                };
                (
                    name.to_owned(),
                    Run {
                        id: name.into(),
                        sandbox: sandbox.into(),
                        state,
                    },
                )
            });
        let observed = Observed {
            sandbox: Some("new".into()),
            runs: runs.collect(),
        };
        let given_up = states
            .split_whitespace()
            .filter_map(|item| item.strip_suffix("=stuck"))
            .map(String::from)
            .collect();
        match decide(
            &pod,
            &classify(&pod, &Default::default()),
            &observed,
            &given_up,
        ) {
            Decision::Stop(wave) => wave
                .iter()
                .map(|target| format!("stop {} at {};", target.name, target.due.0))
                .collect(),
            Decision::Wait(why) => why,
            Decision::Done => "done".into(),
        }
    }

    #[test]
    fn finished_for_good() {
        let rule = |operator, action| {
            format!(
                "restartPolicy: Never, restartPolicyRules: [{{action: {action}, exitCodes: {{operator: {operator}, values: [42]}}}}]"
            )
        };
        let stop = "stop istio-proxy at 1000;";
        for (policy, main, states, want) in [
            ("Never", "", "a=0 b=0", stop),
            ("Never", "", "a=1 b=128", stop),
            ("Never", "", "a=0 b=running", "b has not finished"),
            ("Never", "", "a=0 b=created", "b has not finished"),
            ("Never", "", "a=0", "b has not been created yet"),
            (
                "Never",
                "",
                "a=0@old b=0",
                "a ran in an earlier sandbox, and may run again",
            ),
            ("Never", "", "a=0 b=0 init=running debugger=running", stop),
            ("OnFailure", "", "a=0 b=0", stop),
            ("OnFailure", "", "a=0 b=1", "b will be restarted"),
            (
                "OnFailure",
                "",
                "a=0@old b=0",
                "a ran in an earlier sandbox, and may run again",
            ),
            (
                "OnFailure",
                "restartPolicy: Never",
                "a=0@old b=0",
                "a ran in an earlier sandbox, and may run again",
            ),
            (
                "OnFailure",
                "livenessProbe: {}",
                "a=0 b=0",
                "a has exited, and kubelet may yet restart it for a failed probe",
            ),
            ("OnFailure", "restartPolicy: Never", "a=1 b=0", stop),
            ("Always", "", "a=0 b=0", "a has the restart policy Always"),
            (
                "Never",
                "restartPolicy: Always",
                "a=0 b=0",
                "a has the restart policy Always",
            ),
            (
                "Never",
                "restartPolicy: OnFailure",
                "a=1 b=0",
                "a will be restarted",
            ),
            (
                "Never",
                "restartPolicy: FromTheFuture",
                "a=0 b=0",
                "a has a restart policy that Bookend does not know",
            ),
            (
                "Never",
                &rule("In", "Restart"),
                "a=42 b=0",
                "a will be restarted",
            ),
            ("Never", &rule("In", "Restart"), "a=1 b=0", stop),
            (
                "Never",
                &rule("NotIn", "Restart"),
                "a=0 b=0",
                "a will be restarted",
            ),
            (
                "Never",
                &rule("In", "RestartAllContainers"),
                "a=42 b=0",
                "the exit of a restarts the whole pod",
            ),
        ] {
            let containers = format!("[{{name: a, {main}}}, {{name: b}}, {{name: istio-proxy}}]");
            let pod = format!(
                "spec: {{restartPolicy: {policy}, initContainers: [{{name: init, restartPolicy: Always}}], containers: {containers}}}"
            );
            assert_eq!(
                verdict(&pod, &format!("{states} istio-proxy=running")),
                want,
                "{policy} {main} {states}"
            );
        }
    }

    #[test]
    fn an_exit_code_is_moot_only_for_a_main_that_never_restarts() {
        let rules = "restartPolicy: Never, restartPolicyRules: [{action: Restart, exitCodes: {operator: In, values: [42]}}]";
        for (policy, main, name, want) in [
            ("Never", "", "a", true),
            ("OnFailure", "restartPolicy: Never", "a", true),
            ("OnFailure", "", "a", false),
            ("Never", "restartPolicy: OnFailure", "a", false),
            ("Never", rules, "a", false),
            ("Never", "", "istio-proxy", false),
            ("Never", "", "init", false),
        ] {
            let containers = format!(
                "initContainers: [{{name: init}}], containers: [{{name: a, {main}}}, {{name: istio-proxy}}]"
            );
            let pod: Pod = from_yaml(&format!("spec: {{restartPolicy: {policy}, {containers}}}"));
            assert_eq!(
                code_is_moot(&pod, &classify(&pod, &Default::default()), name),
                want,
                "{policy} {main} {name}"
            );
        }
    }

    #[test]
    fn shippers_go_first_and_the_mesh_last() {
        let pod = "spec: {restartPolicy: OnFailure, containers: [{name: istio-proxy}, {name: a}, {name: fluent-bit}, {name: xray-daemon}]}";
        for (states, want) in [
            (
                "fluent-bit=running xray-daemon=running",
                "stop fluent-bit at 6000;stop xray-daemon at 1000;",
            ),
            ("xray-daemon=0", "the sidecar fluent-bit is yet to start"),
            (
                "fluent-bit=1 xray-daemon=0",
                "the sidecar fluent-bit is yet to start",
            ),
            (
                "fluent-bit=stuck xray-daemon=0",
                "stop istio-proxy at 1000;",
            ),
            ("fluent-bit=0 xray-daemon=0", "stop istio-proxy at 1000;"),
            ("fluent-bit=0 xray-daemon=0 istio-proxy=0", "done"),
        ] {
            assert_eq!(
                verdict(pod, &format!("a=0 istio-proxy=running {states}")),
                want,
                "{states}"
            );
        }
    }

    #[test]
    fn a_pod_being_deleted_is_kubelets() {
        let pod = "{metadata: {deletionTimestamp: x}, spec: {restartPolicy: Never, containers: [{name: a}, {name: istio-proxy}]}}";
        assert!(verdict(pod, "a=0 istio-proxy=running").contains("being deleted"));
    }

    #[test]
    fn only_a_late_and_unforced_end_counts_as_the_sidecars_own() {
        let running = Pod::default();
        let deleted: Pod = from_yaml("metadata: {deletionTimestamp: x}");
        let exited = |code, at| State::Exited {
            code,
            at: Moment(at),
        };
        for (pod, state, want_seconds) in [
            (&running, exited(0, 8000), Some(3)),
            (&running, exited(1, 8000), Some(3)),
            (&running, exited(0, 4000), None),
            (&running, exited(137, 8000), None),
            (&deleted, exited(0, 8000), None),
            (&running, State::Running { since: Moment(0) }, None),
        ] {
            let late = ended_by_itself_after(pod, state, Moment(5000));
            assert_eq!(late.map(|late| late.as_secs()), want_seconds, "{state:?}");
        }
    }
}
