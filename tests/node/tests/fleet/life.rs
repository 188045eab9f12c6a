//! What happens to a cluster in an ordinary year, with Jobs and a Deployment running throughout.

use std::collections::BTreeSet;
use std::path::PathBuf;

use node_tests::fleet::{Load, add_nodes};
use serde_json::{Value, json};
use testkit::api::{self, Pod};
use testkit::laptop::bookend;
use testkit::pod::{AWS_TOKEN, AZURE_TOKEN, with};
use testkit::{chart, image, must, node, pause, until, until_true, vault};

use crate::{NODES, cluster, listed, status};

const OLD_IMAGE: &str = "bookend.test/bookend:last";

fn last_release() -> PathBuf {
    std::env::var("BOOKEND_LAST_RELEASE").unwrap().into()
}

/// That build is not static, so its image has the machine's libraries. Gives the archive's path.
fn write_old_image() -> String {
    let program = last_release().join("bin/bookend");
    let libraries = must(&format!("ldd {}", program.display()));
    let libraries = libraries
        .split_whitespace()
        .filter(|word| word.starts_with('/'));
    let mut entries = vec![image::program("bookend", &program).unwrap()];
    entries.extend(libraries.map(|path| image::program(&path[1..], path).unwrap()));
    let archive = last_release().join("image.tar");
    let config = json!({"Entrypoint": ["/bookend"], "Env": ["PATH=/"]});
    image::write(&archive, OLD_IMAGE, &entries, &config).unwrap();
    archive.display().to_string()
}

fn lease_of(server: &Pod) -> String {
    server.exec("main", "cat /vault/secrets/lease")
}

/// Waits until each server's tokens have been replaced, and the lease that it began with has been renewed.
fn assert_upkeep(servers: &[Pod], leases: &[String]) {
    let renewal = |lease: &String| {
        let answer = vault::call("PUT", "sys/leases/lookup", &json!({"lease_id": lease}));
        assert_eq!(answer.0, 200, "the lease {lease} is lost");
        answer.1["data"]["last_renewal"].clone()
    };
    let earlier = Vec::from_iter(leases.iter().map(renewal));
    for (server, (lease, earlier)) in servers.iter().zip(leases.iter().zip(earlier)) {
        for file in [AZURE_TOKEN, AWS_TOKEN] {
            let read = || server.exec("main", &format!("cat {file}"));
            let before = read();
            until_true("a new token", || read() != before);
        }
        until_true("a renewal", || renewal(lease) != earlier);
        assert_eq!(&lease_of(server), lease);
        assert_eq!(server.status("main")["restartCount"], 0);
    }
}

#[test]
fn a_a_rolling_upgrade_from_the_last_release_and_back_loses_nothing() {
    vault::start();
    let archive = write_old_image();
    must(&format!("ctr -n k8s.io images import {archive}"));
    let members = add_nodes(NODES - 1, |member| member.import(&archive));
    let values = json!({"config": {"tokens": {"maxAge": "5s"}}});
    let old_values = with(values.clone(), json!({"image": {"tag": "last"}}));
    chart::try_apply_from(&last_release().join("daemonset/chart"), old_values).unwrap();
    chart::rolled_out_on(NODES);
    let load = Load::start("upgrade");
    let servers = load.replicas();
    assert_eq!(
        BTreeSet::from_iter(servers.iter().map(Pod::node)).len(),
        NODES
    );
    let leases = Vec::from_iter(servers.iter().map(lease_of));
    let gates = || {
        Vec::from_iter(
            members
                .iter()
                .map(|node| node.shell("pgrep -x 99-bookend-gate")),
        )
    };
    let old_gates = gates();

    chart::apply(values);
    chart::rolled_out_on(NODES);
    let summary = status();
    assert_eq!(summary["versions"], json!({"0.2.0": NODES}));
    assert_eq!(summary["gates"], json!({"running": NODES}));
    assert_eq!(summary["gateVersions"], json!({"unknown": NODES}));
    assert_eq!(gates(), old_gates);
    assert_upkeep(&servers, &leases);

    // One node goes back with the new gate.
    members[0].shell(node::RESTART_CONTAINERD);
    until_true("the new gate", || {
        status()["gateVersions"] == json!({"0.2.0": 1, "unknown": NODES - 1})
    });
    must("helm rollback bookend -n bookend");
    chart::rolled_out_on(NODES);
    assert_eq!(status()["versions"], json!({"0.1.0": NODES}));
    assert_upkeep(&servers, &leases);
    assert_eq!(vault::logins_from(&load.servers.0), servers.len());
    load.finish();
}

#[test]
fn b_a_drain_a_reboot_and_the_loss_of_a_node_leave_no_pod_bare() {
    let [mut drained, mut other] = cluster();
    let load = Load::start("nodes");

    assert!(load.server_on(&drained.name).is_some());
    must(&format!(
        "kubectl drain {} --ignore-daemonsets",
        drained.name
    ));
    assert!(load.server_on(&drained.name).is_none());
    until_true("the drained node to hold no token", || {
        drained
            .shell("find /run/bookend -name '*token*'")
            .is_empty()
    });
    drained.power_off();
    drained.power_on();
    must(&format!("kubectl uncordon {}", drained.name));

    // This reboot has no drain before it, so kubelet starts the node's pods again beside Bookend's.
    let server = load.server_on(&other.name).unwrap();
    other.power_off();
    other.power_on();
    until_true("the server to run again", || {
        let status = server.status("main");
        status["restartCount"] == 1 && status["ready"] == true
    });
    assert!(!lease_of(&server).is_empty());
    chart::rolled_out_on(NODES);
    load.wait_for_more_jobs();

    other.power_off();
    let summary = bookend("status --all-nodes --request-timeout 5s -o json").json();
    assert_eq!(
        listed(&summary, "Nodes that did not answer"),
        [json!(other.name)]
    );
    // As the cloud's controller does.
    must(&format!("kubectl delete node {}", other.name));
    chart::rolled_out_on(NODES - 1);
    assert!(load.server_on(&other.name).is_none());
    load.finish();
    assert_eq!(bookend("status --all-nodes").code, 0);
}

/// Asserts that only one node gets a pod of the new kind, and that every node keeps its daemon.
fn assert_stops_at_first_node(values: Value, daemons: &[Pod], load: &Load) {
    chart::apply(values);
    let is_new = |pod: &Value| daemons.iter().all(|old| pod["metadata"]["uid"] != old.uid);
    let new = || Vec::from_iter(chart::daemons().into_iter().filter(is_new));
    let first = until("a new pod", || new().first().map(Pod::of));
    first.event("Back-off");
    load.wait_for_more_jobs();
    assert_eq!(new().len(), 1);
    assert!(daemons.iter().all(|daemon| chart::is_ready(&daemon.get())));
    chart::apply(json!({}));
    chart::rolled_out_on(NODES);
}

#[test]
fn c_a_bad_image_or_configuration_gets_past_no_more_than_one_node() {
    let _members = cluster();
    let daemons = chart::rolled_out_on(NODES);
    let load = Load::start("bad");

    let bad = json!({"config": {"vault": {"renderInterval": "5 moons"}}});
    let error = chart::try_apply(bad.clone()).unwrap_err().to_string();
    assert!(error.contains("vault.renderInterval"), "{error}");
    assert_eq!(status()["withNewestConfig"], NODES);

    // The chart's check would stop the first of these before any node.
    let missing = json!({"image": {"tag": "gone"}, "checkConfig": false});
    assert_stops_at_first_node(missing, &daemons, &load);
    let crashing = json!({"containerd": {"criSocket": "/run/containerd/none.sock"}, "nodeSetup": {"enabled": false, "gate": false}});
    assert_stops_at_first_node(crashing, &daemons, &load);

    // With no check, every node gets the file, and keeps its last good one.
    chart::apply(with(bad, json!({"checkConfig": false})));
    until_true("every node to tell of the mistake", || {
        listed(&status(), "Configurations with mistakes").len() == NODES
    });
    load.wait_for_more_jobs();
    chart::apply(json!({"config": {"aws": {"region": "eu-north-1"}}}));
    assert_ne!(status()["withNewestConfig"], NODES);
    until_true("every node to have the new configuration", || {
        pause(2.0);
        status()["withNewestConfig"] == NODES
    });
    assert_eq!(bookend("status --all-nodes").code, 0);
    assert_eq!(load.finish(), 0);
}

#[test]
fn d_self_test_says_what_works_on_each_kind_of_node() {
    let [odd, _usual] = cluster();
    // Kubelet reads this each time that it reports.
    odd.shell("rm /etc/os-release; echo 'PRETTY_NAME=\"Another image\"' >/etc/os-release");
    let image = || {
        api::get(&format!("/api/v1/nodes/{}", odd.name)).unwrap()["status"]["nodeInfo"]["osImage"]
            .take()
    };
    until_true("another kind of node", || image() == "Another image");
    let began = std::time::Instant::now();
    let outcome = bookend("self-test");
    println!("{}It took {:.0?}.", outcome.output, began.elapsed());
    assert_eq!(outcome.code, 0, "{}", outcome.errors);
    assert!(outcome.output.contains("1 of 2:") && outcome.output.contains("1 of 1:"));

    // Its daemon still answers, and injects nothing.
    odd.shell("touch /var/lib/bookend/gate-off; sed -i 's/disable = false/disable = true/' /etc/containerd/config.toml");
    odd.shell(node::RESTART_CONTAINERD);
    until_true("the namespace to go", || {
        api::get("/api/v1/namespaces/bookend-self-test").is_none()
    });
    let outcome = bookend("self-test --timeout 40s");
    let (broken, sound) = outcome.output.split_once("\n\n").unwrap();
    assert_eq!(outcome.code, 1);
    for failure in [
        "FAILED     doctor's checks: NRI",
        "FAILED     an AWS token: main exited with 2: bookend: it has no AWS_WEB_IDENTITY_TOKEN_FILE",
        "the main container ran before its sidecar was ready",
    ] {
        assert!(broken.contains(failure), "{broken}");
    }
    assert!(!sound.contains("FAILED"), "{sound}");
}
