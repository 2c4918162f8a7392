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
    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_nanos().try_into().unwrap_or(u64::MAX)))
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

/// A timer for something that is repeated, ever more rarely, until it is answered.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    pub(crate) at: Instant,
    interval: Duration,
    longest: Duration,
}

impl Backoff {
    /// Is due at `at`, then after `first`, and then at doubling intervals up to `longest`.
    pub(crate) fn new(at: Instant, first: Duration, longest: Duration) -> Self {
        Self { at, interval: first, longest }
    }

    /// Whether it is due. If so, it moves on to the next time.
    pub(crate) fn fire(&mut self, now: Instant) -> bool {
        let due = self.at <= now;
        if due {
            self.at = now + self.interval.min(self.longest);
            self.interval = (2 * self.interval).min(self.longest);
        }
        due
    }
}
