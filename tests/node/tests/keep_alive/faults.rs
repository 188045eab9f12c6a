//! The init when its daemon dies, is replaced, or is an earlier release's.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use node_tests::keep_alive::*;
use node_tests::tell;
use serde_json::json;
use testkit::api::{Namespace, Pod, text};
use testkit::daemon::{self, Daemon};
use testkit::pod::*;
use testkit::{must, node, status_field, until_true};

use crate::Alone;
use crate::init::job;

#[test]
fn a_kill_of_the_daemon_during_a_stop_does_not_cost_the_code() {
    let mut alone = Alone::begin();
    let team = Namespace::new("killed");
    let cases = [
        ("slow", "--on exit:2 --linger 8000", "exited with 2"),
        ("stubborn", "--on carry-on", "at its timeout"),
    ];
    let pods = cases.map(|(name, flags, _)| {
        team.job(
            name,
            &job(sidecar("side", flags)).bookend("stop-timeout", "10s"),
        )
    });
    pods.iter().for_each(|pod| pod.logs("side", "ready"));
    pods.iter().for_each(|pod| tell(pod.pid("main")));
    for pod in &pods {
        pod.logs("side", "SIGTERM");
        assert_eq!(status_field(pod.pid("side"), "TracerPid:"), "0");
    }
    alone.kill_daemon();
    for (pod, (name, _, truth)) in pods.iter().zip(cases) {
        assert_eq!(team.outcome(name), "Complete");
        let ended = pod.reaches("side", "terminated");
        assert!(text(&ended["message"]).contains(truth), "{ended}");
    }
}

/// A pod whose main container drains until this is dropped.
struct Draining {
    pod: Pod,
    main: Pid,
}

impl Draining {
    fn start(team: &Namespace, name: &str) -> Self {
        let template = with_output([sidecar("main", "--on carry-on"), sidecar("side", "")]);
        let pod = team.pod(name, &template.kept_alive());
        pod.logs("main", "ready");
        pod.logs("side", "ready");
        let main = Pid::from_raw(pod.pid("main"));
        Self { pod, main }
    }
}

impl Drop for Draining {
    fn drop(&mut self) {
        let _ = kill(self.main, Signal::SIGKILL);
    }
}

#[test]
fn with_the_daemon_dead_the_signal_is_still_passed_on() {
    let mut alone = Alone::begin();
    let team = Namespace::new("dead");
    let [before, after] = ["before", "after"].map(|name| Draining::start(&team, name));
    team.delete("pods/before", None);
    daemon::logged(&before.pod, "holding the stop signal");
    alone.kill_daemon();
    team.delete("pods/after", None);
    before.pod.logs("side", "SIGTERM");
    after.pod.logs("side", "SIGTERM");
}

#[test]
fn the_next_daemon_takes_a_hold_over() {
    let mut alone = Alone::begin();
    let team = Namespace::new("next");
    let draining = Draining::start(&team, "pod");
    let pod = &draining.pod;
    team.delete("pods", None);
    daemon::logged(pod, "holding the stop signal");
    alone.kill_daemon();
    // It cannot register with NRI before the pod has stopped.
    let _next = Daemon::spawn(json!({}), "bookend run");
    // Longer than the leave that the first daemon gave.
    testkit::pause(12.0);
    pod.assert_undisturbed("side");
    assert!(text(&daemon::status_of(pod)["keepAlive"]).ends_with("main is still running"));
    kill(draining.main, Signal::SIGKILL).unwrap();
    until_over(pod);
}

#[test]
fn the_setting_keeps_every_pods_sidecars_alive_and_a_rollback_strands_none() {
    let mut alone = Alone::begin();
    let team = Namespace::new("rollback");
    alone.kill_daemon();
    let current = Daemon::start(json!({"sidecars": {"keepAlive": true}}));
    let mut unasked = job(sidecar("side", "--on exit:2"));
    unasked.0["metadata"]["annotations"] = json!({"bookend.dev/main": "main"});
    let finishing = team.job("finishing", &unasked);
    let deleted = team.pod("deleted", &draining(json!({})));
    let annotated = team.job("annotated", &job(sidecar("side", "--on exit:2")));
    until_running(&deleted);
    for pod in [&finishing, &annotated] {
        pod.logs("side", "ready");
        daemon::logged(pod, "kept alive");
    }
    let line = format!(
        "bookend doctor --config {} --kubeconfig {}",
        current.config_file(),
        node::KUBECONFIG
    );
    let doctor = testkit::command(&line, &[]).output().unwrap().stdout;
    assert!(String::from_utf8_lossy(&doctor).contains("lets sidecars have the init"));

    let release = std::env::var("BOOKEND_LAST_RELEASE").unwrap();
    let _released = Daemon::spawn(json!({}), &format!("{release}/bin/bookend run")).ready();
    current.stop();
    tell(finishing.pid("main"));
    tell(annotated.pid("main"));
    team.delete("pods/deleted", None);
    assert_eq!(team.outcome("finishing"), "Complete");
    until_true("the pod to go", || deleted.get().is_null());
    // That release leaves a pod alone if it has an annotation of Bookend's that it does not know.
    must(&format!(
        "kubectl -n rollback annotate pod {} bookend.dev/keep-sidecars-alive-",
        annotated.name
    ));
    assert_eq!(team.outcome("annotated"), "Complete");
}
