//! The largest packet that a path carries, found by trying, without ICMP (as in RFC 8899).
//!
//! A path starts at the size that all must carry. It tries the most that both rails take, and if
//! that is lost it bisects. When full packets stop arriving while small ones do, it starts over.

use std::time::Duration;

use senic_wire::limits::MIN_PACKET;
use senic_wire::{Ack, PacketNumber};

use super::flight::Lost;
use crate::Instant;

/// A size is too large when this many trials in a row are lost.
const TRIALS: u8 = 3;

/// Round trips that lose packets, with none as large delivered in between, before the size is
/// doubted. A queue that overflows drops the end of one burst, which is one strike.
const STRIKES: u8 = 3;

/// How long a size below the rails' own is kept before that is tried again.
const RETRY: Duration = Duration::from_secs(5);

pub(super) struct MtuDiscovery {
    size: usize,
    ceiling: usize,
    /// The size to try next, and the least that has failed.
    candidate: usize,
    too_large: usize,
    failures: u8,
    trial: Option<PacketNumber>,
    due: Instant,
    strikes: u8,
    struck_at: Instant,
    largest_lost: usize,
}

impl MtuDiscovery {
    pub(super) fn new(ceiling: usize) -> Self {
        Self {
            size: MIN_PACKET,
            ceiling,
            candidate: ceiling,
            too_large: ceiling + 1,
            failures: 0,
            trial: None,
            due: if ceiling > MIN_PACKET { Instant(0) } else { Instant::NEVER },
            strikes: 0,
            struck_at: Instant(0),
            largest_lost: 0,
        }
    }

    #[inline]
    pub(super) fn get(&self) -> usize {
        self.size
    }

    pub(super) fn ceiling(&self) -> usize {
        self.ceiling
    }

    #[inline]
    pub(super) fn wants_mtu_probe(&self, now: Instant) -> bool {
        self.trial.is_none() && self.due <= now
    }

    pub(super) fn next_probe_size(&self) -> usize {
        self.candidate
    }

    /// Without a number, the rail had no room for it.
    pub(super) fn on_probe_sent(&mut self, now: Instant, number: Option<PacketNumber>) {
        (self.trial, self.due) = (number, number.map_or(now + Duration::from_millis(1), |_| now));
    }

    #[inline]
    pub(super) fn on_ack(&mut self, now: Instant, ack: &Ack) {
        let overtaken =
            |trial: &mut _| ack.ranges().next().is_some_and(|newest| newest.end > *trial);
        let Some(trial) = self.trial.take_if(overtaken) else { return };
        if ack.ranges().any(|range| range.contains(&trial)) {
            self.size = self.candidate;
        } else if self.failures + 1 < TRIALS {
            return self.failures += 1;
        } else {
            self.too_large = self.candidate;
        }
        (self.failures, self.candidate) = (0, self.size.midpoint(self.too_large));
        if self.candidate == self.size {
            let due = if self.size == self.ceiling { Instant::NEVER } else { now + RETRY };
            *self = Self { size: self.size, due, ..Self::new(self.ceiling) };
        }
    }

    #[inline]
    pub(super) fn on_delivery(&mut self, largest: usize) {
        if largest >= self.largest_lost {
            (self.strikes, self.largest_lost) = (0, 0);
        }
    }

    #[inline]
    pub(super) fn on_loss(&mut self, now: Instant, lost: &Lost) {
        if (MIN_PACKET + 1..=self.size).contains(&lost.largest) && lost.sent_at >= self.struck_at {
            (self.strikes, self.struck_at) = (self.strikes + 1, now);
            self.largest_lost = self.largest_lost.max(lost.largest);
            if self.strikes == STRIKES {
                *self = Self { candidate: self.size, ..Self::new(self.ceiling) };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FULL: usize = 1472;

    /// The size that is left after full packets were lost. Each pair says when one was sent and
    /// when it was found lost.
    fn size_after(losses: [(u64, u64); 3]) -> usize {
        let mut size = MtuDiscovery { size: FULL, ..MtuDiscovery::new(FULL) };
        for (sent, found) in losses {
            size.on_loss(
                Instant(found),
                &Lost { bytes: FULL, largest: FULL, sent_at: Instant(sent) },
            );
        }
        size.get()
    }

    #[test]
    fn one_lost_burst_keeps_the_size() {
        assert_eq!(size_after([(1, 11), (2, 12), (3, 13)]), FULL);
    }

    #[test]
    fn three_round_trips_of_loss_start_over() {
        assert_eq!(size_after([(1, 11), (11, 21), (21, 31)]), MIN_PACKET);
    }
}
