//! Starts the daemons, and brings faults on them and on the node.

use std::future::pending;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::api_server;
use super::cri::Containerd;
use super::nri::NriSocket;
use super::world::{World, between};
use crate::clients::cluster::Cluster;
use crate::clients::cri::Cri;
use crate::daemon::life::Daemon;
use crate::host::store::Store;
use crate::model::time::Moment;
use crate::providers::Services;
use crate::providers::wall::root::Launch;
use crate::sidecars::start::support::{Support, Survey};

/// To drop it is SIGKILL.
struct Process {
    sigterm: CancellationToken,
    task: AbortOnDropHandle<()>,
}

impl Process {
    fn start(world: &Arc<World>) -> Self {
        let cluster = Cluster::of(
            Box::new(api_server::Model(world.clone())),
            "node".into(),
            None,
        );
        let cri = Cri::of(Arc::new(Containerd(world.clone())), Path::new("the model"));
        let config = world.config.subscribe();
        // No pod of the model's needs a worker.
        let services = Services::new(Arc::new(cluster), cri, config, Launch::Process);
        let hook_is_safe = Support([(String::new(), Ok(()))].into());
        services.shared.get(|| Survey::that_finds(hook_is_safe));
        let store = Store::open(world.state_folder.path()).unwrap();
        let daemon = Daemon::new(store, services).unwrap();
        let connection = daemon.connection(Box::new(NriSocket(world.clone())));
        let sigterm = CancellationToken::new();
        let shutdown = sigterm.clone().cancelled_owned();
        let task = tokio::spawn(async move {
            tokio::select! {
                () = connection.keep() => {}
                ended = daemon.run(pending(), shutdown) => ended.unwrap(),
            }
        });
        Self {
            sigterm,
            task: AbortOnDropHandle::new(task),
        }
    }
}

pub(super) struct Daemons {
    world: Arc<World>,
    current: Option<Process>,
}

impl Daemons {
    pub(super) fn start(world: &Arc<World>) -> Self {
        Self {
            world: world.clone(),
            current: Some(Process::start(world)),
        }
    }

    /// The daemon, containerd and the API server each have their own faults, which may overlap. Each runs its course.
    pub(super) async fn with_faults_during(&mut self, work: impl Future<Output = ()>) {
        let world = &self.world.clone();
        let is_over = CancellationToken::new();
        let next_fault = async || {
            let pause = is_over.run_until_cancelled(sleep(between(2000, 25_000)));
            world.has_faults && pause.await.is_some()
        };
        tokio::join!(
            async {
                work.await;
                is_over.cancel();
            },
            async {
                while next_fault().await {
                    self.disturb_daemon().await;
                }
            },
            async {
                while next_fault().await {
                    disturb_runtime(world).await;
                }
            },
            async {
                while next_fault().await {
                    disturb_api_server(world).await;
                }
            },
        );
    }

    async fn disturb_daemon(&mut self) {
        let world = &self.world;
        if fastrand::bool() {
            begin(world, "the daemon is killed");
            self.current = None;
            sleep(between(0, 8000)).await;
            note(world, "a daemon starts");
            self.current = Some(Process::start(world));
            return;
        }
        begin(world, "a second daemon starts");
        let old = self.current.replace(Process::start(world)).unwrap();
        sleep(between(0, 5000)).await;
        note(world, "the first daemon gets SIGTERM");
        old.sigterm.cancel();
        old.task.await.unwrap();
        note(world, "the first daemon has exited");
    }
}

fn note(world: &World, what: &str) {
    world
        .lock()
        .faults
        .push((Moment::now(), format!("* {what}")));
}

fn begin(world: &World, fault: &'static str) {
    world.lock().count(fault);
    note(world, fault);
}

async fn disturb_runtime(world: &World) {
    let length = between(500, 8000);
    match fastrand::u8(0..4) {
        0 => {
            let mut plugins = world.plugins.lock().await;
            begin(world, "containerd restarts");
            world.is_runtime_up.send_replace(false);
            plugins.drop_all();
            drop(plugins);
            sleep(length).await;
            world.is_runtime_up.send_replace(true);
        }
        1 => {
            world.plugins.lock().await.drop_all();
            return begin(world, "NRI drops its plugins");
        }
        2 => {
            begin(world, "NRI loses events");
            world.lock().loses_events = true;
            sleep(length).await;
            world.lock().loses_events = false;
        }
        _ => {
            begin(world, "CRI is late");
            world.lock().is_runtime_slow = true;
            sleep(length).await;
            world.lock().is_runtime_slow = false;
        }
    }
    note(world, "containerd is well again");
}

async fn disturb_api_server(world: &World) {
    let objects = &world.objects;
    if fastrand::u8(0..3) == 0 {
        begin(world, "the API server is down");
        objects.send_modify(|objects| objects.is_down = true);
        sleep(between(500, 10_000)).await;
    } else {
        begin(world, "watches are late, and lists are stale");
        objects.send_modify(|objects| objects.lag = between(1000, 10_000));
        sleep(between(0, 3000)).await;
        begin(world, "watches end with 410");
        objects.send_modify(|objects| objects.compactions += 1);
        sleep(between(2000, 12_000)).await;
    }
    objects.send_modify(|objects| {
        objects.is_down = false;
        objects.lag = Duration::ZERO;
    });
    note(world, "the API server is well again");
}
