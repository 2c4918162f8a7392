//! What all of a node's threads know about one peer.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use crate::metrics::PathMetrics;
use crate::{Instant, PeerId};

/// How stale [`Association::last_heard`] may be. Coarse updates keep the workers from contending
/// for its cache line.
const LAST_HEARD_GRANULARITY: Duration = Duration::from_millis(1);

/// Identifies an association. A running node never uses the same id twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AssociationId(pub(crate) u64);

/// The state shared with one peer, from a first handshake until either side restarts or gives the
/// other up. Paths and channels belong to the association, so they outlive its sessions (the keys
/// from one handshake).
pub(crate) struct Association {
    pub(crate) id: AssociationId,
    pub(crate) peer: PeerId,
    /// The [`Instant`] that [`last_heard`](Self::last_heard) returns, in nanoseconds.
    last_heard: AtomicU64,
    pub(crate) metrics: PathMetrics,
    /// How many channels to the peer have written more than the peer's flow-control credit allows.
    stalled_channels: AtomicUsize,
    /// The control side has ended the association, so workers must not queue its channels again.
    ended: AtomicBool,
}

impl Association {
    pub(crate) fn new(id: AssociationId, peer: PeerId, now: Instant) -> Self {
        let (stalled_channels, ended) = Default::default();
        Self {
            id,
            peer,
            last_heard: now.0.into(),
            metrics: PathMetrics::new(),
            stalled_channels,
            ended,
        }
    }

    /// When the peer last acknowledged something, which shows that both directions work.
    pub(crate) fn last_heard(&self) -> Instant {
        Instant(self.last_heard.load(Relaxed))
    }

    /// Records that the peer has acknowledged something at `now`.
    #[inline]
    pub(crate) fn mark_heard(&self, now: Instant) {
        if now > self.last_heard() + LAST_HEARD_GRANULARITY {
            self.last_heard.fetch_max(now.0, Relaxed);
        }
    }

    /// Counts one channel that has run out of credit (`true`) or has got credit again (`false`).
    pub(crate) fn count_stall(&self, stalled: bool) {
        self.stalled_channels.fetch_add(if stalled { 1 } else { usize::MAX }, Relaxed);
    }

    /// Whether any channel to the peer waits for flow-control credit.
    pub(crate) fn lacks_credit(&self) -> bool {
        self.stalled_channels.load(Relaxed) > 0
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.ended.load(Acquire)
    }

    pub(crate) fn end(&self) {
        self.ended.store(true, Release);
    }
}
