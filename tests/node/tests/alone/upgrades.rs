//! An old and a new daemon on one node.

use std::fs;
use std::time::Instant;

use nix::sys::signal::Signal;
use node_tests::long_stop::LongStop;
use node_tests::{UNTIL_TOLD, needs_identity, server, stored, team, tell};
use serde_json::{Value, json};
use testkit::api::text;
use testkit::daemon::{self, Daemon};
use testkit::pod::*;
use testkit::{must, pause, until, until_true, vault};

fn job() -> Template {
    Template::new([
        sidecar("azwi-proxy", "--on exit:2"),
        needs_identity("main", "true"),
    ])
    .azure()
    .account("app")
}

#[test]
fn daemons_overlap_with_nothing_doubled_and_nothing_missed() {
    let team = team("overlap");
    let mut old = Daemon::start(json!({}));
    let slow = team.pod(
        "slow",
        &Template::new([
            sidecar("azwi-proxy", "--on carry-on"),
            shell("main", UNTIL_TOLD),
        ])
        .bookend("stop-timeout", "40s"),
    );
    slow.logs("azwi-proxy", "ready");
    tell(slow.pid("main"));
    slow.logs("azwi-proxy", "SIGTERM");

    // The stop in flight does not hold containerd's plugin lock, so registering does not wait for it.
    let mut new = Daemon::start(json!({}));
    assert!(daemon::lines(&slow, "stopped").is_empty());
    assert_eq!(
        [&old.status()["role"], &new.status()["role"]],
        ["active", "standby"]
    );
    let mut pods = Vec::new();
    old.signal(Signal::SIGTERM);
    for round in 0..4 {
        let next = Daemon::start(json!({}));
        for n in 0..4 {
            pods.push(team.pod(&format!("job-{round}-{n}"), &job()));
            pause(0.2);
        }
        std::mem::replace(&mut new, next).stop();
    }
    for pod in &pods {
        assert_eq!(pod.end(), "Succeeded", "{}", pod.name);
        assert_eq!(
            [
                daemon::lines(pod, "injected").len(),
                daemon::lines(pod, "stopping").len()
            ],
            [4, 1],
            "{}",
            pod.name
        );
    }
    assert!(until("the old daemon to finish its stop", || old.exit()).success());
    assert_eq!(
        (slow.end().as_str(), daemon::lines(&slow, "stopping").len()),
        ("Succeeded", 1)
    );
}

#[test]
fn an_upgrade_during_a_long_grace_period_delays_no_other_pod() {
    let team = team("long-grace");
    let old = Daemon::start(json!({}));
    let stubborn = LongStop::begin(&team);
    let new = Daemon::spawn(json!({}), "bookend run");
    // Before 1.7.26 registering waits for nothing, so there is no moment to wait for.
    if !must("containerd --version").contains(" 1.7.24") {
        until_true("status to say so", || {
            text(&new.status()["nri"]["detail"]).contains("long-grace/stubborn is stopping")
        });
    }
    // Had the new daemon registered, this would wait ten minutes.
    assert_eq!(team.pod("other", &job()).end(), "Succeeded");
    drop(stubborn);
    let _new = new.ready();
    old.stop();
    assert_eq!(team.pod("later", &job()).end(), "Succeeded");
}

#[test]
fn the_wait_for_a_quiet_moment_has_its_limit() {
    let team = team("limited-wait");
    let stubborn = LongStop::begin(&team);
    let began = Instant::now();
    let daemon = Daemon::spawn(json!({"nri": {"quietWait": "2s"}}), "bookend run");
    until_true("it to register", || {
        daemon.is_ready() || daemon.status()["nri"]["detail"] == "registering"
    });
    assert!(daemon.is_ready() || began.elapsed().as_secs() >= 2);
    // Only the end of the stop lets Synchronize through.
    drop(stubborn);
    drop(daemon.ready());
}

#[test]
fn state_from_a_newer_release_keeps_its_leases_and_only_a_damaged_file_is_rebuilt() {
    let team = team("rollback");
    let template = format!(
        r#"{{{{ with secret "{}-long" }}}}{{{{ .Data.username }}}} {{{{ .LeaseID }}}}{{{{ end }}}}"#,
        vault::database()
    );
    let daemon = Daemon::start(json!({}));
    let pod = team.pod(
        "app",
        &server().vault(&[("agent-inject-template-db", &template)]),
    );
    pod.reaches("app", "running");
    daemon.signal(Signal::SIGKILL);
    drop(daemon);
    let credentials = stored(&pod, "vault/0/db");
    let token = stored(&pod, "aws/token");
    for record in ["pod.json", "vault-session.json", "aws-token.json"] {
        let newer = with(
            serde_json::from_str::<Value>(&stored(&pod, record)).unwrap(),
            json!({"addedLater": {"x": 1}}),
        );
        fs::write(pod.folder().join(record), newer.to_string()).unwrap();
    }
    fs::write(pod.folder().join("azure.json"), "{\"grant\": {\"contain").unwrap();

    let _daemon = Daemon::start(json!({}));
    let lease = json!({"lease_id": credentials.split(' ').nth(1)});
    let renewed =
        || vault::call("PUT", "sys/leases/lookup", &lease).1["data"]["last_renewal"].clone();
    let before = renewed();
    until_true("the same lease to be renewed", || {
        renewed() != before && !renewed().is_null()
    });
    assert_eq!(
        (stored(&pod, "vault/0/db"), stored(&pod, "aws/token")),
        (credentials, token)
    );
    assert_eq!(
        vault::requests_from("rollback")
            .iter()
            .filter(|path| path.starts_with("database/creds"))
            .count(),
        1
    );
    assert_eq!(daemon::status_of(&pod)["identity"][0]["state"], "ready");
    assert_eq!(stored(&pod, "azure.damaged"), "{\"grant\": {\"contain");
}
