//! A finding, and the verdict that follows from a workload's findings. `explain`, `check` and `why` all go by these.

use std::fmt;

use serde::Serialize;

use crate::providers::Change;

/// From the best to the worst.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Verdict {
    Works,
    /// It cannot be known from here.
    #[default]
    Unknown,
    Broken,
}

/// What a finding means for a move from the webhooks, from the least to the most.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Weight {
    Advice,
    Unknown,
    Change,
    Stay,
}

/// Who can act on a finding.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Owner {
    Team,
    Platform,
}

/// What the daemon has to have seen of a pod, to settle an unknown.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum Proof {
    #[default]
    None,
    /// It has got all that its plans give it, or a rehearsal has. This is their digest, so that a pod does not vouch for
    /// a template which has changed since.
    Delivery(u64),
    /// Its sidecars have got ready.
    Release,
    /// Its sidecars have the init.
    Init,
}

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Finding {
    pub weight: Weight,
    /// A few words that many workloads' findings share.
    pub cause: String,
    pub detail: String,
    /// YAML to add to the pod's template.
    pub lines: Option<String>,
    pub owner: Owner,
    /// Every unknown has this.
    pub settled_by: Option<String>,
    #[serde(skip)]
    pub proof: Proof,
}

impl Finding {
    pub(crate) fn new(weight: Weight, cause: impl Into<String>, detail: impl Into<String>) -> Self {
        Self {
            weight,
            cause: cause.into(),
            detail: detail.into(),
            lines: None,
            owner: Owner::Team,
            settled_by: None,
            proof: Proof::None,
        }
    }

    pub(crate) fn unknown(
        cause: &str,
        detail: impl Into<String>,
        settled_by: impl Into<String>,
    ) -> Self {
        Self {
            settled_by: Some(settled_by.into()),
            ..Self::new(Weight::Unknown, cause, detail)
        }
    }

    pub(crate) fn of_change(change: Change) -> Self {
        Self::new(Weight::Change, change.cause, change.why).with_lines(change.lines)
    }

    pub(crate) fn with_lines(self, lines: Option<String>) -> Self {
        Self { lines, ..self }
    }

    pub(crate) fn owned_by(self, owner: Owner) -> Self {
        Self { owner, ..self }
    }

    pub(crate) fn shown_by(self, proof: Proof) -> Self {
        Self { proof, ..self }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.detail)?;
        if let Some(how) = &self.settled_by {
            write!(f, "; {how}")?;
        }
        match (&self.lines, self.weight) {
            (Some(lines), Weight::Unknown) => write!(f, ": {lines}"),
            (Some(lines), _) => write!(f, "; add to the pod's template: {lines}"),
            (None, _) => Ok(()),
        }
    }
}

impl Verdict {
    pub(crate) fn of<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> Self {
        match findings.into_iter().map(|finding| finding.weight).max() {
            None | Some(Weight::Advice) => Self::Works,
            Some(Weight::Unknown) => Self::Unknown,
            Some(Weight::Change | Weight::Stay) => Self::Broken,
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Works => "it works",
            Self::Unknown => "it CANNOT BE KNOWN from here",
            Self::Broken => "it DOES NOT WORK",
        })
    }
}
