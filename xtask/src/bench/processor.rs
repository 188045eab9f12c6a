//! How much processor time has been used, in seconds.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use nix::time::{clock_getcpuclockid, clock_gettime};
use testkit::daemon::Daemon;

const TICKS_A_SECOND: f64 = 100.0;

/// Adds up these columns of the first line of a file in `/proc`, counting from 0.
fn seconds_in(file: &str, columns: &[usize]) -> Result<f64> {
    let text = fs::read_to_string(file)?;
    let fields: Vec<_> = text.split_whitespace().collect();
    let ticks = columns.iter().map(|column| fields[*column].parse::<f64>());
    Ok(ticks.sum::<Result<f64, _>>()? / TICKS_A_SECOND)
}

/// By the core and the worker, and by the renderers that the core has waited for.
pub(crate) fn by_daemon(daemon: &Daemon) -> Result<f64> {
    const CUTIME_AND_CSTIME: [usize; 2] = [15, 16];
    let mut own = Duration::ZERO;
    for pid in daemon.processes() {
        own += Duration::from(clock_gettime(clock_getcpuclockid(pid)?)?);
    }
    let children = seconds_in(&format!("/proc/{}/stat", daemon.pid()), &CUTIME_AND_CSTIME)?;
    Ok(own.as_secs_f64() + children)
}

/// By everything on the machine, on all its cores.
pub(crate) fn by_machine() -> Result<f64> {
    const USER_NICE_SYSTEM_IRQ_AND_SOFTIRQ: [usize; 5] = [1, 2, 3, 6, 7];
    seconds_in("/proc/stat", &USER_NICE_SYSTEM_IRQ_AND_SOFTIRQ)
}
