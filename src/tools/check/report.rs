//! What `check` finds, as JSON and as text.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use crate::tools::explain::verdict::{Finding, Owner, Weight};

/// Its JSON is part of the interface.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Report {
    pub totals: Totals,
    pub namespaces: BTreeMap<String, Totals>,
    pub causes: Vec<Cause>,
    pub workloads: Vec<Checked>,
    pub hanging: Vec<Hanging>,
    pub given_back: GivenBack,
    pub notes: Vec<String>,
}

#[derive(Default, Serialize)]
pub(crate) struct Totals {
    pub pods: usize,
    /// These four count workloads, by their verdicts.
    pub unchanged: usize,
    pub change: usize,
    pub stay: usize,
    pub unknown: usize,
    /// Those of `unchanged` that use nothing of Bookend's.
    pub unused: usize,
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
    Unknown,
    Change,
    Stay,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Checked {
    pub namespace: String,
    pub kind: String,
    pub name: String,
    pub verdict: Outlook,
    pub pods: usize,
    pub providers: Vec<String>,
    pub uses_bookend: bool,
    /// The containers that Bookend would stop, and those that it would hold.
    pub stops: Vec<String>,
    pub holds: Vec<String>,
    /// The providers whose webhooks serve it now.
    pub takes_over: Vec<String>,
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
        self.unused += usize::from(!workload.uses_bookend);
        match workload.verdict {
            Outlook::Unknown => self.unknown += 1,
            Outlook::Unchanged => self.unchanged += 1,
            Outlook::Change => self.change += 1,
            Outlook::Stay => self.stay += 1,
        }
    }

    /// Each count, with its words. Together they have every workload once.
    pub(super) fn rows(&self) -> [(usize, &'static str); 5] {
        [
            (self.unchanged - self.unused, "move unchanged"),
            (self.unknown, "cannot be known from here"),
            (self.change, "need a change"),
            (self.stay, "have to stay with their webhook"),
            (self.unused, "use nothing of Bookend's"),
        ]
    }
}

impl Report {
    pub(crate) fn all_can_move(&self) -> bool {
        self.totals.unknown + self.totals.change + self.totals.stay == 0
    }

    /// The workloads that have something to tell their teams, with their namespaces.
    pub(super) fn by_namespace(&self) -> impl Iterator<Item = (&str, Vec<&Checked>)> {
        let groups = self
            .workloads
            .chunk_by(|one, next| one.namespace == next.namespace);
        groups.filter_map(|group| {
            let users = Vec::from_iter(group.iter().filter(|workload| workload.uses_bookend));
            Some((users.first()?.namespace.as_str(), users))
        })
    }

    /// Each finding that only the platform can act on, with the workloads that have it.
    pub(super) fn for_platform(&self) -> BTreeMap<String, Vec<String>> {
        let mut work: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for workload in &self.workloads {
            for finding in workload
                .findings
                .iter()
                .filter(|finding| finding.owner == Owner::Platform)
            {
                let name = format!("{} {}/{}", workload.kind, workload.namespace, workload.name);
                work.entry(finding.to_string()).or_default().push(name);
            }
        }
        work
    }
}

impl Checked {
    pub(super) fn verdict_in_words(&self) -> &'static str {
        match self.verdict {
            Outlook::Unchanged => "moves unchanged",
            Outlook::Unknown => "CANNOT BE KNOWN from here",
            Outlook::Change => "NEEDS A CHANGE",
            Outlook::Stay => "HAS TO STAY with its webhook",
        }
    }

    /// What will be different, and then what its team has to do.
    pub(super) fn lines(&self) -> Vec<String> {
        let gives = Vec::from_iter(
            self.providers
                .iter()
                .filter(|name| !self.takes_over.contains(name))
                .cloned(),
        );
        let differences = [
            (
                "Bookend will stop, when the main containers have finished",
                &self.stops,
            ),
            (
                "Bookend will hold, until the sidecars are ready",
                &self.holds,
            ),
            ("Bookend takes over from the webhook of", &self.takes_over),
            ("Bookend gives it", &gives),
        ];
        let differences = differences.iter().filter(|(_, names)| !names.is_empty());
        let mut lines = Vec::from_iter(
            differences.map(|(what, names)| format!("{what}: {}", names.join(", "))),
        );
        lines.extend(self.findings.iter().map(|finding| match finding.owner {
            Owner::Team => finding.to_string(),
            Owner::Platform => format!("it waits for the platform: {}", finding.cause),
        }));
        lines
    }
}

/// The summary comes last, where a terminal leaves it in view.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (namespace, workloads) in self.by_namespace() {
            writeln!(f, "== Namespace {namespace}\n")?;
            workloads
                .iter()
                .try_for_each(|workload| writeln!(f, "{workload}"))?;
        }
        let for_platform = self.for_platform();
        if !for_platform.is_empty() {
            writeln!(f, "== For the platform\n")?;
        }
        for (finding, workloads) in for_platform {
            writeln!(f, "{finding}\n  for {}\n", workloads.join(", "))?;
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
                writeln!(f, "{workloads:>6}  {weight:<7}  {cause}")?;
            }
            writeln!(f)?;
        }
        for note in &self.notes {
            writeln!(f, "note: {note}")?;
        }
        writeln!(
            f,
            "Workloads: {}, with {} running pods",
            self.workloads.len(),
            self.totals.pods
        )?;
        for (count, words) in self.totals.rows() {
            writeln!(f, "{count:>6}  {words}")?;
        }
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
        writeln!(
            f,
            "{} {}/{}: {}",
            self.kind,
            self.namespace,
            self.name,
            self.verdict_in_words()
        )?;
        self.lines()
            .iter()
            .try_for_each(|line| writeln!(f, "  {line}"))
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
            false => "Bookend would not end it, and it may still be at work; see `bookend why`",
        };
        write!(
            f,
            "{kind} {namespace}/{name}, on {} since {since}: {outlook}",
            self.sidecars.join(", ")
        )
    }
}
