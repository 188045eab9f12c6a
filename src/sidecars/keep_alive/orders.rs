//! What the daemon tells a sidecar's init: its arguments, and two files.
//!
//! A later release's daemon may write for an earlier release's init. So the arguments never change, and the files only
//! gain fields.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::plan::InitPlan;
use crate::clients::nri::wire::Mount;
use crate::host::files::{Access, FileAttributes};
use crate::host::gate_folder::GateFolder;
use crate::host::store::Folder;
use crate::model::text;
use crate::model::time::Moment;
use crate::sidecars::start::hook::read_only_mount;

pub(crate) const SUBCOMMAND: &str = "sidecar-init";
/// Paths inside the container.
const PROGRAM: &str = "/.bookend/sidecar-init";
const MOUNTED_FOLDER: &str = "/.bookend/orders";
/// The same folder, in the pod's folder on the host. No provider's name has a dot.
pub(super) const FOLDER: &str = "init.d";
/// How long before the end of the grace period a sidecar gets its signal, whatever still runs.
pub(crate) const LAST_CALL: Duration = Duration::from_secs(2);

/// The init's arguments.
#[derive(Clone, Debug, clap::Args)]
pub(crate) struct Arguments {
    /// The container's id. Orders for another run of the sidecar do not count.
    #[arg(long)]
    pub run: String,
    #[arg(long)]
    pub index: u16,
    #[arg(long)]
    pub restarts: bool,
    #[arg(long, value_parser = text::duration)]
    pub grace_period: Duration,
    #[arg(long, default_value = MOUNTED_FOLDER)]
    pub folder: PathBuf,
    #[arg(long)]
    pub termination_log: String,
    #[arg(last = true, required = true)]
    pub command: Vec<std::ffi::OsString>,
}

/// What goes in front of the sidecar's command.
pub(crate) fn prefix(plan: &InitPlan, run: &str, termination_log: &str) -> Vec<String> {
    let mut words = vec![
        PROGRAM.into(),
        SUBCOMMAND.into(),
        format!("--run={run}"),
        format!("--index={}", plan.index),
        format!("--grace-period={}s", plan.grace_period.as_secs()),
        format!("--termination-log={termination_log}"),
    ];
    if plan.restarts {
        words.push("--restarts".into());
    }
    words.push("--".into());
    words
}

/// Whether a container with this id and this command has the init. Another plugin may have put its own in front.
pub(crate) fn has_init(run: &str, command: &[String]) -> bool {
    let ours = [PROGRAM, SUBCOMMAND, &format!("--run={run}")];
    command.windows(ours.len()).any(|words| words == ours)
}

/// The mounts that the init needs. `folder` is the pod's, on the host.
pub(crate) fn mounts(folder: &Path) -> [Mount; 2] {
    [
        read_only_mount(&GateFolder::on_node().start_hook(), PROGRAM),
        read_only_mount(&folder.join(FOLDER), MOUNTED_FOLDER),
    ]
}

/// Whether any of the pod's sidecars may have been given the init.
pub(crate) fn is_prepared(folder: &Folder) -> bool {
    folder.path.join(FOLDER).exists()
}

/// What holds for a run until the daemon says otherwise.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Orders {
    pub run: String,
    pub stop_signal: Option<i32>,
    /// The pod no longer asks for the init, which is then to change nothing.
    pub stands_down: bool,
    pub hold: Option<Hold>,
    /// The stop signal is to be passed on.
    pub releases: bool,
    /// The pod is being deleted, so the code with which the sidecar answers that signal is not to count.
    pub exits_zero: bool,
    /// These two are for the next daemon.
    pub signalled: Option<Moment>,
    pub restarts_so_far: u32,
}

/// Leave to hold the stop signal back. It runs out unless the daemon renews it, so no init waits long for a dead one.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Hold {
    pub until: Moment,
    /// From the signal until kubelet's SIGKILL.
    pub grace_period: Duration,
}

/// The main containers have finished, and Bookend is stopping the sidecar. From here on the init needs no daemon.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct StopOrder {
    pub run: String,
    pub signal: i32,
    pub timeout: Duration,
    pub exits_zero: bool,
}

/// All that the daemon has said to one run.
#[derive(Debug, Default)]
pub(crate) struct Word {
    pub orders: Orders,
    pub stop: Option<StopOrder>,
}

fn read_file<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&std::fs::read(path).ok()?).ok()
}

impl Word {
    /// As the init reads it. What cannot be read has not been said.
    pub(crate) fn read(arguments: &Arguments) -> Self {
        let Arguments {
            run, index, folder, ..
        } = arguments;
        let orders = read_file::<Orders>(&folder.join(format!("{index}.json")));
        let stop = read_file::<StopOrder>(&folder.join(format!("{index}-stop.json")));
        Self {
            orders: orders.filter(|them| them.run == *run).unwrap_or_default(),
            stop: stop.filter(|stop| stop.run == *run),
        }
    }
}

pub(super) fn for_pod<'a>(
    folder: &Folder,
    mode: u32,
    selinux_context: &'a str,
) -> FileAttributes<'a> {
    FileAttributes {
        access: Access {
            mode,
            user: 0,
            group: 0,
        },
        context: folder.context(selinux_context),
    }
}

fn save(folder: &Folder, name: &str, record: &impl Serialize, selinux_context: &str) -> Result<()> {
    folder.write(
        &format!("{FOLDER}/{name}.json"),
        &serde_json::to_vec(record)?,
        Some(for_pod(folder, 0o644, selinux_context)),
    )
}

impl Orders {
    /// Those for the sidecar's last run that had any.
    pub(crate) fn load(folder: &Folder, index: u16) -> Self {
        let record = folder.load(&format!("{FOLDER}/{index}"));
        record.unwrap_or_default()
    }

    pub(crate) fn save(&self, folder: &Folder, index: u16, selinux_context: &str) -> Result<()> {
        save(folder, &index.to_string(), self, selinux_context)
    }
}

impl StopOrder {
    pub(crate) fn save(&self, folder: &Folder, index: u16, selinux_context: &str) -> Result<()> {
        save(folder, &format!("{index}-stop"), self, selinux_context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_run_that_was_given_the_init_has_it() {
        let plan = InitPlan {
            index: 1,
            restarts: true,
            grace_period: Duration::ZERO,
        };
        let command = prefix(&plan, "id", "");
        assert!(has_init("id", &command));
        assert!(has_init(
            "id",
            &[vec!["other".into()], command.clone()].concat()
        ));
        assert!(!has_init("another", &command));
        assert!(!has_init("id", &[PROGRAM.into()]));
    }
}
