//! A path's round-trip time without queues.
//!
//! It is the least ever seen, so it falls at once. For it to rise, as after a change of route, the
//! path now and then empties its share of the queue for one round. If the round-trip time does not
//! fall then, that was no queue. If it does, the base stays, or flows that share a bottleneck
//! would take each other's queues for distance and pile ever more on top.

use std::time::Duration;

use crate::Instant;

/// The time between checks: this, and at least so many round trips.
const PERIOD: Duration = Duration::from_millis(500);
const PERIOD_ROUNDS: u32 = 16;

/// Emptying our share must take this fraction off the apparent queue, for it to be one.
const LEAST_EFFECT: u32 = 16;

pub(super) struct MinRtt {
    base: Duration,
    /// Since the last check.
    least: Duration,
    check_at: Instant,
    /// During a check: the round-trip time before it.
    before: Option<Duration>,
}

impl MinRtt {
    pub(super) fn new(now: Instant) -> Self {
        Self { base: Duration::MAX, least: Duration::MAX, check_at: now + PERIOD, before: None }
    }

    pub(super) fn get(&self) -> Duration {
        self.base
    }

    /// Takes a round's least round-trip time. Returns whether to empty the queue in the next.
    pub(super) fn on_round(&mut self, now: Instant, rtt: Duration) -> bool {
        (self.base, self.least) = (self.base.min(rtt), self.least.min(rtt));
        match self.before.take() {
            None if now < self.check_at => return false,
            None if self.least > self.base + self.base / 8 => {
                self.before = Some(rtt);
                return true;
            }
            Some(before) if before.saturating_sub(rtt) < (before - self.base) / LEAST_EFFECT => {
                self.base = self.least;
            }
            _ => {}
        }
        (self.least, self.check_at) = (Duration::MAX, now + PERIOD.max(PERIOD_ROUNDS * rtt));
        false
    }
}
