//! What `self-test` has found. The JSON is part of the interface.

use std::fmt;

use serde::Serialize;

#[derive(Serialize)]
pub(crate) struct Report {
    pub(super) kinds: Vec<KindReport>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct KindReport {
    pub kind: String,
    pub nodes: usize,
    /// It is absent if none of them has a daemon.
    pub tried_on: Option<String>,
    pub features: Vec<Feature>,
}

#[derive(Serialize)]
pub(super) struct Feature {
    pub feature: String,
    #[serde(flatten)]
    pub outcome: Outcome,
}

#[derive(Debug, PartialEq, Serialize)]
#[serde(tag = "result", content = "detail", rename_all = "camelCase")]
pub(super) enum Outcome {
    Worked,
    Failed(String),
    /// It was tried, and that has shown nothing.
    Unknown(String),
    NotTried(String),
}

impl Report {
    pub(crate) fn has_passed(&self) -> bool {
        let mut features = self.kinds.iter().flat_map(|kind| &kind.features);
        let is_sound =
            |one: &Feature| matches!(one.outcome, Outcome::Worked | Outcome::NotTried(_));
        features.all(is_sound)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for kind in &self.kinds {
            writeln!(f, "{}", kind.kind)?;
            if let Some(node) = &kind.tried_on {
                writeln!(f, "Tried on {node}, 1 of {}:", kind.nodes)?;
            }
            for Feature { feature, outcome } in &kind.features {
                match outcome {
                    Outcome::Worked => writeln!(f, "  worked     {feature}")?,
                    Outcome::Failed(why) => writeln!(f, "  FAILED     {feature}: {why}")?,
                    Outcome::Unknown(why) => writeln!(f, "  UNKNOWN    {feature}: {why}")?,
                    Outcome::NotTried(why) => writeln!(f, "  not tried  {feature}: {why}")?,
                }
            }
            writeln!(f)?;
        }
        writeln!(
            f,
            "No cloud was called, so this does not show that one trusts the cluster's tokens."
        )
    }
}
