//! What an operator sees of the fleet with no right to run anything in Bookend's pods.

use serde_json::json;
use testkit::api;
use testkit::pod::*;
use testkit::{daemon, until_true};

use crate::{says, team};

#[test]
fn the_fleets_totals_and_problems_need_no_exec_and_name_no_pod() {
    let team = team("fleet-enforced");
    let rule = json!({"apiGroups": [""], "resources": ["nodes", "pods", "pods/proxy"], "verbs": ["get", "list"]});
    api::allow("on-call", ("User", "on-call"), &rule);
    let denied = Template::new([idle("app")]).vault(&[("agent-inject-secret-x", "secret/denied")]);
    team.pod("private-name", &denied).event("Vault said 403");
    let never_stopped = Template::new([shell("main", "true"), sidecar("istio-proxy", "")]);
    team.pod("hangs", &never_stopped.bookend("stop-dealy", "1s"));

    let failing = "Identities or refreshes that are failing: 1\n  node1  fleet-enforced/*: vault";
    let status = says("status --all-nodes -n fleet-enforced --as on-call", failing);
    assert!(
        status.code == 1 && status.output.contains("Config:   the newest on 1"),
        "{}",
        status.output
    );
    let url = format!("http://{}/anonymous-status", daemon::METRICS);
    let (code, open) = api::http("GET", &url, ("accept", "*/*"), None);
    let whole = daemon::status().to_string();
    for private in ["private-name", "secret/denied"] {
        assert!(
            code == 200 && whole.contains(private) && !open.contains(private),
            "{open}"
        );
    }
    for metric in ["bookend_failing_pods", "bookend_hanging_seconds"] {
        until_true(metric, || daemon::metric(metric, "fleet-enforced") >= 1.0);
    }
}
