//! What the simulation asserts. Each message begins with the number of its promise in `docs/testing.md`.
//!
//! Promise 1, that no API object is changed, is checked by the model of the API server, which knows no other write than a
//! token's request.

use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

use super::api_server::token_of;
use super::script::{Identity, Role};
use super::world::{Occasion, PodState, RunId, State, Tally, World};
use crate::clients::nri::Adjustment;
use crate::host::store::Store;
use crate::model::time::Moment;

/// On a node with no faults, a sidecar is told to stop within this time, whatever the other pods do.
const TIME_TO_STOP: Duration = Duration::from_secs(3);

/// The same for the end of a wait, from when the last sidecar is ready.
const TIME_TO_NOTICE: Duration = Duration::from_secs(1);

/// Whatever has failed, an init passes its signal on within the grace period, which is Kubernetes's default.
pub(super) const GRACE_PERIOD: Duration = Duration::from_secs(30);

/// By the truth, and by what kubelet has set out to do.
fn can_still_run(pod: &PodState, main: usize) -> bool {
    let exit = pod.latest_run(main).and_then(|run| run.exit);
    let is_over = exit.is_some_and(|exit| exit.code == 0 || !pod.script.restarts_on_failure);
    !is_over || pod.to_start.contains(&main)
}

/// The daemon has asked the runtime to stop this run.
pub(super) fn check_stop(state: &mut State, id: &RunId, timeout_seconds: i64, has_faults: bool) {
    let pod = state.pods.get_mut(&id.uid).unwrap();
    let run = &pod.runs[id.index];
    if run.exit.is_some() || (run.stop_signal.is_cancelled() && timeout_seconds > 0) {
        return;
    }
    let script = &pod.script;
    let mains = || script.with_role(Role::Main);
    let exits = mains().filter_map(|main| Some(pod.latest_run(main)?.exit?.at));
    let due = exits.chain(run.started).max().unwrap_or_default();
    // Kubelet stops every container of such a pod anyway.
    let is_going_anyway = pod.is_deleted || !pod.sandboxes[run.sandbox].is_ready;
    let broken = match script.containers[run.container].role {
        Role::Main => Some("6: a main container was stopped"),
        Role::UnsafeSidecar if !run.has_init() => {
            Some("2: a sidecar was stopped that exits with 2")
        }
        _ if timeout_seconds == 0 => Some("2: a sidecar was killed that would have exited with 0"),
        _ if is_going_anyway => None,
        _ if mains().any(|main| can_still_run(pod, main)) => {
            Some("6: a sidecar was stopped while a main container could still run")
        }
        _ if !has_faults && Moment::now().since(due) > TIME_TO_STOP => {
            Some("4: a sidecar was stopped late")
        }
        _ => None,
    };
    pod.note(format!("the daemon stops {id}"));
    state.count("stops");
    if let Some(promise) = broken {
        state.break_promise(&id.uid, promise);
    }
}

/// The container has been created.
pub(super) fn check_init(world: &World, id: &RunId) {
    let is_right = world.with_pod(&id.uid, |pod| {
        let run = &pod.runs[id.index];
        let is_sidecar = pod.script.containers[run.container].role != Role::Main;
        let is_wanted = is_sidecar && pod.script.keeps_sidecars_alive;
        // A restart does not wait for a daemon.
        let is_excused = is_wanted && world.has_faults && run.attempt > 0;
        // On a node the tracer would stop it, and the model has none.
        if is_excused && !run.has_init() {
            pod.is_given_up.cancel();
        }
        run.has_init() == is_wanted || is_excused
    });
    if !is_right {
        let promise = "7: a sidecar lacks its init, or another container has one";
        world.lock().break_promise(&id.uid, promise);
    }
}

/// An init passes on the stop signal that it has had since `signalled`.
pub(super) fn check_turn(world: &World, id: &RunId, signalled: Moment) {
    let now = Moment::now();
    let (occasion, broken) = world.with_pod(&id.uid, |pod| {
        pod.note(format!("the init of {id} passes the signal on"));
        let run = &pod.runs[id.index];
        let mains = pod.script.with_role(Role::Main);
        let mains = mains.filter_map(|main| pod.latest_run(main));
        let exits: Option<Vec<_>> = mains.map(|main| Some(main.exit?.at)).collect();
        let due = exits.map(|exits| exits.into_iter().fold(signalled, Moment::max));
        let is_late = |due| now.since(due) > TIME_TO_STOP;
        let is_ending = pod.is_deleted || !pod.sandboxes[run.sandbox].is_ready;
        let broken = match (run.kubelets_stop, due) {
            _ if now.since(signalled) >= GRACE_PERIOD => {
                Some("7: an init held its signal too long")
            }
            _ if world.has_faults => None,
            (Some(Occasion::EndOfAll), None) => Some("7: a sidecar went before a main container"),
            (Some(Occasion::EndOfAll), Some(due)) if is_late(due) => {
                Some("7: a sidecar's turn came late")
            }
            (Some(Occasion::Restart), _) if !is_ending && is_late(signalled) => {
                Some("7: a signal for the sidecar alone was held up")
            }
            _ => None,
        };
        (run.kubelets_stop, broken)
    });
    let mut state = world.lock();
    state.count(match occasion {
        Some(Occasion::EndOfAll) => "signals through an init at a pod's end",
        Some(Occasion::Restart) => "signals through an init for a restart",
        None => "stops through an init",
    });
    if let Some(promise) = broken {
        state.break_promise(&id.uid, promise);
    }
}

/// The container has been created with this.
pub(super) fn check_identity(world: &World, id: &RunId, adjustment: &Adjustment) {
    let identity = world.with_pod(&id.uid, |pod| pod.script.identity);
    let token_in = |variable: &str| {
        let path = &adjustment
            .env
            .iter()
            .find(|set| set.name == variable)?
            .value;
        let on_host = adjustment.mounts.iter().find_map(|mount| {
            let rest = Path::new(path).strip_prefix(&mount.destination).ok()?;
            Some(Path::new(&mount.source).join(rest))
        });
        std::fs::read_to_string(on_host?).ok()
    };
    let is_right = match identity.token() {
        Some((_, variable)) => token_in(variable) == Some(token_of(&id.uid)),
        None => identity != Identity::Unreadable && adjustment.env.is_empty(),
    };
    let mut state = world.lock();
    state.count("containers");
    if !is_right {
        state.break_promise(&id.uid, "3: a container started without its identity");
    }
}

/// Where the start hook is not safe, a main container waits by a refusal.
fn has_to_wait(pod: &PodState, container: usize) -> bool {
    let is_ready = |sidecar| {
        let run = pod.latest_run(sidecar).filter(|run| run.exit.is_none());
        let since = run.and_then(|run| pod.ready_since(run));
        since.is_some_and(|since| Moment::now().since(since) > TIME_TO_NOTICE)
    };
    pod.script.waits_for_sidecars
        && pod.script.containers[container].role == Role::Main
        && !pod.script.sidecars().all(is_ready)
}

pub(super) fn check_refusal(world: &World, uid: &str, container: usize, why: &str) {
    let is_right = world.with_pod(uid, |pod| {
        pod.note(format!("{} is refused: {why}", pod.name(container)));
        pod.script.identity == Identity::Unreadable || has_to_wait(pod, container)
    });
    let mut state = world.lock();
    state.count("refusals");
    if !world.has_faults && !is_right {
        state.break_promise(uid, "4: a container was refused on a node with no faults");
    }
}

/// A main's program begins.
pub(super) fn check_order_of_start(world: &World, id: &RunId) {
    let is_early = world.with_pod(&id.uid, |pod| {
        pod.note(format!("the program of {id} begins"));
        let has_been_ready = |sidecar| {
            let mut runs = pod.runs.iter().filter(|run| run.container == sidecar);
            runs.any(|run| pod.ready_since(run).is_some())
        };
        // A restart that kubelet tries only once is not held.
        let is_first_run = pod.runs[id.index].attempt == 0;
        pod.script.waits_for_sidecars && is_first_run && !pod.script.sidecars().all(has_been_ready)
    });
    if is_early {
        let promise = "a main container ran before its sidecars were ready";
        world.lock().break_promise(&id.uid, promise);
    }
}

/// Bookend has kept a main's program from running. The model's sidecars all get ready.
pub(super) fn check_failed_start(world: &World, id: &RunId, why: &str) {
    let is_excused = world.with_pod(&id.uid, |pod| {
        pod.note(format!("{id} is not started: {why}"));
        pod.is_deleted || !pod.lost_restarts.is_empty()
    });
    if !is_excused {
        let promise = "Bookend failed a main container that would have run";
        world.lock().break_promise(&id.uid, promise);
    }
}

pub(super) fn check_token(state: &mut State, uid: &str, account: &str, audiences: &Value) {
    let identity = state.scripts.get(uid).map(|script| script.identity);
    let is_own = identity.is_some_and(|identity| {
        let audience = identity.token().map(|(audience, _)| audience);
        identity.account() == account && *audiences == json!([audience])
    });
    if !is_own {
        state.break_promise(uid, "5: the daemon asked for a token that is no pod's own");
    }
}

/// The pod has ended.
pub(super) fn check_outcome(state: &mut State, uid: &str, has_faults: bool) {
    state.count("pods");
    let pod = &state.pods[uid];
    if pod.is_deleted {
        return;
    }
    let last_exit = |container| pod.latest_run(container).and_then(|run| run.exit);
    let has_sidecar_failed = pod
        .script
        .sidecars()
        .any(|sidecar| last_exit(sidecar).is_none_or(|exit| exit.code != 0));
    let is_cut_short = pod.script.with_role(Role::Main).any(|main| {
        let is_excused = has_faults && pod.lost_restarts.contains(&main);
        !is_excused && !last_exit(main).is_some_and(|exit| exit.has_done_its_work)
    });
    // Kubelet tries only once to restart a container that has exited with 0. The manual has this among the gate's limits.
    if !pod.lost_restarts.is_empty() {
        state.count("pods whose one try at a restart was refused");
    }
    if has_sidecar_failed || is_cut_short {
        state.break_promise(
            uid,
            "2: the pod did not end as its main containers would have had it",
        );
    }
}

pub(super) fn report_unfinished(world: &World) {
    let mut state = world.lock();
    let uid = state.pods.keys().next().cloned().unwrap_or_default();
    state.break_promise(&uid, "4: a pod never ended");
}

pub(super) fn check_cleared(world: &World) {
    let store = Store::open(world.state_folder.path()).unwrap();
    if let Some(uid) = store.pods().first() {
        world
            .lock()
            .break_promise(uid, "a pod's files were left on the node");
    }
}

/// A run that met none of these would show nothing.
pub(super) fn assert_that_all_was_tried(tally: &Tally) {
    for what in [
        "stops",
        "holds",
        "stops through an init",
        "crashes behind an init",
        "signals through an init at a pod's end",
        "signals through an init for a restart",
        "refusals",
        "restarts by kubelet",
        "lost sandboxes",
        "lost events",
        "the daemon is killed",
        "a second daemon starts",
        "containerd restarts",
        "NRI drops its plugins",
        "CRI is late",
        "the API server is down",
        "watches end with 410",
    ] {
        assert!(tally.contains_key(what), "never happened: {what}");
    }
}
