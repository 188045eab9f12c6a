//! What `explain` finds, as JSON and as text.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::manifests::Unchecked;
use super::verdict::{Finding, Proof, Verdict, Weight};
use crate::model::object::ObjectName;

/// Its JSON is part of the interface.
#[derive(Serialize)]
pub(crate) struct Report {
    pub workloads: Vec<Explained>,
    pub notes: Vec<String>,
    pub unchecked: Vec<Unchecked>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Explained {
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub source: String,
    pub service_account: String,
    pub verdict: Verdict,
    /// Whether Bookend would do anything for it, or a webhook does.
    pub uses_bookend: bool,
    /// Why its containers would not start. Empty if they would.
    pub refused: Vec<String>,
    pub stops_sidecars: bool,
    pub sidecars: String,
    pub containers: Vec<Role>,
    pub warnings: Vec<String>,
    /// Set where the pod or the configuration asks for a wait for the sidecars.
    pub start: Option<Start>,
    /// Set where the pod or the configuration asks for the sidecars to be kept alive.
    pub keep_alive: Option<KeptAlive>,
    pub stops: Vec<Stop>,
    /// The providers whose webhooks have served it. It is judged as if they were gone.
    pub served_by: Vec<String>,
    pub findings: Vec<Finding>,
    /// What it would prove by getting all that its plans give it.
    #[serde(skip)]
    pub delivery: Proof,
    /// Objects that it needs, and that were not at hand.
    #[serde(serialize_with = "as_texts")]
    pub unread: Vec<ObjectName>,
}

fn as_texts<S: serde::Serializer>(names: &[ObjectName], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(names.iter().map(ObjectName::to_string))
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Stop {
    pub container: String,
    pub order: u8,
    pub delay_seconds: f64,
    pub timeout_seconds: f64,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Start {
    /// `hook`, `refusal` or `none`.
    pub held_by: &'static str,
    pub reason: String,
    /// The main containers that wait.
    pub holds: Vec<String>,
    pub timeout_seconds: Option<f64>,
    /// What makes each sidecar ready, by its name.
    pub ready_when: BTreeMap<String, String>,
}

#[derive(Default, Serialize)]
pub(crate) struct KeptAlive {
    pub reason: String,
    /// What each sidecar that has the init gets, by its name.
    pub sidecars: BTreeMap<String, String>,
}

#[derive(Clone, Serialize)]
pub struct Role {
    pub name: String,
    /// `main`, `sidecar`, `ignored`, `init` or `native sidecar`.
    pub role: String,
    pub reason: String,
    pub identity: Vec<Gets>,
}

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Gets {
    pub provider: &'static str,
    pub injected: bool,
    pub reason: String,
    pub env: BTreeMap<String, String>,
    pub mounts: Vec<String>,
    pub files: Vec<String>,
    pub audience: Option<String>,
    pub metadata_endpoint: Option<String>,
}

impl Report {
    pub(crate) fn refuses(&self) -> bool {
        self.workloads
            .iter()
            .any(|workload| !workload.refused.is_empty())
    }

    pub(crate) fn has_to_keep_a_webhook(&self) -> bool {
        let mut findings = self
            .workloads
            .iter()
            .flat_map(|workload| &workload.findings);
        findings.any(|finding| finding.weight == Weight::Stay)
    }

    pub(crate) fn count(&self, verdict: Verdict) -> usize {
        self.workloads
            .iter()
            .filter(|workload| workload.verdict == verdict)
            .count()
    }

    /// The objects and the workloads that were not checked, or only in part.
    pub(crate) fn count_unchecked(&self) -> usize {
        let partly = self
            .workloads
            .iter()
            .filter(|workload| !workload.unread.is_empty());
        self.unchecked.len() + partly.count()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for workload in &self.workloads {
            writeln!(f, "{workload}")?;
        }
        for note in &self.notes {
            writeln!(f, "note: {note}")?;
        }
        for Unchecked { kind, source, why } in &self.unchecked {
            writeln!(f, "NOT CHECKED: {kind} ({source}): {why}")?;
        }
        let all = self.workloads.len();
        let refused = self
            .workloads
            .iter()
            .filter(|workload| !workload.refused.is_empty());
        writeln!(f, "{} of {all} workloads would be refused", refused.count())?;
        let [work, broken, unknown] =
            [Verdict::Works, Verdict::Broken, Verdict::Unknown].map(|verdict| self.count(verdict));
        writeln!(
            f,
            "Verdicts: {work} work, {broken} do not, and {unknown} cannot be known from here"
        )
    }
}

impl fmt::Display for Explained {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            kind,
            namespace,
            name,
            source,
            ..
        } = self;
        writeln!(f, "{kind} {namespace}/{name} ({source})")?;
        if !self.served_by.is_empty() {
            writeln!(
                f,
                "  as if the webhook were gone, for {}",
                self.served_by.join(", ")
            )?;
        }
        for object in &self.unread {
            writeln!(
                f,
                "  NOT CHECKED: what it reads from {object}, which is not in these files"
            )?;
        }
        for why in &self.refused {
            writeln!(f, "  REFUSED: {why}")?;
        }
        for Role {
            name,
            role,
            reason,
            identity,
        } in &self.containers
        {
            writeln!(f, "  {name}: {role} ({reason})")?;
            for gets in identity {
                write_gets(f, gets)?;
            }
        }
        if let Some(start) = &self.start {
            writeln!(f, "  start: {}", start.reason)?;
            for (sidecar, criterion) in &start.ready_when {
                writeln!(f, "    {sidecar} is ready when {criterion}")?;
            }
        }
        if let Some(kept) = &self.keep_alive {
            writeln!(f, "  kept alive: {}", kept.reason)?;
            for (sidecar, what) in &kept.sidecars {
                writeln!(f, "    {sidecar} {what}")?;
            }
        }
        writeln!(f, "  sidecars: {}", self.sidecars)?;
        for stop in &self.stops {
            writeln!(
                f,
                "    {}: order {}, delay {}s, timeout {}s",
                stop.container, stop.order, stop.delay_seconds, stop.timeout_seconds
            )?;
        }
        for warning in &self.warnings {
            writeln!(f, "  warning: {warning}")?;
        }
        let unknowns = self
            .findings
            .iter()
            .filter(|finding| finding.weight == Weight::Unknown);
        for finding in unknowns.filter(|finding| !self.warnings.contains(&finding.to_string())) {
            writeln!(f, "  unknown: {finding}")?;
        }
        writeln!(f, "  verdict: {}", self.verdict)
    }
}

fn write_gets(f: &mut fmt::Formatter<'_>, gets: &Gets) -> fmt::Result {
    let answer = if gets.injected { "yes" } else { "no" };
    writeln!(f, "    {}: {answer} ({})", gets.provider, gets.reason)?;
    for (name, value) in &gets.env {
        writeln!(f, "      {name}={value}")?;
    }
    for path in &gets.mounts {
        writeln!(f, "      mount {path}")?;
    }
    for path in &gets.files {
        writeln!(f, "      file {path}")?;
    }
    if let Some(audience) = &gets.audience {
        writeln!(f, "      token for {audience:?}")?;
    }
    if let Some(address) = &gets.metadata_endpoint {
        writeln!(f, "      endpoint at {address}")?;
    }
    Ok(())
}
