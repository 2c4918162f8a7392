//! Paces a congestion window over its round trip, in bursts that are large enough to be cheap.

use std::time::Duration;

use crate::Instant;

/// The pacing rate as a multiple of one window per round trip. It is above 1 so that the window,
/// and not the pacer, limits a steady flow.
const PACING_GAIN: f64 = 1.25;

/// The bucket holds this many nanoseconds' worth of bytes at the pacing rate, which covers a late
/// wake-up.
const BURST_NANOS: f64 = 250e3;

/// A path that has waited for tokens may collect this many buckets' worth. Its worker may be late because
/// it is sending on another path, and would otherwise never let this one catch up.
const LATE_BUCKETS: f64 = 2.0;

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
    /// Data waits for tokens.
    is_waited_for: bool,
}

impl Pacer {
    pub(super) fn new() -> Self {
        Self {
            tokens: f64::MAX,
            burst: 0.0,
            bytes_per_nano: 1.0,
            refilled_at: Instant(0),
            is_waited_for: false,
        }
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
        if now != self.refilled_at {
            let buckets = if std::mem::take(&mut self.is_waited_for) { LATE_BUCKETS } else { 1.0 };
            (self.tokens, self.refilled_at) =
                ((self.tokens + earned).min(buckets * self.burst), now);
        }
        self.tokens as usize
    }

    #[inline]
    pub(super) fn spend(&mut self, bytes: usize) {
        self.tokens -= bytes as f64;
    }

    /// Records that data waits for tokens, and returns when the bucket will be half full.
    pub(super) fn wait(&mut self) -> Instant {
        self.is_waited_for = true;
        let nanos = (self.burst / 2.0 - self.tokens) / self.bytes_per_nano;
        self.refilled_at + Duration::from_nanos((nanos as u64).max(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_path_that_has_waited_catches_up_after_a_late_turn() {
        let refill = |pacer: &mut Pacer, millis: u64| {
            pacer.refill(Instant(millis * 1_000_000), 800_000, Duration::from_millis(1), 1000)
        };
        let mut pacer = Pacer::new();
        assert_eq!(refill(&mut pacer, 1), 250_000);
        pacer.spend(250_000);
        pacer.wait();
        assert_eq!([2, 2, 3].map(|millis| refill(&mut pacer, millis)), [500_000, 500_000, 250_000]);
    }
}
