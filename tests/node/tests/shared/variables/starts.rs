//! A container that starts gets values that are current and alive.

use node_tests::providers::{asking, with_variables};
use serde_json::json;
use testkit::api::Pod;
use testkit::pod::*;
use testkit::{command, in_parallel, run, until_true, vault};

use super::{BANK_VAULTS, store, variables};
use crate::team;

#[test]
fn a_container_after_an_init_container_gets_what_vault_has_by_then() {
    let team = team("variables-init");
    store("variables-init", json!({"v": "before"}));
    let role =
        json!({"allow_any_name": true, "key_type": "ec", "ttl": "40s", "generate_lease": true});
    vault::write("pki/roles/leased", &role);
    let references = [
        ("CHANGED", "vault:secret/data/variables-init#v"),
        ("NEW", "vault:secret/data/variables-init-new#v"),
        (
            "SERIAL",
            r#">>vault:pki/issue/leased#serial_number#{"common_name":"a"}"#,
        ),
    ];
    let script = "echo $CHANGED $SERIAL; until [ -e /tmp/done ]; do sleep 0.1; done; sleep 4";
    let init = with_variables(shell("init", script), &references);
    let template = asking([with_variables(idle("app"), &references)])
        .annotate(
            &format!("{BANK_VAULTS}/vault-ignore-missing-secrets"),
            "true",
        )
        .spec(json!({"initContainers": [init]}));
    let pod = team.pod("app", &template);

    pod.logs("init", "before ");
    store("variables-init", json!({"v": "after"}));
    store("variables-init-new", json!({"v": "new"}));
    pod.exec("init", "touch /tmp/done");
    let got = variables(&pod);
    assert_eq!([&got["CHANGED"], &got["NEW"]], ["after", "new"]);
    assert!(
        !pod.log("init").contains(&got["SERIAL"]),
        "it has the lease that the init container has partly used up"
    );
}

/// The variable before and after a restart, which comes after `meanwhile`.
fn across_restart(pod: &Pod, name: &str, meanwhile: impl Fn(&str)) -> [String; 2] {
    let before = variables(pod)[name].clone();
    meanwhile(&before);
    pod.terminate("app");
    until_true("the restart", || {
        let status = pod.status("app");
        status["restartCount"] == 1 && status["state"]["running"].is_object()
    });
    [before, variables(pod)[name].clone()]
}

fn is_database_user(name: &str) -> bool {
    let query = "select rolname from pg_roles";
    let mut psql = command("psql -h 127.0.0.1 -U vault -d postgres -wAtc", &[&query]);
    run(&mut psql).unwrap().lines().any(|user| user == name)
}

#[test]
fn a_restart_keeps_what_is_alive_and_replaces_what_has_been_revoked() {
    let team = team("variables-revoked");
    vault::database();
    for role in ["kept", "revoked"] {
        let create = r#"CREATE ROLE "{{name}}" LOGIN PASSWORD '{{password}}'"#;
        let settings = json!({"db_name": "pg", "creation_statements": create, "default_ttl": "1h"});
        vault::write(&format!("database/roles/{role}"), &settings);
    }
    let restarting = |references: &[(&str, &str)]| {
        let app = with_variables(idle("app"), references);
        asking([app]).spec(json!({"restartPolicy": "Always"}))
    };
    let kept = || {
        let template = restarting(&[("PGUSER", "vault:database/creds/kept#username")]);
        let [before, after] = across_restart(&team.pod("kept", &template), "PGUSER", |_| {});
        assert_eq!(before, after);
    };
    let lease = || {
        let file = r#"{{ (secret "database/creds/revoked").Data.username }}"#;
        let template = restarting(&[("PGUSER", "vault:database/creds/revoked#username")])
            .vault(&[("agent-inject-template-user", file)]);
        let pod = team.pod("lease", &template);
        let revoke = |_: &str| {
            let path = "sys/leases/revoke-prefix/database/creds/revoked";
            vault::write(path, &json!({"sync": true}));
        };
        let [before, after] = across_restart(&pod, "PGUSER", revoke);
        assert!(!is_database_user(&before));
        assert!(is_database_user(&after));
        assert_eq!(pod.exec("app", "cat /vault/secrets/user").trim(), after);
    };
    // It reads nothing, so no refusal of a read shows that its token is gone.
    let token = || {
        let pod = team.pod("token", &restarting(&[("VAULT_TOKEN", "vault:login")]));
        let revoke = |token: &str| _ = vault::write("auth/token/revoke", &json!({"token": token}));
        let [before, after] = across_restart(&pod, "VAULT_TOKEN", revoke);
        assert!(!vault::accepts_token(&before));
        assert!(vault::accepts_token(&after));
    };
    let cases: [&(dyn Fn() + Sync); 3] = [&kept, &lease, &token];
    in_parallel(cases.len(), cases, |case| case());
}
