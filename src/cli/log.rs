//! The daemon's log: standard error, and on request a rotated file too.
//!
//! Lines are written by a thread of their own. The reader of a container's standard error is containerd, which may be
//! waiting for us.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use anyhow::{Context, Result};
use file_rotate::compression::Compression;
use file_rotate::suffix::AppendCount;
use file_rotate::{ContentLimit, FileRotate};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use super::Format;

const QUEUED_LINES: usize = 4096;
const FILE_BYTES: usize = 10 << 20;
const OLD_FILES: usize = 4;

static DROPPED: AtomicUsize = AtomicUsize::new(0);

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Arguments {
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: Format,
    /// error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
    /// Also log to this file. At 10 MiB it becomes FILE.1, and four old files are kept
    #[arg(long, value_name = "FILE")]
    log_file: Option<PathBuf>,
}

enum Item {
    Line(Vec<u8>),
    /// Answered by dropping it, once all before it is written.
    Flush(mpsc::Sender<()>),
}

#[derive(Clone)]
struct Queue(SyncSender<Item>);

impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.0.try_send(Item::Line(line.into())).is_err() {
            DROPPED.fetch_add(1, Ordering::Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Dropping it waits a moment for the last lines.
pub(super) struct Log(Queue);

impl Drop for Log {
    fn drop(&mut self) {
        let (flush, flushed) = mpsc::channel();
        if self.0.0.try_send(Item::Flush(flush)).is_ok() {
            let _ = flushed.recv_timeout(Duration::from_secs(1));
        }
    }
}

pub(super) fn start(arguments: &Arguments) -> Result<Log> {
    let file = arguments.log_file.clone();
    if let Some(path) = &file {
        append(path, b"", FILE_BYTES).with_context(|| {
            format!(
                "cannot write the log file {} (check --log-file)",
                path.display()
            )
        })?;
    }
    let (sender, items) = mpsc::sync_channel(QUEUED_LINES);
    std::thread::Builder::new()
        .name("log".into())
        .spawn(move || {
            for item in items {
                match item {
                    // There is nowhere to report a failure to log.
                    Item::Line(line) => {
                        let _ = io::stderr().write_all(&line);
                        if let Some(path) = &file {
                            let _ = append(path, &line, FILE_BYTES);
                        }
                    }
                    Item::Flush(done) => drop(done),
                }
                if let lines @ 1.. = DROPPED.swap(0, Ordering::Relaxed) {
                    tracing::warn!(
                        lines,
                        "the log was not read fast enough, and lines were dropped"
                    );
                }
            }
        })?;
    let queue = Queue(sender);
    let writer = queue.clone();
    let lines = tracing_subscriber::fmt::layer()
        .with_target(false)
        .with_writer(move || writer.clone());
    // Our own lines only: at their finer levels, the HTTP libraries log headers.
    let own = tracing_subscriber::registry()
        .with(Targets::new().with_target("bookend", arguments.log_level));
    match arguments.log_format {
        Format::Text => own.with(lines).try_init()?,
        Format::Json => own
            .with(lines.json().flatten_event(true).with_span_list(false))
            .try_init()?,
    }
    // A panic that the daemon outlives would otherwise be missing from the log file, and would not be JSON.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!(reason = %panic, "panicked");
    }));
    Ok(Log(queue))
}

/// Opens the file for each line, so that two daemons that overlap can both write it and rotate it.
fn append(path: &Path, line: &[u8], most_bytes: usize) -> io::Result<()> {
    let mut options = File::options();
    options.create(true).append(true).mode(0o640);
    // The library panics if the folder is missing, or if another daemon rotates the file at the same moment.
    let turn = options.open(path)?;
    turn.lock()?;
    let limit = ContentLimit::BytesSurpassed(most_bytes - 1);
    FileRotate::new(
        path,
        AppendCount::new(OLD_FILES),
        limit,
        Compression::None,
        Some(options),
    )
    .write_all(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_file_is_rotated_and_four_old_ones_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        (0..8).for_each(|n| {
            append(&folder.path().join("b.log"), format!("{n}\n").as_bytes(), 2).unwrap()
        });
        let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap_or_default();
        assert_eq!(
            ["b.log", "b.log.1", "b.log.4", "b.log.5"].map(read),
            ["7\n", "6\n", "3\n", ""]
        );
    }
}
