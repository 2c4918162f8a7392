//! A test load: padding, where no channel has data.

use std::time::Duration;

use crate::Instant;

/// How much of a pause is made up for.
const CATCH_UP: Duration = Duration::from_millis(1);

/// The default has ended.
#[derive(Clone, Copy, Default)]
pub struct Load {
    until: Instant,
    /// Between packets, at least.
    gap: Duration,
    next_at: Instant,
}

impl Load {
    pub fn new(until: Instant, gap: Duration) -> Self {
        Self { until, gap, next_at: Instant(0) }
    }

    /// When its next packet is due.
    #[inline]
    pub(super) fn due(&self, now: Instant) -> Instant {
        if now < self.until { self.next_at } else { Instant::NEVER }
    }

    pub(super) fn on_sent(&mut self, now: Instant) {
        let earliest = Instant(now.0.saturating_sub(CATCH_UP.as_nanos() as u64));
        self.next_at = self.next_at.max(earliest) + self.gap;
    }
}
