//! `bookend node-setup`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::node::{Sockets, StateDir};
use crate::host;
use crate::host::gate_folder::GateFolder;
use crate::host::helper::Helper;
use crate::model::{config, text};
use crate::tools::setup::{Gate, Setup, install_unattended, user_data, user_data_with_policy};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Also install the gate, which refuses containers that need identity while the daemon is down
    #[arg(long, conflicts_with = "undo")]
    gate: bool,
    /// Have containerd 2.2 or later refuse every container while the gate is away. --gate without it lifts that
    #[arg(long, requires = "gate")]
    require_gate: bool,
    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// For a DaemonSet: exit 0 after a failure, which the daemon then reports, and do not repeat a restart that failed
    #[arg(long, conflicts_with_all = ["undo", "dry_run", "print"])]
    unattended: bool,
    /// With --unattended or --purge: before a restart of containerd, wait a random time of up to this
    #[arg(long, value_name = "WAIT", default_value = "0s", value_parser = text::duration)]
    spread: Duration,
    /// Print a script that does the same, for a node's user data
    #[arg(long, conflicts_with_all = ["undo", "dry_run"])]
    print: bool,
    /// Bookend's image, which that script takes the program from [default: the script's $BOOKEND_IMAGE]
    #[arg(long, env = "BOOKEND_IMAGE")]
    image: Option<String>,
    /// Bookend's configuration, by which that script's gate goes until the daemon has started [default: labels and annotations alone]
    #[arg(long, value_name = "FILE", requires_all = ["print", "gate"])]
    config: Option<PathBuf>,
    /// Put containerd's configuration back, and remove the gate
    #[arg(long)]
    undo: bool,
    /// With --undo: once the daemon has exited, also remove all of its files that no running pod uses
    #[arg(long, requires = "undo", conflicts_with = "dry_run")]
    purge: bool,
    /// Switch the gate off until the next --gate, then wait this long. The chart does this when it is uninstalled
    #[arg(long, value_name = "WAIT", value_parser = text::duration, exclusive = true)]
    retire_gate: Option<Duration>,
    #[arg(
        long,
        value_name = "FILE",
        default_value = "/etc/containerd/config.toml"
    )]
    containerd_config: PathBuf,
    /// The containerd program, which checks the result
    #[arg(long, value_name = "PROGRAM", default_value = "containerd")]
    containerd: PathBuf,
    #[arg(
        long,
        value_name = "COMMAND",
        default_value = "systemctl restart containerd"
    )]
    restart_command: String,
    /// How long containerd has to come back, before the change is rolled back
    #[arg(long, value_name = "WAIT", default_value = "60s", value_parser = text::duration)]
    timeout: Duration,
    #[command(flatten)]
    sockets: Sockets,
    #[command(flatten)]
    state: StateDir,
}

fn gate_program() -> Result<Vec<u8>> {
    let helper = Helper::find();
    if let Some(why) = &helper.fallback_reason {
        println!("the gate is this whole program, which takes more memory than its helper: {why}");
    }
    std::fs::read(&helper.path).with_context(|| format!("cannot read {}", helper.path.display()))
}

pub(super) fn run(arguments: Arguments) -> Result<()> {
    let Arguments {
        containerd_config: config,
        containerd,
        restart_command: restart,
        timeout,
        dry_run,
        ..
    } = arguments;
    let Sockets {
        nri_socket,
        cri_socket,
    } = arguments.sockets;
    if arguments.print {
        let paths = [
            ("containerd-config", &config),
            ("containerd", &containerd),
            ("nri-socket", &nri_socket),
            ("cri-socket", &cri_socket),
        ];
        let mut flags: Vec<_> = paths
            .iter()
            .map(|(flag, path)| format!("--{flag}={}", path.display()))
            .collect();
        flags.extend([
            format!("--restart-command={restart}"),
            format!("--timeout={}ms", timeout.as_millis()),
        ]);
        flags.extend(arguments.gate.then(|| "--gate".into()));
        flags.extend(arguments.require_gate.then(|| "--require-gate".into()));
        let image = arguments.image.as_deref();
        let script = match arguments.config.as_deref() {
            Some(file) => user_data_with_policy(image, &flags, &config::load(Some(file))?)?,
            None => user_data(image, &flags),
        };
        print!("{script}");
        return Ok(());
    }
    ensure!(
        nix::unistd::geteuid().is_root(),
        "node-setup changes containerd's configuration; run it as root"
    );
    if let Some(wait) = arguments.retire_gate {
        GateFolder::on_node()
            .retire()
            .context("cannot switch the gate off")?;
        println!("the gate is off");
        std::thread::sleep(wait);
        return Ok(());
    }
    let program = arguments.gate.then(gate_program).transpose()?;
    let setup = Setup {
        config,
        containerd,
        restart,
        timeout,
        cri_socket,
        nri_socket,
        dry_run,
    };
    let gate = program.as_deref().map(|program| Gate {
        program,
        is_required: arguments.require_gate,
    });
    if arguments.unattended {
        let result =
            host::in_host_mounts(|| Ok(install_unattended(&setup, gate, arguments.spread)));
        if let Err(error) = result.map_err(anyhow::Error::from).flatten() {
            eprintln!("bookend: node-setup failed, and the daemon starts without it: {error:#}");
        }
        return Ok(());
    }
    let work = || match (arguments.undo, arguments.purge) {
        (true, true) => setup.purge(&arguments.state.state_dir, arguments.spread),
        (true, false) => setup.undo(),
        (false, _) => setup.install(gate),
    };
    host::in_host_mounts(|| Ok(work()))?
}
