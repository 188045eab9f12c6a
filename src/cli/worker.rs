//! `bookend worker`, which only the daemon starts.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering;

use anyhow::Result;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::host::{confinement, memory};
use crate::providers::wall::worker;

/// The node's budget of processor time is one core's, so one pod's long step leaves a thread for the others.
const THREADS: usize = 2;

pub(super) fn run() -> Result<()> {
    memory::configure();
    // Otherwise `ps` shows it as `exe`.
    nix::sys::prctl::set_name(c"bookend-worker")?;
    let link = std::io::stdin().as_fd().try_clone_to_owned()?;
    confinement::confine_worker()?;
    log_to_core()?;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(THREADS)
        .thread_name("worker")
        .enable_all()
        .build()?;
    confinement::filter_workers_calls()?;
    let result = runtime.block_on(worker::serve(link));
    runtime.shutdown_background();
    result
}

/// The core reads these lines, and writes them in its own format.
fn log_to_core() -> Result<()> {
    let lines = tracing_subscriber::fmt::layer()
        .json()
        .flatten_event(true)
        .with_span_list(false)
        .without_time()
        .with_writer(std::io::stderr);
    tracing_subscriber::registry()
        .with(Targets::new().with_target("bookend", LevelFilter::INFO))
        .with(lines)
        .try_init()?;
    std::panic::set_hook(Box::new(|panic| {
        worker::PANICS.fetch_add(1, Ordering::Relaxed);
        tracing::error!(reason = %panic, "panicked");
    }));
    Ok(())
}
