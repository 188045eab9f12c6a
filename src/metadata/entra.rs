//! Exchanges a pod's token for an access token.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use serde_json::Value;
use tokio::sync::watch;

use super::Spec;
use crate::config::Config;
use crate::text;
use crate::tls::{self, Reloading, Trust};

const TIMEOUT: Duration = Duration::from_secs(20);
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
        Self { message: format!("{error:#}"), retry_after: None }
    }
}

/// Calls go out from the host, by its DNS, and through the proxy that `HTTPS_PROXY` and `NO_PROXY` name.
pub struct Entra {
    client: Reloading,
    config: watch::Receiver<Arc<Config>>,
}

impl Entra {
    pub fn new(config: watch::Receiver<Arc<Config>>) -> Self {
        Self { client: Reloading::default(), config }
    }

    pub async fn exchange(
        &self,
        spec: &Spec,
        client: &str,
        resource: &str,
        assertion: &str,
    ) -> Result<Issued, Failure> {
        let ca_file = self.config.borrow().azure.ca_file.clone();
        let http =
            self.client.get(&[&ca_file], || Ok(tls::client(tls::config(&Trust::Public(ca_file.as_deref()), None)?)))?;
        // A resource's trailing slash is part of its name, so `//.default` is right.
        let scope = format!("{}/.default", resource.strip_suffix("/.default").unwrap_or(resource));
        let form = [
            ("grant_type", "client_credentials"),
            ("client_id", client),
            ("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"),
            ("client_assertion", assertion),
            ("scope", &scope),
        ];
        let url = spec.authority.join([spec.tenant.as_str(), "oauth2", "v2.0", "token"]);
        let response = http.post(url).form(&form).timeout(TIMEOUT).send().await.map_err(tls::cause);
        let response = response.with_context(|| format!("cannot reach Entra at {}", spec.authority))?;
        let status = response.status();
        let retry_after = response.headers().get("retry-after").map(|value| {
            // The header may also be a date, which Entra does not send.
            Duration::from_secs(value.to_str().ok().and_then(|text| text.trim().parse().ok()).unwrap_or(60).min(3600))
        });
        let answer: Value = serde_json::from_slice(&tls::body(response, MAX_ANSWER).await?).unwrap_or_default();
        let seconds = |key: &str| {
            let seconds = answer[key].as_u64().or_else(|| answer[key].as_str()?.parse().ok())?;
            Some(Duration::from_secs(seconds.min(7 * DAY)))
        };
        match answer["access_token"].as_str().zip(seconds("expires_in")) {
            Some((token, life)) if status.is_success() => {
                Ok(Issued { token: token.into(), life, refresh_in: seconds("refresh_in") })
            }
            _ => {
                let said =
                    ["error", "error_description"].iter().filter_map(|key| answer[key].as_str()).collect::<Vec<_>>();
                Err(Failure {
                    message: format!("Entra said {}: {}", status.as_u16(), text::clip(&said.join(": "), 2000)),
                    retry_after,
                })
            }
        }
    }
}
