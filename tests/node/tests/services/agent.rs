//! The agent's commands and its listener, where the daemon restarts or has a certificate of its own.

use std::fs;

use node_tests::agent::{self, ask_listener, config_map, reloads, secret, secrets_file};
use node_tests::{stored, team};
use serde_json::json;
use testkit::api::{Pod, text};
use testkit::daemon::{self, Daemon};
use testkit::pod::{Template, idle, with};
use testkit::vault::{self, PASSWORD, PASSWORD_FILE};
use testkit::{node, pause, until, until_true};

#[test]
fn an_app_reloads_once_across_restarts_and_its_listener_never_shows_the_operators_certificate() {
    let team = team("agent-restarts");
    let pair = "/var/lib/kubelet/pki/kubelet-client-current.pem";
    let addresses = [vault::MUTUAL_ADDRESS, vault::SELF_SIGNED_ADDRESS];
    let config = json!({"vault": {"clientCertFile": pair, "clientKeyFile": pair, "caFile": node::CA, "allowedAddresses": addresses}});
    agent::set_version(&team, "1");
    let daemon = Daemon::start(config.clone());
    let pod = team.pod(
        "app",
        &agent::reloading(
            &team,
            "pkill -HUP reloader",
            vec![agent::reloader("app", 1000)],
        ),
    );
    let listens = |address| {
        Template::new([idle("app")]).vault(&[
            PASSWORD_FILE,
            ("agent-cache-enable", "true"),
            ("service", address),
        ])
    };
    let mutual = team.pod("mutual", &listens(vault::MUTUAL_ADDRESS));
    let usual = team.pod("usual", &listens(vault::ADDRESS));
    assert_eq!(secrets_file(&mutual, "password"), PASSWORD);
    let answer = mutual.exec(
        "app",
        "printf 'GET /v1/sys/health HTTP/1.0\\r\\n\\r\\n' | nc 127.0.0.1 8200",
    );
    assert!(answer.contains("cannot reach Vault"), "{answer}");
    pod.logs("app", "ready");
    usual.reaches("app", "running");

    drop(daemon);
    agent::set_version(&team, "2");
    let daemon = Daemon::start(config.clone());
    pod.logs("app", "reloaded 2");
    pause(1.0);
    drop(daemon);
    let _daemon = Daemon::start(config);
    until_true("the listener to be back", || {
        ask_listener(&usual, 8200, "secret/data/app", "").is_object()
    });
    agent::set_version(&team, "3");
    pod.logs("app", "reloaded 3");
    assert_eq!(reloads(&pod, "app"), ["2", "3"]);
}

/// Waits for the pod to have a problem with these words, or to start. Says whether it has started.
fn starts(pod: &Pod, problem: &str) -> bool {
    until(&format!("{} to start or to fail", pod.name), || {
        let has_started = pod.status("app")["state"]["running"].is_object();
        let has_failed = text(&daemon::status_of(pod)["lastProblem"]).contains(problem);
        (has_started || has_failed).then_some(has_started)
    })
}

#[test]
fn the_operators_certificate_logs_nobody_in_and_goes_only_to_a_server_that_the_operator_trusts() {
    const PAIR: &str = "/run/operator.pem";
    let team = team("agent-certificate");
    let authority = fs::read_to_string(node::CA).unwrap();
    fs::write(PAIR, node::issue_certificate("/CN=operator").unwrap()).unwrap();
    vault::write("sys/auth/machines", &json!({"type": "cert"}));
    let role = json!({"certificate": authority, "token_policies": ["app"]});
    vault::write("auth/machines/certs/nodes", &role);
    let _daemon = Daemon::start(json!({"vault": {
        "address": vault::MUTUAL_ADDRESS, "clientCertFile": PAIR, "clientKeyFile": PAIR,
        "allowedAuthPaths": ["auth/machines"], "env": {"enabled": true},
    }}));

    let method = r#"auto_auth { method "kubernetes" { mount_path = "auth/machines" config = { role = "app" } } }"#;
    let volumes = [
        config_map(
            &team,
            "agent",
            json!({"config.hcl": method, "config-init.hcl": method}),
        ),
        secret(&team, "tls", json!({"ca.crt": authority})),
    ];
    let files = |annotations: &[_]| {
        Template::new([idle("app")])
            .vault(&[PASSWORD_FILE])
            .vault(annotations)
            .spec(json!({"volumes": volumes}))
    };
    let reference = json!({"env": [{"name": "A", "value": "vault:secret/data/app#password"}]});
    let variables = Template::new([with(idle("app"), reference)])
        .annotate("vault.security.banzaicloud.io/vault-path", "machines");
    let own_authority = [("tls-secret", "tls"), ("ca-cert", "/vault/tls/ca.crt")];
    let no_login = "cannot log in at auth/machines";
    let withheld = "vault.clientCertFile is not shown";
    let cases = [
        (
            "annotation",
            files(&[("auth-path", "auth/machines")]),
            no_login,
        ),
        (
            "config-map",
            files(&[("agent-configmap", "agent")]),
            no_login,
        ),
        ("variables", variables, no_login),
        ("unchecked", files(&[("tls-skip-verify", "true")]), withheld),
        (
            "renamed",
            files(&[("tls-server-name", "vault.vault.svc")]),
            withheld,
        ),
        ("own-authority", files(&own_authority), withheld),
    ];
    let pods = cases.map(|(name, template, problem)| (team.pod(name, &template), problem));
    let ordinary = team.pod("ordinary", &files(&[]));
    assert_eq!(secrets_file(&ordinary, "password"), PASSWORD);
    let started = pods.iter().filter(|(pod, problem)| starts(pod, problem));
    let started: Vec<_> = started.map(|(pod, _)| pod.name.as_str()).collect();
    assert_eq!(started, [""; 0]);
    let audit = fs::read_to_string(format!("{}/vault-audit.log", node::FOLDER)).unwrap();
    assert!(
        !audit.contains(r#""cert_name":"nodes""#),
        "Vault gave a token"
    );
}

#[test]
fn a_session_that_cannot_be_read_is_not_replaced_by_a_new_login() {
    let team = team("agent-unreadable");
    vault::start();
    let daemon = Daemon::start(json!({}));
    let template = Template::new([idle("app")]).vault(&[("agent-inject-token", "true")]);
    let pod = team.pod("app", &template);
    let token = secrets_file(&pod, "token");
    drop(daemon);

    // A link to itself cannot be opened, and can be replaced.
    let record = pod.folder().join("vault-session.json");
    let aside = pod.folder().join("aside");
    fs::rename(&record, &aside).unwrap();
    std::os::unix::fs::symlink(&record, &record).unwrap();
    let _daemon = Daemon::start(json!({}));
    let problem = || text(&daemon::status_of(&pod)["lastProblem"]).to_owned();
    until_true("a report, or a new login", || {
        problem().contains("vault-session.json") || stored(&pod, "vault/0/token") != token
    });
    fs::rename(&aside, &record).unwrap();
    fs::remove_file(pod.folder().join("vault/0/token")).unwrap();
    assert!(problem().contains("vault-session.json"));
    until_true("the session to be taken up", || {
        stored(&pod, "vault/0/token") == token
    });
}
