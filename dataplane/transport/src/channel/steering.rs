//! Which paths may take a channel's next bytes.
//!
//! By default any path with room may, unless faster ones would deliver all that waits before it
//! delivered anything. So a small message takes the fastest path, and a slow rail never holds up
//! the end of a large one. Whatever the rule, it lets at least one working path send.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64};
use std::time::Duration;

use senic_wire::ChannelParams;
use senic_wire::limits::MAX_RAILS;

use crate::Group;
use crate::metrics::{PathIndex, PathMetrics};
use crate::wakeups::members;

/// The group of a channel that names none, or one that this node lacks.
const DEFAULT_GROUP: &str = "default";

/// A path counts as fastest if it is slower by no more than this share and these seconds. For
/// bulk that spans any difference in queues, so that equal rails do not take turns.
const LATENCY_TIE: (f64, f64) = (0.125, 10e-6);
const BULK_TIE: (f64, f64) = (0.25, 1e-3);

/// How soon a path that was passed over looks again, at the least.
const SOON: Duration = Duration::from_micros(100);

/// How soon a path outside the group looks whether the group still has one.
const SELDOM: Duration = Duration::from_millis(20);

/// Bytes by which the heaviest rail may be ahead of its share: two batches.
const WEIGHT_SLACK: u64 = 128 << 10;

pub(crate) struct Steering {
    pub(crate) params: ChannelParams,
    /// By bit.
    rails: AtomicU16,
    weights: OnceLock<Box<[Weight; MAX_RAILS]>>,
}

/// Rails keep their costs level, so they send in the inverse ratio of their prices.
#[derive(Default)]
struct Weight {
    /// For each byte. The heaviest rail's is [`UNIT_PRICE`].
    price: AtomicU64,
    cost: AtomicU64,
}

const UNIT_PRICE: u64 = 256;

/// What a path may send of a channel.
#[derive(Clone, Copy)]
pub(crate) struct SendQuota {
    /// Of bytes that it has not sent before.
    pub(super) bytes: usize,
    /// The first of those bytes' copies, or the second.
    pub(super) copy: usize,
    pub(super) resends: bool,
}

const ALL: SendQuota = SendQuota { bytes: usize::MAX, copy: 0, resends: true };

impl Steering {
    pub(crate) fn new(params: ChannelParams, groups: &[Group]) -> Self {
        let steering = Self { params, rails: u16::MAX.into(), weights: OnceLock::new() };
        steering.regroup(groups);
        steering
    }

    /// Workers may go on meanwhile: any mixture of old and new lets some path send.
    pub(crate) fn regroup(&self, groups: &[Group]) {
        let find = |name: &str| groups.iter().find(|group| group.name.as_str() == name);
        let group = self.params.group.and_then(|name| find(name.as_str())).or(find(DEFAULT_GROUP));
        let members = |group: &Group| group.rails.iter().fold(0, |set, rail| set | 1 << rail.0);
        self.rails.store(group.map_or(u16::MAX, members), Relaxed);

        let mut prices = [0; MAX_RAILS];
        if let Some(Group { rails, weights: Some(given), .. }) =
            group.filter(|_| !self.params.latency)
        {
            let heaviest = u64::from(*given.iter().max().unwrap_or(&1));
            for (rail, &weight) in rails.iter().zip(given) {
                prices[rail.0] = UNIT_PRICE * heaviest / u64::from(weight.max(1));
            }
            self.weights.get_or_init(Box::default);
        }
        for (weight, price) in self.weights.get().into_iter().flat_map(|all| all.iter()).zip(prices)
        {
            weight.price.store(price, Relaxed);
        }
    }

    /// New bytes may be sendable although older ones of this channel or another have to wait.
    #[inline]
    pub(crate) fn is_eager(&self) -> bool {
        self.params.latency || self.params.redundant
    }

    #[inline]
    pub(super) fn makes_copies(&self, metrics: &PathMetrics) -> bool {
        self.params.redundant && self.paths(metrics).count_ones() > 1
    }

    pub(crate) fn admits(&self, metrics: &PathMetrics, PathIndex(path): PathIndex) -> bool {
        self.paths(metrics) >> path & 1 != 0
    }

    /// The group's paths that are not down; if there is none, any that are not.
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

    /// Or else how long the path should wait. `backlog` is the bytes that wait for a first copy.
    #[inline]
    pub(super) fn quota(
        &self,
        metrics: &PathMetrics,
        PathIndex(path): PathIndex,
        packet: usize,
        backlog: usize,
    ) -> Result<SendQuota, Duration> {
        let (paths, own) = (self.paths(metrics), 1 << path);
        let rivals = paths & !own & !metrics.suspect();
        if paths & own == 0 {
            Err(SELDOM)
        } else if self.params.redundant {
            // A suspect path keeps its place, so the other copy goes on without a hitch.
            Ok(SendQuota { copy: (paths & (own - 1)).count_ones() as usize % 2, ..ALL })
        } else if rivals == 0 {
            Ok(ALL)
        } else if let Some(weights) =
            self.weights.get().filter(|all| all[metrics.rail(path)].price.load(Relaxed) > 0)
        {
            by_weight(weights, metrics, path, rivals)
        } else {
            self.by_speed(metrics, path, rivals, packet, backlog)
        }
    }

    fn by_speed(
        &self,
        metrics: &PathMetrics,
        path: usize,
        rivals: u64,
        packet: usize,
        backlog: usize,
    ) -> Result<SendQuota, Duration> {
        let (share, seconds) = if self.params.latency { LATENCY_TIE } else { BULK_TIE };
        let delay = metrics.delay(path);
        let faster =
            members(rivals).filter(|&rival| metrics.delay(rival) * (1.0 + share) + seconds < delay);
        let Some(least) = faster.clone().map(|rival| metrics.delay(rival)).reduce(f64::min) else {
            return Ok(ALL);
        };
        let their_rate: f64 = faster.map(|rival| metrics.rate(rival)).sum();
        let spare_time = backlog as f64 / their_rate.max(1.0) - (delay - least);
        match (spare_time * metrics.rate(path)) as usize {
            // A resend holds up everything behind it.
            bytes if bytes >= packet => Ok(SendQuota { bytes, resends: false, ..ALL }),
            _ => Err(Duration::from_secs_f64(least / 2.0).max(SOON)),
        }
    }

    /// Call it for what a path has claimed.
    #[inline]
    pub(crate) fn charge(&self, rail: usize, bytes: usize) {
        if let Some(weights) = self.weights.get() {
            weights[rail].cost.fetch_add(bytes as u64 * weights[rail].price.load(Relaxed), Relaxed);
        }
    }
}

fn by_weight(
    weights: &[Weight; MAX_RAILS],
    metrics: &PathMetrics,
    path: usize,
    rivals: u64,
) -> Result<SendQuota, Duration> {
    let (own, slack) = (&weights[metrics.rail(path)], WEIGHT_SLACK * UNIT_PRICE);
    let cost = own.cost.load(Relaxed);
    // Costs wrap around, so they count from this rail's own.
    let leads = members(rivals).map(|rival| {
        weights[metrics.rail(rival)].cost.load(Relaxed).wrapping_sub(cost).cast_signed()
    });
    let (last, first) = leads.fold((0, 0), |(last, first), lead| (lead.min(last), lead.max(first)));
    // A rail that was down does not make up for that.
    let forgiven = first.cast_unsigned().saturating_sub(4 * slack);
    own.cost.fetch_add(forgiven, Relaxed);
    match slack.saturating_sub(last.unsigned_abs()) {
        0 => Err(SOON),
        room => {
            Ok(SendQuota { bytes: room.div_ceil(own.price.load(Relaxed).max(1)) as usize, ..ALL })
        }
    }
}
