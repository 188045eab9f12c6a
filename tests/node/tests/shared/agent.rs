//! The agent's files, its configuration, its commands and its listener. The suite `peers` runs the real agent on these too.

mod differences;

use node_tests::agent::{self, PASSWORD_TEMPLATE, config_map, secret, secrets_file};
use serde_json::json;
use testkit::api::{self, Namespace, text};
use testkit::pod::*;
use testkit::vault::{self, PASSWORD, PASSWORD_FILE};
use testkit::{daemon, until_true};

/// The chart lets Bookend's own account read this namespace's Secrets.
pub const GRANTED: &str = "agent-granted";

fn team(name: &str) -> Namespace {
    vault::start();
    crate::team(name)
}

#[test]
fn a_pod_has_its_own_tls_and_its_own_login() {
    let team = team("agent-logins");
    agent::a_pod_logs_in_with_its_own_certificate_to_a_server_of_another_name(&team);
    agent::a_pod_logs_in_by_approle_with_a_wrapped_secret_through_a_proxy(&team);
    // The others' connections, and their trust, are not this pod's.
    let untrusting = Template::new([idle("app")])
        .vault(&[PASSWORD_FILE, ("service", vault::SELF_SIGNED_ADDRESS)]);
    team.pod("untrusting", &untrusting)
        .event("invalid peer certificate");
}

#[test]
fn templates_and_files_come_from_the_agents_mounts() {
    agent::templates_and_files_come_from_the_agents_mounts(&team("agent-mounts"));
}

#[test]
fn a_config_map_is_served_and_a_change_to_it_takes_effect() {
    let team = team("agent-config");
    let pod = agent::a_config_map_gives_files_a_sink_and_a_listener(&team);
    let token = secrets_file(&pod, "sink");
    let change = |data| {
        api::send(
            "PATCH",
            &team.path("configmaps/agent"),
            &json!({"data": data}),
        )
    };
    change(json!({"config.hcl": "\nexec {"}));
    until_true("the mistake to show", || {
        text(&daemon::status_of(&pod)["lastProblem"]).contains("config.hcl, line 2")
    });
    change(agent::configuration("changed"));
    until_true("the new template", || {
        secrets_file(&pod, "later").contains("changed")
    });
    assert_eq!(secrets_file(&pod, "sink"), token);
}

#[test]
fn the_listener_follows_the_agents_rules() {
    agent::the_listener_adds_the_token_and_renews_what_is_taken_through_it(&team("agent-listener"));
}

#[test]
fn commands_reach_only_the_pods_own_processes_and_containers() {
    let team = team("agent-commands");
    let script = "cat /vault/secrets/v >> /tmp/ran; touch /run/on-host";
    let runs = agent::reloading(&team, script, vec![agent::reloader("app", 1000)])
        .bookend("vault-command-container", "app");
    let on_host = agent::reloading(
        &team,
        "pkill -STOP containerd",
        vec![agent::reloader("app", 1000)],
    );
    let as_root = on_host
        .vault(&[
            ("agent-run-as-same-user", "false"),
            ("agent-run-as-user", "0"),
        ])
        .spec(json!({"hostPID": true}));
    agent::set_version(&team, "1");
    let runs = team.pod("runs", &runs);
    let as_root = team.pod("as-root", &as_root);
    runs.logs("app", "ready");
    as_root.logs("app", "ready");
    until_true("the command for the first rendering", || {
        runs.exec("app", "cat /tmp/ran || true") == "1"
    });
    agent::a_changed_secret_signals_the_app_once_and_no_other_user(&team);

    let problem = |pod| text(&daemon::status_of(pod)["lastProblem"]).to_owned();
    until_true("the signal to find nobody", || {
        problem(&as_root).contains("no process of this pod has that name")
    });
    until_true("the command's failure", || {
        problem(&runs).contains("it exited with 1")
    });
    until_true("the command for the change", || {
        runs.exec("app", "cat /tmp/ran") == "12"
    });
    assert!(!std::path::Path::new("/run/on-host").exists());
}

#[test]
fn no_path_leads_to_the_host_or_to_another_namespace() {
    let other = team("agent-other");
    let team = team("agent-paths");
    let theirs = secret(&other, "theirs", json!({"t": "theirs"}));
    // So the node may read it, for that pod.
    other.pod(
        "owner",
        &Template::new([idle("app")]).spec(json!({"volumes": [theirs]})),
    );
    secret(&team, "unlisted", json!({"t": PASSWORD_TEMPLATE}));
    let volumes =
        json!([{"name": "work", "emptyDir": {}}, {"name": "host", "hostPath": {"path": "/etc"}}]);
    let mounts = json!({"volumeMounts": [{"name": "work", "mountPath": "/work"}, {"name": "host", "mountPath": "/host"}]});
    let init = with(shell("init", "ln -s /etc/passwd /work/link"), mounts);
    let template = Template::new([idle("app")])
        .vault(&[("agent-copy-volume-mounts", "init")])
        .spec(json!({"volumes": volumes, "initContainers": [init]}));
    let cases = [
        ("climbs", "/work/../../../../etc/passwd", "", "has .. in it"),
        (
            "link",
            "/work/link",
            "",
            "a link or a mount leads out of the volume",
        ),
        (
            "host-path",
            "/host/passwd",
            "",
            "which is no Secret, ConfigMap or emptyDir",
        ),
        (
            "by-name",
            "/vault/custom/t",
            "theirs",
            "a node may read the Secret theirs only if the pod lists it",
        ),
        (
            "by-path",
            "/vault/custom/t",
            "../../agent-other/secrets/theirs",
            "in none of the agent's folders",
        ),
        (
            "unlisted",
            "/vault/custom/t",
            "unlisted",
            r#"volumes: [{name: unlisted-secrets, secret: {secretName: "unlisted"}}]"#,
        ),
    ];
    let pods = cases.map(|(name, path, object, cause)| {
        let annotations = [
            ("agent-inject-template-file-x", path),
            ("agent-extra-secret", object),
        ];
        (team.pod(name, &template.clone().vault(&annotations)), cause)
    });
    for (pod, cause) in pods {
        pod.event(cause);
        assert!(crate::vault::file(&pod, "x").is_empty(), "{}", pod.name);
    }
}

#[test]
fn by_chart_a_granted_namespace_needs_no_volume_for_its_secrets_alone() {
    let team = team(GRANTED);
    secret(&team, "unlisted", json!({"t": PASSWORD_TEMPLATE}));
    config_map(&team, "unlisted", json!({}));
    let pod =
        |name, annotations: &[_]| team.pod(name, &Template::new([idle("app")]).vault(annotations));
    let from_config_map = pod("config-map", &[("agent-configmap", "unlisted")]);
    let from_secret = pod(
        "secret",
        &[
            ("agent-extra-secret", "unlisted"),
            ("agent-inject-template-file-x", "/vault/custom/t"),
        ],
    );
    assert_eq!(secrets_file(&from_secret, "x"), PASSWORD);
    from_config_map.event("a node may read the ConfigMap unlisted only if");
}

#[test]
fn openbaos_prefix_is_served() {
    let team = team("agent-openbao");
    let template = Template::new([shell("main", "cat /vault/secrets/a /openbao/secrets/a")])
        .annotate("vault.hashicorp.com/role", "app")
        .annotate("openbao.org/agent-inject", "true")
        .annotate("openbao.org/agent-inject-template-a", PASSWORD_TEMPLATE);
    assert_eq!(
        team.pod("app", &template).output("main"),
        PASSWORD.repeat(2)
    );
}
