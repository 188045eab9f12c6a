//! What came of trying a pod's tokens and secrets in `observe` mode.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Its JSON is part of the interface.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(tag = "result", content = "detail", rename_all = "lowercase")]
pub(crate) enum Rehearsal {
    Running,
    Passed,
    /// Nothing has failed, but this could not be tried.
    Unknown(String),
    Failed(String),
}

impl Rehearsal {
    pub(crate) fn label(&self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Passed => "passed",
            Self::Unknown(_) => "unknown",
            Self::Failed(_) => "failed",
        }
    }

    /// The worse of the two.
    #[cfg(node)]
    pub(crate) fn and(self, other: Self) -> Self {
        match (&self, &other) {
            (Self::Passed, _) | (Self::Unknown(_), Self::Failed(_)) => other,
            _ => self,
        }
    }
}

#[cfg(node)]
impl From<anyhow::Error> for Rehearsal {
    fn from(error: anyhow::Error) -> Self {
        Self::Failed(format!("{error:#}"))
    }
}

impl fmt::Display for Rehearsal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Running => write!(f, "the rehearsal is running"),
            Self::Passed => write!(f, "the rehearsal has passed"),
            Self::Unknown(why) => write!(f, "the rehearsal cannot tell: {why}"),
            Self::Failed(why) => write!(f, "the rehearsal has FAILED: {why}"),
        }
    }
}

#[cfg(all(test, node))]
mod tests {
    use super::Rehearsal::{Failed, Passed, Unknown};

    #[test]
    fn a_failure_outweighs_an_unknown_and_that_a_pass() {
        let from_best = [Passed, Unknown("u".into()), Failed("f".into())];
        for (rank, one) in from_best.iter().enumerate() {
            for (other_rank, other) in from_best.iter().enumerate() {
                assert_eq!(
                    one.clone().and(other.clone()),
                    from_best[rank.max(other_rank)]
                );
            }
        }
    }
}
