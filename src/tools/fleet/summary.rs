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
    pub pods: Option<usize>,
    pub served_pods: Option<usize>,
    /// Those that would get an identity or secrets, if their namespaces were enforced.
    pub observed_pods: Option<usize>,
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
        if let Some((pods, served)) = self.pods.zip(self.served_pods) {
            writeln!(
                f,
                "Pods:     {pods}, of which {served} get an identity or secrets"
            )?;
        }
        if let Some(observed @ 1..) = self.observed_pods {
            writeln!(
                f,
                "Observed: {observed} more would, and no secret store has been tried for them"
            )?;
        }
        if let Some(passed) = self.passed_checks {
            writeln!(f, "Checks:   {passed} passed")?;
        }
        for (warning, nodes) in &self.warnings {
            writeln!(f, "Warning:  {warning} (on {nodes})")?;
        }
        writeln!(f)?;
        if self.is_well() {
            return writeln!(f, "Nothing needs attention.");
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
