//! `bookend-helper`: the gate, the start hook and the sidecars' init, in a program that is small enough to lock in memory.
//!
//! The linker leaves out all that these commands do not reach, and `tests/helper.rs` checks the result. `bookend` has the
//! same commands, for a node that has no helper.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::gate;
use crate::host::helper;
use crate::model::text;
use crate::sidecars::keep_alive::{init, orders};
use crate::sidecars::start::hook;

/// Bookend's gate, start hook and init for sidecars. Keep it in the same folder as `bookend`, which installs it where it is needed.
#[derive(Parser)]
#[command(name = helper::FILE_NAME, version, arg_required_else_help = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
pub(super) enum Command {
    #[command(name = gate::SUPERVISOR_SUBCOMMAND, hide = true)]
    SuperviseGate { containerd: i32, gate: i32 },
    #[command(name = hook::SUBCOMMAND, hide = true)]
    StartHook {
        #[arg(long, value_parser = text::duration)]
        timeout: Duration,
        #[arg(long)]
        termination_log: PathBuf,
    },
    #[command(name = orders::SUBCOMMAND, hide = true)]
    SidecarInit(orders::Arguments),
    #[command(name = helper::DESCRIBE_SUBCOMMAND, hide = true)]
    DescribeBuild,
}

impl Command {
    pub(super) fn run(self) -> Result<bool> {
        match self {
            Self::SuperviseGate { containerd, gate } => gate::supervise(containerd, gate)?,
            Self::StartHook {
                timeout,
                termination_log,
            } => return Ok(hook::run(timeout, &termination_log)),
            Self::SidecarInit(arguments) => std::process::exit(init::run(&arguments)?.into()),
            Self::DescribeBuild => println!("{}", helper::describe_build()?),
        }
        Ok(true)
    }
}

pub(super) fn run() -> Result<bool> {
    if gate::is_invoked() {
        return gate::run().map(|()| true);
    }
    Cli::parse().command.run()
}
