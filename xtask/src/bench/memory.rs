//! The memory of all of Bookend's processes, with 50 pods that have two identities and a secret.

use std::fmt::Display;
use std::fs;

use anyhow::{Context, Result};
use testkit::api::Namespace;
use testkit::daemon::{Daemon, Gate};
use testkit::pod::{Template, idle};
use testkit::{in_parallel, pause, vault};

const PODS: usize = 50;
/// By then, each process has given its free memory back.
pub(super) const SETTLE_SECONDS: f64 = 35.0;

/// In MB. A page that several processes share counts for each in part, so these add up.
fn proportional_size(pid: impl Display) -> Result<f64> {
    let totals = fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?;
    let line = totals.lines().find_map(|line| line.strip_prefix("Pss:"));
    let number = line.context("no Pss")?.trim_end_matches("kB").trim();
    Ok(number.parse::<f64>()? * 1024.0 / 1e6)
}

pub(super) fn total_size<P: Display>(pids: impl IntoIterator<Item = P>) -> Result<f64> {
    pids.into_iter().map(proportional_size).sum()
}

pub(super) fn run(team: &Namespace, daemon: &Daemon, gate: &Gate) -> Result<()> {
    let template = Template::new([idle("app")])
        .azure()
        .account("app")
        .vault(&[vault::PASSWORD_FILE]);
    in_parallel(4, 0..PODS, |number| {
        team.pod(&format!("n{number}"), &template)
            .reaches("app", "running")
    });
    pause(SETTLE_SECONDS);
    let of_core = proportional_size(daemon.pid())?;
    let of_worker = proportional_size(daemon.worker().context("there is no worker")?)?;
    let of_gate = total_size(gate.pair())?;
    let all = of_core + of_worker + of_gate;
    println!(
        "Proportional set size with {PODS} pods, MB: the core {of_core:.1}, the worker {of_worker:.1}, \
         the gate and its supervisor {of_gate:.1}; in all {all:.1}"
    );
    Ok(())
}
