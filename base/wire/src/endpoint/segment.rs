//! Segments: the payloads of the data records between two endpoints.
//!
//! The daemons deliver segments once and in order. A segment's header does the flow control between
//! the two endpoints, and its one frame says what the bytes after it are.

use super::Atomic;
use crate::DropReason;
use crate::codec::{Reader, Writer};

/// What a message says about itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    /// `None` for an untagged message.
    pub tag: Option<u64>,
    /// A value for the receiver's completion.
    pub data: Option<u64>,
}

/// A place in memory that the target has registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteMemory {
    /// The key of the registered region.
    pub key: u64,
    pub address: u64,
}

/// Which messages a receiver takes, which depends on how many it holds that no receive has matched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Throttle {
    #[default]
    Open,
    /// The sender announces its messages, and keeps their bodies until they are pulled.
    HeadersOnly,
    /// The sender starts no message.
    Paused,
}

/// What a segment carries. Each `len` is the length of the whole operation in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SegmentFrame {
    /// Nothing but the header. It costs no credit.
    Ack,
    /// The write or atomic operation that ends at this segment's `ack` was refused. It costs no
    /// credit.
    Reject,
    /// A message, with the first bytes of its body.
    Message { envelope: Envelope, len: u64 },
    /// A remote write, with its first bytes. `data` asks for a completion at the target.
    Write { target: RemoteMemory, len: u64, data: Option<u64> },
    /// Further bytes of the last `Message` or `Write`.
    More,
    /// A message whose body waits at the sender.
    Announce { envelope: Envelope, len: u64, id: u64 },
    /// Asks for the first `len` bytes of an announced message's body.
    Pull { id: u64, len: u64 },
    /// Asks for the bytes of registered memory.
    Read { source: RemoteMemory, len: u64 },
    /// An atomic operation, with its operands. With `fetch` it asks for the old values.
    Atomic { target: RemoteMemory, atomic: Atomic, fetch: bool },
    /// Bytes of the reply to the oldest `Pull`, `Read` or fetching `Atomic` that has no whole reply.
    Reply,
    /// Ends that reply early: the memory is not registered for it.
    ReplyError,
}

/// A segment's header and frame. Positions in a direction count the bytes of its records, without
/// those that cost no credit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// The position at which this segment starts.
    pub sequence: u64,
    /// The sender has dealt with the other direction up to this position.
    pub ack: u64,
    /// How far beyond `ack` the other direction may go.
    pub window: u32,
    /// How many more bytes the sender has waiting, by which it asks for a larger window.
    pub backlog: u32,
    pub throttle: Throttle,
    /// The sender waits for this segment's acknowledgement.
    pub ack_now: bool,
    pub frame: SegmentFrame,
}

impl SegmentFrame {
    #[inline]
    pub fn costs_credit(&self) -> bool {
        !matches!(self, Self::Ack | Self::Reject)
    }
}

impl Segment {
    /// The most bytes in a header and a frame.
    pub const MAX_HEAD_LEN: usize = 26 + 34;

    /// Returns the segment, and how many of the bytes its header and frame take.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<(Self, usize), DropReason> {
        let reader = &mut Reader(bytes);
        let (sequence, ack) = (reader.counter()?, reader.counter()?);
        let (window, backlog, flags) = (reader.u32()?, reader.u32()?, reader.u8()?);
        let throttle = match flags & 3 {
            0 => Throttle::Open,
            1 => Throttle::HeadersOnly,
            _ => Throttle::Paused,
        };
        let (ack_now, frame) = (flags & 4 != 0, parse_frame(reader)?);
        let segment = Self { sequence, ack, window, backlog, throttle, ack_now, frame };
        Ok((segment, bytes.len() - reader.0.len()))
    }

    #[inline]
    pub fn write(&self, writer: &mut Writer) {
        writer.u64(self.sequence).u64(self.ack).u32(self.window).u32(self.backlog);
        writer.u8(self.throttle as u8 | u8::from(self.ack_now) << 2);
        match self.frame {
            SegmentFrame::Ack => writer.u8(0),
            SegmentFrame::Reject => writer.u8(1),
            SegmentFrame::Message { envelope, len } => {
                write_envelope(writer.u8(2), envelope).u64(len)
            }
            SegmentFrame::Write { target, len, data } => {
                write_option(write_memory(writer.u8(3), target).u64(len), data)
            }
            SegmentFrame::More => writer.u8(4),
            SegmentFrame::Announce { envelope, len, id } => {
                write_envelope(writer.u8(5), envelope).u64(len).u64(id)
            }
            SegmentFrame::Pull { id, len } => writer.u8(6).u64(id).u64(len),
            SegmentFrame::Read { source, len } => write_memory(writer.u8(7), source).u64(len),
            SegmentFrame::Atomic { target, atomic, fetch } => write_memory(writer.u8(8), target)
                .u8(atomic.operation as u8)
                .u8(atomic.datatype as u8)
                .u16(atomic.count as u16)
                .u8(fetch.into()),
            SegmentFrame::Reply => writer.u8(9),
            SegmentFrame::ReplyError => writer.u8(10),
        };
    }
}

#[inline]
fn parse_frame(reader: &mut Reader) -> Result<SegmentFrame, DropReason> {
    Ok(match reader.u8()? {
        0 => SegmentFrame::Ack,
        1 => SegmentFrame::Reject,
        2 => SegmentFrame::Message { envelope: parse_envelope(reader)?, len: reader.counter()? },
        3 => SegmentFrame::Write {
            target: parse_memory(reader)?,
            len: reader.counter()?,
            data: parse_option(reader)?,
        },
        4 => SegmentFrame::More,
        5 => SegmentFrame::Announce {
            envelope: parse_envelope(reader)?,
            len: reader.counter()?,
            id: reader.u64()?,
        },
        6 => SegmentFrame::Pull { id: reader.u64()?, len: reader.counter()? },
        7 => SegmentFrame::Read { source: parse_memory(reader)?, len: reader.counter()? },
        8 => SegmentFrame::Atomic {
            target: parse_memory(reader)?,
            atomic: Atomic::from_codes(reader.u8()?, reader.u8()?, reader.u16()?)?,
            fetch: reader.u8()? != 0,
        },
        9 => SegmentFrame::Reply,
        10 => SegmentFrame::ReplyError,
        _ => return Err(DropReason::Malformed),
    })
}

#[inline]
fn parse_option(reader: &mut Reader) -> Result<Option<u64>, DropReason> {
    (reader.u8()? != 0).then(|| reader.u64()).transpose()
}

#[inline]
fn write_option<'w, 'b>(writer: &'w mut Writer<'b>, value: Option<u64>) -> &'w mut Writer<'b> {
    match value {
        Some(value) => writer.u8(1).u64(value),
        None => writer.u8(0),
    }
}

#[inline]
fn parse_envelope(reader: &mut Reader) -> Result<Envelope, DropReason> {
    Ok(Envelope { tag: parse_option(reader)?, data: parse_option(reader)? })
}

#[inline]
fn write_envelope<'w, 'b>(writer: &'w mut Writer<'b>, envelope: Envelope) -> &'w mut Writer<'b> {
    write_option(write_option(writer, envelope.tag), envelope.data)
}

fn parse_memory(reader: &mut Reader) -> Result<RemoteMemory, DropReason> {
    Ok(RemoteMemory { key: reader.u64()?, address: reader.u64()? })
}

fn write_memory<'w, 'b>(writer: &'w mut Writer<'b>, memory: RemoteMemory) -> &'w mut Writer<'b> {
    writer.u64(memory.key).u64(memory.address)
}
