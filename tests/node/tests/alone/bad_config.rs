//! A mistake in the configuration is no outage.

use std::fs;

use node_tests::{needs_identity, team};
use serde_json::json;
use testkit::api::text;
use testkit::daemon::{self, Daemon};
use testkit::pod::*;
use testkit::{until, until_true};

const LAST_GOOD: &str = "/var/lib/bookend/last-good-config.yaml";

#[test]
fn a_daemon_starts_with_the_last_good_configuration_and_reports_the_mistake() {
    let team = team("bad-config");
    let good = Daemon::start(json!({"aws": {"region": "last-good-1"}}));
    until_true("the file to be kept", || {
        fs::read_to_string(LAST_GOOD).is_ok_and(|kept| kept.contains("last-good-1"))
    });
    drop(good);

    let bad = json!({"vault": {"renderInterval": "soon"}});
    let daemon = Daemon::start(bad.clone());
    let problem = text(&daemon.status()["configProblem"]).to_owned();
    assert!(
        problem.contains("vault.renderInterval") && problem.contains("last good"),
        "{problem}"
    );
    assert_eq!(daemon::metric("bookend_config_valid", ""), 0.0);
    let job = Template::new([needs_identity("main", "echo $AWS_REGION")]);
    let pod = team.pod("served", &job.azure().account("app"));
    assert_eq!(pod.output("main"), "last-good-1\n");
    drop(daemon);

    fs::remove_file(LAST_GOOD).unwrap();
    let mut daemon = Daemon::spawn(bad, "bookend run");
    assert_eq!(until("an exit", || daemon.exit()).code(), Some(2));
}
