//! The start hook: the helper, which runc runs inside a main container just before that container's program.
//!
//! It waits on a file that the daemon writes, and so needs neither the daemon nor anything of the image. A later
//! release's daemon may write the file for an earlier release's hook, so the arguments never change, and the
//! file only gains fields.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::progress::{self, Readiness};
use crate::clients::nri::wire::{Hook, Hooks, Mount};
use crate::host::files::{Access, FileAttributes};
use crate::host::gate_folder::GateFolder;
use crate::host::store::{self, Folder};

pub(crate) const SUBCOMMAND: &str = "start-hook";
/// Paths inside the container. They are at the root, where no volume can be in the way.
const PROGRAM: &str = "/.bookend/start-hook";
const STATE_FOLDER: &str = "/.bookend/start";
const STATE_FILE: &str = "/.bookend/start/state.json";
/// The same folder and file, in the pod's folder on the host.
const FOLDER: &str = "start";
const RECORD: &str = "start/state";

/// The state of a pod's wait. The hook reads it, and so do the gate and a daemon that takes the pod over.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Record {
    /// The main containers that had not started when the wait began.
    pub mains: Vec<String>,
    pub progress: Readiness,
    /// The ids of the runs that had ended before this round of the wait began.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_runs: Vec<String>,
    /// The ids of the sidecars' runs that were found ready. With none, the pod never waits again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ready_runs: Vec<String>,
}

impl Record {
    pub(crate) fn new(mains: Vec<String>, progress: Readiness) -> Self {
        Self {
            mains,
            progress,
            earlier_runs: Vec::new(),
            ready_runs: Vec::new(),
        }
    }

    pub(crate) fn read(folder: &Folder) -> Result<Option<Self>> {
        folder.read(RECORD)
    }

    pub(crate) fn save(&self, folder: &Folder, selinux_context: &str) -> Result<()> {
        let attributes = FileAttributes {
            access: Access {
                mode: 0o644,
                user: 0,
                group: 0,
            },
            context: folder.context(selinux_context),
        };
        let json = serde_json::to_vec(self)?;
        folder.write(&format!("{RECORD}.json"), &json, Some(attributes))
    }
}

/// The main containers that may not run yet, as the daemon last recorded it.
pub(crate) fn held_mains(state_folder: &Path, uid: &str) -> Vec<String> {
    match store::peek(state_folder, uid, RECORD) {
        Some(Record {
            mains, progress, ..
        }) if progress != Readiness::Ready => mains,
        _ => Vec::new(),
    }
}

pub(crate) fn read_only_mount(source: &Path, destination: &str) -> Mount {
    Mount {
        destination: destination.into(),
        kind: "bind".into(),
        source: source.display().to_string(),
        options: ["rbind", "rprivate", "ro", "nosuid", "nodev"]
            .map(String::from)
            .into(),
    }
}

/// The mounts that the hook needs. `folder` is the pod's, on the host.
pub(crate) fn mounts(folder: &Path) -> [Mount; 2] {
    [
        read_only_mount(&GateFolder::on_node().start_hook(), PROGRAM),
        read_only_mount(&folder.join(FOLDER), STATE_FOLDER),
    ]
}

pub(crate) fn hooks(timeout: Duration, termination_log: &str) -> Hooks {
    let hook = Hook {
        path: PROGRAM.into(),
        args: vec![
            PROGRAM.into(),
            SUBCOMMAND.into(),
            format!("--timeout={}ms", timeout.as_millis()),
            format!("--termination-log={termination_log}"),
        ],
        // With none, runc would hand on the container's.
        env: vec!["PATH=/".into()],
    };
    Hooks {
        start_container: vec![hook],
    }
}

/// Fails a container's start where there is no hook to do it.
///
/// NRI can refuse a creation, but kubelet then tries again for ever. So this is a mount that no runtime can make,
/// because nothing is below `/dev/null`. The runtime's error quotes the path, and becomes the termination message.
pub(crate) fn failing_mount(message: &str) -> Mount {
    // With no slash, the message cannot lead to any other path. The runtime would escape quotes.
    let name = message.replace(['/', '"', '\\'], " ");
    read_only_mount(
        &Path::new("/dev/null").join(format!("({name})")),
        STATE_FOLDER,
    )
}

/// Runs in the container. Says whether the container's program may run.
pub(crate) fn run(timeout: Duration, termination_log: &Path) -> bool {
    let Err(message) = wait(Path::new(STATE_FILE), timeout) else {
        return true;
    };
    eprintln!("{message}");
    // The message is in the container's log in any case.
    let _ = std::fs::write(termination_log, message);
    false
}

/// Gives the termination message if the program may not run.
fn wait(state_file: &Path, timeout: Duration) -> Result<(), String> {
    let began = Instant::now();
    let mut reason = "Bookend has said nothing of the sidecars".to_owned();
    loop {
        let json = std::fs::read(state_file).unwrap_or_default();
        match serde_json::from_slice(&json).map(|record: Record| record.progress) {
            Ok(Readiness::Ready) => return Ok(()),
            Ok(Readiness::Failed(why)) => return Err(progress::not_started(&why)),
            Ok(Readiness::Waiting(why)) => reason = why,
            Err(_) => {}
        }
        if began.elapsed() >= timeout {
            return Err(progress::timed_out(timeout, &reason));
        }
        // It polls because a user has only 128 inotify instances on the whole node.
        let pause = began.elapsed() / 500;
        std::thread::sleep(pause.clamp(Duration::from_millis(4), Duration::from_millis(100)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hook_does_what_the_file_says_and_keeps_its_own_time() {
        let timed_out = "Not started by Bookend: after its start-timeout of 30ms,";
        for (progress, want) in [
            (r#"{"state": "ready"}"#, Ok(())),
            (
                r#"{"state": "failed", "reason": "it is gone"}"#,
                Err("Not started by Bookend: it is gone".into()),
            ),
            (
                r#"{"state": "waiting", "reason": "db is not ready"}"#,
                Err(format!("{timed_out} db is not ready")),
            ),
            (
                "damaged",
                Err(format!(
                    "{timed_out} Bookend has said nothing of the sidecars"
                )),
            ),
        ] {
            let file = tempfile::NamedTempFile::new().unwrap();
            let record = format!(r#"{{"mains": ["main"], "progress": {progress}}}"#);
            std::fs::write(&file, record).unwrap();
            assert_eq!(wait(file.path(), Duration::from_millis(30)), want);
        }
    }

    #[test]
    fn mains_are_held_until_the_record_says_that_the_sidecars_are_ready() {
        let root = tempfile::tempdir().unwrap();
        let store = store::Store::open(root.path()).unwrap();
        let folder = store.folder("a-1").unwrap();
        assert!(held_mains(root.path(), "a-1").is_empty());
        for (progress, want) in [
            (Readiness::Waiting("db is not ready".into()), vec!["main"]),
            (Readiness::Failed("db has exited".into()), vec!["main"]),
            (Readiness::Ready, vec![]),
        ] {
            let mains = vec!["main".into()];
            folder.save(RECORD, &Record::new(mains, progress)).unwrap();
            assert_eq!(held_mains(root.path(), "a-1"), want);
        }
    }

    #[test]
    fn no_message_makes_the_failing_mount_a_real_one() {
        for message in ["../../etc", "/etc", "..", ""] {
            let source = path_clean::clean(failing_mount(message).source);
            assert_eq!(source.parent(), Some(Path::new("/dev/null")), "{message}");
        }
    }
}
