//! A model of what containerd does for kubelet, and of the containers' programs.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::script::{Role, Script};
use super::world::{Exit, Occasion, Run, RunId, Sandbox, World, between, chance};
use super::{init, nri, promises};
use crate::clients::nri::Adjustment;
use crate::host::store;
use crate::model::time::Moment;
use crate::sidecars::start::hook::Record;
use crate::sidecars::start::progress::Readiness;

const HOOK_POLL: Duration = Duration::from_millis(200);
const START_TIMEOUT: Duration = Duration::from_secs(300);

pub(super) async fn run_sandbox(world: &World, uid: &str) {
    world.until_runtime_is_up().await;
    world.with_pod(uid, |pod| {
        let id = format!("{uid}.sandbox-{}", pod.sandboxes.len());
        pod.note(format!("{id} is ready"));
        pod.sandboxes.push(Sandbox {
            id,
            created: Moment::now(),
            is_ready: true,
        });
    });
}

/// Fails if a plugin refuses the container.
pub(super) async fn create_and_start(
    world: &Arc<World>,
    uid: &str,
    container: usize,
) -> Result<(), ()> {
    world.until_runtime_is_up().await;
    // No plugin registers between this call and the container's creation.
    let mut plugins = world.plugins.lock().await;
    let (sandbox, mut asked, mut run) = world.with_pod(uid, |pod| {
        let run = Run {
            container,
            attempt: pod.latest_run(container).map_or(0, |last| last.attempt + 1),
            sandbox: pod.sandboxes.len() - 1,
            annotations: Default::default(),
            command: vec!["program".into()],
            created: Moment::now(),
            started: None,
            exit: None,
            is_exit_shown: false,
            stop_signal: CancellationToken::new(),
            kubelets_stop: None,
            has_ended: CancellationToken::new(),
        };
        let (sandbox, asked) = nri::describe(pod, &pod.id(pod.runs.len()), &run);
        (sandbox, asked, run)
    });
    let adjustment = match plugins.create(world, &sandbox, &mut asked).await {
        Ok(adjustment) => adjustment,
        Err(why) => {
            promises::check_refusal(world, uid, container, &why);
            // containerd clears up after the creation, and tells of a stop.
            asked.id += "-refused";
            plugins.tell(world, "StopContainer", &sandbox, &asked).await;
            return Err(());
        }
    };
    run.annotations = asked.annotations.clone();
    if !adjustment.args.is_empty() {
        run.command = adjustment.args.clone();
    }
    let id = world.with_pod(uid, |pod| {
        let id = pod.id(pod.runs.len());
        pod.note(format!("{} is created as {id}", asked.name));
        pod.runs.push(run);
        id
    });
    promises::check_identity(world, &id, &adjustment);
    promises::check_init(world, &id);
    drop(plugins);

    sleep(between(20, 150)).await;
    world.with_pod(uid, |pod| pod.runs[id.index].started = Some(Moment::now()));
    nri::tell(world, "PostStartContainer", &id).await;
    tokio::spawn(live(world.clone(), id, adjustment));
    Ok(())
}

/// As kubelet asks for it: the call returns when CRI shows the exit.
pub(super) async fn stop(world: &World, id: &RunId, occasion: Occasion) {
    world.until_runtime_is_up().await;
    let has_ended = world.with_pod(&id.uid, |pod| {
        pod.note(format!("kubelet stops {id}"));
        let run = &mut pod.runs[id.index];
        if !run.stop_signal.is_cancelled() {
            run.kubelets_stop = Some(occasion);
        }
        run.stop_signal.cancel();
        run.has_ended.clone()
    });
    has_ended.cancelled().await;
}

/// A container, from its start until kubelet has seen its end.
async fn live(world: Arc<World>, id: RunId, adjustment: Adjustment) {
    let (script, container, stop_signal) = world.with_pod(&id.uid, |pod| {
        let run = &pod.runs[id.index];
        (pod.script.clone(), run.container, run.stop_signal.clone())
    });
    let own = &script.containers[container];
    let stopped = async {
        if !adjustment.args.is_empty() {
            return init::run(&world, &id, own, &adjustment).await;
        }
        stop_signal.cancelled().await;
        sleep(own.time_to_stop).await;
        own.code_at_stop().into()
    };
    let (code, has_done_its_work) = tokio::select! {
        biased;
        ending = run_program(&world, &id, &script, container, &adjustment) => ending,
        code = stopped => (code, false),
    };
    world.with_pod(&id.uid, |pod| {
        pod.note(format!("{id} exits with {code}"));
        pod.runs[id.index].exit = Some(Exit {
            code,
            at: Moment::now(),
            has_done_its_work,
        });
    });

    // NRI tells of an exit before CRI shows it, and kubelet looks once a second.
    sleep(between(2, 16)).await;
    nri::tell(&world, "StopContainer", &id).await;
    let is_slow = world.lock().is_runtime_slow && chance(0.5);
    sleep(if is_slow {
        between(1000, 8000)
    } else {
        between(20, 140)
    })
    .await;
    world.until_runtime_is_up().await;
    let wake = world.with_pod(&id.uid, |pod| {
        let run = &mut pod.runs[id.index];
        run.is_exit_shown = true;
        run.has_ended.cancel();
        pod.note(format!("CRI shows the exit of {id}"));
        pod.wake_kubelet.clone()
    });
    sleep(between(0, 1000)).await;
    wake.notify_one();
}

/// Gives the exit code, and whether the program ran.
async fn run_program(
    world: &World,
    id: &RunId,
    script: &Script,
    container: usize,
    adjustment: &Adjustment,
) -> (i32, bool) {
    if let Err(why) = pass_hold(world, id, adjustment).await {
        promises::check_failed_start(world, id, &why);
        return (1, false);
    }
    let own = &script.containers[container];
    if own.role == Role::Main {
        promises::check_order_of_start(world, id);
    }
    let attempt = world.with_pod(&id.uid, |pod| pod.runs[id.index].attempt);
    let first_part = own.time.mul_f64(fastrand::f64());
    sleep(first_part).await;
    if own.restart.is_some() && attempt == 0 {
        world.lock().count("restarts by kubelet");
        world.with_pod(&id.uid, |pod| {
            pod.to_restart.insert(container);
            pod.wake_kubelet.notify_one();
        });
    }
    if own.role != Role::Main {
        return std::future::pending().await;
    }
    sleep(own.time - first_part).await;
    (i32::from(attempt < own.failures), true)
}

/// What the start hook does, or the mount that no runtime can make.
async fn pass_hold(world: &World, id: &RunId, adjustment: &Adjustment) -> Result<(), String> {
    let mut mounts = adjustment.mounts.iter();
    if let Some(failing) = mounts.find(|mount| mount.source.starts_with("/dev/null/")) {
        return Err(failing.source.clone());
    }
    if adjustment.hooks.is_none() {
        return Ok(());
    }
    world.lock().count("holds");
    let wait = async {
        loop {
            let record = store::peek::<Record>(world.state_folder.path(), &id.uid, "start/state");
            match record.map(|record| record.progress) {
                Some(Readiness::Ready) => return Ok(()),
                Some(Readiness::Failed(why)) => return Err(why),
                Some(Readiness::Waiting(_)) | None => sleep(HOOK_POLL).await,
            }
        }
    };
    let outcome = timeout(START_TIMEOUT, wait).await;
    outcome.unwrap_or(Err("the hook timed out".into()))
}
