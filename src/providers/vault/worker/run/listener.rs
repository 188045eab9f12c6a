//! The agent's listener, on the pod's loopback. It passes requests on to the pod's Vault.

use std::convert::Infallible;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{AGE, AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Request, Response, StatusCode};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::SessionRun;
use super::cache::{self, Asked};
use crate::model::bucket::Bucket;
use crate::model::limits;
use crate::model::time::Moment;
use crate::providers::keep::WAITING_POD_RETRY;
use crate::providers::vault::messages;
use crate::providers::vault::setup::{Listener, TokenUse};
use crate::providers::vault::worker::client::{Client, NAMESPACE, TOKEN};
use crate::providers::vault::worker::connections::PodConnection;
use crate::providers::vault::worker::session::digest;
use crate::providers::wall::worker::bodies;
use crate::providers::wall::worker::server::{keep_listening, serve_http};

const CACHE: &str = "x-cache";

pub(super) async fn keep(run: &SessionRun<'_>, settings: Listener) -> Infallible {
    let server = &Server {
        run,
        token_use: settings.token,
        connection: PodConnection::new(run.task.pod, &run.setup.agent, run.view)
            .without_operators_certificate(),
        requests: Mutex::new(Bucket::with_rate(limits::METADATA_RATE)),
    };
    let listen = messages::Request::Listen(settings.port);
    let budget = run.plan.budget;
    let serve = |listener| serve_http(listener, budget, |request| server.answer(request));
    tokio::select! {
        never = keep_listening(run.task.core, listen, run.task.sandbox.clone(), serve) => never,
        never = budget.metered(cache::renew(run, || server.client())) => never,
    }
}

struct Server<'a> {
    run: &'a SessionRun<'a>,
    token_use: TokenUse,
    connection: PodConnection,
    requests: Mutex<Bucket>,
}

impl<'a> Server<'a> {
    fn client(&self) -> Result<Client<'a>> {
        let run = self.run;
        run.plan.vault.connections.client_with(
            &run.task.config().vault,
            &run.spec.target,
            &self.connection,
        )
    }

    async fn answer(&self, request: Request<Incoming>) -> Response<Full<Bytes>> {
        if !self.requests.lock().take() {
            return failure(
                StatusCode::TOO_MANY_REQUESTS,
                "too many requests from this pod",
            );
        }
        let answer = match request.uri().path() {
            // There is no agent to quit, and a Job that asks expects to go on.
            "/agent/v1/quit" => Ok(Response::default()),
            "/agent/v1/cache-clear" => {
                cache::drop_where(self.run, |_| true);
                Ok(Response::default())
            }
            path if path.starts_with("/v1/") => self.pass_on(request).await,
            _ => Ok(failure(
                StatusCode::NOT_FOUND,
                "only Vault's API is passed on",
            )),
        };
        answer.unwrap_or_else(|error| failure(bodies::status_for(&error), &format!("{error:#}")))
    }

    async fn pass_on(&self, request: Request<Incoming>) -> Result<Response<Full<Bytes>>> {
        let (head, body) = request.into_parts();
        let pool = &self.run.plan.budget.bodies;
        let body = bodies::read_request(body, pool).await?;
        let headers = self.headers(&head).await?;
        let header = |name| {
            headers
                .get(name)
                .and_then(|value| value.to_str().ok())
                .unwrap_or_default()
        };
        let target = head
            .uri
            .path_and_query()
            .map_or("", |target| target.as_str());
        let asked = Asked {
            digest: digest(format!(
                "{} {target} {headers:?} {}",
                head.method,
                digest(&body)
            )),
            path: head.uri.path(),
            token: header(TOKEN),
            namespace: header(NAMESPACE),
            body: str::from_utf8(&body).unwrap_or_default(),
        };
        if let Some((answer, age)) = cache::look_up(self.run, &asked) {
            let response = Response::builder()
                .header(CONTENT_TYPE, "application/json")
                .header(CACHE, "HIT");
            let answer = bodies::counted(answer.into(), pool)?;
            return Ok(response.header(AGE, age.as_secs()).body(answer.into())?);
        }

        let from_vault = self
            .client()?
            .forward(head.method.clone(), target, headers.clone(), body.clone())
            .await?;
        let mut response = Response::builder()
            .status(from_vault.status())
            .header(CACHE, "MISS");
        for (name, value) in &vaults_headers(from_vault.headers()) {
            response = response.header(name, value);
        }
        let is_success = from_vault.status().is_success();
        let mut answer = bodies::read(reqwest::Body::from(from_vault), pool).await?;
        if is_success {
            cache::note(self.run, &asked, &String::from_utf8_lossy(&answer));
            if let Some(changed) = self.without_own_token(&answer) {
                answer = bodies::counted(changed, pool)?;
            }
        }
        Ok(response.body(answer.into())?)
    }

    /// The headers that Vault reads, with the token by the agent's rules.
    async fn headers(&self, request: &Parts) -> Result<HeaderMap> {
        let mut headers = vaults_headers(&request.headers);
        let bearer = request
            .headers
            .get(AUTHORIZATION)
            .and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
        if let Some(token) = bearer.filter(|_| !headers.contains_key(TOKEN)) {
            headers.insert(TOKEN, HeaderValue::from_bytes(token)?);
        }
        let has_token = headers.get(TOKEN).is_some_and(|token| !token.is_empty());
        if self.token_use == TokenUse::Always || (self.token_use == TokenUse::IfNone && !has_token)
        {
            let token =
                tokio::time::timeout(WAITING_POD_RETRY, self.run.token_when(|_| Moment(0))).await;
            headers.insert(
                TOKEN,
                token
                    .map_err(|_| anyhow!("the pod has not logged in yet"))?
                    .parse()?,
            );
        }
        let namespace = &self.run.spec.target.namespace;
        if !namespace.is_empty() && !headers.contains_key(NAMESPACE) {
            headers.insert(NAMESPACE, namespace.parse()?);
        }
        Ok(headers)
    }

    /// As the agent does, this keeps the token that it adds out of the answers to a lookup or a renewal.
    fn without_own_token(&self, answer: &[u8]) -> Option<Vec<u8>> {
        let session = self.run.session.borrow();
        let own = &session
            .login
            .as_ref()
            .filter(|_| self.token_use != TokenUse::Never)?
            .token;
        let mut answer: Value = serde_json::from_slice(answer).ok()?;
        if answer["data"]["id"] == **own {
            answer["data"]
                .as_object_mut()?
                .retain(|key, _| key != "id" && key != "accessor");
        } else if answer["auth"]["client_token"] == **own {
            answer["auth"]["client_token"] = "".into();
            answer["auth"]["accessor"] = "".into();
        } else {
            return None;
        }
        Some(answer.to_string().into())
    }
}

/// Those that mean something to Vault or to its clients, in the order of their names.
fn vaults_headers(all: &HeaderMap) -> HeaderMap {
    let mut kept: Vec<_> = all
        .iter()
        .filter(|(name, _)| name.as_str().starts_with("x-vault-") || *name == CONTENT_TYPE)
        .collect();
    kept.sort_by_key(|(name, _)| name.as_str());
    kept.into_iter()
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

fn failure(status: StatusCode, why: &str) -> Response<Full<Bytes>> {
    let mut response = Response::new(json!({"errors": [why]}).to_string().into());
    *response.status_mut() = status;
    response
}
