//! What `doctor` finds on one node. The JSON is part of the interface.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The check that only a node passes whose user data has installed the gate.
pub(crate) const USER_DATA: &str = "user data";

#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct CheckResult {
    pub check: String,
    pub result: Grade,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Grade {
    Ok,
    /// Something is not known to work. It fails nothing.
    Warn,
    Fail,
}

impl fmt::Display for CheckResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let grade = match self.result {
            Grade::Ok => "ok",
            Grade::Warn => "WARN",
            Grade::Fail => "FAIL",
        };
        write!(f, "{grade:<5} {}: {}", self.check, self.detail)
    }
}

/// Version 0.1.0 prints only text, with no warnings.
pub(crate) fn from_first_release(report: &str) -> Vec<CheckResult> {
    let read = |line: &str| {
        let (result, rest) = match line.split_once(' ')? {
            ("ok", rest) => (Grade::Ok, rest),
            ("FAIL", rest) => (Grade::Fail, rest),
            _ => return None,
        };
        let (check, detail) = rest.trim().split_once(": ")?;
        Some(CheckResult {
            check: check.into(),
            result,
            detail: detail.into(),
        })
    };
    report.lines().filter_map(read).collect()
}
