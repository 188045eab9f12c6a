//! The calls to Vault.

mod logins;
mod mounts;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use percent_encoding::percent_decode_str;
use reqwest::header::{CONTENT_TYPE, HOST, HeaderMap, HeaderValue, LOCATION, RETRY_AFTER};
use reqwest::{Method, Response, StatusCode, Url};
use serde_json::{Value, json};

pub(crate) use self::mounts::Kv2Mount;
use self::mounts::kv2_path;
use super::failure::{Denied, denial};
use crate::clients::tls;
use crate::model::config::Address;
use crate::model::{limits, text};
use crate::providers::budget::Pool;
use crate::providers::vault::certificate::say_withheld;
use crate::providers::vault::paths::clean;
use crate::providers::vault::secrets::Target;
use crate::providers::vault::template::{Call, Verb};

pub(super) const TOKEN: &str = "x-vault-token";
pub(super) const NAMESPACE: &str = "x-vault-namespace";
/// The most of a `Retry-After` that is obeyed.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);

pub struct Client<'a> {
    pub(super) http: reqwest::Client,
    pub(super) target: &'a Target,
    /// Where a redirect may lead.
    pub(super) allowed: Vec<Address>,
    pub(super) timeout: Duration,
    /// It shows the operator's certificate.
    pub(super) has_certificate: bool,
    /// Why it does not, though the operator has one.
    pub(super) withheld_for: Option<&'static str>,
    /// The name that the server's certificate has to be for, in place of its host's.
    pub(super) server_name: Option<String>,
    /// What an answer counts against while it is read.
    pub(super) pool: Option<&'a Pool>,
}

impl Client<'_> {
    /// `path` may end in a query. Gives the answer's text, so that its numbers stay as Vault wrote them.
    pub async fn send(
        &self,
        method: Method,
        path: &str,
        token: Option<&str>,
        body: Option<&Value>,
    ) -> Result<String> {
        Ok(self
            .call(method, path, token, body)
            .await?
            .unwrap_or_else(|| "{}".into()))
    }

    /// For a call whose answer goes in a file. A faulty proxy's empty answer must not replace a good file.
    async fn send_for_secret(
        &self,
        method: Method,
        path: &str,
        token: &str,
        body: Option<&Value>,
    ) -> Result<String> {
        self.call(method, path, Some(token), body)
            .await?
            .context("Vault's answer is empty")
    }

    /// `None` for an answer with no body.
    async fn call(
        &self,
        method: Method,
        path: &str,
        token: Option<&str>,
        body: Option<&Value>,
    ) -> Result<Option<String>> {
        let (path, query) = path
            .split_once('?')
            .map_or((path, None), |(path, query)| (path, Some(query)));
        let path = clean(path).context("that is not a Vault path")?;
        if !self.has_certificate || !logins::is_login(&self.target.namespace, &path) {
            return self.call_unchecked(method, &path, query, token, body).await;
        }
        // Only Bookend's own login comes with no token.
        ensure!(token.is_none(), "a template or a variable may not log in");
        let body = logins::with_no_role(body);
        let login = self.call_unchecked(method, &path, query, None, Some(&body));
        let answer = login.await.map_err(logins::explain)?;
        logins::check_answer(answer.as_deref().unwrap_or_default())?;
        Ok(answer)
    }

    async fn call_unchecked(
        &self,
        method: Method,
        path: &str,
        query: Option<&str>,
        token: Option<&str>,
        body: Option<&Value>,
    ) -> Result<Option<String>> {
        let mut url = self
            .target
            .address
            .join(["v1"].into_iter().chain(path.split('/')));
        url.set_query(query);
        let mut headers = HeaderMap::new();
        if !self.target.namespace.is_empty() {
            headers.insert(NAMESPACE, self.target.namespace.parse()?);
        }
        if let Some(token) = token {
            headers.insert(TOKEN, token.parse()?);
        }
        if body.is_some() {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        }
        let body = body.map(Value::to_string).unwrap_or_default();
        let response = self.exchange(method, url, headers, body.into()).await?;
        let code = response.status();
        let retry_after = response
            .headers()
            .get(RETRY_AFTER)
            .and_then(|value| value.to_str().ok()?.trim().parse().ok());
        let retry_after =
            retry_after.map(|seconds| Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER));
        let body = read_answer(response, self.pool).await?;
        if !code.is_success() {
            return Err(Denied {
                code,
                said: what_vault_said(code, &body),
                retry_after,
            }
            .into());
        }
        let text = String::from_utf8(body)
            .ok()
            .context("Vault's answer is not text")?;
        Ok(Some(text).filter(|text| !text.trim().is_empty()))
    }

    /// Passes on a request of the pod's own, to Vault's API and to nothing else at that address.
    pub(super) async fn forward(
        &self,
        method: Method,
        path_and_query: &str,
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<Response> {
        let address = &self.target.address;
        let url = Url::parse(&format!("{address}{path_and_query}")).ok();
        let url = url.filter(|url| url.as_str().starts_with(&format!("{address}/v1/")));
        self.exchange(
            method,
            url.context("that is not a path of Vault's API")?,
            headers,
            body,
        )
        .await
    }

    /// A standby that does not forward requests sends them to the active server.
    async fn exchange(
        &self,
        method: Method,
        url: Url,
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<Response> {
        let response = self
            .request(method.clone(), url.clone(), headers.clone(), body.clone())
            .await?;
        match self.redirect(&url, &response) {
            Some(active) => self.request(method, active, headers, body).await,
            None => Ok(response),
        }
    }

    async fn request(
        &self,
        method: Method,
        mut url: Url,
        mut headers: HeaderMap,
        body: Bytes,
    ) -> Result<Response> {
        let server = url.origin().ascii_serialization();
        headers.insert("x-vault-request", HeaderValue::from_static("true"));
        if let Some(name) = self
            .server_name
            .as_deref()
            .filter(|_| url.host() == self.target.address.url().host())
        {
            headers.insert(HOST, url.authority().parse()?);
            url.set_host(Some(name))?;
        }
        let mut request = self
            .http
            .request(method, url)
            .timeout(self.timeout)
            .headers(headers);
        if !body.is_empty() {
            request = request.body(body);
        }
        let response = request.send().await.map_err(tls::cause);
        response.with_context(|| match self.withheld_for {
            Some(cause) => format!("cannot reach Vault at {server} ({})", say_withheld(cause)),
            None => format!("cannot reach Vault at {server}"),
        })
    }

    fn redirect(&self, from: &Url, response: &Response) -> Option<Url> {
        let is_redirect = matches!(response.status().as_u16(), 301 | 302 | 307);
        let location = response
            .headers()
            .get(LOCATION)
            .filter(|_| is_redirect)?
            .to_str()
            .ok()?;
        allowed_redirect(from, location, &self.allowed)
    }

    pub async fn put(&self, path: &str, token: Option<&str>, body: Value) -> Result<Value> {
        parse(&self.send(Method::PUT, path, token, Some(&body)).await?)
    }

    /// Answers one of a template's calls.
    pub async fn fetch(&self, call: &Call, token: &str) -> Result<String> {
        self.fetch_in(&self.mount_of(call, token).await?, call, token)
            .await
    }

    pub(crate) async fn fetch_in(
        &self,
        Kv2Mount(mount): &Kv2Mount,
        call: &Call,
        token: &str,
    ) -> Result<String> {
        let within = |infix| {
            mount.as_ref().map_or(call.path.clone(), |mount| {
                kv2_path(&call.path, mount, infix)
            })
        };
        let body = if mount.is_some() {
            json!({"data": call.data})
        } else {
            call.body()
        };
        match call.verb {
            Verb::List => {
                match self
                    .send_for_secret(
                        Method::GET,
                        &format!("{}?list=true", within("metadata")),
                        token,
                        None,
                    )
                    .await
                {
                    Err(error) if denial(&error) == Some(StatusCode::NOT_FOUND) => Ok("{}".into()),
                    listed => listed,
                }
            }
            // Some writes have nothing to tell.
            Verb::Write => {
                self.send(Method::PUT, &within("data"), Some(token), Some(&body))
                    .await
            }
            Verb::Issue => {
                self.send_for_secret(Method::PUT, &within("data"), token, Some(&body))
                    .await
            }
            Verb::Read | Verb::Address => {
                self.send_for_secret(Method::GET, &within("data"), token, None)
                    .await
            }
        }
    }
}

async fn read_answer(mut response: Response, pool: Option<&Pool>) -> Result<Vec<u8>> {
    let most = limits::VAULT_BYTES;
    let mut room = pool.map(Pool::hold);
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(tls::cause)? {
        let length = body.len() + chunk.len();
        ensure!(
            length <= most,
            "the answer is over the limit of {most} bytes"
        );
        if let Some(room) = &mut room {
            room.resize(length)?;
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

fn without_query(path: &str) -> &str {
    path.split('?').next().unwrap_or_default()
}

/// Where a redirect leads, if that is the same request at an address that the operator allows, and not from https to http.
/// With another path, one server could turn a request that has been checked into a login at the next.
fn allowed_redirect(from: &Url, location: &str, allowed: &[Address]) -> Option<Url> {
    let to = from.join(location).ok()?;
    let is_same = api_path(&to, allowed)? == api_path(from, allowed)? && to.query() == from.query();
    let is_downgrade = from.scheme() == "https" && to.scheme() != "https";
    (is_same && !is_downgrade).then_some(to)
}

/// The path within Vault's API, as Vault reads it, if the URL is at one of these addresses.
fn api_path(url: &Url, allowed: &[Address]) -> Option<String> {
    let rest = allowed
        .iter()
        .find_map(|address| url.as_str().strip_prefix(&format!("{address}/v1/")))?;
    clean(&percent_decode_str(without_query(rest)).decode_utf8().ok()?)
}

fn what_vault_said(code: StatusCode, body: &[u8]) -> String {
    if code.is_redirection() {
        return "a redirect; Bookend follows one, for the same path and only to vault.allowedAddresses, so add the active server there"
            .into();
    }
    let answer: Value = serde_json::from_slice(body).unwrap_or_default();
    let messages = ["errors", "warnings"]
        .iter()
        .filter_map(|key| answer[key].as_array())
        .flatten();
    let words: Vec<_> = messages
        .filter_map(Value::as_str)
        .flat_map(str::split_whitespace)
        .collect();
    if words.is_empty() && code == StatusCode::NOT_FOUND {
        return "no secret exists there".into();
    }
    text::clip(&words.join(" "), 400)
}

pub fn parse(answer: &str) -> Result<Value> {
    serde_json::from_str(answer)
        .ok()
        .context("Vault's answer is not JSON")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_leads_only_to_the_same_path_of_an_allowed_vault_and_never_down_to_http() {
        let allowed = [
            "https://standby:8200",
            "https://active:8200",
            "http://plain",
        ];
        let allowed = allowed.map(|address| address.parse().unwrap());
        let from = "https://standby:8200/v1/kv/a".parse().unwrap();
        for (location, is_followed) in [
            ("https://active:8200/v1/kv/a", true),
            ("https://active:8200/v1/kv//%61", true),
            ("https://active:8200/v1/kv/a?version=1", false),
            ("https://active:8200/v1/auth/cert/login", false),
            (
                "https://active:8200/v1/kv/a/..%2f..%2fauth/cert/login",
                false,
            ),
            ("/v1/auth/cert/login", false),
            ("https://active:8200/ui/", false),
            ("https://active:8200@other/v1/kv/a", false),
            ("https://other:8200/v1/kv/a", false),
            ("http://plain/v1/kv/a", false),
        ] {
            assert_eq!(
                allowed_redirect(&from, location, &allowed).is_some(),
                is_followed,
                "{location}"
            );
        }
    }
}
