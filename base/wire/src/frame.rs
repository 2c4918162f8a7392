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

/// In a channel's bytes each message follows its length, in this many bytes.
pub const PREFIX_LEN: usize = 4;

/// Bytes in a state frame.
pub const STATE_LEN: usize = 26;

const PADDING: u8 = 0;
const PROBE: u8 = 1;
const ACK: u8 = 2;
const STREAM: u8 = 3;
const STATE: u8 = 4;
const DATAGRAM: u8 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    /// Asks for an acknowledgement at once.
    Probe,
    Ack(Ack<'a>),
    /// A fragment. `channel` is the receiver's id, here and below.
    Stream {
        channel: ChannelId,
        offset: Offset,
        bytes: &'a [u8],
    },
    /// A fragment of `bundle`, which is one or more whole messages of an unreliable channel.
    Datagram {
        channel: ChannelId,
        bundle: Span,
        offset: Offset,
        bytes: &'a [u8],
    },
    /// Credit, half-close and close, all in one.
    State {
        channel: ChannelId,
        state: ChannelState,
    },
}

/// Which of a path's packets have arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ack<'a> {
    /// How long the newest packet waited for this acknowledgement.
    pub delay: Duration,
    /// Packets marked "congestion experienced" so far. Wraps.
    pub marks: u32,
    end: u64,
    ranges: &'a [[u8; 8]],
}

impl Ack<'_> {
    /// Bytes in an acknowledgement of this many ranges.
    pub const fn len(ranges: usize) -> usize {
        18 + 8 * ranges
    }

    /// The ranges, newest first.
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

/// Iterates over the frames in an opened packet, and stops after the first bad one.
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
                let (len, skip) = (reader.u24()?, reader.u24()?);
                let bytes = std::mem::take(&mut reader.0);
                let bundle = Span::new(start, len);
                let fits = skip + bytes.len() <= len;
                fits.then_some(Frame::Datagram { channel, bundle, offset: start + skip, bytes })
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

    /// Fills the rest of the body, so that nothing of the buffer's last use leaves.
    pub fn pad(&mut self) {
        self.reserve(self.room()).fill(PADDING);
    }

    /// `ranges` are oldest first, and span less than 2³² packet numbers in all.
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

    /// Returns the place for the span's bytes.
    #[inline]
    pub fn stream(&mut self, channel: ChannelId, span: Span) -> &mut [u8] {
        self.u8(STREAM).u64(channel.0).u64(span.start.0).u16(span.len() as u16).reserve(span.len())
    }

    /// Returns the place for the span's bytes. No frame can follow this one.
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
