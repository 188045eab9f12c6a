//! Pods that are too large for NRI to tell a plugin of.

use std::fs;
use std::time::{Duration, Instant};

use node_tests::{UNTIL_TOLD, needs_identity, server, stored, team, tell};
use serde_json::{Value, json};
use testkit::api::{self, Namespace, Pod, text};
use testkit::daemon::{self, Daemon, Gate};
use testkit::node::incidents::Disturbance;
use testkit::node::{self, Service, containerd_logged};
use testkit::pod::*;
use testkit::{command, must, pause, until, until_true};

const REGISTRATIONS: &str = "plugin \\\"10-bookend\\\" connected";
const POLICY: &str = "/var/lib/bookend/policy.json";
const ONE_COPY_BYTES: usize = 120_000;

/// The counts of pods and containers matter here, and NRI counts stopped sandboxes too.
fn team_on_empty_node(name: &str) -> Namespace {
    until_true("earlier tests' pods to go", || {
        api::items("/api/v1/pods").is_empty()
    });
    // With an earlier daemon's policy, a gate would refuse pods that ask for nothing.
    let _ = fs::remove_file(POLICY);
    let team = team(name);
    let data = json!({"V": "x".repeat(ONE_COPY_BYTES)});
    team.create(
        "configmaps",
        &json!({"metadata": {"name": "large"}, "data": data}),
    );
    until_true("their sandboxes to go", || {
        must("ctr -n k8s.io containers list -q").is_empty()
    });
    team
}

/// It asks nothing of Bookend.
fn large(containers: usize, copies: usize) -> Template {
    let copy = |n| json!({"prefix": format!("P{n}_"), "configMapRef": {"name": "large"}});
    let env_from: Vec<Value> = (0..copies).map(copy).collect();
    let container = |n| with(idle(&format!("c{n}")), json!({"envFrom": env_from}));
    Template::new((0..containers).map(container))
}

fn run_large(team: &Namespace, containers: usize, copies: usize) -> Pod {
    let pod = team.pod("large", &large(containers, copies));
    for n in 0..containers {
        pod.reaches(&format!("c{n}"), "running");
    }
    pod
}

fn doctor(check: &str) -> String {
    let output = command("bookend doctor", &[]).output().unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    let line = report.lines().find(|line| line[6..].starts_with(check));
    line.unwrap_or_else(|| panic!("{report}")).into()
}

fn said_by_status(pointer: &str, want: &str) {
    until_true(&format!("{pointer} to say {want:?}"), || {
        let status = daemon::status();
        text(status.pointer(pointer).unwrap_or(&Value::Null)).contains(want)
    });
}

fn assert_served(team: &Namespace) {
    let job = Template::new([needs_identity("main", "true")])
        .azure()
        .account("app");
    assert_eq!(team.pod("served", &job).end(), "Succeeded");
}

#[test]
fn a_pod_that_could_crash_containerd_is_named_and_all_but_injection_goes_on() {
    if !node::containerd_splits_state() {
        return println!("not run: this containerd sends its state in one message");
    }
    let team = team_on_empty_node("crash");
    let gate = Gate::install();
    let config = json!({"tokens": {"maxAge": "1s"}});
    let daemon = Daemon::start(config.clone());
    let running = team.pod("running", &server());
    let job = Template::new([sidecar("side", "--on exit:2"), shell("main", UNTIL_TOLD)]);
    let job = team.pod("job", &job.bookend("sidecars", "side"));
    assert!(doctor("next registration").starts_with("ok"));
    assert_eq!(daemon::metric("bookend_registration_would_fail", ""), 0.0);
    run_large(&team, 6, 8);
    let warning = doctor("next registration");
    assert!(
        warning.starts_with("FAIL") && warning.contains("crash/large"),
        "{warning}"
    );
    running.reaches("app", "running");
    let main = job.pid("main");

    Service("containerd").restart();
    let containerd = Service("containerd").pid();
    said_by_status("/gateAside", "crash/large");
    said_by_status("/nri/detail", "could crash containerd");
    let token = || stored(&running, "azure/token/azure-identity-token");
    let before = token();
    until_true("a refresh", || token() != before);
    drop(daemon);
    let daemon = Daemon::spawn(config, "bookend run");
    said_by_status("/nri/detail", "could crash containerd");
    said_by_status("/notReady", "crash/large");
    assert!(doctor("gate").starts_with("FAIL  gate: it stands aside"));
    assert_eq!(daemon::metric("bookend_gate_standing_aside", ""), 1.0);
    assert_eq!(daemon::metric("bookend_registration_would_fail", ""), 1.0);
    let advice = daemon::node_setup("--gate").unwrap();
    assert!(advice.contains("stands aside"), "{advice}");

    tell(main);
    assert_eq!(job.end(), "Succeeded");
    assert_eq!(Service("containerd").pid(), containerd);

    team.delete("pods/large", Some(1));
    let _daemon = daemon.ready();
    gate.pair();
    assert!(daemon::status()["gateAside"].is_null());
    assert_served(&team);
    assert_eq!(Service("containerd").pid(), containerd);
}

#[test]
fn the_gate_stands_aside_when_containerd_keeps_dying_of_what_it_cannot_measure() {
    if !node::containerd_splits_state() {
        return println!("not run: this containerd sends its state in one message");
    }
    let team = team_on_empty_node("dying");
    let gate = Gate::install();
    team.pod("small", &Template::new([idle("a"), idle("b")]))
        .reaches("b", "running");
    run_large(&team, 6, 8);
    fs::write("/var/lib/bookend/gate-runtime-state", "/no/such/folder").unwrap();

    let crashes = || containerd_logged("slice bounds out of range");
    let before = crashes();
    let disturbance = Disturbance::may_crash_containerd();
    Service("containerd").restart();
    let daemon = Daemon::spawn(json!({}), "bookend run");
    said_by_status("/gateAside", "containerd died 2 times");
    drop(disturbance);
    assert_eq!(crashes() - before, 2);
    assert!(doctor("gate").contains("gate-registrations.json"));

    team.delete("pods/large", Some(1));
    let _daemon = daemon.ready();
    assert_eq!(gate.serving(), None);
    // The daemon lets the gate try again once its record is ten minutes old.
    must("touch -d -11min /var/lib/bookend/gate-registrations.json");
    gate.pair();
    assert_eq!(crashes() - before, 2);
}

#[test]
fn a_state_that_cannot_be_sent_is_named_and_tried_ever_less_often() {
    if !node::containerd_splits_state() {
        return println!("not run: this containerd sends its state in one message");
    }
    let team = team_on_empty_node("unsendable");
    let gate = Gate::install();
    let small = |n| team.pod(&format!("small-{n}"), &Template::new([idle("app")]));
    for pod in [0, 1, 2].map(small) {
        pod.reaches("app", "running");
    }
    run_large(&team, 16, 12);
    let failures = || containerd_logged("failed to synchronize plugin: ");
    let before = failures();
    let registered_before = containerd_logged(REGISTRATIONS);
    Service("containerd").restart();
    let containerd = Service("containerd").pid();
    let daemon = Daemon::spawn(json!({}), "bookend run");
    until_true("a second try", || failures() > before);
    let first_seen = failures();
    let began = Instant::now();
    until_true("three more", || failures() >= first_seen + 3);
    // The pauses double from half a second, less a quarter for jitter, and each follows half a second's wait.
    assert!(began.elapsed() > Duration::from_secs(3));
    said_by_status("/nri/detail", "would fail. ");
    said_by_status("/nri/detail", "unsendable/large");
    said_by_status("/gateAside", "unsendable/large");
    assert_eq!(containerd_logged(REGISTRATIONS), registered_before);

    team.delete("pods/large", Some(1));
    let _daemon = daemon.ready();
    gate.pair();
    assert_eq!(containerd_logged(REGISTRATIONS), registered_before + 1);
    assert_eq!(Service("containerd").pid(), containerd);
}

#[test]
fn the_operators_limit_refuses_a_large_container_and_no_other() {
    let team = team("limited");
    let data = json!({"V": "x".repeat(ONE_COPY_BYTES)});
    team.create(
        "configmaps",
        &json!({"metadata": {"name": "large"}, "data": data}),
    );
    let _gate = Gate::install();
    let config = json!({"nri": {"maxContainerSize": "440Ki"}});
    let daemon = Daemon::start(config.clone());
    until_true("the gate's policy", || {
        let policy = fs::read_to_string(POLICY);
        policy.is_ok_and(|policy| policy.contains("450560"))
    });
    drop(daemon);
    team.pod("unseen", &large(1, 4))
        .event("bookend gate: size: ");
    team.delete("pods/unseen", Some(0));

    let daemon = Daemon::start(config);
    let over = team.pod("over", &large(1, 4));
    let within = team.pod("within", &large(1, 3));
    let refusal = over.event("bookend: size: ");
    assert!(
        refusal.contains("nri.maxContainerSize allows 440 KiB"),
        "{refusal}"
    );
    within.reaches("c0", "running");
    assert_served(&team);
    assert!(daemon::metric("bookend_refused_total", "provider=\"size\"") >= 1.0);
    let posing = large(1, 4).label("bookend.dev/daemon", "true");
    team.pod("posing", &posing).event("bookend: size: ");
    team.delete("pods/posing", Some(0));

    // What CRI lets Bookend measure has to be no less than what NRI sends, and not much more.
    let on_wire = refusal.split("come to ").nth(1).unwrap();
    let on_wire: usize = on_wire.split(' ').next().unwrap().parse().unwrap();
    let measured = || {
        let line = doctor("next registration");
        let kibibytes = line.split(' ').rev().nth(1).unwrap();
        kibibytes.parse::<usize>().unwrap()
    };
    let before = until("the node to be at rest", || {
        let first = measured();
        pause(1.0);
        (measured() == first).then_some(first)
    });
    daemon.reconfigure(json!({}));
    over.reaches("c0", "running");
    let grown = measured() - before;
    assert!(
        (on_wire - 10..on_wire + 15).contains(&grown),
        "{grown} {on_wire}"
    );
}
