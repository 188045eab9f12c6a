//! The injector's annotations: which exist, how to read them, and which Bookend cannot honour.

use std::time::Duration;

use super::setup::Method;
use crate::model::pod::Pod;
use crate::model::text;
use crate::model::{config, limits};
use crate::providers::mistake::Mistake;
use crate::providers::plan::checked;

pub const PREFIX: &str = "vault.hashicorp.com/";
pub const INJECT: &str = "vault.hashicorp.com/agent-inject";
pub const STATUS: &str = "vault.hashicorp.com/agent-inject-status";

/// OpenBao's injector reads both prefixes. Key by key, this one wins, even with a blank value.
pub(crate) const OPENBAO_PREFIX: &str = "openbao.org/";
pub(crate) const PREFIXES: [&str; 2] = [OPENBAO_PREFIX, PREFIX];

/// Every key that the injector knows, after the prefix. `*` stands for a secret's name or an option.
pub const KNOWN: &str = "agent-inject agent-inject-status role agent-inject-secret-* agent-inject-template-* \
    agent-pre-populate-only service auth-path namespace secret-volume-path secret-volume-path-* agent-inject-file-* \
    agent-inject-perms-* agent-init-first agent-pre-populate preserve-secret-case preserve-secret-case-* \
    agent-inject-token agent-inject-containers agent-run-as-user agent-run-as-group agent-run-as-same-user tls-secret \
    ca-cert tls-skip-verify template-static-secret-render-interval agent-inject-command-* error-on-missing-key-* \
    agent-inject-default-template agent-template-left-delim-* agent-template-right-delim-* auth-type auth-config-* \
    agent-service-account-token-volume-name agent-revoke-on-shutdown agent-revoke-grace tls-server-name client-cert \
    client-key ca-key proxy-address client-timeout client-max-retries auth-min-backoff auth-max-backoff \
    agent-auto-auth-exit-on-err template-config-exit-on-retry-failure template-lease-renewal-threshold agent-configmap \
    agent-extra-secret agent-copy-volume-mounts agent-cache-enable agent-cache-listener-port \
    agent-cache-use-auto-auth-token agent-image agent-limits-* agent-requests-* agent-set-security-context \
    agent-json-patch agent-init-json-patch go-max-procs log-level log-format agent-telemetry-* agent-cache-exit-on-err \
    agent-request-namespace template-max-connections-per-host agent-disable-idle-connections agent-disable-keep-alives \
    agent-enable-quit agent-share-process-namespace";

/// A file's name follows each of these. The first kind defines the file.
pub(super) const FILE_SOURCES: [&str; 3] = [
    "agent-inject-secret-",
    "agent-inject-template-file-",
    "agent-inject-template-",
];
const FILE_SETTINGS: [&str; 5] = [
    "agent-inject-perms-",
    "agent-inject-file-",
    "agent-inject-command-",
    "secret-volume-path-",
    "error-on-missing-key-",
];

/// A pod's annotations, by their names after the prefix. A blank one counts as absent, but to `flag` and `is_blank`.
#[derive(Clone, Copy)]
pub struct Annotations<'a>(pub &'a Pod);

impl<'a> Annotations<'a> {
    pub fn all(self) -> impl Iterator<Item = (&'a str, &'a str)> {
        let all = self.0.metadata.annotations.iter();
        let named = all.filter_map(move |(key, value)| match key.strip_prefix(PREFIX) {
            Some(name)
                if self
                    .0
                    .annotation(&format!("{OPENBAO_PREFIX}{name}"))
                    .is_some() =>
            {
                None
            }
            Some(name) => Some((name, value.as_str())),
            None => Some((key.strip_prefix(OPENBAO_PREFIX)?, value.as_str())),
        });
        named.filter(|(_, value)| !value.trim().is_empty())
    }

    fn written(self, name: &str) -> Option<&'a str> {
        PREFIXES
            .iter()
            .find_map(|prefix| self.0.annotation(&format!("{prefix}{name}")))
    }

    /// The whole key, for messages, with the prefix that the pod has or would have given it.
    pub(crate) fn key(self, name: &str) -> String {
        let mut keys = PREFIXES.iter().map(|prefix| format!("{prefix}{name}"));
        let usual = if self.is_for_openbao() {
            OPENBAO_PREFIX
        } else {
            PREFIX
        };
        keys.find(|key| self.0.annotation(key).is_some())
            .unwrap_or_else(|| format!("{usual}{name}"))
    }

    pub(crate) fn is_for_openbao(self) -> bool {
        self.0.annotation("openbao.org/agent-inject").is_some()
    }

    /// The value as written, for templates.
    pub fn raw(self, name: &str) -> Option<&'a str> {
        self.written(name).filter(|value| !value.trim().is_empty())
    }

    /// Whether it is there with no value, which for a few annotations is not the same as their default.
    pub fn is_blank(self, name: &str) -> bool {
        self.written(name)
            .is_some_and(|value| value.trim().is_empty())
    }

    pub fn text(self, name: &str) -> Result<Option<&'a str>, String> {
        self.raw(name)
            .map(|value| checked(&self.key(name), value.trim()))
            .transpose()
    }

    /// `expected` completes "must be …".
    pub fn parsed<T>(
        self,
        name: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let read = |value| {
            parse(value).ok_or_else(|| {
                format!(
                    "{} is {}, and must be {expected}",
                    self.key(name),
                    text::quote(value)
                )
            })
        };
        self.text(name)?.map(read).transpose()
    }

    /// As with the injector, blank is false.
    pub fn flag(self, name: &str) -> Result<Option<bool>, String> {
        Ok(self
            .parsed(name, "true or false", text::boolean)?
            .or(self.is_blank(name).then_some(false)))
    }

    pub fn is_on(self, name: &str) -> Result<bool, String> {
        Ok(self.flag(name)? == Some(true))
    }

    pub fn duration(self, name: &str) -> Result<Option<Duration>, String> {
        self.parsed(name, "a duration such as 30s or 5m", |value| {
            text::duration(value).ok()
        })
    }

    /// Whether the pod names the authority that vouches for Vault. The agent would then trust no other.
    pub(crate) fn names_authority(self) -> bool {
        ["ca-cert", "ca-key"]
            .iter()
            .any(|name| self.raw(name).is_some())
    }

    pub(crate) fn client_timeout(self) -> Option<Duration> {
        let timeout = self.duration("client-timeout").ok().flatten();
        timeout
            .filter(|timeout| !timeout.is_zero())
            .map(|timeout| timeout.min(limits::VAULT_CALL_TIME))
    }

    /// Each annotation that a node daemon cannot honour, whatever the pod or the operator changes.
    pub fn unsupported(self, _: &config::Vault, _: &config::Address) -> Vec<String> {
        Vec::from_iter(self.check_login().err().map(|mistake| mistake.why))
    }

    pub(crate) fn check_login(self) -> Result<(), Mistake> {
        let kind = self
            .raw("auth-type")
            .filter(|_| self.raw("agent-configmap").is_none());
        let checked = kind.map_or(Ok(()), |kind| Method::check_kind(kind.trim()));
        checked.map_err(|why| why.within(self.key("auth-type")))
    }

    /// Whether it is a setting for one file, and the pod has no such file.
    fn names_no_file(self, name: &str) -> bool {
        let file = FILE_SETTINGS
            .iter()
            .find_map(|setting| name.strip_prefix(setting));
        file.is_some_and(|file| {
            FILE_SOURCES
                .iter()
                .all(|source| self.raw(&format!("{source}{file}")).is_none())
        })
    }

    /// Annotations that are accepted, but whose author may be counting on them.
    pub fn notes(self) -> Vec<String> {
        let why = |(name, value): (&str, &str)| {
            let why = match name {
                "agent-enable-quit"
                    if text::boolean(value) == Some(true)
                        && self.raw("agent-cache-enable").is_none() =>
                {
                    "there is no agent to quit, so a call to it will be refused"
                }
                "agent-share-process-namespace" => {
                    "Bookend's signals do not need this; if the app does, set shareProcessNamespace in the pod's spec"
                }
                _ if self.names_no_file(name) => {
                    "no secret or template has that name, so it does nothing"
                }
                "agent-json-patch" | "agent-init-json-patch" => {
                    "there is no agent to patch, so templates see no variable that it adds"
                }
                "client-timeout" if self.client_timeout() != text::duration(value).ok() => {
                    "it has to be a duration of up to 5m; a longer one counts as 5m, and any other is ignored"
                }
                "client-timeout" if text::duration(value).is_err() => {
                    "it is not a duration such as 90s, and is ignored"
                }
                "client-max-retries"
                | "auth-min-backoff"
                | "auth-max-backoff"
                | "agent-auto-auth-exit-on-err"
                | "template-config-exit-on-retry-failure" => {
                    "ignored: Bookend retries for as long as the pod lives"
                }
                _ => return None,
            };
            Some(format!("{}: {why}", self.key(name)))
        };
        self.all().filter_map(why).collect()
    }
}
