//! What the agent gets from being a container of the pod, and Bookend has to do in another way.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use node_tests::agent::{self, ask_listener, config_map};
use serde_json::json;
use testkit::api::{Pod, text};
use testkit::pod::*;
use testkit::{daemon, until, until_true, vault};

use super::team;

#[test]
fn a_first_command_runs_once_its_container_does_and_a_semicolon_goes_on_after_a_failure() {
    let team = team("agent-first");
    agent::set_version(&team, "1");
    let app = || vec![agent::reloader("app", 1000)];
    let unpacks = agent::reloading(&team, "cat /vault/secrets/v >> /tmp/ran", app())
        .bookend("vault-command-container", "app");
    let once = unpacks
        .clone()
        .vault(&[("agent-pre-populate-only", "true")]);
    let goes_on = agent::reloading(&team, "pkill absent; pkill -HUP reloader", app());
    let once = team.pod("once", &once);
    let goes_on = team.pod("goes-on", &goes_on);
    let unpacks = team.pod("unpacks", &unpacks);
    unpacks.logs("app", "ready");
    until_true("the command", || {
        unpacks.exec("app", "cat /tmp/ran || true") == "1"
    });
    once.event("cannot run before the pod's containers start");
    goes_on.logs("app", "ready");
    agent::set_version(&team, "2");
    goes_on.logs("app", "reloaded 2");
}

#[test]
fn a_config_map_writes_to_a_shared_empty_dir_with_its_modes_and_a_backup() {
    let team = team("agent-empty-dir");
    agent::set_version(&team, "1");
    let contents = format!(r#"{{{{ (secret "secret/{}").Data.data.v }}}}"#, team.0);
    let config = json!({
        "log_file": "/home/vault/log",
        "auto_auth": {
            "method": [{"type": "kubernetes", "config": {"role": "app"}}],
            "sink": [{"type": "file", "config": {"path": "/memory/token", "mode": 0o604}}],
        },
        "template_config": {"static_secret_render_interval": "1s"},
        "template": [{"destination": "/disk/sub/v", "contents": contents, "perms": 420, "backup": true, "wait": "1s:2s"}],
    });
    let config = config.to_string();
    let volumes = [
        config_map(
            &team,
            "agent",
            json!({"config.hcl": config, "config-init.hcl": config}),
        ),
        json!({"name": "disk", "emptyDir": {}}),
        json!({"name": "memory", "emptyDir": {"medium": "Memory", "sizeLimit": "1Mi"}}),
    ];
    let mounts = json!({"volumeMounts": [{"name": "disk", "mountPath": "/disk"}, {"name": "memory", "mountPath": "/memory"}]});
    let script = "echo $(stat -c %a /disk/sub/v /memory/token) $(cat /disk/sub/v); exec /sidecar";
    let template = Template::new([with(shell("app", script), mounts)])
        .vault(&[
            ("agent-configmap", "agent"),
            ("agent-copy-volume-mounts", "app"),
        ])
        .spec(json!({"volumes": volumes}));
    let pod = team.pod("app", &template);
    pod.logs("app", "644 604 1");
    assert!(vault::accepts_token(&pod.exec("app", "cat /memory/token")));
    agent::set_version(&team, "2");
    until_true("the new file and its backup", || {
        pod.exec("app", "cat /disk/sub/v /disk/sub/v.bak || true") == "21"
    });
    assert_eq!(pod.exec("app", "ls -A /disk/sub"), "v\nv.bak\n");
}

#[test]
fn the_listener_does_not_cache_what_is_taken_with_the_apps_own_token() {
    let team = team("agent-own-token");
    let credentials = format!("{}-long", vault::database());
    let template = Template::new([idle("app")]).vault(&[("agent-cache-enable", "true")]);
    let pod = team.pod("app", &template);
    pod.reaches("app", "running");
    let lease = || {
        until("a lease", || {
            let answer = ask_listener(&pod, 8200, &credentials, "root");
            answer["lease_id"].as_str().map(String::from)
        })
    };
    assert_ne!(lease(), lease());
}

/// The process that holds the pod's namespaces, which is the only one in them besides the app.
fn sandbox_process(pod: &Pod) -> Pid {
    let app = pod.pid("app");
    let network = |pid: i32| fs::read_link(format!("/proc/{pid}/ns/net")).ok();
    let names = fs::read_dir("/proc").unwrap().flatten();
    let pids = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let others: Vec<i32> = pids
        .filter(|pid| *pid != app && network(*pid) == network(app))
        .collect();
    assert_eq!(others.len(), 1);
    Pid::from_raw(others[0])
}

#[test]
fn secrets_that_are_rendered_once_are_fetched_again_for_a_new_sandbox_and_not_for_a_restart() {
    let team = team("agent-sandbox");
    agent::set_version(&team, "1");
    let app = shell("app", "echo run $(cat /vault/secrets/v).; exec /sidecar");
    let template = agent::reloading(&team, "", vec![app])
        .vault(&[
            ("agent-pre-populate-only", "true"),
            ("agent-run-as-same-user", "false"),
        ])
        .spec(json!({"restartPolicy": "Always", "terminationGracePeriodSeconds": 1}));
    let replaced = team.pod("replaced", &template);
    let restarted = team.pod("restarted", &template);
    for pod in [&replaced, &restarted] {
        pod.logs("app", "ready");
    }
    agent::set_version(&team, "2");
    kill(sandbox_process(&replaced), Signal::SIGKILL).unwrap();
    restarted.terminate("app");
    for (pod, want) in [(&replaced, "run 2."), (&restarted, "run 1.")] {
        until_true("the second run", || {
            let status = pod.status("app");
            status["restartCount"] == 1 && status["state"]["running"].is_object()
        });
        pod.logs("app", "ready");
        assert!(pod.log("app").contains(want), "{}", pod.log("app"));
    }
}

#[test]
fn variables_do_not_log_in_with_a_token_that_is_for_a_cloud() {
    let team = team("agent-cloud-token");
    vault::start();
    let token = json!({"serviceAccountToken": {"audience": "sts.amazonaws.com", "path": "token"}});
    let more = json!({
        "env": [{"name": "A", "value": "vault:secret/data/app#password"}],
        "volumeMounts": [{"name": "cloud", "mountPath": "/var/run/secrets/eks.amazonaws.com/serviceaccount"}],
    });
    let with_role = |role| {
        let template = Template::new([with(shell("app", "echo $A"), more.clone())])
            .annotate("vault.security.banzaicloud.io/vault-role", role)
            .spec(json!({"volumes": [{"name": "cloud", "projected": {"sources": [token]}}]}));
        team.pod(role, &template)
    };
    let for_cloud = vault::role(json!({"audience": "sts.amazonaws.com"}));
    vault::write("auth/kubernetes/role/for-cloud", &for_cloud);
    let needs_clouds_token = with_role("for-cloud");
    assert_eq!(with_role("app").output("app").trim(), vault::PASSWORD);
    until_true("the login to be denied", || {
        let state = &needs_clouds_token.status("app")["state"];
        assert!(state["terminated"].is_null(), "it has logged in");
        text(&daemon::status_of(&needs_clouds_token)["lastProblem"]).contains("audience")
    });
}
