//! What every worker may know about all paths to a peer, its own or not, to choose between them.
//!
//! Each path's worker writes its entry, and only when that has changed by much. Readers take it
//! as advice: an old value costs time, and never a byte.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

use senic_wire::RailId;

use crate::Instant;

/// Paths to one peer: a set of them fits in a `u64`.
pub(crate) const MAX_PEER_PATHS: usize = 64;

/// How long after latency traffic the paths keep their queues short for it.
const HURRY: Duration = Duration::from_millis(200);

/// A path's number among those to its peer, below [`MAX_PEER_PATHS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PathIndex(pub(crate) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    Up,
    Suspect,
    /// Also a new path's, until its first acknowledgement.
    Down,
}

pub(crate) struct PathMetrics {
    /// The paths that are not down, and those of them that are suspect.
    live: AtomicU64,
    suspect: AtomicU64,
    hurried_until: AtomicU64,
    entries: [Entry; MAX_PEER_PATHS],
}

/// The two figures are the bits of an `f32`.
#[derive(Default)]
struct Entry {
    rail: AtomicU8,
    delay: AtomicU32,
    rate: AtomicU32,
}

impl PathMetrics {
    pub(crate) fn new() -> Self {
        let [live, suspect, hurried_until] = Default::default();
        Self { live, suspect, hurried_until, entries: std::array::from_fn(|_| Entry::default()) }
    }

    pub(crate) fn set(&self, PathIndex(path): PathIndex, rail: RailId, condition: Condition) {
        self.entries[path].rail.store(rail.0 as u8, Relaxed);
        for (set, is_member) in [
            (&self.suspect, condition == Condition::Suspect),
            (&self.live, condition != Condition::Down),
        ] {
            if is_member {
                set.fetch_or(1 << path, Release)
            } else {
                set.fetch_and(!(1 << path), Release)
            };
        }
    }

    /// `delay` is the seconds until a byte sent now is acknowledged, and `rate` is per second.
    #[inline]
    pub(crate) fn measure(&self, PathIndex(path): PathIndex, delay: f64, rate: f64) {
        for (figure, new) in [(&self.entries[path].delay, delay), (&self.entries[path].rate, rate)]
        {
            if (read(figure) - new).abs() > new / 16.0 {
                figure.store((new as f32).to_bits(), Relaxed);
            }
        }
    }

    #[inline]
    pub(crate) fn live(&self) -> u64 {
        self.live.load(Acquire)
    }

    #[inline]
    pub(crate) fn suspect(&self) -> u64 {
        self.suspect.load(Acquire)
    }

    pub(crate) fn is_suspect(&self, path: PathIndex) -> bool {
        self.suspect() >> path.0 & 1 != 0
    }

    pub(crate) fn rail(&self, path: usize) -> usize {
        self.entries[path].rail.load(Relaxed).into()
    }

    pub(crate) fn delay(&self, path: usize) -> f64 {
        read(&self.entries[path].delay)
    }

    pub(crate) fn rate(&self, path: usize) -> f64 {
        read(&self.entries[path].rate)
    }

    /// Notes that latency traffic is being sent.
    #[inline]
    pub(crate) fn hurry(&self, now: Instant) {
        if !self.is_hurried(now + HURRY / 2) {
            self.hurried_until.store((now + HURRY).0, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn is_hurried(&self, now: Instant) -> bool {
        now.0 < self.hurried_until.load(Relaxed)
    }
}

#[inline]
fn read(figure: &AtomicU32) -> f64 {
    f32::from_bits(figure.load(Relaxed)).into()
}
