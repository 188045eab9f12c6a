//! The calls to Vault.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

use super::plan::{Target, clean};
use super::resolve::Resolver;
use super::template::{Call, Verb};
use crate::cluster::Cluster;
use crate::tls::{self, Reloading, Trust};
use crate::{config, limits, text};

const TIMEOUT: Duration = Duration::from_secs(30);

/// An answer from Vault other than success.
#[derive(Debug)]
pub struct Denied {
    pub code: StatusCode,
    said: String,
}

impl fmt::Display for Denied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Vault said {}: {}", self.code.as_u16(), self.said)
    }
}

impl std::error::Error for Denied {}

/// The status of an answer that said no, as against a failure to get an answer.
pub fn denial(error: &anyhow::Error) -> Option<StatusCode> {
    let code = error.downcast_ref::<Denied>()?.code;
    // A standby says 412 until it has heard of a new token.
    let passing = [StatusCode::REQUEST_TIMEOUT, StatusCode::PRECONDITION_FAILED, StatusCode::TOO_MANY_REQUESTS];
    (code.is_client_error() && !passing.contains(&code)).then_some(code)
}

/// The error without Vault's own words, which may repeat the request.
pub fn without_details(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref::<Denied>() {
        Some(Denied { code, .. }) => {
            Denied { code: *code, said: code.canonical_reason().unwrap_or_default().into() }.into()
        }
        None => error,
    }
}

/// The node's connections to Vault. Pods share these, and never a token or an answer.
pub struct Connections {
    resolver: Resolver,
    verified: Reloading,
    unverified: Reloading,
}

impl Connections {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self { resolver: Resolver::new(cluster), verified: Reloading::default(), unverified: Reloading::default() }
    }

    /// Checks the address each time, since the operator may have taken it off the list.
    pub fn client<'a>(&self, config: &config::Vault, target: &'a Target) -> Result<Client<'a>> {
        ensure!(
            config.allows(&target.address),
            "{} is no longer in vault.address or vault.allowedAddresses",
            target.address
        );
        let (cache, trust) = match target.skip_verify {
            true => (&self.unverified, Trust::Anyone),
            false => (&self.verified, Trust::Public(config.ca_file.as_deref())),
        };
        let http = cache.get(&[&config.ca_file, &config.client_cert_file, &config.client_key_file], || {
            let pair = config.client_cert_file.as_ref().zip(config.client_key_file.as_ref());
            let identity =
                pair.map(|(cert, key)| anyhow::Ok([tls::read(cert)?, tls::read(key)?].join(&b'\n'))).transpose()?;
            Ok(tls::client(tls::config(&trust, identity.as_deref())?).no_proxy().dns_resolver(self.resolver.clone()))
        });
        Ok(Client {
            http: http.context("cannot set up TLS for Vault")?,
            target,
            has_certificate: config.client_cert_file.is_some(),
        })
    }
}

pub struct Client<'a> {
    http: reqwest::Client,
    target: &'a Target,
    has_certificate: bool,
}

impl Client<'_> {
    /// `path` may end in a query. Gives the answer's text, so that its numbers stay as Vault wrote them.
    pub async fn send(&self, method: Method, path: &str, token: Option<&str>, body: Option<&Value>) -> Result<String> {
        let (path, query) = path.split_once('?').map_or((path, None), |(path, query)| (path, Some(query)));
        let path = clean(path).context("that is not a Vault path")?;
        let mut url = self.target.address.join(["v1"].into_iter().chain(path.split('/')));
        url.set_query(query);
        let mut request = self.http.request(method, url).timeout(TIMEOUT).header("X-Vault-Request", "true");
        if !self.target.namespace.is_empty() {
            request = request.header("X-Vault-Namespace", &self.target.namespace);
        }
        if let Some(token) = token {
            request = request.header("X-Vault-Token", token);
        }
        if let Some(body) = body {
            request = request.json(body);
        }
        let response = request.send().await.map_err(tls::cause);
        let response = response.with_context(|| format!("cannot reach Vault at {}", self.target.address))?;
        let code = response.status();
        let body = tls::body(response, limits::VAULT_BYTES).await?;
        if code.is_success() {
            return Ok(if body.is_empty() {
                "{}".into()
            } else {
                String::from_utf8(body).ok().context("Vault's answer is not text")?
            });
        }
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        let errors = answer["errors"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let said = match errors.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ") {
            _ if code.is_redirection() => {
                "a redirect, which Bookend does not follow; use the active server's address".into()
            }
            said if said.is_empty() && code == StatusCode::NOT_FOUND => "no secret exists there".into(),
            said => text::clip(&said, 400),
        };
        Err(Denied { code, said }.into())
    }

    pub async fn put(&self, path: &str, token: Option<&str>, body: Value) -> Result<Value> {
        parse(&self.send(Method::PUT, path, token, Some(&body)).await?)
    }

    /// Answers one of a template's calls.
    pub async fn fetch(&self, call: &Call, token: &str) -> Result<String> {
        let bare = call.path.split('?').next().unwrap_or_default();
        let mut parts = bare.split('/').skip_while(|part| !part.eq_ignore_ascii_case("auth"));
        if self.has_certificate && parts.any(|part| part.eq_ignore_ascii_case("login")) {
            bail!("a template may not log in"); // that could be as the node
        }
        let mount = if call.verb == Verb::Issue { None } else { self.kv2_mount(bare, token).await? };
        let within = |infix| mount.as_ref().map_or(call.path.clone(), |mount| kv2_path(&call.path, mount, infix));
        match call.verb {
            Verb::List => {
                match self.send(Method::GET, &format!("{}?list=true", within("metadata")), Some(token), None).await {
                    Err(error) if denial(&error) == Some(StatusCode::NOT_FOUND) => Ok("{}".into()),
                    listed => listed,
                }
            }
            Verb::Write | Verb::Issue => {
                let body = if mount.is_some() { json!({"data": call.data}) } else { json!(call.data) };
                self.send(Method::PUT, &within("data"), Some(token), Some(&body)).await
            }
            _ => self.send(Method::GET, &within("data"), Some(token), None).await,
        }
    }

    /// The mount that the path is in, if that is a KV store of version 2.
    async fn kv2_mount(&self, path: &str, token: &str) -> Result<Option<String>> {
        let mount = match self.send(Method::GET, &format!("sys/internal/ui/mounts/{path}"), Some(token), None).await {
            Err(error) if denial(&error).is_some() => return Ok(None),
            answer => parse(&answer?)?["data"].take(),
        };
        let is_kv2 = mount["type"] == "kv" && mount["options"]["version"] == "2";
        Ok(mount["path"]
            .as_str()
            .filter(|_| is_kv2)
            .map(|mount| as_written(mount, path, &self.target.namespace).into()))
    }
}

pub fn parse(answer: &str) -> Result<Value> {
    serde_json::from_str(answer).ok().context("Vault's answer is not JSON")
}

/// A mount's name as `path` has it. For a mount in a child of the request's namespace, Vault gives the whole way from the root.
fn as_written<'a>(mount: &'a str, path: &str, namespace: &str) -> &'a str {
    let within = mount.strip_prefix(namespace.trim_matches('/')).and_then(|rest| rest.strip_prefix('/'));
    within.filter(|_| !format!("{path}/").starts_with(mount)).unwrap_or(mount).trim_end_matches('/')
}

/// Puts `data` or `metadata` after the mount, unless the path has it already.
fn kv2_path(path: &str, mount: &str, infix: &str) -> String {
    let Some(rest) = path.strip_prefix(mount).filter(|rest| rest.is_empty() || rest.starts_with('/')) else {
        return path.into();
    };
    let spelt_out = ["/data/", "/metadata/", "/subkeys/"].iter().any(|prefix| rest.starts_with(prefix));
    if spelt_out || (infix == "metadata" && rest == "/metadata") {
        path.into()
    } else {
        format!("{mount}/{infix}{rest}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_is_named_from_the_requests_namespace() {
        for (mount, path, namespace, want) in [
            ("kv/", "kv/a", "", "kv"),
            ("kv/", "kv/a", "admin", "kv"),
            ("admin/team/kv/", "team/kv/a", "admin/", "team/kv"),
            ("admin/kv/", "admin/kv/a", "admin", "admin/kv"),
            ("admin/", "admin", "admin", "admin"),
        ] {
            assert_eq!(as_written(mount, path, namespace), want, "{mount} {path} {namespace}");
        }
    }

    #[test]
    fn only_a_lasting_no_is_a_denial() {
        let denies = |code| denial(&Denied { code: StatusCode::from_u16(code).unwrap(), said: String::new() }.into());
        assert_eq!(
            [400, 403, 404, 408, 412, 429, 503].map(|code| denies(code).is_some()),
            [true, true, true, false, false, false, false]
        );
    }

    #[test]
    fn kv2_paths_get_their_infix_once() {
        for (path, infix, want) in [
            ("kv/a", "data", "kv/data/a"),
            ("kv/a?version=1", "data", "kv/data/a?version=1"),
            ("kv/data/a", "data", "kv/data/a"),
            ("kv/metadata/a", "data", "kv/metadata/a"),
            ("kv/database", "data", "kv/data/database"),
            ("kv", "metadata", "kv/metadata"),
            ("kv/metadata", "metadata", "kv/metadata"),
            ("kv2/a", "data", "kv2/a"),
        ] {
            assert_eq!(kv2_path(path, "kv", infix), want);
        }
    }
}
