//! The dashboard's queries, against a real Prometheus that scrapes the daemon.

use std::fs;
use std::process::Stdio;

use serde_json::{Value, json};
use testkit::api::{self, text};
use testkit::pod::*;
use testkit::{command, daemon, node, root, tools, until_true, vault};

const PROMETHEUS: &str = "127.0.0.1:9090";
/// Nothing goes that wrong in this suite, and its daemon does not observe. Their metrics' names are still checked.
const WITH_NO_DATA: [&str; 7] = [
    "observed",
    "bare_containers",
    "stale_token",
    "sidecars_left",
    "held_containers",
    "sidecar_restarts",
    "sidecars_not_kept_alive",
];

fn ask(path: &str) -> Value {
    let (_, answer) = api::http(
        "GET",
        &format!("http://{PROMETHEUS}/api/v1/{path}"),
        ("accept", "*/*"),
        None,
    );
    serde_json::from_str(&answer).unwrap_or_default()
}

fn query(expression: &str) -> Value {
    let expression = expression
        .replace("$namespace", "dashboard")
        .replace("$__rate_interval", "1m");
    let escaped: String = expression
        .bytes()
        .map(|byte| format!("%{byte:02X}"))
        .collect();
    ask(&format!("query?query={escaped}"))
}

#[test]
fn by_chart_every_query_of_the_dashboard_runs_and_names_real_metrics() {
    vault::start();
    let team = crate::team("dashboard");
    let config = format!("{}/prometheus.json", node::FOLDER);
    let job = json!({"job_name": "bookend", "scrape_interval": "1s", "static_configs": [{"targets": [daemon::METRICS]}]});
    fs::write(&config, json!({"scrape_configs": [job]}).to_string()).unwrap();
    let line = format!(
        "{} --config.file={config} --web.listen-address={PROMETHEUS} --storage.tsdb.path=/run/prometheus",
        tools::prometheus().unwrap().display()
    );
    let mut prometheus = command(&line, &[]).stderr(Stdio::null()).spawn().unwrap();
    let job = Template::new([shell("main", "true"), sidecar("istio-proxy", "")]);
    team.pod("job", &job.azure().account("app"));
    team.pod(
        "denied",
        &Template::new([idle("app")]).vault(&[("agent-inject-secret-x", "secret/denied")]),
    );

    let file = fs::read(root().join("daemonset/chart/files/dashboard.json")).unwrap();
    let dashboard: Value = serde_json::from_slice(&file).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    assert!(panels.len() > 2 * WITH_NO_DATA.len());
    for expression in panels
        .iter()
        .map(|panel| text(&panel["targets"][0]["expr"]))
    {
        let may_be_empty = WITH_NO_DATA.iter().any(|name| expression.contains(name));
        until_true(expression, || {
            let answer = query(expression);
            answer["status"] == "success"
                && (may_be_empty || answer["data"]["result"][0].is_object())
        });
    }
    let (_, exposed) = api::http(
        "GET",
        &format!("http://{}/metrics", daemon::METRICS),
        ("accept", "*/*"),
        None,
    );
    let file = String::from_utf8(file).unwrap();
    let words = file.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    for name in words.filter(|word| word.starts_with("bookend_")) {
        let family = name.trim_end_matches("_total").trim_end_matches("_bucket");
        let is_seen = exposed.contains(&format!("# TYPE {family} "));
        assert!(
            is_seen || DOCUMENTED.contains(&format!("`{}`", &name["bookend_".len()..])),
            "{name}"
        );
    }
    prometheus.kill().unwrap();
    prometheus.wait().unwrap();
}

/// A family with no series is not exposed, so its name is looked up in the manual.
const DOCUMENTED: &str = include_str!("../../../../docs/configuration.md");
