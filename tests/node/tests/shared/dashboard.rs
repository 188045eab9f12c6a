//! The dashboard's queries, against a real Prometheus that scrapes the daemon.

use std::fs;

use serde_json::{Value, json};
use testkit::api::{self, text};
use testkit::pod::*;
use testkit::prometheus::Prometheus;
use testkit::{daemon, root, until_true, vault};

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

fn query(prometheus: &Prometheus, expression: &str) -> Value {
    let expression = expression
        .replace("$namespace", "dashboard")
        .replace("$__rate_interval", "1m");
    prometheus.query(&expression)
}

#[test]
fn by_chart_every_query_of_the_dashboard_runs_and_names_real_metrics() {
    vault::start();
    let team = crate::team("dashboard");
    let job = json!({"job_name": "bookend", "scrape_interval": "1s", "static_configs": [{"targets": [daemon::METRICS]}]});
    let prometheus = Prometheus::start(&json!({"scrape_configs": [job]}));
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
            let answer = query(&prometheus, expression);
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
}

/// A family with no series is not exposed, so its name is looked up in the manual.
const DOCUMENTED: &str = include_str!("../../../../docs/configuration.md");
