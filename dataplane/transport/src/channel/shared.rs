//! The part of a channel that all workers send from.
//!
//! No scheduler assigns bytes to paths: a path with room claims the next run of bytes itself. The
//! owner worker only says how far claims may go, and what must be resent.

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

/// How many byte ranges the resend queue holds. The owner keeps any more, and refills the queue.
const RESEND_QUEUE_LEN: usize = 64;

/// The state of a channel that any worker may use for sending.
pub(crate) struct Channel<R> {
    pub(crate) rings: R,
    pub(crate) id: ChannelId,
    pub(crate) association: Arc<Association>,
    /// The peer's id for the channel. Nothing is sent before it is known.
    pub(crate) remote: OnceLock<ChannelId>,
    pub(crate) steering: Steering,
    /// The message boundaries of an unreliable channel; `None` on a reliable one.
    pub(super) bundles: Option<Bundles>,
    pub(super) offsets: SendRingOffsets,
    /// Byte ranges that any path may resend, each with the outcome that caused the resend.
    resends: ArrayQueue<(Span, Outcome)>,
    /// The peer's application is gone, so only state frames are still worth sending.
    peer_gone: AtomicBool,
    /// The owner has closed the channel, so workers drop it from their send queues.
    closed: AtomicBool,
    /// The local application's state, for the next state frame.
    state: StateCell,
}

/// Bytes that a path has claimed. The path must send them, or report them as lost.
#[derive(Clone, Copy, Default)]
pub(crate) struct Claim {
    pub(crate) span: Span,
    /// The bytes come from the resend queue.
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
            resends: ArrayQueue::new(RESEND_QUEUE_LEN),
            peer_gone: false.into(),
            closed: false.into(),
            state: StateCell::default(),
        }
    }

    /// Whether the channel has bytes or a state frame for some path to send.
    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        let has_copies =
            || self.steering.makes_copies(&self.association.metrics) && self.backlog(1) > 0;
        let has_bytes = || !self.resends.is_empty() || self.backlog(0) > 0 || has_copies();
        self.remote.get().is_some()
            && !self.is_closed()
            && (self.state.due.load(Relaxed) || !self.peer_gone.load(Relaxed) && has_bytes())
    }

    /// How many bytes wait to be sent as the first copy (`copy` is 0) or, on a redundant channel,
    /// as the second (`copy` is 1).
    #[inline]
    pub(crate) fn backlog(&self, copy: usize) -> usize {
        self.offsets.backlog(copy)
    }

    /// The first byte that no path has claimed.
    #[inline]
    pub(crate) fn next_unsent(&self) -> Offset {
        self.offsets.next_unclaimed(0)
    }

    /// The first byte of which a copy is still to be sent, while the channel sends two copies.
    /// Otherwise the highest possible offset.
    pub(super) fn next_copy(&self) -> Offset {
        if self.steering.makes_copies(&self.association.metrics) {
            self.offsets.next_unclaimed(0).min(self.offsets.next_unclaimed(1))
        } else {
            Offset(u64::MAX)
        }
    }

    /// The offset before which the application may overwrite the send ring.
    pub(crate) fn freed(&self) -> Offset {
        self.offsets.freed()
    }

    /// What this path may send, or else how long it should leave the channel to other paths.
    #[inline]
    pub(crate) fn quota(&self, path: PathIndex, packet_size: usize) -> Result<SendQuota, Duration> {
        self.steering.quota(&self.association.metrics, path, packet_size, self.backlog(0))
    }

    /// The application's state, if a state frame is due. The caller must send it, or report it as
    /// lost.
    #[inline]
    pub(crate) fn take_state(&self) -> Option<ChannelState> {
        let StateCell { due, flags, consumed, end_at } = &self.state;
        (due.load(Relaxed) && due.swap(false, AcqRel)).then(|| {
            let flags = flags.load(Acquire);
            let (consumed, end_at) = (consumed.load(Relaxed), end_at.load(Relaxed));
            ChannelState::from_flags(flags, Offset(consumed), Offset(end_at))
        })
    }

    /// Claims up to `max_bytes`, resends first. The span is empty if there is nothing to claim. If
    /// a resend is claimed only in part and the queue has no room for the rest, `spill` is called
    /// with the rest.
    #[inline]
    pub(crate) fn claim(
        &self,
        quota: SendQuota,
        max_bytes: usize,
        spill: impl FnOnce(SentFrames, Outcome),
    ) -> Claim {
        if self.peer_gone.load(Relaxed) {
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
            let span = rest.take(max_bytes);
            if !rest.is_empty() && !self.offer_resend(rest, outcome) {
                spill(SentFrames { span: rest, ..SentFrames::default() }, outcome);
            }
            return Claim { span, is_resend: true, bundle: None };
        }
        let mut bundle = None;
        let choose = |mut waiting: Span| {
            if let Some(bundles) = &self.bundles {
                waiting.end = bundle.insert(bundles.containing(waiting.start)?).end;
            }
            Some(waiting.take(max_bytes.min(quota.bytes)))
        };
        let span = self.offsets.claim(quota.copy, choose);
        let claim = span.map_or(Claim::default(), |span| Claim { span, is_resend: false, bundle });
        if let Some(bundles) = &self.bundles {
            bundles.claimed.fetch_add(claim.span.len() as u64, Relaxed);
        }
        claim
    }

    /// Copies part of a claim out of the send ring, and returns whether the copy may be sent.
    ///
    /// Another packet with the same bytes may be acknowledged at any moment, even while this worker
    /// is descheduled in the middle of copying. The application may then overwrite the bytes.
    #[inline]
    #[must_use]
    pub(crate) fn copy(&self, at: Offset, is_resend: bool, into: &mut [u8]) -> bool {
        self.rings.read(at, into);
        !self.is_sent_twice(is_resend) || self.offsets.was_intact(at)
    }

    /// Lends part of a claim from the send ring, unless it could be overwritten while it is being
    /// sealed. The caller then has to [`copy`](Self::copy) it.
    #[inline]
    pub(crate) fn lend(&self, span: Span, is_resend: bool) -> Option<&[AtomicU8]> {
        self.rings.lend(span.start, span.len()).filter(|_| !self.is_sent_twice(is_resend))
    }

    /// Whether another packet may carry the same bytes as a claim.
    #[inline]
    fn is_sent_twice(&self, is_resend: bool) -> bool {
        is_resend || self.steering.params.redundant
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    /// Whether bytes with this outcome still need resending. Reinjected bytes do only while their
    /// path is suspect.
    pub(super) fn is_worth_resending(&self, outcome: Outcome) -> bool {
        match outcome {
            Outcome::Acked => false,
            Outcome::Lost => true,
            Outcome::Reinject(path) => self.association.metrics.is_suspect(path),
        }
    }

    /// Adds a byte range to the resend queue. Returns false if the queue is full.
    pub(super) fn offer_resend(&self, span: Span, outcome: Outcome) -> bool {
        self.resends.push((span, outcome)).is_ok()
    }

    /// Makes a state frame with this state due.
    pub(super) fn announce(&self, state: ChannelState) {
        self.state.consumed.store(state.consumed.0, Relaxed);
        self.state.end_at.store(state.end.map_or(0, |end| end.at.0), Relaxed);
        self.state.flags.store(state.flags(), Release);
        self.state.due.store(true, Release);
    }

    pub(super) fn set_peer_gone(&self) {
        self.peer_gone.store(true, Relaxed);
    }

    pub(crate) fn close(&self) {
        self.closed.store(true, Relaxed);
    }
}

/// A [`ChannelState`] that the owner writes and other workers read. Each field only moves forward,
/// and `end_at` is set before the flag that announces it. So a read that mixes two states is a true
/// state too.
#[derive(Default)]
struct StateCell {
    /// A state frame is to be sent.
    due: AtomicBool,
    /// The value of [`ChannelState::flags`].
    flags: AtomicU8,
    /// The offset up to which the application has read.
    consumed: AtomicU64,
    /// The offset at which the application's stream ends, if `flags` says that it has an end.
    end_at: AtomicU64,
}
