//! `cargo xtask release`: builds all that a release has, and publishes nothing.

mod images;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use testkit::{command, root, run as run_to_end, tools};

use crate::{build, checks};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const PACKAGES: &str = "buildah qemu-user-static";
/// These link against their own systems' libraries, so they are built there.
const OTHER_SYSTEMS: [&str; 3] = ["darwin-amd64", "darwin-arm64", "windows-amd64"];

#[derive(clap::Args)]
pub struct Arguments {
    /// Where the image will be pushed. The chart names it
    #[arg(long, value_name = "REPOSITORY")]
    image: String,
    /// The Dockerfile's Rust image with its registry, for a buildah that is not set up to find it by its short name
    #[arg(long, value_name = "IMAGE")]
    builder: Option<String>,
    /// The Git tag, which has to agree with the version. A release with a tag has to be whole
    #[arg(long, requires = "others")]
    tag: Option<String>,
    /// A folder with the archives for macOS and Windows, such as bookend-darwin-arm64.tar.gz
    #[arg(long, value_name = "FOLDER", requires = "homepage")]
    others: Option<PathBuf>,
    /// The project's address, below which krew finds the archives
    #[arg(long, value_name = "URL")]
    homepage: Option<String>,
}

/// That of `Cargo.toml` is the version.
pub(crate) fn check_versions(tag: Option<&str>) -> Result<()> {
    let chart = fs::read_to_string(root().join("daemonset/chart/Chart.yaml"))?;
    for key in ["version", "appVersion"] {
        ensure!(
            chart
                .lines()
                .any(|line| line == format!("{key}: {VERSION}")),
            "the chart's {key} is not {VERSION}, which Cargo.toml has"
        );
    }
    if let Some(tag) = tag {
        ensure!(
            tag == format!("v{VERSION}"),
            "the tag is {tag}, and Cargo.toml has {VERSION}"
        );
    }
    Ok(())
}

fn archive_name(platform: &str) -> String {
    format!("bookend-{platform}.tar.gz")
}

/// Another processor's program runs under emulation.
fn try_program(program: &Path, processor: &str) -> Result<()> {
    let emulator = if processor == std::env::consts::ARCH {
        "env".into()
    } else {
        format!("qemu-{processor}-static")
    };
    let ask = |arguments: &str| {
        let mut program = command(&emulator, &[&program]);
        run_to_end(program.args(arguments.split(' ')).current_dir(root()))
    };
    let version = ask("--version")?;
    ensure!(
        version.trim() == format!("bookend {VERSION}"),
        "the program for {processor} is {version}"
    );
    let said = ask("explain -f tests/samples/job.yaml --config tests/samples/config.yaml")?;
    ensure!(
        said.contains("AZURE_CLIENT_ID"),
        "on {processor}, explain says: {said}"
    );
    println!("{processor}: {}, whose explain works", version.trim());
    Ok(())
}

/// The kubectl plugin for Linux is the image's program.
fn pack_plugin(architecture: &str, dist: &Path) -> Result<()> {
    let files = images::files(architecture);
    fs::copy(files.join("bookend"), files.join("kubectl-bookend"))?;
    fs::copy(root().join("LICENSE"), files.join("LICENSE"))?;
    let archive = dist.join(archive_name(&format!("linux-{architecture}")));
    let mut tar = command("tar -czf", &[&archive, &"kubectl-bookend", &"LICENSE"]);
    run_to_end(tar.current_dir(files)).map(drop)
}

fn pack_chart(image: &str, dist: &Path) -> Result<()> {
    let copy = build::target().join("release-files/chart");
    let _ = fs::remove_dir_all(&copy);
    run_to_end(&mut command(
        "cp -r",
        &[&root().join("daemonset/chart"), &copy],
    ))?;
    let values = fs::read_to_string(copy.join("values.yaml"))?;
    let (before, after) = values
        .split_once("  repository: bookend\n")
        .context("the chart's values name no repository")?;
    fs::write(
        copy.join("values.yaml"),
        format!("{before}  repository: {image}\n{after}"),
    )?;
    let helm = tools::node_programs()?.join("bin/helm");
    run_to_end(&mut command(
        "env",
        &[&helm, &"package", &copy, &"-d", &dist],
    ))
    .map(drop)
}

/// The lines of `sha256sum`, for every file.
fn checksums(dist: &Path) -> Result<String> {
    run_to_end(command("sh -c", &[&"sha256sum -- *"]).current_dir(dist))
}

fn krew_manifest(homepage: &str, checksums: &str) -> Result<String> {
    let template = fs::read_to_string(root().join("krew/bookend.yaml"))?;
    let mut manifest = template
        .replace("${VERSION}", VERSION)
        .replace("${REPOSITORY}", homepage);
    for (sum, file) in checksums.lines().filter_map(|line| line.split_once("  ")) {
        manifest = manifest.replace(&format!("${{{file}}}"), sum);
    }
    let unfilled = manifest.lines().find(|line| line.contains("${"));
    ensure!(
        unfilled.is_none(),
        "krew's manifest lacks a file: {unfilled:?}"
    );
    Ok(manifest)
}

pub fn run(arguments: &Arguments) -> Result<()> {
    check_versions(arguments.tag.as_deref())?;
    checks::manifests(false)?;
    tools::apt(PACKAGES)?;
    let dist = build::target().join("dist");
    let _ = fs::remove_dir_all(&dist);
    fs::create_dir_all(&dist)?;
    if let Some(others) = &arguments.others {
        for name in OTHER_SYSTEMS.map(archive_name) {
            fs::copy(others.join(&name), dist.join(&name))
                .with_context(|| format!("{} has no {name}", others.display()))?;
        }
    }

    images::write(
        &dist.join("bookend-images.tar"),
        arguments.builder.as_deref(),
    )?;
    for (architecture, processor) in images::ARCHITECTURES {
        try_program(&images::files(architecture).join("bookend"), processor)?;
        pack_plugin(architecture, &dist)?;
    }
    pack_chart(&arguments.image, &dist)?;
    match (&arguments.others, &arguments.homepage) {
        (Some(_), Some(homepage)) => {
            let manifest = krew_manifest(homepage, &checksums(&dist)?)?;
            fs::write(dist.join("bookend.yaml"), manifest)?;
        }
        _ => println!(
            "With no --others, there is no plugin for macOS or Windows, and no manifest for krew."
        ),
    }
    let checksums = checksums(&dist)?;
    fs::write(dist.join("SHA256SUMS"), &checksums)?;
    print!("{} has:\n{checksums}", dist.display());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_has_to_name_the_version() {
        assert!(check_versions(Some(&format!("v{VERSION}"))).is_ok());
        assert!(check_versions(Some("v0.1.0")).is_err());
    }

    #[test]
    fn krews_manifest_needs_every_platforms_checksum() {
        let platforms = OTHER_SYSTEMS.iter().chain(&["linux-amd64", "linux-arm64"]);
        let line = |platform: &&str| format!("sum-of-{platform}  {}\n", archive_name(platform));
        let lines = Vec::from_iter(platforms.map(line));
        let manifest = krew_manifest("https://home", &lines.concat()).unwrap();
        let entry = format!(
            "https://home/releases/download/v{VERSION}/bookend-linux-arm64.tar.gz\n      sha256: \"sum-of-linux-arm64\""
        );
        assert!(manifest.contains(&entry), "{manifest}");
        assert!(krew_manifest("https://home", &lines[1..].concat()).is_err());
    }
}
