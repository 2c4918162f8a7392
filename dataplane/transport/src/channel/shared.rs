//! The part of a channel that all workers send from.
//!
//! Striping pulls: a path with room claims the next run of bytes. The owner worker only says how
//! far claims may go, and what must be sent again.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crossbeam_queue::ArrayQueue;
use senic_wire::{ChannelId, ChannelState, Offset, Span};

use super::bundles::Bundles;
use super::send_ring::SendRingOffsets;
use super::steering::{SendQuota, Steering};
use super::{Outcome, Rings, SentFrames};
use crate::association::Association;
use crate::metrics::PathIndex;

/// Runs of bytes on offer for resending. The owner holds any more, and tops this up.
const RESENDS: usize = 64;

pub(crate) struct Channel<R> {
    pub(crate) rings: R,
    pub(crate) id: ChannelId,
    pub(crate) association: Arc<Association>,
    /// The peer's id for the channel. Nothing is sent before it is known.
    pub(crate) remote: OnceLock<ChannelId>,
    pub(crate) steering: Steering,
    /// Only an unreliable channel has them.
    pub(super) bundles: Option<Bundles>,
    pub(super) offsets: SendRingOffsets,
    resends: ArrayQueue<(Span, Outcome)>,
    /// The peer's application is gone, so bytes are not worth sending.
    muted: AtomicBool,
    closed: AtomicBool,
    state: StateCell,
}

/// What a path has taken on. It must send it, or report it lost.
#[derive(Clone, Copy, Default)]
pub(crate) struct Claim {
    pub(crate) span: Span,
    pub(crate) is_resend: bool,
    /// On an unreliable channel, the bundle that holds the span.
    pub(crate) bundle: Option<Span>,
}

impl<R: Rings> Channel<R> {
    pub(crate) fn new(
        id: ChannelId,
        association: Arc<Association>,
        steering: Steering,
        rings: R,
    ) -> Self {
        Self {
            bundles: steering.params.unreliable.then(|| Bundles::new(rings.window())),
            steering,
            rings,
            id,
            association,
            remote: OnceLock::new(),
            offsets: SendRingOffsets::default(),
            resends: ArrayQueue::new(RESENDS),
            muted: false.into(),
            closed: false.into(),
            state: StateCell::default(),
        }
    }

    /// Whether any path has something to send for it.
    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        let has_copies =
            || self.steering.makes_copies(&self.association.metrics) && self.backlog(1) > 0;
        let has_bytes = || !self.resends.is_empty() || self.backlog(0) > 0 || has_copies();
        self.remote.get().is_some()
            && !self.is_closed()
            && (self.state.due.load(Relaxed) || !self.muted.load(Relaxed) && has_bytes())
    }

    /// Bytes that wait for their first or second copy to be sent.
    #[inline]
    pub(crate) fn backlog(&self, copy: usize) -> usize {
        self.offsets.backlog(copy)
    }

    /// The first byte that no path has taken on.
    #[inline]
    pub(crate) fn next_unsent(&self) -> Offset {
        self.offsets.next_unclaimed(0)
    }

    /// The first byte of which a second copy is still to be made.
    pub(super) fn next_copy(&self) -> Offset {
        if self.steering.makes_copies(&self.association.metrics) {
            self.offsets.next_unclaimed(0).min(self.offsets.next_unclaimed(1))
        } else {
            Offset(u64::MAX)
        }
    }

    pub(crate) fn freed(&self) -> Offset {
        self.offsets.freed()
    }

    /// What this path may send, or how long it should leave the channel to others.
    #[inline]
    pub(crate) fn quota(&self, path: PathIndex, packet: usize) -> Result<SendQuota, Duration> {
        self.steering.quota(&self.association.metrics, path, packet, self.backlog(0))
    }

    /// The application's state, if the peer is due one. The caller takes on sending it.
    #[inline]
    pub(crate) fn take_state(&self) -> Option<ChannelState> {
        let StateCell { due, flags, consumed, end_at } = &self.state;
        (due.load(Relaxed) && due.swap(false, AcqRel)).then(|| {
            let flags = flags.load(Acquire);
            let (consumed, end_at) = (consumed.load(Relaxed), end_at.load(Relaxed));
            ChannelState::from_flags(flags, Offset(consumed), Offset(end_at))
        })
    }

    /// Takes up to `most` bytes, resends first; the span is empty if there are none. The rest of
    /// a resend that finds no place in the queue again goes to `spill`.
    #[inline]
    pub(crate) fn claim(
        &self,
        quota: SendQuota,
        most: usize,
        spill: impl FnOnce(SentFrames, Outcome),
    ) -> Claim {
        if self.muted.load(Relaxed) {
            return Claim::default();
        }
        while quota.resends
            && !self.resends.is_empty()
            && let Some((span, outcome)) = self.resends.pop()
        {
            let mut rest = span.above(self.freed());
            if rest.is_empty() || !self.is_worth_resending(outcome) {
                continue;
            }
            let span = rest.take(most);
            if !rest.is_empty() && !self.offer_resend(rest, outcome) {
                spill(SentFrames { span: rest, ..SentFrames::default() }, outcome);
            }
            return Claim { span, is_resend: true, bundle: None };
        }
        let mut bundle = None;
        let choose = |mut waiting: Span| {
            if let Some(bundles) = &self.bundles {
                waiting.end = bundle.insert(bundles.around(waiting.start)?).end;
            }
            Some(waiting.take(most.min(quota.bytes)))
        };
        let span = self.offsets.claim(quota.copy, choose);
        let claim = span.map_or(Claim::default(), |span| Claim { span, is_resend: false, bundle });
        if let Some(bundles) = &self.bundles {
            bundles.claimed.fetch_add(claim.span.len() as u64, Relaxed);
        }
        claim
    }

    /// Copies part of a claim, and returns whether the copy may be sent.
    ///
    /// Another packet with the same bytes may be acknowledged at any moment, even while this
    /// worker is descheduled in the middle of copying, and the application then overwrites them.
    #[inline]
    #[must_use]
    pub(crate) fn copy(&self, at: Offset, is_resend: bool, into: &mut [u8]) -> bool {
        self.rings.read(at, into);
        !(is_resend || self.steering.params.redundant) || self.offsets.was_intact(at)
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    pub(super) fn is_worth_resending(&self, outcome: Outcome) -> bool {
        match outcome {
            Outcome::Acked => false,
            Outcome::Lost => true,
            Outcome::Reinject(path) => self.association.metrics.is_suspect(path),
        }
    }

    pub(super) fn offer_resend(&self, span: Span, outcome: Outcome) -> bool {
        self.resends.push((span, outcome)).is_ok()
    }

    pub(super) fn announce(&self, state: ChannelState) {
        self.state.consumed.store(state.consumed.0, Relaxed);
        self.state.end_at.store(state.end.map_or(0, |end| end.at.0), Relaxed);
        self.state.flags.store(state.flags(), Release);
        self.state.due.store(true, Release);
    }

    pub(super) fn mute(&self) {
        self.muted.store(true, Relaxed);
    }

    pub(crate) fn close(&self) {
        self.closed.store(true, Relaxed);
    }
}

/// A [`ChannelState`] that other workers read. Each field only moves forward, and the end is set
/// before the flag that says so, so a read that mixes two states is a true state too.
#[derive(Default)]
struct StateCell {
    due: AtomicBool,
    flags: AtomicU8,
    consumed: AtomicU64,
    end_at: AtomicU64,
}
