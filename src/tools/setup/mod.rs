//! `bookend node-setup`: turns NRI on in containerd, installs the gate, and undoes both. It blocks, and is meant to be
//! run where paths are the host's.

mod change;
mod edits;
mod journal;
mod purge;
mod script;
mod toml;
mod unattended;
mod validator;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use toml_edit::DocumentMut;

use self::change::Change;
use self::edits::Edits;
use self::journal::Journal;
pub use self::script::user_data;
pub(crate) use self::script::user_data_with_policy;
pub(crate) use self::unattended::install_unattended;
use crate::clients::cri::Cri;
use crate::host::HOST_PATH;
use crate::host::files;
use crate::host::gate_folder::{self, GateFolder};
use crate::model::text;

pub struct Setup {
    pub config: PathBuf,
    pub containerd: PathBuf,
    pub restart: String,
    pub timeout: Duration,
    pub cri_socket: PathBuf,
    pub nri_socket: PathBuf,
    pub dry_run: bool,
}

/// The gate that is wanted.
#[derive(Clone, Copy)]
pub(crate) struct Gate<'a> {
    /// The helper's bytes.
    pub program: &'a [u8],
    /// containerd is to refuse every container while the gate is away.
    pub is_required: bool,
}

fn run(command: &mut Command) -> Result<String> {
    let path = std::env::var("PATH").map_or(HOST_PATH.into(), |own| format!("{own}:{HOST_PATH}"));
    let name = command.get_program().display().to_string();
    let output = command
        .env("PATH", path)
        .output()
        .with_context(|| format!("cannot run {name}"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{name} failed ({}): {}",
        output.status,
        text::clip(said.trim(), 1000)
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

impl Setup {
    fn say(&self, would: &str, did: &str, what: impl std::fmt::Display) {
        println!("{} {what}", if self.dry_run { would } else { did });
    }

    /// Has containerd read its configuration, and gives all that it makes of it.
    fn dump(&self) -> Result<DocumentMut> {
        let mut command = Command::new(&self.containerd);
        if self.config.exists() {
            command.arg("--config").arg(&self.config);
        }
        let dump = run(command.args(["config", "dump"]))
            .context("containerd cannot check its configuration (see --containerd)")?;
        toml::parse(&dump)
    }

    /// `gate` is the bytes of the gate's program, if the gate is wanted.
    pub fn apply(&self, gate: Option<&[u8]>) -> Result<()> {
        self.install(gate.map(|program| Gate {
            program,
            is_required: false,
        }))
    }

    pub(crate) fn install(&self, gate: Option<Gate<'_>>) -> Result<()> {
        Change::work_out(self, gate)?.make()
    }

    pub fn undo(&self) -> Result<()> {
        let folder = Path::new(gate_folder::FOLDER);
        let journal = Journal::load(folder)?;
        let mut changed = false;
        let mut kept = Vec::new();
        // The configuration comes first. A containerd that requires a gate which is gone starts no container.
        for (path, edit) in &journal.edits {
            match journal::read(path)? {
                now if now == edit.before => {}
                Some(now) if now == edit.after => {
                    self.say("would restore", "restoring", path.display());
                    changed = true;
                    if !self.dry_run {
                        journal::write(path, edit.before.as_deref())?;
                    }
                }
                _ => kept.push(format!(
                    "{} has changed since, and is left as it is; the original is {}",
                    path.display(),
                    Journal::backup(folder, path).display()
                )),
            }
        }
        let locks = [
            GateFolder::on_node().presence(),
            GateFolder::on_node().supervisor_lock(),
        ]
        .map(fs::File::open);
        if let Some(path) = journal.gate.as_ref().filter(|path| path.exists()) {
            self.say("would remove", "removing", path.display());
            changed = true;
            if !self.dry_run {
                self.lift_gate_requirement()?;
                remove_gate(path)?;
            }
        }
        if !changed {
            println!("nothing to undo");
        } else if !self.dry_run {
            self.restart(self.timeout, || {
                !locks.iter().flatten().any(files::is_locked)
            })?;
        }
        if !kept.is_empty() {
            bail!("{}", kept.join("; "));
        }
        if !self.dry_run {
            files::remove(&Journal::path(folder))?;
            files::remove(&GateFolder::on_node().setup_failure_record())?;
        }
        Ok(())
    }

    /// Takes the gate out of `required_plugins` wherever it still stands, even in a file that someone has changed.
    fn lift_gate_requirement(&self) -> Result<()> {
        let mut edits = Edits::new(&self.config);
        edits.lift_gate_requirement()?;
        for (path, edit) in &edits.files {
            println!(
                "taking the gate out of required_plugins in {}",
                path.display()
            );
            journal::write(path, Some(&edit.after))?;
        }
        ensure!(
            !validator::is_required(&self.dump()?),
            "containerd still requires the gate, so it is left in place; take {} out of required_plugins",
            gate_folder::PLUGIN_NAME
        );
        Ok(())
    }

    fn nri_answers(&self) -> bool {
        UnixStream::connect(&self.nri_socket).is_ok()
    }

    /// Restarts containerd, and waits until CRI answers and `working` holds. Containers keep running.
    fn restart(&self, timeout: Duration, working: impl Fn() -> bool) -> Result<()> {
        println!("restarting containerd");
        run(Command::new("sh").args(["-c", &self.restart]))
            .context("cannot restart containerd (see --restart-command)")?;
        let began = Instant::now();
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(async {
                while Cri::new(&self.cri_socket)?.running(None).await.is_err() || !working() {
                    ensure!(
                        began.elapsed() < timeout,
                        "containerd did not come back in working order within {timeout:?}"
                    );
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
                Ok(())
            })
    }
}

fn install_gate(path: &Path, program: &[u8]) -> Result<()> {
    let plugins = path.parent().context("the plugin folder has no name")?;
    if fs::read(path).ok().as_deref() != Some(program) {
        println!("installing {}", path.display());
        fs::create_dir_all(plugins)?;
        // Staged outside the plugin folder: any program in there with another name keeps containerd from starting.
        let staging = plugins.with_file_name(".bookend-new");
        let tried = plugins.with_file_name(".bookend-gate");
        files::replace_durably(&tried, &staging, program, 0o755)?;
        let runs = run(Command::new(&tried).arg("--version"));
        runs.inspect_err(|_| drop(files::remove(&tried)))
            .context("the gate would not start on this host")?;
        fs::rename(&tried, path)?;
    }
    // On the oldest containerd, a gate stands aside by taking away its own right to be run.
    let has_been_fatal = GateFolder::on_node().registrations().has_been_fatal();
    if !has_been_fatal {
        fs::set_permissions(path, fs::Permissions::from_mode(0o755))?;
    }
    fs::File::options()
        .create(true)
        .append(true)
        .open(GateFolder::on_node().presence())?;
    Ok(GateFolder::on_node().reinstate(Duration::ZERO)?)
}

fn remove_gate(path: &Path) -> Result<()> {
    let shared = GateFolder::on_node();
    for file in [
        path,
        &shared.presence(),
        &shared.supervisor_lock(),
        &shared.socket_record(),
        &shared.runtime_state_record(),
        &shared.registrations_record(),
        &shared.user_datas_mark(),
    ] {
        files::remove(file)?;
    }
    Ok(())
}
