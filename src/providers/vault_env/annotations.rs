//! The annotations of bank-vaults' two webhooks. The code names each as the older webhook does. Pure.

use crate::model::pod::references::SECRETS_WEBHOOK;
use crate::model::pod::{BANK_VAULTS, Pod};
use crate::model::text;
use crate::providers::mistake::Mistake;
use crate::providers::plan::checked;

const SERVED: &str = "vault-addr vault-role vault-path vault-namespace vault-auth-method vault-serviceaccount \
    vault-tls-secret vault-skip-verify vault-ignore-missing-secrets vault-env-from-path vault-env-passthrough mutate";
const REFUSED_IF_TRUE: &str = "vault-env-daemon vault-agent";
const REFUSED: &str =
    "vault-agent-configmap vault-ct-configmap token-auth-mount transit-key-id vault-env-delay";
/// These are about its launcher and its sidecars, which Bookend has no need of.
const IGNORED: &str = "vault-client-timeout mutate-probes transit-path transit-batch-size vault-agent-* \
    vault-ct-* vault-image* vault-env-image* vault-configfile-path run-as-* readonly-root-fs psp-* registry-skip-verify \
    enable-json-log log-level vault-env-log-server service-account-token-volume-name inline-mutation";
/// Only the newer webhook has these. All but the first are for AWS's stores of secrets.
const PROVIDER: &str = "provider";
const OF_AWS: [&str; 2] = ["aws-*", "credentials-*"];

/// The newer webhook's name for an annotation.
fn newer_name(name: &str, is_for_bao: bool) -> String {
    let of_launcher = name.strip_prefix("vault-env-");
    let of_server = match (name, of_launcher) {
        (_, Some(rest @ ("passthrough" | "from-path"))) => rest,
        (_, Some(rest)) => return format!("secret-init-{rest}"),
        ("enable-json-log", _) => return "secret-init-json-log".into(),
        ("log-level" | "token-auth-mount" | "service-account-token-volume-name", _) => name,
        _ if name.starts_with("transit-") => name,
        _ => match name.strip_prefix("vault-") {
            Some(rest) => rest,
            None => return name.into(),
        },
    };
    let server = if is_for_bao { "bao" } else { "vault" };
    format!("{server}-{of_server}")
}

pub(super) fn known_keys() -> Vec<String> {
    let lists = [SERVED, REFUSED_IF_TRUE, REFUSED, IGNORED];
    let mut keys = Vec::new();
    for name in lists.into_iter().flat_map(str::split_whitespace) {
        keys.push(format!("{BANK_VAULTS}{name}"));
        keys.push(newer_key(&newer_name(name, false)));
        keys.push(newer_key(&newer_name(name, true)));
        keys.dedup();
    }
    keys.push(newer_key(PROVIDER));
    keys.extend(OF_AWS.map(newer_key));
    keys
}

fn newer_key(name: &str) -> String {
    format!("{SECRETS_WEBHOOK}{name}")
}

#[derive(Clone, Copy)]
pub(super) struct Annotations<'a> {
    pub pod: &'a Pod,
    /// The pod is written for OpenBao, so its names have `bao` for `vault`.
    pub is_for_bao: bool,
}

impl<'a> Annotations<'a> {
    /// The webhook's operator can set a default provider, so a pod that names none is judged by its other annotations.
    pub(super) fn of(pod: &'a Pod) -> Result<Self, Mistake> {
        let key = newer_key(PROVIDER);
        let has_any = |pattern| {
            let pattern = newer_key(pattern);
            let mut keys = pod.metadata.annotations.keys();
            keys.any(|key| text::matches(&pattern, key))
        };
        let provider = match pod.annotation(&key).unwrap_or_default().trim() {
            "" if OF_AWS.into_iter().any(has_any) => "aws",
            "" if has_any("bao-*") => "bao",
            "" => "vault",
            named => named,
        };
        match provider {
            "vault" | "bao" => Ok(Self {
                pod,
                is_for_bao: provider == "bao",
            }),
            other => Err(Mistake::needs_webhook(format!(
                "{key}: {} is not supported, as vault and bao are;",
                text::quote(other)
            ))),
        }
    }

    pub(super) fn are_of_newer_webhook(self) -> bool {
        let mut keys = self.pod.metadata.annotations.keys();
        keys.any(|key| key.starts_with(SECRETS_WEBHOOK))
    }

    /// The key that counts, or that the pod would have to add. As in the newer webhook, its own prefix comes first.
    pub(super) fn key(self, name: &str) -> String {
        let older = format!("{BANK_VAULTS}{name}");
        let name = newer_name(name, self.is_for_bao);
        let newer = newer_key(&name);
        let has = |key| self.pod.annotation(key).is_some();
        let is_older = !has(&newer) && (has(&older) || !self.are_of_newer_webhook());
        if is_older && !name.starts_with("bao-") {
            older
        } else {
            newer
        }
    }

    /// As with the webhook, one that is there and blank still overrides the operator's default.
    pub(super) fn get(self, name: &str) -> Result<Option<&'a str>, String> {
        let key = self.key(name);
        let value = self.pod.annotation(&key);
        value.map(|value| checked(&key, value.trim())).transpose()
    }

    pub(super) fn filled(self, name: &str) -> Result<Option<&'a str>, String> {
        Ok(self.get(name)?.filter(|value| !value.is_empty()))
    }

    pub(super) fn is_true(self, name: &str) -> bool {
        self.pod.annotation(&self.key(name)).and_then(text::boolean) == Some(true)
    }

    pub(super) fn refuse_unsupported(self) -> Result<(), Mistake> {
        let refuse = |name: &str| {
            Err(Mistake::needs_webhook(format!(
                "{} is not supported;",
                self.key(name)
            )))
        };
        let mut switches = REFUSED_IF_TRUE.split_whitespace();
        if let Some(name) = switches.find(|name| self.is_true(name)) {
            return refuse(name);
        }
        for name in REFUSED.split_whitespace() {
            let value = self.filled(name)?;
            if value.is_some_and(|value| !matches!(value, "0" | "0s")) {
                return refuse(name);
            }
        }
        let method = self.filled("vault-auth-method")?.unwrap_or_default();
        if ["aws-iam", "aws-ec2", "gcp-gce", "gcp-iam", "azure"].contains(&method) {
            return refuse("vault-auth-method");
        }
        Ok(())
    }
}
