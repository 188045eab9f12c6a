//! The wait for sidecars, while the daemon is away, in each mode, and under a validator.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use node_tests::holds::{self, *};
use node_tests::restarts::{assert_second_run_has_its_sidecar, kill_sandbox, stuck_at_first};
use node_tests::team;
use serde_json::{Value, json};
use testkit::api::text;
use testkit::daemon::{self, Daemon, Gate};
use testkit::node::{self, Service};
use testkit::pod::{Template, shell};
use testkit::server::{self, Response};
use testkit::{must, pause, until_true};

#[test]
fn a_hold_outlives_the_daemon_and_keeps_its_own_time() {
    let team = team("hold-outage");
    let config = || json!({"aws": {"enabled": false}});
    let _gate = Gate::install();
    let killed = Daemon::start(config());
    let template = waiting([tcp_side(), holds::main()]);
    let mut successor = None;
    let mut gated = None;
    holds::a_hold_outlives_the_daemon(&team, |check| {
        let timed = team.pod("timed", &template.clone().bookend("start-timeout", "5s"));
        daemon::logged(&timed, "held");
        drop(killed);
        let late = gated.insert(team.job("gated", &template));
        late.event("may have to wait for its sidecars");
        let message = timed.reaches("main", "terminated")["message"].take();
        assert!(
            text(&message).contains("5s, the sidecar side is not ready"),
            "{message}"
        );
        check();
        successor = Some(Daemon::start(config()));
    });
    let gated = gated.unwrap();
    assert_held_by_hook(&gated);

    // An upgrade: the next daemon installs its own hook, and releases the one that is running.
    let next = Daemon::start(config());
    successor.unwrap().stop();
    let_side_listen(&gated);
    assert_completes(&team, "gated", &gated);
    drop(next);
}

static HAS_LISTED: AtomicBool = AtomicBool::new(false);

/// Serves a list from before there were any pods, and a watch that never catches up. Gives a kubeconfig for it.
fn lagging_api_server() -> &'static str {
    const ADDRESS: &str = "127.0.0.1:16443";
    const KUBECONFIG: &str = "/run/lagging.conf";
    server::serve(ADDRESS, true, |request| {
        if !request.path.starts_with("/api/v1/pods?") {
            return Response::new(503, "");
        }
        while request.path.contains("watch=true") {
            std::thread::park();
        }
        HAS_LISTED.store(true, Ordering::SeqCst);
        let list = json!({"metadata": {"resourceVersion": "1"}, "items": []});
        Response::new(200, list)
    });
    let mut config: Value = serde_json::from_slice(&fs::read(node::KUBECONFIG).unwrap()).unwrap();
    config["clusters"][0]["cluster"]["server"] = format!("https://{ADDRESS}").into();
    fs::write(KUBECONFIG, config.to_string()).unwrap();
    KUBECONFIG
}

#[test]
fn a_list_that_lacks_the_pod_does_not_fail_its_held_main() {
    let team = team("hold-lagging-list");
    let first = Daemon::start(json!({}));
    let pod = team.job("job", &waiting([holds::main(), tcp_side()]));
    assert_held_by_hook(&pod);
    first.stop();

    let line = format!("bookend run --kubeconfig {}", lagging_api_server());
    let second = Daemon::spawn(json!({}), &line);
    until_true("the list to be served", || {
        HAS_LISTED.load(Ordering::SeqCst)
    });
    // A wait looks at its pod twice a second.
    pause(2.0);
    let status = daemon::status_of(&pod);
    assert!(text(&status["start"]).starts_with("waiting"), "{status}");
    // It does not put off its registration for the pod, as it would for one that is being stopped.
    let _second = second.ready();
    let_side_listen(&pod);
    assert_completes(&team, "job", &pod);
}

#[test]
fn the_gate_refuses_the_restart_of_a_main_only_until_its_wait_is_over() {
    let team = team("hold-gate-restart");
    let config = || json!({"aws": {"enabled": false}});
    let _gate = Gate::install();
    let killed = Daemon::start(config());
    let failing_main = shell("main", "echo began; nc -l -p 7001; exit 1");
    let template = waiting([tcp_side(), failing_main]).spec(json!({"restartPolicy": "OnFailure"}));
    let held = team.pod("held", &template);
    let released = team.pod("released", &template);
    assert_held_by_hook(&held);
    let_side_listen(&released);
    released.logs("main", "began");

    drop(killed);
    call(&released, 7001);
    let id = held.container_id("main");
    must(&format!(
        "ctr --namespace k8s.io task kill --signal KILL {id}"
    ));
    held.event("may have to wait for its sidecars");
    until_true("the main that was released to run again", || {
        released.status("main")["restartCount"] == 1
    });
    assert_eq!(held.status("main")["restartCount"], 0);

    let _successor = Daemon::start(config());
    let_side_listen(&held);
    held.logs("main", "began");
}

#[test]
fn the_configuration_turns_the_wait_on_and_off_and_observe_only_shows_it() {
    let team = team("hold-modes");
    let catalogue = json!([{"name": "side", "ready": format!("tcp:{PORT}")}]);
    let sidecars = json!({"waitForSidecars": true, "catalogue": catalogue});
    let daemon = Daemon::start(json!({"mode": "observe", "sidecars": sidecars}));
    let template = Template::new([holds::main(), side()]);
    let observed = team.pod("observed", &template);
    assert!(daemon::logged(&observed, "would hold").contains("its check in the catalogue"));
    assert_eq!(observed.reaches("main", "terminated")["exitCode"], 1);
    assert!(text(&daemon::status_of(&observed)["start"]).starts_with("would wait"));
    assert_eq!(
        daemon::metric("bookend_observed_total", r#"action="hold""#),
        1.0
    );

    daemon.reconfigure(json!({"sidecars": sidecars}));
    let held = team.job("held", &template);
    let cancelled = team.pod("cancelled", &template);
    let opted_out = team.pod("opted-out", &template.bookend("wait-for-sidecars", "false"));
    opted_out.logs("main", "began");
    assert_held_by_hook(&held);
    let_side_listen(&held);
    assert_completes(&team, "held", &held);

    assert_held_by_hook(&cancelled);
    daemon.reconfigure(json!({}));
    cancelled.logs("main", "began");
}

/// Puts containerd's configuration back when it is dropped.
struct BarredHooks(String);

impl BarredHooks {
    const FILE: &str = "/etc/containerd/config.toml";

    fn begin() -> Self {
        let original = fs::read_to_string(Self::FILE).unwrap();
        let validator = "[plugins.'io.containerd.nri.v1.nri'.default_validator]\n\
                         enable = true\nreject_oci_hook_adjustment = true\n";
        fs::write(Self::FILE, format!("{original}{validator}")).unwrap();
        Service("containerd").restart();
        Self(original)
    }
}

impl Drop for BarredHooks {
    fn drop(&mut self) {
        fs::write(Self::FILE, &self.0).unwrap();
        Service("containerd").restart();
    }
}

#[test]
fn under_a_validator_that_bars_hooks_the_main_is_refused() {
    if !node::containerd_validates() {
        return println!("not run: this containerd has no validators");
    }
    let team = team("hold-validator");
    let _barred = BarredHooks::begin();
    let _daemon = Daemon::start(json!({}));
    let pod = team.job("job", &waiting([holds::main(), tcp_side()]));
    pod.event("restricted OCI hook injection");
    until_true("Bookend's own refusal", || {
        pod.events().concat().contains("a validator may bar")
    });
    let_side_listen(&pod);
    assert_completes(&team, "job", &pod);
}

/// Turns the feature off again when it is dropped.
struct RestartRules;

impl RestartRules {
    const SERVICES: [Service; 2] = [Service("kube-apiserver"), Service("kubelet")];

    fn turn_on() -> Self {
        for service in Self::SERVICES {
            service.stop();
            service.start("--feature-gates=ContainerRestartRules=true");
        }
        Self
    }
}

impl Drop for RestartRules {
    fn drop(&mut self) {
        Self::SERVICES.iter().for_each(Service::restart);
    }
}

#[test]
fn a_main_with_its_own_policy_never_keeps_its_sidecar_in_a_new_sandbox() {
    let _rules = RestartRules::turn_on();
    let team = team("own-policy");
    let _daemon = Daemon::start(json!({}));
    let template = stuck_at_first("OnFailure", json!({"restartPolicy": "Never"}));
    let pod = team.pod("pod", &template);
    assert_eq!(pod.get()["spec"]["containers"][1]["restartPolicy"], "Never");
    pod.logs("main", "stuck");
    kill_sandbox(&pod, "main");
    assert_second_run_has_its_sidecar(&pod);
}
