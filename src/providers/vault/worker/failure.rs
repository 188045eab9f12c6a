//! The ways in which work with Vault fails, for the callers that decide by them.

use std::fmt;
use std::time::Duration;

use reqwest::StatusCode;

use crate::providers::vault::renderer::Overrun;

#[derive(Debug, PartialEq)]
pub(crate) enum Failure {
    /// Vault says that the token has expired or been revoked.
    InvalidToken,
    /// Vault said no, and will again until a person changes something.
    Denied(StatusCode),
    /// The pod went over one of Bookend's limits.
    OverLimit,
    /// An outage, an overload or a fault on the way. The same call may work later.
    Temporary,
}

impl Failure {
    pub(crate) fn of(error: &anyhow::Error) -> Self {
        let said = error
            .downcast_ref::<Denied>()
            .map_or("", |denied| &denied.said);
        match denial(error) {
            Some(_) if said.contains("invalid token") => Self::InvalidToken,
            Some(code) => Self::Denied(code),
            None if error.is::<Overrun>() => Self::OverLimit,
            None => Self::Temporary,
        }
    }
}

/// An answer from Vault other than success.
#[derive(Debug)]
pub struct Denied {
    pub code: StatusCode,
    pub(super) said: String,
    pub(super) retry_after: Option<Duration>,
}

#[cfg(test)]
impl Denied {
    pub(crate) fn for_test(code: u16, retry_after: Option<Duration>) -> anyhow::Error {
        Self {
            code: StatusCode::from_u16(code).unwrap(),
            said: String::new(),
            retry_after,
        }
        .into()
    }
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
    let passing = [
        StatusCode::REQUEST_TIMEOUT,
        StatusCode::PRECONDITION_FAILED,
        StatusCode::TOO_MANY_REQUESTS,
    ];
    (code.is_client_error() && !passing.contains(&code)).then_some(code)
}

/// How long Vault, or a proxy before it, asked to be left alone.
pub(crate) fn retry_after(error: &anyhow::Error) -> Option<Duration> {
    error.downcast_ref::<Denied>()?.retry_after
}

/// The error without Vault's own words, which may repeat the request.
pub fn without_details(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref::<Denied>() {
        Some(denied) => Denied {
            said: denied.code.canonical_reason().unwrap_or_default().into(),
            ..*denied
        }
        .into(),
        None => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lasting_no_is_a_denial() {
        let denies = |code| denial(&Denied::for_test(code, None));
        assert_eq!(
            [400, 403, 404, 408, 412, 429, 503].map(|code| denies(code).is_some()),
            [true, true, true, false, false, false, false]
        );
    }

    #[test]
    fn a_failure_is_known_through_its_context() {
        let of = |error: anyhow::Error| Failure::of(&error.context("cannot get kv/a"));
        let invalid = Denied {
            code: StatusCode::FORBIDDEN,
            said: "permission denied invalid token".into(),
            retry_after: None,
        };
        assert_eq!(of(invalid.into()), Failure::InvalidToken);
        assert_eq!(
            of(Denied::for_test(403, None)),
            Failure::Denied(StatusCode::FORBIDDEN)
        );
        assert_eq!(of(Denied::for_test(503, None)), Failure::Temporary);
        assert_eq!(of(Overrun("too large".into()).into()), Failure::OverLimit);
    }
}
