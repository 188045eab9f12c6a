//! Answers one pod's HTTP requests.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::Instant;

use super::Settings;
use super::cache::Cache;
use super::entra::Entra;
use super::route::{Route, route};
use crate::clients::http;
use crate::model::bucket::Bucket;
use crate::model::limits;
use crate::model::time::Moment;
use crate::providers::azure::messages;
use crate::providers::budget::PodBudget;
use crate::providers::wall::worker::server::serve_http;
use crate::providers::wall::worker::{Core, bodies};

const PASS_TIMEOUT: Duration = Duration::from_secs(150); // a first call for scheduled events can take two minutes

/// The proxy's JSON, with its fields in its order and of its types.
#[derive(Serialize)]
struct TokenAnswer<'a> {
    access_token: &'a str,
    refresh_token: &'a str,
    expires_in: u64,
    expires_on: String,
    not_before: u64,
    resource: &'a str,
    token_type: &'a str,
}

pub(super) struct Endpoint {
    spec: Settings,
    core: Arc<Core>,
    entra: Arc<Entra>,
    tokens: Arc<Cache>,
    budget: Arc<PodBudget>,
    requests: Mutex<Bucket>,
}

impl Endpoint {
    pub(super) fn new(
        spec: Settings,
        core: Arc<Core>,
        entra: Arc<Entra>,
        tokens: Arc<Cache>,
        budget: Arc<PodBudget>,
    ) -> Arc<Self> {
        Arc::new(Self {
            spec,
            core,
            entra,
            tokens,
            budget,
            requests: Mutex::new(Bucket::with_rate(limits::METADATA_RATE)),
        })
    }

    /// Dropping this future closes every connection.
    pub(super) async fn serve(self: Arc<Self>, listener: TcpListener) -> Infallible {
        serve_http(listener, &self.budget, |request| {
            self.clone().answer(request)
        })
        .await
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Response<Full<Bytes>> {
        if !self.requests.lock().take() {
            let mut response = plain(429, "too many requests from this pod");
            response
                .headers_mut()
                .insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
            return response;
        }
        let answer = match route(
            request.uri().path(),
            request.uri().query().unwrap_or_default(),
            &self.spec.client,
        ) {
            Route::Token { client, resource } => self.token(client, resource).await,
            Route::Ready => Ok(Response::new("ok".into())),
            Route::Pass if request.method() == Method::CONNECT => {
                Ok(plain(405, "CONNECT is not passed on"))
            }
            Route::Pass => tokio::time::timeout(PASS_TIMEOUT, self.pass(request))
                .await
                .unwrap_or_else(|_| Err(anyhow!("no answer in time"))),
            Route::Reject(status, why) => Ok(plain(status, why)),
        };
        answer.unwrap_or_else(|error| {
            plain(bodies::status_for(&error).as_u16(), &format!("{error:#}"))
        })
    }

    async fn token(
        self: &Arc<Self>,
        client: String,
        resource: String,
    ) -> Result<Response<Full<Bytes>>> {
        let this = self.clone();
        let key = (client, resource.clone());
        let (client, scope) = key.clone();
        let exchange = async move {
            let assertion: String = this.core.ask(messages::Request::Assertion).await?;
            this.entra
                .exchange(&this.spec, &client, &scope, &assertion)
                .await
        };
        let cached = self
            .tokens
            .get(key, exchange)
            .await
            .map_err(|why| anyhow!(why))?;
        let left = cached.expires.saturating_duration_since(Instant::now());
        let mut json = serde_json::to_vec(&TokenAnswer {
            access_token: &cached.token,
            refresh_token: "",
            expires_in: left.as_secs().saturating_sub(10),
            expires_on: (Moment::now().plus(left).0 / 1000).to_string(),
            not_before: 0,
            resource: &resource,
            token_type: "Bearer",
        })?;
        json.push(b'\n');
        Ok(Response::builder()
            .header(header::CONTENT_TYPE, "application/json")
            .header(header::SERVER, crate::clients::USER_AGENT)
            .body(json.into())?)
    }

    async fn connect(&self) -> Result<TcpStream> {
        let ((), socket) = self
            .core
            .ask_with_socket(messages::Request::Connect)
            .await?;
        let socket = socket.context("the worker has no room for another connection")?;
        Ok(TcpStream::from_std(socket.into())?)
    }

    /// One request on a connection of its own, rebuilt from its parts, so that nothing can ride along behind it.
    async fn pass(&self, request: Request<Incoming>) -> Result<Response<Full<Bytes>>> {
        let (mut head, body) = request.into_parts();
        let pool = &self.budget.bodies;
        let body = bodies::read_request(body, pool).await?;
        head.uri = head
            .uri
            .path_and_query()
            .context("the request has no path")?
            .clone()
            .into();
        strip_framing(&mut head.headers);
        head.headers.insert(
            header::HOST,
            self.spec
                .address
                .to_string()
                .trim_end_matches(":80")
                .parse()?,
        );
        let stream = self.connect().await?;
        let request = Request::from_parts(head, Full::new(body));
        let mut response =
            http::exchange_with(stream, request, |body| bodies::read(body, pool)).await?;
        strip_framing(response.headers_mut());
        Ok(response.map(Full::new))
    }
}

/// Drops the headers that are about one connection, and those with which some servers let a caller swap the path.
fn strip_framing(headers: &mut HeaderMap) {
    for name in [
        "connection",
        "content-length",
        "expect",
        "keep-alive",
        "te",
        "transfer-encoding",
        "upgrade",
        "x-original-url",
        "x-rewrite-url",
    ] {
        headers.remove(name);
    }
}

fn plain(status: u16, text: &str) -> Response<Full<Bytes>> {
    let mut response = Response::new(format!("{text}\n").into());
    *response.status_mut() =
        StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    response.headers_mut().insert(
        header::CONTENT_TYPE,
        HeaderValue::from_static("text/plain; charset=utf-8"),
    );
    response
}
