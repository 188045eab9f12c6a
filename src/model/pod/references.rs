//! Variables that stand for a secret. Of all variables' values, the daemon keeps only these.

use super::{Container, Pairs, Pod};

/// The annotation that asks for secrets in variables. So does any annotation of one of bank-vaults' two webhooks.
pub(crate) const VAULT_ENV: &str = "bookend.dev/vault-env";
pub(crate) const BANK_VAULTS: &str = "vault.security.banzaicloud.io/";
pub(crate) const SECRETS_WEBHOOK: &str = "secrets-webhook.security.bank-vaults.io/";

pub(crate) fn is_reference(value: &str) -> bool {
    let has_scheme = |scheme: &str| {
        let mut starts = value.split("${");
        starts.any(|rest| rest.strip_prefix(">>").unwrap_or(rest).starts_with(scheme))
    };
    // Only one of the webhooks knows `bao:`, so with no key it is taken for an address such as `bao:8200`.
    has_scheme("vault:") || (has_scheme("bao:") && value.contains('#')) || value == "bao:login"
}

/// Whether a variable of this name tells bank-vaults' launcher where to look for secrets. It holds none itself.
pub(crate) fn is_setting(name: &str) -> bool {
    let rest = name.strip_prefix("VAULT_").or(name.strip_prefix("BAO_"));
    matches!(rest, Some("NAMESPACE" | "ENV_FROM_PATH" | "FROM_PATH"))
}

impl Pod {
    /// In any other pod, `vault:8200` is only a value.
    pub(crate) fn may_have_references(&self) -> bool {
        let mut keys = self.metadata.annotations.keys();
        keys.any(|key| {
            key == VAULT_ENV || key.starts_with(BANK_VAULTS) || key.starts_with(SECRETS_WEBHOOK)
        })
    }
}

impl Container {
    /// By their variables' names. Of two variables with one name, the last counts.
    pub(crate) fn references(&self) -> Pairs {
        let all = self
            .env
            .iter()
            .map(|variable| (variable.name.clone(), variable.value.clone()));
        let mut references: Pairs = all.collect();
        references.retain(|_, value| is_reference(value));
        references
    }
}
