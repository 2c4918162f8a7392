//! Paces the handshakes to peers that are not connected, so that their cost does not grow with the
//! number of nodes that are switched off. Slow retries delay nobody who starts later, because a node
//! that starts makes its own handshakes.

use std::time::Duration;

use rand::{Rng, RngExt};

use crate::Instant;

/// With up to this many absent peers, no handshake waits.
const UNPACED: u32 = 200;

/// First handshakes are spread over this time for each absent peer beyond [`UNPACED`]. It is about
/// twice the work of starting one, which leaves the control thread time for requests.
const FIRST_SPREAD: Duration = Duration::from_micros(100);

/// Retries are spread over this time for each absent peer beyond [`UNPACED`]. The mean wait is half
/// of the spread, so the node retries about 100 handshakes a second in all.
const RETRY_SPREAD: Duration = Duration::from_millis(20);

/// Retries start at multiples of this time, so that one wake-up of the threads serves many of them.
const RETRY_TICK_NS: u64 = 1_000_000_000;

/// How many configured peers have no connection.
#[derive(Default)]
pub(super) struct AbsentPeers(u32);

impl AbsentPeers {
    /// Records that a peer which `was_absent` now `is_absent`, or is not.
    pub(super) fn update(&mut self, was_absent: bool, is_absent: bool) {
        self.0 = self.0 + u32::from(is_absent) - u32::from(was_absent);
    }

    /// Draws the time of the next handshake to an absent peer. A retry follows an unanswered one.
    pub(super) fn start_at(
        &self,
        now: Instant,
        is_retry: bool,
        rng: &mut (impl Rng + ?Sized),
    ) -> Instant {
        let mut draw = |spread: Duration| now + rng.random_range(Duration::ZERO..spread);
        match self.0.saturating_sub(UNPACED) {
            0 => now,
            paced if is_retry => {
                Instant(draw(RETRY_SPREAD * paced).0.next_multiple_of(RETRY_TICK_NS))
            }
            paced => draw(FIRST_SPREAD * paced),
        }
    }
}
