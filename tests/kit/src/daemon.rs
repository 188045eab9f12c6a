//! Runs `bookend run` on the node, and reads what it says.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, ExitStatus};
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::api::{self, Pod};
use crate::pod::with;
use crate::{cloud, command, node, run, until, until_true, vault};

/// Every daemon on the node logs here, in JSON.
pub const LOG: &str = "/var/log/bookend/bookend.log";
pub const METRICS: &str = "127.0.0.1:9479";
pub const AUDIENCES: [&str; 2] = ["api://AzureADTokenExchange", "sts.amazonaws.com"];

/// The configuration that points every feature at the node's stand-ins, with `more` laid over it. The released daemon
/// reads it too, so it has no later key.
pub fn config(more: Value) -> Value {
    let standard = json!({
        "azure": {"tenantId": cloud::TENANT, "authorityHost": cloud::ENTRA, "caFile": node::CA, "metadataAddress": node::METADATA_ADDRESS},
        "aws": {"region": "eu-west-1", "regionalSts": true},
        "vault": {
            "address": vault::ADDRESS,
            "caFile": node::CA,
            "allowedAddresses": [vault::PLAIN_ADDRESS, vault::SELF_SIGNED_ADDRESS, vault::NAMED_ADDRESS],
        },
    });
    with(standard, more)
}

pub fn allow_audiences() {
    allow("audiences", &AUDIENCES);
}

pub fn allow(name: &str, audiences: &[&str]) {
    let rule = json!({"apiGroups": [""], "verbs": ["request-serviceaccounts-token-audience"], "resources": audiences});
    api::allow(name, ("Group", "system:nodes"), &rule);
}

/// Dropping it kills it.
pub struct Daemon {
    child: Child,
    files: String,
}

impl Daemon {
    /// Starts a daemon, and waits until it is connected.
    pub fn start(more: Value) -> Self {
        allow_audiences();
        Self::spawn(more, "bookend run").ready()
    }

    /// `line` is the command up to the usual flags.
    pub fn spawn(more: Value, line: &str) -> Self {
        static SERIAL: AtomicUsize = AtomicUsize::new(0);
        let files = format!(
            "{}/bookend-{}",
            node::FOLDER,
            SERIAL.fetch_add(1, Ordering::Relaxed)
        );
        fs::write(format!("{files}.yaml"), config(more).to_string()).unwrap();
        fs::create_dir_all("/var/log/bookend").unwrap();
        let flags = format!(
            "--config {files}.yaml --probe-socket {files}.sock --log-format json --metrics-address {METRICS}"
        );
        let log = File::options().create(true).append(true).open(LOG).unwrap();
        Self {
            child: command(&format!("{line} {flags}"), &[])
                .process_group(0)
                .stderr(log)
                .spawn()
                .unwrap(),
            files,
        }
    }

    #[track_caller]
    pub fn ready(self) -> Self {
        until_true("the daemon to be ready", || self.is_ready());
        self
    }

    /// Waits only for NRI, for a daemon whose credentials cannot work.
    #[track_caller]
    pub fn connected(self) -> Self {
        until_true("the daemon to connect", || {
            self.status()["nri"]["ok"] == true
        });
        self
    }

    pub fn is_ready(&self) -> bool {
        run(&mut command(
            &format!("bookend status --probe readyz --socket {}.sock", self.files),
            &[],
        ))
        .is_ok()
    }

    pub fn status(&self) -> Value {
        read_status(&format!("--socket {}.sock", self.files))
    }

    pub fn config_file(&self) -> String {
        format!("{}.yaml", self.files)
    }

    /// Changes the configuration, and waits until it is in force.
    pub fn reconfigure(&self, more: Value) {
        let reloads = || {
            log()
                .iter()
                .filter(|line| line["message"] == "reloaded the configuration")
                .count()
        };
        let before = reloads();
        fs::write(self.config_file(), config(more).to_string()).unwrap();
        until_true("a reload", || reloads() > before);
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().try_into().unwrap())
    }

    /// Its worker, if one is running.
    pub fn worker(&self) -> Option<Pid> {
        let pid = self.status()["worker"]["pid"].as_i64()?;
        Some(Pid::from_raw(pid.try_into().unwrap()))
    }

    /// The core, and its worker if it has one.
    pub fn processes(&self) -> Vec<Pid> {
        [self.pid()].into_iter().chain(self.worker()).collect()
    }

    /// The memory of those that is not pages of a file, in MB.
    pub fn private_memory(&self) -> f64 {
        let processes = self.processes().into_iter();
        processes.map(|pid| resident(pid).private).sum()
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    pub fn exit(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    /// Sends SIGTERM, and expects a clean end.
    #[track_caller]
    pub fn stop(mut self) {
        self.signal(Signal::SIGTERM);
        assert!(until("the daemon to exit", || self.exit()).success());
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// What each of a process's descriptors names.
pub fn open_files(pid: Pid) -> Vec<String> {
    let links = fs::read_dir(format!("/proc/{pid}/fd"))
        .unwrap()
        .flatten()
        .filter_map(|entry| fs::read_link(entry.path()).ok());
    links.map(|target| target.display().to_string()).collect()
}

/// A process's resident memory, in MB.
pub struct Resident {
    pub all: f64,
    /// The part that is not pages of a file.
    pub private: f64,
}

pub fn resident(pid: impl std::fmt::Display) -> Resident {
    let megabytes = |name| crate::status_field(&pid, name).parse::<f64>().unwrap() * 1024.0 / 1e6;
    Resident {
        all: megabytes("VmRSS:"),
        private: megabytes("RssAnon:"),
    }
}

fn read_status(flags: &str) -> Value {
    run(&mut command(
        &format!("bookend status -o json {flags}"),
        &[],
    ))
    .map(|json| serde_json::from_str(&json).unwrap())
    .unwrap_or_default()
}

/// The status of the daemon that acts, or null.
pub fn status() -> Value {
    read_status("")
}

pub fn status_of(pod: &Pod) -> Value {
    status()["pods"]
        .as_array()
        .and_then(|pods| pods.iter().find(|entry| entry["uid"] == pod.uid).cloned())
        .unwrap_or_default()
}

pub fn log() -> Vec<Value> {
    fs::read_to_string(LOG)
        .unwrap_or_default()
        .lines()
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect()
}

/// The log's lines about one pod with this message.
pub fn lines(pod: &Pod, message: &str) -> Vec<Value> {
    let name = format!("{}/{}", pod.namespace, pod.name);
    let log = fs::read_to_string(LOG).unwrap_or_default();
    let lines = log
        .lines()
        .filter(|line| line.contains(&name))
        .filter_map(|line| serde_json::from_str::<Value>(line).ok());
    lines
        .filter(|line| {
            (line["pod"] == name || line["span"]["pod"] == name) && line["message"] == message
        })
        .collect()
}

/// Waits for such a line, and gives its reason.
#[track_caller]
pub fn logged(pod: &Pod, message: &str) -> String {
    until(
        &format!("the log to say {message:?} of {}", pod.name),
        || Some(api::text(&lines(pod, message).first()?["reason"]).into()),
    )
}

pub fn metrics() -> String {
    // A daemon answers on its own socket before it has the port.
    until("the metrics", || {
        let url = format!("http://{METRICS}/metrics");
        let (status, text) = api::http("GET", &url, ("accept", "*/*"), None);
        (status == 200).then_some(text)
    })
}

/// The sum of the series of a metric whose labels hold `label`.
pub fn metric(name: &str, label: &str) -> f64 {
    let text = metrics();
    let series = text
        .lines()
        .filter(|line| line.split(['{', ' ']).next() == Some(name) && line.contains(label));
    series
        .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
        .sum()
}

/// The gate, installed by `node-setup`. Dropping it undoes that.
pub struct Gate;

pub fn node_setup(flags: &str) -> anyhow::Result<String> {
    run(&mut command(
        &format!("bookend node-setup {flags} --restart-command"),
        &[&node::RESTART_CONTAINERD],
    ))
}

impl Gate {
    pub fn install() -> Self {
        node_setup("--gate").unwrap();
        Self
    }

    /// Has containerd require it too, where it can.
    pub fn install_required() -> Self {
        node_setup("--gate --require-gate").unwrap();
        Self
    }

    /// The gate's live processes, in either role.
    pub fn processes() -> Vec<Pid> {
        let found = run(&mut command("pgrep -x -r RSDT 99-bookend-gate", &[])).unwrap_or_default();
        found
            .split_whitespace()
            .map(|pid| Pid::from_raw(pid.parse().unwrap()))
            .collect()
    }

    /// The process that holds this lock of the gate's.
    fn holder(lock: &str) -> Option<Pid> {
        let inode = fs::metadata(format!("/var/lib/bookend/{lock}")).ok()?.ino();
        let locks = fs::read_to_string("/proc/locks").unwrap();
        locks.lines().find_map(
            |line| match line.split_whitespace().collect::<Vec<_>>()[..] {
                [_, "FLOCK", _, "WRITE", pid, file, ..] if file.ends_with(&format!(":{inode}")) => {
                    Some(Pid::from_raw(pid.parse().ok()?))
                }
                _ => None,
            },
        )
    }

    /// The process that containerd calls, if there is one.
    pub fn serving(&self) -> Option<Pid> {
        Self::holder("gate.lock")
    }

    /// The process that stands by, if there is one.
    pub fn supervisor(&self) -> Option<Pid> {
        Self::holder("gate-supervisor.lock")
    }

    /// Waits for a gate with a supervisor, and gives both.
    #[track_caller]
    pub fn pair(&self) -> [Pid; 2] {
        until("a gate and its supervisor, and nothing else", || {
            let pair = [self.serving()?, self.supervisor()?];
            let processes = Self::processes();
            (pair[0] != pair[1]
                && processes.len() == 2
                && pair.iter().all(|pid| processes.contains(pid)))
            .then_some(pair)
        })
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        let _ = fs::remove_file("/var/lib/bookend/gate-off");
        let undone = node_setup("--undo");
        assert!(undone.is_ok() || std::thread::panicking(), "{undone:?}");
    }
}
