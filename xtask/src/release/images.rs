//! Builds `daemonset/Dockerfile` with buildah, for each architecture.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;
use testkit::{command, in_parallel, root, run};

use crate::build::{self, shown};

/// Each as images name it, and as the kernel does.
pub(super) const ARCHITECTURES: [(&str, &str); 2] = [("amd64", "x86_64"), ("arm64", "aarch64")];
const LIST: &str = "localhost/bookend:all";

/// With a store of its own, which leaves the machine's images alone.
fn buildah(words: &str) -> Command {
    let store = build::target().join("buildah");
    let mut buildah = command(
        "buildah --root",
        &[&store, &"--runroot", &store.join("run")],
    );
    buildah.args(words.split_whitespace()).current_dir(root());
    buildah
}

/// The folder with that image's files.
pub(super) fn files(architecture: &str) -> PathBuf {
    build::target().join("release-files").join(architecture)
}

/// Gives its name.
fn build_one(architecture: &str, builder: Option<&str>) -> Result<String> {
    let name = format!("localhost/bookend:{architecture}");
    let _ = std::fs::remove_dir_all(files(architecture));
    let mut build = buildah(&format!(
        "build --isolation chroot --platform linux/{architecture} -f daemonset/Dockerfile -t {name}"
    ));
    build.arg(format!(
        "--output=type=local,dest={}",
        files(architecture).display()
    ));
    // Debian 12's buildah would take the target's platform for its own.
    let own = ARCHITECTURES
        .iter()
        .filter(|(_, processor)| *processor == std::env::consts::ARCH);
    build.args(own.map(|(name, _)| format!("--build-arg=BUILDPLATFORM=linux/{name}")));
    build.args(builder.map(|image| format!("--from={image}")));
    shown(build.arg("."))?;
    let image: Value =
        serde_json::from_str(&run(&mut buildah(&format!("inspect --type image {name}")))?)?;
    let found = &image["OCIv1"]["architecture"];
    ensure!(found == architecture, "{name} says that it is for {found}");
    Ok(name)
}

/// Writes one OCI archive with all of them.
pub(super) fn write(archive: &Path, builder: Option<&str>) -> Result<()> {
    // Much of each build is the link, which uses one core.
    let built = in_parallel(ARCHITECTURES.len(), ARCHITECTURES, |(name, _)| {
        build_one(name, builder)
    });
    let mut names = built.into_iter().collect::<Result<Vec<_>>>()?;
    names.sort();
    // An earlier run may have left it.
    let _ = run(&mut buildah(&format!("manifest rm {LIST}")));
    run(&mut buildah(&format!("manifest create {LIST}")))?;
    for name in names {
        run(&mut buildah(&format!(
            "manifest add {LIST} containers-storage:{name}"
        )))?;
    }
    let mut push = buildah(&format!("manifest push --all {LIST}"));
    shown(push.arg(format!("oci-archive:{}", archive.display())))
}
