//! The part of a channel that all workers send from.
//!
//! Striping pulls: a path with room claims the next run of bytes. The home worker only says how
//! far claims may go, and what must be sent again.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, fence};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crossbeam_queue::ArrayQueue;
use crossbeam_utils::CachePadded;
use senic_wire::{ChannelId, ChannelState, Offset, Span};

use super::bundles::Bundles;
use super::steering::{Ration, Steering};
use super::{Cargo, Fate, Rings};
use crate::association::Association;
use crate::survey::Ordinal;

/// Runs of bytes on offer for resending. The home holds any more, and tops this up.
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
    /// For each copy, the bytes before this have been claimed. Only a redundant channel makes the
    /// second. They never pass `limit`.
    claimed: [CachePadded<AtomicU64>; 2],
    /// Bytes before this are written, and within the peer's credit.
    limit: AtomicU64,
    /// The application may overwrite bytes before this.
    freed: AtomicU64,
    resends: ArrayQueue<(Span, Fate)>,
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
            bundles: steering.style.unreliable.then(|| Bundles::new(rings.window())),
            steering,
            rings,
            id,
            association,
            remote: OnceLock::new(),
            claimed: Default::default(),
            limit: 0.into(),
            freed: 0.into(),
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
            || self.steering.makes_copies(&self.association.survey) && self.backlog(1) > 0;
        let has_bytes = || !self.resends.is_empty() || self.backlog(0) > 0 || has_copies();
        self.remote.get().is_some()
            && !self.is_closed()
            && (self.state.due.load(Relaxed) || !self.muted.load(Relaxed) && has_bytes())
    }

    /// Bytes that wait for their first or second copy to be sent.
    #[inline]
    pub(crate) fn backlog(&self, copy: usize) -> usize {
        Offset(self.limit.load(Relaxed)) - self.next_byte(self.claimed[copy].load(Relaxed))
    }

    /// The first byte that no path has taken on.
    #[inline]
    pub(crate) fn next_unsent(&self) -> Offset {
        self.next_byte(self.claimed[0].load(Relaxed))
    }

    /// The first byte of which a second copy is still to be made.
    pub(super) fn next_copy(&self) -> Offset {
        let survey = &self.association.survey;
        let copies = self.claimed.iter().filter(|_| self.steering.makes_copies(survey));
        copies
            .map(|claimed| self.next_byte(claimed.load(Relaxed)))
            .min()
            .unwrap_or(Offset(u64::MAX))
    }

    pub(crate) fn freed(&self) -> Offset {
        Offset(self.freed.load(Acquire))
    }

    /// A copy skips what the other has delivered.
    #[inline]
    fn next_byte(&self, claimed: u64) -> Offset {
        self.freed().max(Offset(claimed))
    }

    /// What this path may send, or how long it should leave the channel to others.
    #[inline]
    pub(crate) fn ration(&self, path: Ordinal, packet: usize) -> Result<Ration, Duration> {
        self.steering.ration(&self.association.survey, path, packet, self.backlog(0))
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
        ration: Ration,
        most: usize,
        spill: impl FnOnce(Cargo, Fate),
    ) -> Claim {
        if self.muted.load(Relaxed) {
            return Claim::default();
        }
        while ration.resends
            && !self.resends.is_empty()
            && let Some((span, fate)) = self.resends.pop()
        {
            let mut rest = span.above(self.freed());
            if rest.is_empty() || !self.is_worth_resending(fate) {
                continue;
            }
            let span = rest.take(most);
            if !rest.is_empty() && !self.offer_resend(rest, fate) {
                spill(Cargo { span: rest, ..Cargo::default() }, fate);
            }
            return Claim { span, is_resend: true, bundle: None };
        }
        let (limit, mut claim) = (Offset(self.limit.load(Acquire)), Claim::default());
        let advance = |claimed: u64| {
            let start = Some(self.next_byte(claimed)).filter(|&start| start < limit)?;
            claim.bundle =
                self.bundles.as_ref().map(|all| all.around(start).ok_or(())).transpose().ok()?;
            let end = claim.bundle.map_or(limit, |bundle| bundle.end);
            claim.span = Span { start, end }.take(most.min(ration.bytes));
            Some(claim.span.end.0)
        };
        let claimed = self.claimed[ration.copy].fetch_update(Relaxed, Relaxed, advance);
        let claim = claimed.map_or(Claim::default(), |_| claim);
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
        !(is_resend || self.steering.style.redundant) || {
            fence(Acquire);
            self.freed.load(Relaxed) <= at.0
        }
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    pub(super) fn is_worth_resending(&self, fate: Fate) -> bool {
        match fate {
            Fate::Acked => false,
            Fate::Lost => true,
            Fate::Doubtful(path) => self.association.survey.is_suspect(path),
        }
    }

    pub(super) fn offer_resend(&self, span: Span, fate: Fate) -> bool {
        self.resends.push((span, fate)).is_ok()
    }

    pub(super) fn set_limit(&self, limit: Offset) {
        self.limit.store(limit.0, Release);
    }

    /// Must come before the application is told.
    pub(super) fn set_freed(&self, freed: Offset) {
        self.freed.store(freed.0, Release);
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
