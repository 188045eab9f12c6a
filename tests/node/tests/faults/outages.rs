//! When what Bookend depends on is away, or Bookend itself.

use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, io};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use node_tests::{UNTIL_TOLD, needs_identity, server, stored, team, tell};
use serde_json::json;
use testkit::api::{self, text};
use testkit::daemon::{self, Daemon};
use testkit::frozen::Frozen;
use testkit::node::{METADATA_ADDRESS, Service};
use testkit::pod::*;
use testkit::server::Client;
use testkit::{cloud, command, must, pause, run, until, until_true, vault};

#[test]
fn with_the_api_server_away_known_pods_are_served_even_after_a_restart() {
    let team = team("api-away");
    let daemon = Daemon::start(json!({}));
    let restarting = team.pod("restarting", &server());
    let job = team.pod(
        "job",
        &Template::new([
            sidecar("azwi-proxy", "--on exit:2"),
            shell("main", UNTIL_TOLD),
        ]),
    );
    let app = restarting.pid("app");
    let main = job.pid("main");
    Service("kube-apiserver").stop();
    drop(daemon);
    let daemon = Daemon::spawn(json!({}), "bookend run").connected();
    kill(Pid::from_raw(app), Signal::SIGTERM).unwrap();
    tell(main);
    let static_pod = with(
        Template::new([shell("main", "echo static-pod-ran")]).0,
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "fixed"}}),
    );
    fs::write(
        "/etc/kubernetes/manifests/fixed.json",
        static_pod.to_string(),
    )
    .unwrap();
    daemon::logged(&job, "stopped");
    until_true("a restart with both identities", || {
        daemon::lines(&restarting, "injected").len() == 4
    });
    until_true("the static pod to run", || {
        run(&mut command("grep -rq static-pod-ran /var/log/pods", &[])).is_ok()
    });
    fs::remove_file("/etc/kubernetes/manifests/fixed.json").unwrap();
    assert_eq!(daemon.status()["apiServer"]["ok"], false);

    Service("kube-apiserver").start("");
    assert_eq!(job.end(), "Succeeded");
    until_true("the watch to be back", || {
        daemon.status()["apiServer"]["ok"] == true
    });
}

#[test]
fn an_exit_that_no_event_tells_of_is_found() {
    let team = team("no-events");
    daemon::allow_audiences();
    let _daemon = Daemon::spawn(json!({}), "bookend run --nri-socket /run/no-such.sock");
    let job = team.pod(
        "job",
        &Template::new([
            sidecar("azwi-proxy", "--on exit:2"),
            shell("main", UNTIL_TOLD),
        ]),
    );
    let main = job.pid("main");
    until_true("a decision to wait", || {
        daemon::status_of(&job)["sidecars"] == "waiting: main has not finished"
    });
    Service("kube-apiserver").stop();
    tell(main);
    let truth = daemon::logged(&job, "stopped");
    Service("kube-apiserver").start("");
    assert_eq!(
        (truth.as_str(), job.end().as_str()),
        ("it exited with 2", "Succeeded")
    );
}

#[test]
fn after_containerd_restarts_it_reconnects_and_clears_pods_that_it_never_heard_end() {
    let team = team("runtime-away");
    let daemon = Daemon::start(json!({}));
    let old = team.pod("old", &server());
    old.reaches("app", "running");
    Service("containerd").stop();
    until_true("not ready", || !daemon.is_ready());
    team.delete("pods/old", Some(0));
    pause(1.0);
    assert!(old.folder().exists(), "its container may still be running");
    Service("containerd").start("");
    let _daemon = daemon.ready();
    assert_eq!(
        team.pod(
            "new",
            &Template::new([needs_identity("main", "true")])
                .azure()
                .account("app")
        )
        .end(),
        "Succeeded"
    );
    until_true("the old pod's files to go", || !old.folder().exists());
}

#[test]
fn a_sidecars_exit_waits_for_a_containerd_that_is_restarting() {
    let team = team("mid-stop");
    let _daemon = Daemon::start(json!({}));
    // The sidecar exits 2 when it is told to, and not on its stop signal.
    let script = format!("trap 'echo stopping' TERM; {UNTIL_TOLD}; exit 2");
    let pod = team.pod(
        "job",
        &Template::new([shell("azwi-proxy", &script), shell("main", "true")]),
    );
    pod.reaches("main", "terminated");
    pod.logs("azwi-proxy", "stopping");
    let proxy = pod.pid("azwi-proxy");
    Service("containerd").stop();
    tell(proxy);
    pause(3.0);
    assert!(
        kill(Pid::from_raw(proxy), None).is_ok(),
        "it exited with no runtime to see that"
    );
    Service("containerd").start("");
    assert_eq!(pod.end(), "Succeeded");
    assert!(text(&pod.reaches("azwi-proxy", "terminated")["message"]).contains("it exited with 2"));
    assert_eq!(daemon::logged(&pod, "stopped"), "it exited with 2");
}

/// Another writer, which takes all space as soon as it is free, until it is dropped.
struct Filler {
    path: &'static str,
    _running: mpsc::Sender<()>,
}

impl Filler {
    fn start(path: &'static str) -> Self {
        let mut file = fs::File::create(path).unwrap();
        let mut fill = move || io::copy(&mut io::repeat(1), &mut file).unwrap_err();
        fill();
        let (running, stopped) = mpsc::channel();
        std::thread::spawn(move || {
            let pause = Duration::from_millis(2);
            while stopped.recv_timeout(pause) == Err(mpsc::RecvTimeoutError::Timeout) {
                fill();
            }
        });
        Self {
            path,
            _running: running,
        }
    }
}

impl Drop for Filler {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.path);
    }
}

#[test]
fn a_full_tmpfs_refuses_new_pods_and_still_refreshes_and_releases_the_others() {
    let team = team("full");
    // Their folders would be freed later, and make room.
    until_true("earlier tests' pods to go", || {
        api::items("/api/v1/pods").is_empty()
    });
    must("mkdir /run/small");
    must("mount -t tmpfs -o size=2m tmpfs /run/small");
    daemon::allow_audiences();
    let _daemon = Daemon::spawn(
        json!({"tokens": {"maxAge": "300ms"}}),
        "bookend run --state-dir /run/small",
    )
    .ready();
    let running = team.pod("running", &server());
    let path = format!("/proc/{}/root{AZURE_TOKEN}", running.pid("app"));
    let late = Template::new([sidecar("side", ""), shell("main", "echo ran")])
        .bookend("sidecars", "side")
        .bookend("wait-for-sidecars", "true")
        .bookend("ready.side", "tcp:9");
    let held = ["a", "b", "c"].map(|name| team.pod(name, &late));
    for pod in &held {
        pod.reaches("main", "running");
    }

    let filler = Filler::start("/run/small/filler");
    for pod in &held {
        let release =
            json!({"metadata": {"annotations": {"bookend.dev/wait-for-sidecars": "false"}}});
        api::send("PATCH", &pod.path(), &release);
        pod.logs("main", "ran");
    }
    let new = team.pod("new", &server());
    new.event("the file system of /run/small is full");
    for _ in 0..3 {
        let before = fs::read_to_string(&path).unwrap();
        let after = until("a refresh", || {
            Some(fs::read_to_string(&path).unwrap()).filter(|token| *token != before)
        });
        cloud::verify(&after, "api://AzureADTokenExchange").unwrap();
    }
    drop(filler);
    new.reaches("app", "running");
    until_true("the new pod's spec to be stored", || {
        fs::exists(format!("/run/small/v1/{}/pod.json", new.uid)).unwrap()
    });
}

/// The time from the start of a daemon that has no NRI to the endpoint's first answer.
fn endpoint_outage(namespace: &str) -> Duration {
    let team = team(namespace);
    let daemon = Daemon::start(json!({}));
    let pod = team.pod("app", &server().endpoint());
    pod.reaches("app", "running");
    drop(daemon);
    let ask = || {
        Client::connect(METADATA_ADDRESS)?.get("/metadata/identity/oauth2/token?resource=away", "")
    };
    assert_eq!(
        pod.in_network("app", || ask().err().map(|error| error.kind())),
        Some(std::io::ErrorKind::ConnectionRefused)
    );
    let began = Instant::now();
    let daemon = Daemon::spawn(json!({}), "bookend run --nri-socket /run/no-such.sock");
    let answer = pod.in_network("app", || until("an answer", || ask().ok()));
    let time = began.elapsed();
    assert_eq!(answer.status, 200);
    until_true("the status to name the cause", || {
        text(&daemon.status()["nri"]["detail"]).contains("bookend node-setup")
    });
    assert!(
        cloud::cloud()
            .metadata_requests
            .iter()
            .all(|(_, path)| !path.contains("away"))
    );
    time
}

#[test]
fn the_endpoint_fails_while_bookend_is_down_and_comes_back_without_nri() {
    endpoint_outage("endpoint-away");
}

#[test]
#[ignore = "it measures time, so the suite gate-gap runs it while nothing else runs"]
fn the_endpoint_is_back_within_a_second() {
    let time = endpoint_outage("endpoint-timed");
    assert!(time < Duration::from_secs(1), "{time:?}");
}

#[test]
fn with_vault_down_or_slow_only_its_new_pods_wait() {
    let team = team("vault-away");
    let server = vault::start();
    let dead = "http://127.0.0.1:8299";
    let _daemon = Daemon::start(json!({"vault": {"allowedAddresses": [dead]}}));
    let template = Template::new([idle("app")]).vault(&[
        vault::PASSWORD_FILE,
        ("template-static-secret-render-interval", "1s"),
        ("client-timeout", "4s"),
    ]);
    let running = team.pod("running", &template);
    running.reaches("app", "running");

    let freeze = Frozen::new(server);
    let slow = team.pod("slow", &template);
    let down = team.pod("down", &template.clone().vault(&[("service", dead)]));
    let other = team.pod(
        "other",
        &Template::new([needs_identity("main", "true")])
            .azure()
            .account("app"),
    );
    assert_eq!(other.end(), "Succeeded");
    assert!(daemon::lines(&other, "refused").is_empty());
    // It is the first until a request has timed out, and the second from then on.
    let reason = slow.event(&format!("Vault at {}", vault::ADDRESS));
    assert!(
        reason.contains("is slow to answer") || reason.contains("no answer in time"),
        "{reason}"
    );
    down.event("cannot reach Vault at http://127.0.0.1:8299");
    daemon::logged(&running, "cannot prepare or refresh the pod's identity");
    assert_eq!(
        running.exec("app", "cat /vault/secrets/password"),
        vault::PASSWORD
    );

    drop(freeze);
    testkit::server::relay(
        "127.0.0.1:8299",
        "192.0.2.1:8200".into(),
        Default::default(),
    );
    for pod in [slow, down] {
        pod.reaches("app", "running");
        assert_eq!(
            (
                stored(&pod, "vault/0/password"),
                pod.status("app")["restartCount"].clone()
            ),
            (vault::PASSWORD.into(), json!(0))
        );
    }
}
