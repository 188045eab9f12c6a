//! Builds the programs and images that tests and releases use.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use testkit::{command, image, root};

/// As it is pulled, which is compressed.
const MOST_IMAGE_BYTES: u64 = 11_000_000;
/// The releases whose stored state and public interface every later one has to keep.
const FIRST_RELEASE: &str = "adc03f2";
const LAST_RELEASE: &str = "ac85836";
/// Packed relocations save 0.6 MB of the daemon's memory. They need glibc 2.36, which Debian 12 has.
const STATIC_FLAGS: &str =
    "-- -C target-feature=+crt-static -C link-arg=-Wl,-z,pack-relative-relocs";

/// The unit tests need this feature. With it in every unoptimised build, tokio and all that uses it are built once.
const AS_IN_UNIT_TESTS: &str = "--features=tokio/test-util";

/// Together they have the dependencies that were built for this program.
pub const TEST_PACKAGES: &str = "-p xtask -p testkit -p node-tests";

pub fn target() -> PathBuf {
    std::env::var_os("CARGO_TARGET_DIR")
        .map_or_else(|| root().join("target"), |dir| root().join(dir))
}

/// Cargo, without the variables that it set for this program: build scripts watch them, and would run again.
pub fn cargo(words: &str) -> Command {
    let mut cargo = command(&format!("cargo {words}"), &[]);
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            cargo.env_remove(name);
        }
    }
    cargo.current_dir(root());
    cargo
}

/// Runs a command with its output on the terminal.
pub fn shown(command: &mut Command) -> Result<()> {
    ensure!(
        command
            .status()
            .with_context(|| format!("cannot run {:?}", command.get_program()))?
            .success(),
        "{command:?} failed"
    );
    Ok(())
}

/// Cargo with clippy as the compiler of the workspace's own code, which is how `cargo clippy` works too. That command
/// cannot use dependencies that are built already, and takes minutes to check them afresh.
pub fn cargo_with_clippy(words: &str) -> Command {
    let mut cargo = cargo(words);
    cargo.env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver");
    cargo
}

/// What a build has made, by name.
pub type Programs = Vec<(String, PathBuf)>;

/// Runs a build that reports in JSON, and gives its programs and the number of its warnings.
fn build(mut command: Command) -> Result<(Programs, usize)> {
    let output = command.stderr(Stdio::inherit()).output()?;
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let mut programs = Vec::new();
    let mut warnings = 0;
    for message in messages.flatten() {
        if let Some(diagnostic) = message["message"]["rendered"].as_str() {
            eprint!("{diagnostic}");
            warnings += 1;
        }
        let name = message["target"]["name"].as_str();
        if let Some((name, path)) = name.zip(message["executable"].as_str()) {
            programs.push((name.into(), path.into()));
        }
    }
    ensure!(output.status.success(), "{command:?} failed");
    Ok((programs, warnings))
}

pub fn programs(words: &str, compiler_flags: &str) -> Result<Programs> {
    let words = format!("{words} --locked --message-format=json {compiler_flags}");
    Ok(build(cargo(&words))?.0)
}

/// The same with clippy, where a warning is an error.
pub fn linted_programs(words: &str) -> Result<Programs> {
    let words = format!("{words} --locked --message-format=json");
    let (programs, warnings) = build(cargo_with_clippy(&words))?;
    ensure!(warnings == 0, "clippy has found faults");
    Ok(programs)
}

/// A program that needs no library at run time. It is copied, so that later builds leave it alone.
pub fn static_program(package: &str, name: &str, release: bool) -> Result<PathBuf> {
    let profile = if release { "release" } else { "dev" };
    let features = if release { "" } else { AS_IN_UNIT_TESTS };
    let built = programs(
        &format!("rustc -p {package} --bin {name} --profile {profile} {features}"),
        STATIC_FLAGS,
    )?;
    let copy = target().join("static").join(profile).join(name);
    std::fs::create_dir_all(copy.parent().context("no parent")?)?;
    let _ = std::fs::remove_file(&copy);
    std::fs::copy(&built.last().context("cargo built no program")?.1, &copy)?;
    Ok(copy)
}

/// Gives the path of `bookend`, which has its helper beside it.
pub fn static_bookend(release: bool) -> Result<PathBuf> {
    static_program("bookend", "bookend-helper", release)?;
    static_program("bookend", "bookend", release)
}

pub fn check_image_size(archive: &Path) -> Result<()> {
    let size = archive.metadata()?.len();
    ensure!(
        size < MOST_IMAGE_BYTES,
        "the image is {size} bytes, and has to stay under {MOST_IMAGE_BYTES}"
    );
    Ok(())
}

pub fn image(name: &str, output: &Path) -> Result<()> {
    let program = static_bookend(true)?;
    image::write_bookend(output, name, &program)
        .with_context(|| format!("cannot write {}", output.display()))?;
    let megabytes = |path: &Path| Ok::<_, std::io::Error>(path.metadata()?.len() as f64 / 1e6);
    println!(
        "{}: {name}, {:.1} MB ({:.1} MB unpacked)",
        output.display(),
        megabytes(output)?,
        megabytes(&program)? + megabytes(&program.with_file_name("bookend-helper"))?
    );
    check_image_size(output)
}

/// Unoptimised and with the dependencies that are built already, since it is the source that is under test.
fn install_in(folder: &Path) -> Command {
    let mut install = cargo("install bookend --locked --debug --force --quiet");
    install.arg(AS_IN_UNIT_TESTS);
    install.arg("--root").arg(folder);
    install.arg("--target-dir").arg(target());
    install
}

/// The two ways to install from source. The suite `install` runs what they make.
pub fn installs() -> Result<PathBuf> {
    let target = target();
    let outside = std::env::temp_dir().join(format!("bookend-package-{}", std::process::id()));
    shown(&mut cargo(
        "package -p bookend --locked --allow-dirty --no-verify --quiet",
    ))?;
    let name = concat!("bookend-", env!("CARGO_PKG_VERSION"));
    std::fs::create_dir_all(&outside)?;
    testkit::run(&mut command(
        "tar -xf",
        &[
            &target.join(format!("package/{name}.crate")),
            &"-C",
            &outside,
        ],
    ))?;
    let sources = [
        ("git", format!("--git=file://{}", root().display())),
        (
            "package",
            format!("--path={}", outside.join(name).display()),
        ),
    ];
    let installed = sources.iter().try_for_each(|(kind, source)| {
        let mut install = install_in(&target.join("installed").join(kind));
        install.arg(source);
        shown(install.current_dir(&outside))
            .with_context(|| format!("cannot install from the {kind}"))
    });
    std::fs::remove_dir_all(outside)?;
    installed.map(|()| target.join("installed"))
}

/// The released program, and this one with the example provider and the intruder. The suite `other-builds` runs both.
pub fn other_builds() -> Result<PathBuf> {
    let folder = target().join("other-builds");
    let example = folder.join("example/bin");
    let _ = std::fs::remove_dir_all(&example);
    std::fs::create_dir_all(&example)?;
    let words = format!("build -p bookend --features=example-provider,intruder {AS_IN_UNIT_TESTS}");
    for (name, path) in linted_programs(&words)? {
        std::fs::copy(path, example.join(name))?;
    }
    install_release(FIRST_RELEASE, &folder.join("released"))?;
    Ok(folder)
}

/// The suites `keep-alive` and `fleet` roll back to it. Its chart is beside it.
pub fn last_release() -> Result<PathBuf> {
    let folder = target().join("releases").join(LAST_RELEASE);
    install_release(LAST_RELEASE, &folder)?;
    let unpack = format!(r#"git archive {LAST_RELEASE} daemonset/chart | tar -x -C "$0""#);
    testkit::run(command("sh -c", &[&unpack, &folder]).current_dir(root()))?;
    Ok(folder)
}

fn install_release(commit: &str, folder: &Path) -> Result<()> {
    if folder.join("bin/bookend").exists() {
        return Ok(());
    }
    let mut install = install_in(folder);
    install.arg(format!("--git=file://{}", root().display()));
    install.arg(format!("--rev={commit}"));
    shown(&mut install).context("cannot build the released program; it needs the whole git history")
}
