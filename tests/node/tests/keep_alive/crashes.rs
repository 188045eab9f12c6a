//! A sidecar that crashes while its main container runs.

use node_tests::keep_alive::*;
use node_tests::{UNTIL_TOLD, tell};
use serde_json::json;
use testkit::api::text;
use testkit::pod::*;
use testkit::{daemon, pause, until_true};

use crate::team;

/// Its first run leaves a process on the port, and then fails.
const CRASHES_ONCE: &str = "
    if [ -e /out/crashed ]; then exec /sidecar --on exit:143 --listen 5432; fi
    /sidecar --listen 5432 &
    until [ -e /out/working ]; do sleep 0.1; done
    touch /out/crashed
    exit 1";
const NEEDS_SECOND_RUN: &str = "
    echo once >>/out/working
    until [ -e /out/crashed ]; do sleep 0.1; done
    sleep 1
    for try in $(seq 30); do wget -qO- 127.0.0.1:5432 2>/dev/null && exit 0; sleep 1; done
    exit 1";

fn crashing() -> Template {
    with_output([shell("main", NEEDS_SECOND_RUN), shell("side", CRASHES_ONCE)])
}

#[test]
fn under_never_it_is_started_again_and_the_job_completes() {
    let team = team("crash");
    let ours = team.job("ours", &crashing().kept_alive());
    let native = team.job("native", &crashing().with_native_sidecars());
    team.job("plain", &crashing());
    for pod in [&ours, &native] {
        assert_eq!(pod.output("main"), "the app\n");
        assert_eq!(output(pod, "working").unwrap(), "once\n");
    }
    let outcomes = ["ours", "native", "plain"].map(|name| team.outcome(name));
    assert_eq!(outcomes, ["Complete", "Complete", "Failed"]);
    ours.logs(
        "side",
        "bookend: the sidecar has crashed: it exited with 1. Restart 1 comes in 250ms",
    );
    assert_eq!(daemon::logged(&ours, "restarted"), "it exited with 1");
    assert_eq!(ours.status("side")["restartCount"], 0);
}

#[test]
fn under_on_failure_kubelet_restarts_it() {
    let team = team("crash-on-failure");
    let template = crashing().spec(json!({"restartPolicy": "OnFailure"}));
    let pod = team.job("job", &template.kept_alive());
    assert_eq!(team.outcome("job"), "Complete");
    assert_eq!(pod.status("side")["restartCount"], 1);
}

#[test]
fn one_that_exits_with_0_has_finished() {
    let team = team("finished");
    let containers = [shell("main", UNTIL_TOLD), shell("side", "echo ran")];
    let pod = team.job("job", &with_output(containers).kept_alive());
    assert_eq!(pod.reaches("side", "terminated")["exitCode"], 0);
    tell(pod.pid("main"));
    assert_eq!(pod.output("side"), "ran\n");
}

#[test]
fn one_that_always_crashes_is_shown_and_does_not_fail_the_job() {
    let team = team("crash-loop");
    let containers = [shell("main", UNTIL_TOLD), shell("side", "exit 7")];
    let pod = team.job("job", &with_output(containers).kept_alive());
    until_true("status to show three restarts", || {
        daemon::status_of(&pod)["sidecarRestarts"]["side"].as_u64() >= Some(3)
    });
    assert!(daemon::metric("bookend_sidecar_restarts_total", "\"crash-loop\"") >= 3.0);
    pod.logs("side", "Restart 4 comes in 2s");
    tell(pod.pid("main"));
    assert_eq!(team.outcome("job"), "Complete");
    let ended = pod.reaches("side", "terminated");
    assert!(text(&ended["message"]).contains("exited with 7"), "{ended}");
}

#[test]
fn false_reports_in_a_flood_cost_another_pod_nothing() {
    let team = team("flood");
    // A restart and a stop signal, in turn.
    let flood = r"
        for n in $(seq 400); do printf '\001\000\002\000\001\001\000\001\000\000'; done >/tmp/reports
        echo ready
        while :; do cat /tmp/reports; done >/.bookend/orders/reports";
    let probe = json!({"livenessProbe": {"tcpSocket": {"port": 1}, "initialDelaySeconds": 3600}});
    let containers = [idle("main"), with(shell("side", flood), probe)];
    let flooding = team.pod("flooding", &with_output(containers).kept_alive());
    daemon::logged(&flooding, "restarted");
    let began = std::time::Instant::now();
    let ordinary = team.pod("ordinary", &draining(json!({})).kept_alive());
    until_running(&ordinary);
    team.delete("pods/ordinary", None);
    assert_nothing_lost(&ordinary);
    pause(1.0);

    let lines = daemon::lines(&flooding, "restarted").len() as u64;
    let calls = testkit::api::calls_by_bookend().into_iter();
    let questions = calls
        .filter(|call| call["objectRef"]["name"] == "flooding")
        .count() as u64;
    let seconds = began.elapsed().as_secs();
    assert!(lines <= 20 + seconds, "{lines} lines in {seconds} s");
    assert!(
        (1..=5 + seconds / 10).contains(&questions),
        "{questions} in {seconds} s"
    );
}
