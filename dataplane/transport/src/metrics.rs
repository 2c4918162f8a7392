//! The health, delay and rate of every path to one peer. All workers read them to choose between
//! paths, including paths that other workers own.
//!
//! Each path's worker writes that path's entry, and only when a value has changed by much. Readers
//! take the values as advice: a stale one can cost time, but never loses data.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

use senic_wire::RailId;

use crate::Instant;
use crate::wakeups::members;

/// The most paths to one peer, so that a set of paths fits in the bits of a `u64`.
pub(crate) const MAX_PEER_PATHS: usize = 64;

/// How long the paths keep their queues short after latency traffic was last sent.
const LATENCY_TRAFFIC_HOLD: Duration = Duration::from_millis(200);

/// A path's number among those to its peer, below [`MAX_PEER_PATHS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PathIndex(pub(crate) usize);

/// Whether a path works, as judged by its acknowledgements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HealthState {
    /// Acknowledgements arrive in time.
    Up,
    /// Nothing was acknowledged for a probe timeout. The path sends no data until something is.
    Suspect,
    /// The path has been silent for long, or is new and has had no acknowledgement yet.
    Down,
}

/// The metrics of all paths in one association.
pub(crate) struct PathMetrics {
    /// Bit n is set if the path with index n is up or suspect.
    live: AtomicU64,
    /// Bit n is set if the path with index n is suspect.
    suspect: AtomicU64,
    /// Until this [`Instant`], in nanoseconds, the paths count as carrying latency traffic.
    latency_traffic_until: AtomicU64,
    /// Indexed by [`PathIndex`].
    entries: [Entry; MAX_PEER_PATHS],
}

/// One path's metrics.
#[derive(Default)]
struct Entry {
    /// The [`RailId`] of the path's local rail.
    rail: AtomicU8,
    /// Seconds until a byte sent now is acknowledged, as the bits of an `f32`.
    delay: AtomicU32,
    /// Bytes per second that the path's congestion window allows, as the bits of an `f32`.
    rate: AtomicU32,
}

impl PathMetrics {
    pub(crate) fn new() -> Self {
        let [live, suspect, latency_traffic_until] = Default::default();
        Self {
            live,
            suspect,
            latency_traffic_until,
            entries: std::array::from_fn(|_| Entry::default()),
        }
    }

    /// Publishes a path's local rail and its health.
    pub(crate) fn set_health(&self, PathIndex(path): PathIndex, rail: RailId, state: HealthState) {
        self.entries[path].rail.store(rail.0 as u8, Relaxed);
        for (set, is_member) in [
            (&self.suspect, state == HealthState::Suspect),
            (&self.live, state != HealthState::Down),
        ] {
            if is_member {
                set.fetch_or(1 << path, Release)
            } else {
                set.fetch_and(!(1 << path), Release)
            };
        }
    }

    /// Publishes a path's `delay` (seconds until a byte sent now is acknowledged) and `rate` (bytes
    /// per second). A value that has changed by a sixteenth or less is not written.
    #[inline]
    pub(crate) fn set_estimates(&self, PathIndex(path): PathIndex, delay: f64, rate: f64) {
        for (cell, new) in [(&self.entries[path].delay, delay), (&self.entries[path].rate, rate)] {
            if (load_f32(cell) - new).abs() > new / 16.0 {
                cell.store((new as f32).to_bits(), Relaxed);
            }
        }
    }

    /// The paths that are up or suspect, as a bit for each path index.
    #[inline]
    pub(crate) fn live(&self) -> u64 {
        self.live.load(Acquire)
    }

    /// The paths that are suspect, as a bit for each path index.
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
        load_f32(&self.entries[path].delay)
    }

    pub(crate) fn rate(&self, path: usize) -> f64 {
        load_f32(&self.entries[path].rate)
    }

    /// The sum of the rates of the paths that are up.
    pub(crate) fn total_rate(&self) -> f64 {
        members(self.live() & !self.suspect()).map(|path| self.rate(path)).sum()
    }

    /// Records that latency traffic is being sent. To save writes, the end time moves only when
    /// less than half of [`LATENCY_TRAFFIC_HOLD`] is left.
    #[inline]
    pub(crate) fn on_latency_traffic(&self, now: Instant) {
        if !self.has_latency_traffic(now + LATENCY_TRAFFIC_HOLD / 2) {
            self.latency_traffic_until.store((now + LATENCY_TRAFFIC_HOLD).0, Relaxed);
        }
    }

    /// Whether latency traffic was sent to the peer recently.
    #[inline]
    pub(crate) fn has_latency_traffic(&self, now: Instant) -> bool {
        now.0 < self.latency_traffic_until.load(Relaxed)
    }
}

#[inline]
fn load_f32(cell: &AtomicU32) -> f64 {
    f32::from_bits(cell.load(Relaxed)).into()
}
