//! The life of the gate's processes.
//!
//! ```text
//! containerd starts ─▶ gate ─starts─▶ supervisor ─(the gate dies or freezes)─▶ dials NRI: gate ─starts─▶ supervisor …
//! ```
//!
//! A plugin that fails to start takes containerd 1.7 down with it. So the first gate does nothing before it registers
//! that could fail, or wait without a limit.

use std::convert::Infallible;
use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::libc;
use nix::sys::mman::{MlockAllFlags, mlockall};
use tokio::net::UnixStream;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::aside::Registration;
use super::peer::{Loss, Peer};
use super::plugin::Gate;
use super::settings::{Cache, Presence, STACK_BYTES, in_background, within};
use crate::clients::{self, nri};
use crate::host;
use crate::host::gate_folder::{FILE_NAME, GateFolder};
use crate::host::pidfd::{PidFd, end_of};
use crate::model::status::QUIET_MOMENT_PATH;
use crate::model::time::Backoff;

/// The hidden subcommand that a supervisor runs.
pub(crate) const SUPERVISOR_SUBCOMMAND: &str = "supervise-gate";
const USUAL_NRI_SOCKET: &str = "/var/run/nri/nri.sock";
/// A daemon that takes longer than this to say whether to wait is taken not to be serving.
const DAEMON_TIMEOUT: Duration = Duration::from_millis(250);
const QUIET_MOMENT_POLL: Duration = Duration::from_millis(200);
const SUPERVISOR_START_TIMEOUT: Duration = Duration::from_secs(30);
/// A containerd that lives this long after a failed registration has not died of it.
const SURVIVAL_TIME: Duration = Duration::from_millis(500);
/// The longest pause between failed registrations, each of which holds up the node for a moment.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// The gate that containerd starts. It ends with its connection, and its supervisor then takes over.
pub(super) fn run_launched(socket: std::os::unix::net::UnixStream) -> Result<()> {
    let containerd = nix::unistd::getppid().as_raw();
    let files = GateFolder::on_node();
    let (locks_made, made) = tokio::sync::oneshot::channel();
    let folder = files.clone();
    in_background(move || {
        // Without them, `status` only thinks that there is no gate.
        let _ = folder.make_locks();
        let _ = locks_made.send(());
    });
    block_on(async {
        let gate = new_gate(&files, containerd);
        let besides = async {
            let _ = made.await;
            let _presence = Presence::hold(files.presence());
            lock_in_memory();
            keep_supervisor(&gate).await
        };
        socket.set_nonblocking(true)?;
        tokio::select! {
            error = nri::serve(UnixStream::from_std(socket)?, &gate) => Err(error),
            never = besides => match never {},
        }
    })
}

/// A supervisor's whole life, which ends when the containerd with this pid does.
pub(crate) fn supervise(containerd: i32, gate_pid: i32) -> Result<()> {
    // It was started as /proc/self/exe, and `ps` would call it that.
    nix::sys::prctl::set_name(&std::ffi::CString::new(FILE_NAME)?)?;
    let socket = io::stdin().as_fd().try_clone_to_owned()?;
    block_on(async {
        // If it is stopped when its gate dies, the kernel sends it SIGHUP and SIGCONT. It should then go on.
        let _hangups = signal(SignalKind::hangup())?;
        let old_gate =
            Predecessor::new(socket, gate_pid).context("a supervisor is for the gate to start")?;
        tokio::select! {
            biased;
            () = end_of(containerd) => Ok(()),
            result = stand_by_and_take_over(old_gate, containerd) => result,
        }
    })
}

fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}

fn new_gate(files: &GateFolder, containerd: i32) -> Gate {
    Gate {
        settings: Cache::follow(files.clone()),
        off_switch: files.off_switch(),
        registered: Default::default(),
        registration: Registration::new(files.clone(), containerd),
        has_supervisor: Default::default(),
    }
}

/// Keeps the program's code from being paged out, since to read it back could take longer than containerd waits.
fn lock_in_memory() {
    // Without the right to do this, the gate still works.
    in_background(|| _ = mlockall(MlockAllFlags::MCL_CURRENT));
}

/// The gate that a supervisor watches. Dropping it kills that gate.
struct Predecessor {
    peer: Peer,
    /// `None` if it had gone before the supervisor was up.
    pidfd: Option<PidFd>,
    is_killed: CancellationToken,
}

impl Predecessor {
    fn new(socket: OwnedFd, pid: i32) -> io::Result<Self> {
        // While it is still our parent, the pid cannot be another process's.
        let pidfd = PidFd::open(pid)
            .ok()
            .filter(|_| nix::unistd::getppid().as_raw() == pid);
        Ok(Self {
            peer: Peer::new(socket.into())?,
            pidfd,
            is_killed: CancellationToken::new(),
        })
    }
}

impl Drop for Predecessor {
    fn drop(&mut self) {
        if let Some(pidfd) = &self.pidfd {
            pidfd.signal(libc::SIGKILL);
        }
        self.is_killed.cancel();
    }
}

async fn stand_by_and_take_over(mut old_gate: Predecessor, containerd: i32) -> Result<()> {
    let files = GateFolder::on_node();
    let gate = new_gate(&files, containerd);
    let standing_by = Presence::hold(files.supervisor_lock());
    let record = files.socket_record();
    let recorded = host::blocking(move || fs::read_to_string(record)).await;
    let nri_socket = PathBuf::from(recorded.as_deref().unwrap_or(USUAL_NRI_SOCKET));
    lock_in_memory();

    let loss = old_gate.peer.lost().await;
    drop(standing_by);
    let is_killed = old_gate.is_killed.clone();
    let old_gate = (loss == Loss::Silent).then_some(old_gate);
    // A silent gate may wake, kill this process and start another. A supervisor of ours would then be a third, and on a
    // starved node that would repeat without end.
    let supervise = async {
        is_killed.cancelled().await;
        keep_supervisor(&gate).await
    };
    tokio::select! {
        biased;
        result = serve_by_dialling(&gate, old_gate, &nri_socket, containerd) => result,
        never = supervise => match never {},
    }
}

/// Registers, and registers again whenever it is dropped. Returns only if another containerd answers.
///
/// A gate that has only stalled may yet answer a request in time. So `old_gate` lives until another guards the node.
async fn serve_by_dialling(
    gate: &Gate,
    mut old_gate: Option<Predecessor>,
    nri_socket: &std::path::Path,
    containerd: i32,
) -> Result<()> {
    let mut backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(500));
    let mut after_failure = Backoff::new(SURVIVAL_TIME, LONGEST_PAUSE);
    loop {
        let began = Instant::now();
        while daemon_asks_to_wait(&gate.settings, began).await {
            drop(old_gate.take());
            sleep(QUIET_MOMENT_POLL).await;
        }
        if let Ok(socket) = UnixStream::connect(nri_socket).await {
            if socket.peer_cred()?.pid() != Some(containerd) {
                return Ok(()); // it has a gate of its own
            }
            let mut has_registered = false;
            let once_registered = async {
                gate.registered.notified().await;
                has_registered = true;
                drop(old_gate.take());
                let _presence = Presence::hold(GateFolder::on_node().presence());
                std::future::pending::<Infallible>().await
            };
            let error = tokio::select! {
                biased;
                never = once_registered => match never {},
                error = nri::serve(socket, gate) => error,
            };
            if has_registered {
                backoff.reset();
                after_failure.reset();
            } else {
                drop(old_gate.take());
                record_failure(gate, &error).await;
                after_failure.wait().await;
            }
        }
        backoff.wait().await;
    }
}

/// If containerd has died, this process ends before it records anything.
async fn record_failure(gate: &Gate, error: &anyhow::Error) {
    sleep(SURVIVAL_TIME).await;
    let registration = gate.registration.clone();
    let error = format!("{error:#}");
    within(LONGEST_PAUSE, move || registration.failed(&error)).await;
}

/// To register holds up the whole node until every graceful stop has ended. That is worth it only if no daemon serves.
async fn daemon_asks_to_wait(settings: &Cache, waiting_since: Instant) -> bool {
    let settings = settings.get(DAEMON_TIMEOUT).await;
    let Some(daemon) = &settings.policy.daemon else {
        return false;
    };
    if waiting_since.elapsed() >= daemon.quiet_wait {
        return false;
    }
    let answer = timeout(
        DAEMON_TIMEOUT,
        clients::daemon::get(&daemon.status_socket, QUIET_MOMENT_PATH),
    )
    .await;
    matches!(answer, Ok(Ok(answer)) if answer.status() == hyper::StatusCode::CONFLICT)
}

/// Starts a supervisor, and another whenever that dies or freezes.
async fn keep_supervisor(gate: &Gate) -> Infallible {
    let mut backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(5));
    loop {
        if let Ok((mut child, mut peer)) = start_supervisor(gate.registration.containerd) {
            gate.has_supervisor.send_replace(true);
            if peer.has_started(SUPERVISOR_START_TIMEOUT).await {
                peer.lost().await;
                backoff.reset();
            }
            let _ = child.kill().await;
        }
        backoff.wait().await;
    }
}

fn start_supervisor(containerd: i32) -> io::Result<(tokio::process::Child, Peer)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    let peer = Peer::new(ours)?;
    // This very program, even if an upgrade has replaced its file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0(FILE_NAME).arg(SUPERVISOR_SUBCOMMAND);
    command
        .arg(containerd.to_string())
        .arg(std::process::id().to_string());
    command.env_clear().process_group(0);
    command
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    Ok((tokio::process::Command::from(command).spawn()?, peer))
}
