//! The whole cluster on one screen: the totals, and then only what needs attention.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

/// Of each kind of problem. The JSON has them all.
const EXAMPLES: usize = 3;

/// Numbers of nodes, by something that they have.
type Counts = BTreeMap<String, usize>;

/// Its JSON is part of the interface.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Summary {
    pub nodes: usize,
    pub answered: usize,
    /// Windows, Fargate and virtual nodes.
    pub unservable: usize,
    pub versions: Counts,
    pub modes: Counts,
    pub gates: Counts,
    pub gate_versions: Counts,
    /// The nodes that the off switch's DaemonSet has reached, while there is one.
    pub switched_off: Option<usize>,
    pub with_newest_config: Option<usize>,
    pub pods: Option<usize>,
    pub served_pods: Option<usize>,
    /// Those that would get an identity or secrets, if their namespaces were enforced.
    pub observed_pods: Option<usize>,
    /// The numbers of pods in which Bookend would act but for `observe` mode, by the action.
    pub would: Counts,
    /// The numbers of observed identities and secret stores, by the result of their rehearsal, or `none`.
    pub rehearsals: Counts,
    /// The observed workloads whose verdict cannot be known from here.
    pub unknown_workloads: Option<usize>,
    /// The patterns of the namespaces that are enforced on a node that observes.
    pub enforced: Counts,
    pub passed_checks: Option<usize>,
    /// What `doctor` does not know to work.
    pub warnings: Counts,
    /// By their kind.
    problems: BTreeMap<String, Vec<Problem>>,
}

#[derive(Eq, Ord, PartialEq, PartialOrd, Serialize)]
struct Problem {
    node: String,
    detail: String,
}

fn listed(counts: &Counts) -> String {
    let each = counts
        .iter()
        .map(|(what, nodes)| format!("{what} on {nodes}"));
    each.collect::<Vec<_>>().join(", ")
}

impl Summary {
    pub(super) fn add(&mut self, kind: &str, node: &str, detail: String) {
        let node = node.into();
        self.problems
            .entry(kind.into())
            .or_default()
            .push(Problem { node, detail });
    }

    /// Adds what shows only when every node has answered.
    pub(super) fn finish(&mut self) {
        if self.versions.len() > 1 {
            self.add("Mixed versions", "cluster", listed(&self.versions));
        }
        self.problems
            .values_mut()
            .for_each(|problems| problems.sort());
    }

    pub(crate) fn is_well(&self) -> bool {
        self.problems.is_empty()
    }

    fn has_unknowns(&self) -> bool {
        let is_open = self.rehearsals.keys().any(|result| result != "passed");
        is_open || self.unknown_workloads > Some(0) || !self.warnings.is_empty()
    }

    fn write_observed(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut actions = self
            .would
            .iter()
            .map(|(action, pods)| format!("{} in {pods}", action.replace('_', " ")));
        if let Some(first) = actions.next() {
            let others: String = actions.map(|action| format!(", {action}")).collect();
            writeln!(f, "Observed: Bookend would {first} pods{others}")?;
        }
        let tried = self
            .rehearsals
            .iter()
            .filter(|(result, _)| *result != "none");
        let tried = Vec::from_iter(tried.map(|(result, count)| format!("{count} {result}")));
        if !tried.is_empty() {
            writeln!(f, "Tried:    {}", tried.join(", "))?;
        }
        if let Some(count) = self.rehearsals.get("none") {
            writeln!(
                f,
                "Unknown:  {count} identities or secret stores have not been tried; `rehearse: true` does that"
            )?;
        }
        if let Some(count @ 1..) = self.unknown_workloads {
            writeln!(
                f,
                "Unknown:  whether {count} observed workloads would work; `bookend check -A` says what would settle it"
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Nodes:    {}, of which {} answered",
            self.nodes, self.answered
        )?;
        match self.unservable {
            0 => writeln!(f)?,
            count => writeln!(f, " and {count} cannot run Bookend")?,
        }
        for (title, counts) in [
            ("Version:", &self.versions),
            ("Mode:", &self.modes),
            ("Enforced:", &self.enforced),
            ("Gate:", &self.gates),
        ] {
            if !counts.is_empty() {
                writeln!(f, "{title:<9} {}", listed(counts))?;
            }
        }
        if !self.gate_versions.is_empty() {
            writeln!(f, "          version {}", listed(&self.gate_versions))?;
        }
        if let Some(nodes) = self.switched_off {
            writeln!(f, "Switch:   the gate is switched off on {nodes}")?;
        }
        if let Some(nodes) = self.with_newest_config {
            writeln!(f, "Config:   the newest on {nodes}")?;
        }
        if let Some((pods, served)) = self.pods.zip(self.served_pods) {
            writeln!(
                f,
                "Pods:     {pods}, of which {served} get an identity or secrets"
            )?;
        }
        self.write_observed(f)?;
        if let Some(passed) = self.passed_checks {
            writeln!(f, "Checks:   {passed} passed")?;
        }
        for (warning, nodes) in &self.warnings {
            writeln!(f, "Warning:  {warning} (on {nodes})")?;
        }
        writeln!(f)?;
        match (self.is_well(), self.has_unknowns()) {
            (true, false) => return writeln!(f, "Nothing needs attention."),
            (true, true) => return writeln!(f, "No fault shows, but not all is known."),
            (false, _) => {}
        }
        for (kind, problems) in &self.problems {
            let more = if problems.len() > EXAMPLES {
                " (-o json lists all)"
            } else {
                ""
            };
            writeln!(f, "{kind}: {}{more}", problems.len())?;
            for Problem { node, detail } in problems.iter().take(EXAMPLES) {
                writeln!(f, "  {node}  {detail}")?;
            }
        }
        Ok(())
    }
}
