//! Adds a line to the file in which the runtime keeps a container's log.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::time::SystemTime;

use nix::libc;

use super::in_host_mounts;

/// `path` is kubelet's choice, and one on the host. Blocks.
///
/// The runtime appends too, so one write cannot fall inside one of its records.
pub(crate) fn append(path: &str, line: &str) -> io::Result<()> {
    let record = record(SystemTime::now(), line);
    in_host_mounts(|| {
        let mut file = File::options()
            .append(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(path)?;
        file.write_all(record.as_bytes())
    })
}

/// A full line on the standard error. It may quote a probe's answer, which must not begin a record of its own.
fn record(at: SystemTime, line: &str) -> String {
    let at = humantime::format_rfc3339_nanos(at);
    let line = line.replace(char::is_control, " ");
    format!("{at} stderr F {line}\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_is_one_record() {
        assert_eq!(
            record(SystemTime::UNIX_EPOCH, "a\nb\r\x1b"),
            "1970-01-01T00:00:00.000000000Z stderr F a b  \n"
        );
    }
}
