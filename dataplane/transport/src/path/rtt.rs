//! A path's round-trip time, smoothed as in RFC 6298, and the timeouts that follow from it.

use std::time::Duration;

use super::acks::ACK_DELAY;

/// Allowance for jitter on the steadiest path: about what waking a sleeping peer can take.
const LEAST_JITTER: Duration = Duration::from_micros(300);

/// In nanoseconds, since `Duration`'s division is slow. Zero before the first sample.
#[derive(Default)]
pub(super) struct Rtt {
    latest: u64,
    smoothed: u64,
    deviation: u64,
}

impl Rtt {
    /// An `idle` path has few samples, and none of the queue that older ones saw.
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

    /// A packet that a later one has overtaken is lost when it is this old.
    #[inline]
    pub(super) fn loss_delay(&self) -> Duration {
        Duration::from_nanos(self.smoothed.max(self.latest) * 9 / 8)
    }

    /// A path that has acknowledged nothing for this long is suspect.
    #[inline]
    pub(super) fn probe_timeout(&self) -> Duration {
        self.smoothed() + Duration::from_nanos(4 * self.deviation).max(LEAST_JITTER) + ACK_DELAY
    }
}
