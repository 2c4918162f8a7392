//! Reads the workers' counters once a second, and so knows what has happened lately.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use senic_transport::{Counts, Instant, PathState, PathStats};
use senic_wire::WorkerId;

use super::interval::{Interval, Reading};
use crate::network::{RailKey, RailPaths};
use crate::runtime::Runtime;

const TICK: Duration = Duration::from_secs(1);

/// Readings that are kept, so that "lately" is two to three seconds.
const READINGS: usize = 3;

/// Round-trip times are put aside this often, and so many of those slices are kept. Percentiles
/// thus cover 30 to 40 s.
const SLICE: Duration = Duration::from_secs(10);
const SLICES: usize = 3;

/// Nanoseconds, and how often each came.
pub(super) type Times = BTreeMap<u64, u64>;

#[derive(Default)]
pub(super) struct Sampler {
    /// By the address of their figures, which stays theirs while they are in here.
    paths: HashMap<usize, Watched>,
    /// What each rail's paths have put aside, or left behind.
    rails: HashMap<RailKey, RetiredTotals>,
    /// Oldest first, as are all below: each worker's busy time.
    workers: VecDeque<(Instant, Vec<u64>)>,
    /// When each slice ended, and the one before the oldest.
    slices: VecDeque<Instant>,
    tick_at: Instant,
}

struct Watched {
    stats: Arc<PathStats>,
    rail: RailKey,
    readings: VecDeque<Reading>,
    slices: VecDeque<Vec<(u64, u64)>>,
}

#[derive(Default)]
struct RetiredTotals {
    counts: Counts,
    times: Times,
}

impl Sampler {
    /// Call it when a path comes up.
    pub(super) fn adopt(&mut self, now: Instant, stats: Arc<PathStats>, rail: RailKey) {
        self.paths.entry(key(&stats)).or_insert_with(|| {
            let readings = [Reading::of(now, &stats)].into();
            Watched { stats, rail, readings, slices: VecDeque::new() }
        });
    }

    /// Returns when it is next due.
    pub(super) fn tick(&mut self, now: Instant, runtime: &Runtime) -> Instant {
        if now < self.tick_at {
            return self.tick_at;
        }
        self.tick_at = now + TICK;
        let busy = runtime.workers.iter().map(|handle| handle.busy_nanos.load(Relaxed));
        keep(&mut self.workers, READINGS, (now, busy.collect()));
        let ends_slice = self.slices.back().is_none_or(|&last| now >= last + SLICE);
        if ends_slice {
            keep(&mut self.slices, SLICES + 1, now);
        }
        self.paths.retain(|_, Watched { stats, rail, readings, slices }| {
            keep(readings, READINGS, Reading::of(now, stats));
            let is_gone = Arc::strong_count(stats) == 1;
            if ends_slice || is_gone {
                let (retired, times) =
                    (self.rails.entry(rail.clone()).or_default(), stats.take_rtts());
                merge(&mut retired.times, &times);
                keep(slices, SLICES, times);
                if is_gone {
                    retired.counts = retired.counts + stats.counts();
                }
            }
            !is_gone
        });
        self.tick_at
    }

    /// The time that [`add_recent_times`](Self::add_recent_times) covers.
    pub(super) fn window(&self, now: Instant) -> Duration {
        now - self.slices.front().copied().unwrap_or_default()
    }

    pub(super) fn add_recent_times(&self, stats: &Arc<PathStats>, times: &mut Times) {
        let slices = self.paths.get(&key(stats)).into_iter().flat_map(|path| &path.slices);
        slices.chain([&stats.rtts()]).for_each(|slice| merge(times, slice));
    }

    pub(super) fn lately(&self, now: Instant, stats: &Arc<PathStats>) -> Interval {
        let readings = self.paths.get(&key(stats)).into_iter().flat_map(|path| &path.readings);
        Interval::between(readings.copied(), Reading::of(now, stats))
    }

    fn paths_of(&self, rail: &RailKey) -> impl Iterator<Item = &Arc<PathStats>> {
        self.paths.values().filter(move |path| path.rail == *rail).map(|path| &path.stats)
    }

    /// Since the start, and path by path lately.
    pub(super) fn rail(&self, now: Instant, rail: &RailKey) -> (Counts, Vec<Interval>) {
        (self.totals(rail), self.paths_of(rail).map(|stats| self.lately(now, stats)).collect())
    }

    /// Since the start.
    pub(super) fn all_times(&self, rail: &RailKey) -> Times {
        let mut times =
            self.rails.get(rail).map(|retired| retired.times.clone()).unwrap_or_default();
        self.paths_of(rail).for_each(|stats| merge(&mut times, &stats.rtts()));
        times
    }

    /// The share of the time in which it has lately had work.
    pub(super) fn load(&self, now: Instant, runtime: &Runtime, WorkerId(worker): WorkerId) -> f64 {
        let Some((since, before)) = self.workers.front() else { return 0.0 };
        let busy = runtime.workers[worker].busy_nanos.load(Relaxed) - before[worker];
        (busy as f64 / (now - *since).as_nanos().max(1) as f64).min(1.0)
    }
}

impl RailPaths for Sampler {
    fn totals(&self, rail: &RailKey) -> Counts {
        let past = self.rails.get(rail).map(|retired| retired.counts).unwrap_or_default();
        self.paths_of(rail).fold(past, |sum, stats| sum + stats.counts())
    }

    fn has_full_path(&self, rail: &RailKey) -> bool {
        // A path that has been closed keeps its last state.
        let mut open = self.paths_of(rail).filter(|stats| Arc::strong_count(stats) > 1);
        open.any(|stats| {
            stats.state() == PathState::Up && stats.packet_size() == stats.max_packet_size
        })
    }
}

fn key(stats: &Arc<PathStats>) -> usize {
    Arc::as_ptr(stats).addr()
}

fn keep<T>(recent: &mut VecDeque<T>, most: usize, newest: T) {
    if recent.len() == most {
        recent.pop_front();
    }
    recent.push_back(newest);
}

fn merge(times: &mut Times, more: &[(u64, u64)]) {
    more.iter().for_each(|&(time, count)| *times.entry(time).or_default() += count);
}
