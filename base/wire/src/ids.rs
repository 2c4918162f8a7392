//! Identifiers, counters and offsets, each with a type of its own so that they cannot be mixed up.

use std::ops::{Add, AddAssign, Sub};

use crate::limits::{MAX_CHANNELS, MAX_WORKERS};

/// A rail's index in its node's configuration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RailId(pub usize);

/// A worker's number on its node, below [`MAX_WORKERS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WorkerId(pub usize);

/// Numbers the packets in one direction of a path, or of a session's control messages. A packet's
/// number is also its nonce.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PacketNumber(pub u64);

/// Numbers the keys that one side derives from one session. It is an input to the derivation, so
/// each serial gives a different key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Serial(pub u64);

/// The value in a packet's header that tells the receiver which key opens the packet, like
/// WireGuard's receiver index. The receiver chose it.
///
/// A path's index holds, from the lowest bit, its worker (6 bits), its slot in that worker's table
/// (16) and a generation (10). So finding the key takes no search, and no table that workers share.
/// A session's index is random.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KeyIndex(pub u32);

impl KeyIndex {
    /// Builds a path's key index. Only the low ten bits of `generation` are kept.
    pub fn for_path(worker: WorkerId, slot: usize, generation: u32) -> Self {
        Self(generation << 22 | (slot as u32) << 6 | worker.0 as u32)
    }

    pub fn worker(self) -> WorkerId {
        WorkerId(self.0 as usize % MAX_WORKERS)
    }

    pub fn slot(self) -> usize {
        usize::from((self.0 >> 6) as u16)
    }
}

/// One node's id for a channel. It holds, from the lowest bit, the worker that it was made for (6
/// bits), the channel's slot in that worker's table (18) and a generation (40).
///
/// The generation never repeats, so a late fragment cannot land in a newer channel.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct ChannelId(pub u64);

impl ChannelId {
    pub fn new(owner: WorkerId, slot: usize, generation: u64) -> Self {
        Self(generation << 24 | (slot as u64) << 6 | owner.0 as u64)
    }

    /// The worker that the id was made for.
    #[inline]
    pub fn worker(self) -> WorkerId {
        WorkerId(self.0 as usize % MAX_WORKERS)
    }

    /// The worker that owns the channel on a node with this many workers. It is not the id's own worker
    /// only if a hand-over has left the node without that one.
    #[inline]
    pub fn owner(self, workers: usize) -> WorkerId {
        let WorkerId(worker) = self.worker();
        WorkerId(if worker < workers { worker } else { worker % workers })
    }

    pub fn slot(self) -> usize {
        (self.0 >> 6) as usize % MAX_CHANNELS
    }
}

/// A position in one direction of a channel, in bytes from its start.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct Offset(pub u64);

impl Add<usize> for Offset {
    type Output = Self;

    #[inline]
    fn add(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

impl AddAssign<usize> for Offset {
    #[inline]
    fn add_assign(&mut self, bytes: usize) {
        *self = *self + bytes;
    }
}

impl Sub for Offset {
    type Output = usize;

    /// Bytes from `earlier` up to `self`; zero if `earlier` is in fact the later offset.
    #[inline]
    fn sub(self, earlier: Self) -> usize {
        self.0.saturating_sub(earlier.0) as usize
    }
}

/// A range of a channel's bytes, from `start` up to but not including `end`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Span {
    pub start: Offset,
    pub end: Offset,
}

impl Span {
    #[inline]
    pub fn new(start: Offset, len: usize) -> Self {
        Self { start, end: start + len }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.end - self.start
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.end <= self.start
    }

    /// The part of the span at or after `floor`, which may be empty.
    #[inline]
    pub fn above(self, floor: Offset) -> Self {
        Self { start: self.start.max(floor), end: self.end.max(floor) }
    }

    /// Cuts up to `max_len` bytes off the front and returns them.
    #[inline]
    pub fn take(&mut self, max_len: usize) -> Self {
        let front = Self::new(self.start, self.len().min(max_len));
        self.start = front.end;
        front
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limits::MAX_PATHS;

    #[test]
    fn ids_keep_worker_and_slot_at_their_limits() {
        let worker = WorkerId(MAX_WORKERS - 1);
        let index = KeyIndex::for_path(worker, MAX_PATHS - 1, u32::MAX);
        assert_eq!((index.worker(), index.slot()), (worker, MAX_PATHS - 1));
        let index = KeyIndex::for_path(WorkerId(0), 0, u32::MAX);
        assert_eq!((index.worker(), index.slot()), (WorkerId(0), 0));
        let id = ChannelId::new(worker, MAX_CHANNELS - 2, 0xff_ffff_ffff);
        assert_eq!((id.worker(), id.slot()), (worker, MAX_CHANNELS - 2));
    }
}
