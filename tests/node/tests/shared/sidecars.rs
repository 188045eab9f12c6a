mod every_kind;
mod failures;
mod restarts;

use std::time::Instant;

use nix::sys::ptrace;
use nix::unistd::Pid;
use node_tests::{UNTIL_TOLD, tell};
use serde_json::{Value, json};
use testkit::api::{self, Namespace, Pod, text};
use testkit::pod::*;
use testkit::{daemon, image, pause, until_true};

use crate::team;

/// A Job whose main container ends when it is told to.
fn job(
    team: &Namespace,
    name: &str,
    sidecars: impl IntoIterator<Item = Value>,
    finish: impl FnOnce(Template) -> Template,
) -> Pod {
    let sidecars = Vec::from_iter(sidecars);
    let names: Vec<_> = sidecars
        .iter()
        .map(|sidecar| text(&sidecar["name"]).to_owned())
        .collect();
    let template = Template::new(sidecars.into_iter().chain([shell("main", UNTIL_TOLD)]))
        .bookend("sidecars", &names.join(", "));
    team.job(name, &finish(template))
}

fn finish(pod: &Pod, sidecar: &str) {
    pod.logs(sidecar, "ready");
    tell(pod.pid("main"));
}

fn ended(pod: &Pod, container: &str) -> (i64, String) {
    let state = pod.reaches(container, "terminated");
    (
        state["exitCode"].as_i64().unwrap(),
        text(&state["message"]).into(),
    )
}

/// Seconds since 1970, by the test sidecar's own log.
fn signalled_at(pod: &Pod, container: &str) -> f64 {
    pod.log(container)
        .split(" at ")
        .nth(1)
        .unwrap()
        .trim()
        .parse::<f64>()
        .unwrap()
        / 1e9
}

#[test]
fn an_argo_step_keeps_its_proxy_until_wait_has_exited() {
    let team = team("argo");
    let made_by_argo = |name, script| {
        with(
            shell(name, script),
            json!({"env": [{"name": "ARGO_CONTAINER_NAME", "value": name}]}),
        )
    };
    let containers = [
        made_by_argo("wait", UNTIL_TOLD),
        made_by_argo("main", "true"),
        sidecar("istio-proxy", ""),
        sidecar("injected", "--on exit:2"),
    ];
    let pod = team.pod(
        "step",
        &Template::new(containers).label("workflows.argoproj.io/workflow", "w"),
    );
    pod.reaches("main", "terminated");
    pod.logs("injected", "ready");
    until_true("a decision to wait", || {
        daemon::status_of(&pod)["sidecars"] == "waiting: wait has not finished"
    });
    pause(2.0);
    pod.assert_undisturbed("istio-proxy");
    tell(pod.pid("wait"));
    assert_eq!(pod.end(), "Succeeded");
}

#[test]
fn a_well_known_name_does_not_let_an_exit_code_fail_the_job() {
    let team = team("known-names");
    let codes = [
        ("istio-proxy", 1),
        ("fluentbit", 2),
        ("oauth2-proxy", 130),
        ("xray-daemon", 143),
    ];
    let sidecars = codes.map(|(name, code)| sidecar(name, &format!("--on exit:{code}")));
    let pod = team.job(
        "job",
        &Template::new(sidecars.into_iter().chain([shell("main", UNTIL_TOLD)])),
    );
    for (name, _) in codes {
        pod.logs(name, "ready");
    }
    tell(pod.pid("main"));
    assert_eq!(team.outcome("job"), "Complete");
    for (name, code) in codes {
        assert!(
            ended(&pod, name)
                .1
                .contains(&format!("it exited with {code}.")),
            "{name}"
        );
    }
}

#[test]
fn a_worker_beside_a_container_named_wait_and_a_shipper_that_ends_itself_are_never_stopped() {
    let team = team("thin-evidence");
    let script = format!("trap 'echo signalled' TERM; {UNTIL_TOLD}; echo finished");
    let labelled = Template::new([shell("wait", "true"), shell("worker", &script)]);
    let labelled = team.pod(
        "labelled",
        &labelled.label("workflows.argoproj.io/workflow", "w"),
    );
    let shipper = with(
        shell("fluent-bit", &script),
        json!({"args": ["-p", "exit_on_eof=on"]}),
    );
    let shipping = team.pod(
        "shipping",
        &Template::new([shell("main", "true"), shipper]).bookend("stop-delay", "0"),
    );
    labelled.reaches("wait", "terminated");
    shipping.reaches("main", "terminated");
    pause(2.0);
    for (pod, container) in [(labelled, "worker"), (shipping, "fluent-bit")] {
        assert_eq!(
            daemon::status_of(&pod)["sidecars"],
            "the pod has no sidecar"
        );
        tell(pod.pid(container));
        assert_eq!(pod.output(container), "finished\n");
    }
}

#[test]
fn a_failed_main_fails_the_job_with_its_own_code() {
    let team = team("failing");
    let cannot_start = with(idle("main"), json!({"command": ["/no-such-program"]}));
    for (name, main, want) in [
        ("exits", shell("main", "exit 7"), 7),
        ("cannot-start", cannot_start, 128),
    ] {
        let pod = team.job(
            name,
            &Template::new([main, sidecar("azwi-proxy", "--on exit:2")]),
        );
        assert_eq!(team.outcome(name), "Failed");
        assert_eq!(
            [ended(&pod, "main").0, ended(&pod, "azwi-proxy").0],
            [want, 0]
        );
    }
}

#[test]
fn a_main_that_kubelet_is_stopping_keeps_its_sidecar_to_the_end() {
    let team = team("unhealthy");
    let probe = json!({"livenessProbe": {"tcpSocket": {"port": 1}, "initialDelaySeconds": 5, "periodSeconds": 1}});
    let pod = team.pod(
        "pod",
        &Template::new([
            sidecar("istio-proxy", ""),
            with(sidecar("main", "--linger 3000"), probe),
        ]),
    );
    pod.end();
    assert!(signalled_at(&pod, "istio-proxy") >= signalled_at(&pod, "main") + 3.0);
}

#[test]
fn under_on_failure_the_sidecar_outlives_the_retries() {
    let team = team("retries");
    let script =
        "echo >>/scratch/tries; wget -qO- 127.0.0.1:8080; test $(wc -l </scratch/tries) -ge 3";
    let main = with(
        shell("main", script),
        json!({"volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}]}),
    );
    let spec =
        json!({"restartPolicy": "OnFailure", "volumes": [{"name": "scratch", "emptyDir": {}}]});
    let pod = team.job(
        "job",
        &Template::new([sidecar("istio-proxy", "--listen 8080"), main]).spec(spec),
    );
    assert_eq!(team.outcome("job"), "Complete");
    assert_eq!(
        [
            &pod.status("main")["restartCount"],
            &pod.status("istio-proxy")["restartCount"]
        ],
        [2, 0]
    );
}

#[test]
fn a_shipper_flushes_through_the_mesh_before_the_mesh_is_stopped() {
    let team = team("shipper");
    let pod = job(
        &team,
        "job",
        [
            sidecar("istio-proxy", "--listen 15001"),
            sidecar("shipper", "--flush 15001"),
        ],
        |t| t,
    );
    finish(&pod, "shipper");
    assert_eq!(
        pod.output("istio-proxy")
            .lines()
            .filter(|line| line.starts_with("got line"))
            .count(),
        30
    );
}

#[test]
fn a_hook_that_hangs_gets_the_grace_period_and_the_signal_follows() {
    let team = team("hanging-hook");
    let hook = json!({"lifecycle": {"preStop": {"exec": {"command": ["sleep", "1000"]}}}});
    let pod = job(&team, "job", [with(idle("hangs"), hook)], |t| {
        t.spec(json!({"terminationGracePeriodSeconds": 8}))
            .bookend("stop-timeout", "2m")
    });
    pod.logs("hangs", "ready");
    let main = pod.pid("main");
    let told = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    tell(main);
    assert_eq!(team.outcome("job"), "Complete");
    assert!(signalled_at(&pod, "hangs") - told >= 8.0);
}

#[test]
fn the_delay_the_hook_and_the_images_signal_are_honoured() {
    let team = team("sequence");
    let hook = |container, hook| with(container, json!({"lifecycle": {"preStop": hook}}));
    let sidecars = [
        hook(
            sidecar("http", "--listen 8080"),
            json!({"httpGet": {"path": "/drain", "port": 8080, "httpHeaders": [{"name": "x-why", "value": "bye"}]}}),
        ),
        hook(
            sidecar("elsewhere", ""),
            json!({"httpGet": {"host": "192.0.2.2", "path": "/from-a-hook", "port": 80}}),
        ),
        hook(
            idle("exec"),
            json!({"exec": {"command": ["sh", "-c", "echo hooked >/proc/1/fd/1; echo mine >/dev/termination-log"]}}),
        ),
        hook(sidecar("sleep", ""), json!({"sleep": {"seconds": 2}})),
        sidecar("delayed", ""),
        with(
            sidecar("sigint", "--signal SIGINT --on exit:130"),
            json!({"image": image::SIDECAR_SIGINT}),
        ),
    ];
    let pod = job(&team, "job", sidecars, |t| {
        t.bookend("stop-delay.delayed", "3s")
            // On a busy node, even a hook that only prints has taken over 8 s.
            .spec(json!({"terminationGracePeriodSeconds": 120}))
    });
    for name in ["http", "exec", "sleep", "delayed", "sigint"] {
        pod.logs(name, "ready");
    }
    let main = pod.pid("main");
    let told = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    tell(main);
    assert_eq!(team.outcome("job"), "Complete");
    let signalled = |name| signalled_at(&pod, name) - told;
    assert!(signalled("sleep") >= 2.0 && signalled("delayed") >= 3.0);
    assert!(
        pod.log("http")
            .starts_with("ready\ngot GET /drain HTTP/1.1\n")
            && pod.log("http").contains("got x-why: bye")
    );
    assert!(pod.log("exec").starts_with("ready\nhooked\nSIGTERM"));
    assert_eq!(
        ended(&pod, "exec").1,
        "mine\n",
        "a container's own message stands"
    );
    assert!(ended(&pod, "sigint").1.contains("exited with 130"));
    assert!(
        daemon::lines(&pod, "the preStop hook failed")
            .iter()
            .any(|line| text(&line["reason"]).contains("is not the pod itself"))
    );
    assert!(
        testkit::cloud::cloud()
            .metadata_requests
            .iter()
            .all(|(_, path)| path != "/from-a-hook")
    );
}

#[test]
fn a_sidecars_own_code_stands_when_asked_or_when_it_died_by_itself() {
    let team = team("own-code");
    let keep = |template: Template| {
        template
            .bookend("exit-code", "Keep")
            .bookend("stop-timeout.stubborn", "1s")
    };
    let kept = job(
        &team,
        "kept",
        [
            sidecar("side", "--on exit:2"),
            sidecar("stubborn", "--on carry-on"),
        ],
        keep,
    );
    kept.logs("side", "ready");
    finish(&kept, "stubborn");
    assert_eq!(
        [ended(&kept, "side").0, ended(&kept, "stubborn").0],
        [2, 137]
    );

    let died = job(&team, "died", [shell("side", "exit 9")], |t| t);
    died.reaches("side", "terminated");
    tell(died.pid("main"));
    assert_eq!(
        (team.outcome("died").as_str(), ended(&died, "side").0),
        ("Failed", 9)
    );
}

#[test]
fn a_sidecar_that_is_known_to_exit_zero_is_ended_at_its_timeout() {
    let team = team("late-trace");
    let pod = job(
        &team,
        "job",
        [sidecar("istio-proxy", "--on carry-on")],
        |t| t.bookend("stop-timeout", "1s"),
    );
    finish(&pod, "istio-proxy");
    assert_eq!(team.outcome("job"), "Complete");
    until_true("the metric", || {
        daemon::metric(
            "bookend_sidecars_stopped_total",
            "namespace=\"late-trace\",reason=\"timeout\"",
        ) == 1.0
    });
}

#[test]
fn a_sidecar_under_a_debugger_is_reported_and_left() {
    let team = team("debugged");
    let pod = job(
        &team,
        "job",
        [sidecar("side", "--on exit:2"), sidecar("istio-proxy", "")],
        |t| t,
    );
    pod.logs("istio-proxy", "ready");
    ptrace::seize(Pid::from_raw(pod.pid("side")), ptrace::Options::empty()).unwrap();
    tell(pod.pid("main"));
    assert!(daemon::logged(&pod, "left running").contains("is tracing it already"));
    assert_eq!(ended(&pod, "istio-proxy").0, 0);
    pod.assert_undisturbed("side");
    assert!(text(&daemon::status_of(&pod)["lastProblem"]).contains("exit-code: keep"));
}

#[test]
fn nothing_is_stopped_under_always_or_in_doubt() {
    let team = team("hands-off");
    let template = Template::new([sidecar("istio-proxy", ""), shell("main", "true")]);
    let always = team.pod(
        "always",
        &template.clone().spec(json!({"restartPolicy": "Always"})),
    );
    let opted_out = team.pod(
        "opted-out",
        &template.clone().bookend("stop-sidecars", "False"),
    );
    let misspelt = team.pod("misspelt", &template.clone().bookend("main", "mian"));
    let unparsed = team.pod("unparsed", &template.bookend("stop-delay", "soon"));
    assert!(
        daemon::logged(&misspelt, "a mistake in the pod's annotations")
            .contains("\"mian\", which is no container")
    );
    assert!(
        daemon::logged(&unparsed, "a mistake in the pod's annotations")
            .contains("\"soon\" is not a duration")
    );
    until_true("the main to have ended and restarted", || {
        always.status("main")["restartCount"].as_u64() >= Some(1)
    });
    [&opted_out, &misspelt, &unparsed]
        .iter()
        .for_each(|pod| _ = pod.reaches("main", "terminated"));
    let began = Instant::now();
    while began.elapsed().as_secs() < 3 {
        [&always, &opted_out, &misspelt, &unparsed]
            .iter()
            .for_each(|pod| pod.assert_undisturbed("istio-proxy"));
        pause(1.0);
    }
    api::send(
        "PATCH",
        &misspelt.path(),
        &json!({"metadata": {"annotations": {"bookend.dev/main": " main; "}}}),
    );
    assert_eq!(misspelt.end(), "Succeeded");
}

/// The suite `keep-alive` has the rest, but needs a containerd that CI lacks.
#[test]
fn a_pod_is_kept_alive_or_is_told_that_containerd_is_too_old() {
    let team = team("keep-alive");
    let pod = job(
        &team,
        "job",
        [sidecar("side", "--on exit:2")],
        Template::kept_alive,
    );
    let want = match testkit::node::containerd_changes_commands() {
        true => "side is kept alive",
        false => "cannot change a container's command, which takes 2.2 or later",
    };
    until_true("status to say which", || {
        text(&daemon::status_of(&pod)["keepAlive"]).ends_with(want)
    });
    let is_kept = want.ends_with("kept alive");
    let count = |message| daemon::lines(&pod, message).len();
    let told = [count("kept alive"), count("not kept alive")];
    assert_eq!(told, [usize::from(is_kept), usize::from(!is_kept)]);
    let without = daemon::metric("bookend_sidecars_not_kept_alive_total", "\"keep-alive\"");
    assert_eq!(without, f64::from(!is_kept));
    finish(&pod, "side");
    assert_eq!(team.outcome("job"), "Complete");
}
