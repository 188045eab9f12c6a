//! Whether a container listens, as `/proc` shows it. No port has to be known, and nothing is sent to the container.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use procfs::process::FDTarget;

use crate::model::limits;
use crate::sidecars::process::Process;

/// One of the kernel's tables of sockets, and the columns that matter.
struct Table {
    file: &'static str,
    inode_column: usize,
    state_column: usize,
    listening: &'static str,
}

const TCP: Table = Table {
    file: "net/tcp",
    inode_column: 9,
    state_column: 3,
    listening: "0A",
};
const TCP6: Table = Table {
    file: "net/tcp6",
    ..TCP
};
const UNIX: Table = Table {
    file: "net/unix",
    inode_column: 6,
    state_column: 3,
    listening: "00010000",
};

impl Table {
    /// The inode in this row, if its socket listens.
    fn listener(&self, row: &[u8]) -> Option<u64> {
        let row = String::from_utf8_lossy(row);
        let column = |index| row.split_whitespace().nth(index);
        let inode = column(self.inode_column)?.parse().ok()?;
        (column(self.state_column)? == self.listening).then_some(inode)
    }

    fn has_listener(&self, process: &Process, inodes: &BTreeSet<u64>) -> bool {
        // A kernel with no IPv6 has no table for it.
        let Ok(file) = process.open(self.file) else {
            return false;
        };
        let rows = BufReader::new(file.take(limits::LISTENER_TABLE_BYTES)).split(b'\n');
        rows.map_while(Result::ok)
            .filter_map(|row| self.listener(&row))
            .any(|inode| inodes.contains(&inode))
    }
}

/// The tables hold the sockets of the whole pod, so only those that the container's own processes have open count.
pub(super) fn listens(first: &Process, container: &str) -> io::Result<bool> {
    let descendants = first.descendants(container, limits::LISTENER_PROCESSES);
    // One of these may have ended meanwhile.
    let theirs = descendants.iter().flat_map(Process::descriptors).flatten();
    let descriptors = first.descriptors()?.chain(theirs);
    let mut inodes = BTreeSet::new();
    for descriptor in descriptors.take(limits::LISTENER_DESCRIPTORS) {
        match descriptor {
            FDTarget::Socket(inode) => _ = inodes.insert(inode),
            // With `--fuse`, Google's database proxies open a socket only when the app looks for its file.
            FDTarget::Path(path) if path == Path::new("/dev/fuse") => return Ok(true),
            _ => {}
        }
    }
    let mut tables = [TCP, TCP6, UNIX].into_iter();
    Ok(!inodes.is_empty() && tables.any(|table| table.has_listener(first, &inodes)))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::OwnedFd;
    use std::os::unix::net::{UnixListener, UnixStream};
    use std::process::Stdio;

    use super::*;

    /// Asks of a new process that has this socket as its input.
    fn listens_with(socket: impl Into<OwnedFd>) -> bool {
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", "echo; exec sleep 600"]);
        shell.stdin(socket.into()).stdout(Stdio::piped());
        let mut child = shell.stderr(Stdio::null()).spawn().unwrap();
        // Until its program runs, it has this test's other descriptors too.
        child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        let process = Process::of_container(child.id() as i32, "").unwrap();
        let found = listens(&process, "");
        child.kill().unwrap();
        child.wait().unwrap();
        found.unwrap()
    }

    #[tokio::test]
    async fn only_a_listening_socket_of_its_own_counts() {
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let connected = TcpStream::connect(tcp.local_addr().unwrap()).unwrap();
        assert!(!listens_with(connected));
        assert!(listens_with(tcp));

        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("db");
        let unix = UnixListener::bind(&path).unwrap();
        assert!(!listens_with(UnixStream::connect(&path).unwrap()));
        assert!(listens_with(unix));
    }
}
