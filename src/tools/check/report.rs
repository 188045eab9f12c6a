//! What `check` finds, as JSON and as text.

use std::fmt;

use serde::Serialize;

use crate::tools::explain::report::{Finding, Weight};

/// Its JSON is part of the interface.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Report {
    pub totals: Totals,
    pub causes: Vec<Cause>,
    pub workloads: Vec<Checked>,
    pub hanging: Vec<Hanging>,
    pub given_back: GivenBack,
    pub notes: Vec<String>,
}

#[derive(Default, Serialize)]
pub(crate) struct Totals {
    pub pods: usize,
    /// These three count workloads, by their verdicts.
    pub unchanged: usize,
    pub change: usize,
    pub stay: usize,
}

#[derive(Serialize)]
pub(crate) struct Cause {
    pub weight: Weight,
    pub cause: String,
    pub workloads: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Outlook {
    Unchanged,
    Change,
    Stay,
}

#[derive(Serialize)]
pub(crate) struct Checked {
    pub namespace: String,
    pub kind: String,
    pub name: String,
    pub verdict: Outlook,
    pub pods: usize,
    pub providers: Vec<String>,
    pub findings: Vec<Finding>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Hanging {
    pub namespace: String,
    pub kind: String,
    pub name: String,
    pub pod: String,
    pub since: String,
    pub sidecars: Vec<String>,
    pub bookend_ends_it: bool,
}

/// The agents and proxies of the pods that can move, and their requests.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct GivenBack {
    pub containers: usize,
    pub millicores: u64,
    pub memory_bytes: u64,
}

impl Totals {
    pub(super) fn add(&mut self, workload: &Checked) {
        self.pods += workload.pods;
        match workload.verdict {
            Outlook::Unchanged => self.unchanged += 1,
            Outlook::Change => self.change += 1,
            Outlook::Stay => self.stay += 1,
        }
    }
}

impl Report {
    pub(crate) fn all_can_move(&self) -> bool {
        self.totals.change + self.totals.stay == 0
    }
}

/// The summary comes last, where a terminal leaves it in view.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for workload in self
            .workloads
            .iter()
            .filter(|workload| !workload.findings.is_empty())
        {
            writeln!(f, "{workload}")?;
        }
        if !self.hanging.is_empty() {
            writeln!(f, "Hanging on a sidecar now:")?;
            self.hanging
                .iter()
                .try_for_each(|hanging| writeln!(f, "  {hanging}"))?;
            writeln!(f)?;
        }
        if !self.causes.is_empty() {
            writeln!(f, "Workloads by cause:")?;
            for Cause {
                weight,
                cause,
                workloads,
            } in &self.causes
            {
                let weight = format!("{weight:?}").to_lowercase();
                writeln!(f, "{workloads:>6}  {weight:<6}  {cause}")?;
            }
            writeln!(f)?;
        }
        for note in &self.notes {
            writeln!(f, "note: {note}")?;
        }
        let Totals {
            pods,
            unchanged,
            change,
            stay,
        } = self.totals;
        writeln!(
            f,
            "Workloads: {}, with {pods} running pods",
            self.workloads.len()
        )?;
        writeln!(f, "{unchanged:>6}  move unchanged")?;
        writeln!(f, "{change:>6}  need a change")?;
        writeln!(f, "{stay:>6}  have to stay with their webhook")?;
        let GivenBack {
            containers,
            millicores,
            memory_bytes,
        } = self.given_back;
        writeln!(
            f,
            "Agents and proxies that would go: {containers}, which request {millicores}m of CPU and {}Mi of memory",
            memory_bytes >> 20
        )
    }
}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match self.verdict {
            Outlook::Unchanged => "moves unchanged",
            Outlook::Change => "NEEDS A CHANGE",
            Outlook::Stay => "HAS TO STAY with its webhook",
        };
        writeln!(
            f,
            "{} {}/{}: {verdict}",
            self.kind, self.namespace, self.name
        )?;
        for finding in &self.findings {
            writeln!(f, "  {}", finding.detail)?;
            if let Some(lines) = &finding.lines {
                writeln!(f, "    add to the pod's template: {lines}")?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Hanging {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            kind,
            namespace,
            name,
            since,
            ..
        } = self;
        let outlook = match self.bookend_ends_it {
            true => "Bookend would end it",
            false => "Bookend would not end it; see `bookend why`",
        };
        write!(
            f,
            "{kind} {namespace}/{name}, on {} since {since}: {outlook}",
            self.sidecars.join(", ")
        )
    }
}
