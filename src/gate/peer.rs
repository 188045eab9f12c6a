//! How a gate and its supervisor watch each other: each sends the other a heartbeat over a socket pair.
//!
//! To watch only for the other's death would not do. containerd 1.7 drops a frozen plugin and leaves it running, and no
//! containerd kills one that it did not start.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio_util::task::AbortOnDropHandle;

const HEARTBEAT: Duration = Duration::from_millis(200);
/// The other is taken to be frozen when this many heartbeats in a row have not come. They are counted, and not timed,
/// so that a pause of the whole machine is not taken for the other's.
const MISSED_HEARTBEATS: u32 = 3;

#[derive(Debug, PartialEq)]
pub(super) enum Loss {
    Ended,
    /// It may be frozen, or only starved of processor time. If so, it may think the same of this process.
    Silent,
}

/// The other process. It gets our heartbeat for as long as this lives.
pub(super) struct Peer {
    heartbeats: OwnedReadHalf,
    _beating: AbortOnDropHandle<()>,
}

impl Peer {
    pub(super) fn new(socket: std::os::unix::net::UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let (heartbeats, ours) = UnixStream::from_std(socket)?.into_split();
        Ok(Self {
            heartbeats,
            _beating: AbortOnDropHandle::new(tokio::spawn(beat(ours))),
        })
    }

    /// Waits for the first heartbeat, which a process that is starting on a busy node may be slow to send.
    pub(super) async fn has_started(&mut self, limit: Duration) -> bool {
        matches!(
            tokio::time::timeout(limit, self.heartbeats.read_u8()).await,
            Ok(Ok(_))
        )
    }

    /// Resolves when the other has died or frozen.
    pub(super) async fn lost(&mut self) -> Loss {
        let mut missed = 0;
        while missed < MISSED_HEARTBEATS {
            match tokio::time::timeout(HEARTBEAT, self.heartbeats.read(&mut [0; 64])).await {
                Ok(Ok(0) | Err(_)) => return Loss::Ended,
                Ok(Ok(_)) => missed = 0,
                Err(_) => missed += 1,
            }
        }
        Loss::Silent
    }
}

async fn beat(mut socket: OwnedWriteHalf) {
    while socket.write_u8(0).await.is_ok() {
        tokio::time::sleep(HEARTBEAT).await;
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use tokio::time::{Instant, timeout};

    use super::*;

    #[tokio::test]
    async fn a_peer_is_lost_when_it_dies_and_not_before() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut peer = Peer::new(ours).unwrap();
        let other = Peer::new(theirs).unwrap();
        assert!(timeout(HEARTBEAT * 5, peer.lost()).await.is_err());
        drop(other);
        assert_eq!(timeout(HEARTBEAT * 50, peer.lost()).await, Ok(Loss::Ended));
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_peer_is_lost_after_three_heartbeats() {
        let (ours, _frozen) = UnixStream::pair().unwrap();
        let began = Instant::now();
        assert_eq!(Peer::new(ours).unwrap().lost().await, Loss::Silent);
        assert_eq!(began.elapsed().as_millis() / HEARTBEAT.as_millis(), 3);
    }
}
