//! Variables that stand for a secret. Of all variables' values, the daemon keeps only these.

use serde::{Deserialize, Serialize};

use super::{Container, Pairs, Pod};

/// The annotation that asks for secrets in variables. So does any annotation of one of bank-vaults' two webhooks.
pub(crate) const VAULT_ENV: &str = "bookend.dev/vault-env";
pub(crate) const BANK_VAULTS: &str = "vault.security.banzaicloud.io/";
pub(crate) const SECRETS_WEBHOOK: &str = "secrets-webhook.security.bank-vaults.io/";

/// The annotations for the clouds' own secrets all start so.
const CLOUD_KEYS: &str = "bookend.dev/secret-";
pub(crate) const SECRET_ENV: &str = "bookend.dev/secret-env";
/// A file's name follows it.
pub(crate) const SECRET_FILE: &str = "bookend.dev/secret-file.";
pub(crate) const SECRET_REFRESH: &str = "bookend.dev/secret-refresh";
pub(crate) const SECRET_SKIP: &str = "bookend.dev/secret-skip-containers";
/// It is in any letter case.
pub(crate) const KEY_VAULT_OPENING: &str = "@Microsoft.KeyVault";
/// These say whose identity reads the clouds' secrets. None holds a secret.
const IDENTITY_VARIABLES: [&str; 4] = [
    "AWS_ROLE_ARN",
    "AWS_ROLE_SESSION_NAME",
    "AZURE_CLIENT_ID",
    "AZURE_TENANT_ID",
];

/// A way to write references. To a provider, one in another's syntax is only a value.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Syntax {
    /// bank-vaults'.
    #[default]
    Vault,
    /// ECS's and App Service's.
    Cloud,
}

impl Syntax {
    pub(crate) const ALL: [Self; 2] = [Self::Vault, Self::Cloud];

    pub(crate) fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// It is true of a reference with a mistake in it too, so that no container starts with one.
    pub(crate) fn is_reference(self, value: &str) -> bool {
        match self {
            Self::Vault => is_reference(value),
            Self::Cloud => is_arn_of_secret(value) || mentions_key_vault(value),
        }
    }

    /// Whether a variable of this name says where to look for secrets, or as whom.
    pub(crate) fn is_setting(self, name: &str) -> bool {
        match self {
            Self::Vault => is_setting(name),
            Self::Cloud => IDENTITY_VARIABLES.contains(&name),
        }
    }

    pub(crate) fn needs(self, name: &str, value: &str) -> bool {
        self.is_reference(value) || self.is_setting(name)
    }
}

/// Without the white space and the quotes that a file of variables can leave around it.
pub(crate) fn unwrapped(value: &str) -> &str {
    value.trim_matches(|c: char| c.is_whitespace() || "\"'\u{feff}".contains(c))
}

fn is_arn_of_secret(value: &str) -> bool {
    let Some(rest) = unwrapped(value).strip_prefix("arn:") else {
        return false;
    };
    let mut fields = rest.splitn(5, ':').skip(1);
    match fields.next() {
        Some("secretsmanager") => true,
        // Systems Manager also has documents, sessions and more.
        Some("ssm") => fields.any(|field| field.starts_with("parameter")),
        _ => false,
    }
}

pub(crate) fn mentions_key_vault(value: &str) -> bool {
    let mut starts = value.match_indices('@');
    starts.any(|(at, _)| {
        let opening = value.get(at..at + KEY_VAULT_OPENING.len());
        opening.is_some_and(|opening| opening.eq_ignore_ascii_case(KEY_VAULT_OPENING))
    })
}

pub(crate) fn is_cloud_key(key: &str) -> bool {
    [SECRET_ENV, SECRET_REFRESH, SECRET_SKIP].contains(&key) || key.starts_with(SECRET_FILE)
}

/// In Vault's syntax.
pub(crate) fn is_reference(value: &str) -> bool {
    let has_scheme = |scheme: &str| {
        let mut starts = value.split("${");
        starts.any(|rest| rest.strip_prefix(">>").unwrap_or(rest).starts_with(scheme))
    };
    // Only one of the webhooks knows `bao:`, so with no key it is taken for an address such as `bao:8200`.
    has_scheme("vault:") || (has_scheme("bao:") && value.contains('#')) || value == "bao:login"
}

/// Whether a variable of this name tells bank-vaults' launcher where to look for secrets. It holds none itself.
fn is_setting(name: &str) -> bool {
    let rest = name.strip_prefix("VAULT_").or(name.strip_prefix("BAO_"));
    matches!(rest, Some("NAMESPACE" | "ENV_FROM_PATH" | "FROM_PATH"))
}

impl Pod {
    /// In any other pod, `vault:8200` or an ARN is only a value.
    pub(crate) fn may_have_references(&self, syntax: Syntax) -> bool {
        let mut keys = self.metadata.annotations.keys();
        keys.any(|key| match syntax {
            Syntax::Vault => {
                key == VAULT_ENV || key.starts_with(BANK_VAULTS) || key.starts_with(SECRETS_WEBHOOK)
            }
            Syntax::Cloud => key.starts_with(CLOUD_KEYS),
        })
    }
}

impl Container {
    /// By their variables' names. Of two variables with one name, the last counts.
    pub(crate) fn references(&self, syntax: Syntax) -> Pairs {
        let all = self
            .env
            .iter()
            .map(|variable| (variable.name.clone(), variable.value.clone()));
        let mut references: Pairs = all.collect();
        references.retain(|_, value| syntax.is_reference(value));
        references
    }
}
