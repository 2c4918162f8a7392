//! Reads and writes whole records in the rings of an endpoint or a trunk. The other side of the rings is
//! not trusted.

use std::collections::VecDeque;

use senic_wire::{Cause, Offset, Record};

use crate::{Driver, MIN_RING};

/// Bytes in one block of the records that wait for room in a ring. The longest record fits,
/// and a block fits a ring that is half empty.
pub(crate) const BLOCK: usize = MIN_RING / 2;

/// A handle to two rings: the input, which the multiplexer reads, and the output, which it writes.
pub trait Rings: Clone {
    /// Bytes in each ring, at least [`MIN_RING`].
    fn capacity(&self) -> usize;

    fn state(&self) -> RingState;

    /// Copies from the input ring.
    fn read(&self, at: Offset, into: &mut [u8]);

    /// Copies into the output ring.
    fn write(&self, at: Offset, bytes: &[u8]);

    /// Copies `len` bytes from the input ring of `source` into the output ring.
    fn copy(&self, at: Offset, source: &Self, from: Offset, len: usize);

    /// Announces that the multiplexer stops polling an endpoint after one more look at its state, or that
    /// it polls again. A change to a parked endpoint must lead to
    /// [`Mux::mark_active`](crate::Mux::mark_active).
    fn set_parked(&self, is_parked: bool);
}

/// What the other side of the rings claims.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RingState {
    /// How far the input ring is filled.
    pub input_end: Offset,
    /// How far the output ring's bytes have been taken.
    pub output_taken: Offset,
    /// Why the other side is gone. It must be read before the offsets, so that those are final.
    pub ended: Option<Cause>,
}

/// Where a record's payload lies: in the input ring of these rings, from this offset.
pub(crate) type Payload<'a, R> = Option<(&'a R, Offset)>;

pub(crate) struct Link<R> {
    pub(crate) rings: R,
    /// How far the input ring is read.
    pub(crate) read: Offset,
    pub(crate) written: Offset,
    /// Those two offsets, as the other side knows them.
    published: (Offset, Offset),
    /// The output ring has room up to here, at least.
    limit: Offset,
    /// The records that wait for room in the output ring, in blocks of whole records.
    pub(crate) overflow: VecDeque<Vec<u8>>,
}

impl<R: Rings> Link<R> {
    pub(crate) fn new(rings: R) -> Self {
        let (read, written, published, limit, overflow) = Default::default();
        Self { rings, read, written, published, limit, overflow }
    }

    /// The header of the next record, if all of that lies before `end`.
    #[inline]
    pub(crate) fn peek(&self, end: Offset) -> Result<Option<Record>, Cause> {
        let available =
            end.0.checked_sub(self.read.0).filter(|&len| len <= self.rings.capacity() as u64);
        let available = available.ok_or(Cause::Misbehaved)? as usize;
        if available < Record::HEADER_LEN {
            return Ok(None);
        }
        let mut header = [0; Record::HEADER_LEN];
        self.rings.read(self.read, &mut header);
        let record = Record::parse(&header).or(Err(Cause::Misbehaved))?;
        Ok((record.total_len() <= available).then_some(record))
    }

    /// Moves past the record that [`peek`](Self::peek) gave, and returns the offset of its payload.
    #[inline]
    pub(crate) fn skip(&mut self, record: &Record) -> Offset {
        let payload_at = self.read + Record::HEADER_LEN;
        self.read += record.total_len();
        payload_at
    }

    #[inline]
    fn has_room(&mut self, len: usize) -> bool {
        if self.written + len > self.limit {
            self.limit = self.rings.state().output_taken.min(self.written) + self.rings.capacity();
        }
        self.written + len <= self.limit
    }

    /// Appends a record to the output.
    #[inline]
    pub(crate) fn push(&mut self, record: &Record, payload: Payload<R>) {
        if self.overflow.is_empty() && self.has_room(record.total_len()) {
            self.rings.write(self.written, &record.to_bytes());
            if let Some((source, from)) = payload {
                self.rings.copy(self.written + Record::HEADER_LEN, source, from, record.len);
            }
            return self.written += record.total_len();
        }
        let last = self.overflow.pop_back_if(|block| block.len() + record.total_len() <= BLOCK);
        let mut block = last.unwrap_or_else(|| Vec::with_capacity(BLOCK));
        block.extend(record.to_bytes());
        if let Some((source, from)) = payload {
            let start = block.len();
            block.resize(start + record.len, 0);
            source.read(from, &mut block[start..]);
        }
        self.overflow.push_back(block);
    }

    /// Moves the records that wait into the output ring, as far as it has room. Returns whether any moved.
    #[inline]
    pub(crate) fn flush(&mut self) -> bool {
        let before = self.written;
        while let Some(len) = self.overflow.front().map(Vec::len)
            && self.has_room(len)
            && let Some(block) = self.overflow.pop_front()
        {
            self.rings.write(self.written, &block);
            self.written += len;
        }
        self.written != before
    }

    /// Bytes of memory in the records that wait.
    #[inline]
    pub(crate) fn overflow_bytes(&self) -> usize {
        self.overflow.len() * BLOCK
    }

    /// Tells the other side of the offsets. Returns whether they had changed.
    #[inline]
    pub(crate) fn publish(&mut self, driver: &mut impl Driver<Rings = R>) -> bool {
        let offsets = (self.read, self.written);
        let has_changed = std::mem::replace(&mut self.published, offsets) != offsets;
        if has_changed {
            driver.publish(&self.rings, self.read, self.written);
        }
        has_changed
    }
}
