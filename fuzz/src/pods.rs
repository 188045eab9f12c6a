//! What has to hold for any labels, annotations and variables of a pod.

use std::sync::LazyLock;

use bookend::config::{self, Config};
use bookend::fuzzing::{Keys, explain};
use bookend::identity::{Grant, Provider};
use bookend::pod::{Pod, ServiceAccount, Variable};
use serde_json::{Value, json};

use crate::bounded;

/// Every provider is on.
const CONFIG: &str = r#"
azure: {tenantId: tenant}
gcp: {enabled: true}
vault: {address: "https://vault", allowCommands: true, env: {enabled: true}}
providers:
  - name: acme
    prefix: acme.example
    values: {role: {pattern: "[a-z0-9-]+"}, team: {default: none}}
    token: {audience: sts.acme.example, path: /var/run/secrets/acme/token}
    env: {ACME_ROLE: "${role}", ACME_TEAM: "${team}"}
    files: {/etc/acme.json: {json: {team: "${team}"}}}
"#;
const PINNED_MAIN: &str = "airflow-xcom-sidecar";
const SIDECARS: [&str; 8] = ["b", "c", "d", "e", "f", "g", "h", "i"];

static EVERYTHING_ON: LazyLock<Config> =
    LazyLock::new(|| config::parse(CONFIG.as_bytes()).unwrap());
pub static KEYS: LazyLock<Keys> = LazyLock::new(|| Keys::of(&EVERYTHING_ON));

/// It waits for its sidecars, and asks every provider for something.
fn asking_pod() -> Pod {
    let names = [PINNED_MAIN, "a"].into_iter().chain(SIDECARS);
    let containers = Value::from_iter(names.map(|name| json!({"name": name})));
    let pod = json!({
        "metadata": {
            "namespace": "team",
            "labels": {"azure.workload.identity/use": "true"},
            "annotations": {
                "bookend.dev/sidecars": SIDECARS.join(","),
                "bookend.dev/wait-for-sidecars": "true",
                "bookend.dev/vault-env": "true",
                "vault.hashicorp.com/agent-inject": "true",
                "vault.hashicorp.com/role": "r",
                "vault.hashicorp.com/agent-inject-secret-a": "p",
            },
        },
        "spec": {"restartPolicy": "Never", "containers": containers},
    });
    let mut pod: Pod = serde_json::from_value(pod).unwrap();
    set_variable(&mut pod, "vault:secret/data/a#key".into());
    pod
}

fn asking_account() -> ServiceAccount {
    let annotations = json!({
        "azure.workload.identity/client-id": "client",
        "eks.amazonaws.com/role-arn": "arn:aws:iam::1:role/r",
        "cloud.google.com/workload-identity-provider":
            "projects/1/locations/global/workloadIdentityPools/pool/providers/provider",
        "cloud.google.com/service-account-email": "a@b.iam.gserviceaccount.com",
        "acme.example/role": "r",
    });
    serde_json::from_value(json!({"metadata": {"annotations": annotations}})).unwrap()
}

fn set_variable(pod: &mut Pod, value: String) {
    let name = "VARIABLE".into();
    pod.spec.containers[1].env = vec![Variable {
        name,
        value,
        ..Variable::default()
    }];
}

/// The input is items with 0xff between them: two bytes that pick a key, and then its value. The number after the last
/// key's picks a variable. Gives what `explain` says.
pub fn annotations(input: &[u8]) -> Value {
    let mut pod = asking_pod();
    let mut account = asking_account();
    let keys = KEYS.patterns().len();
    for item in input.split(|byte| *byte == 0xff) {
        let [high, low, value @ ..] = item else {
            continue;
        };
        let value = String::from_utf8_lossy(value).into_owned();
        let number = usize::from(*high & 0x3f) * 0xff + usize::from(*low);
        let name = ["a", "b"][usize::from(*high >> 6) % 2];
        match number % (keys + 1) {
            number if number == keys => set_variable(&mut pod, value),
            number => KEYS.set(number, name, value, &mut pod, &mut account),
        }
    }
    check(&pod, &account)
}

/// The input is the readiness check of each sidecar. Gives what `explain` says.
pub fn checks(input: &[u8]) -> Value {
    let mut pod = asking_pod();
    for name in SIDECARS {
        let key = format!("bookend.dev/ready.{name}");
        let check = String::from_utf8_lossy(input).into_owned();
        pod.metadata.annotations.insert(key, check);
    }
    check(&pod, &asking_account())
}

/// A pinned main stays one, no variable has a NUL, and no plan leaves the pod's folder or the operator's addresses.
fn check(pod: &Pod, account: &ServiceAccount) -> Value {
    let config = &*EVERYTHING_ON;
    let explained = bounded(|| explain(pod, account, config));
    let containers = explained["containers"].as_array().unwrap();
    assert_eq!(containers[0]["role"], "main");
    let identities = containers
        .iter()
        .flat_map(|container| container["identity"].as_array().unwrap());
    let variables = identities.filter_map(|identity| identity["env"].as_object());
    for (name, value) in variables.flatten() {
        assert!(!value.as_str().unwrap().contains('\0'), "{name}");
    }
    if let Some(grant) = Provider::Vault.plan(pod, account, config).grant() {
        check_vault(grant, config);
    }
    explained
}

fn check_vault(grant: &Grant, config: &Config) {
    let Some(secrets) = &grant.vault else { return };
    assert_eq!(Some(&secrets.target.address), config.vault.address.as_ref());
    for file in &secrets.files {
        let mut parts = file.place.path.split('/');
        assert!(parts.all(|part| !["", ".", ".."].contains(&part)));
        assert!(file.mode.is_none_or(|mode| mode <= 0o777));
    }
}
