//! NRI's multiplexer and the ttrpc framing inside it, with no I/O.
//!
//! One socket carries two byte streams, cut into frames of (stream, length, bytes). Each stream carries ttrpc messages
//! of (length, call, type, flags, bytes). Frames and messages end in different places.

use bytes::{Buf, BufMut, Bytes, BytesMut};

/// The runtime hands a whole frame to one read of 4096 bytes, and drops the connection if it does not fit.
const MAX_FRAME_OUT: usize = 4096;
/// NRI 0.6 sends a node's whole state in one message, so this is far above ttrpc's own 4 MiB.
pub(super) const MAX_MESSAGE_IN: usize = 64 << 20;
const FRAME_HEADER: usize = 8;
const MESSAGE_HEADER: usize = 10;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Stream {
    /// The runtime calls, and the plugin answers.
    Plugin = 1,
    /// The plugin calls, and the runtime answers.
    Runtime = 2,
}

pub const REQUEST: u8 = 1;
pub const RESPONSE: u8 = 2;

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Packet {
    pub stream: Stream,
    pub call: u32,
    pub kind: u8,
    pub body: Bytes,
}

impl Packet {
    pub fn encode(&self) -> Vec<u8> {
        let mut message = Vec::with_capacity(MESSAGE_HEADER + self.body.len());
        message.put_u32(self.body.len() as u32);
        message.put_u32(self.call);
        message.put_slice(&[self.kind, 0]);
        message.put_slice(&self.body);
        let mut frames = Vec::new();
        for part in message.chunks(MAX_FRAME_OUT) {
            frames.put_u32(self.stream as u32);
            frames.put_u32(part.len() as u32);
            frames.put_slice(part);
        }
        frames
    }
}

#[derive(Debug, Eq, PartialEq)]
pub struct Oversized(pub usize);

/// Turns the socket's bytes, however they are cut, into packets.
#[derive(Default)]
pub struct Decoder {
    header: BytesMut,
    /// The stream of the frame being read, and how many of its bytes are still to come.
    stream_id: u32,
    bytes_left: usize,
    streams: [BytesMut; 2],
}

impl Decoder {
    pub fn feed(&mut self, mut input: &[u8]) -> Result<Vec<Packet>, Oversized> {
        let mut packets = Vec::new();
        while !input.is_empty() {
            let left = self.bytes_left;
            let wanted = if left == 0 {
                FRAME_HEADER - self.header.len()
            } else {
                left
            };
            let (part, rest) = input.split_at(wanted.min(input.len()));
            input = rest;
            if left == 0 {
                self.header.put_slice(part);
                if self.header.len() == FRAME_HEADER {
                    self.stream_id = self.header.get_u32();
                    self.bytes_left = self.header.get_u32() as usize;
                }
                continue;
            }
            self.bytes_left -= part.len();
            let (stream, buffer) = match (self.stream_id, &mut self.streams) {
                (1, [buffer, _]) => (Stream::Plugin, buffer),
                (2, [_, buffer]) => (Stream::Runtime, buffer),
                _ => continue,
            };
            buffer.put_slice(part);
            while let Some(packet) = cut(stream, buffer)? {
                packets.push(packet);
            }
        }
        Ok(packets)
    }
}

fn cut(stream: Stream, buffer: &mut BytesMut) -> Result<Option<Packet>, Oversized> {
    let Some(mut header) = buffer.get(..MESSAGE_HEADER) else {
        return Ok(None);
    };
    let length = header.get_u32() as usize;
    let call = header.get_u32();
    let kind = header.get_u8();
    if length > MAX_MESSAGE_IN {
        return Err(Oversized(length));
    }
    if buffer.len() < MESSAGE_HEADER + length {
        return Ok(None);
    }
    buffer.advance(MESSAGE_HEADER);
    let body = buffer.split_to(length).freeze();
    if buffer.is_empty() {
        *buffer = BytesMut::new(); // lets a large Synchronize's memory go with its packet
    }
    Ok(Some(Packet {
        stream,
        call,
        kind,
        body,
    }))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn packet(stream: Stream, size: usize) -> Packet {
        Packet {
            stream,
            call: 7,
            kind: REQUEST,
            body: (0..size).map(|n| n as u8).collect(),
        }
    }

    #[test]
    fn no_frame_out_is_over_4096_bytes() {
        let encoded = packet(Stream::Plugin, 9000).encode();
        let mut rest = encoded.as_slice();
        let mut sizes = Vec::new();
        while !rest.is_empty() {
            assert_eq!(rest.get_u32(), 1);
            sizes.push(rest.get_u32() as usize);
            rest.advance(sizes[sizes.len() - 1]);
        }
        assert_eq!(sizes, [4096, 4096, 818]);
    }

    #[test]
    fn streams_interleave_and_unknown_ones_are_dropped() {
        let long = packet(Stream::Plugin, 5000);
        let short = packet(Stream::Runtime, 3);
        let encoded = long.encode();
        let (first, second) = encoded.split_at(FRAME_HEADER + MAX_FRAME_OUT);
        let input = [
            first,
            &[0, 0, 0, 9, 0, 0, 0, 1, 0xff],
            &short.encode(),
            second,
        ]
        .concat();
        assert_eq!(Decoder::default().feed(&input), Ok(vec![short, long]));
    }

    #[test]
    fn a_message_may_pass_ttrpcs_limit_but_not_ours() {
        let big = packet(Stream::Plugin, 16 << 20);
        assert!(Decoder::default().feed(&big.encode()) == Ok(vec![big]));
        let header = [0, 0, 0, 1, 0, 0, 0, 10, 0xff, 0, 0, 0, 0, 0, 0, 1, 1, 0];
        assert_eq!(
            Decoder::default().feed(&header),
            Err(Oversized(0xff00_0000))
        );
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn packets_survive_any_cutting(sizes in prop::collection::vec(0..10_000usize, 1..5), cut in 1..6000usize) {
            let sent: Vec<_> = sizes.iter().map(|n| packet([Stream::Plugin, Stream::Runtime][n % 2], *n)).collect();
            let bytes: Vec<u8> = sent.iter().flat_map(Packet::encode).collect();
            let mut decoder = Decoder::default();
            let got: Vec<_> = bytes.chunks(cut).flat_map(|part| decoder.feed(part).unwrap()).collect();
            prop_assert_eq!(got, sent);
        }
    }
}
