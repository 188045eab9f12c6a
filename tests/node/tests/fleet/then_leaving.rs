//! The off switch and the uninstall, when not all is well, with Jobs and a Deployment running throughout.

use node_tests::fleet::{AZURE, Load, on, witnessed};
use node_tests::team;
use serde_json::json;
use testkit::pod::Template;
use testkit::{api, chart, command, must, node, root, run, until_true};

use crate::{NODES, cluster, listed, status};

const NOT_REACHED: &str = "Nodes that the off switch has not reached";

fn switch(verb: &str) {
    let manifest = root().join("daemonset/manifests/gate-off.yaml");
    must(&format!("kubectl {verb} -f {}", manifest.display()));
}

/// Helm's output, if it fails.
fn failed_uninstall() -> String {
    let uninstall = run(&mut command("helm uninstall bookend -n bookend", &[]));
    uninstall.unwrap_err().to_string()
}

#[test]
fn a_with_no_image_the_switch_reaches_every_node_and_the_uninstall_works() {
    let team = team("switch");
    let [up, mut down] = cluster();
    let mut load = Load::start("switched");
    let server = load.server_on(&up.name).unwrap();
    chart::apply(json!({"image": {"tag": "gone"}, "checkConfig": false}));
    must("kubectl -n bookend delete pods --all");
    let held = [node::NAME, &up.name, &down.name].map(|node| {
        let asks = Template::new([witnessed(&[AZURE], "exec /sidecar")]);
        let pod = team.pod(node, &on(node, asks.azure().account("app")));
        pod.event("bookend gate");
        pod
    });
    assert_eq!(load.bare(), [""; 0]);

    down.power_off();
    switch("apply");
    until_true("the switch to reach two nodes", || {
        status()["switchedOff"] == 2
    });
    assert_eq!(listed(&status(), NOT_REACHED), [json!(down.name)]);
    must("helm uninstall bookend -n bookend --no-hooks");
    down.power_on();
    for pod in held {
        pod.reaches("main", "running");
    }
    until_true("the switch to reach all", || {
        status()["switchedOff"] == NODES
    });

    chart::apply(json!({}));
    chart::rolled_out_on(NODES);
    assert_eq!(status()["gates"], json!({"off": NODES}));
    switch("delete");
    until_true("every gate to be on", || {
        status()["gates"] == json!({"running": NODES})
    });

    // The Jobs that ran with no daemon have hung on their sidecars until now.
    load.wait_for_more_jobs();
    load.complete_jobs();
    assert_eq!(server.status("main")["restartCount"], 0);
}

#[test]
fn b_an_uninstall_names_a_node_that_is_down_and_one_that_it_cannot_purge() {
    let [edited, mut down] = cluster();
    chart::apply(json!({"nodeSetup": {"uninstallWait": "30s", "purgeOnUninstall": true}}));
    chart::rolled_out_on(NODES);
    let load = Load::start("uninstall");
    let servers = [node::NAME, &edited.name].map(|node| load.server_on(node).unwrap());
    down.power_off();
    until_true("the node to be seen as down", || !down.is_ready());
    let said = failed_uninstall();
    let line = format!("  {}: its kubelet has not taken the pod", down.name);
    assert!(said.contains(&line), "{said}");
    assert!(!said.contains(&format!("  {}:", edited.name)), "{said}");
    assert_eq!(chart::daemons().len(), NODES);

    down.power_on();
    until_true("the node to be back", || down.is_ready());
    edited.shell("echo '# by hand' >>/etc/containerd/config.toml");
    let said = failed_uninstall();
    assert!(
        said.contains("bookend-purge has not done its work"),
        "{said}"
    );
    assert!(said.contains(&format!("  {}:", edited.name)), "{said}");
    assert!(said.contains("config.toml has changed since"), "{said}");
    assert!(!said.contains(&format!("  {}:", down.name)), "{said}");
    down.shell(
        "test ! -e /var/lib/bookend/policy.json; test ! -e /opt/nri/plugins/99-bookend-gate",
    );
    assert!(api::get("/apis/apps/v1/namespaces/bookend/daemonsets/bookend").is_none());

    for server in servers {
        assert_eq!(server.status("main")["restartCount"], 0);
    }
    // No gate is left to hold the pods that replace them.
    must(&format!("kubectl -n {} delete pods --all", load.servers.0));
    load.replicas();
}
