//! The state folder, which lets a restart change nothing for running pods.
//!
//! ```text
//! lock, serving      who acts, and whether it is connected (see `daemon::role`)
//! reserve            space that is lent when the file system is full, so that running pods still get tokens
//! v1/UID/NAME.json   one record for each of a pod's concerns
//! v1/UID/PROVIDER    a token folder and small files, mounted into containers
//! v1/UID/vault       the pod's own tmpfs
//! v1/UID/start       how far the wait for the sidecars is, mounted into the containers that are held
//! v1/UID/init.d      orders for the sidecars' inits, and the pipe for their reports, mounted into those sidecars
//! ```
//!
//! Within `v1`, a record only ever gains fields that have defaults, and readers skip fields that they do not know. So
//! an older and a newer release read each other's records.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::host::files::{self, Access, FileAttributes};
use crate::host::reserve::Reserve;
use crate::host::selinux;

/// The record of the pod itself.
pub(crate) const POD_RECORD: &str = "pod";
const VERSION: &str = "v1";

#[derive(Clone, Debug)]
pub struct Store {
    root: PathBuf,
    labelled: bool,
}

/// One pod's folder. It need not exist yet.
#[derive(Clone, Debug)]
pub struct Folder {
    store: Store,
    pub path: PathBuf,
}

pub fn is_tmpfs(path: &Path) -> bool {
    statfs(path).is_ok_and(|stats| stats.filesystem_type() == TMPFS_MAGIC)
}

pub(crate) fn is_state_folder(path: &Path) -> bool {
    path.join(VERSION).is_dir()
        || fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none())
}

/// Reads a pod's record for a process that does not own the state folder, and so changes nothing there.
pub(crate) fn peek<T: DeserializeOwned>(root: &Path, uid: &str, name: &str) -> Option<T> {
    let store = Store {
        root: root.into(),
        labelled: false,
    };
    let folder = store.folder(uid).ok()?;
    parse(&fs::read(folder.record_path(name)).ok()?)
}

impl Store {
    pub fn open(root: &Path) -> Result<Self> {
        let open = || {
            let root = std::path::absolute(root)?;
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(root.join(VERSION))?;
            fs::set_permissions(&root, Permissions::from_mode(0o700))?;
            // With no policy loaded, files have no label or a one-word one.
            let label = xattr::get(&root, "security.selinux").ok().flatten();
            io::Result::Ok(Self {
                root,
                labelled: label.is_some_and(|label| label.contains(&b':')),
            })
        };
        open().with_context(|| {
            format!(
                "cannot use the state folder {} (run as root, or set --state-dir)",
                root.display()
            )
        })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn folder(&self, uid: &str) -> Result<Folder> {
        let plain = !uid.is_empty() && uid.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        ensure!(
            plain,
            "{} is not a pod's UID",
            crate::model::text::quote(uid)
        );
        Ok(Folder {
            store: self.clone(),
            path: self.root.join(VERSION).join(uid),
        })
    }

    /// The UIDs of the pods that have a folder.
    pub fn pods(&self) -> Vec<String> {
        let entries = fs::read_dir(self.root.join(VERSION))
            .into_iter()
            .flatten()
            .flatten();
        entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect()
    }

    fn reserve(&self) -> Reserve {
        Reserve(self.root.join("reserve"))
    }
}

impl Folder {
    pub fn exists(&self) -> bool {
        self.path.exists()
    }

    /// The SELinux context to give the pod's files, if this host has any.
    pub fn context<'a>(&self, configured: &'a str) -> Option<&'a str> {
        let is_wanted = self.store.labelled && !configured.is_empty();
        (is_wanted && !selinux::can_do_without(&self.store.root, configured)).then_some(configured)
    }

    fn record_path(&self, name: &str) -> PathBuf {
        self.path.join(format!("{name}.json"))
    }

    /// Reads a record, which is `None` only if there is none. A damaged one is set aside, for its owner to rebuild.
    pub(crate) fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.record_path(name);
        let json = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            json => json.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let record = parse(&json);
        if record.is_none() {
            self.set_aside(name);
        }
        Ok(record)
    }

    /// Keeps a damaged record under another name.
    pub(crate) fn set_aside(&self, name: &str) {
        let path = self.record_path(name);
        let kept = fs::rename(&path, path.with_extension("damaged")).is_ok();
        tracing::warn!(file = %path.display(), kept, "a state file is damaged; rebuilding it");
    }

    pub(crate) fn has(&self, name: &str) -> io::Result<bool> {
        self.record_path(name).try_exists()
    }

    /// Like `read`, for a record that it costs nothing to do without.
    pub fn load<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        self.read(name).unwrap_or_else(|error| {
            tracing::warn!(reason = format!("{error:#}"), "doing without a state file");
            None
        })
    }

    /// The records that are of this type, with their names.
    pub(crate) fn records<T: DeserializeOwned>(&self) -> io::Result<Vec<(String, T)>> {
        let mut records = Vec::new();
        if !self.path.try_exists()? {
            return Ok(records);
        }
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            let file = entry.file_name().to_string_lossy().into_owned();
            // A name with a dot is that of a file which was being written.
            let name = file
                .strip_suffix(".json")
                .filter(|_| !file.starts_with('.'));
            if let Some(name) = name
                && let Some(record) = parse(&fs::read(entry.path())?)
            {
                records.push((name.into(), record));
            }
        }
        Ok(records)
    }

    pub fn save(&self, name: &str, record: &impl Serialize) -> Result<()> {
        self.write(&format!("{name}.json"), &serde_json::to_vec(record)?, None)
    }

    /// Replaces a file. With `attributes` it is for the pod to read, and so are the folders on the way to it.
    pub fn write(
        &self,
        relative: &str,
        content: &[u8],
        attributes: Option<FileAttributes<'_>>,
    ) -> Result<()> {
        let target = self.path.join(relative);
        // Staged outside the folders that containers see.
        let staging = self.path.join(format!(".{}", relative.replace('/', "-")));
        let attempt = || {
            files::stage(&staging, content, attributes).and_then(|()| fs::rename(&staging, &target))
        };
        let written = if target.exists() {
            attempt().or_else(|error| match error.kind() {
                io::ErrorKind::StorageFull if is_record(relative) && fits(&target, content) => {
                    overwrite_record(&target, content)
                }
                io::ErrorKind::StorageFull => self.store.reserve().lend(content.len(), attempt),
                _ => Err(error),
            })
        } else {
            // New pods are taken only while the whole reserve is in place.
            self.store
                .reserve()
                .fill()
                .and_then(|()| self.make_parents(relative, attributes))
                .and_then(|()| attempt())
        };
        written.map_err(|error| match error.kind() {
            io::ErrorKind::StorageFull => {
                anyhow::anyhow!(
                    "the file system of {} is full; free some space on the node",
                    self.store.root.display()
                )
            }
            _ => anyhow::Error::new(error).context(format!("cannot write {}", target.display())),
        })
    }

    pub(crate) fn make_parents(
        &self,
        relative: &str,
        attributes: Option<FileAttributes<'_>>,
    ) -> io::Result<()> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.path)?;
        let mut folder = self.path.clone();
        for part in Path::new(relative).parent().into_iter().flatten() {
            folder.push(part);
            fs::create_dir_all(&folder)?;
            if let Some(attributes) = attributes {
                files::set_attributes(
                    &File::open(&folder)?,
                    FileAttributes {
                        access: Access {
                            mode: 0o755,
                            user: 0,
                            group: 0,
                        },
                        ..attributes
                    },
                )?;
            }
        }
        Ok(())
    }

    pub fn remove(&self) -> io::Result<()> {
        fs::remove_dir_all(&self.path).or_else(|e| {
            if e.kind() == io::ErrorKind::NotFound {
                Ok(())
            } else {
                Err(e)
            }
        })
    }
}

/// Whether only Bookend reads the file, or its start hook, which reads again until the file makes sense.
fn is_record(relative: &str) -> bool {
    let name = relative.strip_prefix("start/").unwrap_or(relative);
    name.ends_with(".json") && !name.contains('/')
}

/// Whether the blocks that the file has already can hold this.
fn fits(path: &Path, content: &[u8]) -> bool {
    fs::metadata(path).is_ok_and(|file| content.len() as u64 <= file.blocks() * 512)
}

/// It needs no free space. It is one write, padded with the spaces that JSON allows, so a crash cannot tear it.
fn overwrite_record(path: &Path, json: &[u8]) -> io::Result<()> {
    let file = File::options().write(true).open(path)?;
    let old_length = file.metadata()?.len().try_into();
    let mut padded = json.to_vec();
    padded.resize(json.len().max(old_length.map_err(io::Error::other)?), b' ');
    file.write_all_at(&padded, 0)
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Option<T> {
    serde_json::from_slice(json).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_record_is_set_aside_and_others_are_not() {
        let root = tempfile::tempdir().unwrap();
        let folder = Store::open(root.path()).unwrap().folder("a-1").unwrap();
        folder.save("good", &7).unwrap();
        fs::write(folder.path.join("bad.json"), "{\"half").unwrap();
        assert_eq!(
            (folder.load::<u8>("good"), folder.load::<u8>("bad")),
            (Some(7), None)
        );
        assert_eq!(
            fs::read_to_string(folder.path.join("bad.damaged")).unwrap(),
            "{\"half"
        );
        assert_eq!(
            fs::metadata(root.path()).unwrap().permissions().mode() & 0o777,
            0o700
        );
    }

    #[test]
    fn a_record_that_cannot_be_read_is_not_absent() {
        let root = tempfile::tempdir().unwrap();
        let folder = Store::open(root.path()).unwrap().folder("a-1").unwrap();
        fs::create_dir_all(folder.path.join("unreadable.json")).unwrap();
        assert_eq!(folder.read::<u8>("absent").unwrap(), None);
        let error = folder.read::<u8>("unreadable").unwrap_err().to_string();
        assert!(error.contains("unreadable.json"), "{error}");
    }

    #[test]
    fn a_uid_cannot_be_a_path() {
        let root = tempfile::tempdir().unwrap();
        let store = Store::open(root.path()).unwrap();
        assert!(
            ["", "..", "a/b"]
                .iter()
                .all(|uid| store.folder(uid).is_err())
        );
    }
}
