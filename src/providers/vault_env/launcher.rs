//! What bank-vaults' launcher would leave a program besides its secrets: some of its own variables, and Vault's authority. Pure.

use serde::{Deserialize, Serialize};
use vecmap::VecMap;

use super::annotations::Annotations;
use crate::model::config;
use crate::model::pod::{Container, Pairs};
use crate::providers::plan::{Mount, token_mount};
use crate::providers::vault::secrets::{Secrets, Target};

/// A copy of `vault.caFile`, in the pod's folder.
pub(super) const AUTHORITY_FILE: &str = "vault-env/ca.crt";
const AUTHORITY_SOURCE: &str = "vault-env";

/// Here and below, a variable goes by its name after `VAULT_` or `BAO_`. These come with the pod's token.
const WITH_TOKEN: [&str; 4] = ["ADDR", "NAMESPACE", "CACERT", "CLIENT_TIMEOUT"];
const SKIP_VERIFY: &str = "SKIP_VERIFY";
/// The variables that the webhook sets to an annotation's value, with that annotation and its default.
const OF_ANNOTATIONS: [(&str, &str, &str); 11] = [
    ("AUTH_METHOD", "vault-auth-method", "jwt"),
    ("CLIENT_TIMEOUT", "vault-client-timeout", "10s"),
    ("ENV_FROM_PATH", "vault-env-from-path", ""),
    ("ENV_PASSTHROUGH", "vault-env-passthrough", ""),
    ("FROM_PATH", "vault-env-from-path", ""),
    (
        "IGNORE_MISSING_SECRETS",
        "vault-ignore-missing-secrets",
        "false",
    ),
    ("JSON_LOG", "enable-json-log", "false"),
    ("LOG_LEVEL", "log-level", ""),
    ("PASSTHROUGH", "vault-env-passthrough", ""),
    ("TRANSIT_BATCH_SIZE", "transit-batch-size", "25"),
    ("TRANSIT_PATH", "transit-path", ""),
];

#[derive(Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Launcher {
    /// The whole names that the pod has asked to be passed on.
    passthrough: Vec<String>,
    /// The values that are known from the plan.
    values: VecMap<String, String>,
    /// Where containers get the authority, if they do.
    pub authority_folder: Option<String>,
}

fn without_prefix(name: &str) -> Option<&str> {
    name.strip_prefix("VAULT_").or(name.strip_prefix("BAO_"))
}

impl Launcher {
    /// `file_folders` are where the pod's files are mounted.
    pub(super) fn new(
        annotations: Annotations<'_>,
        login: &Secrets,
        file_folders: &[String],
        config: &config::Vault,
    ) -> Result<Self, String> {
        let list = annotations
            .get("vault-env-passthrough")?
            .unwrap_or_default();
        let names = list.split(',').map(str::trim);
        let passthrough: Vec<_> = names
            .filter(|name| without_prefix(name).is_some())
            .map(String::from)
            .collect();
        let mut values = VecMap::new();
        if let Some(timeout) = annotations.filled("vault-client-timeout")? {
            values.insert("CLIENT_TIMEOUT".into(), timeout.into());
        }
        for name in passthrough.iter().filter_map(|name| without_prefix(name)) {
            let row = OF_ANNOTATIONS.iter().find(|(known, ..)| *known == name);
            let value = match (name, row) {
                ("ROLE", _) => &login.role,
                ("PATH", _) => login.auth_path.trim_start_matches("auth/"),
                (_, Some((_, annotation, usual))) => annotations.get(annotation)?.unwrap_or(usual),
                (_, None) => continue,
            };
            values.insert(name.into(), value.into());
        }
        Ok(Self {
            passthrough,
            values,
            authority_folder: authority_folder(annotations, file_folders, config)?,
        })
    }

    /// `token_variable` is the one that gets the pod's token, if any does. The container's own `env` wins over all of these.
    pub(super) fn variables(
        &self,
        container: &Container,
        target: &Target,
        token_variable: Option<&str>,
    ) -> Pairs {
        let mut names = self.passthrough.clone();
        if let Some(prefix) = token_variable.and_then(|name| name.strip_suffix("TOKEN")) {
            let unchecked = target.skip_verify.then_some(SKIP_VERIFY);
            let with_token = WITH_TOKEN.into_iter().chain(unchecked);
            names.extend(with_token.map(|name| format!("{prefix}{name}")));
        }
        names.retain(|name| !container.sets(name));
        let with_value = |name: String| {
            let value = self.value(without_prefix(&name)?, target)?;
            (!value.is_empty()).then_some((name, value))
        };
        names.into_iter().filter_map(with_value).collect()
    }

    /// Whether `variables` can give one of this name.
    pub(super) fn may_set(&self, name: &str) -> bool {
        let comes_with_token = |name| WITH_TOKEN.contains(&name) || name == SKIP_VERIFY;
        self.passthrough.iter().any(|passed| passed == name)
            || without_prefix(name).is_some_and(comes_with_token)
    }

    fn value(&self, name: &str, target: &Target) -> Option<String> {
        match name {
            "ADDR" => Some(target.address.to_string()),
            "NAMESPACE" => Some(target.namespace.clone()),
            SKIP_VERIFY => Some(target.skip_verify.to_string()),
            "CACERT" => Some(format!("{}/ca.crt", self.authority_folder.as_ref()?)),
            _ => self.values.get(name).cloned(),
        }
    }

    pub(super) fn mounts(&self, container: &Container) -> Vec<Mount> {
        let folder = self.authority_folder.as_ref();
        Vec::from_iter(folder.and_then(|folder| token_mount(container, folder, AUTHORITY_SOURCE)))
    }
}

/// As with the webhook, the authority moves aside for a pod that has something of its own in its usual place.
fn authority_folder(
    annotations: Annotations<'_>,
    file_folders: &[String],
    config: &config::Vault,
) -> Result<Option<String>, String> {
    if annotations.filled("vault-tls-secret")?.is_none() {
        return Ok(None);
    }
    if config.ca_file.is_none() {
        let key = annotations.key("vault-tls-secret");
        return Err(format!("{key}: put that authority in vault.caFile"));
    }
    let pod = annotations.pod;
    let server = if annotations.is_for_bao {
        "bao"
    } else {
        "vault"
    };
    let usual = format!("/{server}/tls");
    let is_mounted = |folder: &String| {
        let mut containers = pod.all_containers();
        file_folders.contains(folder) || containers.any(|container| container.mounts_at(folder))
    };
    let has_volume = pod.volume(&format!("{server}-tls")).is_some();
    let is_taken = has_volume || is_mounted(&usual) || is_mounted(&format!("/{server}"));
    Ok(Some(match (is_taken, annotations.are_of_newer_webhook()) {
        (false, _) => usual,
        (true, false) => "/vault-env/tls".into(),
        (true, true) => "/secret-init/tls".into(),
    }))
}
