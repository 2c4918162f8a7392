//! Time as a plain number, so that a simulator can make it up.

use std::ops::{Add, Sub};
use std::time::Duration;

/// Nanoseconds since the node started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(pub u64);

impl Instant {
    /// The deadline of a timer that is not set.
    pub const NEVER: Self = Self(u64::MAX);
}

impl Add<Duration> for Instant {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

impl Sub for Instant {
    type Output = Duration;

    /// Zero if `earlier` is in fact later, as another thread's clock reading may be.
    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// A retry timer with exponential backoff, for something that is repeated until it is answered.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    /// When the timer is due next.
    pub(crate) at: Instant,
    /// The wait that follows the next firing.
    interval: Duration,
    max_interval: Duration,
}

impl Backoff {
    /// Makes a timer that is due at `at`, again `first_interval` later, and then at doubling
    /// intervals of up to `max_interval`.
    pub(crate) fn new(at: Instant, first_interval: Duration, max_interval: Duration) -> Self {
        Self { at, interval: first_interval, max_interval }
    }

    /// Returns whether the timer is due, and if so sets it for the next time.
    pub(crate) fn fire(&mut self, now: Instant) -> bool {
        let due = self.at <= now;
        if due {
            self.at = now + self.interval.min(self.max_interval);
            self.interval = (2 * self.interval).min(self.max_interval);
        }
        due
    }
}
