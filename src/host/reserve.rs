//! Space that Bookend keeps for the files of running pods, for when the file system is full.

use std::fs::File;
use std::io;
use std::path::PathBuf;

const BYTES: u64 = 1 << 20;
const PAGE_BYTES: u64 = 4096;

/// A file that only takes up space.
pub(super) struct Reserve(pub PathBuf);

fn grow(file: &File, length: u64) -> io::Result<()> {
    let length = length.try_into().map_err(io::Error::other)?;
    Ok(nix::fcntl::posix_fallocate(file, 0, length)?)
}

impl Reserve {
    fn open(&self) -> io::Result<File> {
        let mut options = File::options();
        options.write(true).create(true).truncate(false);
        options.open(&self.0)
    }

    /// Brings it to its full size. If that fails, it keeps what it has.
    pub(super) fn fill(&self) -> io::Result<()> {
        let file = self.open()?;
        if file.metadata()?.len() == BYTES {
            return Ok(());
        }
        grow(&file, BYTES)
    }

    /// Frees just enough for a file to be replaced, and then takes back the space of the old one.
    ///
    /// Whoever has filled the file system takes all that is free, so no more is freed than has to be.
    pub(super) fn lend(
        &self,
        bytes: usize,
        replace: impl Fn() -> io::Result<()>,
    ) -> io::Result<()> {
        let step = (bytes as u64).max(1).next_multiple_of(PAGE_BYTES);
        let file = self.open()?;
        loop {
            let length = file.metadata()?.len();
            let Some(rest) = length.checked_sub(step) else {
                return Err(io::ErrorKind::StorageFull.into());
            };
            file.set_len(rest)?;
            let replaced = replace();
            // The other writer may have been quicker, and the reserve is then one step smaller.
            let is_back = grow(&file, length).is_ok();
            match replaced {
                Err(error) if error.kind() == io::ErrorKind::StorageFull && !is_back => {}
                replaced => return replaced,
            }
        }
    }
}
