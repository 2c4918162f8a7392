//! Which paths may take a channel's next bytes.
//!
//! By default any path with room may, unless faster paths would deliver the whole backlog before it
//! delivered anything. So a small message takes the fastest path, and a slow rail never holds up
//! the end of a large one. A rail group, weights or redundancy change the rule, but every rule lets
//! at least one working path send.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64};
use std::time::Duration;

use senic_wire::ChannelParams;
use senic_wire::limits::MAX_RAILS;

use crate::Group;
use crate::metrics::{PathIndex, PathMetrics};
use crate::wakeups::members;

/// The group for a channel that names no group, or names one that this node lacks.
const DEFAULT_GROUP: &str = "default";

/// A path counts as fastest for a latency channel if its delay exceeds the lowest by no more than
/// this share of it, plus [`LATENCY_TOLERANCE_SECONDS`].
const LATENCY_TOLERANCE_SHARE: f64 = 0.125;
const LATENCY_TOLERANCE_SECONDS: f64 = 10e-6;

/// A path counts as fastest for a bulk channel if its delay exceeds the lowest by no more than this
/// share of it, plus [`BULK_TOLERANCE_SECONDS`]. That spans any difference in queues, so that equal
/// rails send at the same time and not alternately.
const BULK_TOLERANCE_SHARE: f64 = 0.25;
const BULK_TOLERANCE_SECONDS: f64 = 1e-3;

/// The shortest wait before a path that was skipped asks again.
const MIN_RETRY: Duration = Duration::from_micros(100);

/// How long a path outside the channel's group waits before it checks again whether the group still
/// has a working path.
const OUTSIDE_GROUP_RETRY: Duration = Duration::from_millis(20);

/// How many bytes the rail with the highest weight may be ahead of its share: two 64 KiB bursts.
const WEIGHT_SLACK: u64 = 128 << 10;

/// One channel's rules for choosing paths.
pub(crate) struct Steering {
    pub(crate) params: ChannelParams,
    /// Bit n is set if rail n is in the channel's group. All bits are set if there is no group.
    rails: AtomicU16,
    /// The state of weighted sharing, indexed by rail. It is allocated when the channel's group
    /// first has weights.
    weights: OnceLock<Box<[RailShare; MAX_RAILS]>>,
}

/// One rail's state in weighted fair queueing. The rails keep their virtual times level, so they
/// send in the inverse ratio of their costs per byte.
#[derive(Default)]
struct RailShare {
    /// How far each byte advances `virtual_time`. It is [`UNIT_COST`] for the rail with the highest
    /// weight, and zero if no weight applies to the rail.
    cost_per_byte: AtomicU64,
    /// The total cost of the bytes that the rail has claimed. It wraps.
    virtual_time: AtomicU64,
}

/// The cost of a byte on the rail with the highest weight. It is above 1 so that ratios of weights
/// keep their precision as integers.
const UNIT_COST: u64 = 256;

/// What a path may send of a channel.
#[derive(Clone, Copy)]
pub(crate) struct SendQuota {
    /// The most new bytes that the path may claim. Resends do not count.
    pub(super) bytes: usize,
    /// Which copy of the bytes the path sends: 0, or 1 for a redundant channel's second copy.
    pub(super) copy: usize,
    /// Whether the path may take resends.
    pub(super) resends: bool,
}

/// A quota with no restriction.
const UNLIMITED: SendQuota = SendQuota { bytes: usize::MAX, copy: 0, resends: true };

impl Steering {
    pub(crate) fn new(params: ChannelParams, groups: &[Group]) -> Self {
        let steering = Self { params, rails: u16::MAX.into(), weights: OnceLock::new() };
        steering.apply_groups(groups);
        steering
    }

    /// Looks up the channel's group, and applies its rails and weights. Workers may go on sending
    /// meanwhile, because any mixture of old and new values lets some path send.
    pub(crate) fn apply_groups(&self, groups: &[Group]) {
        let find = |name: &str| groups.iter().find(|group| group.name.as_str() == name);
        let group = self.params.group.and_then(|name| find(name.as_str())).or(find(DEFAULT_GROUP));
        let rail_bits = |group: &Group| group.rails.iter().fold(0, |set, rail| set | 1 << rail.0);
        self.rails.store(group.map_or(u16::MAX, rail_bits), Relaxed);

        let mut costs_per_byte = [0; MAX_RAILS];
        if let Some(Group { rails, weights: Some(given), .. }) =
            group.filter(|_| !self.params.latency)
        {
            let max_weight = u64::from(*given.iter().max().unwrap_or(&1));
            for (rail, &weight) in rails.iter().zip(given) {
                costs_per_byte[rail.0] = UNIT_COST * max_weight / u64::from(weight.max(1));
            }
            self.weights.get_or_init(Box::default);
        }
        for (weight, cost_per_byte) in
            self.weights.get().into_iter().flat_map(|all| all.iter()).zip(costs_per_byte)
        {
            weight.cost_per_byte.store(cost_per_byte, Relaxed);
        }
    }

    /// Whether the channel's new bytes may be sendable although older bytes, of this channel or
    /// another, have to wait. Workers must then be told of each write.
    #[inline]
    pub(crate) fn is_eager(&self) -> bool {
        self.params.latency || self.params.redundant
    }

    /// Whether the channel sends each byte twice now: it is redundant, and has more than one path.
    #[inline]
    pub(super) fn makes_copies(&self, metrics: &PathMetrics) -> bool {
        self.params.redundant && self.paths(metrics).count_ones() > 1
    }

    /// Whether the path is among those that the channel may use now.
    pub(crate) fn admits(&self, metrics: &PathMetrics, PathIndex(path): PathIndex) -> bool {
        self.paths(metrics) >> path & 1 != 0
    }

    /// The paths that the channel may use, as a bit for each path index. They are the group's paths
    /// that are not down, or all paths that are not down if the group has none.
    #[inline]
    fn paths(&self, metrics: &PathMetrics) -> u64 {
        let live = metrics.live();
        let rails = self.rails.load(Relaxed);
        if rails == u16::MAX {
            return live;
        }
        let own = members(live).filter(|&path| rails >> metrics.rail(path) & 1 != 0);
        own.map(|path| 1 << path).reduce(|set, path| set | path).unwrap_or(live)
    }

    /// What the path may send, or else how long it should wait before it asks again. `backlog` is
    /// the number of bytes that wait for their first copy to be sent.
    #[inline]
    pub(super) fn quota(
        &self,
        metrics: &PathMetrics,
        PathIndex(path): PathIndex,
        packet_size: usize,
        backlog: usize,
    ) -> Result<SendQuota, Duration> {
        let (paths, own) = (self.paths(metrics), 1 << path);
        let other_paths = paths & !own & !metrics.suspect();
        if paths & own == 0 {
            Err(OUTSIDE_GROUP_RETRY)
        } else if self.params.redundant {
            Ok(SendQuota { copy: copy_of(metrics, paths, path), ..UNLIMITED })
        } else if other_paths == 0 {
            Ok(UNLIMITED)
        } else if let Some(weights) =
            self.weights.get().filter(|all| all[metrics.rail(path)].cost_per_byte.load(Relaxed) > 0)
        {
            quota_by_weight(weights, metrics, path, other_paths)
        } else {
            self.quota_by_speed(metrics, path, other_paths, packet_size, backlog)
        }
    }

    /// The quota without weights. A path that is slower than some of `other_paths` gets only what
    /// it can deliver before those would have delivered the backlog.
    fn quota_by_speed(
        &self,
        metrics: &PathMetrics,
        path: usize,
        other_paths: u64,
        packet_size: usize,
        backlog: usize,
    ) -> Result<SendQuota, Duration> {
        let (share, seconds) = if self.params.latency {
            (LATENCY_TOLERANCE_SHARE, LATENCY_TOLERANCE_SECONDS)
        } else {
            (BULK_TOLERANCE_SHARE, BULK_TOLERANCE_SECONDS)
        };
        let delay = metrics.delay(path);
        let faster = members(other_paths)
            .filter(|&other| metrics.delay(other) * (1.0 + share) + seconds < delay);
        let Some(lowest_delay) = faster.clone().map(|other| metrics.delay(other)).reduce(f64::min)
        else {
            return Ok(UNLIMITED);
        };
        let faster_rate: f64 = faster.map(|other| metrics.rate(other)).sum();
        let time_available = backlog as f64 / faster_rate.max(1.0) - (delay - lowest_delay);
        match (time_available * metrics.rate(path)) as usize {
            // A resend holds up everything behind it, so it is left to the faster paths.
            bytes if bytes >= packet_size => Ok(SendQuota { bytes, resends: false, ..UNLIMITED }),
            _ => Err(Duration::from_secs_f64(lowest_delay / 2.0).max(MIN_RETRY)),
        }
    }

    /// Counts bytes that a path on this rail has claimed against the rail's weighted share.
    #[inline]
    pub(crate) fn charge(&self, rail: usize, bytes: usize) {
        if let Some(weights) = self.weights.get() {
            weights[rail]
                .virtual_time
                .fetch_add(bytes as u64 * weights[rail].cost_per_byte.load(Relaxed), Relaxed);
        }
    }
}

/// Which of a redundant channel's two copies `path` sends. The rails of `paths` take the copies
/// alternately, or the paths themselves do if all are on one rail. A suspect path keeps its position
/// in that order, so the other copy goes on undisturbed.
fn copy_of(metrics: &PathMetrics, paths: u64, path: usize) -> usize {
    let rails = members(paths).fold(0_u64, |rails, path| rails | 1 << metrics.rail(path));
    let (set, own) =
        if rails.count_ones() > 1 { (rails, metrics.rail(path)) } else { (paths, path) };
    (set & ((1 << own) - 1)).count_ones() as usize % 2
}

/// The quota with weights. A path may send until its rail is [`WEIGHT_SLACK`] ahead of the rail
/// that is furthest behind.
fn quota_by_weight(
    weights: &[RailShare; MAX_RAILS],
    metrics: &PathMetrics,
    path: usize,
    other_paths: u64,
) -> Result<SendQuota, Duration> {
    let (own, slack) = (&weights[metrics.rail(path)], WEIGHT_SLACK * UNIT_COST);
    let virtual_time = own.virtual_time.load(Relaxed);
    // Virtual times wrap, so the other rails' are taken relative to this rail's.
    let leads = members(other_paths).map(|other| {
        weights[metrics.rail(other)]
            .virtual_time
            .load(Relaxed)
            .wrapping_sub(virtual_time)
            .cast_signed()
    });
    let (min_lead, max_lead) =
        leads.fold((0, 0), |(min_lead, max_lead), lead| (lead.min(min_lead), lead.max(max_lead)));
    // A rail that is far behind, as after an outage, skips ahead and does not make up for it.
    let skipped = max_lead.cast_unsigned().saturating_sub(4 * slack);
    own.virtual_time.fetch_add(skipped, Relaxed);
    match slack.saturating_sub(min_lead.unsigned_abs()) {
        0 => Err(MIN_RETRY),
        room => Ok(SendQuota {
            bytes: room.div_ceil(own.cost_per_byte.load(Relaxed).max(1)) as usize,
            ..UNLIMITED
        }),
    }
}
