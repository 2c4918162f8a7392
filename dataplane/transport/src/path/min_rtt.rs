//! A path's minimum RTT: its round-trip time without queueing.
//!
//! The estimate is the lowest RTT seen, so it falls at once. It must also be able to rise, as after
//! a change of route. So when the RTT has stayed well above the estimate, the path empties its
//! share of the queue for one round. If the RTT does not fall then, the extra delay was no queue,
//! and the estimate rises. If the RTT does fall, the estimate stays. Otherwise flows that share a
//! bottleneck would take each other's queues for distance, and queue ever more on top.

use std::time::Duration;

use crate::Instant;

/// The shortest time between two checks of whether the minimum RTT has risen.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// The fewest round trips between two checks.
const CHECK_INTERVAL_ROUNDS: u32 = 16;

/// The extra delay counts as a queue if draining removes at least one part in this many of it.
const MIN_DRAIN_DIVISOR: u32 = 16;

/// The estimator of a path's minimum RTT.
pub(super) struct MinRtt {
    /// The estimate; `Duration::MAX` before the first round.
    estimate: Duration,
    /// The lowest RTT since the last check.
    recent_min: Duration,
    /// When the next check is due.
    check_at: Instant,
    /// While the queue is being drained, the RTT of the round before. `None` at all other times.
    rtt_before_drain: Option<Duration>,
}

impl MinRtt {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            estimate: Duration::MAX,
            recent_min: Duration::MAX,
            check_at: now + CHECK_INTERVAL,
            rtt_before_drain: None,
        }
    }

    pub(super) fn get(&self) -> Duration {
        self.estimate
    }

    /// Takes the lowest RTT of the round that has ended. Returns whether the path should drain its
    /// queue in the next round.
    pub(super) fn on_round(&mut self, now: Instant, rtt: Duration) -> bool {
        (self.estimate, self.recent_min) = (self.estimate.min(rtt), self.recent_min.min(rtt));
        match self.rtt_before_drain.take() {
            None if now < self.check_at => return false,
            None if self.recent_min > self.estimate + self.estimate / 8 => {
                self.rtt_before_drain = Some(rtt);
                return true;
            }
            Some(rtt_before_drain)
                if rtt_before_drain.saturating_sub(rtt)
                    < (rtt_before_drain - self.estimate) / MIN_DRAIN_DIVISOR =>
            {
                self.estimate = self.recent_min;
            }
            _ => {}
        }
        (self.recent_min, self.check_at) =
            (Duration::MAX, now + CHECK_INTERVAL.max(CHECK_INTERVAL_ROUNDS * rtt));
        false
    }
}
