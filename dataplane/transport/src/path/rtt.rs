//! A path's round-trip time, smoothed as in RFC 6298, and the timeouts that follow from it.

use std::time::Duration;

use super::acks::ACK_DELAY;

/// The smallest allowance for jitter in the probe timeout: about what waking a sleeping peer can
/// take.
const MIN_JITTER: Duration = Duration::from_micros(300);

/// A path's RTT estimator. The fields are nanoseconds, since `Duration`'s division is slow. All are
/// zero before the first sample.
#[derive(Default)]
pub(super) struct Rtt {
    /// The most recent sample.
    latest: u64,
    /// The moving average of the samples (SRTT).
    smoothed: u64,
    /// The moving average of the samples' distance from `smoothed` (RTTVAR).
    deviation: u64,
}

impl Rtt {
    /// Adds a sample. On an `idle` path a lower sample replaces the average at once, because such a
    /// path has few samples, and the queue that older ones saw is gone.
    #[inline]
    pub(super) fn sample(&mut self, rtt: Duration, idle: bool) {
        self.latest = (rtt.as_nanos() as u64).max(1);
        if self.smoothed == 0 {
            (self.smoothed, self.deviation) = (self.latest, self.latest / 2);
        } else {
            self.deviation = (3 * self.deviation + self.smoothed.abs_diff(self.latest)) / 4;
            self.smoothed = (7 * self.smoothed + self.latest) / 8;
            if idle {
                self.smoothed = self.smoothed.min(self.latest);
            }
        }
    }

    #[inline]
    pub(super) fn smoothed(&self) -> Duration {
        Duration::from_nanos(self.smoothed)
    }

    /// The time threshold for loss: a packet is lost at this age if a later one has been
    /// acknowledged.
    #[inline]
    pub(super) fn loss_delay(&self) -> Duration {
        Duration::from_nanos(self.smoothed.max(self.latest) * 9 / 8)
    }

    /// A path that has acknowledged nothing for this long is suspect.
    #[inline]
    pub(super) fn probe_timeout(&self) -> Duration {
        self.smoothed() + Duration::from_nanos(4 * self.deviation).max(MIN_JITTER) + ACK_DELAY
    }
}
