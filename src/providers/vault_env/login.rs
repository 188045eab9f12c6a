//! How a pod logs in for its variables. Pure.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

use super::annotations::Annotations;
use crate::model::config;
use crate::model::pod::Pod;
use crate::providers::plan::checked;
use crate::providers::questions::Question;
use crate::providers::vault::paths::clean;
use crate::providers::vault::plan::{Login, allowed_address, allowed_auth_path};
use crate::providers::vault::secrets::{Secrets, Target};
use crate::providers::vault::setup::Setup;

pub(super) fn namespace_variable(is_for_bao: bool) -> &'static str {
    if is_for_bao {
        "BAO_NAMESPACE"
    } else {
        "VAULT_NAMESPACE"
    }
}

/// As with the webhook, a container's own namespace counts only if neither the pod nor the operator names one.
pub(super) fn is_namespace_left_to_containers(
    annotations: Annotations<'_>,
    config: &config::Vault,
) -> Result<bool, String> {
    let named = annotations.get("vault-namespace")?;
    Ok(named.unwrap_or(&config.vault_namespace).is_empty())
}

/// The namespace that these containers' specs name, if they do. The pod has one login, so they have to agree. If `starts`
/// leave it open, it is the one that `likely_starts` name. Those may have no references, so they are free to differ.
pub(super) fn namespace_of_containers(
    annotations: Annotations<'_>,
    starts: &[Question],
    likely_starts: &[Question],
) -> Result<Option<String>, String> {
    let variable = namespace_variable(annotations.is_for_bao);
    let mut named = BTreeSet::new();
    for start in starts {
        let container = annotations.pod.container(&start.container);
        match start.setting(variable) {
            Some(namespace) => _ = named.insert(Some(checked(variable, namespace)?)),
            // Only its creation shows the value.
            None if container.is_some_and(|container| container.sets(variable)) => {}
            None => _ = named.insert(None),
        }
    }
    if named.is_empty() {
        let likely = likely_starts.iter();
        let likely: BTreeSet<_> = likely.filter_map(|start| start.setting(variable)).collect();
        if let Some(only) = likely.first().filter(|_| likely.len() == 1) {
            named.insert(Some(checked(variable, only)?));
        }
    }
    if named.len() > 1 {
        return Err(format!(
            "the containers with references differ in {variable}, and a pod has one login; give them the same, or set {}",
            annotations.key("vault-namespace")
        ));
    }
    Ok(named.pop_first().flatten().map(String::from))
}

/// What the pod does not say for its variables is as for its files, or else as the operator has it. `None` if the files'
/// login will do. `namespace` is the one that its containers name.
pub(super) fn own_login(
    annotations: Annotations<'_>,
    of_files: Option<&Secrets>,
    namespace: Option<&str>,
    config: &config::Vault,
) -> Result<Option<Secrets>, String> {
    let mut login = match of_files {
        Some(secrets) => secrets.clone(),
        None => usual_login(annotations.pod, config)?,
    };
    let key = |name: &str| annotations.key(name);
    if let Some(address) = annotations.filled("vault-addr")? {
        login.target.address = allowed_address(&key("vault-addr"), Some(address), config)?;
    }
    if let Some(namespace) = namespace.or(annotations.get("vault-namespace")?) {
        login.target.namespace = namespace.into();
    }
    let skips_verify = annotations.is_true("vault-skip-verify");
    if annotations.filled("vault-skip-verify")?.is_some() {
        login.target.skip_verify = skips_verify;
    }
    if let Some(mount) = annotations.filled("vault-path")? {
        let path = clean(&format!("auth/{mount}")).ok_or_else(|| "that is not a mount".into());
        let path = path.and_then(|path| allowed_auth_path(path, config));
        login.auth_path = path.map_err(|why| format!("{}: {why}", key("vault-path")))?;
    }
    if let Some(role) = annotations.get("vault-role")? {
        login.role = role.into();
    }
    if of_files == Some(&login) {
        return Ok(None);
    }

    let mut setup = Setup::plain(Secrets::new(login.target, config));
    setup.secrets.target.skip_verify = skips_verify;
    setup.secrets.auth_path = match login.auth_path.is_empty() {
        true => usual_auth_path(config),
        false => login.auth_path,
    };
    let role = role(annotations, &login.role, &setup.secrets.auth_path)?;
    let mut method = Login::new("kubernetes", key);
    method.options.insert("role", role);
    method.apply(annotations.pod, &mut setup)?;
    Ok(Some(setup.secrets))
}

fn usual_auth_path(config: &config::Vault) -> String {
    clean(&config.auth_path).unwrap_or_default()
}

fn usual_login(pod: &Pod, config: &config::Vault) -> Result<Secrets, String> {
    let target = Target {
        address: allowed_address("", None, config)?,
        namespace: config.vault_namespace.clone(),
        skip_verify: false,
    };
    let mut login = Secrets::new(target, config);
    login.auth_path = usual_auth_path(config);
    login.role = match config.env.role.as_str() {
        "" => pod.account_name().into(),
        role => role.into(),
    };
    Ok(login)
}

/// A role may have `{{ .namespace }}` and the like in it.
fn role(annotations: Annotations<'_>, written: &str, auth_path: &str) -> Result<String, String> {
    static FIELD: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\{\{\s*\.(\w+)\s*\}\}").expect("the pattern is covered by a test")
    });
    let account = annotations
        .filled("vault-serviceaccount")?
        .unwrap_or_default();
    let method = annotations.filled("vault-auth-method")?.unwrap_or("jwt");
    let role = FIELD.replace_all(written, |found: &Captures<'_>| match &found[1] {
        "namespace" => annotations.pod.metadata.namespace.clone(),
        "serviceaccount" => account.into(),
        "authmethod" => method.into(),
        "path" => auth_path.trim_start_matches("auth/").into(),
        _ => found[0].into(),
    });
    match role.as_ref() {
        role if role.contains("{{") => Err(format!(
            "{}: a role's template may have only .namespace, .serviceaccount, .authmethod and .path",
            annotations.key("vault-role")
        )),
        "" => Ok("default".into()),
        role => Ok(role.into()),
    }
}
