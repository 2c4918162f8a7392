//! The receiving side of an unreliable channel: it reassembles bundles from their fragments, and
//! delivers each at most once. A bundle is one large message, or several small ones.
//!
//! The reassembler holds the sender's latest window of bytes, so its memory is fixed. A bundle that
//! is still incomplete when the sender is a window further is given up.

use senic_wire::{Offset, PREFIX_LEN, Span, Window};

use super::bundles::MAX_SMALL_BUNDLE;
use super::range_set::Bitmap;

/// The reassembly buffer of one unreliable channel.
pub(super) struct Reassembler {
    /// The fragments' bytes, each at the sender's offset modulo the window's size.
    bytes: Box<[u8]>,
    /// Which of `bytes` have arrived.
    arrived: Bitmap,
    /// The highest end of any bundle of which a fragment has arrived.
    highest: Offset,
    /// The most bytes that a valid bundle can have.
    max_bundle: usize,
}

impl Reassembler {
    /// `max_message` is the most bytes in a message, and is at most a quarter of the window.
    pub(super) fn new(window: Window, max_message: usize) -> Self {
        Self {
            bytes: vec![0; window.bytes()].into(),
            arrived: Bitmap::new(window),
            highest: Offset(0),
            max_bundle: MAX_SMALL_BUNDLE.max(PREFIX_LEN + max_message),
        }
    }

    /// The highest end of any bundle of which a fragment has arrived.
    pub(super) fn highest(&self) -> Offset {
        self.highest
    }

    /// Gives up all bundles before `highest`, since any of them may have been delivered already.
    pub(super) fn start_at(&mut self, highest: Offset) {
        let start = Offset(highest.0.saturating_sub(self.bytes.len() as u64));
        self.arrived.fill(Span { start, end: highest }, true);
        self.highest = highest;
    }

    /// Whether a well-behaved sender could have made a bundle of this length.
    pub(super) fn is_valid_length(&self, bundle: Span) -> bool {
        bundle.len() <= self.max_bundle
    }

    /// Takes a fragment that lies within its bundle. If that completes the bundle, this returns the
    /// bundle's bytes, in two pieces because the buffer may wrap.
    pub(super) fn add(
        &mut self,
        bundle: Span,
        offset: Offset,
        fragment: &[u8],
    ) -> Option<[&[u8]; 2]> {
        let window = self.bytes.len();
        if bundle.end > self.highest {
            self.arrived.fill(Span { start: self.highest, end: bundle.end }.take(window), false);
            self.highest = bundle.end;
        }
        if self.highest - bundle.start > window
            || !self.arrived.fill(Span::new(offset, fragment.len()), true)
        {
            return None;
        }
        let (wrapped, rest) = self.bytes.split_at_mut(offset.0 as usize % window);
        let (head, tail) = fragment.split_at(fragment.len().min(rest.len()));
        rest[..head.len()].copy_from_slice(head);
        wrapped[..tail.len()].copy_from_slice(tail);

        self.arrived.all(bundle, |word, mask| *word & mask == mask).then(|| {
            let (wrapped, rest) = self.bytes.split_at(bundle.start.0 as usize % window);
            let head = bundle.len().min(rest.len());
            [&rest[..head], &wrapped[..bundle.len() - head]]
        })
    }
}
