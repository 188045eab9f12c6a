//! The gate brings itself back.

use std::fs;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use node_tests::long_stop::LongStop;
use node_tests::{needs_identity, team};
use serde_json::json;
use testkit::api::{self, Namespace};
use testkit::daemon::{self, Daemon, Gate, node_setup};
use testkit::frozen::Frozen;
use testkit::node::incidents::Disturbance;
use testkit::node::{self, Service, containerd_logged};
use testkit::pod::*;
use testkit::{WAIT_LIMIT, must, pause, status_field, until_true};

const CONTAINERD_CONFIG: &str = "/etc/containerd/config.toml";
const GAVE_UP_ON_GATE: &str = "closing plugin 99-bookend-gate";

fn asking() -> Template {
    Template::new([shell("main", "true")])
        .azure()
        .account("app")
}

/// Both are stopped first, so that neither can replace the other.
pub fn kill_both(gate: &Gate) {
    let _disturbance = Disturbance::loses_nri();
    let [serving, supervisor] = gate.pair();
    for (pid, signal) in [
        (serving, Signal::SIGSTOP),
        (supervisor, Signal::SIGKILL),
        (serving, Signal::SIGKILL),
    ] {
        kill(pid, signal).unwrap();
    }
}

/// The time until another gate serves: from the signal, or from when containerd gave up waiting for a frozen gate.
fn gap_after(gate: &Gate, signal: Signal) -> Duration {
    let _disturbance = Disturbance::loses_nri();
    let [old, _] = gate.pair();
    let mut give_ups = containerd_logged(GAVE_UP_ON_GATE);
    let mut since = Instant::now();
    let mut last_look = since;
    kill(old, signal).unwrap();
    loop {
        let is_back = gate.serving().is_some_and(|serving| serving != old);
        let this_look = Instant::now();
        // containerd can give up, and the new gate register, between two looks. So the log is read at the last one too.
        if signal == Signal::SIGSTOP {
            let logged = containerd_logged(GAVE_UP_ON_GATE);
            if logged > give_ups {
                since = last_look;
            }
            give_ups = logged;
        }
        if is_back {
            return this_look - since;
        }
        assert!(since.elapsed() < WAIT_LIMIT, "the gate did not come back");
        last_look = this_look;
        pause(0.005);
    }
}

/// How many of the namespace's containers have started.
fn started(team: &Namespace) -> usize {
    let pods = api::items(&team.path("pods"));
    let statuses = pods.iter().flat_map(|pod| {
        pod["status"]["containerStatuses"]
            .as_array()
            .into_iter()
            .flatten()
    });
    statuses
        .filter(|status| status["state"]["waiting"].is_null())
        .count()
}

#[test]
#[ignore = "it measures time, so the suite gate-gap runs it while nothing else runs"]
fn with_the_daemon_down_the_gate_is_frozen_and_killed_twenty_times() {
    let team = team("healing");
    let gate = Gate::install_required();
    let refusals_before = containerd_logged("bookend gate:");
    // Kubelet tries each refused container again and again, so the creations never stop.
    let containers = ["a", "b", "c"].map(|name| shell(name, "true"));
    let template = Template::new(containers)
        .azure()
        .account("app")
        .spec(json!({"hostNetwork": true}));
    team.pod("first", &template).event("bookend gate");
    let mut kills = Vec::new();
    let mut freezes = Vec::new();
    for round in 0..20 {
        team.pod(&format!("n{round}"), &template);
        pause(0.1 + f64::from(round) * 0.02);
        kills.push(gap_after(&gate, Signal::SIGKILL));
        freezes.push(gap_after(&gate, Signal::SIGSTOP));
    }
    gate.pair();
    team.pod("last", &template).event("bookend gate");
    pause(2.0);

    let refusals = containerd_logged("bookend gate:") - refusals_before;
    let bare = started(&team);
    kills.sort();
    freezes.sort();
    let figures = format!(
        "back after a kill: median {} ms, worst {} ms; after a freeze: median {} ms, worst {} ms; \
         {bare} of 66 containers started bare; {refusals} log lines of refusals",
        kills[10].as_millis(),
        kills[19].as_millis(),
        freezes[10].as_millis(),
        freezes[19].as_millis()
    );
    fs::write(format!("{}/gate-gap.txt", node::FOLDER), &figures).unwrap();
    assert!(refusals > 60, "{figures}");
    // The worst case is a measure of the machine's load, since containerd first finishes each start that is in flight.
    assert!(
        kills[10].max(freezes[10]) < Duration::from_secs(1),
        "{figures}"
    );
    assert!(bare == 0 || !node::containerd_validates(), "{figures}");
}

#[test]
fn the_supervisor_is_replaced_too_and_nothing_piles_up_or_outlives_undo() {
    let team = team("supervised");
    let gate = Gate::install();
    for signal in [Signal::SIGKILL, Signal::SIGSTOP] {
        let [serving, supervisor] = gate.pair();
        kill(supervisor, signal).unwrap();
        until_true("another supervisor", || gate.pair()[1] != supervisor);
        assert_eq!(gate.pair()[0], serving);
    }
    gap_after(&gate, Signal::SIGKILL);
    for pid in gate.pair() {
        until_true("the program to be locked in memory", || {
            status_field(pid, "VmLck:") != "0"
        });
    }
    let held = team.pod("held", &asking());
    held.event("bookend gate");
    fs::write("/var/lib/bookend/gate-off", "").unwrap();
    assert_eq!(team.pod("let-through", &asking()).end(), "Succeeded");
    fs::remove_file("/var/lib/bookend/gate-off").unwrap();

    for freezes_first in [false, true, false] {
        let old = gate.pair();
        if freezes_first {
            kill(old[0], Signal::SIGSTOP).unwrap();
        }
        Service("containerd").restart();
        until_true("a new pair in place of the old", || {
            gate.pair().iter().all(|pid| !old.contains(pid))
        });
    }
    gap_after(&gate, Signal::SIGKILL);
    gate.pair();
    node_setup("--undo").unwrap();
    until_true("the gate's processes to go", || {
        Gate::processes().is_empty()
    });
    assert_eq!(must("find /var/lib/bookend /opt/nri -name *gate*"), "");
}

#[test]
fn while_the_daemon_serves_a_new_gate_waits_for_a_quiet_moment() {
    let team = team("quiet-gate");
    let gate = Gate::install();
    let daemon = Daemon::start(json!({}));
    let stubborn = LongStop::begin(&team);
    kill(gate.pair()[0], Signal::SIGKILL).unwrap();
    // Had the new gate registered, this would wait ten minutes.
    let job = Template::new([needs_identity("main", "true")])
        .azure()
        .account("app");
    assert_eq!(team.pod("other", &job).end(), "Succeeded");
    drop(stubborn);
    gate.pair();
    assert_eq!(daemon.status()["gate"], "running");
    assert_eq!(daemon::metric("bookend_gate_supervised", ""), 1.0);
}

/// Gives kubelet's calls to the runtime a deadline that is shorter than NRI's, until it is dropped.
struct ShortDeadline;

impl ShortDeadline {
    fn set() -> Self {
        Service("kubelet").stop();
        Service("kubelet").start("--runtime-request-timeout=1500ms");
        Self
    }
}

impl Drop for ShortDeadline {
    fn drop(&mut self) {
        Service("kubelet").restart();
    }
}

/// It is refused for ever, so its creation is the only call that containerd makes to the plugins.
fn refused_pod(team: &Namespace) -> api::Pod {
    let invalid = asking().annotate(
        "azure.workload.identity/service-account-token-expiration",
        "1",
    );
    let pod = team.pod("invalid", &invalid);
    pod.event("service-account-token-expiration");
    pod
}

/// Kubelet tries again as soon as the pod changes.
fn create_again(pod: &api::Pod, attempt: u32) {
    let change = json!({"metadata": {"annotations": {"try": attempt.to_string()}}});
    api::send("PATCH", &pod.path(), &change);
}

fn assert_both_come_back(team: &Namespace, daemon: Daemon, gate: &Gate) {
    let daemon = daemon.ready();
    gate.pair();
    let job = Template::new([needs_identity("main", "true")])
        .azure()
        .account("app");
    assert_eq!(team.pod("served", &job).end(), "Succeeded");
    daemon.stop();
    team.pod("held", &asking()).event("bookend gate");
}

#[test]
fn both_plugins_come_back_when_one_creation_drops_both() {
    let team = team("both-dropped");
    let gate = Gate::install();
    let daemon = Daemon::start(json!({}));
    let pod = refused_pod(&team);
    let give_ups = containerd_logged(GAVE_UP_ON_GATE);
    let [serving, supervisor] = gate.pair();
    // The supervisor is frozen too, or it would replace the gate before containerd gives up on it.
    let frozen = [supervisor, serving, daemon.pid()].map(Frozen::new);
    create_again(&pod, 0);
    until_true("containerd to drop the gate", || {
        containerd_logged(GAVE_UP_ON_GATE) > give_ups
    });
    drop(frozen);
    assert_both_come_back(&team, daemon, &gate);
}

#[test]
#[ignore = "on a busy machine the call is cancelled before its deadline, so the suite gate-gap runs it"]
fn a_creation_that_overruns_kubelets_deadline_drops_both_plugins_and_both_come_back() {
    let team = team("overrun");
    let gate = Gate::install();
    let daemon = Daemon::start(json!({}));
    let pod = refused_pod(&team);
    let _disturbance = Disturbance::loses_nri();
    let deadline = ShortDeadline::set();
    let give_ups = containerd_logged(GAVE_UP_ON_GATE);
    let mut attempts = 0..;
    // The frozen daemon uses up kubelet's time, and the gate is then called with none left. gRPC cancels the call at
    // the same moment. If that comes first it does no harm, so this tries until the gate is dropped.
    until_true("containerd to drop the gate", || {
        until_true("the daemon", || daemon.is_ready());
        let _freeze = Frozen::new(daemon.pid());
        create_again(&pod, attempts.next().unwrap());
        pause(3.0);
        containerd_logged(GAVE_UP_ON_GATE) > give_ups
    });
    drop(deadline);
    assert_both_come_back(&team, daemon, &gate);
}

#[test]
fn a_required_gate_holds_all_but_tolerating_pods_and_undo_lifts_it_first() {
    let team = team("required");
    if !node::containerd_validates() {
        assert!(
            node_setup("--gate --require-gate --dry-run")
                .unwrap()
                .contains("cannot require a plugin")
        );
        return;
    }
    let original = fs::read_to_string(CONTAINERD_CONFIG).unwrap();
    fs::write(
        CONTAINERD_CONFIG,
        format!("imports = ['conf.d/*.toml']\n{original}"),
    )
    .unwrap();
    let is_required = || must("containerd config dump").contains("'bookend-gate'");
    let gate = Gate::install_required();
    node_setup("--gate").unwrap();
    assert!(!is_required());
    node_setup("--gate --require-gate").unwrap();
    assert!(is_required());

    kill_both(&gate);
    let plain = Template::new([shell("main", "true")]);
    let held = team.pod("held", &plain);
    held.event("required plugin");
    assert_eq!(
        team.pod(
            "tolerating",
            &plain.bookend("tolerate-missing-gate", "true")
        )
        .end(),
        "Succeeded"
    );

    let file = must("grep -rl bookend-gate /etc/containerd")
        .trim()
        .to_owned();
    fs::write(
        &file,
        fs::read_to_string(&file).unwrap() + "# edited since\n",
    )
    .unwrap();
    assert!(
        node_setup("--undo")
            .unwrap_err()
            .to_string()
            .contains("has changed since")
    );
    assert!(!is_required() && !fs::exists("/opt/nri/plugins/99-bookend-gate").unwrap());
    assert_eq!(held.end(), "Succeeded");
    assert_eq!(file, "/etc/containerd/conf.d/bookend-gate.toml");
    fs::remove_file(file).unwrap();
    fs::write(CONTAINERD_CONFIG, original).unwrap();
}

/// On a starved node each of the two can take the other for frozen.
#[test]
fn a_gate_and_a_supervisor_that_stall_in_turn_stay_two() {
    let gate = Gate::install();
    let [serving, supervisor] = gate.pair();
    let no_registration = Frozen::new(Service("containerd").pid().unwrap());
    let stalled_gate = Frozen::new(serving);
    until_true("the supervisor to take over", || {
        gate.supervisor() != Some(supervisor)
    });
    pause(1.0);
    let _stalled_supervisor = Frozen::new(supervisor);
    drop(stalled_gate);
    until_true("the gate to end that supervisor", || {
        !Gate::processes().contains(&supervisor)
    });
    pause(2.0);
    assert_eq!(Gate::processes().len(), 2);
    drop(no_registration);
    assert_eq!(gate.pair()[0], serving);
}
