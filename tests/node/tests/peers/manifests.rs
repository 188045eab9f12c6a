//! The manifests of the comparison: each shape of pod, with each way to ask a provider.

use node_tests::secrets::{BINDING, POD_IDENTITY};
use serde_json::{Value, json};
use testkit::peers::Provider;
use testkit::pod::*;
use testkit::vault;

use crate::OWN_AUDIENCE;

/// Prints a line for each of the providers' variables and files, as the container's first process sees them.
const REPORT: &str = r#"
tr '\0' '\n' </proc/$$$$/environ | grep -E '^(AZURE|AWS|VAULT)_' | sed 's/^/variable /' || true
for folder in /var/run/secrets/azure /var/run/secrets/*eks.amazonaws.com /vault /etc/app; do
    find -L $folder -type f ! -path '*/..*' 2>/dev/null | while read -r file; do
        echo "file $(stat -Lc '%n %a %u:%g' "$file") $(base64 -w0 <"$file" 2>/dev/null || echo unreadable)"
    done
done
echo end
"#;

pub struct Manifest {
    pub name: String,
    pub pod: Template,
    pub account_annotations: Vec<(&'static str, &'static str)>,
    pub containers: Vec<String>,
}

/// One way to ask.
#[derive(Default)]
struct Request {
    name: &'static str,
    pod_annotations: &'static [(&'static str, &'static str)],
    account_annotations: &'static [(&'static str, &'static str)],
    /// A variable that the container `app` sets itself.
    own_variable: Option<&'static str>,
}

fn shapes() -> [(&'static str, Template); 8] {
    let report = |name| shell(name, REPORT);
    let as_user = |name, user| {
        with(
            report(name),
            json!({"securityContext": {"runAsUser": user}}),
        )
    };
    let pod = || Template::new([report("app"), report("other")]);
    let secured = |context: Value| pod().spec(json!({"securityContext": context}));
    let native = with(
        shell("native", &format!("{REPORT}\nexec sleep 3600")),
        json!({"restartPolicy": "Always"}),
    );
    [
        ("plain", pod()),
        (
            "user",
            secured(json!({"runAsUser": 1000, "runAsGroup": 3000})),
        ),
        ("group", secured(json!({"fsGroup": 2000}))),
        (
            "user-and-group",
            secured(json!({"runAsUser": 1000, "fsGroup": 2000})),
        ),
        (
            "two-users",
            Template::new([as_user("app", 1000), as_user("other", 1001)]),
        ),
        (
            "init",
            pod().spec(json!({"initContainers": [report("init")]})),
        ),
        ("native", pod().spec(json!({"initContainers": [native]}))),
        ("host-network", pod().spec(json!({"hostNetwork": true}))),
    ]
}

fn on_pod(name: &'static str, pod_annotations: &'static [(&'static str, &'static str)]) -> Request {
    Request {
        name,
        pod_annotations,
        ..Request::default()
    }
}

fn on_account(
    name: &'static str,
    account_annotations: &'static [(&'static str, &'static str)],
) -> Request {
    Request {
        name,
        account_annotations,
        ..Request::default()
    }
}

fn own_variable(name: &'static str, variable: &'static str) -> Request {
    Request {
        name,
        own_variable: Some(variable),
        ..Request::default()
    }
}

fn requests(provider: Provider) -> Vec<Request> {
    match provider {
        Provider::Azure => vec![
            on_pod("default", &[]),
            on_account(
                "tenant",
                &[
                    ("azure.workload.identity/tenant-id", "other-tenant"),
                    (
                        "azure.workload.identity/service-account-token-expiration",
                        "86400",
                    ),
                ],
            ),
            on_pod(
                "life",
                &[(
                    "azure.workload.identity/service-account-token-expiration",
                    "7200",
                )],
            ),
            on_pod(
                "skip",
                &[("azure.workload.identity/skip-containers", "other")],
            ),
            own_variable("own-client", "AZURE_CLIENT_ID"),
            on_pod("binding", &[BINDING]),
        ],
        Provider::Eks => vec![
            on_pod("default", &[]),
            on_account(
                "audience",
                &[
                    ("eks.amazonaws.com/audience", OWN_AUDIENCE),
                    ("eks.amazonaws.com/sts-regional-endpoints", "false"),
                    ("eks.amazonaws.com/token-expiration", "7200"),
                ],
            ),
            on_pod("life", &[("eks.amazonaws.com/token-expiration", "100")]),
            on_pod("skip", &[("eks.amazonaws.com/skip-containers", "other")]),
            own_variable("own-region", "AWS_REGION"),
            own_variable("own-role", "AWS_ROLE_ARN"),
            on_account("agent", &[POD_IDENTITY]),
            Request {
                account_annotations: &[POD_IDENTITY],
                ..own_variable("own-agent", "AWS_CONTAINER_CREDENTIALS_FULL_URI")
            },
        ],
        Provider::Vault => vec![
            on_pod("default", &[("agent-inject-secret-app", "secret/app")]),
            on_pod(
                "json",
                &[
                    ("agent-inject-secret-App", "secret/app"),
                    ("agent-inject-default-template", "json"),
                    ("preserve-secret-case", "true"),
                    ("agent-pre-populate-only", "true"),
                ],
            ),
            on_pod(
                "placed",
                &[
                    vault::PASSWORD_FILE,
                    ("agent-inject-file-password", "db/password.txt"),
                    ("agent-inject-perms-password", "0440"),
                    ("secret-volume-path", "/etc/app"),
                    ("agent-pre-populate-only", "true"),
                ],
            ),
            on_pod(
                "token",
                &[
                    ("agent-inject-token", "true"),
                    ("agent-run-as-user", "1000"),
                    ("agent-run-as-group", "3000"),
                    ("agent-inject-containers", "app"),
                    ("agent-pre-populate-only", "true"),
                ],
            ),
            on_pod(
                "first",
                &[
                    vault::PASSWORD_FILE,
                    ("agent-init-first", "true"),
                    ("agent-pre-populate-only", "true"),
                ],
            ),
        ],
    }
}

fn manifest(provider: Provider, name: String, shape: Template, request: &Request) -> Manifest {
    let mut pod = shape
        .account(&name)
        .spec(json!({"terminationGracePeriodSeconds": 1}));
    let mut account_annotations = request.account_annotations.to_vec();
    match provider {
        Provider::Azure => {
            pod = pod.azure();
            account_annotations.push((CLIENT_ID, "client"));
        }
        Provider::Eks => account_annotations.push(ROLE),
        Provider::Vault => pod = pod.vault(request.pod_annotations),
    }
    if provider != Provider::Vault {
        for (key, value) in request.pod_annotations {
            pod = pod.annotate(key, value);
        }
    }
    if let Some(variable) = request.own_variable {
        pod.0["spec"]["containers"][0]["env"] = json!([{"name": variable, "value": "own"}]);
    }
    let lists = ["initContainers", "containers"].map(|list| pod.0["spec"][list].as_array());
    let containers = lists.into_iter().flatten().flatten();
    let containers = containers
        .map(|container| container["name"].as_str().unwrap().into())
        .collect();
    Manifest {
        name,
        pod,
        account_annotations,
        containers,
    }
}

pub fn all(provider: Provider) -> Vec<Manifest> {
    let mut manifests = Vec::new();
    for request in requests(provider) {
        for (shape_name, shape) in shapes() {
            manifests.push(manifest(
                provider,
                format!("{}-{shape_name}", request.name),
                shape,
                &request,
            ));
        }
    }
    manifests
}
