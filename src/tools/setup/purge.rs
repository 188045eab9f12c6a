//! `node-setup --undo --purge`: leaves nothing of Bookend on a node.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::mount::{MntFlags, umount2};

use super::Setup;
use super::journal::Journal;
use super::unattended::wait_for_turn;
use crate::clients::cri::Cri;
use crate::host::files;
use crate::host::gate_folder::{self, GateFolder};
use crate::host::store::{self, Store};

impl Setup {
    pub(crate) fn purge(&self, state_folder: &Path, spread: Duration) -> Result<()> {
        self.wait_for_daemon_to_exit(state_folder)?;
        let gate_folder = Path::new(gate_folder::FOLDER);
        let journal = Journal::load(gate_folder)?;
        if journal.gate.is_some() || !journal.edits.is_empty() {
            wait_for_turn(spread);
        }
        self.undo()?;
        // Its off switch is in the folder.
        ensure!(
            !GateFolder::on_node().is_running(),
            "a gate that node-setup did not install is still running, so {} is left",
            gate_folder.display()
        );
        // The plugin folder and the one above it, if nothing else is in them.
        for folder in journal
            .gate
            .iter()
            .flat_map(|gate| gate.ancestors().skip(1).take(2))
        {
            if folder.components().any(|part| part.as_os_str() == "nri") {
                let _ = fs::remove_dir(folder);
            }
        }
        remove_folder(gate_folder)?;
        self.remove_state(state_folder)
    }

    fn wait_for_daemon_to_exit(&self, state_folder: &Path) -> Result<()> {
        let began = Instant::now();
        while File::open(state_folder.join("lock")).is_ok_and(|lock| files::is_locked(&lock)) {
            ensure!(
                began.elapsed() < self.timeout,
                "the daemon is still running; uninstall it first"
            );
            std::thread::sleep(Duration::from_millis(200));
        }
        Ok(())
    }

    /// A pod that still runs keeps its tokens and secrets. They go at the next reboot, since the folder is a tmpfs.
    fn remove_state(&self, state_folder: &Path) -> Result<()> {
        if !state_folder.exists() {
            return Ok(());
        }
        ensure!(
            store::is_state_folder(state_folder),
            "{} is not Bookend's state folder, so it is left (see --state-dir)",
            state_folder.display()
        );
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let running =
            runtime.block_on(async { Cri::new(&self.cri_socket)?.running(None).await })?;
        let store = Store::open(state_folder)?;
        let mut kept = 0;
        for uid in store.pods() {
            let folder = store.folder(&uid)?.path;
            // Records are files. What containers mount is in folders.
            let entries = fs::read_dir(&folder)?.flatten().map(|entry| entry.path());
            let mounted: Vec<_> = entries.filter(|path| path.is_dir()).collect();
            if running.contains_key(&uid) && !mounted.is_empty() {
                kept += 1;
                continue;
            }
            for path in mounted {
                // Only some are mount points.
                let _ = umount2(&path, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW);
            }
            remove_folder(&folder)?;
        }
        if kept > 0 {
            println!(
                "leaving the files of {kept} running pods in {}",
                state_folder.display()
            );
            return Ok(());
        }
        remove_folder(state_folder)
    }
}

fn remove_folder(folder: &Path) -> Result<()> {
    if !folder.exists() {
        return Ok(());
    }
    match fs::remove_dir_all(folder) {
        // A mount point can only be emptied.
        Err(_) if fs::read_dir(folder).is_ok_and(|mut left| left.next().is_none()) => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", folder.display())),
    }
}
