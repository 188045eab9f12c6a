//! What a pod's inits tell the daemon, through one named pipe.
//!
//! The pod can write to the pipe too. A pipe holds only so much, a report is five bytes of numbers, and the daemon reads
//! at a limited rate. A false report can therefore mislead only about that pod.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;
use nix::sys::stat::Mode;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::unix::pipe;

use super::init::End;
use super::orders::{FOLDER, for_pod};
use crate::host::files;
use crate::host::store::Folder;
use crate::model::bucket::{Bucket, Rate};

const PIPE: &str = "reports";
const REPORT_BYTES: usize = 5;
/// For one pod. Each read takes all that an honest pod can have written.
const READS: Rate = Rate {
    per_second: 1.0,
    burst: 16.0,
};
const REPORTS_IN_READ: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Report {
    /// The runtime has sent the stop signal, and not at Bookend's request.
    Signalled,
    /// The program has been started again after this end.
    Restarted(End),
    /// The program has ended so in Bookend's stop.
    Stopped(End),
}

impl Report {
    pub(crate) fn encode(self, index: u16) -> [u8; REPORT_BYTES] {
        let (kind, end) = match self {
            Self::Signalled => (1, End::Code(0)),
            Self::Restarted(end) => (2, end),
            Self::Stopped(end) => (3, end),
        };
        let (how, number) = match end {
            End::Code(code) => (0, code),
            End::Signal(signal) => (1, signal),
            End::Timeout => (2, 0),
        };
        let [low, high] = index.to_le_bytes();
        [low, high, kind, how, number]
    }

    fn decode([low, high, kind, how, number]: [u8; REPORT_BYTES]) -> Option<(u16, Self)> {
        let end = match how {
            0 => End::Code(number),
            1 => End::Signal(number),
            2 => End::Timeout,
            _ => return None,
        };
        let report = match kind {
            1 => Self::Signalled,
            2 => Self::Restarted(end),
            3 => Self::Stopped(end),
            _ => return None,
        };
        Some((u16::from_le_bytes([low, high]), report))
    }
}

/// Open for reading too, so that what is written stays in the pipe while the other side is away.
fn open(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true);
    options.custom_flags(libc::O_NONBLOCK).open(path)
}

/// The init's end. gVisor lets no container open a pipe of the host's, and reports are then lost.
pub(super) struct Sender(Option<File>);

impl Sender {
    pub(super) fn open(folder: &Path) -> Self {
        Self(open(&folder.join(PIPE)).ok())
    }

    pub(super) fn send(&mut self, index: u16, report: Report) {
        if let Some(pipe) = &mut self.0 {
            // A pipe that is full has had no reader for a long time.
            let _ = pipe.write(&report.encode(index));
        }
    }
}

/// The daemon's end.
pub(crate) struct Receiver {
    pipe: Box<dyn AsyncRead + Send + Sync + Unpin>,
    reads: Bucket,
}

impl Receiver {
    /// Makes the inits' folder and the pipe, unless they are there.
    pub(crate) fn open(folder: &Folder, selinux_context: &str) -> Result<Self> {
        let attributes = for_pod(folder, 0o666, selinux_context);
        let relative = format!("{FOLDER}/{PIPE}");
        let path = folder.path.join(&relative);
        let make = || -> io::Result<Box<dyn AsyncRead + Send + Sync + Unpin>> {
            folder.make_parents(&relative, Some(attributes))?;
            #[cfg(test)]
            if crate::model::time::simulated::is_on() {
                return Ok(Box::new(simulated::reader(&path)));
            }
            match nix::unistd::mkfifo(&path, Mode::S_IRUSR | Mode::S_IWUSR) {
                Ok(()) | Err(Errno::EEXIST) => {}
                Err(error) => return Err(error.into()),
            }
            let file = open(&path)?;
            files::set_attributes(&file, attributes)?;
            Ok(Box::new(pipe::Receiver::from_file(file)?))
        };
        Ok(Self {
            pipe: make().with_context(|| format!("cannot make {}", path.display()))?,
            reads: Bucket::with_rate(READS),
        })
    }

    /// The next reports, each with its sidecar's index. To drop the future loses none.
    pub(crate) async fn next(&mut self) -> Vec<(u16, Report)> {
        tokio::time::sleep(self.reads.time_in_debt()).await;
        let mut buffer = vec![0; REPORT_BYTES * REPORTS_IN_READ];
        let count = self.pipe.read(&mut buffer).await.unwrap_or(0);
        self.reads.spend(1.0);
        let (reports, _) = buffer[..count].as_chunks();
        reports.iter().copied().filter_map(Report::decode).collect()
    }
}

/// Pipes for a paused clock, which does not wait for the kernel.
#[cfg(test)]
pub(crate) mod simulated {
    use std::cell::RefCell;
    use std::collections::BTreeMap;
    use std::path::{Path, PathBuf};
    use std::pin::Pin;
    use std::task::{Context, Poll, Waker};

    use tokio::io::{AsyncRead, ReadBuf};

    #[derive(Default)]
    struct Pipe {
        bytes: Vec<u8>,
        reader: Option<Waker>,
    }

    thread_local!(static PIPES: RefCell<BTreeMap<PathBuf, Pipe>> = RefCell::default());

    pub(super) struct Reader(PathBuf);

    pub(super) fn reader(path: &Path) -> Reader {
        Reader(path.into())
    }

    pub(crate) fn write(folder: &Path, bytes: &[u8]) {
        PIPES.with_borrow_mut(|pipes| {
            let pipe = pipes.entry(folder.join(super::PIPE)).or_default();
            pipe.bytes.extend(bytes);
            pipe.reader.take().into_iter().for_each(Waker::wake);
        });
    }

    pub(crate) fn clear() {
        PIPES.take();
    }

    impl AsyncRead for Reader {
        fn poll_read(
            self: Pin<&mut Self>,
            context: &mut Context<'_>,
            buffer: &mut ReadBuf<'_>,
        ) -> Poll<std::io::Result<()>> {
            PIPES.with_borrow_mut(|pipes| {
                let pipe = pipes.entry(self.0.clone()).or_default();
                if pipe.bytes.is_empty() {
                    pipe.reader = Some(context.waker().clone());
                    return Poll::Pending;
                }
                buffer.put_slice(&std::mem::take(&mut pipe.bytes));
                Poll::Ready(Ok(()))
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reports_are_read_back_and_other_bytes_are_passed_over() {
        for report in [
            Report::Signalled,
            Report::Restarted(End::Code(255)),
            Report::Restarted(End::Signal(9)),
            Report::Stopped(End::Timeout),
        ] {
            assert_eq!(Report::decode(report.encode(300)), Some((300, report)));
        }
        assert_eq!(Report::decode([0; REPORT_BYTES]), None);
        assert_eq!(Report::decode(*b"hello"), None);
    }
}
