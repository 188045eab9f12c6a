//! `check`'s report, for a ticket or a pull request.

use std::fmt;

use serde::Serialize;

use super::report::{Report, Totals};

#[derive(Serialize)]
pub(crate) struct Markdown<'a>(pub &'a Report);

/// A pod's author writes a part of each text, so none of it may become a link, a mention or HTML.
fn escaped(text: &str) -> String {
    let escape = |character: char| match character {
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '&' | '|' | '~' | '$' | '@' | '#' => {
            format!("\\{character}")
        }
        '\n' | '\r' => " ".into(),
        _ => character.into(),
    };
    text.chars().map(escape).collect()
}

fn write_row(f: &mut fmt::Formatter<'_>, name: &str, totals: &Totals) -> fmt::Result {
    let counts = totals.rows().map(|(count, _)| count.to_string());
    writeln!(f, "| {name} | {} |", counts.join(" | "))
}

impl fmt::Display for Markdown<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let report = self.0;
        writeln!(f, "# What changes with Bookend\n")?;
        let titles = report.totals.rows().map(|(_, words)| words);
        writeln!(
            f,
            "| Workloads in | {} |\n|{}",
            titles.join(" | "),
            "---|".repeat(titles.len() + 1)
        )?;
        for (namespace, totals) in &report.namespaces {
            write_row(f, namespace, totals)?;
        }
        write_row(f, "**all**", &report.totals)?;
        for note in &report.notes {
            writeln!(f, "\nNote: {}", escaped(note))?;
        }
        let for_platform = report.for_platform();
        if !for_platform.is_empty() {
            writeln!(f, "\n## For the platform\n")?;
        }
        for (finding, workloads) in for_platform {
            writeln!(
                f,
                "- {}\n  - {}",
                escaped(&finding),
                escaped(&workloads.join(", "))
            )?;
        }
        for (namespace, workloads) in report.by_namespace() {
            writeln!(f, "\n## Namespace {namespace}")?;
            for workload in workloads {
                let name = escaped(&format!("{} {}", workload.kind, workload.name));
                writeln!(f, "\n### {name}: {}\n", workload.verdict_in_words())?;
                workload
                    .lines()
                    .iter()
                    .try_for_each(|line| writeln!(f, "- {}", escaped(line)))?;
            }
        }
        if !report.hanging.is_empty() {
            writeln!(f, "\n## Hanging on a sidecar now\n")?;
        }
        report
            .hanging
            .iter()
            .try_for_each(|hanging| writeln!(f, "- {}", escaped(&hanging.to_string())))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_pods_text_stays_text() {
        assert_eq!(super::escaped("[a](b)\n<i>@all"), r"\[a\](b) \<i\>\@all");
    }
}
