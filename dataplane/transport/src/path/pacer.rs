//! Spreads a window over its round trip, in bursts that are large enough to be cheap.

use std::time::Duration;

use crate::Instant;

/// The pace over the window's own rate, so that the window is what limits a steady flow.
const HEADROOM: f64 = 1.25;

/// A burst lasts this long at the path's rate, which covers a late wake-up.
const BURST_NANOS: f64 = 250e3;

const LEAST_BURST_PACKETS: usize = 16;

/// A token bucket, in bytes.
pub(super) struct Pacer {
    tokens: f64,
    burst: f64,
    bytes_per_nano: f64,
    updated: Instant,
}

impl Pacer {
    pub(super) fn new() -> Self {
        Self { tokens: f64::MAX, burst: 0.0, bytes_per_nano: 1.0, updated: Instant(0) }
    }

    /// Returns the bytes that may be sent now.
    #[inline]
    pub(super) fn refill(
        &mut self,
        now: Instant,
        window: usize,
        rtt: Duration,
        packet: usize,
    ) -> usize {
        self.bytes_per_nano = HEADROOM * window as f64 / (rtt.as_nanos() as u64).max(1) as f64;
        self.burst = (self.bytes_per_nano * BURST_NANOS).max((LEAST_BURST_PACKETS * packet) as f64);
        let earned = self.bytes_per_nano * now.0.saturating_sub(self.updated.0) as f64;
        (self.tokens, self.updated) = ((self.tokens + earned).min(self.burst), now);
        self.tokens as usize
    }

    #[inline]
    pub(super) fn spend(&mut self, bytes: usize) {
        self.tokens -= bytes as f64;
    }

    /// When half a burst will be allowed.
    pub(super) fn resume_time(&self) -> Instant {
        let nanos = (self.burst / 2.0 - self.tokens) / self.bytes_per_nano;
        self.updated + Duration::from_nanos((nanos as u64).max(1))
    }
}
