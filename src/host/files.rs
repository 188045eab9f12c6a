//! Replaces files so that a reader sees the old content or the new, whole, and never anything else.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;
use std::time::Duration;

pub use crate::model::access::Access;

/// The mode, the owner and the label of a file that pods read.
#[derive(Clone, Copy)]
pub struct FileAttributes<'a> {
    pub access: Access,
    /// The SELinux context, on hosts that enforce one.
    pub context: Option<&'a str>,
}

/// Writes a file that is ready to be renamed into place. Without `attributes` it is ours alone.
pub fn stage(
    path: &Path,
    content: &[u8],
    attributes: Option<FileAttributes<'_>>,
) -> io::Result<()> {
    let write = || {
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path)?;
        file.write_all(content)?;
        attributes.map_or(Ok(()), |attributes| set_attributes(&file, attributes))
    };
    remove(path)?;
    write().inspect_err(|_| drop(remove(path)))
}

/// The owner changes last: after that, the rest would need more capabilities.
pub fn set_attributes(
    file: &File,
    FileAttributes { access, context }: FileAttributes<'_>,
) -> io::Result<()> {
    if let Some(context) = context {
        xattr::FileExt::set_xattr(file, "security.selinux", context.as_bytes()).map_err(
            |error| {
                io::Error::other(format!(
                    "cannot set tokens.selinuxContext ({context}): {error}"
                ))
            },
        )?;
    }
    file.set_permissions(Permissions::from_mode(access.mode & 0o777))?;
    // The simulation needs no root.
    #[cfg(test)]
    if crate::model::time::simulated::is_on() {
        return Ok(());
    }
    fchown(file, Some(access.user), Some(access.group))
}

/// Replaces a file of the host's, keeping it whole through a loss of power.
pub fn replace_durably(path: &Path, staging: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    stage(staging, content, None)?;
    fs::set_permissions(staging, Permissions::from_mode(mode))?;
    File::open(staging)?.sync_all()?;
    fs::rename(staging, path)
}

/// Removes a file if it is there, and says whether it was.
pub fn remove(path: &Path) -> io::Result<bool> {
    match fs::remove_file(path) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(error),
    }
}

pub(crate) fn is_older_than(path: &Path, age: Duration) -> bool {
    let modified = fs::metadata(path).and_then(|file| file.modified());
    modified.is_ok_and(|at| at.elapsed().unwrap_or_default() >= age)
}

/// Whether another process holds the file's lock.
pub(crate) fn is_locked(file: &File) -> bool {
    let result = file.try_lock_shared().map(|()| file.unlock());
    matches!(result, Err(TryLockError::WouldBlock))
}
