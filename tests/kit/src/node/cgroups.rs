//! The node's cgroups, of version 1 or 2.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::{command, pause, run};

const VARIABLE: &str = "BOOKEND_NODE_CGROUPS";
const ROOT: &str = "/sys/fs/cgroup";
const HIERARCHIES: [&str; 9] = [
    "cpu",
    "cpuacct",
    "cpuset",
    "memory",
    "devices",
    "freezer",
    "blkio",
    "pids",
    "name=systemd",
];

fn is_unified() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

/// A version 1 hierarchy.
struct Hierarchy {
    controllers: String,
    folder: String,
    /// This process's cgroup in it.
    place: String,
}

/// Those that the node needs.
fn hierarchies() -> Result<Vec<Hierarchy>> {
    let own = fs::read_to_string("/proc/self/cgroup")?;
    let lines = own
        .lines()
        .filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let needed = lines.filter(|(controllers, _)| {
        controllers
            .split(',')
            .any(|name| HIERARCHIES.contains(&name))
    });
    Ok(needed
        .map(|(controllers, place)| Hierarchy {
            controllers: controllers.into(),
            folder: controllers.replace("name=", ""),
            // A test runs outside its node's cgroups, and a node that it starts belongs inside them.
            place: if place.starts_with("/..") { "/" } else { place }.into(),
        })
        .collect())
}

fn delegate(group: &Path) -> Result<()> {
    let available = fs::read_to_string(group.join("cgroup.controllers"))?;
    let wanted = available
        .split_whitespace()
        .filter(|name| ["cpu", "cpuset", "io", "memory", "pids", "hugetlb"].contains(name));
    let request: String = wanted.map(|name| format!("+{name} ")).collect();
    fs::write(group.join("cgroup.subtree_control"), request)
        .context("cannot delegate cgroup controllers")
}

/// Dropping them removes them, and all that the node made below them.
pub struct Groups(Vec<PathBuf>);

impl Groups {
    pub fn make() -> Result<Self> {
        let name = format!("bookend-node-{}", std::process::id());
        let mut groups = Self(Vec::new());
        // Version 2 lets no cgroup have both processes and controlled children, so the node cannot nest below ours.
        let parents = if is_unified() {
            delegate(Path::new(ROOT))?;
            vec![PathBuf::from(ROOT)]
        } else {
            hierarchies()?
                .into_iter()
                .map(|Hierarchy { folder, place, .. }| format!("{ROOT}/{folder}{place}").into())
                .collect()
        };
        for parent in parents {
            let group = parent.join(&name);
            fs::create_dir(&group).with_context(|| format!("cannot make {}", group.display()))?;
            groups.0.push(group.clone());
            for file in ["cpuset.cpus", "cpuset.mems"]
                .iter()
                .filter(|file| !is_unified() && parent.join(file).exists())
            {
                fs::write(group.join(file), fs::read(parent.join(file))?)?;
            }
        }
        Ok(groups)
    }

    /// The variable that names them to `enter`.
    pub fn variable(&self) -> Result<(&'static str, std::ffi::OsString)> {
        Ok((VARIABLE, std::env::join_paths(&self.0)?))
    }
}

impl Drop for Groups {
    fn drop(&mut self) {
        fn remove(group: &Path) -> bool {
            let children = group
                .read_dir()
                .into_iter()
                .flatten()
                .flatten()
                .map(|entry| entry.path());
            children
                .filter(|child| child.is_dir())
                .for_each(|child| _ = remove(&child));
            fs::remove_dir(group).is_ok()
        }
        for group in &self.0 {
            // A cgroup stays busy for a moment after its last process has died.
            (0..100)
                .take_while(|_| !remove(group))
                .for_each(|_| pause(0.1));
        }
    }
}

/// For the node's init: joins the cgroups, makes them the top of a namespace, and mounts /sys afresh, so that it shows
/// the node's network and only the node's cgroups.
pub fn enter() -> Result<()> {
    std::env::split_paths(&std::env::var_os(VARIABLE).context("no cgroups")?)
        .try_for_each(|group| fs::write(group.join("cgroup.procs"), "0"))?;
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWCGROUP)?;
    let unified = is_unified();
    let hierarchies = hierarchies()?;
    let sh = |line: &str| run(&mut command(line, &[])).map(drop);
    sh(&format!("umount -R {ROOT}"))?;
    sh("mount -t sysfs sysfs /sys")?;
    if unified {
        sh(&format!("mount -t cgroup2 cgroup2 {ROOT}"))?;
        fs::create_dir(format!("{ROOT}/init"))?;
        fs::write(format!("{ROOT}/init/cgroup.procs"), "0")?;
        return delegate(Path::new(ROOT));
    }
    sh(&format!("mount -t tmpfs tmpfs {ROOT}"))?;
    for Hierarchy {
        controllers,
        folder,
        ..
    } in hierarchies
    {
        fs::create_dir(format!("{ROOT}/{folder}"))?;
        sh(&format!(
            "mount -t cgroup -o {} cgroup {ROOT}/{folder}",
            controllers.replace("name=", "none,name=")
        ))?;
        for alias in folder.split(',').filter(|alias| *alias != folder) {
            std::os::unix::fs::symlink(&folder, format!("{ROOT}/{alias}"))?;
        }
    }
    Ok(())
}
