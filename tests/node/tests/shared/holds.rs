//! Main containers wait for their sidecars.

mod catalogue;
mod neighbours;

use std::net::TcpListener;
use std::time::{Duration, Instant};

use node_tests::holds::{self, *};
use node_tests::restarts::kill_sandbox;
use node_tests::under_handler;
use serde_json::json;
use testkit::api::{self, text};
use testkit::pod::{shell, sidecar, with};
use testkit::{daemon, must, node, until_true};

use crate::team;

#[test]
fn each_kind_of_probe_holds_the_main() {
    each_kind_of_probe_holds_the_main_wherever_it_is_listed(&team("hold-probes"));
}

#[test]
fn two_sidecars_and_a_deployment() {
    let team = team("hold-shapes");
    the_main_waits_for_both_of_two_sidecars(&team);
    a_deployment_starts_with_no_restart_and_is_not_ready_meanwhile(&team);
}

#[test]
fn each_fallback_refuses_the_main() {
    let team = team("hold-fallbacks");
    std::thread::scope(|scope| {
        scope.spawn(|| under_a_sandboxed_runtime_the_main_is_refused(&team, "other"));
        where_the_hook_is_not_safe_the_main_is_refused_until_the_sidecar_is_ready(&team);
    });
}

#[test]
fn a_timeout_or_a_crash_fails_the_main() {
    let team = team("hold-failures");
    when_the_sidecar_crashes_the_main_fails_at_once(&team);
    at_its_timeout_the_main_fails_without_having_run(&team, "8s");
    let failed = r#"namespace="hold-failures",outcome="failed""#;
    until_true("all three to be counted", || {
        daemon::metric("bookend_start_waits_total", failed) == 3.0
    });
}

#[test]
fn a_main_that_timed_out_is_held_again_and_one_that_has_run_is_not() {
    let team = team("hold-restarts");
    let script =
        "echo began; [ -e /shared/ran ] || { touch /shared/ran; exit 1; }; test ! -e /.bookend";
    let main = with(
        shell("main", script),
        json!({"volumeMounts": [{"name": "shared", "mountPath": "/shared"}]}),
    );
    let template = waiting([main, tcp_side()]).spec(
        json!({"restartPolicy": "OnFailure", "volumes": [{"name": "shared", "emptyDir": {}}]}),
    );
    let restarted = team.pod("restarted", &template);
    let timed_out = team.pod("timed-out", &template.bookend("start-timeout", "2s"));

    assert_held_by_hook(&restarted);
    let_side_listen(&restarted);
    assert_eq!(restarted.end(), "Succeeded");
    assert_eq!(restarted.status("main")["restartCount"], 1);

    until_true("a second time-out", || {
        daemon::lines(&timed_out, "not started").len() >= 2
    });
    assert!(!timed_out.log("main").contains("began"));
}

#[test]
fn in_a_new_sandbox_the_main_waits_again() {
    let team = team("hold-sandbox");
    let main = sidecar("main", &format!("--call {PORT} --on exit:143"));
    // Kubelet does not start this one again, so the second wait cannot be for it.
    let brief = sidecar("brief", "");
    let template = waiting([main, tcp_side(), brief]).spec(json!({"restartPolicy": "OnFailure"}));
    let pod = team.pod("pod", &template);
    assert_held_by_hook(&pod);
    let_side_listen(&pod);
    pod.logs("main", "ready");
    pod.terminate("brief");
    pod.reaches("brief", "terminated");

    kill_sandbox(&pod, "main");
    until_true("both to start again", || {
        ["main", "side"].map(|name| pod.status(name)["restartCount"] == 1) == [true; 2]
    });
    assert_eq!(pod.log("main"), "");
    let_side_listen(&pod);
    pod.logs("main", "ready");
    assert_eq!(pod.status("main")["restartCount"], 1);
    assert_eq!(daemon::lines(&pod, "not started").len(), 0);
}

#[test]
fn under_crun_the_hook_holds_the_main_and_can_fail_it() {
    let team = team("hold-crun");
    let template = under_handler("crun", waiting([holds::main(), tcp_side()]));
    let held = team.job("held", &template);
    let timed_out = team.job("timed-out", &template.bookend("start-timeout", "2s"));
    assert!(daemon::logged(&held, "held").contains("side is not ready"));
    assert_held_by_hook(&held);
    assert!(!held.events().concat().contains("bookend: sidecars"));
    let_side_listen(&held);
    assert_completes(&team, "held", &held);
    assert_not_started(&team, "timed-out", &timed_out, &["start-timeout of 2s"]);
}

/// Calls CRI's RemoveContainer. The request is a gRPC frame of 66 bytes, with the id as its first field.
fn remove_from_runtime(id: &str) {
    let request = format!("{}/remove-{id}", node::FOLDER);
    std::fs::write(&request, format!("\0\0\0\0\x42\x0a\x40{id}")).unwrap();
    must(&format!(
        "curl --fail --http2-prior-knowledge --unix-socket /run/containerd/containerd.sock \
         --header content-type:application/grpc --data-binary @{request} --output /dev/null \
         http://localhost/runtime.v1.RuntimeService/RemoveContainer"
    ));
}

#[test]
fn a_failed_main_that_kubelet_runs_again_under_never_is_held_again() {
    let team = team("hold-lost");
    let template = waiting([shell("main", "echo began"), tcp_side()])
        .bookend("start-timeout", "2s")
        .bookend("stop-delay", "30m");
    let pod = team.pod("lost", &template);
    daemon::logged(&pod, "not started");
    pod.reaches("main", "terminated");

    let id = pod.container_id("main");
    remove_from_runtime(&id);
    until_true("the second run to be held", || {
        daemon::lines(&pod, "held").len() >= 2
    });
    until_true("its time-out", || {
        daemon::lines(&pod, "not started").len() >= 2
    });
}

#[test]
fn a_held_container_is_released_when_it_is_no_longer_a_main() {
    let team = team("hold-roles");
    let pod = team.pod("swapped", &waiting([holds::main(), tcp_side()]));
    assert_held_by_hook(&pod);
    must("kubectl annotate --namespace hold-roles pod swapped --overwrite bookend.dev/main=side");
    assert!(daemon::logged(&pod, "released").contains("no longer main containers"));
    pod.logs("main", "began");
}

#[test]
fn a_sidecar_with_no_probe_is_waited_for_until_its_post_start_hook_has_ended() {
    let team = team("hold-post-start");
    let mount = json!({"volumeMounts": [{"name": "shared", "mountPath": "/shared"}]});
    let main = || with(shell("main", "test -e /shared/done"), mount.clone());
    let hook =
        json!({"postStart": {"exec": {"command": ["sh", "-c", "sleep 3; touch /shared/done"]}}});
    let side = || {
        with(
            with(testkit::pod::idle("side"), mount.clone()),
            json!({"lifecycle": hook}),
        )
    };
    let volumes = json!({"volumes": [{"name": "shared", "emptyDir": {}}]});
    let first = team.job("first", &waiting([main(), side()]).spec(volumes.clone()));
    let last = team.job("last", &waiting([side(), main()]).spec(volumes));
    assert_completes(&team, "first", &first);
    assert_completes(&team, "last", &last);
}

#[test]
fn init_and_ignored_containers_are_not_held_and_status_shows_the_wait() {
    let team = team("hold-status");
    let template = waiting([holds::main(), shell("other", "echo ran"), tcp_side()])
        .bookend("ignore", "other")
        .spec(json!({"initContainers": [shell("init", "true")]}));
    let pod = team.job("job", &template);
    pod.logs("other", "ran");
    assert_held_by_hook(&pod);
    until_true("status to have the probe's answer", || {
        text(&daemon::status_of(&pod)["start"]).contains("Connection refused")
    });
    assert_eq!(daemon::status_of(&pod)["held"], json!(["main"]));
    let hook = must("/var/lib/bookend/start-hook --version");
    assert!(hook.starts_with("bookend-helper "), "{hook}");
    let own = r#"namespace="hold-status""#;
    assert_eq!(daemon::metric("bookend_held_containers", own), 1.0);

    let_side_listen(&pod);
    assert_completes(&team, "job", &pod);
    assert_eq!(daemon::metric("bookend_held_containers", own), 0.0);
    let ready = format!(r#"{own},outcome="ready""#);
    assert_eq!(daemon::metric("bookend_start_waits_total", &ready), 1.0);
}

#[test]
fn mistakes_are_reported_and_no_other_host_is_dialled() {
    let team = team("hold-mistakes");
    let other_host = TcpListener::bind((node::ADDRESS, 0)).unwrap();
    other_host.set_nonblocking(true).unwrap();
    let port = other_host.local_addr().unwrap().port();
    let foreign_probe =
        json!({"tcpSocket": {"host": node::ADDRESS, "port": port}, "initialDelaySeconds": 3600});
    let by_probe = team.pod(
        "probe",
        &waiting([holds::main(), probed(side(), foreign_probe)]),
    );
    let foreign_check = format!("tcp://{}:{port}", node::ADDRESS);
    let plain = || waiting([holds::main(), side()]);
    let by_check = team.job("check", &plain().bookend("ready.side", &foreign_check));
    let duration = waiting([holds::main(), tcp_side()]).bookend("start-timeout", "soon");
    let by_duration = team.job("duration", &duration);

    let mistake = |pod| daemon::logged(pod, "a mistake in the wait for sidecars");
    assert!(mistake(&by_probe).contains("is not the pod itself"));
    assert_held_by_hook(&by_probe);
    assert!(mistake(&by_duration).contains("is not a duration"));
    assert_held_by_hook(&by_duration);
    let_side_listen(&by_duration);
    assert_completes(&team, "duration", &by_duration);

    by_check.event("bookend.dev/ready.side: its host");
    let_side_listen(&by_check);
    let corrected = json!({"metadata": {"annotations": {"bookend.dev/ready.side": "tcp:api"}}});
    api::send("PATCH", &by_check.path(), &corrected);
    assert_completes(&team, "check", &by_check);
    assert!(other_host.accept().is_err(), "it was dialled");
}

#[test]
fn a_probe_that_hangs_delays_no_other_pod() {
    let team = team("hold-slow");
    let hangs = |name: &str, script: &str, handler| {
        let patient = with(handler, json!({"timeoutSeconds": 600}));
        probed(shell(name, script), patient)
    };
    let by_exec =
        json!({"exec": {"command": ["sh", "-c", "echo probed >/proc/1/fd/1; sleep 600"]}});
    let sidecars = [
        hangs("side", "exec sleep 600", by_exec),
        hangs(
            "mute",
            "sleep 600 | nc -l -p 80",
            json!({"httpGet": {"port": 80}}),
        ),
    ];
    let slow = team.pod(
        "slow",
        &waiting(sidecars.into_iter().chain([holds::main()])),
    );
    slow.logs("side", "probed");
    slow.logs("mute", "GET /");

    let quick = team.job("quick", &waiting([holds::main(), tcp_side()]));
    assert_held_by_hook(&quick);
    let_side_listen(&quick);
    assert_completes(&team, "quick", &quick);
    assert_held_by_hook(&slow);
}

#[test]
fn a_held_container_that_is_deleted_goes_at_once() {
    let team = team("hold-deleted");
    // Kubelet sends no signal until this hook has ended.
    let pre_stop = json!({"preStop": {"exec": {"command": ["sleep", "600"]}}});
    let main = with(shell("main", "echo began"), json!({"lifecycle": pre_stop}));
    let side = probed(sidecar("side", ""), json!({"tcpSocket": {"port": PORT}}));
    let template = waiting([main, side]).spec(json!({"terminationGracePeriodSeconds": 600}));
    let pod = team.pod("deleted", &template);
    assert_held_by_hook(&pod);
    let began = Instant::now();
    team.delete("pods/deleted", None);
    until_true("the pod to go", || api::get(&pod.path()).is_none());
    assert!(began.elapsed() < Duration::from_secs(60));
}
