//! The sending side of an unreliable channel: where its messages begin and end.
//!
//! A bundle is one large message, or several small ones that fit in a packet together. A bundle
//! arrives whole or not at all. The owner worker divides the send ring into bundles, and any worker
//! can look them up.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use senic_wire::{Fault, Offset, PREFIX_LEN, Span, Window};

use super::range_set::RangeSet;
use super::{Outcome, Rings};

/// The most bytes in a bundle of several messages. So many fit in the smallest packet, beside an
/// acknowledgement.
pub(super) const MAX_SMALL_BUNDLE: usize = 1100;

/// The table of boundaries has one entry for this many bytes of the channel's window.
const BYTES_PER_BUNDLE: usize = 256;

/// The boundaries of the bundles in a send ring. The owner writes them, and all workers read them.
pub(super) struct Bundles {
    /// A ring of stream offsets, which ascend from index `first` to index `last`. Each two
    /// neighbours enclose one bundle. The length is a power of two.
    boundaries: Box<[AtomicU64]>,
    /// The index of the oldest bundle's start. Indexes only rise, and wrap when they are used.
    first: AtomicU64,
    /// The index of the newest bundle's end.
    last: AtomicU64,
    /// How many bytes the paths have claimed for sending, including second copies.
    pub(super) claimed: AtomicU64,
}

impl Bundles {
    pub(super) fn new(window: Window) -> Self {
        let count = (window.bytes() / BYTES_PER_BUNDLE).clamp(64, 1 << 16);
        Self {
            boundaries: (0..count).map(|_| 0.into()).collect(),
            first: 0.into(),
            last: 0.into(),
            claimed: 0.into(),
        }
    }

    fn boundary(&self, index: u64) -> &AtomicU64 {
        &self.boundaries[index as usize & (self.boundaries.len() - 1)]
    }

    /// The bundle that contains the offset `at`. Returns `None` if there is none, or if the owner
    /// has overwritten a boundary that the search looked at.
    pub(super) fn containing(&self, at: Offset) -> Option<Span> {
        let (mut low, mut high) = (self.first.load(Acquire), self.last.load(Acquire));
        while low + 1 < high {
            let middle = low.midpoint(high);
            *if self.boundary(middle).load(Relaxed) <= at.0 { &mut low } else { &mut high } =
                middle;
        }
        // The owner overwrites boundaries in ascending order, and with larger values. So if the end
        // has been overwritten, the start has too, and is then above `at`.
        let [end, start] = [high, low].map(|index| Offset(self.boundary(index).load(Acquire)));
        (start <= at && at < end).then_some(Span { start, end })
    }
}

/// The owner's state for dividing messages into bundles, and for tracking what became of them.
pub(super) struct Bundler {
    /// The most bytes that a message may have.
    max_message: usize,
    /// Where the last bundle ends.
    end: Offset,
    /// A whole message waits because the table of boundaries is full.
    blocked: bool,
    /// The application wrote an impossible message length, so no more bundles are made.
    corrupted: bool,
    /// How many of the claimed bytes are known to be acknowledged or lost.
    settled_bytes: u64,
    /// The bytes for which any outcome has been reported, and which have therefore been sent.
    sent: RangeSet,
}

impl Bundler {
    pub(super) fn new(window: Window, max_message: usize) -> Self {
        let (settled_bytes, sent) = (0, RangeSet::new(window));
        Self { max_message, end: Offset(0), blocked: false, corrupted: false, settled_bytes, sent }
    }

    /// Makes the first bundle begin at `start`, where a message does. There must be no bundle yet.
    pub(super) fn start_at(&mut self, bundles: &Bundles, start: Offset) {
        self.end = start;
        self.sent.start_at(start);
        bundles.boundary(0).store(start.0, Release);
    }

    /// Where the last bundle ends.
    pub(super) fn end(&self) -> Offset {
        self.end
    }

    /// Whether every whole message has been sent, and is acknowledged or lost.
    pub(super) fn is_settled(&self, bundles: &Bundles, freed: Offset) -> bool {
        !self.blocked && freed == self.end && self.settled_bytes == bundles.claimed.load(Relaxed)
    }

    /// Every byte before this offset has been sent at least once.
    pub(super) fn sent_until(&self) -> Offset {
        self.sent.front()
    }

    pub(super) fn on_outcome(&mut self, span: Span, outcome: Outcome) {
        self.sent.insert(span);
        if !matches!(outcome, Outcome::Reinject(_)) {
            self.settled_bytes += span.len() as u64;
        }
    }

    /// Forgets the bundles before `freed`, and makes bundles of the whole messages before
    /// `written`.
    pub(super) fn add_bundles(
        &mut self,
        rings: &impl Rings,
        bundles: &Bundles,
        written: Offset,
        freed: Offset,
    ) -> Result<(), Fault> {
        let (mut first, mut last) = (bundles.first.load(Relaxed), bundles.last.load(Relaxed));
        while first < last && bundles.boundary(first + 1).load(Relaxed) <= freed.0 {
            first += 1;
            bundles.first.store(first, Release);
        }
        self.blocked = false;
        while let Some(mut end) = self.message_end(rings, self.end, written)? {
            self.blocked = (last + 1 - first) as usize == bundles.boundaries.len();
            if self.blocked {
                break;
            }
            while let Some(next) = self
                .message_end(rings, end, written)?
                .filter(|&next| next - self.end <= MAX_SMALL_BUNDLE)
            {
                end = next;
            }
            (self.end, last) = (end, last + 1);
            bundles.boundary(last).store(end.0, Release);
            bundles.last.store(last, Release);
        }
        Ok(())
    }

    /// Where the message at `start` ends, by its length prefix. Returns `None` if the message is
    /// not completely written.
    fn message_end(
        &mut self,
        rings: &impl Rings,
        start: Offset,
        written: Offset,
    ) -> Result<Option<Offset>, Fault> {
        if self.corrupted || written - start < PREFIX_LEN {
            return Ok(None);
        }
        let mut prefix = [0; PREFIX_LEN];
        rings.read(start, &mut prefix);
        let len = u32::from_be_bytes(prefix) as usize;
        self.corrupted = len > self.max_message;
        if self.corrupted {
            return Err(Fault::Corrupted);
        }
        Ok(Some(start + PREFIX_LEN + len).filter(|&end| end <= written))
    }
}
