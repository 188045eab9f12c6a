//! Reads a reference in ECS's or App Service's syntax. Pure. A message quotes only the parts of a reference that name a secret.

use std::fmt;
use std::sync::LazyLock;

use regex_lite::Regex;
use serde::{Deserialize, Serialize};

use crate::model::pod::references::{KEY_VAULT_OPENING, mentions_key_vault, unwrapped};
use crate::model::text::{self, is_made_of};
use crate::providers::aws::partition::Partition;

/// A region becomes part of a host's name. This admits none of S3's names, below which anyone can have a host.
static REGION: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^([a-z]{2}|eusc)(-[a-z]{2,12}){1,2}-[0-9]{1,2}$")
        .expect("the pattern is covered by a test")
});

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Reference {
    pub secret: Secret,
    /// One name at the top of a JSON object.
    pub key: Option<String>,
}

/// What one read gives.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Secret {
    SecretsManager(ManagedSecret),
    ParameterStore(Parameter),
    KeyVault(VaultSecret),
}

#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub(super) struct ManagedSecret {
    pub region: String,
    pub arn: String,
    pub stage: Option<String>,
    pub version: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub(super) struct Parameter {
    pub region: String,
    pub arn: String,
    pub account: String,
    pub name: String,
    /// A version or a label.
    pub selector: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub(super) struct VaultSecret {
    pub vault: String,
    /// What followed the vault's name in a `SecretUri`. It is only compared with the operator's.
    pub suffix: Option<String>,
    pub name: String,
    pub version: Option<String>,
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SecretsManager(ManagedSecret { arn, .. })
            | Self::ParameterStore(Parameter { arn, .. }) => f.write_str(arn),
            Self::KeyVault(secret) => {
                write!(f, "{} in the key vault {}", secret.name, secret.vault)
            }
        }
    }
}

pub(super) fn parse(value: &str) -> Result<Reference, String> {
    let value = unwrapped(value);
    if value.starts_with("arn:") {
        arn(value)
    } else if mentions_key_vault(value) {
        let secret = Secret::KeyVault(key_vault(value)?);
        Ok(Reference { secret, key: None })
    } else {
        Err(format!(
            "it is neither a secret's or a parameter's ARN, nor {KEY_VAULT_OPENING}(…)"
        ))
    }
}

fn optional(field: &str) -> Option<String> {
    (!field.is_empty()).then(|| field.into())
}

fn arn(value: &str) -> Result<Reference, String> {
    let fields: Vec<_> = value.splitn(11, ':').collect();
    let [_, partition, service, region, account, resource @ ..] = &fields[..] else {
        return Err("an ARN has the form arn:PARTITION:SERVICE:REGION:ACCOUNT:RESOURCE".into());
    };
    if !REGION.is_match(region) {
        return Err(format!(
            "{} is not a region, such as eu-west-1",
            text::quote(region)
        ));
    }
    let of_region = Partition::of(region).name;
    if *partition != of_region {
        return Err(format!("an ARN in {region} starts with arn:{of_region}:"));
    }
    if account.len() != 12 || !account.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(format!(
            "{} is not an account's 12 digits",
            text::quote(account)
        ));
    }
    let start = format!("arn:{partition}:{service}:{region}:{account}");
    match *service {
        "secretsmanager" => managed_secret(&start, region, resource),
        "ssm" => parameter(&start, region, account, resource),
        _ => Err(format!(
            "{} is neither secretsmanager nor ssm",
            text::quote(service)
        )),
    }
}

fn managed_secret(start: &str, region: &str, resource: &[&str]) -> Result<Reference, String> {
    let (name, key, stage, version) = match *resource {
        ["secret", name] => (name, "", "", ""),
        ["secret", name, key, stage, version] => (name, key, stage, version),
        _ => {
            return Err("a secret's ARN ends with :secret:NAME, or with :secret:NAME:KEY:STAGE:VERSION-ID, \
                        where a part may be empty, as in :secret:NAME:KEY::"
                .into());
        }
    };
    // The six characters that AWS adds, and a hyphen, come on top of the name's own 512.
    if !is_made_of(name, 1..=519, "/_+=.@-!") {
        return Err("a secret's name has only letters, digits and /_+=.@-".into());
    }
    if key.len() > 256 || stage.len() > 256 || !is_made_of(version, 0..=64, "-") {
        return Err("a key and a stage have up to 256 characters, and a version's id has up to 64 letters, digits and hyphens".into());
    }
    let secret = ManagedSecret {
        region: region.into(),
        arn: format!("{start}:secret:{name}"),
        stage: optional(stage),
        version: optional(version),
    };
    Ok(Reference {
        secret: Secret::SecretsManager(secret),
        key: optional(key),
    })
}

fn parameter(
    start: &str,
    region: &str,
    account: &str,
    resource: &[&str],
) -> Result<Reference, String> {
    const FORM: &str = "a parameter's ARN ends with :parameter/NAME, and perhaps :VERSION or :LABEL; it takes no JSON key";
    let (path, selector) = match *resource {
        [path] => (path, ""),
        [path, selector] if is_made_of(selector, 1..=100, "_.-") => (path, selector),
        _ => return Err(FORM.into()),
    };
    // A template that puts `/a/b` after `parameter/` leaves two slashes.
    let path = path
        .strip_prefix("parameter/")
        .ok_or(FORM)?
        .trim_start_matches('/');
    if !is_made_of(path, 1..=1011, "_.-/") {
        return Err("a parameter's name has only letters, digits and _.-/".into());
    }
    let parameter = Parameter {
        region: region.into(),
        arn: format!("{start}:parameter/{path}"),
        account: account.into(),
        name: match path.contains('/') {
            true => format!("/{path}"),
            false => path.into(),
        },
        selector: optional(selector),
    };
    Ok(Reference {
        secret: Secret::ParameterStore(parameter),
        key: None,
    })
}

fn key_vault(value: &str) -> Result<VaultSecret, String> {
    let form = || {
        format!(
            "the whole value has to be {KEY_VAULT_OPENING}(SecretUri=URI) or \
             {KEY_VAULT_OPENING}(VaultName=VAULT;SecretName=NAME), with ;SecretVersion=VERSION if you like"
        )
    };
    let (opening, rest) = value.split_once('(').ok_or_else(form)?;
    let is_whole = opening.trim_end().eq_ignore_ascii_case(KEY_VAULT_OPENING);
    let inside = rest
        .strip_suffix(')')
        .filter(|_| is_whole)
        .ok_or_else(form)?;
    let mut fields = [None; 4];
    for pair in inside.split(';').filter(|pair| !pair.trim().is_empty()) {
        let (key, value) = pair.split_once('=').ok_or_else(form)?;
        let mut keys = ["SecretUri", "VaultName", "SecretName", "SecretVersion"].iter();
        let index = keys.position(|known| known.eq_ignore_ascii_case(key.trim()));
        if fields[index.ok_or_else(form)?]
            .replace(value.trim())
            .is_some()
        {
            return Err(form());
        }
    }
    match fields {
        [Some(uri), None, None, None] => secret_uri(uri),
        [None, Some(vault), Some(name), version] => {
            vault_secret(vault, None, name, version.unwrap_or_default())
        }
        _ => Err(form()),
    }
}

fn secret_uri(uri: &str) -> Result<VaultSecret, String> {
    const FORM: &str = "a SecretUri has the form https://VAULT.vault.azure.net/secrets/NAME, and perhaps /VERSION; \
                        a certificate is under /secrets/ too";
    let uri = uri.to_ascii_lowercase();
    let rest = uri.strip_prefix("https://").ok_or(FORM)?;
    let parts: Vec<_> = rest.trim_end_matches('/').splitn(5, '/').collect();
    let (host, name, version) = match parts[..] {
        [host, "secrets", name] => (host, name, ""),
        [host, "secrets", name, version] => (host, name, version),
        _ => return Err(FORM.into()),
    };
    let host = host.strip_suffix(":443").unwrap_or(host);
    let (vault, suffix) = host.split_once('.').ok_or(FORM)?;
    if !is_made_of(suffix, 1..=200, ".-") {
        return Err(FORM.into());
    }
    vault_secret(vault, Some(suffix), name, version)
}

/// Letter case counts in none of these.
fn vault_secret(
    vault: &str,
    suffix: Option<&str>,
    name: &str,
    version: &str,
) -> Result<VaultSecret, String> {
    if !is_made_of(vault, 3..=24, "-") || vault.split('-').any(str::is_empty) {
        return Err("a key vault's name has 3 to 24 letters, digits and single hyphens".into());
    }
    if !is_made_of(name, 1..=127, "-") {
        return Err("a secret's name has 1 to 127 letters, digits and hyphens".into());
    }
    if !version.is_empty() && !is_made_of(version, 32..=32, "") {
        return Err(
            "a secret's version has 32 letters and digits; leave it out for the latest".into(),
        );
    }
    Ok(VaultSecret {
        vault: vault.to_ascii_lowercase(),
        suffix: suffix.map(String::from),
        name: name.to_ascii_lowercase(),
        version: optional(&version.to_ascii_lowercase()),
    })
}

/// Whatever is read as a reference counts as one, and has only a plain word for its host.
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) fn check_properties(value: &str) {
    let Ok(Reference { secret, .. }) = parse(value) else {
        return;
    };
    assert!(crate::model::pod::Syntax::Cloud.is_reference(value));
    let label = match &secret {
        Secret::SecretsManager(secret) => &secret.region,
        Secret::ParameterStore(parameter) => &parameter.region,
        Secret::KeyVault(secret) => &secret.vault,
    };
    assert!(is_made_of(label, 3..=63, "-"), "{label}");
}
