//! `bookend node-setup`: turns NRI on in containerd, installs the gate, and undoes both. It blocks, and is meant to be
//! run where paths are the host's.

mod journal;
mod toml;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use self::journal::{Edit, Journal};
use crate::cri::Cri;
use crate::host::HOST_PATH;
use crate::{files, gate, text};

pub struct Setup {
    pub config: PathBuf,
    pub containerd: PathBuf,
    pub restart: String,
    pub timeout: Duration,
    pub cri_socket: PathBuf,
    pub nri_socket: PathBuf,
    pub dry_run: bool,
}

fn gate_files() -> gate::Files {
    gate::Files(gate::FOLDER.into())
}

fn run(command: &mut Command) -> Result<String> {
    let path = std::env::var("PATH").map_or(HOST_PATH.into(), |own| format!("{own}:{HOST_PATH}"));
    let name = command.get_program().display().to_string();
    let output = command.env("PATH", path).output().with_context(|| format!("cannot run {name}"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{name} failed ({}): {}", output.status, text::clip(said.trim(), 1000));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

impl Setup {
    fn say(&self, would: &str, did: &str, what: impl std::fmt::Display) {
        println!("{} {what}", if self.dry_run { would } else { did });
    }

    /// Has containerd read its configuration, and gives its plugin folder if it finds NRI on.
    fn plugin_folder(&self) -> Result<Option<PathBuf>> {
        let mut command = Command::new(&self.containerd);
        if self.config.exists() {
            command.arg("--config").arg(&self.config);
        }
        let dump = run(command.args(["config", "dump"]))
            .context("containerd cannot check its configuration (see --containerd)")?;
        Ok(toml::plugin_folder(&toml::parse(&dump)?).map(PathBuf::from))
    }

    /// The changes that turn NRI on, in the main file and in those that it imports.
    fn edits(&self) -> Result<BTreeMap<PathBuf, Edit>> {
        let (mut edits, mut queue, mut next) = (BTreeMap::new(), vec![self.config.clone()], 0);
        while let Some(path) = queue.get(next).cloned() {
            let before = journal::read(&path)?;
            let text = before.clone().unwrap_or_default();
            let after = toml::enable(&text, next == 0).with_context(|| format!("cannot change {}", path.display()))?;
            let mut imports = toml::strings(&toml::parse(&text)?, "imports");
            if next == 0 && imports.is_empty() {
                imports.push("conf.d/*.toml".into()); // the default from containerd 2.2
            }
            for pattern in imports.iter().map(|pattern| path.with_file_name(pattern)) {
                let found = fs::read_dir(pattern.parent().unwrap_or(&pattern))
                    .into_iter()
                    .flatten()
                    .flatten()
                    .map(|entry| entry.path());
                let new: Vec<_> = found
                    .filter(|file| {
                        text::matches(&pattern.to_string_lossy(), &file.to_string_lossy()) && !queue.contains(file)
                    })
                    .collect();
                queue.extend(new);
            }
            if after != text {
                edits.insert(path, Edit { before, after });
            }
            next += 1;
        }
        Ok(edits)
    }

    /// `gate` is this program's own bytes, if the gate is wanted.
    pub fn apply(&self, gate: Option<&[u8]>) -> Result<()> {
        let folder = Path::new(gate::FOLDER);
        let edits = if self.plugin_folder()?.is_some() { BTreeMap::new() } else { self.edits()? };
        edits.keys().for_each(|path| self.say("would turn", "turning", format_args!("NRI on in {}", path.display())));
        // A gate that is running is only replaced on disk: an upgrade is no reason to restart containerd.
        let restart = !edits.is_empty() || !self.nri_answers() || (gate.is_some() && !gate_files().is_running());
        if self.dry_run {
            gate.iter().for_each(|_| println!("would install the gate"));
            println!("{}", if restart { "would restart containerd" } else { "would not restart containerd" });
            return Ok(());
        }
        let earlier = Journal::load(folder)?;
        let earlier_gate = earlier.gate.as_ref().and_then(|path| fs::read(path).ok());
        let mut journal = earlier.clone();
        journal.edits.extend(edits.clone());
        journal.save(folder)?;
        let mut restarted = false;
        let mut change = || {
            edits.iter().try_for_each(|(path, edit)| journal::write(path, Some(&edit.after)))?;
            let plugins = self
                .plugin_folder()?
                .context("containerd still reads NRI as off; look at the files that it imports")?;
            if let Some(program) = gate {
                let path = journal.gate.insert(plugins.join(gate::FILE_NAME)).clone();
                journal.save(folder)?;
                install_gate(&path, program)?;
            }
            restarted = restart;
            if restart {
                self.restart(|| self.nri_answers() && (gate.is_none() || gate_files().is_running()))
            } else {
                Ok(())
            }
        };
        let Err(error) = change() else {
            println!("NRI is on{}", if gate.is_some() { ", and the gate is running" } else { "" });
            return Ok(());
        };
        let roll_back = || {
            edits.iter().try_for_each(|(path, edit)| journal::write(path, edit.before.as_deref()))?;
            journal.gate.iter().filter(|_| gate.is_some()).try_for_each(|path| match &earlier_gate {
                Some(program) => install_gate(path, program),
                None => remove_gate(path),
            })?;
            earlier.save(folder)?;
            if restarted { self.restart(|| true) } else { Ok(()) }
        };
        match roll_back() {
            Ok(()) => Err(error.context("the change failed, and was rolled back")),
            Err(worse) => Err(error.context(format!(
                "the change failed, and so did rolling it back ({worse:#}); backups are in {}",
                folder.display()
            ))),
        }
    }

    pub fn undo(&self) -> Result<()> {
        let folder = Path::new(gate::FOLDER);
        let journal = Journal::load(folder)?;
        let (mut changed, mut kept) = (false, Vec::new());
        if let Some(path) = journal.gate.as_ref().filter(|path| path.exists()) {
            self.say("would remove", "removing", path.display());
            changed = true;
            if !self.dry_run {
                remove_gate(path)?;
            }
        }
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
        if !changed {
            println!("nothing to undo");
        } else if !self.dry_run {
            self.restart(|| true)?;
        }
        if !kept.is_empty() {
            bail!("{}", kept.join("; "));
        }
        if !self.dry_run {
            files::remove(&Journal::path(folder))?;
        }
        Ok(())
    }

    fn nri_answers(&self) -> bool {
        UnixStream::connect(&self.nri_socket).is_ok()
    }

    /// Restarts containerd, and waits until CRI answers and `working` holds. Containers keep running.
    fn restart(&self, working: impl Fn() -> bool) -> Result<()> {
        println!("restarting containerd");
        run(Command::new("sh").args(["-c", &self.restart]))
            .context("cannot restart containerd (see --restart-command)")?;
        let began = Instant::now();
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            while Cri::new(&self.cri_socket)?.running(None).await.is_err() || !working() {
                ensure!(
                    began.elapsed() < self.timeout,
                    "containerd did not come back in working order within {:?}",
                    self.timeout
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
        let (staging, tried) = (plugins.with_file_name(".bookend-new"), plugins.with_file_name(".bookend-gate"));
        files::replace_durably(&tried, &staging, program, 0o755)?;
        let runs = run(Command::new(&tried).arg("--version"));
        runs.inspect_err(|_| drop(files::remove(&tried))).context("the gate would not start on this host")?;
        fs::rename(&tried, path)?;
    }
    fs::File::options().create(true).append(true).open(gate_files().presence())?;
    Ok(gate_files().reinstate(Duration::ZERO)?)
}

fn remove_gate(path: &Path) -> Result<()> {
    files::remove(path)?;
    files::remove(&gate_files().presence())?;
    Ok(())
}

/// A script for a node's user data, which takes this program out of its image and runs it before kubelet starts pods.
pub fn user_data(image: Option<&str>, arguments: &[String]) -> String {
    let quote = |word: &str| format!("'{}'", word.replace('\'', r"'\''"));
    let image = image.map_or("${BOOKEND_IMAGE:?set it to the full name of the Bookend image}".into(), quote);
    let arguments = arguments.iter().map(|argument| quote(argument)).collect::<Vec<_>>().join(" ");
    format!(
        r#"#!/bin/sh
# Sets this node up for Bookend. Run it after containerd's configuration is in place.
set -eu
image={image}
ctr version >/dev/null 2>&1 || systemctl start containerd
ctr -n k8s.io images list -q | grep -qxF "$image" || ctr -n k8s.io images pull "$image"
work=$(mktemp -d /run/bookend-setup.XXXXXX)
mkdir -p "$work/image" {folder}
ctr -n k8s.io images mount "$image" "$work/image" >/dev/null
cp "$work/image/bookend" {folder}/bookend-setup
ctr -n k8s.io images unmount --rm "$work/image" >/dev/null
rmdir "$work/image" "$work"
trap 'rm {folder}/bookend-setup' EXIT
{folder}/bookend-setup node-setup {arguments}
"#,
        folder = gate::FOLDER
    )
}
