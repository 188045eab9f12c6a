//! Secrets Manager, Parameter Store and Key Vault, in variables.

mod files;
mod other_programs;

use std::collections::BTreeSet;

use node_tests::providers::with_variables;
use node_tests::secrets::{add_reader, reading};
use serde_json::json;
use testkit::api::{Namespace, Pod};
use testkit::pod::*;
use testkit::secrets::Store::{self, KeyVault, ParameterStore, SecretsManager};
use testkit::secrets::{Refusal, calls_by, stores};
use testkit::{daemon, laptop, vault};

use crate::team;

/// A pod that prints what this reference stands for.
fn printing(reference: &str) -> Template {
    reading([with_variables(
        shell("main", r#"printf %s "$VALUE""#),
        &[("VALUE", reference)],
    )])
}

#[track_caller]
fn assert_told_to_nobody(pod: &Pod, value: &str) {
    let log = std::fs::read_to_string(daemon::LOG).unwrap();
    let told = [
        log,
        pod.events().concat(),
        pod.get().to_string(),
        daemon::status().to_string(),
    ];
    assert!(told.iter().all(|text| !text.contains(value)));
}

#[test]
fn each_form_of_reference_gives_its_value_beside_one_from_vault() {
    let team = team("cloud-forms");
    let owner = add_reader(&team);
    vault::start();
    let object = r#"{"password":"cloud-hunter2","port":1234567,"pool":{"size":5}}"#;
    let [managed, parameter, uri] = Store::ALL.map(|store| {
        store.put(&owner, "db", "old");
        store.put(&owner, "db", object)
    });
    let by_name = format!("@Microsoft.KeyVault(VaultName=shop;SecretName={owner}-db");
    let rows = [
        (managed.clone(), object),
        (format!("{managed}:password::"), "cloud-hunter2"),
        (format!("{managed}:port::"), "1234567"),
        (format!("{managed}:pool::"), r#"{"size":5}"#),
        (format!("{managed}::AWSPREVIOUS:"), "old"),
        (format!("{managed}:::1"), "old"),
        (parameter.clone(), object),
        (format!("{parameter}:1"), "old"),
        (uri, object),
        (format!("{by_name})"), object),
        (format!("{by_name};SecretVersion={:032})", 1), "old"),
        ("vault:secret/data/app#password".into(), vault::PASSWORD),
    ];
    let names = Vec::from_iter((0..rows.len()).map(|n| format!("V{n}")));
    let variables = names
        .iter()
        .zip(&rows)
        .map(|(name, (reference, _))| (name.as_str(), reference.as_str()));
    let script = String::from_iter(names.iter().map(|name| format!("echo \"${name}\";")));
    let main = with_variables(shell("main", &script), &Vec::from_iter(variables));
    let data = json!({"FROM_MAP": format!("{managed}:password::")});
    team.create(
        "configmaps",
        &json!({"metadata": {"name": "settings"}, "data": data}),
    );
    let other = with(
        shell("other", "echo $FROM_MAP"),
        json!({"envFrom": [{"configMapRef": {"name": "settings"}}]}),
    );
    let pod = team.pod("asks", &reading([main, other]).bookend("vault-env", "true"));
    let plain = team.pod("plain", &printing(&managed).bookend("secret-env", "false"));

    assert_eq!(
        Vec::from_iter(pod.output("main").lines()),
        rows.map(|(_, want)| want)
    );
    assert_eq!(pod.log("other"), "cloud-hunter2\n");
    assert_eq!(plain.output("main"), managed);
    assert_told_to_nobody(&pod, "cloud-hunter2");
    let labels = r#"namespace="cloud-forms",provider="secret-env""#;
    assert_eq!(daemon::metric("bookend_injected_total", labels), 2.0);
}

#[test]
fn pods_share_no_credentials_and_none_reads_anothers_secret() {
    let thieves = team("cloud-thief");
    let team = team("cloud-own");
    let owner = add_reader(&team);
    add_reader(&thieves);
    let references = Store::ALL.map(|store| store.put(&owner, "db", "only-for-its-owner"));
    let variables = Vec::from_iter(
        ["A", "B", "C"]
            .into_iter()
            .zip(references.iter().map(String::as_str)),
    );
    let template = reading([with_variables(idle("app"), &variables)]);
    for name in ["first", "second"] {
        team.pod(name, &template).reaches("app", "running");
        let calls = calls_by(&owner)
            .into_iter()
            .filter(|call| call.holder.pod == name);
        assert_eq!(
            calls.count(),
            3,
            "each secret is read once, with the pod's own token"
        );
    }

    let codes = [
        "AccessDeniedException",
        "AccessDeniedException",
        "ForbiddenByRbac",
    ];
    let pods = [0, 1, 2].map(|n| thieves.pod(&format!("n{n}"), &printing(&references[n])));
    for (pod, code) in pods.iter().zip(codes) {
        pod.event(code);
        pod.reaches("main", "waiting");
        assert_told_to_nobody(pod, "only-for-its-owner");
    }
}

#[test]
fn a_container_waits_with_the_clouds_own_error_and_starts_once_that_is_mended() {
    let team = team("cloud-errors");
    let owner = add_reader(&team);
    let refused = |store: Store, name, refusal| {
        let reference = store.put(&owner, name, "value");
        store.refuse(&owner, name, Some(refusal));
        reference
    };
    let rows = [
        (
            refused(KeyVault, "off", Refusal::Disabled),
            "Key Vault said 403 SecretDisabled",
        ),
        (
            refused(KeyVault, "walled", Refusal::Firewall),
            "ForbiddenByFirewall",
        ),
        (
            ParameterStore.reference(&owner, "absent"),
            "no such parameter",
        ),
        (
            SecretsManager.put(&owner, "binary", [0xff]),
            "bookend.dev/secret-file.NAME",
        ),
        (
            SecretsManager.put(&owner, "text", "{}") + ":key::",
            "it has no key",
        ),
    ];
    let pods =
        Vec::from_iter((0..rows.len()).map(|n| team.pod(&format!("n{n}"), &printing(&rows[n].0))));
    let nobody = team.pod("nobody", &printing(&rows[2].0).account("default"));
    let untrusted = team.pod("untrusted", &printing(&rows[2].0).account("app"));

    pods[0].event(rows[0].1);
    let why = laptop::bookend("why -n cloud-errors n0 -o json")
        .json()
        .to_string();
    assert!(why.contains("SecretDisabled"), "{why}");
    KeyVault.refuse(&owner, "off", None);
    for (pod, (_, want)) in pods.iter().zip(&rows).skip(1) {
        pod.event(want);
        pod.reaches("main", "waiting");
    }
    nobody.event("the pod has no AWS identity");
    untrusted.event("STS said 403 AccessDenied");
    assert_eq!(pods[0].output("main"), "value");
    assert_eq!(pods[0].status("main")["restartCount"], 0);
}

#[test]
fn parameters_share_calls_and_throttling_is_waited_out() {
    let team = team("cloud-throttled");
    let owner = add_reader(&team);
    let parameters = (0..12).map(|n| {
        (
            format!("P{n}"),
            ParameterStore.put(&owner, &format!("p{n}"), n.to_string()),
        )
    });
    let parameters = Vec::from_iter(parameters);
    let variables = Vec::from_iter(
        parameters
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str())),
    );
    stores().throttles.extend([owner.clone(), owner.clone()]);
    let main = with_variables(shell("main", "echo $P0 $P11"), &variables);
    assert_eq!(
        team.pod("parameters", &reading([main])).output("main"),
        "0 11\n"
    );
    assert_eq!(
        calls_by(&owner).len(),
        4,
        "two calls, and two that were throttled"
    );

    stores().throttles.push(owner.clone());
    let in_vault = printing(&KeyVault.put(&owner, "db", "value"));
    assert_eq!(team.pod("key-vault", &in_vault).output("main"), "value");
    let [throttled, next] = &calls_by(&owner)[4..] else {
        panic!("{:?}", calls_by(&owner));
    };
    assert!(
        (next.at - throttled.at).as_secs() >= 1,
        "it is before Retry-After"
    );
}

/// What the two webhooks would have written into a pod whose ServiceAccount names no identity.
fn served_by_webhooks(team: &Namespace, owner: &str, references: [&str; 2]) -> Template {
    let role = testkit::secrets::role(owner);
    for identity in [owner, &role] {
        testkit::cloud::federate(identity, &team.0, "default");
    }
    let variables = [
        ("A", references[0]),
        ("B", references[1]),
        ("AWS_ROLE_ARN", &role),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", "/aws-iam-token/token"),
        ("AZURE_CLIENT_ID", owner),
        ("AZURE_FEDERATED_TOKEN_FILE", "/azure-identity-token/token"),
    ];
    let names = ["azure-identity-token", "aws-iam-token"];
    let volume = |(name, audience)| json!({"name": name, "projected": {"sources": [{"serviceAccountToken": {"audience": audience, "path": "token"}}]}});
    let volumes = Vec::from_iter(names.into_iter().zip(daemon::AUDIENCES).map(volume));
    let mounts = names.map(|name| json!({"name": name, "mountPath": format!("/{name}")}));
    let main = with(
        with_variables(shell("main", "echo $A $B"), &variables),
        json!({"volumeMounts": mounts}),
    );
    reading([main])
        .account("default")
        .spec(json!({"volumes": volumes}))
}

#[test]
fn an_identity_from_a_webhook_reads_the_secrets() {
    let team = team("cloud-webhook");
    let owner = "cloud-webhook-own";
    let [aws, azure] =
        [SecretsManager, KeyVault].map(|store| store.put(owner, "db", format!("{store:?}")));
    let pod = team.pod("served", &served_by_webhooks(&team, owner, [&aws, &azure]));
    assert_eq!(pod.output("main"), "SecretsManager KeyVault\n");
    let pods = BTreeSet::from_iter(calls_by(owner).into_iter().map(|call| call.holder.pod));
    assert_eq!(pods, ["served".to_owned()].into());
}

#[test]
fn a_restart_gets_the_value_of_its_time() {
    let team = team("cloud-restart");
    let owner = add_reader(&team);
    let reference = SecretsManager.put(&owner, "db", "before");
    let app = with_variables(idle("app"), &[("VALUE", &reference)]);
    let pod = team.pod(
        "app",
        &reading([app]).spec(json!({"restartPolicy": "Always"})),
    );
    pod.reaches("app", "running");
    SecretsManager.put(&owner, "db", "after");
    assert_eq!(pod.exec("app", "echo $VALUE"), "before\n");
    pod.terminate("app");
    testkit::until_true("the restart", || {
        let status = pod.status("app");
        status["restartCount"] == 1 && status["state"]["running"].is_object()
    });
    assert_eq!(pod.exec("app", "echo $VALUE"), "after\n");
}

#[test]
fn the_manuals_examples_work() {
    let blocks = include_str!("../../../../docs/cloud-secrets.md")
        .split("```yaml")
        .skip(1);
    let examples = Vec::from_iter(blocks.map(|block| block.split("```").next().unwrap()));
    let owners = ["shop", "00000000-0000-0000-0000-00000000c1d0"];
    SecretsManager.put("shop", "db-AbCdEf", r#"{"password": "word"}"#);
    ParameterStore.put("shop", "licence", "text");
    for (name, value) in [("db", "word"), ("licence", "text")] {
        KeyVault.put("shop", name, value);
        KeyVault.give("shop", name, owners[1]);
    }
    assert_eq!(examples.len(), 2);
    for (n, identity) in [testkit::secrets::role(owners[0]), owners[1].into()]
        .iter()
        .enumerate()
    {
        let team = team(&format!("cloud-manual-{n}"));
        testkit::cloud::federate(identity, &team.0, "shop");
        let [account, mut pod]: [serde_json::Value; 2] = serde_saphyr::from_multiple(examples[n])
            .unwrap()
            .try_into()
            .unwrap();
        let app = &mut pod["spec"]["containers"][0];
        *app = with(app.take(), idle("app"));
        team.create("serviceaccounts", &account);
        let pod = Pod::of(&team.create("pods", &pod));
        pod.reaches("app", "running");
        assert_eq!(
            pod.exec(
                "app",
                "echo $PASSWORD $(cat /var/run/secrets/bookend/licence)"
            ),
            "word text\n"
        );
    }
}
