//! A message on a link: its length in four bytes, and then its JSON. One from the core may bring a descriptor.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

const HEADER_BYTES: usize = 4;

pub(super) fn open(socket: OwnedFd) -> io::Result<(OwnedReadHalf, OwnedWriteHalf)> {
    let socket = std::os::unix::net::UnixStream::from(socket);
    socket.set_nonblocking(true)?;
    Ok(UnixStream::from_std(socket)?.into_split())
}

pub(super) async fn send(
    socket: &mut OwnedWriteHalf,
    json: &[u8],
    descriptor: Option<OwnedFd>,
) -> io::Result<()> {
    let length = u32::try_from(json.len()).map_err(io::Error::other)?;
    let header = length.to_be_bytes();
    let descriptors = Vec::from_iter(descriptor.as_ref().map(AsFd::as_fd));
    let stream: &UnixStream = socket.as_ref();
    let begin = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
        }
        let parts = [IoSlice::new(&header), IoSlice::new(json)];
        Ok(sendmsg(stream, &parts, &mut control, SendFlags::NOSIGNAL)?)
    };
    let sent = stream.async_io(Interest::WRITABLE, begin).await?;
    let sent_of_json = sent.checked_sub(HEADER_BYTES);
    let sent_of_json = sent_of_json.ok_or(io::ErrorKind::WriteZero)?;
    socket.write_all(&json[sent_of_json..]).await
}

/// For the core. The kernel closes any descriptor that came with the message.
pub(super) async fn read_length(socket: &mut OwnedReadHalf) -> io::Result<usize> {
    Ok(socket.read_u32().await? as usize)
}

/// For the worker.
pub(super) async fn read_length_and_descriptor(
    socket: &mut OwnedReadHalf,
) -> io::Result<(usize, Option<OwnedFd>)> {
    let stream: &UnixStream = socket.as_ref();
    let receive = || {
        let mut header = [0; HEADER_BYTES];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut header)];
        let received = recvmsg(stream, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        if received.bytes < HEADER_BYTES {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        Ok((u32::from_be_bytes(header) as usize, descriptor))
    };
    stream.async_io(Interest::READABLE, receive).await
}

pub(super) async fn read_json(socket: &mut OwnedReadHalf, length: usize) -> io::Result<Vec<u8>> {
    let mut json = vec![0; length];
    socket.read_exact(&mut json).await?;
    Ok(json)
}
