//! `explain`'s report, with only the fields that were released.

use std::fmt;

use serde::Serialize;

use crate::model::config::Config;
use crate::tools::explain::manifests::Manifests;
use crate::tools::explain::report::{self, Role};
use crate::tools::explain::verdict::Verdict;

#[derive(Serialize)]
pub struct Report {
    pub workloads: Vec<Explained>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explained {
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub source: String,
    pub service_account: String,
    pub refused: Vec<String>,
    pub stops_sidecars: bool,
    pub sidecars: String,
    pub containers: Vec<Role>,
    pub warnings: Vec<String>,
}

/// Makes the struct `$to` from the fields that both have, and `$more`.
macro_rules! copy {
    ($from:expr, $($to:ident)::+ { $($more:tt)* }) => {
        $($to)::+ {
            kind: $from.kind.clone(),
            namespace: $from.namespace.clone(),
            name: $from.name.clone(),
            source: $from.source.clone(),
            service_account: $from.service_account.clone(),
            refused: $from.refused.clone(),
            stops_sidecars: $from.stops_sidecars,
            sidecars: $from.sidecars.clone(),
            containers: $from.containers.clone(),
            warnings: $from.warnings.clone(),
            $($more)*
        }
    };
}

pub fn explain(manifests: &Manifests, config: Option<&Config>) -> Report {
    let report = crate::tools::explain::explain(manifests, config);
    let workloads = report.workloads.iter();
    Report {
        workloads: workloads.map(|new| copy!(new, Explained {})).collect(),
        notes: report.notes,
    }
}

impl Report {
    pub fn refuses(&self) -> bool {
        self.current().refuses()
    }

    fn current(&self) -> report::Report {
        let current = |old: &Explained| {
            copy!(
                old,
                report::Explained {
                    verdict: if old.refused.is_empty() {
                        Verdict::Unknown
                    } else {
                        Verdict::Broken
                    },
                    ..Default::default()
                }
            )
        };
        report::Report {
            workloads: self.workloads.iter().map(current).collect(),
            notes: self.notes.clone(),
            unchecked: Vec::new(),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.current().fmt(f)
    }
}
