//! Whether this node can run the helper in a container, as the start hook or as an init, and under which runtime handlers.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use nix::sys::statvfs::{FsFlags, statvfs};
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::clients::cri::handlers::Handler;
use crate::clients::cri::{Cri, version_numbers};
use crate::host::files::{self, Access, FileAttributes};
use crate::host::gate_folder::GateFolder;
use crate::host::helper::{Helper, needs_loader};
use crate::host::{self, HOST_PATH};
use crate::model::sandbox::is_sandboxed;

/// runc can be replaced with no restart of containerd, so its version is read again after this long.
const SURVEY_LIFE: Duration = Duration::from_secs(60);
const VERSION_TIME: Duration = Duration::from_secs(10);
/// crun's `start` only writes to a FIFO, and so never waits. This is the oldest version that the hook has been run under.
const OLDEST_CRUN: [u32; 2] = [1, 23];

/// For each runtime handler, that the helper is safe, or why it is not.
#[derive(Clone, Debug, Default)]
pub(crate) struct Support(pub BTreeMap<String, Result<(), String>>);

impl Support {
    pub(crate) fn bars(&self, handler: &str) -> Option<&str> {
        match self.0.get(handler) {
            Some(found) => found.as_ref().err().map(String::as_str),
            None => Some("its runtime handler is not known to Bookend"),
        }
    }
}

/// Installs the hook's program and looks at the runtimes, when a pod first needs that.
#[derive(Default)]
pub(crate) struct Survey {
    is_installed: Mutex<bool>,
    last: Mutex<Option<(Instant, Arc<Support>)>>,
    /// The simulation's node has no programs to install or to ask.
    #[cfg(test)]
    given: Option<Arc<Support>>,
}

impl Survey {
    #[cfg(test)]
    pub(crate) fn that_finds(support: Support) -> Self {
        Self {
            given: Some(Arc::new(support)),
            ..Self::default()
        }
    }

    /// Fails if no container on this node can have the hook.
    pub(crate) async fn support(
        &self,
        cri: &Cri,
        selinux_context: Option<&str>,
    ) -> Result<Arc<Support>> {
        #[cfg(test)]
        if let Some(support) = &self.given {
            return Ok(support.clone());
        }
        let (installation, support) =
            tokio::join!(self.install(selinux_context), self.runtimes(cri));
        installation.context("the start hook cannot be installed")?;
        support
    }

    /// Fails if no container on this node can have the init, whatever the version of containerd.
    pub(crate) async fn support_of_init(
        &self,
        cri: &Cri,
        selinux_context: Option<&str>,
    ) -> Result<Support> {
        #[cfg(test)]
        if let Some(support) = &self.given {
            return Ok(Support::clone(support));
        }
        let (installation, handlers) = tokio::join!(self.install(selinux_context), cri.handlers());
        installation.context("the init cannot be installed")?;
        let check = |(name, handler)| (name, check_handler_for_init(&handler));
        Ok(Support(handlers?.into_iter().map(check).collect()))
    }

    /// A copy that an earlier daemon left may be another release's.
    async fn install(&self, selinux_context: Option<&str>) -> io::Result<()> {
        let mut is_installed = self.is_installed.lock().await;
        if !*is_installed || !GateFolder::on_node().start_hook().exists() {
            let context = selinux_context.map(String::from);
            host::blocking(move || copy_program(context.as_deref())).await?;
            *is_installed = true;
        }
        Ok(())
    }

    async fn runtimes(&self, cri: &Cri) -> Result<Arc<Support>> {
        let mut last = self.last.lock().await;
        if let Some((at, support)) = &*last
            && at.elapsed() < SURVEY_LIFE
        {
            return Ok(support.clone());
        }
        let search_path = cri.search_path().await.unwrap_or(HOST_PATH.into());
        let search_path = search_path.as_os_str();
        let checks = cri
            .handlers()
            .await?
            .into_iter()
            .map(|(name, handler)| async move {
                let found = check_handler(&handler, search_path).await;
                (name, found.map_err(|why| format!("{why:#}")))
            });
        let support = Arc::new(Support(join_all(checks).await.into_iter().collect()));
        *last = Some((Instant::now(), support.clone()));
        Ok(support)
    }
}

/// The program comes from containerd's configuration, and never from a pod.
async fn check_handler(handler: &Handler, search_path: &OsStr) -> Result<()> {
    let program = handler.program();
    let program = program
        .with_context(|| format!("its runtime, {}, is not runc or crun", handler.runtime_type))?;
    let mut command = tokio::process::Command::new(program);
    command
        .arg("--version")
        .env_clear()
        .env("PATH", search_path);
    let output = host::run_on_host(command, VERSION_TIME).await;
    let output = output.with_context(|| format!("cannot run {program} --version"))?;
    check_version(program, &String::from_utf8_lossy(&output.stdout))
}

/// The init needs Linux's processes, and to see a file of the host's change. Kata's guest may cache the file.
fn check_handler_for_init(handler: &Handler) -> Result<(), String> {
    let runtime = handler.program().unwrap_or(&handler.runtime_type);
    let name = runtime.rsplit('/').next().unwrap_or_default();
    match name.contains("runsc") || (handler.program().is_some() && !is_sandboxed(name)) {
        true => Ok(()),
        false => Err(format!(
            "its runtime, {runtime}, is not runc, crun or gVisor"
        )),
    }
}

/// Where a runtime's `start` waits for the hook, kubelet never gets to a sidecar that is listed after the main container.
fn check_version(program: &str, said: &str) -> Result<()> {
    // A wrapper, such as NVIDIA's, tells its own version first.
    let mut named = said.lines().filter_map(|line| line.split_once(" version "));
    let found = named.find(|(runtime, _)| ["runc", "crun"].contains(runtime));
    let (runtime, version) =
        found.with_context(|| format!("its runtime, {program}, is not runc or crun"))?;
    let returns_at_once = match runtime {
        "runc" => runc_returns_at_once(version),
        _ => version_numbers(version)[..] >= OLDEST_CRUN[..],
    };
    ensure!(
        returns_at_once,
        "{runtime} {version} is not known to return from a start while a hook runs"
    );
    Ok(())
}

/// runc closes its exec FIFO before it runs the hooks from 1.4.0 on. Two earlier lines were given the same change.
fn runc_returns_at_once(version: &str) -> bool {
    match version_numbers(version)[..] {
        [1, 2, patch] => patch >= 8,
        [1, 3, patch] => patch >= 3,
        [1, 4, 0] => !version.contains("rc"),
        [major, minor, ..] => (major, minor) >= (1, 4),
        _ => false,
    }
}

/// Copies the helper to the host. Containers that have an earlier copy mounted keep that one.
fn copy_program(selinux_context: Option<&str>) -> io::Result<()> {
    let folder = GateFolder::on_node();
    let path = folder.0.display();
    if needs_loader()? {
        return Err(io::Error::other(
            "this build of Bookend is not statically linked",
        ));
    }
    fs::create_dir_all(&folder.0)?;
    if statvfs(&folder.0)?.flags().contains(FsFlags::ST_NOEXEC) {
        return Err(io::Error::other(format!("{path} is mounted noexec")));
    }
    let staging = folder.0.join(".start-hook");
    let attributes = FileAttributes {
        access: Access {
            mode: 0o555,
            user: 0,
            group: 0,
        },
        context: selinux_context,
    };
    let helper = Helper::find();
    if let Some(reason) = &helper.fallback_reason {
        tracing::warn!(
            reason,
            "the start hook is this whole program, and not its helper"
        );
    }
    let copy = || {
        fs::copy(&helper.path, &staging)?;
        files::set_attributes(&File::open(&staging)?, attributes)?;
        fs::rename(&staging, folder.start_hook())
    };
    files::remove(&staging)?;
    copy().inspect_err(|_| drop(files::remove(&staging)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hook_is_for_every_version_from_the_first_that_does_not_wait() {
        for said in [
            "runc version 1.2.8",
            "runc version 1.3.3-0ubuntu1~22.04.2",
            "runc version 1.4.0",
            "runc version 1.4.3-1",
            "runc version 1.6.0-rc.1",
            "runc version 2.0.0",
            "NVIDIA Container Runtime version 1.17.0\nrunc version 1.5.1",
            "crun version 1.23.1",
            "crun version 2.0",
        ] {
            assert!(check_version("program", said).is_ok(), "{said}");
        }
        for said in [
            "runc version 1.1.15+ds1",
            "runc version 1.2.7",
            "runc version 1.3.2",
            "runc version 1.4.0-rc.2",
            "runc version unknown",
            "crun version 1.8.1",
            "crun version UNKNOWN",
            "runsc version release-20250101.0",
        ] {
            assert!(check_version("program", said).is_err(), "{said}");
        }
    }
}
