//! Path MTU discovery by probing, without ICMP (as in RFC 8899). All sizes are bytes of UDP
//! payload.
//!
//! A path starts at the size that every network must carry. It probes the largest size that both
//! rails take, and if that is lost it does a binary search. When large packets stop arriving while
//! small ones still do (a black hole), the search starts over.

use std::time::Duration;

use senic_wire::limits::MIN_PACKET;
use senic_wire::{Ack, PacketNumber};

use super::flight::Lost;
use crate::Instant;

/// A size is too large when this many MTU probes of it are lost in a row.
const MAX_PROBES: u8 = 3;

/// The search starts over after this many round trips that lose large packets, with no packet as
/// large delivered in between. A queue that overflows drops the end of one burst, which counts as
/// only one round trip.
const BLACK_HOLE_ROUNDS: u8 = 3;

/// How long a size below the rails' own limit is kept before that limit is probed again.
const RAISE_INTERVAL: Duration = Duration::from_secs(5);

/// The state of one path's MTU search.
pub(super) struct MtuDiscovery {
    /// The packet size in use: the largest that is known to get through.
    size: usize,
    /// The largest size that both rails take.
    max_size: usize,
    /// The size to probe next.
    candidate: usize,
    /// The smallest size that has failed, or `max_size + 1` if none has.
    too_large: usize,
    /// How many probes of `candidate` have been lost in a row.
    lost_probes: u8,
    /// The packet number of the probe that is in flight, if there is one.
    probe: Option<PacketNumber>,
    /// When the next probe may be sent; [`Instant::NEVER`] once `size` has reached `max_size`.
    next_probe_at: Instant,
    /// How many round trips count towards [`BLACK_HOLE_ROUNDS`] so far.
    lossy_rounds: u8,
    /// When `lossy_rounds` last rose. Losses of packets sent before then do not count again.
    lossy_round_at: Instant,
    /// The size of the largest packet lost in those round trips. Delivering one as large clears the
    /// count.
    largest_lost: usize,
}

impl MtuDiscovery {
    pub(super) fn new(max_size: usize) -> Self {
        Self {
            size: MIN_PACKET,
            max_size,
            candidate: max_size,
            too_large: max_size + 1,
            lost_probes: 0,
            probe: None,
            next_probe_at: if max_size > MIN_PACKET { Instant(0) } else { Instant::NEVER },
            lossy_rounds: 0,
            lossy_round_at: Instant(0),
            largest_lost: 0,
        }
    }

    /// The packet size in use.
    #[inline]
    pub(super) fn get(&self) -> usize {
        self.size
    }

    pub(super) fn max_size(&self) -> usize {
        self.max_size
    }

    #[inline]
    pub(super) fn wants_mtu_probe(&self, now: Instant) -> bool {
        self.probe.is_none() && self.next_probe_at <= now
    }

    pub(super) fn next_probe_size(&self) -> usize {
        self.candidate
    }

    /// Records an MTU probe. `number` is `None` if the probe could not be sent, as when the rail
    /// had no room. It is then tried again in a millisecond.
    pub(super) fn on_probe_sent(&mut self, now: Instant, number: Option<PacketNumber>) {
        (self.probe, self.next_probe_at) =
            (number, number.map_or(now + Duration::from_millis(1), |_| now));
    }

    /// Decides whether the probe in flight has arrived, once the peer has acknowledged it or any
    /// later packet.
    #[inline]
    pub(super) fn on_ack(&mut self, now: Instant, ack: &Ack) {
        let is_decided =
            |probe: &mut _| ack.ranges().next().is_some_and(|newest| newest.end > *probe);
        let Some(probe) = self.probe.take_if(is_decided) else { return };
        if ack.ranges().any(|range| range.contains(&probe)) {
            self.size = self.candidate;
        } else if self.lost_probes + 1 < MAX_PROBES {
            return self.lost_probes += 1;
        } else {
            self.too_large = self.candidate;
        }
        (self.lost_probes, self.candidate) = (0, self.size.midpoint(self.too_large));
        if self.candidate == self.size {
            let next_probe_at =
                if self.size == self.max_size { Instant::NEVER } else { now + RAISE_INTERVAL };
            *self = Self { size: self.size, next_probe_at, ..Self::new(self.max_size) };
        }
    }

    /// Records that packets of up to `largest` bytes have been acknowledged.
    #[inline]
    pub(super) fn on_delivery(&mut self, largest: usize) {
        if largest >= self.largest_lost {
            (self.lossy_rounds, self.largest_lost) = (0, 0);
        }
    }

    /// Counts lost packets towards a black hole. On finding one, it falls back to the smallest
    /// size, and probes the previous size first.
    #[inline]
    pub(super) fn on_loss(&mut self, now: Instant, lost: &Lost) {
        if (MIN_PACKET + 1..=self.size).contains(&lost.largest)
            && lost.sent_at >= self.lossy_round_at
        {
            (self.lossy_rounds, self.lossy_round_at) = (self.lossy_rounds + 1, now);
            self.largest_lost = self.largest_lost.max(lost.largest);
            if self.lossy_rounds == BLACK_HOLE_ROUNDS {
                *self = Self { candidate: self.size, ..Self::new(self.max_size) };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FULL: usize = 1472;

    /// The size in use after three full packets were lost. Each pair says when a packet was sent
    /// and when it was found lost.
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
