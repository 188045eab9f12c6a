//! Values that are well formed, but that cannot do what their author meant. A daemon starts with them all the same.

use super::Config;
use super::catalogue::BUILT_IN;
use crate::model::limits;

/// Each key, with what is wrong with it.
pub(super) fn find(config: &Config) -> Vec<(String, String)> {
    let mut found = Vec::new();
    let mut note = |key: &str, why: &str| found.push((key.to_owned(), why.to_owned()));

    let vault = &config.vault;
    let own = vault
        .address
        .iter()
        .map(|address| ("vault.address".to_owned(), address));
    let others = vault.allowed_addresses.iter().enumerate();
    let others =
        others.map(|(index, address)| (format!("vault.allowedAddresses[{index}]"), address));
    for (key, address) in own.chain(others) {
        let mut parts = address.url().path().split('/');
        if parts.any(|part| part == "v1" || part == "ui") {
            note(
                &key,
                "has /v1 or /ui in it; give the server's address without that",
            );
        }
    }
    let mut auth_path = vault.auth_path.split('/');
    if vault.auth_path.trim_matches('/').is_empty() || auth_path.any(|part| part == "..") {
        note("vault.authPath", "must be a path such as auth/kubernetes");
    }
    let prefix = &config.aws.annotation_prefix;
    if prefix.is_empty() || prefix.contains(['/', ' ']) {
        note(
            "aws.annotationPrefix",
            "must be a name such as eks.amazonaws.com, with no slash",
        );
    }
    for (index, entry) in config.sidecars.catalogue.iter().enumerate() {
        let key = |name: &str| format!("sidecars.catalogue[{index}].{name}");
        for (name, span) in [("delay", entry.delay), ("timeout", entry.timeout)] {
            if span.is_some_and(|span| span.0 > limits::STOP_WAIT) {
                note(&key(name), "is over the limit of 24h");
            }
        }
        if entry.disabled && BUILT_IN.iter().all(|known| known.name != entry.name) {
            note(
                &key("name"),
                "is disabled, but no built-in entry has this name",
            );
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use crate::model::config::{parse, parse_tolerantly};

    #[test]
    fn a_value_that_cannot_work_is_named_and_does_not_stop_a_daemon() {
        for (file, want) in [
            ("vault: {address: 'https://v/v1'}", "vault.address: has /v1"),
            (
                "vault: {allowedAddresses: ['https://v/ui/vault']}",
                "allowedAddresses[0]: has /v1 or /ui",
            ),
            ("vault: {authPath: ''}", "vault.authPath: must be"),
            ("vault: {authPath: ../x}", "vault.authPath: must be"),
            ("aws: {annotationPrefix: a.com/}", "with no slash"),
            (
                "sidecars: {catalogue: [{name: a, delay: 300d}]}",
                "delay: is over the limit of 24h",
            ),
            (
                "sidecars: {catalogue: [{name: pgbouncr, disabled: true}]}",
                "no built-in entry",
            ),
            ("azure: [false]", "azure: is a list"),
            (
                "enforceNamespaces: [Team-A]",
                "enforceNamespaces[0]: \"Team-A\" can match no namespace",
            ),
        ] {
            let error = parse(file.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(want), "{file}: {error}");
            assert!(parse_tolerantly(file.as_bytes()).is_ok(), "{file}");
        }
    }

    #[test]
    fn a_list_of_namespaces_gets_advice() {
        for (file, want) in [
            ("aws: {namespaces: [team-a]}", "write include: before it"),
            ("aws: {namespaces: {include: [*]}}", "needs quotes"),
            ("failClosed:\n  include:\n    - *-prod\n", "needs quotes"),
        ] {
            let error = format!("{:#}", parse(file.as_bytes()).unwrap_err());
            assert!(error.contains(want), "{file}: {error}");
        }
    }
}
