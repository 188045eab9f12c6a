//! The real Secrets Store CSI driver with Azure's provider, as processes on the node. They call the stand-ins.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::api::{self, Namespace};
use crate::peers::Program;
use crate::{cloud, daemon, must, node, secrets, until_true};

/// Names a folder with the programs. `docs/performance.md` lists them.
pub const VARIABLE: &str = "BOOKEND_CSI";
const NAME: &str = "secrets-store.csi.k8s.io";
const SOCKETS: &str = "/var/lib/kubelet/plugins/csi-secrets-store";

/// Dropping it kills them, so the pods with its volumes have to go first.
pub struct Driver([Program; 4]);

impl Driver {
    /// Nothing, unless the variable is set.
    pub fn start() -> Option<Self> {
        let folder = PathBuf::from(std::env::var_os(VARIABLE)?);
        must(&format!(
            "kubectl apply -f {}",
            folder.join("crds.yaml").display()
        ));
        must("kubectl wait --for=condition=Established crd --all");
        let spec = json!({
            "podInfoOnMount": true,
            "attachRequired": false,
            "volumeLifecycleModes": ["Ephemeral"],
            "requiresRepublish": true,
            "tokenRequests": [{"audience": daemon::AUDIENCES[0]}],
        });
        api::send(
            "POST",
            "/apis/storage.k8s.io/v1/csidrivers",
            &json!({"metadata": {"name": NAME}, "spec": spec}),
        );
        secrets::resolve(&["login.microsoftonline.com", secrets::VAULT_HOST]);
        let providers = format!("{SOCKETS}/providers");
        fs::create_dir_all(&providers).unwrap();
        let socket = format!("{SOCKETS}/csi.sock");
        let lines = [
            (
                "provider-azure",
                format!("--endpoint=unix://{providers}/azure.sock"),
            ),
            (
                "driver",
                format!(
                    "--endpoint=unix://{socket} --nodeid={} --provider-volume={providers} --metrics-addr=127.0.0.1:8096",
                    node::NAME
                ),
            ),
            (
                "registrar",
                format!(
                    "--csi-address={socket} --kubelet-registration-path={socket} --plugin-registration-path=/var/lib/kubelet/plugins_registry"
                ),
            ),
            (
                "liveness-probe",
                format!("--csi-address={socket} --http-endpoint=127.0.0.1:9808"),
            ),
        ];
        let trust = [("SSL_CERT_FILE", node::CA)];
        let this = Self(
            lines.map(|(name, arguments)| Program::start_from(&folder, name, &arguments, &trust)),
        );
        until_true("kubelet to know the driver", || {
            let known = api::get(&format!("/apis/storage.k8s.io/v1/csinodes/{}", node::NAME));
            known.is_some_and(|known| known["spec"]["drivers"][0]["name"] == NAME)
        });
        Some(this)
    }

    pub fn pids(&self) -> [u32; 4] {
        self.0.each_ref().map(Program::pid)
    }

    /// A volume with these of the owner's secrets in Key Vault.
    pub fn volume(&self, team: &Namespace, owner: &str, names: &[&str]) -> Value {
        let objects = names
            .iter()
            .map(|name| format!("objectName: {owner}-{name}\nobjectType: secret"));
        let parameters = json!({
            "keyvaultName": secrets::VAULT_HOST.split('.').next(),
            "clientID": owner,
            "tenantId": cloud::TENANT,
            "objects": json!({"array": Vec::from_iter(objects)}).to_string(),
        });
        let group = "secrets-store.csi.x-k8s.io/v1";
        let class = json!({
            "apiVersion": group,
            "kind": "SecretProviderClass",
            "metadata": {"name": owner},
            "spec": {"provider": "azure", "parameters": parameters},
        });
        api::send(
            "POST",
            &format!("/apis/{group}/namespaces/{}/secretproviderclasses", team.0),
            &class,
        );
        json!({"name": "secrets", "csi": {"driver": NAME, "readOnly": true, "volumeAttributes": {"secretProviderClass": owner}}})
    }
}
