//! While the daemon is away.

use std::fs;

use node_tests::{needs_identity, team};
use serde_json::json;
use testkit::api::{self, Namespace};
use testkit::daemon::{self, Daemon, Gate};
use testkit::frozen::Frozen;
use testkit::pod::*;
use testkit::until_true;

fn plain() -> Template {
    Template::new([shell("main", "true")])
}

#[test]
fn the_gate_holds_what_needs_the_daemon_and_nothing_else() {
    let team = team("gated");
    let system = Namespace::new("kube-system");
    let _ = fs::remove_file("/var/lib/bookend/policy.json");
    let gate = Gate::install();
    let job = Template::new([needs_identity("main", "true")])
        .azure()
        .account("app");

    // With no policy it goes by labels and annotations.
    let asks = team.pod("asks", &job);
    let unmarked = team.pod("unmarked", &plain());
    assert!(
        asks.event("bookend gate")
            .contains("touch /var/lib/bookend/gate-off")
    );
    assert_eq!(unmarked.end(), "Succeeded");
    let daemon = Daemon::start(json!({}));
    assert_eq!(
        (asks.end(), daemon.status()["gate"].clone()),
        ("Succeeded".into(), json!("running"))
    );
    assert_eq!(asks.status("main")["restartCount"], 0);

    // A daemon that is frozen past containerd's deadline lets nothing through either.
    let freeze = Frozen::new(daemon.pid());
    let frozen = team.pod("frozen", &job);
    let irsa = team.pod("irsa", &plain().account("app"));
    frozen.event("bookend gate");
    irsa.event("may need its aws identity");
    let served = with(
        shell("main", "true"),
        json!({"env": [{"name": "AZURE_FEDERATED_TOKEN_FILE", "value": "/var/run/secrets/kubernetes.io/serviceaccount/token"}]}),
    );
    let passing = [
        system.pod("system", &plain()),
        team.pod("own", &plain().label("bookend.dev/daemon", "true")),
        team.pod("served", &Template::new([served]).azure()),
    ];
    let static_pod = with(
        plain().azure().0,
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "static", "namespace": "gated"}}),
    );
    fs::write(
        "/etc/kubernetes/manifests/static.json",
        static_pod.to_string(),
    )
    .unwrap();
    assert!(passing.iter().all(|pod| pod.end() == "Succeeded"));
    until_true("the static pod to run", || {
        api::get(&team.path("pods/static-node1"))
            .is_some_and(|pod| pod["status"]["phase"] == "Succeeded")
    });
    fs::remove_file("/etc/kubernetes/manifests/static.json").unwrap();

    fs::write("/var/lib/bookend/gate-off", "").unwrap();
    assert_eq!(team.pod("let-through", &plain().azure()).end(), "Succeeded");
    drop(freeze);
    until_true("status to say off", || daemon.status()["gate"] == "off");
    fs::remove_file("/var/lib/bookend/gate-off").unwrap();

    // Only the loss of both processes at once leaves the gate dead.
    assert_eq!(daemon.status()["gateSupervised"], true);
    crate::healing::kill_both(&gate);
    until_true("the death to be noticed", || {
        daemon.status()["gate"] == "dead" && daemon::metric("bookend_gate_dead", "") == 1.0
    });
}
