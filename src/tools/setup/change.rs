//! One change to a node: working it out, making it, and rolling it back.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use toml_edit::DocumentMut;

use super::edits::Edits;
use super::journal::{self, Edit, Journal};
use super::{Gate, Setup, install_gate, remove_gate, run, toml, validator};
use crate::clients::{cri, nri};
use crate::host::files;
use crate::host::gate_folder::{self, GateFolder};
use crate::model::pod::GATE_TOLERATION;

/// A time limit that was too short for the change must not also make the roll-back look failed.
const ROLL_BACK_TIME: Duration = Duration::from_secs(60);

pub(super) struct Change<'a> {
    setup: &'a Setup,
    gate: Option<Gate<'a>>,
    /// `None` leaves that setting as it is.
    require_gate: Option<bool>,
    edits: BTreeMap<PathBuf, Edit>,
    pub(super) needs_restart: bool,
}

impl Setup {
    pub(super) fn containerd_version(&self) -> Result<String> {
        let said = run(Command::new(&self.containerd).arg("--version"))
            .context("containerd does not tell its version (see --containerd)")?;
        Ok(said.split_whitespace().nth(2).unwrap_or_default().into())
    }
}

/// A version that is not a number, as a build from source may have, is taken to be recent.
fn check_has_nri(version: &str) -> Result<()> {
    let numbers = cri::version_numbers(version);
    let is_too_old = numbers.len() >= 2 && numbers < vec![1, 7];
    ensure!(
        !is_too_old,
        "containerd {version} has no NRI, which came in 1.7; upgrade the node's image"
    );
    Ok(())
}

/// One release of the chart may serve older nodes too, so no is not an error.
fn can_require_gate(version: &str) -> bool {
    if !nri::has_validators(version) {
        println!(
            "containerd {version} cannot require a plugin, so the gate is not required here; that needs 2.2"
        );
    }
    nri::has_validators(version)
}

impl<'a> Change<'a> {
    /// It changes nothing yet.
    pub(super) fn work_out(setup: &'a Setup, gate: Option<Gate<'a>>) -> Result<Self> {
        let version = setup.containerd_version()?;
        check_has_nri(&version)?;
        let in_force = setup.dump()?;
        ensure!(
            !toml::refuses_connections(&in_force),
            "containerd's configuration has disable_connections = true, which keeps the daemon out of NRI; remove it"
        );
        let mut change = Self {
            setup,
            gate,
            require_gate: gate.map(|gate| gate.is_required && can_require_gate(&version)),
            edits: BTreeMap::new(),
            needs_restart: false,
        };
        change.edits = change.edits_for(&in_force)?;
        // A gate that is running is only replaced on disk: an upgrade is no reason to restart containerd.
        change.needs_restart = !change.edits.is_empty() || !change.is_in_effect();
        Ok(change)
    }

    fn is_in_effect(&self) -> bool {
        let files = GateFolder::on_node();
        // A restart would not bring back a gate that stands aside.
        let has_gate = files.is_running() || files.aside().is_some();
        self.setup.nri_answers() && (self.gate.is_none() || has_gate)
    }

    fn edits_for(&self, in_force: &DocumentMut) -> Result<BTreeMap<PathBuf, Edit>> {
        let setup = self.setup;
        let mut edits = Edits::new(&setup.config);
        if toml::plugin_folder(in_force).is_none() {
            edits.enable_nri()?;
            for path in edits.files.keys() {
                setup.say(
                    "would turn",
                    "turning",
                    format_args!("NRI on in {}", path.display()),
                );
            }
        }
        match (self.require_gate, validator::is_required(in_force)) {
            (Some(true), false) => {
                setup.say("would make", "making", "the gate a required plugin");
                edits.require_gate(in_force)?;
                if let Some(own) =
                    validator::toleration(in_force).filter(|own| *own != GATE_TOLERATION)
                {
                    println!(
                        "containerd has a toleration of its own; annotate Bookend's pods with {own}: \"true\""
                    );
                }
            }
            // A requirement that an operator wrote is theirs to lift.
            (Some(false), true) if Journal::load(folder())?.mentions(gate_folder::PLUGIN_NAME) => {
                setup.say(
                    "would stop",
                    "stopping",
                    "containerd from requiring the gate",
                );
                edits.lift_gate_requirement()?;
            }
            _ => {}
        }
        Ok(edits.files)
    }

    pub(super) fn make(&self) -> Result<()> {
        if self.setup.dry_run {
            self.describe();
            return Ok(());
        }
        let earlier = Journal::load(folder())?;
        let earlier_gate = earlier.gate.as_ref().and_then(|path| fs::read(path).ok());
        let mut journal = earlier.clone();
        journal.add(&self.edits);
        journal.save(folder())?;

        let mut result = self.write_files(&mut journal);
        let restarts = result.is_ok() && self.needs_restart;
        if restarts {
            result = self
                .setup
                .restart(self.setup.timeout, || self.is_in_effect());
        }
        let Err(error) = result else {
            files::remove(&GateFolder::on_node().setup_failure_record())?;
            match (self.gate, GateFolder::on_node().aside()) {
                (Some(_), Some(why)) => println!("NRI is on, and the gate stands aside: {why}"),
                (Some(_), None) => println!("NRI is on, and the gate is running"),
                (None, _) => println!("NRI is on"),
            }
            return Ok(());
        };

        let mut rolled_back = self
            .restore_files(&journal, earlier_gate.as_deref())
            .and_then(|()| earlier.save(folder()));
        if restarts && rolled_back.is_ok() {
            let timeout = self.setup.timeout.max(ROLL_BACK_TIME);
            rolled_back = self.setup.restart(timeout, || true);
        }
        Err(error.context(match rolled_back {
            Ok(()) => "the change failed, and was rolled back".into(),
            Err(worse) => format!(
                "the change failed, and so did rolling it back ({worse:#}); backups are in {}",
                folder().display()
            ),
        }))
    }

    fn describe(&self) {
        if self.gate.is_some() {
            println!("would install the gate");
        }
        if self.needs_restart {
            println!("would restart containerd");
        } else {
            println!("would not restart containerd");
        }
    }

    fn write_files(&self, journal: &mut Journal) -> Result<()> {
        for (path, edit) in &self.edits {
            journal::write(path, Some(&edit.after))?;
        }
        let in_force = self.setup.dump()?;
        let plugins = toml::plugin_folder(&in_force)
            .context("containerd still reads NRI as off; look at the files that it imports")?;
        ensure!(
            self.require_gate
                .is_none_or(|wanted| wanted == validator::is_required(&in_force)),
            "containerd does not take the change to required_plugins; look at the files that it imports"
        );
        let Some(gate) = self.gate else { return Ok(()) };
        let path = Path::new(plugins).join(gate_folder::FILE_NAME);
        journal.gate = Some(path.clone());
        journal.save(folder())?;
        let socket = self.setup.nri_socket.as_os_str().as_encoded_bytes();
        fs::write(GateFolder::on_node().socket_record(), socket)?;
        let state = in_force.get("state").and_then(|state| state.as_str());
        fs::write(
            GateFolder::on_node().runtime_state_record(),
            state.unwrap_or(gate_folder::USUAL_RUNTIME_STATE),
        )?;
        install_gate(&path, gate.program)
    }

    fn restore_files(&self, journal: &Journal, earlier_gate: Option<&[u8]>) -> Result<()> {
        for (path, edit) in &self.edits {
            journal::write(path, edit.before.as_deref())?;
        }
        let Some(path) = journal.gate.as_ref().filter(|_| self.gate.is_some()) else {
            return Ok(());
        };
        match earlier_gate {
            Some(program) => install_gate(path, program),
            None => remove_gate(path),
        }
    }
}

fn folder() -> &'static Path {
    Path::new(gate_folder::FOLDER)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_containerd_with_no_nri_is_refused_by_its_version() {
        for (version, has_nri) in [
            ("1.6.26-5.cm2", false),
            ("v1.5.9", false),
            ("1.7.24~ds1", true),
            ("v2.3.4", true),
            ("", true),
        ] {
            assert_eq!(check_has_nri(version).is_ok(), has_nri, "{version}");
        }
    }
}
