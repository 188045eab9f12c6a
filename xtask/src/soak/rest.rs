//! What the daemon holds when the Jobs have gone, and whether that has grown.

use std::collections::BTreeSet;
use std::fmt;
use std::fs;
use std::time::Instant;

use anyhow::{Result, ensure};
use nix::unistd::Pid;
use testkit::api::Namespace;
use testkit::daemon::{self, Daemon};
use testkit::node::Service;
use testkit::pod::{Template, idle};
use testkit::{WAIT_LIMIT, pause, status_field, until_true, vault};

use super::faults::restart_controllers;

const MOST_BYTES_PER_JOB: usize = 100;
/// Buffers and tables grow to the busiest moment that they have seen. So a shorter run is judged as if it had this many.
const FEWEST_JOBS: usize = 1000;
/// A run that measures fewer has no time to wait for idle connections, which are much of what the worker holds.
const FEWEST_JOBS_TO_JUDGE_WORKER: usize = 50;
/// The most that glibc caches for a thread, which counts as heap in use. The worker has no variables to switch that off.
const THREAD_CACHE_BYTES: usize = 240_000;

/// Every 90 s, hyper closes the connections that have been idle for 90 s. Any that were still open at the first
/// measurement would hide as much growth.
const IDLE_CONNECTION_SECONDS: f64 = 185.0;

const RESIDENT: &str = "resident";
/// Each of these labels has a few values that no pod chooses, and a value's series may first appear at any time.
const BOUNDED_LABELS: [&str; 2] = ["prepared=", "budget="];

/// A pod that needs the worker throughout. Without one, the worker would end at rest, and take any leak with it.
pub(super) struct Resident {
    _team: Namespace,
}

impl Resident {
    /// `jobs` is the number over which growth is measured.
    pub(super) fn start(jobs: usize) -> Option<Self> {
        if jobs < FEWEST_JOBS_TO_JUDGE_WORKER {
            return None;
        }
        let team = node_tests::team(RESIDENT);
        let template = Template::new([idle("app")])
            .account("app")
            .endpoint()
            .vault(&[vault::PASSWORD_FILE]);
        team.pod(RESIDENT, &template).reaches("app", "running");
        Some(Self { _team: team })
    }
}

/// What one process holds.
#[derive(Clone, Copy)]
struct Usage {
    pid: Pid,
    heap_bytes: usize,
    descriptors: usize,
    threads: usize,
}

impl Usage {
    fn measure(pid: Pid, heap_metric: &str) -> Self {
        let heap_bytes = daemon::metric(heap_metric, "") as usize;
        assert!(heap_bytes > 0, "the daemon does not tell {heap_metric}");
        Self {
            pid,
            heap_bytes,
            descriptors: daemon::open_files(pid).len(),
            threads: status_field(pid, "Threads:").parse().unwrap(),
        }
    }

    fn of_core(daemon: &Daemon) -> Self {
        Self::measure(daemon.pid(), "bookend_heap_bytes")
    }

    fn of_worker(daemon: &Daemon) -> Self {
        let pid = daemon.worker().expect("the resident pod has a worker");
        Self::measure(pid, "bookend_worker_heap_bytes")
    }

    /// A new process has lost whatever the earlier one leaked, so it proves nothing.
    fn is_within(&self, earlier: &Self, allowed_bytes: usize) -> bool {
        self.pid == earlier.pid
            && self.heap_bytes < earlier.heap_bytes + allowed_bytes
            && self.descriptors <= earlier.descriptors
            && self.threads <= earlier.threads
    }

    fn bytes_per_job(&self, earlier: &Self, jobs: usize) -> f64 {
        (self.heap_bytes as f64 - earlier.heap_bytes as f64) / jobs as f64
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "(process {}) has {} bytes of heap, {} descriptors and {} threads",
            self.pid, self.heap_bytes, self.descriptors, self.threads
        )
    }
}

pub(super) struct AtRest {
    core: Usage,
    /// Only beside a resident pod.
    worker: Option<Usage>,
    mounts: usize,
    series: BTreeSet<String>,
}

impl fmt::Display for AtRest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let series = self.series.len();
        write!(formatter, "{} mounts and {series} series", self.mounts)?;
        write!(formatter, "; the core {}", self.core)?;
        match &self.worker {
            Some(worker) => write!(formatter, "; the worker {worker}"),
            None => Ok(()),
        }
    }
}

/// The name and labels of each series in `metrics`, unless a bounded label or the resident pod explains it.
fn series(metrics: &str) -> BTreeSet<String> {
    let resident = format!(r#"namespace="{RESIDENT}""#);
    metrics
        .lines()
        .filter(|line| !line.starts_with('#'))
        .filter(|line| !line.contains(&resident))
        .filter(|line| !BOUNDED_LABELS.iter().any(|label| line.contains(label)))
        .filter_map(|line| line.rsplit_once(' '))
        .map(|(series, _value)| series.to_owned())
        .collect()
}

fn wait_for_jobs_to_go(resident_pods: usize) {
    until_true("the daemon to forget the Jobs' pods", || {
        let known = daemon::status()["pods"].as_array().map(Vec::len);
        let stored = fs::read_dir("/run/bookend/v1").ok().map(Iterator::count);
        known == Some(resident_pods) && stored == Some(resident_pods)
    });
    until_true("the namespaces' series to go", || {
        let series = series(&daemon::metrics());
        !series.iter().any(|series| series.contains("namespace="))
    });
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
    pub(super) fn wait(daemon: &Daemon, resident: Option<&Resident>) -> Self {
        wait_for_jobs_to_go(resident.iter().count());
        if resident.is_some() {
            pause(IDLE_CONNECTION_SECONDS);
        }
        let mut at_rest = Self::measure(daemon, resident);
        renew_connections(daemon);
        at_rest.core.heap_bytes = Usage::of_core(daemon).heap_bytes;
        at_rest
    }

    fn measure(daemon: &Daemon, resident: Option<&Resident>) -> Self {
        let mounts = fs::read_to_string(format!("/proc/{}/mountinfo", daemon.pid())).unwrap();
        Self {
            core: Usage::of_core(daemon),
            worker: resident.map(|_| Usage::of_worker(daemon)),
            mounts: mounts.matches(" /run/bookend/").count(),
            series: series(&daemon::metrics()),
        }
    }

    fn is_within(&self, earlier: &Self, jobs: usize) -> bool {
        let allowed_bytes = MOST_BYTES_PER_JOB * jobs.max(FEWEST_JOBS);
        let is_worker_within = |(late, early): (Usage, Usage)| {
            late.is_within(&early, allowed_bytes + THREAD_CACHE_BYTES * early.threads)
        };
        self.core.is_within(&earlier.core, allowed_bytes)
            && self.worker.zip(earlier.worker).is_none_or(is_worker_within)
            && self.mounts <= earlier.mounts
            && self.series.is_subset(&earlier.series)
    }

    /// Idle connections and threads end in their own time, so this waits for them.
    pub(super) fn ensure_no_growth(
        &self,
        daemon: &Daemon,
        resident: Option<&Resident>,
        jobs: usize,
    ) -> Result<()> {
        let mut late = Self::wait(daemon, resident);
        let began = Instant::now();
        while !late.is_within(self, jobs) && began.elapsed() < WAIT_LIMIT {
            pause(2.0);
            late = Self::measure(daemon, resident);
        }
        println!("at rest {jobs} Jobs later: {late}");
        let growth = late.core.bytes_per_job(&self.core, jobs);
        println!("the core's heap has grown by {growth:+.0} bytes a Job");
        if let Some((late, early)) = late.worker.zip(self.worker) {
            let growth = late.bytes_per_job(&early, jobs);
            println!("the worker's heap has grown by {growth:+.0} bytes a Job");
        }
        let new_series = Vec::from_iter(late.series.difference(&self.series));
        ensure!(
            new_series.is_empty(),
            "the daemon has new series: {new_series:?}"
        );
        ensure!(
            late.is_within(self, jobs),
            "the daemon has grown, or has replaced its worker"
        );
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
bookend_failures_total{namespace="resident",provider="vault"} 1
bookend_failures_total{namespace="gone",provider="aws"} 1"#,
        );
        assert_eq!(
            Vec::from_iter(late.difference(&early)),
            [r#"bookend_failures_total{namespace="gone",provider="aws"}"#]
        );
    }

    fn with_worker(change: impl FnOnce(&mut Usage)) -> AtRest {
        let core = Usage {
            pid: Pid::from_raw(10),
            heap_bytes: 1_000_000,
            descriptors: 20,
            threads: 3,
        };
        let mut worker = core;
        change(&mut worker);
        AtRest {
            core,
            worker: Some(worker),
            mounts: 1,
            series: BTreeSet::new(),
        }
    }

    #[test]
    fn a_worker_that_leaks_or_was_replaced_fails_the_soak() {
        let early = with_worker(|_| {});
        let passes = |change: fn(&mut Usage)| with_worker(change).is_within(&early, 1350);
        assert!(passes(|worker| worker.heap_bytes += THREAD_CACHE_BYTES));
        assert!(!passes(|worker| worker.heap_bytes += 1350 * 1000));
        assert!(!passes(|worker| worker.descriptors += 1));
        assert!(!passes(|worker| worker.threads += 1));
        assert!(!passes(|worker| worker.pid = Pid::from_raw(11)));
    }
}
