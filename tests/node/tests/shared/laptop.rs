//! `why` and `--all-nodes`, which reach the daemons through the chart's pods.

use std::net::TcpListener;

use serde_json::json;
use testkit::api::{self, Pod, text};
use testkit::laptop::{bookend, user_with};
use testkit::pod::*;
use testkit::{chart, node, until, until_true, vault};

use crate::team;

#[test]
fn by_chart_why_works_with_the_view_role_and_adds_the_daemons_view_with_more() {
    vault::start();
    let team = team("why");
    let as_viewer = format!("--kubeconfig {}", user_with("view", &team));
    let typo = Template::new([idle("app")])
        .azure()
        .account("app")
        .bookend("stop-dealy", "1s");
    team.pod("typo", &typo).reaches("app", "running");
    let denied = Template::new([idle("app")]).vault(&[("agent-inject-secret-x", "secret/denied")]);
    team.pod("denied", &denied).event("Vault said 403");

    let typo = bookend(&format!("why typo {as_viewer}"));
    for want in [
        "gets       azure in app: AZURE_AUTHORITY_HOST",
        "did you mean bookend.dev/stop-delay?",
        "it was not asked",
    ] {
        assert!(
            typo.code == 1 && typo.output.contains(want),
            "{want}\n{}{}",
            typo.output,
            typo.errors
        );
    }
    assert!(typo.output.lines().count() < 10, "{}", typo.output);
    assert!(
        !typo.output.contains("configuration cannot be read"),
        "{}",
        typo.output
    );
    until_true("the refusal to show", || {
        let answer = bookend(&format!("why denied -o json {as_viewer}")).json();
        text(&answer["waitsFor"][0]).contains("cannot get secret/denied")
            && answer["daemon"].is_null()
    });
    let with_more = bookend("why -n why pod/denied").output;
    assert!(
        with_more.contains("daemon     vault     failing"),
        "{with_more}"
    );
    println!("{}{with_more}", typo.output);

    let sound = Template::new([idle("app")]).vault(&[vault::PASSWORD_FILE]);
    let sound = team.pod("sound", &sound);
    until_true("it to be ready", || sound.status("app")["ready"] == true);
    let codes =
        [as_viewer.as_str(), "-n why"].map(|flags| bookend(&format!("why sound {flags}")).code);
    assert_eq!(
        codes,
        [2, 0],
        "only the daemon knows that its refreshes work"
    );
    let hangs = team.pod(
        "hangs",
        &Template::new([shell("app", "true"), idle("tunnel")]),
    );
    hangs.reaches("app", "terminated");
    let hangs = bookend(&format!("why hangs {as_viewer}"));
    assert!(
        hangs.code == 2 && hangs.output.contains(r#"{bookend.dev/sidecars: "tunnel"}"#),
        "{}",
        hangs.output
    );

    let no_rights = bookend(&format!("status --all-nodes {as_viewer}"));
    assert!(
        no_rights.code == 2 && no_rights.errors.contains("cannot list resource"),
        "{}",
        no_rights.errors
    );
}

/// A node that takes no pod but the DaemonSet's, and whose kubelet would be at `port`.
fn add_node(name: &str, system: &str, port: u16) {
    let labels = json!({"kubernetes.io/os": system, "kubernetes.io/arch": name.strip_prefix("no-").unwrap_or("amd64")});
    let status = json!({"addresses": [{"type": "InternalIP", "address": node::ADDRESS}], "daemonEndpoints": {"kubeletEndpoint": {"Port": port}}});
    let taints = json!([{"key": "test", "effect": "NoSchedule"}]);
    let node = json!({"metadata": {"name": name, "labels": labels}, "spec": {"taints": taints}, "status": status});
    api::send("POST", "/api/v1/nodes", &node);
}

/// Does for the DaemonSet's pod what the scheduler and a kubelet would have done.
fn start_daemon_on(node: &str) {
    let pods = format!("/api/v1/namespaces/{}/pods", chart::NAMESPACE);
    let is_for_node = |pod: &serde_json::Value| {
        pod["spec"]["affinity"]
            .to_string()
            .contains(&format!("\"{node}\""))
    };
    let pod = until("the DaemonSet's pod", || {
        api::items(&pods).into_iter().find(is_for_node)
    });
    let pod = Pod::of(&pod);
    let binding = json!({"metadata": {"name": pod.name}, "target": {"name": node}});
    api::send("POST", &format!("{}/binding", pod.path()), &binding);
    api::send(
        "PATCH",
        &format!("{}/status", pod.path()),
        &json!({"status": {"phase": "Running"}}),
    );
}

#[test]
fn by_chart_all_nodes_shows_a_silent_node_as_a_row() {
    let team = team("fleet");
    let absent = json!({"name": "istio-proxy", "image": "bookend.test/absent:1", "imagePullPolicy": "Never"});
    let pod = team.job("job", &Template::new([shell("main", "true"), absent]));
    let silent_kubelet = TcpListener::bind((node::ADDRESS, 0)).unwrap();
    let port = silent_kubelet.local_addr().unwrap().port();
    add_node("silent", "linux", port);
    add_node("no-s390x", "linux", port);
    add_node("windows", "windows", port);
    start_daemon_on("silent");
    pod.reaches("main", "terminated");

    // On a busy machine, the real node too can take longer than this.
    let ask = |command: &str| {
        until("the real node to answer", || {
            let outcome = bookend(&format!("{command} --all-nodes --request-timeout 8s"));
            outcome
                .output
                .contains("of which 1 answered")
                .then_some(outcome)
        })
    };
    let status = ask("status -n fleet");
    for want in [
        "Nodes:    4, of which 1 answered and 1 cannot run Bookend",
        "Gate:     running on 1",
        "Nodes that did not answer: 1\n  silent  no answer in time",
        "Nodes with no daemon: 1\n  no-s390x ",
        &format!(
            "Jobs whose sidecar never started: 1\n  {}  fleet/{}: istio-proxy",
            node::NAME,
            pod.name
        ),
    ] {
        assert!(
            status.code == 1 && status.output.contains(want),
            "{want}\n{}",
            status.output
        );
    }
    let doctor = ask("doctor").output;
    assert!(
        doctor.contains("Checks:   1") && doctor.contains("  silent  "),
        "{doctor}"
    );
    println!("{}{doctor}", status.output);
}
