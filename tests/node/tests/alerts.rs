//! The chart's alerts, as they are, in a real Prometheus: silent in a healthy cluster, and each fired by its own fault.
//!
//! The faults all run at once, since the slowest alerts wait for 15 minutes.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use node_tests::fleet::{Load, add_nodes, on};
use node_tests::{server, team, under_handler};
use serde_json::{Value, json};
use testkit::api::{self, Namespace, text};
use testkit::node::member::Member;
use testkit::pod::*;
use testkit::prometheus::Prometheus;
use testkit::{chart, daemon, image, must, node, pause, root, until_true, vault};

/// kube-prometheus-stack's, for scrapes and for rules.
const INTERVAL: &str = "30s";
const LONGEST_ALERT: Duration = Duration::from_secs(20 * 60);
const GATE_BLOCKING_WITHIN: Duration = Duration::from_secs(120);

fn rules() -> std::path::PathBuf {
    root().join("daemonset/chart/files/alerts.yaml")
}

fn targets_file(job: &str) -> String {
    format!("{}/{job}-targets.json", node::FOLDER)
}

/// Debian's Prometheus cannot discover Kubernetes's objects. These have the labels that the operator would give them.
fn set_targets(members: &[Member]) {
    let others = members
        .iter()
        .map(|member| (&*member.name, &*member.address));
    let nodes = Vec::from_iter(others.chain([(node::NAME, node::ADDRESS)]));
    for (job, port) in [("bookend", 9479), ("kubelet", 10250)] {
        let target = |(name, address): &(&str, &str)| json!({"targets": [format!("{address}:{port}")], "labels": {"node": name}});
        let targets = Value::from_iter(nodes.iter().map(target));
        fs::write(targets_file(job), targets.to_string()).unwrap();
    }
}

fn start_prometheus() -> Prometheus {
    let job = |name: &str| json!({"job_name": name, "honor_labels": true, "file_sd_configs": [{"files": [targets_file(name)], "refresh_interval": "5s"}]});
    let kubelet = json!({"scheme": "https", "metrics_path": "/metrics/probes", "tls_config": {"insecure_skip_verify": true}});
    Prometheus::start(&json!({
        "global": {"scrape_interval": INTERVAL, "evaluation_interval": INTERVAL},
        "rule_files": [rules()],
        "scrape_configs": [job("bookend"), with(job("kubelet"), kubelet)],
    }))
}

/// The labels of each series.
fn series(prometheus: &Prometheus, expression: &str) -> Vec<Value> {
    let answer = prometheus.query(expression);
    let results = answer["data"]["result"].as_array().into_iter().flatten();
    results.map(|result| result["metric"].clone()).collect()
}

fn wait_for_scrapes(prometheus: &Prometheus, nodes: usize) {
    until_true("every node to be scraped", || {
        series(prometheus, "up == 1").len() == 2 * nodes
            && series(prometheus, "bookend_gate_enforcing == 1").len() == nodes
    });
}

/// Jobs run, a node is shut down as an autoscaler would, and Bookend is upgraded.
fn run_healthily(prometheus: &Prometheus, members: &mut Vec<Member>) {
    let load = Load::start("healthy");
    let mut leaving = members.pop().unwrap();
    must(&format!(
        "kubectl drain {} --ignore-daemonsets",
        leaving.name
    ));
    leaving.power_off();
    pause(GATE_BLOCKING_WITHIN.as_secs_f64());
    drop(leaving);
    set_targets(members);
    chart::apply(with(
        values(),
        json!({"podAnnotations": {"release": "next"}}),
    ));
    chart::rolled_out_on(members.len() + 1);
    load.finish();
    wait_for_scrapes(prometheus, members.len() + 1);
    // So none would fire later either.
    until_true("no alert to be pending", || {
        series(prometheus, "ALERTS").is_empty()
    });
    let fired = series(
        prometheus,
        r#"last_over_time(ALERTS{alertstate="firing"}[1h])"#,
    );
    assert!(fired.is_empty(), "{fired:?}");
}

fn values() -> Value {
    json!({"config": {"tokens": {"maxAge": "30s"}}})
}

/// The namespaces of the pods that are in trouble, each named after that.
fn break_pods() -> Vec<Namespace> {
    let finishes = || shell("main", "true");
    let with_sidecar =
        |flags| Template::new([finishes(), sidecar("side", flags)]).bookend("sidecars", "side");
    let pods = [
        (
            "refused",
            server().annotate(
                "azure.workload.identity/service-account-token-expiration",
                "soon",
            ),
        ),
        (
            "timed-out",
            with_sidecar("--on carry-on").bookend("stop-timeout", "1s"),
        ),
        (
            "hanging",
            under_handler("other", with_sidecar("--on exit:2")),
        ),
        (
            "not-started",
            with_sidecar("")
                .bookend("wait-for-sidecars", "true")
                .bookend("ready.side", "tcp:1")
                .bookend("start-timeout", "5s"),
        ),
    ];
    let mut teams = Vec::from_iter(pods.map(|(name, template)| {
        let team = team(name);
        team.pod("pod", &on(node::NAME, template));
        team
    }));

    let team = team("expiring");
    daemon::allow("withdrawn", &["withdrawn"]);
    let audience = ("eks.amazonaws.com/audience", "withdrawn");
    let life = ("eks.amazonaws.com/token-expiration", "600");
    team.account("brief", &[ROLE, audience, life]);
    let template = Template::new([idle("app")]).account("brief");
    team.pod("pod", &on(node::NAME, template))
        .reaches("app", "running");
    must("kubectl delete clusterrolebinding withdrawn");
    teams.push(team);
    teams
}

fn delete_daemon(member: &Member) {
    must(&format!(
        "kubectl -n bookend delete pods -l app.kubernetes.io/name=bookend --field-selector spec.nodeName={}",
        member.name
    ));
}

/// Its daemon cannot come back until the image is imported again.
fn take_daemon_away(member: &Member) {
    member.shell(&format!("ctr -n k8s.io images rm {}", image::BOOKEND));
    delete_daemon(member);
}

/// A container starts while the gate is off and the daemon is away. Then comes one that is too large for NRI.
fn start_bare_and_large(member: &Member) -> Namespace {
    let team = team("bare");
    member.shell("touch /var/lib/bookend/gate-off");
    take_daemon_away(member);
    team.pod("bare", &on(&member.name, server()))
        .reaches("app", "running");
    member.import("bookend.tar");
    delete_daemon(member);
    until_true("its daemon to be back", || {
        member.shell("bookend status --probe readyz >/dev/null 2>&1 && echo ready || true")
            == "ready\n"
    });

    let data = json!({"V": "x".repeat(120_000)});
    team.create(
        "configmaps",
        &json!({"metadata": {"name": "large"}, "data": data}),
    );
    let copy = |n| json!({"prefix": format!("P{n}_"), "configMapRef": {"name": "large"}});
    let copies = json!({"envFrom": Value::from_iter((0..8).map(copy))});
    let containers = (0..6).map(|n| with(idle(&format!("c{n}")), copies.clone()));
    team.pod("large", &on(&member.name, Template::new(containers)));
    team
}

/// Both of the gate's processes die, the worker keeps dying, and the API server is cut off.
fn break_node(member: &Member) -> Namespace {
    let team = team("worker");
    let template = server().vault(&[vault::PASSWORD_FILE]);
    team.pod("pod", &on(&member.name, template))
        .reaches("app", "running");
    member.shell("gates=$(pgrep -x 99-bookend-gate); kill -STOP $gates; kill -KILL $gates");
    member.shell("iptables -I OUTPUT -p tcp --dport 6443 -j REJECT --reject-with tcp-reset");
    team
}

fn kill_worker(member: &Member) {
    let status: Value = serde_json::from_str(&member.shell("bookend status -o json")).unwrap();
    if let Some(pid) = status["worker"]["pid"].as_u64() {
        member.shell(&format!("kill -KILL {pid} || true"));
    }
}

#[test]
fn none_fires_in_a_healthy_run_and_each_fires_from_its_fault() {
    vault::start();
    let mut members = add_nodes(4, |_| {});
    chart::apply(values());
    chart::rolled_out_on(5);
    set_targets(&members);
    let prometheus = start_prometheus();
    wait_for_scrapes(&prometheus, 5);
    run_healthily(&prometheus, &mut members);

    let began = Instant::now();
    let mut teams = break_pods();
    teams.push(start_bare_and_large(&members[0]));
    teams.push(break_node(&members[1]));
    // With NRI on, this keeps containerd from starting.
    members.extend(add_nodes(1, |member| {
        drop(member.shell("install -D /bin/true /opt/nri/plugins/stray"))
    }));
    set_targets(&members);
    let mistake = json!({"data": {"config.yaml": "mode: enforse"}});
    let unset = &members[3];
    until_true(
        "the new node's daemon, which needs a good configuration",
        || unset.shell("bookend status >/dev/null 2>&1 && echo up || true") == "up\n",
    );
    api::send(
        "PATCH",
        "/api/v1/namespaces/bookend/configmaps/bookend",
        &mistake,
    );
    take_daemon_away(&members[2]);
    let blocked_at = began.elapsed();

    let mut waiting = BTreeMap::from([
        ("BookendContainerRefused", "refused"),
        ("BookendSidecarTimedOut", "timed-out"),
        ("BookendJobHanging", "hanging"),
        ("BookendMainNotStarted", "not-started"),
        ("BookendTokenNearExpiry", "expiring"),
        ("BookendRefreshFailing", "expiring"),
        ("BookendContainerBare", "bare"),
        ("BookendConfigInvalid", node::NAME),
        ("BookendGateOff", &members[0].name),
        ("BookendRegistrationWouldFail", &members[0].name),
        ("BookendGateDead", &members[1].name),
        ("BookendWorkerFailing", &members[1].name),
        ("BookendApiServerLost", &members[1].name),
        ("BookendGateBlocking", &members[2].name),
        ("BookendNodeSetupFailed", &unset.name),
        ("BookendNotReady", &unset.name),
    ]);
    let in_chart = fs::read_to_string(rules())
        .unwrap()
        .matches("- alert: ")
        .count();
    assert_eq!(waiting.len(), in_chart);
    while !waiting.is_empty() {
        let now = began.elapsed();
        assert!(
            now < blocked_at + LONGEST_ALERT,
            "these have not fired: {waiting:?}"
        );
        for alert in series(&prometheus, r#"ALERTS{alertstate="firing"}"#) {
            let name = text(&alert["alertname"]);
            let is_subject =
                |subject: &&str| alert["namespace"] == *subject || alert["node"] == *subject;
            if waiting.get(name).is_some_and(is_subject) {
                println!("{name} fires, {now:.0?} after the first fault");
                waiting.remove(name);
            }
        }
        let is_overdue = now > blocked_at + GATE_BLOCKING_WITHIN + Duration::from_secs(2);
        assert!(!(is_overdue && waiting.contains_key("BookendGateBlocking")));
        kill_worker(&members[1]);
        pause(2.0);
    }
    println!("The gate began to block {blocked_at:.0?} after the first fault.");
}
