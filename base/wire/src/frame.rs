//! The frames inside a data packet.

use std::ops::Range;
use std::time::Duration;

use crate::codec::{Reader, Writer};
use crate::limits::MAX_ACK_RANGES;
use crate::{ChannelId, ChannelState, DropReason, Offset, PacketNumber, Span};

/// Bytes of a stream frame before its data.
pub const STREAM_HEADER_LEN: usize = 19;

/// Bytes of a datagram frame before its data.
pub const DATAGRAM_HEADER_LEN: usize = 23;

/// Bytes in the big-endian length that precedes each message in a channel's stream.
pub const PREFIX_LEN: usize = 4;

/// Bytes in a state frame.
pub const STATE_LEN: usize = 26;

// The frame types. Each frame starts with its type, in one byte.
const PADDING: u8 = 0;
const PROBE: u8 = 1;
const ACK: u8 = 2;
const STREAM: u8 = 3;
const STATE: u8 = 4;
const DATAGRAM: u8 = 5;

/// One frame of a data packet. Every `channel` is the id that the receiver gave the channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    /// Asks for an immediate acknowledgement.
    Probe,
    Ack(Ack<'a>),
    /// A fragment of a reliable channel: `bytes` belong at `offset` in its stream.
    Stream {
        channel: ChannelId,
        offset: Offset,
        bytes: &'a [u8],
    },
    /// A fragment of an unreliable channel: `bytes` belong at `offset` in its stream, within
    /// `bundle`. A bundle is one or more whole messages that are delivered or lost together.
    Datagram {
        channel: ChannelId,
        bundle: Span,
        offset: Offset,
        bytes: &'a [u8],
    },
    /// The state of the sender's application, which conveys flow-control credit, half-close and
    /// close.
    State {
        channel: ChannelId,
        state: ChannelState,
    },
}

/// An acknowledgement: which packets have arrived on the path that it travels on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ack<'a> {
    /// The time between the arrival of the newest packet and this acknowledgement.
    pub delay: Duration,
    /// How many packets have arrived with ECN's "congestion experienced" mark so far. Wraps around.
    pub marks: u32,
    /// The newest acknowledged packet number, plus one.
    end: u64,
    /// The encoded ranges, newest first. Each is a 32-bit gap below the previous range (or below
    /// `end`), and a 32-bit length.
    ranges: &'a [[u8; 8]],
}

impl Ack<'_> {
    /// Bytes in an acknowledgement of this many ranges.
    pub const fn len(ranges: usize) -> usize {
        18 + 8 * ranges
    }

    /// The acknowledged ranges of packet numbers, newest first.
    #[inline]
    pub fn ranges(&self) -> impl Iterator<Item = Range<PacketNumber>> {
        self.ranges.iter().scan(self.end, |next, pair| {
            let pair = u64::from_be_bytes(*pair);
            let end = next.checked_sub(pair >> 32)?;
            *next = end.checked_sub(pair & 0xffff_ffff)?;
            Some(PacketNumber(*next)..PacketNumber(end))
        })
    }
}

/// Iterates over the frames in an opened packet's body. Stops at padding, and after the first
/// malformed frame.
pub struct Frames<'a>(Reader<'a>);

impl<'a> Frames<'a> {
    #[inline]
    pub fn new(body: &'a [u8]) -> Self {
        Self(Reader(body))
    }

    #[inline]
    fn parse(&mut self, kind: u8) -> Result<Frame<'a>, DropReason> {
        let reader = &mut self.0;
        match kind {
            PROBE => Ok(Frame::Probe),
            ACK => {
                let count = usize::from(reader.u8()?);
                if count > MAX_ACK_RANGES {
                    return Err(DropReason::Malformed);
                }
                Ok(Frame::Ack(Ack {
                    delay: Duration::from_nanos(reader.u32()?.into()),
                    marks: reader.u32()?,
                    end: reader.counter()?,
                    ranges: reader.bytes(8 * count)?.as_chunks().0,
                }))
            }
            STREAM => {
                let (channel, offset) = (ChannelId(reader.u64()?), reader.offset()?);
                let len = reader.u16()?;
                Ok(Frame::Stream { channel, offset, bytes: reader.bytes(len.into())? })
            }
            DATAGRAM => {
                let (channel, start) = (ChannelId(reader.u64()?), reader.offset()?);
                let (len, offset_in_bundle) = (reader.u24()?, reader.u24()?);
                let bytes = std::mem::take(&mut reader.0);
                let bundle = Span::new(start, len);
                let fits = offset_in_bundle + bytes.len() <= len;
                fits.then_some(Frame::Datagram {
                    channel,
                    bundle,
                    offset: start + offset_in_bundle,
                    bytes,
                })
                .ok_or(DropReason::Malformed)
            }
            STATE => {
                let channel = ChannelId(reader.u64()?);
                let state =
                    ChannelState::from_flags(reader.u8()?, reader.offset()?, reader.offset()?);
                Ok(Frame::State { channel, state })
            }
            _ => Err(DropReason::Malformed),
        }
    }
}

impl<'a> Iterator for Frames<'a> {
    type Item = Result<Frame<'a>, DropReason>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let frame = self.0.u8().ok().filter(|&kind| kind != PADDING).map(|kind| self.parse(kind));
        if !matches!(frame, Some(Ok(_))) {
            self.0 = Reader(&[]);
        }
        frame
    }
}

impl Writer<'_> {
    pub fn probe(&mut self) {
        self.u8(PROBE);
    }

    /// Fills the rest of the body with padding, so that no stale bytes in the buffer are sent.
    pub fn pad(&mut self) {
        self.reserve(self.room()).fill(PADDING);
    }

    /// Writes an acknowledgement. `ranges` must be oldest first, and span less than 2³² packet
    /// numbers in all.
    #[inline]
    pub fn ack(&mut self, delay: Duration, marks: u32, ranges: &[Range<PacketNumber>]) {
        let mut next = ranges.last().map_or(0, |newest| newest.end.0);
        let delay = u32::try_from(delay.as_nanos()).unwrap_or(u32::MAX);
        self.u8(ACK).u8(ranges.len() as u8).u32(delay).u32(marks).u64(next);
        for range in ranges.iter().rev() {
            self.u32((next - range.end.0) as u32).u32((range.end.0 - range.start.0) as u32);
            next = range.start.0;
        }
    }

    /// Writes a stream frame's header, and returns the space that the caller must fill with the
    /// bytes of `span`.
    #[inline]
    pub fn stream(&mut self, channel: ChannelId, span: Span) -> &mut [u8] {
        self.u8(STREAM).u64(channel.0).u64(span.start.0).u16(span.len() as u16).reserve(span.len())
    }

    /// Writes a datagram frame's header, and returns the space that the caller must fill with the
    /// bytes of `span`. The frame extends to the end of the body, so no frame can follow it.
    #[inline]
    pub fn datagram(&mut self, channel: ChannelId, bundle: Span, span: Span) -> &mut [u8] {
        self.u8(DATAGRAM).u64(channel.0).u64(bundle.start.0);
        self.u24(bundle.len()).u24(span.start - bundle.start).reserve(span.len())
    }

    pub fn state(&mut self, channel: ChannelId, state: ChannelState) {
        let end_at = state.end.map_or(0, |end| end.at.0);
        self.u8(STATE).u64(channel.0).u8(state.flags()).u64(state.consumed.0).u64(end_at);
    }
}
