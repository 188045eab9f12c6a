//! The node's certificates and configuration files.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::place::Place;
use super::{ADDRESS, API_SERVICE_ADDRESS, CA, FOLDER, KUBECONFIG, NAME};
use crate::cloud::SNI_NAME;
use crate::{command, image, run};

/// In the folder of a node that joins: the authority's certificate, and its kubelet's with the key.
pub(super) const GIVEN_CA: &str = "ca.crt";
pub(super) const GIVEN_KEY: &str = "kubelet.pem";

/// The settings for OOM scores and open files let the node run without CAP_SYS_RESOURCE.
pub fn containerd_config(nri: bool) -> String {
    format!(
        r#"version = 2
# The test node's containerd.
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "{}"
  restrict_oom_score_adj = true
  disable_hugetlb_controller = true
  disable_apparmor = true
  cni.bin_dir = "{FOLDER}/cni"
  containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
  # runc by another name, which Bookend takes for a sandboxed runtime.
  containerd.runtimes.other = {{ runtime_type = "io.containerd.other.v2", runtime_path = "/usr/local/bin/containerd-shim-runc-v2" }}
  containerd.runtimes.old = {{ runtime_type = "io.containerd.runc.v2", options.BinaryName = "old-runc" }}
  containerd.runtimes.crun = {{ runtime_type = "io.containerd.runc.v2", options.BinaryName = "crun" }}
[plugins."io.containerd.nri.v1.nri"]
  disable = {}
"#,
        image::BUSYBOX,
        !nri
    )
}

const NEW_KEY: &str =
    "openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";

/// A certificate from the node's authority, and its key, as one PEM text. It is good for the node's addresses, and the stand-ins' names.
pub fn issue_certificate(subject: &str) -> Result<String> {
    let names = format!(
        "subjectAltName=IP:{ADDRESS},IP:{API_SERVICE_ADDRESS},IP:127.0.0.1,DNS:vault.vault.svc,DNS:{SNI_NAME},\
         DNS:login.microsoftonline.com,DNS:*.vault.azure.net,DNS:*.eu-west-1.amazonaws.com"
    );
    let line = format!(
        "{NEW_KEY} -CA {CA} -CAkey {FOLDER}/ca.key -addext basicConstraints=CA:FALSE -addext {names} -keyout - -subj {subject}"
    );
    run(&mut command(&line, &[]))
}

fn write(path: &str, content: impl ToString) -> Result<()> {
    fs::create_dir_all(Path::new(path).parent().unwrap_or(Path::new("/")))?;
    Ok(fs::write(path, content.to_string())?)
}

fn write_kubeconfig(path: &str, user: &Value) -> Result<()> {
    write(
        path,
        json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "c",
            "clusters": [{"name": "c", "cluster": {"server": format!("https://{ADDRESS}:6443"), "certificate-authority": CA}}],
            "users": [{"name": "u", "user": user}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        }),
    )
}

pub(super) fn write_all(place: Place) -> Result<()> {
    // After a reboot, they are there.
    if Path::new("kubelet.json").exists() {
        return Ok(());
    }
    let kubelets_key = if place.is_first() {
        write_control_planes()?;
        issue_certificate(&format!("/O=system:nodes/CN=system:node:{NAME}"))?
    } else {
        write(CA, fs::read_to_string(GIVEN_CA)?)?;
        fs::read_to_string(GIVEN_KEY)?
    };
    write_nodes(place, &kubelets_key)
}

fn write_control_planes() -> Result<()> {
    write(CA, "")?;
    run(&mut command(
        &format!(
            "{NEW_KEY} -subj /CN=test-node -addext keyUsage=keyCertSign -keyout ca.key -out {CA}"
        ),
        &[],
    ))?;
    run(&mut command("openssl genrsa -out accounts.key 2048", &[]))?;
    write("./server.pem", issue_certificate("/CN=server")?)?;
    write(
        "./tokens.csv",
        format!(
            "admin-token,admin,admin,system:masters\nnode-token,system:node:{NAME},{NAME},system:nodes\n"
        ),
    )?;
    write_kubeconfig("./admin.conf", &json!({"token": "admin-token"}))?;
    write(
        "./audit.json",
        json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": [
            {"level": "Metadata", "userGroups": ["system:nodes", "system:serviceaccounts"]},
        ]}),
    )
}

fn write_nodes(place: Place, kubelets_key: &str) -> Result<()> {
    let pem = "/var/lib/kubelet/pki/kubelet-client-current.pem";
    write(pem, kubelets_key)?;
    write_kubeconfig(
        KUBECONFIG,
        &json!({"client-certificate": pem, "client-key": pem}),
    )?;
    write(
        "/etc/containerd/config.toml",
        fs::read_to_string("containerd.toml")?,
    )?;
    write(
        "/etc/cni/net.d/10-pods.conflist",
        json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{
            "type": "bridge", "bridge": "cni0", "isGateway": true,
            "ipam": {"type": "host-local", "ranges": [[{"subnet": place.pod_network()}]], "routes": [{"dst": "192.0.2.0/24"}]},
        }]}),
    )?;
    fs::create_dir_all("/etc/kubernetes/manifests")?;
    write(
        "./kubelet.json",
        json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "staticPodPath": "/etc/kubernetes/manifests",
            "cgroupDriver": "cgroupfs", "oomScoreAdj": 0, "maxOpenFiles": 16384, "maxPods": 250, "failSwapOn": false,
            "resolvConf": "", "imageGCHighThresholdPercent": 100, "makeIPTablesUtilChains": false,
            "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
            "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
            "authorization": {"mode": "AlwaysAllow"},
        }),
    )
}
