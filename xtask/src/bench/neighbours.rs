//! How long an ordinary Job takes beside ten pods that each press on another limit, and beside ten idle ones.

use std::time::Instant;

use anyhow::{Result, ensure};
use testkit::api::{Namespace, Pod};
use testkit::daemon::{self, Daemon};
use testkit::pod::{Template, idle, sidecar};

use super::processor;
use super::rounds::{self, TO_COMPLETE};
use super::statistics::{interval, mean};
use crate::neighbours::{beside_pressing, start_all};

/// Idle and pressing neighbours take turns this often, so that a drift of the machine falls on both.
const TURNS: usize = 2;

/// The seconds that each Job took.
fn time_jobs(team: &Namespace, daemon: &Daemon, samples: usize, beside: &str) -> Result<Vec<f64>> {
    let job = Template::new([
        sidecar("main", "--run 2000"),
        sidecar("side", "--on exit:2"),
    ]);
    let job = job.bookend("sidecars", "side").azure().account("app");
    let check = |_: &str, pod: &Pod| {
        let is_served = daemon::lines(pod, "injected").len() >= 2;
        ensure!(is_served, "{} started bare", pod.name);
        Ok(Vec::new())
    };
    let began = Instant::now();
    let used_before = (processor::by_daemon(daemon)?, processor::by_machine()?);
    let mut found = rounds::run(
        team,
        samples,
        &[("ordinary", job)],
        2.0 * rounds::GAP,
        check,
    )?;
    let seconds = began.elapsed().as_secs_f64();
    let by_bookend = (processor::by_daemon(daemon)? - used_before.0) / seconds;
    let by_machine = (processor::by_machine()? - used_before.1) / seconds;
    println!(
        "Cores in use beside {beside} pods: {by_bookend:.2} by Bookend, {by_machine:.2} in all"
    );
    Ok(found.remove(&("ordinary", TO_COMPLETE)).unwrap_or_default())
}

pub(super) fn run(team: &Namespace, daemon: &Daemon, samples: usize) -> Result<()> {
    let neighbours = node_tests::team("neighbours");
    let samples = samples.div_ceil(TURNS);
    let mut beside_idle = Vec::new();
    let mut beside_bad = Vec::new();
    for _ in 0..TURNS {
        start_all(
            &neighbours,
            std::array::from_fn(|_| Template::new([idle("app")])),
        );
        beside_idle.extend(time_jobs(team, daemon, samples, "idle")?);
        neighbours.clear();
        let measure = || time_jobs(team, daemon, samples, "pressing");
        beside_bad.extend(beside_pressing(&neighbours, measure)?);
        neighbours.clear();
    }
    let metrics = daemon::metrics();
    let reached = metrics
        .lines()
        .filter(|line| line.starts_with("bookend_budget_reached"));
    reached.for_each(|line| println!("{line}"));
    let each = |set: &[f64]| interval([set], |[set]| mean(set));
    let ratio = interval([&beside_bad, &beside_idle], |[bad, idle]| {
        mean(bad) / mean(idle)
    });
    println!(
        "{TO_COMPLETE}, s (n={}): beside pressing pods {}, beside idle ones {}, ratio {ratio}",
        beside_bad.len(),
        each(&beside_bad),
        each(&beside_idle)
    );
    Ok(())
}
