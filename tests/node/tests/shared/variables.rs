//! Vault secrets as variables.

mod bank_vaults;
mod starts;

use std::collections::BTreeMap;
use std::fs;

use node_tests::providers::{asking, with_variables};
use serde_json::json;
use testkit::api::Pod;
use testkit::pod::*;
use testkit::{command, daemon, run, until_true, vault};

use crate::team;

const BANK_VAULTS: &str = "vault.security.banzaicloud.io";

/// As the kernel has them for the container's first process.
fn variables(pod: &Pod) -> BTreeMap<String, String> {
    // Until the program speaks, the process may still be runc's.
    pod.logs("app", "ready");
    let all = fs::read_to_string(format!("/proc/{}/environ", pod.pid("app"))).unwrap();
    let pairs = all.split('\0').filter_map(|pair| pair.split_once('='));
    pairs
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

fn store(name: &str, data: serde_json::Value) {
    vault::start();
    vault::write(&format!("secret/data/{name}"), &json!({"data": data}));
}

#[test]
fn a_program_with_no_shell_gets_each_form_byte_for_byte_and_current_values_at_a_restart() {
    let team = team("variables");
    let awkward = " it's \"quoted\"\\\r\n\tand $(two) ${vault:x#y} lines é\n";
    store("variables", json!({"v": "first"}));
    store(
        "variables",
        json!({"v": awkward, "user": "u/1", "port": 5432}),
    );
    store(
        "variables-all",
        json!({"FROM_PATH": "whole", "PLAIN": "loses"}),
    );
    team.create("configmaps", &json!({"metadata": {"name": "more"}, "data": {"FROM_MAP": "vault:secret/data/variables#user"}}));
    let references = [
        ("WHOLE", "vault:secret/data/variables#v"),
        ("OLD", "vault:secret/data/variables#v#1"),
        (
            "INLINE",
            "pg://${vault:secret/data/variables#${.user | urlquery}}@h:${vault:secret/data/variables#port}",
        ),
        (
            "WRITTEN",
            r#">>vault:secret/data/variables-written#version#{"data":{"n":1}}"#,
        ),
        ("MISSING", "x${vault:secret/data/none#v}"),
        ("VAULT_TOKEN", "vault:login"),
        ("PLAIN", "https://vault:8200"),
    ];
    let app = with(
        with_variables(sidecar("app", ""), &references),
        json!({"envFrom": [{"configMapRef": {"name": "more"}}]}),
    );
    let template = Template::new([app])
        .annotate(
            &format!("{BANK_VAULTS}/vault-ignore-missing-secrets"),
            "true",
        )
        .annotate(
            &format!("{BANK_VAULTS}/vault-env-from-path"),
            "secret/data/variables-all",
        )
        .spec(json!({"restartPolicy": "Always"}));
    let pod = team.pod("app", &template);
    let not_asking = team.pod(
        "other",
        &Template::new([with_variables(idle("app"), &[("HOST", "vault:8200")])]),
    );

    let got = variables(&pod);
    for (name, want) in [
        ("WHOLE", awkward),
        ("OLD", "first"),
        ("MISSING", ""),
        ("INLINE", "pg://u%2F1@h:5432"),
        ("WRITTEN", "1"),
        ("FROM_MAP", "u/1"),
        ("FROM_PATH", "whole"),
        ("PLAIN", "https://vault:8200"),
        ("VAULT_ADDR", vault::ADDRESS),
    ] {
        assert_eq!(got[name], want, "{name}");
    }
    assert!(vault::accepts_token(&got["VAULT_TOKEN"]));
    assert_eq!(variables(&not_asking)["HOST"], "vault:8200");

    store(
        "variables",
        json!({"v": "rotated-value", "user": "u", "port": 1}),
    );
    pod.terminate("app");
    until_true("the restart", || {
        let status = pod.status("app");
        status["restartCount"] == 1 && status["state"]["running"].is_object()
    });
    assert_eq!(variables(&pod)["WHOLE"], "rotated-value");
    let told = format!(
        "{} {} {:?} {:?}",
        pod.get(),
        daemon::status_of(&pod),
        pod.events(),
        daemon::log()
    );
    for secret in ["rotated-value", "quoted", &got["VAULT_TOKEN"]] {
        assert!(!told.contains(secret), "{secret}");
    }
}

#[test]
fn dynamic_credentials_match_the_files_and_outlive_their_first_lease() {
    let team = team("variables-database");
    let path = format!("{}-long", vault::database());
    let [user, password] = ["username", "password"].map(|key| format!("vault:{path}#{key}"));
    let alone = asking([with_variables(
        idle("app"),
        &[("PGUSER", &user), ("PGPASSWORD", &password)],
    )]);
    let file = format!(r#"{{{{ (secret "{path}").Data.username }}}}"#);
    let with_files = alone
        .clone()
        .vault(&[("agent-inject-template-user", &file)]);
    let pods = [team.pod("alone", &alone), team.pod("files", &with_files)];
    let credentials = pods.each_ref().map(variables);
    assert_eq!(
        pods[1].exec("app", "cat /vault/secrets/user").trim(),
        credentials[1]["PGUSER"]
    );

    // At the end of the first lease, Vault would drop the user.
    testkit::pause(vault::LEASE_SECONDS + 3.0);
    for credentials in &credentials {
        let log_in = |password: &str| {
            let mut psql = command(
                "psql -h 127.0.0.1 -d postgres -wAtc",
                &[&"select current_user"],
            );
            run(psql
                .env("PGUSER", &credentials["PGUSER"])
                .env("PGPASSWORD", password))
        };
        assert_eq!(
            log_in(&credentials["PGPASSWORD"]).unwrap().trim(),
            credentials["PGUSER"]
        );
        assert!(log_in("another").is_err());
    }
    let requests = vault::requests_from("variables-database");
    assert_eq!(
        requests.iter().filter(|request| **request == path).count(),
        2,
        "one for each pod"
    );
}

#[test]
fn a_container_waits_for_what_cannot_be_passed_and_starts_when_it_can() {
    let team = team("variables-faults");
    store(
        "variables-faults",
        json!({"nul": "a\0b", "large": "x".repeat(128 << 10)}),
    );
    let faults = [
        (
            "path",
            "variables-late#v",
            "SECRET: cannot get secret/data/variables-late",
        ),
        (
            "key",
            "variables-faults#none",
            "SECRET: secret/data/variables-faults has no key",
        ),
        (
            "nul",
            "variables-faults#nul",
            "SECRET: its value holds a NUL",
        ),
        (
            "large",
            "variables-faults#large",
            "SECRET: its value is over",
        ),
    ];
    let pods = faults.map(|(name, reference, _)| {
        let reference = format!("vault:secret/data/{reference}");
        team.pod(
            name,
            &asking([with_variables(idle("app"), &[("SECRET", &reference)])]),
        )
    });
    for (pod, (.., message)) in pods.iter().zip(faults) {
        pod.event(message);
        pod.reaches("app", "waiting");
    }
    store("variables-late", json!({"v": "at last"}));
    store("variables-faults", json!({"none": "at last"}));
    for pod in &pods[..2] {
        assert_eq!(variables(pod)["SECRET"], "at last");
    }
}

#[test]
fn secrets_that_would_make_a_container_unsafely_large_are_refused_beside_one_that_fits() {
    let team = team("variables-large");
    let value = "x".repeat(120_000);
    store("variables-large", json!({"v": value}));
    let [a, b, c, d] =
        ["A", "B", "C", "D"].map(|name| (name, "vault:secret/data/variables-large#v"));
    let pod = |name, variables: &[(&str, &str)]| {
        team.pod(name, &asking([with_variables(idle("app"), variables)]))
    };
    let by_secrets = pod("secrets", &[a, b, c, d]);
    let with_own = pod("with-own", &[a, b, c, ("OWN", &value)]);
    let fitting = pod("fitting", &[a, b, c]);

    by_secrets.event("its secrets come to over 440 KiB");
    with_own.event("and over 440 KiB it can keep plugins from registering");
    assert_eq!(variables(&fitting)["C"], value);
    for refused in [by_secrets, with_own] {
        refused.reaches("app", "waiting");
    }
}
