//! Pods that were written for one of bank-vaults' two webhooks.

use std::path::Path;

use node_tests::providers::with_variables;
use serde_json::json;
use testkit::pod::*;
use testkit::{daemon, image, must, node, vault};

use super::{BANK_VAULTS, store, variables};
use crate::team;

const SECRETS_WEBHOOK: &str = "secrets-webhook.security.bank-vaults.io";
const PASSWORD: (&str, &str) = ("PASSWORD", "vault:secret/data/app#password");

fn annotated(template: Template, prefix: &str, annotations: &[(&str, &str)]) -> Template {
    let add = |template: Template, (name, value): &(&str, &str)| {
        template.annotate(&format!("{prefix}/{name}"), value)
    };
    annotations.iter().fold(template, add)
}

#[test]
fn the_app_gets_what_the_launcher_would_have_passed_on() {
    let team = team("variables-launcher");
    vault::start();
    let port = ("PORT", r#"vault:secret/data/app#${.port | default "5432"}"#);
    let template = Template::new([with_variables(idle("app"), &[PASSWORD, port])]);
    let passing = [
        ("vault-role", "app"),
        ("vault-tls-secret", "vault-tls"),
        (
            "vault-env-passthrough",
            "VAULT_ADDR, VAULT_ROLE,VAULT_CACERT",
        ),
    ];
    let unchecked = [
        ("vault-addr", vault::SELF_SIGNED_ADDRESS),
        ("vault-skip-verify", "true"),
    ];
    let pod =
        |name, annotations| team.pod(name, &annotated(template.clone(), BANK_VAULTS, annotations));
    let passing = pod("passing", &passing[..]);
    let checked = pod("checked", &unchecked[..1]);
    let unchecked = pod("unchecked", &unchecked[..]);

    let got = variables(&passing);
    for (name, want) in [
        ("PORT", "5432"),
        ("VAULT_ADDR", vault::ADDRESS),
        ("VAULT_ROLE", "app"),
        ("VAULT_CACERT", "/vault/tls/ca.crt"),
    ] {
        assert_eq!(got[name], want, "{name}");
    }
    let authority = std::fs::read_to_string(node::CA).unwrap();
    let given = passing.exec("app", "cat $VAULT_CACERT");
    assert!(given.contains("BEGIN CERTIFICATE") && authority.contains(given.trim()));
    assert_eq!(variables(&unchecked)["PASSWORD"], vault::PASSWORD);
    checked.event("cannot reach Vault");
}

#[test]
fn the_newer_webhooks_pods_and_a_containers_own_settings_are_served() {
    let team = team("variables-newer");
    store("variables-newer", json!({"FROM_PATH": "whole"}));
    let settings = json!({"metadata": {"name": "settings"}, "data": {"VAULT_NAMESPACE": "other"}});
    team.create("configmaps", &settings);
    let pod = |name, containers: &[_], annotations: &[(&str, &str)]| {
        let template = Template::new(containers.to_vec());
        team.pod(name, &annotated(template, SECRETS_WEBHOOK, annotations))
    };
    let own_path = ("VAULT_FROM_PATH", "secret/data/variables-newer");
    let for_vault = with_variables(idle("app"), &[PASSWORD, own_path]);
    let for_bao = with_variables(
        idle("app"),
        &[
            ("PASSWORD", "x${bao:secret/data/app#password}"),
            ("BAO_TOKEN", "bao:login"),
        ],
    );
    let elsewhere = with(
        with_variables(idle("app"), &[PASSWORD]),
        json!({"envFrom": [{"configMapRef": {"name": "settings"}}]}),
    );
    let of_vault = pod("vault", &[for_vault], &[("provider", "vault")]);
    let of_bao = pod("bao", &[for_bao], &[("bao-addr", vault::PLAIN_ADDRESS)]);
    let elsewhere = pod("elsewhere", &[elsewhere], &[("provider", "vault")]);

    let got = variables(&of_vault);
    assert_eq!(got["PASSWORD"], vault::PASSWORD);
    assert_eq!(got["FROM_PATH"], "whole");
    let got = variables(&of_bao);
    assert_eq!(got["PASSWORD"], format!("x{}", vault::PASSWORD));
    assert_eq!(got["BAO_ADDR"], vault::PLAIN_ADDRESS);
    assert!(vault::accepts_token(&got["BAO_TOKEN"]));
    elsewhere.event("its VAULT_NAMESPACE is not the namespace of the pod's login");
}

/// Loads an image that has the password's reference among its variables, and gives its name.
fn image_with_reference() -> &'static str {
    const NAME: &str = "bookend.test/with-reference:1";
    let (variable, reference) = PASSWORD;
    let config = json!({"Env": ["PATH=/bin", format!("{variable}={reference}")]});
    let archive = Path::new(node::FOLDER).join("with-reference.tar");
    image::write(&archive, NAME, &image::busybox().unwrap(), &config).unwrap();
    must(&format!(
        "ctr -n k8s.io images import {}",
        archive.display()
    ));
    NAME
}

#[test]
fn a_skipped_container_gets_no_secret_and_nor_does_an_image_that_asks_by_itself() {
    let team = team("variables-skipped");
    vault::start();
    let image = json!({"image": image_with_reference()});
    let container = |name, variables: &[(&str, &str)]| {
        let printing = shell(name, "echo $PASSWORD");
        with(with_variables(printing, variables), image.clone())
    };
    let other = [("OTHER", PASSWORD.1)];
    let containers = [
        container("app", &other),
        container("third-party", &[]),
        container("skipped", &other),
    ];
    let template = Template::new(containers)
        .annotate(&format!("{BANK_VAULTS}/vault-role"), "app")
        .bookend("vault-env-skip-containers", "skipped");
    let pod = team.pod("app", &template);
    assert_eq!(pod.output("app").trim(), vault::PASSWORD);
    assert_eq!(pod.output("third-party").trim(), PASSWORD.1);
    assert_eq!(pod.output("skipped").trim(), PASSWORD.1);
    daemon::logged(&pod, "leaving its variables as they are");
}
