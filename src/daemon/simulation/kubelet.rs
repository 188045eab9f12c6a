//! A model of kubelet's work on one pod. It works in passes, and reports the pod's status before each.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::promises::GRACE_PERIOD;
use super::script::Script;
use super::world::{Occasion, PodState, RunId, World, between};
use super::{api_server, containerd, promises};
use crate::model::time::Moment;

/// A Job's default.
const BACKOFF_LIMIT: u32 = 6;

/// What one pass does, in this order.
#[derive(Default)]
struct Actions {
    stop: Vec<RunId>,
    stops_all: bool,
    makes_sandbox: bool,
    start: Vec<usize>,
}

/// The pod's whole life, from its creation to its removal.
pub(super) async fn run(world: Arc<World>, script: Script) {
    let script = Arc::new(script);
    let uid = &script.uid;
    api_server::until_up(&world).await;
    world.lock().scripts.insert(uid.clone(), script.clone());
    let mut pod = PodState::new(script.clone());
    pod.note("the pod is created".into());
    world.lock().pods.insert(uid.clone(), pod);
    api_server::create(&world, script.object());

    let (reports, queue) = mpsc::unbounded_channel();
    let work = async {
        sleep(between(400, 600)).await;
        tokio::select! {
            () = sync_until_ended(&world, uid, reports) => {}
            never = act_as_owner(&world, &script) => match never {},
        }
    };
    tokio::join!(work, send_reports(&world, uid, queue));
    promises::check_outcome(&mut world.lock(), uid, world.has_faults);

    sleep(between(0, 3000)).await;
    api_server::until_up(&world).await;
    api_server::delete(&world, uid);
    sleep(between(0, 3000)).await;
    world.lock().pods.remove(uid);
}

/// What befalls the pod from outside.
async fn act_as_owner(world: &World, script: &Script) -> std::convert::Infallible {
    let uid = &script.uid;
    let lose_sandbox = async {
        sleep(script.loses_sandbox_after?).await;
        let wake = world.with_pod(uid, |pod| {
            pod.sandboxes.last_mut()?.is_ready = false;
            pod.note("its sandbox dies".into());
            Some(pod.wake_kubelet.clone())
        })?;
        world.lock().count("lost sandboxes");
        sleep(between(50, 1000)).await;
        wake.notify_one();
        Some(())
    };
    let delete = async {
        let given_up = world.with_pod(uid, |pod| pod.is_given_up.clone());
        match script.is_deleted_after {
            Some(time) => _ = timeout(time, given_up.cancelled()).await,
            None => given_up.cancelled().await,
        }
        api_server::until_up(world).await;
        api_server::change(world, uid, |pod| {
            pod["metadata"]["deletionTimestamp"] =
                Moment::now().plus(GRACE_PERIOD).to_string().into();
            pod["metadata"]["deletionGracePeriodSeconds"] = GRACE_PERIOD.as_secs().into();
        });
        world.with_pod(uid, |pod| {
            pod.is_deleted = true;
            pod.note("the pod is being deleted".into());
            pod.wake_kubelet.notify_one();
        });
    };
    tokio::join!(lose_sandbox, delete);
    std::future::pending().await
}

/// Reports arrive late, and in their order.
async fn send_reports(world: &World, uid: &str, mut queue: mpsc::UnboundedReceiver<Value>) {
    let mut last = Value::Null;
    while let Some(status) = queue.recv().await {
        if status != last {
            last = status.clone();
            sleep(between(10, 200)).await;
            api_server::until_up(world).await;
            api_server::change(world, uid, |pod| pod["status"] = status);
        }
    }
}

async fn sync_until_ended(world: &Arc<World>, uid: &str, reports: mpsc::UnboundedSender<Value>) {
    let wake = world.with_pod(uid, |pod| pod.wake_kubelet.clone());
    let mut pause_after_refusal = between(100, 1000);
    loop {
        world.until_runtime_is_up().await;
        let (status, actions) = world.with_pod(uid, |pod| (status_of(pod), plan_pass(pod)));
        let _ = reports.send(status);
        let Some(actions) = actions else {
            return world.with_pod(uid, |pod| {
                pod.sandboxes
                    .iter_mut()
                    .for_each(|one| one.is_ready = false);
                pod.note("the pod has ended".into());
            });
        };
        let has_stopped_any = !actions.stop.is_empty();
        if carry_out(world, uid, actions).await {
            let _ = timeout(pause_after_refusal, wake.notified()).await;
            pause_after_refusal = between(10_000, 16_000);
        } else if !has_stopped_any {
            wake.notified().await;
        }
    }
}

fn has_succeeded(pod: &PodState, container: usize) -> bool {
    let exit = pod.latest_run(container).and_then(|run| run.shown_exit());
    exit.is_some_and(|exit| exit.code == 0)
}

fn is_due_to_start(pod: &PodState, container: usize) -> bool {
    let Some(run) = pod.latest_run(container) else {
        return true;
    };
    let has_failed = run.shown_exit().is_some_and(|exit| exit.code != 0);
    has_failed && pod.script.restarts_on_failure
}

fn alive(pod: &PodState) -> Vec<RunId> {
    let indexes = (0..pod.runs.len()).filter(|index| !pod.runs[*index].is_exit_shown);
    indexes.map(|index| pod.id(index)).collect()
}

fn has_ended(pod: &PodState) -> bool {
    let mut containers = 0..pod.script.containers.len();
    alive(pod).is_empty() && (pod.is_deleted || !containers.any(|one| is_due_to_start(pod, one)))
}

/// `None` when the pod has ended.
fn plan_pass(pod: &mut PodState) -> Option<Actions> {
    if has_ended(pod) {
        return None;
    }
    let to_restart = std::mem::take(&mut pod.to_restart);
    let containers = 0..pod.script.containers.len();
    let mut actions = Actions {
        stops_all: pod.is_deleted || !pod.has_ready_sandbox(),
        ..Actions::default()
    };
    if pod.is_deleted {
        actions.stop = alive(pod);
    } else if !pod.has_ready_sandbox() {
        actions.stop = alive(pod);
        actions.makes_sandbox = true;
        actions.start = containers.filter(|one| !has_succeeded(pod, *one)).collect();
    } else {
        for container in containers {
            let running = pod
                .latest(container)
                .filter(|index| !pod.runs[*index].is_exit_shown);
            let restarted = running.filter(|_| to_restart.contains(&container));
            actions.stop.extend(restarted.map(|index| pod.id(index)));
            if restarted.is_some() || is_due_to_start(pod, container) {
                actions.start.push(container);
            }
        }
    }
    pod.to_start = actions.start.iter().copied().collect();
    Some(actions)
}

/// Says whether a container was refused. Kubelet then goes on to the next.
async fn carry_out(world: &Arc<World>, uid: &str, actions: Actions) -> bool {
    let occasion = match actions.stops_all {
        true => Occasion::EndOfAll,
        false => Occasion::Restart,
    };
    let stops = actions
        .stop
        .iter()
        .map(|id| containerd::stop(world, id, occasion));
    futures_util::future::join_all(stops).await;
    if actions.makes_sandbox {
        sleep(Duration::from_millis(50)).await;
        containerd::run_sandbox(world, uid).await;
    }
    let mut was_any_refused = false;
    for container in actions.start {
        sleep(between(10, 300)).await;
        let was_refused = containerd::create_and_start(world, uid, container)
            .await
            .is_err();
        was_any_refused |= was_refused;
        world.with_pod(uid, |pod| {
            pod.to_start.remove(&container);
            let restarts = pod.latest_run(container).map_or(0, |run| run.attempt);
            if restarts > BACKOFF_LIMIT {
                pod.is_given_up.cancel();
            }
            if was_refused && !is_due_to_start(pod, container) {
                pod.lost_restarts.insert(container);
            }
        });
    }
    was_any_refused
}

fn status_of(pod: &PodState) -> Value {
    let of_container = |container| {
        let index = pod.latest(container)?;
        let run = &pod.runs[index];
        let state = match run.shown_exit() {
            Some(exit) => json!({"terminated": {"exitCode": exit.code}}),
            None => json!({"running": {}}),
        };
        Some(json!({
            "name": pod.name(container),
            "containerID": format!("containerd://{}", pod.id(index)),
            "started": !run.is_exit_shown,
            "ready": !run.is_exit_shown && pod.ready_since(run).is_some(),
            "state": state,
        }))
    };
    let containers = 0..pod.script.containers.len();
    let phase = match has_ended(pod) {
        false => "Running",
        true if containers.clone().all(|one| has_succeeded(pod, one)) => "Succeeded",
        true => "Failed",
    };
    let statuses = Value::from_iter(containers.filter_map(of_container));
    json!({"phase": phase, "containerStatuses": statuses})
}
