//! The real programs that Bookend replaces or works beside. The folder in `BOOKEND_PEERS` has them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Child;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::api;
use crate::image::{self, Entry, program};
use crate::node::{self, FOLDER};
use crate::pod::{Template, shell};
use crate::{cloud, command, tools, until_true, vault};

pub const VARIABLE: &str = "BOOKEND_PEERS";
/// `docs/testing.md` says what each is.
const FILES: [&str; 15] = [
    "argo-crds.yaml",
    "argoexec",
    "azure-proxy",
    "azure-webhook",
    "azure-webhook-1.4",
    "bao",
    "eks-webhook",
    "old-azure-webhook",
    "old-eks-webhook",
    "old-vault-injector",
    "readiness-controller",
    "readiness-crd.yaml",
    "readiness-reporter",
    "vault-injector",
    "workflow-controller",
];

/// The benchmarks need only these.
const WEBHOOKS: [&str; 3] = ["azure-webhook", "eks-webhook", "vault-injector"];

const ASSOCIATIONS: &str = "/run/associations.json";

pub const ARGOEXEC: &str = "bookend.test/argoexec:1";
pub const READINESS_REPORTER: &str = "bookend.test/readiness-reporter:1";
const AZURE_PROXY: &str = "bookend.test/azure-proxy:1";
const AZURE_PROXY_INIT: &str = "bookend.test/azure-proxy-init:1";
/// The webhook's postStart hook runs `/proxy --probe`, which gives up if the proxy is not listening yet. Kubelet then kills the
/// proxy, so this tries again. The image still has no `/bin/sh`, with which Argo could end it.
const PATIENT_PROBE: &str = r#"#!/busybox sh
until /azure-proxy "$@"; do /busybox sleep 0.1; done
"#;
const VAULT_AGENT: &str = "bookend.test/vault:1";

/// The folder, provided that it has every file.
pub fn folder() -> Result<PathBuf> {
    folder_with(&FILES)
}

/// The folder, provided that it has the current webhooks.
pub fn folder_with_webhooks() -> Result<PathBuf> {
    folder_with(&WEBHOOKS)
}

fn folder_with(files: &[&str]) -> Result<PathBuf> {
    let folder = std::env::var_os(VARIABLE).with_context(|| {
        format!(
            "set {VARIABLE} to a folder with {}; see docs/testing.md",
            files.join(", ")
        )
    })?;
    let folder = std::path::absolute(folder)?;
    let missing: Vec<_> = files
        .iter()
        .copied()
        .filter(|file| !folder.join(file).is_file())
        .collect();
    ensure!(
        missing.is_empty(),
        "{} lacks {}; see docs/testing.md",
        folder.display(),
        missing.join(", ")
    );
    Ok(folder)
}

/// Packs those that run in pods. It runs outside the node.
pub fn write_images(images: &Path) -> Result<()> {
    let peers = folder()?;

    let entries = [
        program("bin/argoexec", peers.join("argoexec"))?,
        ("tmp".into(), Entry::Folder(0o1777)),
    ];
    let config = json!({"Entrypoint": ["argoexec"], "Env": ["PATH=/bin"]});
    image::write(&images.join("argoexec.tar"), ARGOEXEC, &entries, &config)?;

    let entries = [program("reporter", peers.join("readiness-reporter"))?];
    let config = json!({"Entrypoint": ["/reporter"]});
    let archive = images.join("reporter.tar");
    image::write(&archive, READINESS_REPORTER, &entries, &config)?;

    let entries = [
        program("azure-proxy", peers.join("azure-proxy"))?,
        program("busybox", "/bin/busybox")?,
        ("proxy".into(), Entry::Program(PATIENT_PROBE.into())),
    ];
    let config = json!({"Entrypoint": ["/azure-proxy"], "User": "1501:1501"});
    image::write(
        &images.join("azure-proxy.tar"),
        AZURE_PROXY,
        &entries,
        &config,
    )?;

    // The real one redirects the real metadata address, which no test calls.
    let entries = image::busybox()?;
    let config = json!({"Entrypoint": ["/bin/true"]});
    image::write(
        &images.join("azure-proxy-init.tar"),
        AZURE_PROXY_INIT,
        &entries,
        &config,
    )?;

    write_agent_image(images)
}

/// Packs the Vault agent, which the injector adds to pods. It runs outside the node.
pub fn write_agent_image(images: &Path) -> Result<()> {
    let mut entries = image::busybox()?;
    entries.push(program(
        "bin/vault",
        tools::node_programs()?.join("bin/vault"),
    )?);
    // That build of Vault needs no library, but it names the loader.
    entries.push(("lib64".into(), Entry::Folder(0o755)));
    entries.push(program(
        "lib64/ld-linux-x86-64.so.2",
        "/lib64/ld-linux-x86-64.so.2",
    )?);
    image::write(
        &images.join("vault.tar"),
        VAULT_AGENT,
        &entries,
        &json!({"Env": ["PATH=/bin"]}),
    )
}

/// One of the programs, running on the node as the cluster's administrator. Dropping it kills it.
pub struct Program(Child);

impl Program {
    pub fn start(name: &str, arguments: &str, variables: &[(&str, &str)]) -> Self {
        Self::start_from(&folder_with(&[name]).unwrap(), name, arguments, variables)
    }

    pub(crate) fn start_from(
        folder: &Path,
        name: &str,
        arguments: &str,
        variables: &[(&str, &str)],
    ) -> Self {
        let log = File::options()
            .create(true)
            .append(true)
            .open(format!("{FOLDER}/{name}.log"))
            .unwrap();
        let line = format!("{} {arguments}", folder.join(name).display());
        let mut program = command(&line, &[]);
        program
            .envs(variables.iter().copied())
            .env("AWS_EC2_METADATA_DISABLED", "true");
        Self(
            program
                .stdout(log.try_clone().unwrap())
                .stderr(log)
                .spawn()
                .unwrap(),
        )
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Provider {
    Azure,
    Eks,
    Vault,
}

impl Provider {
    /// Azure's cannot be changed.
    fn port(self) -> u16 {
        9443 + self as u16
    }

    /// A variable that its webhook adds to a pod.
    fn sign(self) -> &'static str {
        match self {
            Self::Azure => "AZURE_FEDERATED_TOKEN_FILE",
            Self::Eks => "AWS_ROLE_ARN",
            Self::Vault => "VAULT_CONFIG",
        }
    }
}

/// A webhook that the API server calls for pods, until this is dropped.
pub struct Webhook {
    name: String,
    program: Option<Program>,
}

const CONFIGURATIONS: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";

impl Webhook {
    /// One runs at a time for each provider. `operations` are those that its release registers for.
    pub fn start(provider: Provider, name: &str, operations: &[&str]) -> Self {
        Self::start_for(provider, name, operations, &[])
    }

    /// The same, for the creation of only those pods that have this label.
    pub fn start_for_label(provider: Provider, name: &str, label: (&str, &str)) -> Self {
        Self::start_for(provider, name, &["CREATE"], &[label])
    }

    fn start_for(
        provider: Provider,
        name: &str,
        operations: &[&str],
        labels: &[(&str, &str)],
    ) -> Self {
        let port = provider.port();
        let this = Self {
            name: name.into(),
            program: Some(serve(provider, name)),
        };
        until_true("the webhook to listen", || {
            std::net::TcpStream::connect((node::ADDRESS, port)).is_ok()
        });
        let (path, version) = match provider {
            Provider::Azure => ("mutate-v1-pod", "v1"),
            Provider::Eks => ("mutate", "v1beta1"),
            Provider::Vault => ("mutate", "v1"),
        };
        let mut webhook = json!({
            "name": "peer.bookend.test",
            "clientConfig": {
                "url": format!("https://{}:{port}/{path}", node::ADDRESS),
                "caBundle": crate::base64(fs::read(node::CA).unwrap()),
            },
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": operations}],
            "admissionReviewVersions": [version], "sideEffects": "None", "failurePolicy": "Ignore",
        });
        // The clouds' webhooks are called again for the containers that the injector adds.
        if provider != Provider::Vault {
            webhook["reinvocationPolicy"] = json!("IfNeeded");
        }
        for (key, value) in labels {
            webhook["objectSelector"]["matchLabels"][key] = json!(value);
        }
        if provider == Provider::Azure {
            webhook["objectSelector"]["matchLabels"]["azure.workload.identity/use"] = json!("true");
        }
        api::send(
            "POST",
            CONFIGURATIONS,
            &json!({"metadata": {"name": name}, "webhooks": [webhook]}),
        );
        until_true("the API server to call the webhook", || {
            is_injecting(provider, labels)
        });
        this
    }

    pub fn pid(&self) -> Option<u32> {
        self.program.as_ref().map(Program::pid)
    }

    /// It stays registered, and the API server goes on without it.
    pub fn kill(&mut self) {
        self.program = None;
    }
}

impl Drop for Webhook {
    fn drop(&mut self) {
        api::call("DELETE", &format!("{CONFIGURATIONS}/{}", self.name), None);
    }
}

/// Whether a pod that asks for everything would be changed.
fn is_injecting(provider: Provider, labels: &[(&str, &str)]) -> bool {
    let namespace = api::Namespace::new("webhook-probe");
    let account = json!({"metadata": {
        "name": "app",
        "labels": {"azure.workload.identity/use": "true"},
        "annotations": {crate::pod::ROLE.0: crate::pod::ROLE.1},
    }});
    api::call("POST", &namespace.path("serviceaccounts"), Some(&account));
    let mut pod = Template::new([shell("app", "true")])
        .azure()
        .account("app")
        .vault(&[vault::PASSWORD_FILE])
        .0;
    pod["metadata"]["name"] = "probe".into();
    for (key, value) in labels {
        pod["metadata"]["labels"][key] = json!(value);
    }
    let (_, answer) = api::call("POST", &namespace.path("pods?dryRun=All"), Some(&pod));
    answer.contains(provider.sign())
}

/// Only the current release has identity bindings.
fn binding_flags(name: &str) -> String {
    match name {
        "azure-webhook" => format!(
            "--custom-token-endpoint-annotation-suffix=identity-binding --custom-token-endpoint-audience={}",
            cloud::BINDING_AUDIENCE
        ),
        _ => String::new(),
    }
}

fn pod_identity_flags(name: &str) -> String {
    match name {
        "eks-webhook" if Path::new(ASSOCIATIONS).exists() => format!(
            "--watch-container-credentials-config={ASSOCIATIONS} --container-credentials-full-uri={}",
            cloud::AGENT
        ),
        _ => String::new(),
    }
}

/// Tells the next EKS webhook which of a namespace's ServiceAccounts have Pod Identity.
pub fn associate<'a>(namespace: &str, accounts: impl Iterator<Item = &'a str>) {
    let identities = accounts.map(|name| json!({"namespace": namespace, "serviceAccount": name}));
    fs::write(
        ASSOCIATIONS,
        json!({"identities": Vec::from_iter(identities)}).to_string(),
    )
    .unwrap();
}

fn serve(provider: Provider, name: &str) -> Program {
    let port = provider.port();
    let certificates = format!("{FOLDER}/webhook-{port}");
    fs::create_dir_all(&certificates).unwrap();
    let pem = fs::read_to_string(format!("{FOLDER}/server.pem")).unwrap();
    let (key, certificate) = pem.split_at(pem.find("-----BEGIN CERTIFICATE").unwrap());
    fs::write(format!("{certificates}/tls.key"), key).unwrap();
    fs::write(format!("{certificates}/tls.crt"), certificate).unwrap();
    match provider {
        Provider::Azure => Program::start(
            name,
            &format!(
                "--disable-cert-rotation --webhook-cert-dir={certificates} {}",
                binding_flags(name)
            ),
            &[
                ("AZURE_KUBERNETES_TOKEN_PROXY", cloud::BINDING_PROXY),
                ("AZURE_KUBERNETES_SNI_NAME", cloud::SNI_NAME),
                ("AZURE_KUBERNETES_CA_CONFIGMAP_NAME", "kube-root-ca.crt"),
                ("AZURE_TENANT_ID", cloud::TENANT),
                ("POD_NAMESPACE", "default"),
                ("PROXY_IMAGE", AZURE_PROXY),
                ("PROXY_INIT_IMAGE", AZURE_PROXY_INIT),
            ],
        ),
        Provider::Eks => Program::start(
            name,
            &format!(
                "--in-cluster=false --kubeconfig={FOLDER}/admin.conf --port={port} --tls-cert={certificates}/tls.crt \
                 --tls-key={certificates}/tls.key --aws-default-region=eu-west-1 --sts-regional-endpoint {}",
                pod_identity_flags(name)
            ),
            &[],
        ),
        Provider::Vault => {
            // It reads its credentials only from where a pod has them.
            let account = "/var/run/secrets/kubernetes.io/serviceaccount";
            fs::create_dir_all(account).unwrap();
            fs::write(format!("{account}/token"), "admin-token").unwrap();
            fs::copy(node::CA, format!("{account}/ca.crt")).unwrap();
            Program::start(
                name,
                &format!(
                    "agent-inject -listen=:{port} -tls-cert-file={certificates}/tls.crt \
                     -tls-key-file={certificates}/tls.key -vault-address={} -vault-image={VAULT_AGENT} \
                     -cpu-request=1m -cpu-limit=2 -memory-limit=512Mi",
                    vault::PLAIN_ADDRESS
                ),
                &[
                    ("KUBERNETES_SERVICE_HOST", node::ADDRESS),
                    ("KUBERNETES_SERVICE_PORT", "6443"),
                ],
            )
        }
    }
}
