//! The API server's paths, answers and refusals, for whoever calls it.

use std::fmt;

use anyhow::{Result, anyhow};
use hyper::StatusCode;
use serde::de::DeserializeOwned;

use crate::model::text;

/// An answer from the API server other than success.
#[derive(Debug)]
pub struct Refusal {
    pub code: StatusCode,
    pub message: String,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the API server said {}: {}",
            self.code.as_u16(),
            self.message
        )
    }
}

impl std::error::Error for Refusal {}

/// The status with which the API server refused, if it answered at all.
pub(crate) fn refused_with(error: &anyhow::Error) -> Option<StatusCode> {
    error.downcast_ref::<Refusal>().map(|refusal| refusal.code)
}

/// A path in the API. A part cannot climb out of its place, whatever it holds.
pub(crate) fn path(parts: &[&str]) -> String {
    let escaped = parts
        .iter()
        .map(|part| percent_encoding::utf8_percent_encode(part, PATH_PART));
    escaped.map(|part| format!("/{part}")).collect()
}

const PATH_PART: &percent_encoding::AsciiSet =
    &percent_encoding::NON_ALPHANUMERIC.remove(b'-').remove(b'.');

pub(crate) fn refusal(status: &kube::core::Status) -> Refusal {
    let code = StatusCode::from_u16(status.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let message = match status.message.as_str() {
        "" => code.canonical_reason().unwrap_or_default(),
        message => message,
    };
    Refusal {
        code,
        message: text::clip(message, 400),
    }
}

/// Serde's own message may quote a value, which may be a secret, so this gives only the place.
pub(crate) fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| {
        anyhow!(
            "cannot read the API server's answer at column {}",
            error.column()
        )
    })
}

/// The right of a node to ask for tokens with an audience.
pub(crate) const AUDIENCE_VERB: &str = "request-serviceaccounts-token-audience";

pub(crate) fn is_forbidden(error: &anyhow::Error) -> bool {
    refused_with(error) == Some(StatusCode::FORBIDDEN)
}
