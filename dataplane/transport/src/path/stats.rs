//! A path's figures: written by its worker, which never waits, and read by anyone.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hdrhistogram::Histogram;

use crate::Instant;
use crate::association::Association;

/// The range of round-trip times that is told apart, in nanoseconds. At two digits it takes 11 KB.
const RTT_RANGE: (u64, u64) = (64, 10_000_000_000);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathState {
    Up,
    Down,
}

/// What a path counts. Bytes are those of UDP payload.
#[derive(Clone, Copy, Debug)]
pub enum Count {
    SentBytes,
    /// And found authentic.
    ReceivedBytes,
    AckedBytes,
    LostBytes,
    /// Packets on this path with bytes that had been sent before, on any path.
    Retransmits,
    RoundTrips,
    RoundTripNanos,
    /// Time in which data waited for the window, the pace or the rail.
    NetworkNanos,
    /// Time in which data waited only for the worker's next turn.
    CpuNanos,
}

const COUNTS: usize = Count::CpuNanos as usize + 1;

/// Every [`Count`] at one time, or what they grew by between two.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts([u64; COUNTS]);

impl std::ops::Index<Count> for Counts {
    type Output = u64;

    fn index(&self, count: Count) -> &u64 {
        &self.0[count as usize]
    }
}

impl std::ops::Sub for Counts {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self(std::array::from_fn(|place| self.0[place].wrapping_sub(earlier.0[place])))
    }
}

impl std::ops::Add for Counts {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        Self(std::array::from_fn(|place| self.0[place].wrapping_add(more.0[place])))
    }
}

pub struct PathStats {
    pub(super) up: AtomicBool,
    counts: [AtomicU64; COUNTS],
    packet_size: AtomicU64,
    window: AtomicU64,
    /// Zero until the path uses keys.
    key_expiry: AtomicU64,
    /// The largest that both rails take.
    pub max_packet_size: usize,
    rtts: Mutex<Histogram<u32>>,
    /// In nanoseconds, of the last that were taken.
    last_median: AtomicU64,
    association: Arc<Association>,
}

impl PathStats {
    pub(crate) fn new(association: Arc<Association>, max_packet_size: usize) -> Self {
        #[expect(clippy::expect_used, reason = "the bounds are constants")]
        let rtts = Histogram::new_with_bounds(RTT_RANGE.0, RTT_RANGE.1, 2).expect("valid bounds");
        let (up, counts, packet_size, window, key_expiry, last_median) = Default::default();
        Self {
            up,
            counts,
            packet_size,
            window,
            key_expiry,
            max_packet_size,
            rtts: rtts.into(),
            last_median,
            association,
        }
    }

    pub fn state(&self) -> PathState {
        if self.up.load(Relaxed) { PathState::Up } else { PathState::Down }
    }

    pub fn counts(&self) -> Counts {
        Counts(self.counts.each_ref().map(|count| count.load(Relaxed)))
    }

    /// Bytes of UDP payload in a full packet, as found by probing; zero before the path is up.
    pub fn packet_size(&self) -> usize {
        self.packet_size.load(Relaxed) as usize
    }

    /// Bytes that may be in flight; zero where the kernel decides that.
    pub fn window(&self) -> usize {
        self.window.load(Relaxed) as usize
    }

    /// When the keys in use must end.
    pub(crate) fn key_expiry(&self) -> Option<Instant> {
        Some(self.key_expiry.load(Relaxed)).filter(|&nanos| nanos > 0).map(Instant)
    }

    pub(super) fn set_key_expiry(&self, at: Instant) {
        self.key_expiry.store(at.0, Relaxed);
    }

    /// Some channel to the peer has bytes that its reader has no room for.
    pub fn lacks_credit(&self) -> bool {
        self.association.lacks_credit()
    }

    /// The round-trip times since they were last taken: nanoseconds in rising order, each with how
    /// often it came.
    pub fn rtts(&self) -> Vec<(u64, u64)> {
        listed(&self.lock_rtts())
    }

    pub fn take_rtts(&self) -> Vec<(u64, u64)> {
        let mut rtts = self.lock_rtts();
        let taken = listed(&rtts);
        self.last_median.store(self.median(&rtts), Relaxed);
        rtts.reset();
        taken
    }

    /// Of the latest that there are; zero before the first.
    pub fn median_rtt(&self) -> Duration {
        Duration::from_nanos(self.median(&self.lock_rtts()))
    }

    fn median(&self, rtts: &Histogram<u32>) -> u64 {
        if rtts.is_empty() { self.last_median.load(Relaxed) } else { rtts.value_at_quantile(0.5) }
    }

    fn lock_rtts(&self) -> MutexGuard<'_, Histogram<u32>> {
        self.rtts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The worker is the only writer, so this needs no atomic instruction.
    #[inline]
    pub(super) fn add(&self, count: Count, amount: usize) {
        let count = &self.counts[count as usize];
        count.store(count.load(Relaxed).wrapping_add(amount as u64), Relaxed);
    }

    #[inline]
    pub(super) fn set_sizes(&self, packet: usize, window: usize) {
        self.packet_size.store(packet as u64, Relaxed);
        self.window.store(window as u64, Relaxed);
    }

    /// The histogram misses the sample while someone reads.
    #[inline]
    pub(super) fn record_rtt(&self, rtt: Duration) {
        self.add(Count::RoundTrips, 1);
        self.add(Count::RoundTripNanos, rtt.as_nanos() as usize);
        if let Ok(mut rtts) = self.rtts.try_lock() {
            rtts.saturating_record(rtt.as_nanos() as u64);
        }
    }
}

fn listed(rtts: &Histogram<u32>) -> Vec<(u64, u64)> {
    rtts.iter_recorded().map(|bin| (bin.value_iterated_to(), bin.count_at_value().into())).collect()
}
