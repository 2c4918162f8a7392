//! Which bytes of a window have arrived, or have been acknowledged.
//!
//! One bit stands for each byte, so no pattern of gaps costs more memory or time than another.
//! Bytes that come in order touch no bits at all.

use senic_wire::{Offset, Span, Window};

/// A bit for each byte of a window. A stream offset selects its bit modulo the window's size.
pub(super) struct Bitmap(Box<[u64]>);

impl Bitmap {
    pub(super) fn new(window: Window) -> Self {
        Self(vec![0; window.bytes() / 64].into())
    }

    /// The word that holds the bit for `at`, and the bit's position in it.
    #[inline]
    fn locate(&mut self, at: Offset) -> (&mut u64, usize) {
        let index = (at.0 / 64) as usize & (self.0.len() - 1);
        (&mut self.0[index], (at.0 % 64) as usize)
    }

    /// Calls `visit` with each word that the span touches and the mask of the span's bits in it. It
    /// starts at the last word, and stops when `visit` returns false. Returns whether `visit`
    /// always returned true.
    #[inline]
    pub(super) fn all(
        &mut self,
        mut span: Span,
        mut visit: impl FnMut(&mut u64, u64) -> bool,
    ) -> bool {
        while !span.is_empty() {
            let start = span.start.max(Offset((span.end.0 - 1) & !63));
            let (word, bit) = self.locate(start);
            if !visit(word, ones(span.end - start) << bit) {
                return false;
            }
            span.end = start;
        }
        true
    }

    /// Sets all of the span's bits to `value`. Returns whether that changed any.
    #[inline]
    pub(super) fn fill(&mut self, span: Span, value: bool) -> bool {
        let mut changed = 0;
        self.all(span, |word, mask| {
            let new = if value { *word | mask } else { *word & !mask };
            changed |= std::mem::replace(word, new) ^ new;
            true
        });
        changed != 0
    }
}

/// A set of stream offsets: all that lie before `front`, and some in the one window after it.
pub(super) struct RangeSet {
    /// The members beyond the first gap. Only the bits from `front` to `highest` can be set.
    bits: Bitmap,
    /// The first offset that is not in the set.
    front: Offset,
    /// The end of the highest range in the set. It equals `front` if there is no gap.
    highest: Offset,
}

impl RangeSet {
    pub(super) fn new(window: Window) -> Self {
        Self { bits: Bitmap::new(window), front: Offset(0), highest: Offset(0) }
    }

    /// Makes the set of all offsets before `front`. It must be empty so far.
    pub(super) fn start_at(&mut self, front: Offset) {
        (self.front, self.highest) = (front, front);
    }

    /// The members beyond the first gap, in ascending order.
    pub(super) fn ranges(&mut self) -> Vec<Span> {
        let (mut ranges, mut at) = (Vec::<Span>::new(), self.front);
        while at < self.highest {
            let (&mut word, bit) = self.bits.locate(at);
            let is_member = word >> bit & 1 != 0;
            let run = (if is_member { word } else { !word } >> bit).trailing_ones() as usize;
            let span = Span { start: at, end: self.highest }.take(run);
            match ranges.last_mut() {
                Some(last) if is_member && last.end == at => last.end = span.end,
                _ => ranges.extend(is_member.then_some(span)),
            }
            at = span.end;
        }
        ranges
    }

    /// The first offset that is not in the set.
    #[inline]
    pub(super) fn front(&self) -> Offset {
        self.front
    }

    /// Adds the span, which must end within one window of the front.
    #[inline]
    pub(super) fn insert(&mut self, span: Span) {
        let span = span.above(self.front);
        if span.is_empty() {
            return;
        }
        if span.start == self.front && self.highest == self.front {
            (self.front, self.highest) = (span.end, span.end);
            return;
        }
        self.highest = self.highest.max(span.end);
        self.bits.fill(span, true);
        if span.start == self.front {
            self.advance();
        }
    }

    /// Adds every offset before `at`, however far ahead that is.
    pub(super) fn skip_to(&mut self, at: Offset) {
        while self.front < at {
            self.insert(Span { start: self.front, end: at }.take(64 * self.bits.0.len()));
        }
    }

    /// Moves the front past the bits that are set, and clears them.
    fn advance(&mut self) {
        loop {
            let (word, bit) = self.bits.locate(self.front);
            let count = (*word >> bit).trailing_ones() as usize;
            if count == 0 {
                return;
            }
            *word &= !(ones(count) << bit);
            self.front += count;
        }
    }
}

/// A word with its lowest `count` bits set. `count` must be 1 to 64.
#[inline]
fn ones(count: usize) -> u64 {
    u64::MAX >> (64 - count)
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn the_front_is_the_first_byte_never_inserted() {
        const WINDOW: usize = 4096;
        let mut rng = SmallRng::seed_from_u64(1);
        let mut range_set = RangeSet::new(Window::new(WINDOW as u64).unwrap());
        let (mut model, mut front) = (vec![false; 50 * WINDOW], 0_usize);
        while front < 48 * WINDOW {
            let near = rng.random_range(front.saturating_sub(300)..front + WINDOW);
            let start = if rng.random_ratio(1, 4) { front } else { near };
            let end = (start + rng.random_range(0..400)).min(front + WINDOW);
            range_set.insert(Span::new(Offset(start as u64), end - start));
            model[start..end].fill(true);
            front += model[front..].iter().take_while(|&&covered| covered).count();
            assert_eq!(range_set.front(), Offset(front as u64));
            let listed = range_set.ranges().into_iter().flat_map(|span| span.start.0..span.end.0);
            let expected = (front..front + WINDOW).filter(|&at| model[at]);
            assert!(listed.eq(expected.map(|at| at as u64)));
        }
    }
}
