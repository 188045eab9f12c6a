//! The gate: the helper, started by containerd as its last plugin, refusing containers that need the daemon
//! and that the daemon has not seen.
//!
//! containerd never restarts a plugin. So each gate keeps a supervisor beside it, a second process that takes its place
//! when it dies or freezes, and that then starts a supervisor of its own. All of them end when containerd does.

mod aside;
mod bundles;
mod peer;
mod plugin;
mod process;
mod settings;
mod socket;

use std::path::Path;

pub(crate) use self::process::{SUPERVISOR_SUBCOMMAND, supervise};
pub use crate::compat::gate::*;
use crate::host::gate_folder;

/// Whether containerd started this process as a plugin of its own.
pub fn is_invoked() -> bool {
    std::env::args_os()
        .next()
        .is_some_and(|program| Path::new(&program).ends_with(gate_folder::FILE_NAME))
        && std::env::args_os().len() == 1
}

/// Serves until containerd goes away.
pub fn run() -> anyhow::Result<()> {
    process::run_launched(socket::inherited()?)
}
