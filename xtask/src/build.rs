//! Builds the programs and images that tests and releases use.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use testkit::{command, image, root};

/// As it is pulled, which is compressed.
const MOST_IMAGE_BYTES: u64 = 10_000_000;
/// The release whose stored state and public interface every later one has to keep.
const RELEASED_COMMIT: &str = "adc03f2";
/// Packed relocations save 0.6 MB of the daemon's memory. They need glibc 2.36, which Debian 12 has.
const STATIC_FLAGS: &str =
    "-- -C target-feature=+crt-static -C link-arg=-Wl,-z,pack-relative-relocs";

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

/// Runs a build, and gives the programs that it made, by their names.
pub fn programs(words: &str, compiler_flags: &str) -> Result<Vec<(String, PathBuf)>> {
    let mut build = cargo(&format!(
        "{words} --locked --message-format=json-render-diagnostics {compiler_flags}"
    ));
    let output = build.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "cargo {words} failed");
    let messages = serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<Value>()
        .flatten();
    Ok(messages
        .filter_map(|m| {
            Some((
                m["target"]["name"].as_str()?.into(),
                m["executable"].as_str()?.into(),
            ))
        })
        .collect())
}

/// A program that needs no library at run time. It is copied, so that later builds leave it alone.
pub fn static_program(package: &str, name: &str, release: bool) -> Result<PathBuf> {
    let profile = if release { "release" } else { "dev" };
    let built = programs(
        &format!("rustc -p {package} --bin {name} --profile {profile}"),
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
        // Unoptimised and with the dependencies that are built already, since it is the source that is under test.
        let mut install = cargo("install bookend --locked --debug --force --quiet");
        install
            .arg(source)
            .arg("--root")
            .arg(target.join("installed").join(kind))
            .arg("--target-dir")
            .arg(&target);
        shown(install.current_dir(&outside))
            .with_context(|| format!("cannot install from the {kind}"))
    });
    std::fs::remove_dir_all(outside)?;
    installed.map(|()| target.join("installed"))
}

/// The released program, and this one with the example provider and the intruder. The suite `services` runs both.
pub fn other_builds() -> Result<PathBuf> {
    let folder = target().join("other-builds");
    let install = |build: &str, source: &[String]| {
        let mut install = cargo("install bookend --locked --debug --force --quiet");
        shown(
            install
                .args(source)
                .arg("--root")
                .arg(folder.join(build))
                .arg("--target-dir")
                .arg(target()),
        )
    };
    install(
        "example",
        &[
            "--path=.".into(),
            "--features=example-provider,intruder".into(),
        ],
    )?;
    if !folder.join("released/bin/bookend").exists() {
        let source = [
            format!("--git=file://{}", root().display()),
            format!("--rev={RELEASED_COMMIT}"),
        ];
        install("released", &source)
            .context("cannot build the released program; it needs the whole git history")?;
    }
    Ok(folder)
}
