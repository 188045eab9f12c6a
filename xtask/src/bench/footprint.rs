//! Memory, processor time, latency and API traffic, at 25 pods and at 250, with every provider on.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use anyhow::Result;
use node_tests::providers::{self, asking, with_variables};
use testkit::api::{self, Namespace, text};
use testkit::daemon::{Daemon, Gate, Resident, metric, resident};
use testkit::node::METADATA_ADDRESS;
use testkit::pod::{Template, idle, sidecar};
use testkit::server::Client;
use testkit::{cloud, in_parallel, pause, until_true, vault};

use super::processor;
use super::statistics::{interval, quantile};

/// The most that kubelet runs on AKS.
const PODS: usize = 250;
/// Long enough for every pod to read its Vault secret again, once.
const IDLE_SECONDS: f64 = 300.0;

const BUCKETS: [&str; 6] = ["0.0001", "0.00025", "0.0005", "0.001", "0.005", "+Inf"];

/// How many containers of prepared pods the handler has answered for within each of the buckets.
fn handled() -> [f64; 6] {
    BUCKETS.map(|most| {
        metric(
            "bookend_create_container_seconds_bucket",
            &format!("le=\"{most}\",prepared=\"true\""),
        )
    })
}

/// Bookend's calls that have ended, by kind, but for the first `earlier` lines of the audit log.
fn calls_since(earlier: usize) -> BTreeMap<String, usize> {
    let mut calls = BTreeMap::new();
    for call in api::calls_by_bookend()
        .iter()
        .skip(earlier)
        .filter(|call| call["stage"] == "ResponseComplete")
    {
        let [verb, resource, part] = [
            &call["verb"],
            &call["objectRef"]["resource"],
            &call["objectRef"]["subresource"],
        ]
        .map(text);
        *calls
            .entry(format!(
                "{verb} {resource}/{part} {}",
                call["responseStatus"]["code"]
            ))
            .or_default() += 1;
    }
    calls
}

fn open_watches() -> usize {
    let calls = api::calls_by_bookend();
    let watches = |stage: &str| {
        calls
            .iter()
            .filter(|call| call["verb"] == "watch" && call["stage"] == stage)
            .count()
    };
    watches("ResponseStarted") - watches("ResponseComplete")
}

/// A pod that every provider serves.
fn with_everything() -> Template {
    let app = with_variables(
        idle("app"),
        &[("PASSWORD", "vault:secret/data/app#password")],
    );
    asking([app])
        .azure()
        .account("every")
        .vault(&[vault::PASSWORD_FILE])
}

fn describe_memory(daemon: &Daemon) -> String {
    let all = super::memory::total_size(daemon.processes()).unwrap_or(f64::NAN);
    let private = daemon.private_memory();
    let heap = (metric("bookend_heap_bytes", "") + metric("bookend_worker_heap_bytes", "")) / 1e6;
    format!(
        "{all:.1} MB, of which {private:.1} MB is not the program's file, and {heap:.1} MB is heap in use"
    )
}

fn add_pods(team: &Namespace, daemon: &Daemon, numbers: Range<usize>) -> Result<()> {
    let before = processor::by_daemon(daemon)?;
    in_parallel(4, numbers.clone(), |n| {
        team.pod(&format!("n{n}"), &with_everything())
            .reaches("app", "running")
    });
    pause(3.0);
    let each = (processor::by_daemon(daemon)? - before) / numbers.len() as f64 * 1e3;
    println!(
        "{} pods: {}; {each:.1} ms of CPU for each pod added",
        numbers.end,
        describe_memory(daemon)
    );
    Ok(())
}

pub fn run(team: &Namespace, daemon: Daemon, gate: &Gate) -> Result<()> {
    providers::allow_audiences();
    daemon.reconfigure(providers::all_on());
    team.account("every", &providers::every_identity("bench"));
    pause(2.0);
    println!("No pods: {}", describe_memory(&daemon));
    for (role, pid) in ["gate", "gate's supervisor"].into_iter().zip(gate.pair()) {
        let Resident { all, private } = resident(pid);
        println!("The {role}: {all:.1} MB, of which {private:.1} MB is not the program's file");
    }
    let earlier_calls = api::calls_by_bookend().len();
    add_pods(team, &daemon, 0..PODS / 10)?;
    // The node has room for only one more.
    add_pods(team, &daemon, PODS / 10..PODS - 1)?;
    println!("API calls for those pods: {:?}", calls_since(earlier_calls));
    println!("Refusals: {}", metric("bookend_refused_total", "").abs());
    time_creations(team);
    time_endpoint(team)?;
    watch_at_rest(&daemon)?;
    restart(daemon);
    Ok(())
}

fn time_creations(team: &Namespace) {
    let busy = handled();
    println!(
        "CreateContainer for a prepared pod, four pods at once, within {BUCKETS:?} s: {busy:?}"
    );
    // Kubelet creates a pod's containers one at a time.
    let many = Template::new((0..100).map(|n| sidecar(&format!("c{n}"), "--run 0")))
        .azure()
        .account("app");
    team.pod("many", &many).end();
    team.delete("pods/many", None);
    until_true("the pod to go", || {
        api::get(&team.path("pods/many")).is_none()
    });
    let calm: Vec<_> = handled()
        .iter()
        .zip(busy)
        .map(|(all, earlier)| all - earlier)
        .collect();
    println!("The same, one container at a time: {calm:?}");
}

/// The pod that it starts is the last that the node has room for.
fn time_endpoint(team: &Namespace) -> Result<()> {
    cloud::federate("bench", &team.0, "every");
    let latencies = team
        .pod("endpoint", &with_everything().endpoint())
        .in_network("app", || {
            let mut client = Client::connect(METADATA_ADDRESS)?;
            let each = (0..3001).map(|_| {
                pause(0.002);
                let began = Instant::now();
                anyhow::ensure!(
                    client
                        .get("/metadata/identity/oauth2/token?resource=r", "")?
                        .status
                        == 200
                );
                Ok(began.elapsed().as_secs_f64() * 1e3)
            });
            each.collect::<Result<Vec<_>>>()
        })?;
    let at = |share| interval([&latencies[1..]], |[set]| quantile(set, share));
    println!(
        "Cached metadata token among {PODS} pods, ms: median {}, p99 {}",
        at(0.5),
        at(0.99)
    );

    Ok(())
}

fn watch_at_rest(daemon: &Daemon) -> Result<()> {
    let before = processor::by_daemon(daemon)?;
    let earlier_calls = api::calls_by_bookend().len();
    pause(IDLE_SECONDS);
    let millicores = (processor::by_daemon(daemon)? - before) / IDLE_SECONDS * 1e3;
    println!(
        "Idle with {PODS} pods: {millicores:.2} millicores, and then {}",
        describe_memory(daemon)
    );
    println!(
        "API calls meanwhile: {:?}, and {} open watch",
        calls_since(earlier_calls),
        open_watches()
    );

    Ok(())
}

fn restart(daemon: Daemon) {
    drop(daemon);
    let earlier_calls = api::calls_by_bookend().len();
    let _daemon = Daemon::start(providers::all_on());
    pause(10.0);
    let mut calls = calls_since(earlier_calls);
    calls.retain(|call, _| !call.starts_with("watch"));
    println!(
        "API calls in the 10 s after a restart: {calls:?}, and {} open watch",
        open_watches()
    );
}
