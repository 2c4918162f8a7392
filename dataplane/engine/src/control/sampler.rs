//! Samples the paths' and the workers' counters once a second, to give recent rates, loads and
//! round-trip percentiles, and keeps each rail's totals.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use senic_transport::{Counts, Instant, PathState, PathStats};
use senic_wire::WorkerId;

use super::interval::{Interval, Reading};
use crate::hand_over::format::{PathKey, RailCounters};
use crate::network::{RailKey, RailPaths};
use crate::runtime::Runtime;

/// The time between two readings of the counters.
const TICK: Duration = Duration::from_secs(1);

/// How many readings are kept. Recent rates and loads thus cover two to three seconds.
const READINGS: usize = 3;

/// How often each path's histogram of round-trip times is taken and reset. The time between two
/// such resets is a slice.
const SLICE: Duration = Duration::from_secs(10);
/// How many finished slices are kept. With the current slice, percentiles cover 30 to 40 s.
const SLICES: usize = 3;

/// A histogram: for each round-trip time in nanoseconds, how often it was measured.
pub(super) type RttHistogram = BTreeMap<u64, u64>;

/// The recent history of the counters. Every queue in here has its oldest element first.
#[derive(Default)]
pub(super) struct Sampler {
    /// The sampled paths, keyed by the address of their [`PathStats`]. The map holds a reference,
    /// so the address cannot be reused while the path is in here.
    paths: HashMap<usize, SampledPath>,
    /// What no longer shows in the counters of each rail's paths.
    retired: HashMap<RailKey, RetiredTotals>,
    /// The totals of the paths that the previous daemon had.
    earlier_paths: HashMap<PathKey, Counts>,
    /// The recent readings of the workers: the time, and each worker's busy nanoseconds so far.
    workers: VecDeque<(Instant, Vec<u64>)>,
    /// The boundaries of the kept slices: when the oldest began, and when each ended.
    slices: VecDeque<Instant>,
    /// When the next reading is due.
    tick_at: Instant,
}

/// The recent history of one path.
struct SampledPath {
    /// The path's live counters. When this is the last reference, the path has been closed.
    stats: Arc<PathStats>,
    rail: RailKey,
    /// The last [`READINGS`] readings of the counters.
    readings: VecDeque<Reading>,
    /// The round-trip times of the last [`SLICES`] slices, as pairs of nanoseconds and a count.
    slices: VecDeque<Vec<(u64, u64)>>,
}

/// The part of a rail's totals that its open paths no longer hold.
#[derive(Default)]
struct RetiredTotals {
    /// The final counters of the paths that have been closed.
    counts: Counts,
    /// The round-trip times of all finished slices, and of closed paths.
    rtts: RttHistogram,
}

impl Sampler {
    /// Starts to sample a path that has come up. A path that is sampled already is left alone.
    pub(super) fn add_path(&mut self, now: Instant, stats: Arc<PathStats>, rail: RailKey) {
        self.paths.entry(key(&stats)).or_insert_with(|| {
            let readings = [Reading::of(now, &stats)].into();
            SampledPath { stats, rail, readings, slices: VecDeque::new() }
        });
    }

    /// Takes a reading and retires the closed paths, if that is due. Returns when the next reading
    /// is due.
    pub(super) fn tick(&mut self, now: Instant, runtime: &Runtime) -> Instant {
        if now < self.tick_at {
            return self.tick_at;
        }
        self.tick_at = now + TICK;
        let busy = runtime.workers.iter().map(|handle| handle.busy_nanos.load(Relaxed));
        push_bounded(&mut self.workers, READINGS, (now, busy.collect()));
        let ends_slice = self.slices.back().is_none_or(|&last| now >= last + SLICE);
        if ends_slice {
            push_bounded(&mut self.slices, SLICES + 1, now);
        }
        self.paths.retain(|_, SampledPath { stats, rail, readings, slices }| {
            push_bounded(readings, READINGS, Reading::of(now, stats));
            let is_closed = Arc::strong_count(stats) == 1;
            if ends_slice || is_closed {
                let (retired, rtts) =
                    (self.retired.entry(rail.clone()).or_default(), stats.take_rtts());
                merge(&mut retired.rtts, &rtts);
                push_bounded(slices, SLICES, rtts);
                if is_closed {
                    retired.counts = retired.counts + stats.counts();
                }
            }
            !is_closed
        });
        self.tick_at
    }

    /// The length of time that [`add_recent_rtts`](Self::add_recent_rtts) covers.
    pub(super) fn percentile_window(&self, now: Instant) -> Duration {
        now - self.slices.front().copied().unwrap_or_default()
    }

    /// Adds the path's round-trip times from the kept slices and the current one to `rtts`.
    pub(super) fn add_recent_rtts(&self, stats: &Arc<PathStats>, rtts: &mut RttHistogram) {
        let slices = self.paths.get(&key(stats)).into_iter().flat_map(|path| &path.slices);
        slices.chain([&stats.rtts()]).for_each(|slice| merge(rtts, slice));
    }

    /// How the path's counters have grown from the oldest kept reading until now.
    pub(super) fn recent_interval(&self, now: Instant, stats: &Arc<PathStats>) -> Interval {
        let readings = self.paths.get(&key(stats)).into_iter().flat_map(|path| &path.readings);
        Interval::between(readings.copied(), Reading::of(now, stats))
    }

    fn paths_of(&self, rail: &RailKey) -> impl Iterator<Item = &Arc<PathStats>> {
        self.paths.values().filter(move |path| path.rail == *rail).map(|path| &path.stats)
    }

    /// The rail's totals since the start, and the recent interval of each of its paths.
    pub(super) fn rail(&self, now: Instant, rail: &RailKey) -> (Counts, Vec<Interval>) {
        (
            self.totals(rail),
            self.paths_of(rail).map(|stats| self.recent_interval(now, stats)).collect(),
        )
    }

    /// The round-trip times of all the rail's paths since the start.
    pub(super) fn all_rtts(&self, rail: &RailKey) -> RttHistogram {
        let mut rtts =
            self.retired.get(rail).map(|retired| retired.rtts.clone()).unwrap_or_default();
        self.paths_of(rail).for_each(|stats| merge(&mut rtts, &stats.rtts()));
        rtts
    }

    /// The path's counters, with those of the previous daemon's path on the same route.
    pub(super) fn path_totals(&self, path: &PathKey, stats: &PathStats) -> Counts {
        self.earlier_paths.get(path).copied().unwrap_or_default() + stats.counts()
    }

    /// The totals of every rail that has had a path.
    pub(super) fn rail_counters(&self) -> Vec<RailCounters> {
        let rails = self.retired.keys().chain(self.paths.values().map(|path| &path.rail));
        let counters = |rail: &RailKey| RailCounters {
            rail: rail.clone(),
            counts: self.totals(rail),
            rtts: self.all_rtts(rail).into_iter().collect(),
        };
        BTreeSet::from_iter(rails).into_iter().map(counters).collect()
    }

    /// Goes on from the previous daemon's totals.
    pub(super) fn inherit(&mut self, rails: Vec<RailCounters>, paths: Vec<(PathKey, Counts)>) {
        for RailCounters { rail, counts, rtts } in rails {
            self.retired.insert(rail, RetiredTotals { counts, rtts: rtts.into_iter().collect() });
        }
        self.earlier_paths.extend(paths);
    }

    /// The share of the last few seconds in which the worker had work, from 0 to 1.
    pub(super) fn load(&self, now: Instant, runtime: &Runtime, WorkerId(worker): WorkerId) -> f64 {
        let Some((since, before)) = self.workers.front() else { return 0.0 };
        let busy = runtime.workers[worker].busy_nanos.load(Relaxed) - before[worker];
        (busy as f64 / (now - *since).as_nanos().max(1) as f64).min(1.0)
    }
}

impl RailPaths for Sampler {
    fn totals(&self, rail: &RailKey) -> Counts {
        let retired_counts =
            self.retired.get(rail).map(|retired| retired.counts).unwrap_or_default();
        self.paths_of(rail).fold(retired_counts, |sum, stats| sum + stats.counts())
    }

    fn has_full_size_path(&self, rail: &RailKey) -> bool {
        // A closed path keeps its last state, so only paths that the transport still holds count.
        let mut open = self.paths_of(rail).filter(|stats| Arc::strong_count(stats) > 1);
        open.any(|stats| {
            stats.state() == PathState::Up && stats.packet_size() == stats.max_packet_size
        })
    }
}

fn key(stats: &Arc<PathStats>) -> usize {
    Arc::as_ptr(stats).addr()
}

/// Appends `newest`, and drops the oldest element if the queue already holds `capacity`.
fn push_bounded<T>(recent: &mut VecDeque<T>, capacity: usize, newest: T) {
    if recent.len() == capacity {
        recent.pop_front();
    }
    recent.push_back(newest);
}

fn merge(rtts: &mut RttHistogram, more: &[(u64, u64)]) {
    more.iter().for_each(|&(time, count)| *rtts.entry(time).or_default() += count);
}
