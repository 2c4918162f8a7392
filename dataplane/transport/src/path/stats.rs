//! A path's figures: written by its worker, which never waits, and read by anyone.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use hdrhistogram::Histogram;

/// The range of round-trip times that is told apart, in nanoseconds. At two digits it takes 11 KB.
const RTT_RANGE: (u64, u64) = (64, 10_000_000_000);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathState {
    Up,
    Down,
}

pub struct PathStats {
    pub(super) up: AtomicBool,
    pub(super) tx_bytes: Counter,
    pub(super) rx_bytes: Counter,
    pub(super) retransmits: Counter,
    pub(super) packet_size: Counter,
    rtts: Mutex<Histogram<u32>>,
}

impl PathStats {
    pub(crate) fn new() -> Self {
        #[expect(clippy::expect_used, reason = "the bounds are constants")]
        let rtts = Histogram::new_with_bounds(RTT_RANGE.0, RTT_RANGE.1, 2).expect("valid bounds");
        let [tx_bytes, rx_bytes, retransmits, packet_size] = Default::default();
        Self { up: false.into(), tx_bytes, rx_bytes, retransmits, packet_size, rtts: rtts.into() }
    }

    pub fn state(&self) -> PathState {
        if self.up.load(Relaxed) { PathState::Up } else { PathState::Down }
    }

    /// Bytes of UDP payload sent.
    pub fn tx_bytes(&self) -> u64 {
        self.tx_bytes.get()
    }

    /// Bytes of UDP payload received and found authentic.
    pub fn rx_bytes(&self) -> u64 {
        self.rx_bytes.get()
    }

    /// Packets sent on this path with bytes that had been sent before, on any path.
    pub fn retransmits(&self) -> u64 {
        self.retransmits.get()
    }

    /// Bytes of UDP payload in a full packet, as found by probing; zero before the path is up.
    pub fn packet_size(&self) -> usize {
        self.packet_size.get() as usize
    }

    /// The round-trip times at these quantiles; zero before the first sample.
    pub fn rtt<const N: usize>(&self, quantiles: [f64; N]) -> [Duration; N] {
        let rtts = self.rtts.lock().unwrap_or_else(PoisonError::into_inner);
        let at = |quantile| if rtts.is_empty() { 0 } else { rtts.value_at_quantile(quantile) };
        quantiles.map(at).map(Duration::from_nanos)
    }

    /// Skips the sample while someone reads.
    #[inline]
    pub(super) fn record_rtt(&self, rtt: Duration) {
        if let Ok(mut rtts) = self.rtts.try_lock() {
            rtts.saturating_record(rtt.as_nanos() as u64);
        }
    }
}

/// Has one writer, so adding needs no atomic instruction.
#[derive(Default)]
pub(super) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub(super) fn add(&self, amount: usize) {
        self.0.store(self.get().wrapping_add(amount as u64), Relaxed);
    }

    #[inline]
    pub(super) fn set(&self, value: usize) {
        self.0.store(value as u64, Relaxed);
    }

    #[inline]
    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}
