//! The suites are in `tests/`. They run inside the test node, so start them with `cargo xtask node-test`.
//!
//! - `shared`: tests that run side by side against one daemon, started by hand or installed by the chart.
//! - `alone`: tests that start their own daemons and disturb the node, one at a time.
//! - `faults`: the same, for the gate and for what goes away: the daemon, containerd and the API server.
//! - `services`: the same, for credentials and Vault's faults, on one containerd.
//! - `other_builds`: the same, for the released program, one more provider, and a worker that tries to break out.
//! - `advice`: what the commands say of pods, beside what becomes of those pods.
//! - `keep_alive`: sidecars behind the init, beside native ones. It needs containerd 2.2 or later.
//! - `churn`: hundreds of pods, which take a node to themselves.
//! - `install`: node set-up and the chart's life, from a containerd with NRI off.
//! - `fleet`, `joins` and `alerts`: the chart in a cluster of several nodes.
//! - `readiness`: new nodes under node-readiness-controller. `cargo xtask peer-test` runs it.
//! - `guest`: the chart on a node with systemd and a security module. `cargo xtask vm-test` runs it.
//! - `peers`: beside the real webhooks and Argo. `cargo xtask peer-test` runs it.

pub mod agent;
pub mod fleet;
pub mod holds;
pub mod joins;
pub mod keep_alive;
pub mod long_stop;
pub mod providers;
pub mod restarts;
pub mod secrets;
pub mod sidecars;

use serde_json::{Value, json};
use testkit::api::{self, Namespace, Pod};
use testkit::node;
use testkit::pod::{AWS_TOKEN, AZURE_TOKEN, CLIENT_ID, ROLE, Template, idle, shell, with};

/// A namespace with the ServiceAccount `app`, which has an Azure identity named after the namespace and an AWS role.
pub fn team(name: &str) -> Namespace {
    assert!(
        std::path::Path::new(node::FOLDER).exists(),
        "these tests run on the test node: use `cargo xtask node-test`"
    );
    let namespace = Namespace::new(name);
    namespace.account("app", &[(CLIENT_ID, name), ROLE]);
    testkit::cloud::federate(name, name, "app");
    namespace
}

/// A container that fails unless it has both identities, and then runs `script`.
pub fn needs_identity(name: &str, script: &str) -> Value {
    let check = format!(
        r#"test "$AZURE_FEDERATED_TOKEN_FILE$AWS_WEB_IDENTITY_TOKEN_FILE" = {AZURE_TOKEN}{AWS_TOKEN}"#
    );
    shell(
        name,
        &format!("{check}; test -s {AZURE_TOKEN}; test -s {AWS_TOKEN}; {script}"),
    )
}

/// A script that ends when the test makes `/tmp/go`.
pub const UNTIL_TOLD: &str = "until [ -e /tmp/go ]; do sleep 0.2; done";

/// Ends a container that runs `UNTIL_TOLD`. It needs neither the API server nor kubelet.
pub fn tell(pid: i32) {
    std::fs::write(format!("/proc/{pid}/root/tmp/go"), "").unwrap();
}

/// A pod that runs `sdk_client.py` with the node's own Python. No SDK in it knows the real metadata address.
pub fn sdk_pod(prelude: &str, arguments: &str) -> Template {
    let python = testkit::tools::cache().join("python").display().to_string();
    let script = testkit::root()
        .join("tests/node/sdk_client.py")
        .display()
        .to_string();
    let paths = [&python, &script, node::CA, "/lib", "/lib64"]
        .into_iter()
        .filter(|path| std::path::Path::new(path).exists());
    let (mounts, volumes): (Vec<_>, Vec<_>) = (paths
        .enumerate()
        .map(|(n, path)| (format!("host-{n}"), path)))
    .map(|(name, path)| {
        (
            json!({"name": name, "mountPath": path, "readOnly": true}),
            json!({"name": name, "hostPath": {"path": path}}),
        )
    })
    .unzip();
    let metadata = format!("http://{}", node::METADATA_ADDRESS);
    let env = [
        ("AWS_ENDPOINT_URL_STS", testkit::cloud::STS),
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("AZURE_POD_IDENTITY_AUTHORITY_HOST", &metadata),
        ("GCE_METADATA_HOST", node::METADATA_ADDRESS),
        ("GCE_METADATA_IP", node::METADATA_ADDRESS),
        ("REQUESTS_CA_BUNDLE", node::CA),
    ];
    let more = json!({"volumeMounts": mounts, "env": env.map(|(name, value)| json!({"name": name, "value": value}))});
    Template::new([with(
        shell(
            "main",
            &format!("{prelude} {python}/bin/python {script} {arguments}"),
        ),
        more,
    )])
    .spec(json!({"volumes": volumes}))
}

/// A pod that runs until it is told to stop, with both clouds' identities, and that kubelet restarts.
pub fn server() -> Template {
    Template::new([idle("app")])
        .azure()
        .account("app")
        .spec(json!({"restartPolicy": "Always"}))
}

/// A file of Bookend's for a pod, or nothing.
pub fn stored(pod: &Pod, file: &str) -> String {
    std::fs::read_to_string(pod.folder().join(file)).unwrap_or_default()
}

/// The same pod under one of the node's other runtime handlers.
pub fn under_handler(handler: &str, template: Template) -> Template {
    let class = json!({"metadata": {"name": handler}, "handler": handler});
    // It may exist already.
    api::call("POST", "/apis/node.k8s.io/v1/runtimeclasses", Some(&class));
    template.spec(json!({"runtimeClassName": handler}))
}

/// A container with what the `restricted` Pod Security level asks for, and a read-only root.
pub fn restricted(container: Value) -> Value {
    let context = json!({
        "runAsNonRoot": true, "runAsUser": 1000, "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
    });
    with(container, json!({"securityContext": context}))
}
