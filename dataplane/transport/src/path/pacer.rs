//! Paces a congestion window over its round trip, in bursts that are large enough to be cheap.

use std::time::Duration;

use crate::Instant;

/// The pacing rate as a multiple of one window per round trip. It is above 1 so that the window,
/// and not the pacer, limits a steady flow.
const PACING_GAIN: f64 = 1.25;

/// The bucket holds this many nanoseconds' worth of bytes at the pacing rate, which covers a late
/// wake-up.
const BURST_NANOS: f64 = 250e3;

/// The bucket holds at least this many packets, however low the rate.
const MIN_BURST_PACKETS: usize = 16;

/// A token bucket, in bytes.
pub(super) struct Pacer {
    /// The bytes that may be sent now. Negative after latency traffic has been sent ahead of the
    /// pace.
    tokens: f64,
    /// The size of the bucket.
    burst: f64,
    /// The pacing rate.
    bytes_per_nano: f64,
    /// When tokens were last added.
    refilled_at: Instant,
}

impl Pacer {
    pub(super) fn new() -> Self {
        Self { tokens: f64::MAX, burst: 0.0, bytes_per_nano: 1.0, refilled_at: Instant(0) }
    }

    /// Sets the rate from `window` and `rtt`, and adds the tokens earned since the last call.
    /// Returns the bytes that may be sent now.
    #[inline]
    pub(super) fn refill(
        &mut self,
        now: Instant,
        window: usize,
        rtt: Duration,
        packet_size: usize,
    ) -> usize {
        self.bytes_per_nano = PACING_GAIN * window as f64 / (rtt.as_nanos() as u64).max(1) as f64;
        self.burst =
            (self.bytes_per_nano * BURST_NANOS).max((MIN_BURST_PACKETS * packet_size) as f64);
        let earned = self.bytes_per_nano * now.0.saturating_sub(self.refilled_at.0) as f64;
        (self.tokens, self.refilled_at) = ((self.tokens + earned).min(self.burst), now);
        self.tokens as usize
    }

    #[inline]
    pub(super) fn spend(&mut self, bytes: usize) {
        self.tokens -= bytes as f64;
    }

    /// When the bucket will be half full.
    pub(super) fn resume_time(&self) -> Instant {
        let nanos = (self.burst / 2.0 - self.tokens) / self.bytes_per_nano;
        self.refilled_at + Duration::from_nanos((nanos as u64).max(1))
    }
}
