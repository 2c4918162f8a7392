//! What all of a node's threads know about one peer.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use crate::metrics::PathMetrics;
use crate::{Instant, PeerId};

/// How stale [`Association::heard`] may be. Keeps workers from fighting over its cache line.
const HEARD_GRAIN: Duration = Duration::from_millis(1);

/// Never repeats on a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AssociationId(pub(crate) u64);

/// Lasts from a first handshake until either side restarts or gives the other up. Paths and
/// channels belong to it, and outlive its sessions.
pub(crate) struct Association {
    pub(crate) id: AssociationId,
    pub(crate) peer: PeerId,
    heard: AtomicU64,
    pub(crate) metrics: PathMetrics,
    /// Channels that have written beyond their credit.
    stalled: AtomicUsize,
    ended: AtomicBool,
}

impl Association {
    pub(crate) fn new(id: AssociationId, peer: PeerId, now: Instant) -> Self {
        let (stalled, ended) = Default::default();
        Self { id, peer, heard: now.0.into(), metrics: PathMetrics::new(), stalled, ended }
    }

    /// When the peer last acknowledged something, which shows that both directions work.
    pub(crate) fn heard(&self) -> Instant {
        Instant(self.heard.load(Relaxed))
    }

    #[inline]
    pub(crate) fn hear(&self, now: Instant) {
        if now > self.heard() + HEARD_GRAIN {
            self.heard.fetch_max(now.0, Relaxed);
        }
    }

    /// One channel has become stalled, or has ceased to be.
    pub(crate) fn count_stall(&self, stalled: bool) {
        self.stalled.fetch_add(if stalled { 1 } else { usize::MAX }, Relaxed);
    }

    pub(crate) fn lacks_credit(&self) -> bool {
        self.stalled.load(Relaxed) > 0
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.ended.load(Acquire)
    }

    pub(crate) fn end(&self) {
        self.ended.store(true, Release);
    }
}
