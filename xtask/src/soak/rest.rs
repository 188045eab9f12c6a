//! What the daemon holds when it has no pod, and whether that has grown.

use std::collections::BTreeSet;
use std::fmt;
use std::fs;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;
use testkit::daemon::{self, Daemon};
use testkit::node::Service;
use testkit::{WAIT_LIMIT, pause, status_field, until_true};

use super::faults::restart_controllers;

const MOST_BYTES_PER_JOB: usize = 100;
/// Buffers and tables grow to the busiest moment that they have seen. So a shorter run is judged as if it had this many.
const FEWEST_JOBS: usize = 1000;

/// What is left over at the first measurement would hide as much growth.
const IDLE_CONNECTION_SECONDS: f64 = 95.0;

/// Each of these labels has a few values that no pod chooses, and a value's series may first appear at any time.
const BOUNDED_LABELS: [&str; 2] = ["prepared=", "budget="];

pub(super) struct AtRest {
    heap_bytes: usize,
    descriptors: usize,
    threads: usize,
    mounts: usize,
    series: BTreeSet<String>,
}

impl fmt::Display for AtRest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "{} bytes of heap, {} descriptors, {} threads, {} mounts and {} series",
            self.heap_bytes,
            self.descriptors,
            self.threads,
            self.mounts,
            self.series.len()
        )
    }
}

/// The name and labels of each series in `metrics`, unless a bounded label explains it.
fn series(metrics: &str) -> BTreeSet<String> {
    metrics
        .lines()
        .filter(|line| !line.starts_with('#'))
        .filter(|line| !BOUNDED_LABELS.iter().any(|label| line.contains(label)))
        .filter_map(|line| line.rsplit_once(' '))
        .map(|(series, _value)| series.to_owned())
        .collect()
}

fn heap_bytes() -> usize {
    daemon::metric("bookend_heap_bytes", "") as usize
}

/// An HTTP/2 connection keeps tables for the most calls that it has had at once, which can come to 150 kB. The faults
/// leave it to chance how busy the present ones have been, so the heap is always measured with new ones.
fn renew_connections(daemon: &Daemon) {
    for (service, link) in [("kube-apiserver", "apiServer"), ("containerd", "nri")] {
        let is_up = || daemon.status()[link]["ok"] == true;
        Service(service).stop();
        until_true("the daemon to miss it", || !is_up());
        Service(service).start("");
        until_true("the daemon to connect again", is_up);
    }
    restart_controllers();
}

impl AtRest {
    /// `jobs` is the number over which growth is measured.
    pub(super) fn wait(daemon: &Daemon, jobs: usize) -> Self {
        until_true("the state folder to be empty", || {
            daemon::status()["pods"] == json!([])
                && fs::read_dir("/run/bookend/v1").is_ok_and(|pods| pods.count() == 0)
        });
        until_true("the namespaces' series to go", || {
            !daemon::metrics().contains("namespace=")
        });
        if jobs >= FEWEST_JOBS {
            pause(IDLE_CONNECTION_SECONDS);
        }
        let at_rest = Self::measure(daemon);
        renew_connections(daemon);
        Self {
            heap_bytes: heap_bytes(),
            ..at_rest
        }
    }

    fn measure(daemon: &Daemon) -> Self {
        let pid = daemon.pid();
        let mounts = fs::read_to_string(format!("/proc/{pid}/mountinfo")).unwrap();
        Self {
            heap_bytes: heap_bytes(),
            descriptors: daemon::open_files(pid).len(),
            threads: status_field(pid, "Threads:").parse().unwrap(),
            mounts: mounts.matches(" /run/bookend/").count(),
            series: series(&daemon::metrics()),
        }
    }

    fn is_within(&self, earlier: &Self, jobs: usize) -> bool {
        self.heap_bytes < earlier.heap_bytes + MOST_BYTES_PER_JOB * jobs.max(FEWEST_JOBS)
            && self.descriptors <= earlier.descriptors
            && self.threads <= earlier.threads
            && self.mounts <= earlier.mounts
            && self.series.is_subset(&earlier.series)
    }

    /// Idle connections and threads end in their own time, so this waits for them.
    pub(super) fn ensure_no_growth(&self, daemon: &Daemon, jobs: usize) -> Result<()> {
        ensure!(
            self.heap_bytes > 0,
            "the daemon does not tell its heap's size"
        );
        let mut late = Self::wait(daemon, jobs);
        let began = Instant::now();
        while !late.is_within(self, jobs) && began.elapsed() < WAIT_LIMIT {
            pause(2.0);
            late = Self::measure(daemon);
        }
        let growth = (late.heap_bytes as f64 - self.heap_bytes as f64) / jobs as f64;
        println!("at rest {jobs} Jobs later: {late}, which is {growth:+.0} bytes a Job");
        let new_series = Vec::from_iter(late.series.difference(&self.series));
        ensure!(
            new_series.is_empty(),
            "the daemon has new series: {new_series:?}"
        );
        ensure!(late.is_within(self, jobs), "the daemon has grown");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_that_is_first_reached_late_is_no_growth_and_any_other_series_is() {
        let early = series("# HELP bookend_pods Pods\nbookend_pods 1\n");
        let late = series(
            r#"bookend_pods 0
bookend_budget_reached_total{budget="rendering time"} 1
bookend_failures_total{namespace="gone",provider="aws"} 1"#,
        );
        assert_eq!(
            Vec::from_iter(late.difference(&early)),
            [r#"bookend_failures_total{namespace="gone",provider="aws"}"#]
        );
    }
}
