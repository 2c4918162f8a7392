//! The clock that all of an engine's threads read.

use senic_transport::Instant;

/// Counts from the engine's start. Copies give the same time.
#[derive(Clone, Copy)]
pub(crate) struct Clock(std::time::Instant);

impl Clock {
    pub(crate) fn start() -> Self {
        Self(std::time::Instant::now())
    }

    #[inline]
    pub(crate) fn now(self) -> Instant {
        Instant(0) + self.0.elapsed()
    }
}
