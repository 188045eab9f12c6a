//! Starts and ends a node: etcd, the API server, the controllers, the scheduler, kubelet, containerd and runc.
//!
//! Three processes take part, all of them this program. The caller holds a pipe to a warden. The warden makes the
//! cgroups and starts the node's init in new namespaces. When the pipe closes, however the caller ended, the warden
//! kills that init, with which the kernel ends every process and mount of the node, and removes the cgroups.

mod cgroups;
mod files;
pub mod incidents;
pub mod init;
pub mod member;
mod place;

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

pub use self::files::issue_certificate;
use self::place::Place;
use crate::{WAIT_LIMIT, command, pause, tools};

pub const NAME: &str = "node1";
pub const ADDRESS: &str = "192.0.2.1";
/// Where tests put their stand-in for the metadata service.
pub const METADATA_ADDRESS: &str = "192.0.2.2:80";
/// There is no kube-proxy, so Vault's Service has an address of the node.
pub const SERVICE_ADDRESS: &str = "203.0.113.10";
/// That of the Service `kubernetes`, which the node forwards to the API server.
const API_SERVICE_ADDRESS: &str = "203.0.113.1";
/// Laid out as on AKS.
pub const KUBECONFIG: &str = "/var/lib/kubelet/kubeconfig";
pub const CA: &str = "/etc/kubernetes/certs/ca.crt";
/// The node's folder, as seen from inside.
pub const FOLDER: &str = "/run/node";

pub struct Options<'a> {
    pub folder: PathBuf,
    pub containerd: &'a Path,
    pub images: &'a Path,
    pub bookend: &'a Path,
    pub nri: bool,
}

/// Dropping it ends the node. Its logs stay in its folder.
pub struct Node {
    pub folder: PathBuf,
    warden: Child,
    init: String,
}

impl Node {
    /// The running program has to hand `node-warden FOLDER` to `warden`, and `node-init FOLDER` to `init::run`.
    pub fn start(options: Options<'_>) -> Result<Self> {
        let folder = options.folder;
        let programs = tools::node_programs()?;
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(folder.join("bin"))?;
        let found = programs
            .join("bin")
            .read_dir()?
            .chain(options.containerd.read_dir()?)
            .flatten()
            .map(|entry| entry.path());
        for program in found.chain([options.bookend.to_owned()]) {
            std::os::unix::fs::symlink(
                &program,
                folder
                    .join("bin")
                    .join(program.file_name().context("no name")?),
            )?;
        }
        std::os::unix::fs::symlink(tools::old_runc()?, folder.join("bin/old-runc"))?;
        std::os::unix::fs::symlink(options.images, folder.join("images"))?;
        std::os::unix::fs::symlink(programs.join("lib/cni"), folder.join("cni"))?;
        fs::write(
            folder.join("containerd.toml"),
            files::containerd_config(options.nri),
        )?;
        // For the nodes that join this one.
        std::os::unix::fs::symlink(std::env::current_exe()?, folder.join(member::RUNNER))?;
        std::os::unix::fs::symlink(&folder, folder.join(member::MACHINES_PATH))?;
        Self::launch(&std::env::current_exe()?, folder)?.booted()
    }

    fn launch(runner: &Path, folder: PathBuf) -> Result<Self> {
        let log = File::create(folder.join("init.log"))?;
        let mut warden = Command::new(runner);
        // In a process group of its own, where Ctrl-C does not reach it.
        warden
            .arg("node-warden")
            .arg(&folder)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(log.try_clone()?)
            .stderr(log);
        Ok(Self {
            folder,
            warden: warden.spawn()?,
            init: String::new(),
        })
    }

    fn booted(mut self) -> Result<Self> {
        let began = Instant::now();
        while !self.folder.join("ready").exists() {
            let log = || fs::read_to_string(self.folder.join("init.log")).unwrap_or_default();
            let going = began.elapsed() < WAIT_LIMIT * 4
                && !self.folder.join("failed").exists()
                && self.warden.try_wait()?.is_none();
            ensure!(
                going,
                "the node did not start; its logs are in {}\n{}",
                self.folder.display(),
                log()
            );
            pause(0.1);
        }
        self.init = fs::read_to_string(self.folder.join("init.pid"))?;
        Ok(self)
    }

    /// Ends the node as Ctrl-C would, by closing the warden's pipe, and checks its logs and that nothing is left of it.
    pub fn end(self) -> Result<()> {
        incidents::check(&self.folder)?;
        let group = format!("bookend-node-{}", self.warden.id());
        let init = format!("/proc/{}", self.init);
        drop(self);
        let groups = crate::run(&mut command(
            "find /sys/fs/cgroup -ignore_readdir_race -name bookend-node-* -prune",
            &[],
        ))?;
        ensure!(
            !Path::new(&init).exists() && !groups.lines().any(|path| path.ends_with(&group)),
            "the node left something behind"
        );
        Ok(())
    }

    /// A command that runs on the node, as the cluster's administrator.
    pub fn command(&self, program: &Path) -> Command {
        let mut command = command(
            &format!("nsenter -t {} -n -m -p -u -i -C --wdns=/", self.init),
            &[&program],
        );
        command.env_clear().envs(init::environment()).env(
            "XDG_CACHE_HOME",
            tools::cache().parent().unwrap_or(Path::new("/")),
        );
        command
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        drop(self.warden.stdin.take());
        let _ = self.warden.wait();
    }
}

pub fn warden(folder: &Path) -> Result<()> {
    let groups = cgroups::Groups::make()?;
    let namespaces = "unshare --net --mount --pid --uts --ipc --fork --kill-child --mount-proc";
    // Under `nohup`, the node would otherwise inherit SIGHUP as ignored.
    let mut unshare = command(
        &format!("env --default-signal {namespaces}"),
        &[&std::env::current_exe()?, &"node-init", &folder],
    );
    let mut unshare = unshare
        .envs([groups.variable()?])
        .stdin(Stdio::null())
        .spawn()?;
    let init = loop {
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", unshare.id()))
            .unwrap_or_default();
        if let Ok(pid) = children.trim().parse() {
            break Pid::from_raw(pid);
        }
        ensure!(
            unshare.try_wait()?.is_none(),
            "cannot make the node's namespaces"
        );
        pause(0.01);
    };
    let place = Place::of(folder);
    let hold = || {
        fs::write(folder.join("init.pid"), init.to_string())?;
        if !place.is_first() {
            member::plug_in(place, init)?;
        }
        anyhow::Ok(std::io::stdin().read(&mut [0])?)
    };
    let held = hold();
    if unshare.try_wait()?.is_none() {
        kill(init, Signal::SIGKILL)?;
        unshare.wait()?;
    }
    // Another node may boot again.
    if place.is_first() {
        let _ = fs::remove_dir_all(folder.join("data"));
    }
    held.map(drop)
}

/// One of the node's programs, from inside. Its init starts it again whenever it exits, unless it is held.
pub struct Service(pub &'static str);

impl Service {
    fn file(&self, ending: &str) -> PathBuf {
        Path::new(FOLDER).join(format!("{}.{ending}", self.0))
    }

    pub fn pid(&self) -> Option<Pid> {
        fs::read_to_string(self.file("pid"))
            .ok()?
            .parse()
            .ok()
            .map(Pid::from_raw)
    }

    pub fn stop(&self) {
        fs::write(self.file("hold"), "").unwrap();
        crate::until_true("a service to stop", || {
            self.pid()
                .inspect(|pid| _ = kill(*pid, Signal::SIGKILL))
                .is_none()
        });
    }

    /// Starts it with these arguments added to its usual ones, and waits until it works.
    pub fn start(&self, more: &str) {
        fs::write(self.file("args"), more).unwrap();
        let _ = fs::remove_file(self.file("hold"));
        crate::until_true("a service to start", || {
            self.pid().is_some() && init::works(self.0)
        });
    }

    pub fn restart(&self) {
        self.stop();
        self.start("");
    }
}

fn containerd_is_one_of(versions: &[&str]) -> bool {
    let said = crate::must("containerd --version").replace(" v", " ");
    versions.iter().any(|version| said.contains(version))
}

/// Whether the node's containerd has validators, as 2.2 and later have.
pub fn containerd_validates() -> bool {
    !containerd_is_one_of(&[" 1.", " 2.0.", " 2.1."])
}

/// Whether a plugin can change a container's command, which came with the validators.
pub fn containerd_changes_commands() -> bool {
    containerd_validates()
}

/// Whether it sends a plugin a large state in parts, as all do but Debian's 1.7.
pub fn containerd_splits_state() -> bool {
    !containerd_is_one_of(&[" 1.7.24"])
}

/// How often containerd's log has this text.
pub fn containerd_logged(text: &str) -> usize {
    String::from_utf8_lossy(&fs::read(format!("{FOLDER}/containerd.log")).unwrap())
        .matches(text)
        .count()
}

/// Stands in for `systemctl restart containerd`, since the node has no systemd. It waits for nothing.
pub const RESTART_CONTAINERD: &str = "p=$(cat /run/node/containerd.pid) || exit 0; kill $p; while kill -0 $p 2>/dev/null; do sleep 0.1; done";
