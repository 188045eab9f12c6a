//! A pod's secrets volume: a size-limited tmpfs of its own, which the pod can write to as well.
//!
//! Whatever is in it may have been put there by the pod, so every step is relative to an open folder and follows no
//! symbolic link. Files are staged in the volume's top folder, which no container sees.
//!
//! The agent's configuration can also put files in one of the pod's own emptyDirs. Those are written with the same care.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat, renameat};
use nix::mount::{MntFlags, MsFlags};
use nix::sys::stat::{Mode, fstatat, mkdirat};
use nix::sys::statfs::statfs;
use nix::unistd::{UnlinkatFlags, unlinkat};

use crate::host;
use crate::host::files::{self, Access, FileAttributes};
use crate::host::store::Folder;
use crate::model::config::Config;
use crate::model::limits;
use crate::providers::vault::secrets::{Place, VOLUME};
use crate::providers::vault::setup::EmptyDirFolder;

const STAGING: &str = ".bookend-staging";
const EMPTY_DIRS: &str = "kubernetes.io~empty-dir";
const NO_LINKS: OFlag = OFlag::O_NOFOLLOW
    .union(OFlag::O_CLOEXEC)
    .union(OFlag::O_NONBLOCK);

fn is_mounted(path: &Path) -> bool {
    let device = |path: &Path| fs::metadata(path).map(|found| found.dev()).ok();
    device(path).is_some_and(|own| Some(own) != path.parent().and_then(device))
}

/// Mounts the volume unless it is mounted, and says whether it is new. Blocks.
pub fn mount(folder: &Folder, folders: usize, context: &str) -> io::Result<bool> {
    let path = folder.path.join(VOLUME);
    fs::create_dir_all(&path)?;
    let fresh = !is_mounted(&path);
    if fresh {
        // The runtime takes mount sources from the host's namespace, so that is where the mount has to be.
        let options = format!(
            "size={},nr_inodes={},mode=0755",
            limits::VAULT_VOLUME_BYTES,
            limits::VAULT_VOLUME_INODES
        );
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
        host::in_host_mounts(|| match is_mounted(&path) {
            true => Ok(()),
            false => nix::mount::mount(
                Some("bookend"),
                &path,
                Some("tmpfs"),
                flags,
                Some(options.as_str()),
            )
            .map_err(|errno| {
                io::Error::other(format!(
                    "cannot mount a tmpfs for the pod's secrets: {errno}"
                ))
            }),
        })?;
    }
    if !is_mounted(&path) {
        return Err(io::Error::other(
            "the host's mounts do not reach the state folder; mount it with HostToContainer propagation",
        ));
    }
    let open_to = |path: &Path, mode| {
        let access = Access {
            mode,
            user: 0,
            group: 0,
        };
        let context = folder.context(context);
        files::set_attributes(&File::open(path)?, FileAttributes { access, context })
    };
    // Under SELinux, the runtime may not pass through a tmpfs that has the default label.
    open_to(&path, 0o755)?;
    for inner in (0..folders)
        .map(|index| path.join(index.to_string()))
        .filter(|inner| !inner.exists())
    {
        fs::create_dir(&inner)?;
        // As an emptyDir is.
        open_to(&inner, 0o777)?;
    }
    Ok(fresh)
}

/// Blocks.
pub fn unmount(folder: &Folder) -> io::Result<()> {
    let path = folder.path.join(VOLUME);
    if !is_mounted(&path) {
        return Ok(());
    }
    host::in_host_mounts(|| {
        Ok(nix::mount::umount2(
            &path,
            MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW,
        )?)
    })
}

/// The bytes that the pod's volume holds, whoever wrote them.
pub(super) fn bytes_used(folder: &Folder) -> usize {
    let Ok(found) = statfs(&folder.path.join(VOLUME)) else {
        return 0;
    };
    let blocks = found.blocks().saturating_sub(found.blocks_free());
    usize::try_from(blocks).map_or(usize::MAX, |blocks| {
        blocks.saturating_mul(found.block_size().try_into().unwrap_or(0))
    })
}

/// The host's path of one of the pod's emptyDirs.
pub(super) fn empty_dir(config: &Config, uid: &str, volume: &str) -> PathBuf {
    kubelets_folder(config, uid, "volumes").join(volume)
}

fn kubelets_folder(config: &Config, uid: &str, kind: &str) -> PathBuf {
    let root = &config.vault.kubelet_root;
    format!("{root}/pods/{uid}/{kind}/{EMPTY_DIRS}").into()
}

pub struct Volume<'a> {
    top: File,
    /// For an emptyDir, the folder in it that every place is in. The pod sees all of such a volume.
    shared_folder: Option<&'a str>,
    context: Option<&'a str>,
    /// In a user namespace the files are nobody's, so they have to be readable by all.
    public: bool,
}

/// A regular file that is about to be replaced.
struct Old {
    mode: u32,
    /// `None` if it cannot be read, or is longer than was asked for.
    content: Option<Vec<u8>>,
}

impl<'a> Volume<'a> {
    pub fn open(folder: &Folder, context: Option<&'a str>, public: bool) -> io::Result<Self> {
        Ok(Self {
            top: File::open(folder.path.join(VOLUME))?,
            shared_folder: None,
            context,
            public,
        })
    }

    /// Fails until kubelet has marked the volume as ready, since it may yet mount a tmpfs over the folder. Blocks.
    pub(super) fn open_empty_dir(
        config: &Config,
        uid: &str,
        folder: &'a EmptyDirFolder,
        public: bool,
    ) -> io::Result<Self> {
        let name = &folder.volume;
        let mark = kubelets_folder(config, uid, "plugins")
            .join(name)
            .join("ready");
        let path = empty_dir(config, uid, name);
        let top = host::in_host_mounts(|| fs::metadata(mark).and_then(|_| File::open(path)));
        let top = top.map_err(|error| {
            io::Error::other(format!(
                "kubelet has not set up the volume {name} yet, or vault.kubeletRoot is wrong: {error}"
            ))
        })?;
        Ok(Self {
            top,
            shared_folder: Some(&folder.path),
            // Its files get the label of their folder.
            context: None,
            public,
        })
    }

    /// The folders from the top to the file, and its name.
    fn way_to<'p>(&self, place: &'p Place) -> (Vec<String>, &'p str) {
        let (inner, name) = place.path.rsplit_once('/').unwrap_or(("", &place.path));
        let outer = self
            .shared_folder
            .map_or(place.folder.to_string(), String::from);
        let parts = outer.split('/').chain(inner.split('/'));
        let folders = parts.filter(|part| !part.is_empty()).map(String::from);
        (folders.collect(), name)
    }

    /// Whether the app has removed this file, or a folder that it was in.
    pub fn lacks(&self, place: &Place) -> bool {
        let (folders, name) = self.way_to(place);
        let found = self
            .top
            .try_clone()
            .and_then(|top| {
                folders
                    .iter()
                    .try_fold(top, |parent, part| enter(&parent, part))
            })
            .and_then(|parent| Ok(fstatat(&parent, name, AtFlags::AT_SYMLINK_NOFOLLOW)?));
        found.is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    }

    /// Replaces a file unless it is as it should be. Without a mode it keeps the one that it has.
    pub fn write(
        &self,
        place: &Place,
        content: &[u8],
        mode: Option<u32>,
        (user, group): (u32, u32),
    ) -> io::Result<()> {
        let (folders, name) = self.way_to(place);
        let parent = self.make_folders(&folders, (user, group))?;
        let old = Old::at(&parent, name, content.len());
        let old_mode = old.as_ref().map(|old| old.mode);
        let mode = mode.or(old_mode).unwrap_or(0o644) | if self.public { 0o444 } else { 0 };
        if old.is_some_and(|old| old.mode == mode && old.content.as_deref() == Some(content)) {
            return Ok(());
        }
        self.replace(&parent, name, content, Access { mode, user, group })
    }

    /// Copies the file to `NAME.bak`, if it is there and its content is about to change.
    pub(super) fn back_up(
        &self,
        place: &Place,
        new: &[u8],
        (user, group): (u32, u32),
    ) -> io::Result<()> {
        let (folders, name) = self.way_to(place);
        let parent = self.make_folders(&folders, (user, group))?;
        match Old::at(&parent, name, limits::VAULT_BYTES) {
            Some(Old {
                mode,
                content: Some(old),
            }) if old != new => {
                let access = Access { mode, user, group };
                self.replace(&parent, &format!("{name}.bak"), &old, access)
            }
            _ => Ok(()),
        }
    }

    /// Gives the innermost.
    fn make_folders(&self, folders: &[String], (user, group): (u32, u32)) -> io::Result<File> {
        let mut parent = self.top.try_clone()?;
        for part in folders {
            let made = mkdirat(&parent, part.as_str(), Mode::S_IRWXU).is_ok();
            parent = enter(&parent, part)?;
            if made {
                self.set_access(
                    &parent,
                    Access {
                        mode: 0o755,
                        user,
                        group,
                    },
                )?;
            }
        }
        Ok(parent)
    }

    fn replace(&self, parent: &File, name: &str, content: &[u8], access: Access) -> io::Result<()> {
        let staging = match self.shared_folder {
            Some(_) => parent,
            None => &self.top,
        };
        let remove_staged = || _ = unlinkat(staging, STAGING, UnlinkatFlags::NoRemoveDir);
        let write = || {
            let flags = NO_LINKS | OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL;
            let mut file = File::from(openat(staging, STAGING, flags, Mode::S_IRUSR)?);
            file.write_all(content)?;
            self.set_access(&file, access)?;
            Ok(renameat(staging, STAGING, parent, name)?)
        };
        remove_staged();
        write().inspect_err(|_| remove_staged())
    }

    fn set_access(&self, file: &File, access: Access) -> io::Result<()> {
        let context = self.context;
        files::set_attributes(file, FileAttributes { access, context })
    }
}

impl Old {
    /// Only a regular file is opened. In an emptyDir, the pod could have made a device.
    fn at(parent: &File, name: &str, most_bytes: usize) -> Option<Self> {
        let handle =
            File::from(openat(parent, name, NO_LINKS | OFlag::O_PATH, Mode::empty()).ok()?);
        let found = handle.metadata().ok().filter(fs::Metadata::is_file)?;
        let mut content = Vec::new();
        let length = File::options()
            .read(true)
            .custom_flags(OFlag::O_NONBLOCK.bits())
            .open(format!("/proc/self/fd/{}", handle.as_raw_fd()))
            .and_then(|file| file.take(most_bytes as u64 + 1).read_to_end(&mut content));
        Some(Self {
            mode: found.permissions().mode() & 0o777,
            content: length
                .is_ok_and(|length| length <= most_bytes)
                .then_some(content),
        })
    }
}

fn enter(parent: &File, name: &str) -> io::Result<File> {
    match openat(parent, name, NO_LINKS | OFlag::O_DIRECTORY, Mode::empty()) {
        Err(Errno::ELOOP | Errno::ENOTDIR) => Err(io::Error::other(
            "a link or a file stands where a folder should be",
        )),
        opened => Ok(opened?.into()),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;
    use crate::host::store::Store;

    #[test]
    fn links_that_the_app_planted_lead_nowhere() {
        let root = tempfile::tempdir().unwrap();
        let outside = tempfile::tempdir().unwrap();
        let folder = Store::open(root.path()).unwrap().folder("pod").unwrap();
        let secrets = folder.path.join("vault/0");
        fs::create_dir_all(&secrets).unwrap();
        fs::write(outside.path().join("precious"), "mine").unwrap();
        symlink(outside.path(), secrets.join("sub")).unwrap();
        symlink(outside.path().join("precious"), secrets.join("file")).unwrap();
        nix::unistd::mkfifo(&secrets.join("fifo"), Mode::S_IRWXU).unwrap();

        let volume = Volume::open(&folder, None, false).unwrap();
        let me = (
            nix::unistd::getuid().as_raw(),
            nix::unistd::getgid().as_raw(),
        );
        let write = |path: &str| {
            volume.write(
                &Place {
                    folder: 0,
                    path: path.into(),
                },
                b"secret",
                None,
                me,
            )
        };
        assert!(
            write("sub/precious")
                .unwrap_err()
                .to_string()
                .contains("a link or a file")
        );
        for path in ["file", "fifo", "a/b/c"] {
            write(path).unwrap();
            assert!(
                fs::symlink_metadata(secrets.join(path)).unwrap().is_file(),
                "{path}"
            );
        }
        assert_eq!(
            fs::read_to_string(outside.path().join("precious")).unwrap(),
            "mine"
        );

        let inode = || fs::metadata(secrets.join("file")).unwrap().ino();
        let before = inode();
        write("file").unwrap();
        assert_eq!(inode(), before, "an unchanged file is not rewritten");

        let reader = File::open(secrets.join("file")).unwrap();
        let file = Place {
            folder: 0,
            path: "file".into(),
        };
        volume.write(&file, b"new", None, me).unwrap();
        assert_eq!(
            io::read_to_string(reader).unwrap(),
            "secret",
            "a reader has one version, whole"
        );
        assert_eq!(fs::read_to_string(secrets.join("file")).unwrap(), "new");

        let lacks = |path: &str| {
            volume.lacks(&Place {
                folder: 0,
                path: path.into(),
            })
        };
        assert_eq!(
            ["file", "a/b/c", "sub/none", "none", "a/none/c"].map(lacks),
            [false, false, false, true, true]
        );
    }
}
