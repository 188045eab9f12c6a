//! Finds in a node's logs what no test may let pass: a panic of Bookend's, a crash of containerd, and a lost NRI
//! connection. A test that causes one of the last two says so with a [`Disturbance`].

use std::fs::{self, File};
use std::io::Write;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use humantime::{format_rfc3339_nanos, parse_rfc3339};
use nix::sys::signal::Signal;
use nix::sys::wait::WaitStatus;
use serde_json::Value;

use super::FOLDER;

/// Each line is a kind, and the times of its beginning and its end.
const JOURNAL: &str = "disturbances.log";
/// On a busy machine, a cause and its line in a log can be this far apart.
const SLACK: Duration = Duration::from_secs(5);
const LOSES_NRI: &str = "loses-nri";
const MAY_CRASH: &str = "may-crash";
const CRASHED: &str = "crashed";
/// Go's exit code for a panic.
const PANIC: i32 = 2;

fn record(kind: &str, began: SystemTime) {
    let line = format!(
        "{kind} {} {}\n",
        format_rfc3339_nanos(began),
        format_rfc3339_nanos(SystemTime::now())
    );
    let path = Path::new(FOLDER).join(JOURNAL);
    let mut journal = File::options()
        .create(true)
        .append(true)
        .open(path)
        .unwrap();
    journal.write_all(line.as_bytes()).unwrap();
}

/// What a test does to the node on purpose, until this is dropped.
#[must_use]
pub struct Disturbance {
    kind: &'static str,
    began: SystemTime,
}

impl Disturbance {
    fn of(kind: &'static str) -> Self {
        let began = SystemTime::now();
        Self { kind, began }
    }

    pub fn loses_nri() -> Self {
        Self::of(LOSES_NRI)
    }

    pub fn may_crash_containerd() -> Self {
        Self::of(MAY_CRASH)
    }
}

impl Drop for Disturbance {
    fn drop(&mut self) {
        record(self.kind, self.began);
    }
}

/// The node's init calls this. However containerd ends, its plugins lose their connections.
pub(super) fn record_containerds_end(status: WaitStatus) {
    let now = SystemTime::now();
    record(LOSES_NRI, now);
    let has_crashed = match status {
        WaitStatus::Exited(_, code) => code == PANIC,
        WaitStatus::Signaled(_, signal, _) => ![Signal::SIGKILL, Signal::SIGTERM].contains(&signal),
        _ => false,
    };
    if has_crashed {
        record(CRASHED, now);
    }
}

fn periods(journal: &str, wanted: &str) -> Vec<RangeInclusive<SystemTime>> {
    let period = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [kind, began, ended] if kind == wanted => {
            Some(parse_rfc3339(began).ok()?..=parse_rfc3339(ended).ok()?)
        }
        _ => None,
    };
    journal.lines().filter_map(period).collect()
}

fn is_near(time: SystemTime, periods: &[RangeInclusive<SystemTime>]) -> bool {
    periods
        .iter()
        .any(|period| (*period.start() - SLACK..=*period.end() + SLACK).contains(&time))
}

fn find(journal: &str, daemon_log: &str, containerd_log: &str) -> Vec<String> {
    let mut found = Vec::new();
    let may_crash = periods(journal, MAY_CRASH);
    for crash in periods(journal, CRASHED) {
        if !is_near(*crash.start(), &may_crash) {
            let time = format_rfc3339_nanos(*crash.start());
            found.push(format!("containerd crashed at {time}"));
        }
    }
    let loses_nri = periods(journal, LOSES_NRI);
    let is_caused = |time: Option<&str>| {
        let time = time.and_then(|time| parse_rfc3339(time).ok());
        time.is_some_and(|time| is_near(time, &loses_nri))
    };
    for line in daemon_log.lines() {
        let entry: Value = serde_json::from_str(line).unwrap_or_default();
        // A release before 0.2.0 leaves a panic's message to the standard library.
        if entry["message"] == "panicked" || line.starts_with("thread '") {
            found.push(format!("Bookend panicked: {line}"));
        }
        if entry["was_connected"] == true && !is_caused(entry["timestamp"].as_str()) {
            found.push(format!("the daemon lost NRI: {line}"));
        }
    }
    // The gate has no log. A plugin that a test kills is closed too, but not for a deadline.
    for line in containerd_log.lines() {
        // In a guest, systemd runs containerd.
        if line.contains("Main process exited, code=exited, status=2") {
            found.push(format!("containerd crashed: {line}"));
        }
        let is_dropped = line.contains("closing plugin") && line.contains("deadline exceeded");
        if is_dropped && !is_caused(line.split('"').nth(1)) {
            found.push(format!("containerd dropped a plugin: {line}"));
        }
    }
    found
}

/// `folder` is the node's, from outside.
pub(super) fn check(folder: &Path) -> Result<()> {
    let read =
        |path: &Path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
    let daemon_logs = fs::read_dir(folder.join("log/bookend"))
        .into_iter()
        .flatten();
    let daemon_log: String = daemon_logs
        .flatten()
        .map(|file| read(&file.path()))
        .collect();
    let found = find(
        &read(&folder.join(JOURNAL)),
        &daemon_log,
        &read(&folder.join("containerd.log")),
    );
    ensure!(
        found.is_empty(),
        "no test accounts for this, in {}:\n{}",
        folder.display(),
        found.join("\n")
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_test_caused_is_excused_and_a_panic_never_is() {
        let crash = "crashed 2030-01-01T10:00:30Z 2030-01-01T10:00:30Z\n";
        let daemon_log = r#"{"timestamp": "2030-01-01T10:00:30.5Z", "was_connected": true}
{"timestamp": "2030-01-01T10:00:31Z", "was_connected": false}
{"timestamp": "2030-01-01T10:00:32Z", "message": "panicked"}"#;
        let containerd_log = r#"time="2030-01-01T10:00:30.123456789Z" msg="closing plugin 99-bookend-gate: context deadline exceeded""#;
        for (minute, want) in [("00", 1), ("01", 4)] {
            let period = format!("2030-01-01T10:{minute}:00Z 2030-01-01T10:{minute}:59Z");
            let journal = format!("{crash}{LOSES_NRI} {period}\n{MAY_CRASH} {period}\n");
            let found = find(&journal, daemon_log, containerd_log);
            assert_eq!(found.len(), want, "{found:?}");
        }
    }
}
