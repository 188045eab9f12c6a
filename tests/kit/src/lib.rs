//! A real Kubernetes node in private namespaces with no route out, and what tests need to drive it.
//!
//! `tools`, `image` and `node` run outside the node and return errors. The rest runs inside it, in tests, and panics.

pub mod api;
pub mod chart;
pub mod cloud;
pub mod csi;
pub mod daemon;
pub mod frozen;
pub mod guest;
pub mod image;
pub mod laptop;
pub mod node;
pub mod peers;
pub mod pod;
pub mod prometheus;
pub mod secrets;
pub mod server;
pub mod tools;
pub mod vault;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// The root of the repository.
pub fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .unwrap()
        .to_owned()
}

/// Runs a command to its end and gives what it printed.
pub fn run(command: &mut Command) -> Result<String> {
    let output = command
        .stdin(Stdio::null())
        .output()
        .with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let out = String::from_utf8_lossy(&output.stdout);
    let err = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed:\n{out}{err}");
    Ok(out.into_owned())
}

/// A command from words with spaces between them, and then `more`, which may hold spaces.
pub fn command(words: &str, more: &[&dyn AsRef<OsStr>]) -> Command {
    let mut words = words.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args(more);
    command
}

/// Runs a command that has to succeed.
#[track_caller]
pub fn must(words: &str) -> String {
    run(&mut command(words, &[])).unwrap()
}

/// The first word after a name such as `State:` in a process's `status` file.
pub fn status_field(pid: impl std::fmt::Display, name: &str) -> String {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix(name)?.split_whitespace().next())
        .unwrap()
        .into()
}

/// Generous, because a busy machine must not fail a test. A test that passes never waits this long.
pub const WAIT_LIMIT: Duration = Duration::from_secs(150);

/// A guest with no KVM is many times slower than the machine, and so gets longer.
fn wait_limit() -> Duration {
    match std::env::var(guest::ACCELERATOR).as_deref() {
        Ok("tcg") => WAIT_LIMIT * 4,
        _ => WAIT_LIMIT,
    }
}

/// Polls until `check` gives something.
#[track_caller]
pub fn until<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(
            began.elapsed() < wait_limit(),
            "timed out waiting for {what}"
        );
        std::thread::sleep(
            (began.elapsed() / 8).clamp(Duration::from_millis(50), Duration::from_millis(500)),
        );
    }
}

#[track_caller]
pub fn until_true(what: &str, mut check: impl FnMut() -> bool) {
    until(what, || check().then_some(()));
}

pub fn pause(seconds: f64) {
    std::thread::sleep(Duration::from_secs_f64(seconds));
}

/// Runs `work` on each item, on up to `threads` threads, and gives the results in no order.
pub fn in_parallel<T: Send, R: Send>(
    threads: usize,
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    let queue = std::sync::Mutex::new(items.into_iter().collect::<Vec<_>>().into_iter());
    let next = || queue.lock().unwrap().next();
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads)
            .map(|_| scope.spawn(|| std::iter::from_fn(next).map(&work).collect::<Vec<_>>()))
            .collect();
        workers
            .into_iter()
            .flat_map(|worker| worker.join().unwrap())
            .collect()
    })
}

pub fn base64(bytes: impl AsRef<[u8]>) -> String {
    base64::Engine::encode(&base64::prelude::BASE64_STANDARD, bytes)
}

pub fn from_base64(text: &str) -> String {
    String::from_utf8(base64::Engine::decode(&base64::prelude::BASE64_STANDARD, text).unwrap())
        .unwrap()
}
