//! The providers that are off by default: Google's, those of the manual's examples, secrets as variables, and the clouds' secrets.

use serde_json::{Value, json};
use testkit::pod::{CLIENT_ID, ROLE, Template, with};
use testkit::{cloud, daemon, node, secrets};

pub const ACME_TOKEN: &str = "/var/run/secrets/acme/token";

/// Each definition in the manual.
fn examples() -> Vec<Value> {
    let blocks = include_str!("../../../docs/providers.md")
        .split("```yaml")
        .skip(1);
    let read =
        |block: &str| serde_saphyr::from_str::<Value>(block.split("```").next().unwrap()).unwrap();
    blocks
        .map(|block| read(block)["providers"][0].take())
        .collect()
}

pub fn all_on() -> Value {
    json!({
        "vault": {"env": {"enabled": true, "role": "app"}},
        "gcp": {"enabled": true, "stsUrl": cloud::GOOGLE, "iamCredentialsUrl": cloud::GOOGLE},
        "providers": examples(),
        "aws": {
            "secrets": {"enabled": true},
            "endpointUrl": secrets::ENDPOINT,
            "caFile": node::CA,
            "podIdentity": {"agentUrl": cloud::AGENT},
        },
        "azure": {
            "secrets": {"enabled": true, "endpointUrl": secrets::ENDPOINT},
            "identityBinding": {
                "sniName": cloud::SNI_NAME,
                "tokenProxy": cloud::BINDING_PROXY,
                "tokenProxyFromNode": cloud::BINDING_PROXY,
            },
        },
    })
}

/// A ServiceAccount's annotations for Azure, AWS, Google and the manual's first example.
pub fn every_identity(client_id: &str) -> [(&str, &str); 5] {
    [
        (CLIENT_ID, client_id),
        ROLE,
        (
            "cloud.google.com/workload-identity-provider",
            cloud::GOOGLE_POOL,
        ),
        (
            "cloud.google.com/service-account-email",
            "app@project.iam.gserviceaccount.com",
        ),
        ("acme.example/role", "reader"),
    ]
}

/// For a daemon that the chart has not installed.
pub fn allow_audiences() {
    let examples = examples();
    let defined = examples
        .iter()
        .map(|example| example["token"]["audience"].as_str().unwrap());
    daemon::allow(
        "more-audiences",
        &Vec::from_iter(defined.chain([
            "sts.googleapis.com",
            cloud::AGENT_AUDIENCE,
            cloud::BINDING_AUDIENCE,
        ])),
    );
}

pub fn with_variables(container: Value, variables: &[(&str, &str)]) -> Value {
    let env = variables
        .iter()
        .map(|(name, value)| json!({"name": name, "value": value}));
    with(container, json!({"env": Vec::from_iter(env)}))
}

pub fn asking(containers: impl IntoIterator<Item = Value>) -> Template {
    Template::new(containers).bookend("vault-env", "true")
}
