//! Random pods under a model of kubelet, with hints that are lost and repeated.
//!
//! The model knows each container's true role and restart behaviour from how the pod was generated, and shares no code
//! with `classify` or `decide`.

use std::collections::BTreeSet;

use proptest::prelude::*;
use serde_json::json;

use super::catalogue::Kind;
use super::classify::classify;
use super::decide::{Decision, decide};
use crate::clients::cri::{Observed, Run, State};
use crate::model::pod::Pod;
use crate::model::time::Moment;

#[derive(Clone, Debug)]
struct Model {
    kind: Kind,
    /// The container's own policy: whether it restarts on failure.
    on_failure: Option<bool>,
    /// A rule that restarts it on exit code 42.
    rule: bool,
    has_liveness_probe: bool,
}

#[derive(Clone, Debug)]
enum Step {
    /// Kubelet creates or starts the container, if it is due.
    Advance(usize),
    Exit(usize, i32),
    /// Kubelet stops the container for its liveness probe, and it exits with 0.
    FailProbe(usize),
    /// The containers that are running exit with this code.
    ReplaceSandbox(i32),
    /// Kubelet reports the pod's status, if it is between two passes.
    Report,
}

struct World {
    pod: Pod,
    models: Vec<Model>,
    on_failure: bool,
    observed: Observed,
    serial: usize,
    /// The containers that kubelet's present pass is yet to start, whatever their policy says.
    to_start: BTreeSet<usize>,
}

impl World {
    fn new(models: Vec<Model>, on_failure: bool, by_mains: bool) -> Self {
        let policy = |on_failure| if on_failure { "OnFailure" } else { "Never" };
        let known = ["istio-proxy", "fluent-bit", "vault-agent"];
        let name = |i: usize| match (models[i].kind, known.get(i)) {
            (Kind::Sidecar, Some(name)) => (*name).to_owned(),
            _ => format!("c{i}"),
        };
        let named = |kind| {
            (0..models.len())
                .filter(|i| models[*i].kind == kind)
                .map(name)
                .collect::<Vec<_>>()
                .join(", ")
        };
        let containers = models.iter().enumerate().map(|(i, model)| {
            let rules = model.rule.then(|| json!({"action": "Restart", "exitCodes": {"operator": "In", "values": [42]}}));
            let probe = model.has_liveness_probe.then(|| json!({}));
            json!({"name": name(i), "livenessProbe": probe, "restartPolicy": model.on_failure.map(policy), "restartPolicyRules": Vec::from_iter(rules)})
        });
        let (key, list) = if by_mains {
            ("main", named(Kind::Main))
        } else {
            ("sidecars", named(Kind::Sidecar))
        };
        let pod = json!({
            "metadata": {"annotations": {format!("bookend.dev/{key}"): list, "bookend.dev/ignore": named(Kind::Ignored)}},
            "spec": {"restartPolicy": policy(on_failure), "containers": containers.collect::<Vec<_>>()},
        });
        let observed = Observed {
            sandbox: Some("first".into()),
            ..Observed::default()
        };
        Self {
            pod: serde_json::from_value(pod).unwrap(),
            models,
            on_failure,
            observed,
            serial: 0,
            to_start: BTreeSet::new(),
        }
    }

    fn run(&self, i: usize) -> Option<&Run> {
        self.observed.runs.get(&self.pod.spec.containers[i].name)
    }

    fn can_still_run(&self, i: usize) -> bool {
        let model = &self.models[i];
        match self.run(i).map(|run| run.state) {
            _ if self.to_start.contains(&i) => true,
            Some(State::Exited { code, .. }) => {
                (model.rule && code == 42)
                    || (model.on_failure.unwrap_or(self.on_failure) && code != 0)
            }
            _ => true,
        }
    }

    fn set(&mut self, i: usize, state: State) {
        self.serial += 1;
        let id = match self.run(i) {
            Some(run) if state != State::Created => run.id.clone(),
            _ => self.serial.to_string(),
        };
        self.to_start.remove(&i);
        let run = Run {
            id,
            sandbox: self.observed.sandbox.clone().unwrap(),
            state,
        };
        self.observed
            .runs
            .insert(self.pod.spec.containers[i].name.clone(), run);
    }

    fn apply(&mut self, step: &Step) {
        let count = self.models.len();
        match *step {
            Step::Advance(i) => match self.run(i % count).map(|run| run.state) {
                Some(State::Created) => self.set(i % count, State::Running { since: Moment(0) }),
                Some(State::Running { .. }) => {}
                _ if self.can_still_run(i % count) => self.set(i % count, State::Created),
                _ => {}
            },
            Step::Exit(i, code) => {
                if matches!(
                    self.run(i % count).map(|run| run.state),
                    Some(State::Created | State::Running { .. })
                ) {
                    self.set(
                        i % count,
                        State::Exited {
                            code,
                            at: Moment(0),
                        },
                    );
                }
            }
            // A pod that never restarts gets no second sandbox.
            Step::ReplaceSandbox(code) if self.on_failure => self.replace_sandbox(code),
            Step::ReplaceSandbox(_) => {}
            Step::FailProbe(i) => self.fail_probe(i % count),
            Step::Report if self.to_start.is_empty() => self.report(),
            Step::Report => {}
        }
    }

    fn fail_probe(&mut self, i: usize) {
        let model = &self.models[i];
        let restarts = model.has_liveness_probe && model.on_failure.unwrap_or(self.on_failure);
        let state = self.run(i).map(|run| run.state);
        if restarts && matches!(state, Some(State::Running { .. })) {
            self.apply(&Step::Exit(i, 0));
            self.to_start.insert(i);
        }
    }

    fn replace_sandbox(&mut self, code: i32) {
        for i in 0..self.models.len() {
            let state = self.run(i).map(|run| run.state);
            let has_succeeded = matches!(state, Some(State::Exited { code: 0, .. }));
            let is_done = has_succeeded && self.models[i].on_failure.unwrap_or(true);
            self.apply(&Step::Exit(i, code));
            if !is_done {
                self.to_start.insert(i);
            }
        }
        self.serial += 1;
        self.observed.sandbox = Some(self.serial.to_string());
    }

    fn report(&mut self) {
        let statuses = self.observed.runs.values().map(|run| {
            let ended = matches!(run.state, State::Exited { .. }).then(|| json!({}));
            let status = json!({"containerID": run.id, "state": {"terminated": ended}});
            serde_json::from_value(status).unwrap()
        });
        self.pod.status.container_statuses = statuses.collect();
    }

    /// What the daemon does on a hint.
    fn wake(&mut self) {
        let roles = classify(&self.pod, &Default::default());
        let Decision::Stop(wave) = decide(&self.pod, &roles, &self.observed, &BTreeSet::new())
        else {
            return;
        };
        for target in wave {
            let i = self
                .pod
                .spec
                .containers
                .iter()
                .position(|container| container.name == target.name)
                .unwrap();
            assert_eq!(
                self.models[i].kind,
                Kind::Sidecar,
                "stopped {}",
                target.name
            );
            let mains: Vec<_> = (0..self.models.len())
                .filter(|i| self.models[*i].kind == Kind::Main)
                .collect();
            assert!(
                !mains.is_empty(),
                "stopped a container of a pod with no main"
            );
            assert!(
                mains.iter().all(|main| !self.can_still_run(*main)),
                "stopped while a main can still run"
            );
            self.apply(&Step::Exit(i, 0));
        }
    }
}

fn models() -> impl Strategy<Value = Vec<Model>> {
    let kind = prop::sample::select(vec![
        Kind::Main,
        Kind::Main,
        Kind::Sidecar,
        Kind::Sidecar,
        Kind::Ignored,
    ]);
    let model = (
        kind,
        prop::option::weighted(0.3, any::<bool>()),
        prop::bool::weighted(0.2),
        prop::bool::weighted(0.3),
    );
    prop::collection::vec(
        model.prop_map(|(kind, on_failure, rule, has_liveness_probe)| Model {
            has_liveness_probe,
            kind,
            on_failure,
            rule,
        }),
        1..7,
    )
}

/// Steps, each with the number of hints that it causes.
fn steps() -> impl Strategy<Value = Vec<(Step, usize)>> {
    let step = prop_oneof![
        12 => (0..60usize).prop_map(Step::Advance),
        8 => (0..60usize, prop::sample::select(vec![0, 0, 0, 1, 42, 128])).prop_map(|(i, code)| Step::Exit(i, code)),
        3 => (0..60usize).prop_map(Step::FailProbe),
        1 => prop::sample::select(vec![0, 137]).prop_map(Step::ReplaceSandbox),
        4 => Just(Step::Report),
    ];
    prop::collection::vec((step, 0..3usize), 0..80)
}

proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn only_sidecars_are_stopped_only_after_the_mains_and_all_in_the_end(
        models in models(), on_failure: bool, by_mains: bool, steps in steps(),
    ) {
        let has_main = models.iter().any(|model| model.kind == Kind::Main);
        let mut world = World::new(models, on_failure, by_mains && has_main);
        for (step, hints) in &steps {
            world.apply(step);
            (0..*hints).for_each(|_| world.wake());
        }
        // Every container that is due starts, every main succeeds, and only the periodic pass looks.
        let count = world.models.len();
        for i in 0..count {
            world.apply(&Step::Advance(i));
            world.apply(&Step::Advance(i));
            if world.models[i].kind == Kind::Main {
                world.apply(&Step::Exit(i, 0));
            }
        }
        world.apply(&Step::Report);
        (0..count).for_each(|_| world.wake());
        for i in (0..count).filter(|i| has_main && world.models[*i].kind == Kind::Sidecar) {
            prop_assert!(!world.can_still_run(i), "sidecar {} was never stopped", i);
        }
    }
}
