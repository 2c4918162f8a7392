//! What all of a node's threads know about one peer.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use crate::{Instant, PeerId};

/// Paths to one peer: a set of them fits in a `u64`.
pub(crate) const MAX_PEER_PATHS: usize = 64;

/// How stale [`Association::heard`] may be. Keeps workers from fighting over its cache line.
const HEARD_GRAIN: Duration = Duration::from_millis(1);

/// Never repeats on a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AssociationId(pub(crate) u64);

/// A path's number among those to its peer, below [`MAX_PEER_PATHS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ordinal(pub(crate) u8);

/// Lasts from a first handshake until either side restarts or gives the other up. Paths and
/// channels belong to it, and outlive its sessions.
pub(crate) struct Association {
    pub(crate) id: AssociationId,
    pub(crate) peer: PeerId,
    heard: AtomicU64,
    silent_paths: AtomicU64,
    ended: AtomicBool,
}

impl Association {
    pub(crate) fn new(id: AssociationId, peer: PeerId, now: Instant) -> Self {
        Self { id, peer, heard: now.0.into(), silent_paths: 0.into(), ended: false.into() }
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

    pub(crate) fn is_silent(&self, path: Ordinal) -> bool {
        self.silent_paths.load(Acquire) >> path.0 & 1 != 0
    }

    pub(crate) fn set_silent(&self, path: Ordinal, silent: bool) {
        if silent {
            self.silent_paths.fetch_or(1 << path.0, Release);
        } else {
            self.silent_paths.fetch_and(!(1 << path.0), Release);
        }
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.ended.load(Acquire)
    }

    pub(crate) fn end(&self) {
        self.ended.store(true, Release);
    }
}
