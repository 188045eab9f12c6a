//! Bookend against moto, and Microsoft's client against the stand-in for Key Vault.

use node_tests::providers::with_variables;
use node_tests::sdk_pod;
use node_tests::secrets::{add_reader, reading};
use serde_json::json;
use testkit::api::text;
use testkit::node;
use testkit::pod::shell;
use testkit::secrets::Store::{KeyVault, ParameterStore};
use testkit::secrets::moto::Moto;
use testkit::secrets::{Refusal, VAULT_HOST};

use super::printing;
use crate::team;

/// What the manual's policy allows.
const LEAST_ACTIONS: [&str; 2] = ["secretsmanager:GetSecretValue", "ssm:GetParameters"];

#[test]
fn moto_accepts_the_signatures_and_the_least_policy() {
    let teams = ["moto", "moto-no-right", "moto-wrong-key"].map(team);
    let [owner, without_right, with_wrong_key] = teams.each_ref().map(add_reader);
    let moto = Moto::start();
    moto.add_role(&owner, &LEAST_ACTIONS, |login| login);
    moto.add_role(&without_right, &LEAST_ACTIONS[1..], |login| login);
    moto.add_role(&with_wrong_key, &LEAST_ACTIONS, |login| {
        login.replace("<SecretAccessKey>", "<SecretAccessKey>x")
    });
    let secrets_manager = |action, input| {
        moto.call(
            "secretsmanager",
            &format!("secretsmanager.{action}"),
            &input,
        )
    };
    let created = secrets_manager(
        "CreateSecret",
        json!({"Name": "shop/db", "SecretString": r#"{"user": "old"}"#}),
    );
    let arn = text(&created["ARN"]);
    secrets_manager(
        "PutSecretValue",
        json!({"SecretId": arn, "SecretString": r#"{"user": "nëw"}"#}),
    );
    for value in ["one", "two"] {
        let input =
            json!({"Name": "/shop/key", "Value": value, "Type": "SecureString", "Overwrite": true});
        moto.call("ssm", "AmazonSSM.PutParameter", &input);
    }
    moto.turn_checks_on();

    let parameter = ParameterStore.reference("shop", "key");
    let variables = [
        ("A", format!("{arn}:user::")),
        ("B", format!("{arn}:user:AWSPREVIOUS:")),
        ("C", format!("{arn}:user::{}", text(&created["VersionId"]))),
        ("D", format!("{parameter}:1")),
        ("E", parameter),
    ];
    let variables = variables
        .each_ref()
        .map(|(name, value)| (*name, value.as_str()));
    let main = with_variables(shell("main", "echo $A $B $C $D $E"), &variables);
    let sound = teams[0].pod("app", &reading([main]));
    let refused = [1, 2].map(|n| teams[n].pod("app", &printing(arn)));
    assert_eq!(sound.output("main"), "nëw old old one two\n");
    refused[0].event("not authorized to perform");
    refused[1].event("SignatureDoesNotMatch");
}

#[test]
fn microsofts_client_reads_the_stand_in_as_a_key_vault() {
    let team = team("key-vault-client");
    let owner = add_reader(&team);
    for (name, value) in [("db", "old"), ("db", "new"), ("off", "")] {
        KeyVault.put(&owner, name, value);
    }
    KeyVault.refuse(&owner, "off", Some(Refusal::Disabled));
    KeyVault.put("key-vault-other", "db", "theirs");
    let names = [
        format!("{owner}-db"),
        format!("{owner}-db/{:032}", 1),
        format!("{owner}-off"),
        format!("{owner}-absent"),
        "key-vault-other-db".into(),
    ];
    let uris = names.map(|name| format!("https://{VAULT_HOST}/secrets/{name}"));
    let alias = json!({"hostAliases": [{"ip": node::ADDRESS, "hostnames": [VAULT_HOST]}]});
    let template = sdk_pod("", &uris.join(" "))
        .azure()
        .account("reader")
        .spec(alias);
    let want =
        "new\nold\nForbidden/SecretDisabled\nSecretNotFound/None\nForbidden/ForbiddenByRbac\n";
    assert_eq!(team.pod("client", &template).output("main"), want);
}
