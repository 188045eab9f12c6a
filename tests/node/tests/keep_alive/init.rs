//! The init in a real container: who gets it, what it leaves unchanged, and how it ends a Job's sidecar.

use node_tests::keep_alive::with_output;
use node_tests::sidecars::kinds;
use node_tests::{UNTIL_TOLD, holds, restricted, tell, under_handler};
use serde_json::{Value, json};
use testkit::api::{Pod, text};
use testkit::pod::*;
use testkit::{daemon, image, until_true};

use crate::team;

pub fn job(side: Value) -> Template {
    Template::new([side, shell("main", UNTIL_TOLD)])
        .bookend("main", "main")
        .kept_alive()
}

fn has_init(pod: &Pod, container: &str) -> bool {
    let command = std::fs::read_to_string(format!("/proc/{}/cmdline", pod.pid(container)));
    command.unwrap().starts_with("/.bookend/sidecar-init\0")
}

fn any_sidecar_completes(policy: &str, shares_pids: bool) {
    let team = team(&format!("kinds-{shares_pids}"));
    let pods = kinds().map(|kind| {
        let grace = if kind.needs_its_timeout { 3 } else { 600 };
        let spec = json!({"restartPolicy": policy, "shareProcessNamespace": shares_pids, "terminationGracePeriodSeconds": grace});
        let pod = team.job(kind.name, &job(kind.container).spec(spec));
        pod.logs("side", "ready");
        assert!(has_init(&pod, "side") && !has_init(&pod, "main"));
        tell(pod.pid("main"));
        // Behind the init, a program with no handler dies of the signal, as any process but the first does.
        let truth = match kind.name {
            "no-handler" | "shell" => "killed by SIGTERM",
            _ => kind.message,
        };
        (kind.name, pod, truth)
    });
    for (name, pod, truth) in pods {
        assert_eq!(team.outcome(name), "Complete", "{name}");
        let ended = pod.reaches("side", "terminated");
        assert!(text(&ended["message"]).contains(truth), "{name}: {ended}");
        assert!(daemon::logged(&pod, "stopped").contains(truth), "{name}");
        assert_eq!(pod.status("side")["restartCount"], 0, "{name}");
    }
}

#[test]
fn any_sidecar_completes_under_never() {
    any_sidecar_completes("Never", false);
}

#[test]
fn any_sidecar_completes_under_on_failure_with_shared_pids() {
    any_sidecar_completes("OnFailure", true);
}

#[test]
fn it_runs_restricted_in_an_empty_image_and_keeps_the_stop_signal() {
    let team = team("restricted");
    let side = restricted(sidecar("side", "--on exit:2 --signal SIGINT"));
    let template = job(with(side, json!({"image": image::SIDECAR_SIGINT})));
    let pods = [
        team.job("runc", &template),
        team.job("crun", &under_handler("crun", template)),
    ];
    for pod in pods {
        pod.logs("side", "ready");
        assert!(has_init(&pod, "side"));
        assert!(daemon::resident(pod.pid("side")).private < 1.0);
        tell(pod.pid("main"));
        assert!(pod.output("side").contains("SIGINT at"));
        assert_eq!(daemon::logged(&pod, "stopped"), "it exited with 2");
    }
}

#[test]
fn the_program_finds_all_as_it_would_without_the_init() {
    let team = team("same");
    let script = r#"
        env | grep -v ^HOSTNAME= | sort; pwd; id; umask; tty
        grep -E '^(Cap|SigBlk|SigIgn|Seccomp|NoNewPrivs)' /proc/self/status
        read -r pid _ _ _ group _ _ in_front _ </proc/self/stat
        test "$group $in_front" = "$pid $pid"
        echo ready; exec sleep 1000"#;
    let more = json!({"tty": true, "stdin": true, "workingDir": "/tmp", "env": [{"name": "A", "value": "b c"}]});
    let template = job(with(restricted(shell("side", script)), more));
    let ours = team.pod("ours", &template);
    let plain = team.pod("plain", &template.bookend("keep-sidecars-alive", "false"));
    ours.logs("side", "ready");
    plain.logs("side", "ready");
    assert!(has_init(&ours, "side") && !has_init(&plain, "side"));
    assert_eq!(ours.log("side"), plain.log("side"));
}

#[test]
fn a_command_that_is_not_found_fails_as_it_does_without_the_init() {
    let team = team("not-found");
    let template = job(with(idle("side"), json!({"command": ["absent"]})));
    let ours = team.pod("ours", &template);
    let plain = team.pod("plain", &template.bookend("keep-sidecars-alive", "false"));
    for pod in [ours, plain] {
        let ended = pod.reaches("side", "terminated");
        let want = r#"exec: "absent": executable file not found in $PATH"#;
        assert!(text(&ended["message"]).contains(want), "{ended}");
        assert_eq!(ended["exitCode"], 128);
        tell(pod.pid("main"));
        assert_eq!(pod.end(), "Failed");
    }
}

#[test]
fn a_sidecar_that_cannot_have_it_starts_as_ever_and_is_named() {
    let team = team("barred");
    let first = "cp /sidecar /tmp/s6-svscan; exec /tmp/s6-svscan --on exit:2";
    let unknown_runtime = under_handler("other", job(idle("side"))).bookend("exit-code", "keep");
    let cases = [
        ("s6", job(shell("side", first)), "has to be process 1"),
        ("runtime", unknown_runtime, "is not runc, crun or gVisor"),
    ];
    for (name, template, why) in cases {
        let pod = team.job(name, &template);
        pod.logs("side", "ready");
        assert!(!has_init(&pod, "side"));
        assert!(daemon::logged(&pod, "not kept alive").contains(why));
        until_true("status to say so", || {
            text(&daemon::status_of(&pod)["keepAlive"]).contains(why)
        });
        tell(pod.pid("main"));
        assert_eq!(team.outcome(name), "Complete");
    }

    let template = with_output([idle("main"), idle("kept"), idle("spared")]).kept_alive();
    let pod = team.pod(
        "pod",
        &template.bookend("keep-sidecars-alive.spared", "false"),
    );
    pod.logs("kept", "ready");
    pod.logs("spared", "ready");
    assert!(has_init(&pod, "kept") && !has_init(&pod, "spared"));
}

#[test]
fn a_main_still_waits_for_a_sidecar_that_has_it() {
    let team = team("waits");
    let template = holds::waiting([holds::main(), holds::tcp_side()]);
    let pod = team.job("job", &template.kept_alive());
    holds::assert_held_by_hook(&pod);
    holds::let_side_listen(&pod);
    assert_eq!(team.outcome("job"), "Complete");
    assert_eq!(daemon::lines(&pod, "kept alive").len(), 1);
}
