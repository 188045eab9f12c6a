//! Finds the program that becomes the gate, the start hook and the sidecars' init.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::libc;

pub(crate) const FILE_NAME: &str = "bookend-helper";
/// The hidden subcommand that prints [`describe_build`].
pub(crate) const DESCRIBE_SUBCOMMAND: &str = "describe-build";
/// This very program, even if an upgrade has replaced its file.
const OWN_PROGRAM: &str = "/proc/self/exe";

pub(crate) struct Helper {
    pub path: PathBuf,
    /// Why `path` is `bookend` itself, if it is. That does the same work in several times the memory.
    pub fallback_reason: Option<String>,
}

impl Helper {
    /// It blocks, and has to be called among this program's own files, not the host's.
    pub(crate) fn find() -> Self {
        let own = fs::read_link(OWN_PROGRAM).context("cannot find this program's folder");
        let beside = own.map(|own| own.with_file_name(FILE_NAME));
        match beside.and_then(|path| check(&path).map(|()| path)) {
            Ok(path) => Self {
                path,
                fallback_reason: None,
            },
            Err(why) => Self {
                path: OWN_PROGRAM.into(),
                fallback_reason: Some(format!("{why:#}")),
            },
        }
    }
}

fn check(path: &Path) -> Result<()> {
    let name = path.display();
    let found = fs::symlink_metadata(path).with_context(|| format!("cannot read {name}"))?;
    // In a folder such as /tmp, any user could have left a program for root to run.
    let owner = fs::metadata(OWN_PROGRAM)?.uid();
    ensure!(
        found.uid() == owner,
        "{name} does not have the same owner as this program"
    );
    let output = Command::new(path).arg(DESCRIBE_SUBCOMMAND).output();
    let output = output.with_context(|| format!("cannot run {name}"))?;
    let own = describe_build()?;
    ensure!(
        output.stdout.trim_ascii() == own.as_bytes(),
        "{name} is not the helper of this build ({own})"
    );
    Ok(())
}

/// What `bookend` and its helper have to agree in.
pub(crate) fn describe_build() -> io::Result<String> {
    let linking = if needs_loader()? { "dynamic" } else { "static" };
    Ok(format!("{}, {linking}", env!("CARGO_PKG_VERSION")))
}

/// Whether this program was started by a dynamic loader, which a container's image may lack.
pub(crate) fn needs_loader() -> io::Result<bool> {
    let myself = procfs::process::Process::myself();
    let vector = myself
        .and_then(|myself| myself.auxv())
        .map_err(io::Error::other)?;
    Ok(vector.get(&libc::AT_BASE).is_some_and(|base| *base != 0))
}
