//! A path's statistics. The path's worker writes them without ever waiting, and any thread reads
//! them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hdrhistogram::Histogram;

use crate::Instant;
use crate::association::Association;

/// The shortest round-trip time that the histogram tells apart, in nanoseconds.
const MIN_RTT_NANOS: u64 = 64;

/// The longest round-trip time that the histogram tells apart, in nanoseconds. With two significant
/// digits, the histogram takes 11 KB.
const MAX_RTT_NANOS: u64 = 10_000_000_000;

/// A path's state as reported outside its worker. A suspect path still counts as up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathState {
    Up,
    Down,
}

/// The names of a path's counters. Bytes are those of UDP payload.
#[derive(Clone, Copy, Debug)]
pub enum Count {
    SentBytes,
    /// Bytes received in packets that passed authentication.
    ReceivedBytes,
    AckedBytes,
    LostBytes,
    /// Packets on this path with bytes that had been sent before, on any path.
    Retransmits,
    /// The number of RTT samples.
    RoundTrips,
    /// The sum of all RTT samples.
    RoundTripNanos,
    /// Time in which data waited for the congestion window, the pacer or the rail.
    NetworkNanos,
    /// Time in which data waited only for the worker's next turn.
    CpuNanos,
}

const COUNTS: usize = Count::CpuNanos as usize + 1;

/// The value of every [`Count`] at one time, or the difference between two times.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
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
        Self(std::array::from_fn(|index| self.0[index].wrapping_sub(earlier.0[index])))
    }
}

impl std::ops::Add for Counts {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].wrapping_add(more.0[index])))
    }
}

/// One path's state, counters and RTT histogram, shared between its worker and the readers.
pub struct PathStats {
    pub(super) up: AtomicBool,
    /// Indexed by [`Count`].
    counts: [AtomicU64; COUNTS],
    /// The bytes of UDP payload in a full packet.
    packet_size: AtomicU64,
    /// The congestion window, in bytes.
    window: AtomicU64,
    /// The [`Instant`] at which the keys in use expire, in nanoseconds. Zero until the path uses
    /// keys.
    key_expiry: AtomicU64,
    /// The most bytes of UDP payload that the rails at both ends take.
    pub max_packet_size: usize,
    /// The RTT samples since [`take_rtts`](Self::take_rtts) was last called, in nanoseconds.
    rtts: Mutex<Histogram<u32>>,
    /// The median RTT when the histogram was last reset, in nanoseconds. It is reported while the
    /// histogram is empty.
    last_median: AtomicU64,
    association: Arc<Association>,
}

impl PathStats {
    pub(crate) fn new(association: Arc<Association>, max_packet_size: usize) -> Self {
        #[expect(clippy::expect_used, reason = "the bounds are constants")]
        let rtts =
            Histogram::new_with_bounds(MIN_RTT_NANOS, MAX_RTT_NANOS, 2).expect("valid bounds");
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

    /// The congestion window in bytes; zero where the kernel controls congestion.
    pub fn window(&self) -> usize {
        self.window.load(Relaxed) as usize
    }

    /// When the keys in use expire; `None` until the path uses keys.
    pub(crate) fn key_expiry(&self) -> Option<Instant> {
        Some(self.key_expiry.load(Relaxed)).filter(|&nanos| nanos > 0).map(Instant)
    }

    pub(super) fn set_key_expiry(&self, at: Instant) {
        self.key_expiry.store(at.0, Relaxed);
    }

    /// Whether some channel to the peer has bytes that its reader has no room for.
    pub fn lacks_credit(&self) -> bool {
        self.association.lacks_credit()
    }

    /// The RTT samples since [`take_rtts`](Self::take_rtts) was last called, as pairs of
    /// nanoseconds and number of samples, shortest first.
    pub fn rtts(&self) -> Vec<(u64, u64)> {
        buckets(&self.lock_rtts())
    }

    /// Returns what [`rtts`](Self::rtts) does, and resets the histogram.
    pub fn take_rtts(&self) -> Vec<(u64, u64)> {
        let mut rtts = self.lock_rtts();
        let taken = buckets(&rtts);
        self.last_median.store(self.median(&rtts), Relaxed);
        rtts.reset();
        taken
    }

    /// The median of the samples in the histogram, or the previous median if it is empty. Zero
    /// before the first sample.
    pub fn median_rtt(&self) -> Duration {
        Duration::from_nanos(self.median(&self.lock_rtts()))
    }

    fn median(&self, rtts: &Histogram<u32>) -> u64 {
        if rtts.is_empty() { self.last_median.load(Relaxed) } else { rtts.value_at_quantile(0.5) }
    }

    fn lock_rtts(&self) -> MutexGuard<'_, Histogram<u32>> {
        self.rtts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds to a counter. The worker is the only writer, so this needs no atomic read-modify-write.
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

    /// Counts an RTT sample. The histogram misses the sample if a reader holds its lock.
    #[inline]
    pub(super) fn record_rtt(&self, rtt: Duration) {
        self.add(Count::RoundTrips, 1);
        self.add(Count::RoundTripNanos, rtt.as_nanos() as usize);
        if let Ok(mut rtts) = self.rtts.try_lock() {
            rtts.saturating_record(rtt.as_nanos() as u64);
        }
    }
}

/// The histogram's non-empty buckets, as pairs of nanoseconds and number of samples.
fn buckets(rtts: &Histogram<u32>) -> Vec<(u64, u64)> {
    rtts.iter_recorded().map(|bin| (bin.value_iterated_to(), bin.count_at_value().into())).collect()
}
