//! Where the operator's client certificate may go. Pure.
//!
//! It is there to open a connection to the operator's Vault. It must never say who a pod is, and never reach a server that
//! only the pod vouches for.

use super::secrets::Target;
use super::setup::Tls;
use crate::model::config;

/// Where Vault mounts the login by certificate, unless it is told otherwise.
const USUAL_MOUNT: &str = "auth/cert";
pub(super) const NEVER_LOGS_IN: &str = "vault.clientCertFile logs no pod in; for a cert login, set auth-type and give the pod its own certificate";

/// The setting with which the pod decides who is at the other end, if it has one.
pub(super) fn withheld_for(target: &Target, tls: &Tls) -> Option<&'static str> {
    if target.skip_verify {
        Some("skips the check of the server")
    } else if tls.server_name.is_some() {
        Some("names another server")
    } else if tls.authority.is_some() {
        Some("has a certificate authority of its own")
    } else {
        None
    }
}

pub(super) fn say_withheld(cause: &str) -> String {
    format!("vault.clientCertFile is not shown, because the pod {cause}")
}

/// For a pod that has no certificate. This only tells of the usual mistake early: a mount may have any name, so it is
/// the client that keeps such a login from succeeding.
pub(super) fn check_mount(path: &str, config: &config::Vault) -> Result<(), String> {
    match path == USUAL_MOUNT && config.client_cert_file.is_some() {
        true => Err(format!(
            "{path} logs in by certificate, and {NEVER_LOGS_IN}"
        )),
        false => Ok(()),
    }
}
