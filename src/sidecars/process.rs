//! A container's process, held by descriptors, so that a reused pid is never mistaken for it.

use std::fs::File;
use std::io::{self, Read};
use std::str::FromStr;
use std::time::Duration;

use nix::libc;
use nix::sys::signal::Signal;
use procfs::process::{FDTarget, MemoryMap};
use tokio::time::sleep;

pub use crate::compat::sidecars::process::*;
use crate::host::pidfd::PidFd;

/// The most processes that a stop signal is passed on to.
const MAX_CHILDREN: usize = 256;
/// Far more processor time than a shell needs to exit.
const FAIR_TURN: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Disposition {
    Default,
    Ignored,
    Caught,
}

pub struct Process {
    pidfd: PidFd,
    proc: procfs::process::Process,
}

impl Process {
    /// Opens a process, provided that it is in the container's cgroup.
    pub fn of_container(pid: i32, container: &str) -> io::Result<Self> {
        let foreign = || {
            io::Error::other(format!(
                "process {pid} is not the container's: it has ended, or Bookend lacks hostPID"
            ))
        };
        let pidfd = PidFd::open(pid).map_err(|_| foreign())?;
        let process = Self {
            pidfd,
            proc: procfs::process::Process::new(pid).map_err(|_| foreign())?,
        };
        // It is still alive afterwards, so both descriptors and the cgroup are one process's.
        if process.read("cgroup").contains(container) && process.signal(0) {
            Ok(process)
        } else {
            Err(foreign())
        }
    }

    pub fn pid(&self) -> i32 {
        self.proc.pid
    }

    /// Opens a file in the process's folder in /proc.
    pub fn open(&self, name: &str) -> io::Result<File> {
        self.proc.open_relative(name).map_err(io::Error::other)
    }

    fn read(&self, name: &str) -> String {
        let mut bytes = Vec::new();
        // A process that has gone has nothing to tell.
        let _ = self
            .open(name)
            .and_then(|mut file| file.read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// A line of a `status` file. The library's parser fails on a process whose name is not UTF-8.
    fn field(&self, file: &str, name: &str) -> String {
        let status = self.read(file);
        status
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
            .unwrap_or_default()
            .trim()
            .to_owned()
    }

    fn in_mask(&self, file: &str, name: &str, signal: i32) -> bool {
        u64::from_str_radix(&self.field(file, name), 16)
            .is_ok_and(|mask| mask >> (signal - 1) & 1 == 1)
    }

    /// Whether the signal could be sent.
    pub fn signal(&self, signal: i32) -> bool {
        self.pidfd.signal(signal)
    }

    pub async fn exited(&self) {
        self.pidfd.exited().await;
    }

    pub fn threads(&self) -> Vec<i32> {
        self.proc
            .tasks()
            .into_iter()
            .flatten()
            .flatten()
            .map(|task| task.tid)
            .collect()
    }

    /// Few enough to read files for, however many the pod starts.
    fn first_threads(&self) -> impl Iterator<Item = i32> {
        self.proc
            .tasks()
            .into_iter()
            .flatten()
            .flatten()
            .map(|task| task.tid)
            .take(16)
    }

    pub fn has_thread(&self, tid: i32) -> bool {
        self.proc.task_from_tid(tid).is_ok()
    }

    pub fn maps(&self) -> Vec<MemoryMap> {
        self.proc.maps().map(|maps| maps.0).unwrap_or_default()
    }

    pub fn tracer(&self) -> Option<i32> {
        self.field("status", "TracerPid")
            .parse()
            .ok()
            .filter(|pid| *pid != 0)
    }

    /// Whether it waits for something of its own choosing, and not for a processor, the disk or its tracer.
    fn is_asleep(&self) -> bool {
        self.field("status", "State").starts_with('S')
    }

    /// How long its first thread has run. A kernel that keeps no such count gives zero.
    fn processor_time(&self) -> Duration {
        let nanos = self.proc.schedstat().map(|counts| counts.sum_exec_runtime);
        Duration::from_nanos(nanos.unwrap_or_default())
    }

    /// Whether it is the first process of a PID namespace.
    pub fn is_init(&self) -> bool {
        self.field("status", "NSpid").split_whitespace().last() == Some("1")
    }

    pub fn disposition(&self, signal: i32) -> Disposition {
        if self.in_mask("status", "SigCgt", signal) {
            Disposition::Caught
        } else if self.in_mask("status", "SigIgn", signal) {
            Disposition::Ignored
        } else {
            Disposition::Default
        }
    }

    /// Whether the process has made any provision for the signal. To ignore it on purpose is one.
    ///
    /// A process that uses `signalfd` keeps the signal blocked. One that uses `sigwait` does too, except while it
    /// waits, so the mask is read on both sides of a look at the call that it is in.
    pub fn expects(&self, signal: i32) -> bool {
        let waiting = format!("{} ", libc::SYS_rt_sigtimedwait);
        self.disposition(signal) != Disposition::Default
            || self.first_threads().any(|tid| {
                let blocked = || self.in_mask(&format!("task/{tid}/status"), "SigBlk", signal);
                let waits = || {
                    self.read(&format!("task/{tid}/syscall"))
                        .starts_with(&waiting)
                };
                blocked() || waits() || blocked() || waits()
            })
    }

    /// Gives it `time` to act. On a saturated node that may pass before it has run at all. So this then waits until it has
    /// gone to sleep, or has had a fair turn on a processor.
    pub(crate) async fn give_time(&self, time: Duration) {
        let enough = self.processor_time() + FAIR_TURN;
        sleep(time).await;
        while self.signal(0) && !self.is_asleep() && self.processor_time() < enough {
            sleep(Duration::from_millis(50)).await;
        }
    }

    /// The descendants that should get a signal which this process would not pass on.
    ///
    /// A child that handles the signal is left to tell its own children.
    pub(crate) fn descendants_to_signal(&self, container: &str, signal: i32) -> Vec<Self> {
        let mut descendants = self.children(container, MAX_CHILDREN);
        let mut next = 0;
        while next < descendants.len() && descendants.len() < MAX_CHILDREN {
            if !descendants[next].expects(signal) {
                let children = descendants[next].children(container, MAX_CHILDREN);
                descendants.extend(children);
            }
            next += 1;
        }
        descendants
    }

    /// Its children, and theirs, up to `most` in all.
    pub(crate) fn descendants(&self, container: &str, most: usize) -> Vec<Self> {
        let mut descendants = self.children(container, most);
        let mut next = 0;
        while next < descendants.len() && descendants.len() < most {
            let children = descendants[next].children(container, most - descendants.len());
            descendants.extend(children);
            next += 1;
        }
        descendants
    }

    /// What its file descriptors stand for.
    pub(crate) fn descriptors(&self) -> io::Result<impl Iterator<Item = FDTarget> + use<>> {
        let descriptors = self.proc.fd().map_err(io::Error::other)?;
        Ok(descriptors
            .map_while(Result::ok)
            .map(|descriptor| descriptor.target))
    }

    fn children(&self, container: &str, most: usize) -> Vec<Self> {
        let lists: Vec<_> = self
            .first_threads()
            .map(|tid| self.read(&format!("task/{tid}/children")))
            .collect();
        let pids = lists
            .iter()
            .flat_map(|list| list.split_whitespace())
            .filter_map(|pid| pid.parse().ok());
        pids.take(most)
            .filter_map(|pid| Self::of_container(pid, container).ok())
            .collect()
    }
}

/// Reads a signal as images and pods write them: `SIGINT`, `int`, `2` or `SIGRTMIN+3`.
pub fn parse_signal(text: &str) -> Option<i32> {
    const SIGRTMIN: i32 = 34;
    const SIGRTMAX: i32 = 64;
    let upper = text.trim().to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let offset = |rest: &str| {
        if rest.is_empty() {
            Some(0)
        } else {
            rest.parse::<i8>().ok().map(i32::from)
        }
    };
    let number = match (name.strip_prefix("RTMIN"), name.strip_prefix("RTMAX")) {
        (Some(rest), _) => SIGRTMIN + offset(rest)?,
        (_, Some(rest)) => SIGRTMAX + offset(rest)?,
        _ => name
            .parse()
            .ok()
            .or_else(|| Some(Signal::from_str(&format!("SIG{name}")).ok()? as i32))?,
    };
    (1..=SIGRTMAX).contains(&number).then_some(number)
}

pub fn signal_name(signal: i32) -> String {
    Signal::try_from(signal)
        .map_or_else(|_| format!("signal {signal}"), |signal| signal.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signals_are_read_in_every_spelling() {
        for (text, want) in [
            ("SIGTERM", 15),
            ("int", 2),
            ("3", 3),
            ("SIGRTMIN+3", 37),
            ("RTMAX-1", 63),
            ("SIGRTMIN", 34),
        ] {
            assert_eq!(parse_signal(text), Some(want), "{text}");
        }
        assert!(
            ["", "0", "65", "SIGNOPE", "RTMAX+1"]
                .iter()
                .all(|text| parse_signal(text).is_none())
        );
    }

    #[tokio::test]
    async fn time_in_which_a_process_could_not_run_does_not_count() {
        for script in ["read line", "while :; do :; done"] {
            let mut shell = tokio::process::Command::new("sh");
            shell.args(["-c", script]).kill_on_drop(true);
            let child = shell.stdin(std::process::Stdio::piped()).spawn().unwrap();
            let process = Process::of_container(child.id().unwrap() as i32, "").unwrap();
            process.signal(libc::SIGSTOP);
            while !process.field("status", "State").starts_with('T') {
                tokio::task::yield_now().await;
            }
            let mut given = std::pin::pin!(process.give_time(Duration::from_millis(10)));
            let early = tokio::time::timeout(Duration::from_millis(300), &mut given).await;
            assert!(early.is_err(), "{script}");
            process.signal(libc::SIGCONT);
            let late = tokio::time::timeout(Duration::from_secs(60), given).await;
            assert!(late.is_ok(), "{script}");
        }
    }

    #[tokio::test]
    async fn a_process_outside_the_container_is_not_opened() {
        let error = Process::of_container(std::process::id() as i32, "0123456789abcdef")
            .err()
            .unwrap();
        assert!(error.to_string().contains("is not the container's"));
    }
}
