//! The test load of `senicctl perf`: padding packets that fill what the channels leave of a path.

use std::time::Duration;

use crate::Instant;

/// After a pause, the load makes up for at most this much of the time that it missed.
const MAX_CATCH_UP: Duration = Duration::from_millis(1);

/// The schedule of a path's padding packets. The default value sends none.
#[derive(Clone, Copy, Default)]
pub struct Load {
    /// When the load ends.
    until: Instant,
    /// The interval between packets, which sets the highest rate.
    gap: Duration,
    /// When the next packet is due.
    next_at: Instant,
}

impl Load {
    pub fn new(until: Instant, gap: Duration) -> Self {
        Self { until, gap, next_at: Instant(0) }
    }

    /// When the next packet is due, or [`Instant::NEVER`] if the load has ended.
    #[inline]
    pub(super) fn due(&self, now: Instant) -> Instant {
        if now < self.until { self.next_at } else { Instant::NEVER }
    }

    pub(super) fn on_sent(&mut self, now: Instant) {
        let earliest = Instant(now.0.saturating_sub(MAX_CATCH_UP.as_nanos() as u64));
        self.next_at = self.next_at.max(earliest) + self.gap;
    }
}
