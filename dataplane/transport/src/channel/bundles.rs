//! The sending side of an unreliable channel: where its messages begin and end.
//!
//! A bundle is one large message, or small ones that fit a packet together. It arrives whole or
//! not at all. The owner worker cuts the ring into bundles, and any worker looks them up.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use senic_wire::{Fault, Offset, PREFIX_LEN, Span, Window};

use super::range_set::RangeSet;
use super::{Outcome, Rings};

/// Bytes in a bundle of several messages: they fit the smallest packet, beside an acknowledgement.
pub(super) const SMALL_BUNDLE: usize = 1100;

/// There is room for a bundle per this many bytes of window.
const BYTES_PER_BUNDLE: usize = 256;

pub(super) struct Bundles {
    /// A ring of boundaries, in ascending order from `first` to `last`.
    boundaries: Box<[AtomicU64]>,
    first: AtomicU64,
    last: AtomicU64,
    /// How many bytes the paths have taken on, second copies included.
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

    /// Gives nothing if the owner has overwritten a boundary that the search looked at.
    pub(super) fn around(&self, at: Offset) -> Option<Span> {
        let (mut low, mut high) = (self.first.load(Acquire), self.last.load(Acquire));
        while low + 1 < high {
            let middle = low.midpoint(high);
            *if self.boundary(middle).load(Relaxed) <= at.0 { &mut low } else { &mut high } =
                middle;
        }
        // Overwriting goes upwards, and with larger values. So if the end is new, the start is
        // too, and is not below `at`.
        let [end, start] = [high, low].map(|index| Offset(self.boundary(index).load(Acquire)));
        (start <= at && at < end).then_some(Span { start, end })
    }
}

pub(super) struct Bundler {
    /// Bytes in the longest message.
    longest: usize,
    end: Offset,
    /// A whole message waits for room among the bundles.
    blocked: bool,
    /// The application wrote nonsense, and nothing more is cut.
    broken: bool,
    /// How many of the claimed bytes have arrived or are lost for sure.
    settled: u64,
    /// Bytes that have had any outcome, and so have left.
    spent: RangeSet,
}

impl Bundler {
    pub(super) fn new(window: Window, longest: usize) -> Self {
        let (settled, spent) = (0, RangeSet::new(window));
        Self { longest, end: Offset(0), blocked: false, broken: false, settled, spent }
    }

    /// Where the last bundle ends.
    pub(super) fn end(&self) -> Offset {
        self.end
    }

    /// Nothing that was written is still to be sent, or on its way.
    pub(super) fn is_settled(&self, bundles: &Bundles, freed: Offset) -> bool {
        !self.blocked && freed == self.end && self.settled == bundles.claimed.load(Relaxed)
    }

    /// Everything before this has been sent once.
    pub(super) fn spent(&self) -> Offset {
        self.spent.front()
    }

    pub(super) fn on_outcome(&mut self, span: Span, outcome: Outcome) {
        self.spent.insert(span);
        if !matches!(outcome, Outcome::Reinject(_)) {
            self.settled += span.len() as u64;
        }
    }

    /// Makes bundles of the whole messages before `written`.
    pub(super) fn cut(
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
                .filter(|&next| next - self.end <= SMALL_BUNDLE)
            {
                end = next;
            }
            (self.end, last) = (end, last + 1);
            bundles.boundary(last).store(end.0, Release);
            bundles.last.store(last, Release);
        }
        Ok(())
    }

    fn message_end(
        &mut self,
        rings: &impl Rings,
        start: Offset,
        written: Offset,
    ) -> Result<Option<Offset>, Fault> {
        if self.broken || written - start < PREFIX_LEN {
            return Ok(None);
        }
        let mut prefix = [0; PREFIX_LEN];
        rings.read(start, &mut prefix);
        let len = u32::from_be_bytes(prefix) as usize;
        self.broken = len > self.longest;
        if self.broken {
            return Err(Fault::Corrupted);
        }
        Ok(Some(start + PREFIX_LEN + len).filter(|&end| end <= written))
    }
}
