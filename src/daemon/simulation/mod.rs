//! Runs the real daemon, on a paused clock, against a model of kubelet, containerd and the API server.
//!
//! A seed decides one node's pods and faults. `promises` has all that is asserted. The model shares no code with the
//! daemon's decisions, and `docs/testing.md` says which test on a real node shows each of its rules.

mod api_server;
mod containerd;
mod cri;
mod faults;
mod init;
mod kubelet;
mod nri;
mod promises;
mod script;
mod world;

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once};
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::faults::Daemons;
use self::script::Script;
use self::world::{Tally, World, between};
use crate::model::time::simulated;
use crate::sidecars::keep_alive::reports;

const PODS_ON_NODE: u64 = 200;
/// What `cargo test` runs, unoptimised. `cargo xtask simulate` sets the variables.
const USUAL_PODS: u64 = 1600;
const PODS_VARIABLE: &str = "BOOKEND_SIMULATION_PODS";
const SEED_VARIABLE: &str = "BOOKEND_SIMULATION_SEED";
/// After the last fault, every pod has to end within this time, and then to be cleared away within the next.
const TIME_TO_END: Duration = Duration::from_secs(240);
const TIME_TO_CLEAR: Duration = Duration::from_secs(90);

thread_local!(static PANICS: Cell<u32> = const { Cell::new(0) });

/// The daemon contains a panic in a pod's task, so only a hook sees it.
fn count_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANICS.set(PANICS.get() + 1);
            earlier(panic);
        }));
    });
}

async fn live(world: Arc<World>) {
    let mut daemons = Daemons::start(&world);
    sleep(Duration::from_secs(1)).await;
    let mut pods = JoinSet::new();
    let arrivals = async {
        for number in 0..PODS_ON_NODE {
            pods.spawn(kubelet::run(world.clone(), Script::draw(number)));
            sleep(between(0, 1000)).await;
        }
    };
    daemons.with_faults_during(arrivals).await;
    if timeout(TIME_TO_END, pods.join_all()).await.is_err() {
        return promises::report_unfinished(&world);
    }
    sleep(TIME_TO_CLEAR).await;
    promises::check_cleared(&world);
}

fn simulate_node(seed: u64) -> Result<Tally, String> {
    count_panics();
    let panics_before = PANICS.get();
    fastrand::seed(seed);
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_time().start_paused(true);
    // Without this, the order of what happens in one instant differs from run to run.
    #[cfg(tokio_unstable)]
    builder.rng_seed(tokio::runtime::RngSeed::from_bytes(&seed.to_le_bytes()));
    let runtime = builder.build().unwrap();
    let world = runtime.block_on(async {
        simulated::begin();
        // One node in four has no faults, and has to meet stricter promises.
        let world = World::new(!seed.is_multiple_of(4));
        live(world.clone()).await;
        simulated::end();
        world
    });
    drop(runtime);
    reports::simulated::clear();
    let mut state = world.lock();
    match state.broken_promise.take() {
        Some(report) => Err(report),
        None if PANICS.get() > panics_before => Err("the daemon panicked".into()),
        None => Ok(std::mem::take(&mut state.tally)),
    }
}

fn setting(variable: &str) -> Option<u64> {
    Some(std::env::var(variable).ok()?.parse().expect(variable))
}

#[test]
fn the_daemon_keeps_its_promises_through_faults() {
    let pods = setting(PODS_VARIABLE).unwrap_or(USUAL_PODS);
    let first_seed = setting(SEED_VARIABLE).unwrap_or(0);
    let end = first_seed + pods.div_ceil(PODS_ON_NODE);
    let next_seed = AtomicU64::new(first_seed);
    let run_nodes = || {
        let mut tally = Tally::new();
        loop {
            let seed = next_seed.fetch_add(1, Ordering::Relaxed);
            if seed >= end {
                return Ok(tally);
            }
            match simulate_node(seed) {
                Ok(more) => world::add(&mut tally, more),
                Err(report) => {
                    next_seed.store(end, Ordering::Relaxed);
                    return Err(format!(
                        "{report}\nRun this node again: cargo xtask simulate --seed {seed} --pods {PODS_ON_NODE}"
                    ));
                }
            }
        }
    };
    let began = std::time::Instant::now();
    let threads = std::thread::available_parallelism().unwrap().get();
    let mut tally = Tally::new();
    std::thread::scope(|scope| {
        let runs: Vec<_> = (0..threads).map(|_| scope.spawn(run_nodes)).collect();
        for run in runs {
            match run.join().unwrap() {
                Ok(more) => world::add(&mut tally, more),
                Err(report) => panic!("{report}"),
            }
        }
    });
    println!("{pods} pods in {:.1?}: {tally:#?}", began.elapsed());
    if pods >= USUAL_PODS {
        promises::assert_that_all_was_tried(&tally);
    }
}
