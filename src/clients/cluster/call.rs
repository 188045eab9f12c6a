//! The API server, as the few things that Bookend needs of it, and how a call reaches the real one.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use hyper::StatusCode;
use hyper::header::{AUTHORIZATION, HeaderValue, USER_AGENT};
use kube::api::WatchEvent;
use serde_json::Value;
use tokio::time::Instant;

use super::credentials::{Access, Credentials};
use crate::clients::{api, tls};

pub(crate) type Request = hyper::Request<Vec<u8>>;
pub(crate) type Events = BoxStream<'static, Result<WatchEvent<Value>>>;

/// The time that a call gets, unless it has a limit of its own.
pub(super) const TIMEOUT: Duration = Duration::from_secs(15);

/// The cluster's API server, or the simulation's model of it. A refusal is an [`api::Refusal`].
pub(crate) trait ApiServer: Send + Sync {
    /// As the node, or as the owner of `token`. Gives the answer's text.
    fn send<'a>(
        &'a self,
        request: Request,
        token: Option<&'a str>,
        limit: Duration,
    ) -> BoxFuture<'a, Result<String>>;

    /// The stream fails if it is still open at `deadline`.
    fn watch(&self, request: Request, deadline: Instant) -> BoxFuture<'_, Result<Events>>;

    /// Fails if the node's credentials cannot be read. It does not call the server.
    fn check_credentials(&self) -> BoxFuture<'_, Result<()>>;

    /// Its address, and the PEM certificates that vouch for it.
    fn location(&self) -> BoxFuture<'_, Result<(String, String)>>;

    /// Renews them, if that is due. The next call reports a failure.
    fn renew_credentials(&self) -> BoxFuture<'_, ()>;
}

impl Credentials {
    fn notice_rejection(&self, error: &anyhow::Error) {
        if api::refused_with(error) == Some(StatusCode::UNAUTHORIZED) {
            self.rejected();
        }
    }
}

impl ApiServer for Arc<Credentials> {
    fn send<'a>(
        &'a self,
        request: Request,
        token: Option<&'a str>,
        limit: Duration,
    ) -> BoxFuture<'a, Result<String>> {
        Box::pin(async move {
            let access = self.access().await?;
            if let Some(token) = token {
                return access.with_only(token).text(request, limit).await;
            }
            let answer = access.text(request, limit).await;
            answer.inspect_err(|error| self.notice_rejection(error))
        })
    }

    fn watch(&self, request: Request, deadline: Instant) -> BoxFuture<'_, Result<Events>> {
        Box::pin(async move {
            let access = self.access().await?;
            let opening = access.client.request_events::<Value>(access.sign(request)?);
            let opened = access.within(TIMEOUT, opening).await;
            let events = opened.inspect_err(|error| self.notice_rejection(error))?;
            let start = (access, events.boxed());
            let events = stream::unfold(start, move |(access, mut events)| async move {
                let next = async { events.next().await.transpose() };
                let event = access.within(deadline - Instant::now(), next).await;
                Some((event.transpose()?, (access, events)))
            });
            Ok(events.boxed())
        })
    }

    fn check_credentials(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.check())
    }

    fn location(&self) -> BoxFuture<'_, Result<(String, String)>> {
        Box::pin(async { Ok((self.access().await?.server, self.authority()?)) })
    }

    fn renew_credentials(&self) -> BoxFuture<'_, ()> {
        Box::pin(async { drop(self.access().await) })
    }
}

impl Access {
    fn sign(&self, mut request: Request) -> Result<Request> {
        let headers = request.headers_mut();
        headers.insert(
            USER_AGENT,
            HeaderValue::from_static(crate::clients::USER_AGENT),
        );
        if let Some(token) = &self.token {
            let mut bearer = HeaderValue::try_from(format!("Bearer {token}"))?;
            bearer.set_sensitive(true);
            headers.insert(AUTHORIZATION, bearer);
        }
        Ok(request)
    }

    /// Waits for one of kube's calls, and puts its failure in an operator's words.
    async fn within<T>(
        &self,
        limit: Duration,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<T> {
        let cause = match tokio::time::timeout(limit, call).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(kube::Error::Api(status))) => return Err(api::refusal(&status).into()),
            Ok(Err(error)) => tls::root_cause(&error.into()),
            Err(_) => anyhow!("no answer in time"),
        };
        Err(cause.context(format!("cannot reach the API server at {}", self.server)))
    }

    async fn text(&self, request: Request, limit: Duration) -> Result<String> {
        self.within(limit, self.client.request_text(self.sign(request)?))
            .await
    }
}
