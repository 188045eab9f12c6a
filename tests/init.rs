//! The sidecars' init with no node: as the first process of a PID namespace, with the test in the daemon's place.
#![cfg(target_os = "linux")]

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Lines, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant, UNIX_EPOCH};

use nix::sys::signal::{Signal, kill};
use nix::sys::stat::Mode;
use nix::unistd::{Pid, mkfifo};
use serde_json::{Value, json};
use tempfile::TempDir;

const HELPER: &str = env!("CARGO_BIN_EXE_bookend-helper");
const NAMESPACES: &str = "--user --map-root-user --pid --fork --kill-child --mount-proc";
/// Longer than an init waits for the daemon's first word.
const A_WHILE: Duration = Duration::from_secs(3);
/// It answers SIGTERM with the code 3.
const SERVER: &str = "trap 'echo TERM; exit 3' TERM; trap 'echo HUP' HUP; echo ready; while :; do sleep 100 & wait; done";

struct Container {
    unshare: Child,
    output: Lines<BufReader<ChildStdout>>,
    folder: TempDir,
    reports: File,
}

/// The words in front of a command, as every release's daemon gives them.
fn prefix(folder: &TempDir, flags: &str) -> String {
    let folder = folder.path().display();
    format!(
        "{NAMESPACES} {HELPER} sidecar-init --run=id --index=1 --folder={folder} --termination-log={folder}/message {flags} --"
    )
}

impl Container {
    fn start(flags: &str, command: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("message"), "").unwrap();
        let pipe = folder.path().join("reports");
        mkfifo(&pipe, Mode::S_IRWXU).unwrap();
        let mut options = File::options();
        options.read(true).custom_flags(nix::libc::O_NONBLOCK);
        let reports = options.write(true).open(pipe).unwrap();
        // A shell cannot trap a signal that it inherits as ignored, as SIGHUP is under `nohup`.
        let mut unshare = Command::new("env")
            .args(["--default-signal", "unshare"])
            .args(prefix(&folder, flags).split_whitespace())
            .args(command)
            .current_dir(&folder)
            .env("GIVEN", "a value")
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        Self {
            output: BufReader::new(unshare.stdout.take().unwrap()).lines(),
            unshare,
            folder,
            reports,
        }
    }

    /// With a grace period that no test sits out.
    fn script(flags: &str, script: &str) -> Self {
        Self::start(
            &format!("--grace-period=600s {flags}"),
            &["sh", "-c", script],
        )
    }

    fn server() -> Self {
        let mut container = Self::script("--restarts", SERVER);
        container.expect("ready");
        container
    }

    #[track_caller]
    fn expect(&mut self, line: &str) {
        assert_eq!(self.output.next().unwrap().unwrap(), line);
    }

    fn init(&self) -> Pid {
        let unshare = self.unshare.id();
        let children = fs::read_to_string(format!("/proc/{unshare}/task/{unshare}/children"));
        Pid::from_raw(children.unwrap().trim().parse().unwrap())
    }

    fn signal(&self, signal: Signal) {
        kill(self.init(), signal).unwrap();
    }

    fn status(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.init())).unwrap();
        let rest = status.lines().find_map(|line| line.strip_prefix(field));
        let number = rest.unwrap().split_whitespace().next();
        number.unwrap().parse().unwrap()
    }

    fn write(&self, name: &str, mut record: Value) {
        record["run"] = "id".into();
        let draft = self.folder.path().join("draft");
        fs::write(&draft, record.to_string()).unwrap();
        fs::rename(draft, self.folder.path().join(name)).unwrap();
    }

    fn allow_hold(&self, lease: Duration, grace_seconds: u64) {
        let until = (UNIX_EPOCH.elapsed().unwrap() + lease).as_millis();
        let hold = json!({"until": until, "gracePeriod": {"secs": grace_seconds, "nanos": 0}});
        self.write("1.json", json!({"hold": hold}));
    }

    fn stop(&self, timeout_seconds: u64) {
        let timeout = json!({"secs": timeout_seconds, "nanos": 0});
        let order = json!({"signal": 15, "timeout": timeout, "exitsZero": true});
        self.write("1-stop.json", order);
        self.signal(Signal::SIGTERM);
    }

    fn is_running(&mut self) -> bool {
        self.unshare.try_wait().unwrap().is_none()
    }

    /// Waits for the end, and gives the exit code and the termination message.
    fn end(&mut self) -> (i32, String) {
        let code = self.unshare.wait().unwrap().code().unwrap();
        let message = fs::read_to_string(self.folder.path().join("message"));
        (code, message.unwrap())
    }

    fn reports(&mut self) -> Vec<u8> {
        let mut bytes = vec![0; 100];
        let count = self.reports.read(&mut bytes).unwrap_or(0);
        bytes[..count].to_vec()
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        let _ = self.unshare.kill();
        let _ = self.unshare.wait();
    }
}

#[test]
fn it_exits_as_its_program_does() {
    for (script, want) in [("exit 0", 0), ("exit 7", 7), ("kill -KILL $$", 137)] {
        assert_eq!(Container::script("", script).end(), (want, String::new()));
    }
    assert_eq!(Container::script("--restarts", "exit 0").end().0, 0);
}

#[test]
fn a_command_that_is_not_found_fails_as_under_the_runtime() {
    for (program, want) in [
        ("absent", "executable file not found in $PATH"),
        ("/absent", "no such file or directory"),
        ("/etc/passwd", "permission denied"),
    ] {
        let (code, message) = Container::start("--grace-period=30s --restarts", &[program]).end();
        assert!(code == 128 && message.contains(want), "{code} {message}");
    }
}

#[test]
fn the_program_has_its_arguments_its_environment_and_nothing_of_the_inits() {
    let script = r#"echo "$GIVEN,$0,$1,$2"; for pid in 1 $$; do ls -l /proc/$pid/fd | grep -c 'reports$\|signalfd'; done"#;
    let mut shell = Container::start("--grace-period=30s", &["sh", "-c", script, "--", "", "-h"]);
    shell.expect("a value,--,,-h");
    shell.expect("2");
    shell.expect("0");

    let command = ["grep", "SigBlk", "/proc/self/status"];
    Container::start("--grace-period=30s", &command).expect("SigBlk:\t0000000000000000");
}

#[test]
fn the_program_has_the_terminal() {
    let folder = tempfile::tempdir().unwrap();
    // The fifth field is a process's group, and the eighth is the group that has the terminal.
    let check =
        r#"test -t 0 && set -- $(cat /proc/$$/stat) && test "$5 $8" = "$$ $$" && echo in front"#;
    let prefix = prefix(&folder, "--grace-period=30s");
    let output = Command::new("script")
        .args(["--quiet", "/dev/null", "--command"])
        .arg(format!("unshare {prefix} sh -c '{check}'"))
        .output()
        .unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), "in front");
}

#[test]
fn it_reaps_orphans() {
    let script =
        "orphan=$(sh -c 'true & echo $!'); while test -e /proc/$orphan; do sleep 0.1; done; exit 9";
    assert_eq!(Container::script("", script).end().0, 9);
}

#[test]
fn it_is_small_and_sleeps_until_a_signal_which_it_passes_on() {
    let mut server = Container::server();
    sleep(Duration::from_secs(1));
    let wakings = server.status("voluntary_ctxt_switches:");
    sleep(A_WHILE);
    assert_eq!(server.status("voluntary_ctxt_switches:"), wakings);
    let kibibytes = server.status("RssAnon:");
    assert!(kibibytes * 1024 < 1_000_000, "{kibibytes} KiB");
    server.signal(Signal::SIGHUP);
    server.expect("HUP");
    assert_eq!(server.reports(), [0; 0]);
}

#[test]
fn it_holds_the_stop_signal_until_the_daemon_releases_it() {
    let mut server = Container::server();
    server.allow_hold(Duration::from_secs(600), 600);
    server.signal(Signal::SIGTERM);
    sleep(A_WHILE);
    assert!(server.is_running());
    assert_eq!(server.reports(), [1, 0, 1, 0, 0]);
    server.write("1.json", json!({"releases": true, "aLaterField": 1}));
    server.expect("TERM");
    assert_eq!(server.end(), (3, String::new()));
}

#[test]
fn with_no_daemon_the_signal_is_still_passed_on_in_time() {
    let long = Duration::from_secs(600);
    let cases = [None, Some((A_WHILE, 600)), Some((long, 5))];
    for hold in cases {
        let mut server = Container::server();
        if let Some((lease, grace_seconds)) = hold {
            server.allow_hold(lease, grace_seconds);
        }
        let began = Instant::now();
        server.signal(Signal::SIGTERM);
        server.expect("TERM");
        assert!(began.elapsed() < Duration::from_secs(5), "{hold:?}");
        assert_eq!(server.end().0, 3);
    }
}

#[test]
fn a_signal_from_inside_the_container_is_not_held() {
    let script =
        "trap 'exit 4' TERM; until test -e 1.json; do sleep 0.1; done; kill 1; sleep 100 & wait";
    let mut container = Container::script("", script);
    container.allow_hold(Duration::from_secs(600), 600);
    assert_eq!(container.end().0, 4);
    assert_eq!(container.reports(), [0; 0]);
}

#[test]
fn a_crash_is_started_again_without_what_it_left_behind() {
    let script = "if test -e left; then test -e /proc/$(cat left) || echo clean; exit 0; fi
                  sleep 100 & echo $! >left; exit 5";
    let mut container = Container::script("--restarts", script);
    container.expect("clean");
    assert_eq!(container.end().0, 0);
    assert_eq!(container.reports(), [1, 0, 2, 0, 5]);
}

#[test]
fn in_bookends_stop_any_program_ends_with_0_and_needs_no_daemon() {
    let no_handler = format!("sh -c \"{SERVER}\"; exit 1");
    for (script, timeout_seconds, truth) in [
        (SERVER, 600, "it exited with 3"),
        (&no_handler, 600, "it was killed by SIGTERM"),
        ("trap '' TERM; echo ready; sleep 600", 1, "at its timeout"),
    ] {
        let mut container = Container::script("--restarts", script);
        container.expect("ready");
        container.stop(timeout_seconds);
        if script.contains("echo TERM") {
            container.expect("TERM");
        }
        let (code, message) = container.end();
        assert!(code == 0 && message.contains(truth), "{code} {message}");
    }
}
