//! Exchanges a pod's token for an access token.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Settings;
use crate::clients::tls::{self, Reloading, Trust};
use crate::model::config::Config;
use crate::model::text;
use crate::providers::wall::worker::{Outside, Resolver};

const TIMEOUT: Duration = Duration::from_secs(20);
/// The pauses before each further try, after a failure that may pass.
const RETRY_PAUSES: [Duration; 3] = [
    Duration::from_millis(200),
    Duration::from_millis(800),
    Duration::from_millis(2000),
];
/// A try is begun only within this time of the first.
const RETRY_WINDOW: Duration = Duration::from_secs(10);
const PASSING_STATUSES: [u16; 6] = [408, 429, 500, 502, 503, 504];
/// The most of a `Retry-After` that is obeyed.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);
const MAX_ANSWER: usize = 256 << 10;
const DAY: u64 = 24 * 3600;

pub struct Issued {
    pub token: String,
    pub life: Duration,
    /// Entra's own wish for when to ask again.
    pub refresh_in: Option<Duration>,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub message: String,
    pub retry_after: Option<Duration>,
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self {
            message: format!("{error:#}"),
            retry_after: None,
        }
    }
}

/// A try that failed.
struct Attempt {
    failure: Failure,
    may_pass: bool,
}

/// Tries again after a failure that may pass, as the proxy's SDK does, since many callers do not.
async fn with_retries<F: Future<Output = Result<Issued, Attempt>>>(
    attempt: impl Fn() -> F,
) -> Result<Issued, Failure> {
    let began = Instant::now();
    let mut pauses = RETRY_PAUSES.into_iter();
    loop {
        let Attempt { failure, may_pass } = match attempt().await {
            Ok(issued) => return Ok(issued),
            Err(attempt) => attempt,
        };
        let pause = pauses
            .next()
            .map(|pause| pause.max(failure.retry_after.unwrap_or_default()));
        match pause.filter(|pause| may_pass && began.elapsed() + *pause < RETRY_WINDOW) {
            Some(pause) => tokio::time::sleep(pause).await,
            None => return Err(failure),
        }
    }
}

/// The body of a request for an access token.
pub(crate) fn exchange_form(
    client: &str,
    resource: &str,
    assertion: &str,
) -> [(&'static str, String); 5] {
    // A resource's trailing slash is part of its name, so `//.default` is right.
    let scope = format!(
        "{}/.default",
        resource.strip_suffix("/.default").unwrap_or(resource)
    );
    [
        ("grant_type", "client_credentials"),
        ("client_id", client),
        (
            "client_assertion_type",
            "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
        ),
        ("client_assertion", assertion),
        ("scope", &scope),
    ]
    .map(|(name, value)| (name, value.into()))
}

/// Calls go out from the host, by its DNS, and through the proxy that `HTTPS_PROXY` and `NO_PROXY` name.
pub struct Entra {
    client: Reloading,
    outside: Arc<dyn Outside>,
    pub(crate) config: watch::Receiver<Arc<Config>>,
}

impl Entra {
    pub(crate) fn with_outside(
        config: watch::Receiver<Arc<Config>>,
        outside: Arc<dyn Outside>,
    ) -> Self {
        Self {
            client: Reloading::default(),
            outside,
            config,
        }
    }

    pub async fn exchange(
        &self,
        spec: &Settings,
        client: &str,
        resource: &str,
        assertion: &str,
    ) -> Result<Issued, Failure> {
        let ca_file = self.config.borrow().azure.ca_file.clone();
        let read = |path: &Path| self.outside.read(path);
        let http = self.client.get_with(&[&ca_file], &read, || {
            let tls = tls::config_with(&Trust::Public(ca_file.as_deref()), None, &read)?;
            Ok(tls::client(tls).dns_resolver(Resolver::new(self.outside.clone())))
        })?;
        let form = exchange_form(client, resource, assertion);
        let url = spec
            .authority
            .join([spec.tenant.as_str(), "oauth2", "v2.0", "token"]);
        with_retries(|| Self::attempt(http.post(url.clone()).form(&form), spec)).await
    }

    async fn attempt(request: reqwest::RequestBuilder, spec: &Settings) -> Result<Issued, Attempt> {
        let unreachable = |error: anyhow::Error| Attempt {
            failure: error
                .context(format!("cannot reach Entra at {}", spec.authority))
                .into(),
            may_pass: true,
        };
        let response = request
            .timeout(TIMEOUT)
            .send()
            .await
            .map_err(tls::cause)
            .map_err(unreachable)?;
        let status = response.status();
        let retry_after = response.headers().get("retry-after").map(|value| {
            // The header may also be a date, which Entra does not send.
            let seconds = value
                .to_str()
                .ok()
                .and_then(|text| text.trim().parse().ok());
            seconds
                .map_or(LONGEST_RETRY_AFTER, Duration::from_secs)
                .min(LONGEST_RETRY_AFTER)
        });
        let body = tls::body(response, MAX_ANSWER).await.map_err(unreachable)?;
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        let seconds = |key: &str| {
            let seconds = answer[key]
                .as_u64()
                .or_else(|| answer[key].as_str()?.parse().ok())?;
            Some(Duration::from_secs(seconds.min(7 * DAY)))
        };
        match answer["access_token"].as_str().zip(seconds("expires_in")) {
            Some((token, life)) if status.is_success() => Ok(Issued {
                token: token.into(),
                life,
                refresh_in: seconds("refresh_in"),
            }),
            _ => {
                let said = ["error", "error_description"]
                    .iter()
                    .filter_map(|key| answer[key].as_str())
                    .collect::<Vec<_>>();
                let message = format!(
                    "Entra said {}: {}",
                    status.as_u16(),
                    text::clip(&said.join(": "), 2000)
                );
                Err(Attempt {
                    failure: Failure {
                        message,
                        retry_after,
                    },
                    may_pass: PASSING_STATUSES.contains(&status.as_u16()),
                })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_failure_that_may_pass_soon_is_tried_again() {
        for (may_pass, retry_after, want_tries) in [
            (true, None, 4),
            (false, None, 1),
            (true, Some(4), 3),
            (true, Some(60), 1),
        ] {
            let tries = Cell::new(0);
            let failure = Failure {
                message: "no".into(),
                retry_after: retry_after.map(Duration::from_secs),
            };
            let result = with_retries(|| async {
                tries.set(tries.get() + 1);
                Err(Attempt {
                    failure: failure.clone(),
                    may_pass,
                })
            });
            assert!(result.await.is_err());
            assert_eq!(tries.get(), want_tries, "{may_pass} {retry_after:?}");
        }
    }
}
