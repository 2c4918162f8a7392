//! The receiving side of an unreliable channel: puts bundles together, each once at most.
//!
//! It holds the sender's latest window of bytes, so its memory is fixed. A bundle that is still
//! incomplete when the sender is a window further has expired.

use senic_wire::{Offset, PREFIX_LEN, Span, Window};

use super::bundles::SMALL_BUNDLE;
use super::range_set::Bitmap;

pub(super) struct Reassembler {
    /// A ring, by the sender's offsets, as is `arrived`.
    bytes: Box<[u8]>,
    arrived: Bitmap,
    /// The end of the latest bundle heard of.
    highest: Offset,
    longest_bundle: usize,
}

impl Reassembler {
    /// `longest` is the bytes in a message, at most a quarter of the window.
    pub(super) fn new(window: Window, longest: usize) -> Self {
        Self {
            bytes: vec![0; window.bytes()].into(),
            arrived: Bitmap::new(window),
            highest: Offset(0),
            longest_bundle: SMALL_BUNDLE.max(PREFIX_LEN + longest),
        }
    }

    pub(super) fn takes(&self, bundle: Span) -> bool {
        bundle.len() <= self.longest_bundle
    }

    /// Takes a fragment that lies within its bundle. Returns the bundle, in two pieces, if that
    /// has completed it.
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
