//! Installs the programs that tests need, by package name, into a cache.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::{command, run};

const DEBIAN: &str = "busybox-static curl debian-archive-keyring iproute2 iptables openssl procps time tini util-linux";
/// The start hook depends on how runc and crun behave, so they are pinned. This crun is the oldest that Bookend accepts.
const KUBERNETES: &str = "kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 etcd runc=1.4.1 crun=1.23.1 cni-plugins kubernetes-helm vault postgresql";
const LINTERS: &str = "actionlint cargo-deny shellcheck";
const PYTHON: &str = "azure-identity azure-keyvault-secrets boto3 boto3-stubs flask flask-cors google-auth moto[ssm] mypy ruff";
/// Names a folder with `containerd`, `ctr` and `containerd-shim-runc-v2`, to test with in place of Debian's.
pub const OTHER_CONTAINERD: &str = "BOOKEND_CONTAINERD";

pub fn cache() -> PathBuf {
    let home = || {
        std::env::home_dir()
            .unwrap_or_else(std::env::temp_dir)
            .join(".cache")
    };
    std::env::var_os("XDG_CACHE_HOME")
        .map_or_else(home, PathBuf::from)
        .join("bookend-tests")
}

fn need(program: &str, why: &str) -> Result<()> {
    ensure!(
        run(&mut command(program, &[&"--version"])).is_ok(),
        "{program} is needed {why}, and is not on the PATH"
    );
    Ok(())
}

/// Runs `install` unless the same `recipe` was installed to the end before.
pub fn once(
    name: &str,
    recipe: &str,
    install: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let folder = cache().join(name);
    let stamp = folder.join(".installed");
    if fs::read_to_string(&stamp).ok().as_deref() != Some(recipe) {
        println!("installing {recipe}");
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(cache())?;
        install(&folder)?;
        fs::write(stamp, recipe)?;
    }
    Ok(folder)
}

fn conda(folder: &Path, packages: &str) -> Result<()> {
    need("micromamba", "to install test programs from conda-forge")?;
    run(command(
        "micromamba create -y -q --override-channels -c conda-forge -p",
        &[&folder],
    )
    .args(packages.split(' ')))
    .map(drop)
}

/// Installs those of these Debian packages that are missing.
pub fn apt(packages: &str) -> Result<()> {
    let states =
        run(command("dpkg-query -W -f ${db:Status-Status},", &[]).args(packages.split(' ')));
    if !states.is_ok_and(|states| {
        states
            .split_terminator(',')
            .all(|state| state == "installed")
    }) {
        println!("installing {packages}");
        run(&mut command("apt-get update -qq", &[]))?;
        run(
            command("apt-get install -y -qq --no-install-recommends", &[])
                .args(packages.split(' '))
                .env("DEBIAN_FRONTEND", "noninteractive"),
        )?;
    }
    Ok(())
}

/// Installs all that a node needs, and gives the folder of the programs from conda-forge.
pub fn node_programs() -> Result<PathBuf> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "the test node needs root; plain `cargo test` does not"
    );
    need("apt-get", "to install containerd from Debian's packages")?;
    apt(DEBIAN)?;
    once("node", KUBERNETES, |folder| conda(folder, KUBERNETES))
}

/// Installs all that `cargo xtask test` needs.
pub fn all() -> Result<()> {
    node_programs()?;
    apt("g++")?; // for libFuzzer
    linters()?;
    python()?;
    promtool()?;
    prometheus()?;
    old_runc()?;
    if std::env::var_os(OTHER_CONTAINERD).is_none() {
        containerd("2")?;
        containerd("1.7")?;
    }
    Ok(())
}

pub fn linters() -> Result<PathBuf> {
    once("linters", LINTERS, |folder| conda(folder, LINTERS))
}

/// A Python with the clouds' SDKs and moto, and the linter and type checker for the one script that uses them.
pub fn python() -> Result<PathBuf> {
    once("python", PYTHON, |folder| {
        conda(folder, "python=3.12 pip")?;
        run(std::process::Command::new(folder.join("bin/python"))
            .args(["-m", "pip", "install", "-q"])
            .args(PYTHON.split(' ')))
        .map(drop)
    })
}

/// The folder of a containerd: `1.7` is Debian trixie's, `2` is forky's, and anything else is a folder already.
pub fn containerd(line: &str) -> Result<PathBuf> {
    let suite = match line {
        "1.7" => "trixie",
        "2" => "forky",
        folder => {
            ensure!(
                Path::new(folder).join("containerd").exists(),
                "{OTHER_CONTAINERD} names {folder}, which holds no containerd"
            );
            return Ok(fs::canonicalize(folder)?);
        }
    };
    debian(suite, "containerd")
}

/// runc 1.1, whose `start` waits for a start hook.
pub fn old_runc() -> Result<PathBuf> {
    Ok(debian("bookworm", "runc")?.join("../sbin/runc"))
}

pub fn promtool() -> Result<PathBuf> {
    Ok(debian("trixie", "promtool")?.join("promtool"))
}

pub fn prometheus() -> Result<PathBuf> {
    Ok(debian("trixie", "prometheus")?.join("prometheus"))
}

/// HAProxy and rsyslog, with the libraries that the machine lacks. They are only unpacked, so no service starts.
pub fn proxy_and_shipper() -> Result<PathBuf> {
    const PACKAGES: &str = "haproxy rsyslog";
    once("proxy-and-shipper", PACKAGES, |folder| {
        fs::create_dir_all(folder.join("partial"))?;
        run(&mut command("apt-get update -qq", &[]))?;
        run(&mut command(
            &format!(
                "apt-get install -y -qq --no-install-recommends --download-only --reinstall {PACKAGES}"
            ),
            &[&format!("-oDir::Cache::archives={}", folder.display())],
        ))?;
        for package in packages_in(folder)? {
            run(&mut command("dpkg-deb -x", &[&package, &folder]))?;
        }
        Ok(())
    })
}

fn packages_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let files = folder.read_dir()?.flatten().map(|entry| entry.path());
    let is_package = |file: &PathBuf| file.extension().is_some_and(|ending| ending == "deb");
    Ok(files.filter(is_package).collect())
}

/// Unpacks a package of any Debian release, and gives the folder of its programs.
fn debian(suite: &str, package: &str) -> Result<PathBuf> {
    let unpacked = once(
        &format!("{package}-{suite}"),
        &format!("{package} from Debian {suite}"),
        |folder| {
            // The machine's own mirror, with lists of our own, so that the system's apt state is left alone.
            let mirror = debian_mirror()?;
            fs::create_dir_all(folder.join("lists/partial"))?;
            fs::write(folder.join("status"), "")?;
            fs::write(
                folder.join("list"),
                format!(
                    "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] {mirror} {suite} main\n"
                ),
            )?;
            let places = [
                ("Etc::sourcelist", "list"),
                ("Etc::sourceparts", "none"),
                ("State::lists", "lists"),
                ("State::status", "status"),
                ("Cache", ""),
            ];
            let options =
                places.map(|(key, name)| format!("-oDir::{key}={}", folder.join(name).display()));
            for verb in ["update", &format!("download {package}")] {
                run(command(
                    &format!("apt-get -qq -oAPT::Sandbox::User=root {verb}"),
                    &[],
                )
                .args(&options)
                .current_dir(folder))?;
            }
            let package = packages_in(folder)?.pop();
            let package = package.context("apt downloaded no package")?;
            run(&mut command("dpkg-deb -x", &[&package, &folder])).map(drop)
        },
    )?;
    Ok(unpacked.join("usr/bin"))
}

pub fn debian_mirror() -> Result<String> {
    let sources = run(&mut command(
        "apt-get indextargets --no-release-info --format $(REPO_URI)",
        &[],
    ))?;
    let mirror = sources
        .lines()
        .find(|uri| uri.trim_end_matches('/').ends_with("/debian"));
    Ok(mirror.context("apt has no Debian mirror")?.into())
}
