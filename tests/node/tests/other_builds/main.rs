//! The released program, and a build with one more provider. `cargo xtask` makes both.

mod worker;

use std::fs;

use node_tests::{providers, server, stored, team};
use serde_json::{Value, json};
use testkit::api::{self, Pod};
use testkit::daemon::{self, Daemon};
use testkit::pod::*;
use testkit::{cloud, must, until_true, vault};

fn program(build: &str) -> String {
    format!(
        "{}/{build}/bin/bookend",
        std::env::var("BOOKEND_OTHER_BUILDS").unwrap()
    )
}

fn start(program: &str) -> Daemon {
    start_with(program, json!({}))
}

fn start_with(program: &str, more: Value) -> Daemon {
    daemon::allow_audiences();
    Daemon::spawn(
        with(more, json!({"tokens": {"maxAge": "1s"}})),
        &format!("{program} run"),
    )
    .ready()
}

/// Waits until each pod's tokens have been replaced, and its lease has been renewed.
fn wait_for_upkeep(pods: &[&Pod]) {
    let last_renewal = |pod: &Pod| {
        let lease = json!({"lease_id": stored(pod, "vault/0/db")});
        vault::call("PUT", "sys/leases/lookup", &lease).1["data"]["last_renewal"].clone()
    };
    let earlier: Vec<_> = pods.iter().map(|pod| last_renewal(pod)).collect();
    for (pod, earlier) in pods.iter().zip(earlier) {
        for file in [AZURE_TOKEN, AWS_TOKEN] {
            let read = || pod.exec("app", &format!("cat {file}"));
            let before = read();
            until_true("a new token", || read() != before);
        }
        until_true("the lease to be renewed", || {
            let renewed = last_renewal(pod);
            !renewed.is_null() && renewed != earlier
        });
    }
}

#[test]
fn the_released_daemon_hands_a_pod_to_this_one_and_takes_it_back() {
    let team = team("handover");
    let template = format!(
        r#"{{{{ with secret "{}-long" }}}}{{{{ .LeaseID }}}}{{{{ end }}}}"#,
        vault::database()
    );
    let template = server().vault(&[("agent-inject-template-db", &template)]);
    let released = start(&program("released"));
    let first = team.pod("first", &template);
    first.reaches("app", "running");
    let first_lease = stored(&first, "vault/0/db");

    providers::allow_audiences();
    let current = start_with("bookend", providers::all_on());
    released.stop();
    wait_for_upkeep(&[&first]);
    assert_eq!(daemon::metric("bookend_bare_containers", ""), 0.0);
    // Its variables share the session of its files, and it has an identity that the released daemon does not know.
    team.account(
        "more",
        &[(CLIENT_ID, "handover"), ROLE, ("acme.example/role", "r")],
    );
    let user = format!("vault:{}-long#username", vault::database());
    let app = providers::with_variables(
        idle("app"),
        &[
            ("USER", &user),
            (
                "KV",
                r#">>vault:secret/data/handover#version#{"data":{"n":1}}"#,
            ),
        ],
    );
    let template = template
        .account("more")
        .bookend("vault-env", "true")
        .spec(json!({"containers": [app]}));
    let second = team.pod("second", &template);
    second.reaches("app", "running");
    let second_lease = stored(&second, "vault/0/db");

    let _released = start(&program("released"));
    current.stop();
    wait_for_upkeep(&[&first, &second]);
    for (pod, lease) in [(&first, &first_lease), (&second, &second_lease)] {
        assert_eq!(pod.exec("app", "cat /vault/secrets/db").trim(), lease);
        assert_eq!(pod.status("app")["restartCount"], 0);
    }
    assert_eq!(daemon::metric("bookend_bare_containers", ""), 0.0);
    let requests = vault::requests_from("handover");
    assert_eq!(
        requests
            .iter()
            .filter(|path| path.starts_with("database/creds"))
            .count(),
        2,
        "one for each pod"
    );
}

#[test]
fn a_provider_of_one_file_is_served_explained_and_shown() {
    let team = team("example");
    let rule = json!({"apiGroups": [""], "verbs": ["request-serviceaccounts-token-audience"], "resources": ["example.com"]});
    api::allow("example-audience", ("Group", "system:nodes"), &rule);
    let program = program("example");
    let _daemon = start(&program);
    let pod = team.pod(
        "app",
        &Template::new([idle("app")]).label("example.com/token", "true"),
    );
    pod.reaches("app", "running");
    let token = pod.exec("app", "cat $EXAMPLE_TOKEN_FILE");
    cloud::verify(token.trim(), "example.com").unwrap();

    let status = daemon::status_of(&pod);
    let identity = status["identity"].as_array().unwrap().last().unwrap();
    assert_eq!(
        [&identity["provider"], &identity["state"]],
        ["example", "ready"]
    );
    assert!(must(&format!("{program} status")).contains("example"));
    assert_eq!(
        daemon::metric("bookend_injected_total", "provider=\"example\""),
        1.0
    );

    fs::write("/run/example.json", pod.get().to_string()).unwrap();
    let report: Value = serde_json::from_str(&must(&format!(
        "{program} explain -o json -f /run/example.json"
    )))
    .unwrap();
    assert!(
        report["workloads"][0]
            .to_string()
            .contains("EXAMPLE_TOKEN_FILE"),
        "{report:#}"
    );
}
