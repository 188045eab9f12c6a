//! Keeps the operator's certificate from logging anyone in.
//!
//! Vault goes by the type of the mount, which Bookend cannot know, and not by what the pod declares. So each login that
//! shows the certificate also names a role that does not exist. A `cert` mount then tries that role alone, and the other
//! methods have no such field.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::providers::vault::certificate::NEVER_LOGS_IN;

const NO_ROLE: &str = "bookend-never-logs-in-by-certificate";

/// Vault puts the namespace before the path, and a pod chooses both.
pub(super) fn is_login(namespace: &str, path: &str) -> bool {
    let parts = namespace.split('/').chain(path.split('/'));
    parts
        .map(str::trim)
        .skip_while(|part| !part.eq_ignore_ascii_case("auth"))
        .any(|part| part.eq_ignore_ascii_case("login"))
}

pub(super) fn with_no_role(credentials: Option<&Value>) -> Value {
    let fields = credentials.and_then(Value::as_object);
    let mut fields = fields.cloned().unwrap_or_default();
    fields.insert("name".into(), NO_ROLE.into());
    fields.into()
}

/// For a server that tries other roles all the same.
pub(super) fn check_answer(answer: &str) -> Result<()> {
    let answer: Value = serde_json::from_str(answer).unwrap_or_default();
    ensure!(
        answer["auth"]["metadata"]["cert_name"].is_null(),
        NEVER_LOGS_IN
    );
    Ok(())
}

pub(super) fn explain(error: anyhow::Error) -> anyhow::Error {
    let is_denied = crate::providers::vault::worker::failure::denial(&error).is_some();
    match is_denied && error.to_string().contains("certificate") {
        true => error.context(NEVER_LOGS_IN),
        false => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_known_wherever_the_namespace_ends() {
        for (namespace, path, want) in [
            ("", "auth/cert/login", true),
            ("team", "child/Auth/a/b/LOGIN", true),
            ("auth/cert", "login", true),
            (" auth", "cert/login", true),
            ("", "auth/token/renew-self", false),
            ("", "secret/data/login", false),
        ] {
            assert_eq!(is_login(namespace, path), want, "{namespace} {path}");
        }
    }

    #[test]
    fn a_token_for_a_certificate_is_not_taken() {
        assert!(check_answer(r#"{"auth": {"metadata": {"cert_name": "nodes"}}}"#).is_err());
        assert!(check_answer(r#"{"auth": {"metadata": {"role": "app"}}}"#).is_ok());
    }
}
