//! The providers that are off by default, across changes of the configuration and restarts of the daemon.

mod variables;

use node_tests::providers::{all_on, allow_audiences, asking, with_variables};
use node_tests::team;
use serde_json::json;
use testkit::daemon::{self, Daemon};
use testkit::pod::*;
use testkit::{cloud, until_true, vault};

#[test]
fn a_provider_that_is_removed_goes_on_serving_its_pods_and_takes_no_new_one() {
    let team = team("removed");
    team.account("acme", &[("acme.example/role", "reader")]);
    vault::start();
    vault::write("secret/data/removed", &json!({"data": {"v": "kept"}}));
    allow_audiences();
    let first = Daemon::start(all_on());
    let app = with_variables(idle("app"), &[("SECRET", "vault:secret/data/removed#v")]);
    let template = asking([app])
        .account("acme")
        .spec(json!({"restartPolicy": "Always"}));
    let pod = team.pod("old", &template);
    pod.reaches("app", "running");
    first.stop();

    let _second = Daemon::start(json!({"tokens": {"maxAge": "1s"}}));
    let token = || pod.exec("app", "cat $ACME_TOKEN_FILE");
    let before = token();
    until_true("a new token", || token() != before);
    pod.terminate("app");
    until_true("the restart", || {
        let status = pod.status("app");
        status["restartCount"] == 1 && status["state"]["running"].is_object()
    });
    cloud::verify(token().trim(), "sts.acme.example").unwrap();
    assert_eq!(pod.exec("app", "echo $SECRET").trim(), "kept");
    assert!(daemon::status_of(&pod).to_string().contains("\"acme\""));

    let new = team.pod("new", &Template::new([idle("app")]).account("acme"));
    new.reaches("app", "running");
    assert_eq!(new.exec("app", "echo \"<$ACME_ROLE>\"").trim(), "<>");
}
