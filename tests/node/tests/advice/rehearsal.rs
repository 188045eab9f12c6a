//! `observe` mode with `rehearse`, and what `check` and the fleet's status make of it.

use std::fs;

use node_tests::providers::{asking, with_variables};
use node_tests::secrets::{add_reader, reading, with_files};
use serde_json::{Value, json};
use testkit::api::{self, Pod, text};
use testkit::laptop::{bookend, verdicts};
use testkit::pod::*;
use testkit::secrets::Store::{KeyVault, SecretsManager};
use testkit::vault::{self, PASSWORD, PASSWORD_FILE};
use testkit::{daemon, until, until_true};

use crate::{says, team};

fn rehearsal(pod: &Pod, provider: &str) -> Value {
    until(&format!("the rehearsal of {}", pod.name), || {
        let status = daemon::status_of(pod);
        let mut identities = status["identity"].as_array()?.iter();
        let found = &identities.find(|identity| identity["provider"] == provider)?["rehearsal"];
        (found.is_object() && found["result"] != "running").then(|| found.clone())
    })
}

fn from_vault(annotations: &[(&str, &str)]) -> Template {
    Template::new([idle("app")]).vault(annotations)
}

fn with_reference(reference: &str) -> [Value; 1] {
    [with_variables(idle("app"), &[("VALUE", reference)])]
}

#[test]
fn a_rehearsal_finds_what_enforce_would_meet_and_leaves_nothing_behind() {
    let team = team("rehearsed");
    let owner = add_reader(&team);
    team.account(
        "foreign",
        &[ROLE, ("eks.amazonaws.com/audience", "sts.example")],
    );
    let database = vault::database();
    let path = |path| from_vault(&[("agent-inject-secret-x", path)]);
    let write = r#"{{ secret "secret/data/rehearsed" "a=b" }}"#;
    let beside_denied = [
        ("agent-inject-secret-a", database),
        ("agent-inject-secret-b", "secret/denied"),
    ];
    let from_objects = with(
        idle("app"),
        json!({"envFrom": [{"configMapRef": {"name": "any", "optional": true}}]}),
    );
    let own = SecretsManager.put(&owner, "db", PASSWORD);
    let foreign = KeyVault.put("other", "db", PASSWORD);
    let firewalled = [PASSWORD_FILE, ("service", vault::SELF_SIGNED_ADDRESS)];
    // Each row has the pod's name, its provider, the result, a part of the detail, and the pod.
    let cases = [
        ("file", "vault", "passed", "", from_vault(&[PASSWORD_FILE])),
        (
            "late-role",
            "vault",
            "failed",
            "invalid role name",
            from_vault(&[PASSWORD_FILE, ("role", "late")]),
        ),
        (
            "unreachable",
            "vault",
            "failed",
            "cannot reach Vault",
            from_vault(&firewalled),
        ),
        ("missing", "vault", "failed", "404", path("secret/none")),
        (
            "dynamic",
            "vault",
            "unknown",
            "policies allow it",
            path(database),
        ),
        (
            "dynamic-denied",
            "vault",
            "failed",
            "do not allow it",
            path("database/static-creds/app"),
        ),
        (
            "beside-denied",
            "vault",
            "failed",
            "secret/denied",
            from_vault(&beside_denied),
        ),
        (
            "write",
            "vault",
            "unknown",
            "no write",
            from_vault(&[("agent-inject-template-x", write)]),
        ),
        (
            "variable",
            "vault-env",
            "passed",
            "",
            asking(with_reference("vault:secret/data/app#password")),
        ),
        (
            "variable-key",
            "vault-env",
            "failed",
            "has no key",
            asking(with_reference("vault:secret/data/app#other")),
        ),
        (
            "variable-unseen",
            "vault-env",
            "unknown",
            "only its start shows",
            asking([from_objects]),
        ),
        (
            "cloud",
            "secret-env",
            "passed",
            "",
            reading(with_reference(&own)),
        ),
        (
            "cloud-foreign",
            "secret-files",
            "failed",
            "db",
            with_files(idle("app"), &[("db", &foreign)]),
        ),
        (
            "irsa",
            "aws",
            "passed",
            "",
            Template::new([idle("app")]).account("app"),
        ),
        (
            "audience",
            "aws",
            "failed",
            "sts.example",
            Template::new([idle("app")]).account("foreign"),
        ),
    ];
    let pods = cases
        .each_ref()
        .map(|(name, .., template)| team.pod(name, template));
    for ((name, provider, result, detail, _), pod) in cases.iter().zip(&pods) {
        let found = rehearsal(pod, provider);
        assert!(
            found["result"] == *result && text(&found["detail"]).contains(detail),
            "{name}: {found}"
        );
    }

    let requests = vault::requests_from(&team.0);
    let count = |path: &str| requests.iter().filter(|asked| *asked == path).count();
    assert_eq!([count(database), count("secret/data/rehearsed")], [0, 0]);
    until_true("each login's token to be revoked", || {
        let requests = vault::requests_from(&team.0);
        let revoked = requests
            .iter()
            .filter(|path| *path == "auth/token/revoke-self")
            .count();
        revoked >= 9 && revoked == vault::logins_from(&team.0)
    });
    for pod in &pods {
        pod.reaches("app", "running");
        assert!(!pod.folder().exists(), "{}", pod.name);
    }
    assert_eq!(
        pods[8].exec("app", "printf %s $VALUE"),
        "vault:secret/data/app#password"
    );
    assert!(!fs::read_to_string(daemon::LOG).unwrap().contains(PASSWORD));

    let checked = verdicts(&bookend("check -n rehearsed -o json").json());
    for (name, _, result, ..) in &cases {
        let verdict = match *result {
            "passed" => "unchanged",
            "failed" => "change",
            _ => "unknown",
        };
        assert!(
            checked.contains(&format!("Pod/{name} {verdict} 1")),
            "{name}: {checked:?}"
        );
    }

    let misspelt = Template::new([shell("main", "true"), sidecar("istio-proxy", "")]);
    team.job("stopped", &misspelt);
    team.job("misspelt", &misspelt.bookend("stop-dealy", "1s"));
    let status = says(
        "status --all-nodes -n rehearsed",
        "inject in 15 pods, stop in 1",
    );
    for want in [
        "Rehearsals that have failed: 8",
        "Unknown:  whether 3 observed workloads would work",
        "Job rehearsed/misspelt: ",
    ] {
        assert!(
            status.code == 1 && status.output.contains(want),
            "{want}\n{}",
            status.output
        );
    }
    println!("{}", status.output);

    vault::write("auth/kubernetes/role/late", &vault::role(json!({})));
    // A change to the pod brings the next try forward.
    api::send(
        "PATCH",
        &pods[1].path(),
        &json!({"metadata": {"labels": {"try": "again"}}}),
    );
    until_true("the corrected role to pass", || {
        rehearsal(&pods[1], "vault")["result"] == "passed"
    });
    assert_eq!(api::writes_by_bookend(), [] as [Value; 0]);
}

#[test]
fn check_reads_argos_templates() {
    let team = team("argo");
    let version = json!({"name": "v1alpha1", "served": true, "storage": true,
        "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}});
    let names = json!({"kind": "WorkflowTemplate", "plural": "workflowtemplates"});
    let spec = json!({"group": "argoproj.io", "scope": "Namespaced", "names": names, "versions": [version]});
    let definition = json!({"metadata": {"name": "workflowtemplates.argoproj.io"}, "spec": spec});
    api::send(
        "POST",
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
        &definition,
    );
    let path = format!(
        "/apis/argoproj.io/v1alpha1/namespaces/{}/workflowtemplates",
        team.0
    );
    let step = json!({"name": "step", "container": {"image": "app"}, "sidecars": [{"name": "istio-proxy", "image": "proxy"}]});
    let misspelt = json!({"metadata": {"annotations": {"bookend.dev/stop-dealy": "1s"}}});
    for (name, more) in [
        ("sound", json!({})),
        ("misspelt", misspelt),
        ("patched", json!({"podSpecPatch": "{}"})),
    ] {
        let spec = json!({"templates": [with(step.clone(), more)]});
        let object = json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "WorkflowTemplate", "metadata": {"name": name}, "spec": spec});
        until_true("the kind to be served", || {
            api::call("POST", &path, Some(&object)).0 == 201
        });
    }
    assert_eq!(
        verdicts(&bookend("check -n argo -o json").json()),
        [
            "misspelt change 0",
            "patched unknown 0",
            "sound unchanged 0"
        ]
        .map(|line| format!("WorkflowTemplate/{line}"))
    );
}
