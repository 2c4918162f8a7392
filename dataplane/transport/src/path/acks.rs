//! Which of the peer's packets to acknowledge, and when.

use std::ops::Range;
use std::time::Duration;

use arrayvec::ArrayVec;
use senic_wire::limits::MAX_ACK_RANGES;
use senic_wire::{Ack, PacketNumber, Writer};

use crate::Instant;

/// How long an acknowledgement waits for more packets to cover, or for data to travel with.
pub(super) const ACK_DELAY: Duration = Duration::from_micros(100);

/// An acknowledgement is sent without delay once this many packets wait for one. The number is high
/// because an acknowledgement costs as much CPU time as a data packet.
const ACK_THRESHOLD: u32 = 16;

/// A stream is sustained once this many acknowledgements in a row have each covered
/// [`ACK_THRESHOLD`] packets. The sender's window has then had time to grow, and the threshold is
/// [`SUSTAINED_ACK_THRESHOLD`]: two offloaded bursts at an MTU of 1,500.
const SUSTAINED_AFTER: u8 = 16;
const SUSTAINED_ACK_THRESHOLD: u32 = 80;

/// How many acknowledgements list a range before it is forgotten. If all of them are lost, the peer
/// resends the range's packets needlessly.
const RANGE_REPEATS: u8 = 4;

/// How far back an acknowledgement reaches, in packet numbers. The wire format allows twice this.
const MAX_ACK_DISTANCE: u64 = 1 << 31;

/// How soon a received packet must be acknowledged.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum AckUrgency {
    /// The packet held only an acknowledgement, and elicits none.
    None,
    /// The packet held channel frames: acknowledge it within [`ACK_DELAY`].
    Soon,
    /// The packet held a probe: acknowledge it without delay.
    Now,
}

/// The packet numbers that a path has received, and the timer for acknowledging them.
pub(super) struct AckTracker {
    /// The received packet numbers, oldest first. No two ranges touch or overlap.
    ranges: ArrayVec<Range<PacketNumber>, MAX_ACK_RANGES>,
    /// How many acknowledgements have listed each of `ranges` since that range last grew.
    repeats: ArrayVec<u8, MAX_ACK_RANGES>,
    /// When the highest-numbered packet arrived. An acknowledgement reports the delay since then.
    newest_at: Instant,
    /// How many ack-eliciting packets have arrived since the last acknowledgement.
    unacked: u32,
    /// How many acknowledgements in a row have each covered [`ACK_THRESHOLD`] packets or more.
    full_acks: u8,
    /// How many packets have arrived with the ECN "congestion experienced" mark. The count wraps.
    ecn_marks: u32,
    /// When an acknowledgement must be sent; [`Instant::NEVER`] if no packet waits for one.
    pub(super) due: Instant,
}

impl AckTracker {
    pub(super) fn new() -> Self {
        Self {
            ranges: ArrayVec::new(),
            repeats: ArrayVec::new(),
            newest_at: Instant(0),
            unacked: 0,
            full_acks: 0,
            ecn_marks: 0,
            due: Instant::NEVER,
        }
    }

    /// Records a received packet, whose `number` must not have been recorded before. `marked` is
    /// the ECN "congestion experienced" mark.
    #[inline]
    pub(super) fn record(
        &mut self,
        now: Instant,
        number: PacketNumber,
        urgency: AckUrgency,
        marked: bool,
    ) {
        let after = PacketNumber(number.0 + 1);
        let in_order = match (self.ranges.last_mut(), self.repeats.last_mut()) {
            (Some(newest), Some(repeats)) if newest.end == number => {
                (newest.end, *repeats, self.newest_at) = (after, 0, now);
                true
            }
            _ => {
                self.insert(now, number..after);
                false
            }
        };
        self.ecn_marks = self.ecn_marks.wrapping_add(marked.into());
        if urgency != AckUrgency::None {
            self.unacked = self.unacked.saturating_add(1);
            let is_sustained = self.full_acks >= SUSTAINED_AFTER;
            let threshold = if is_sustained { SUSTAINED_ACK_THRESHOLD } else { ACK_THRESHOLD };
            let immediate = urgency == AckUrgency::Now || !in_order || self.unacked >= threshold;
            self.due = self.due.min(if immediate { now } else { now + ACK_DELAY });
        }
    }

    /// Adds a range and merges it with those that it touches. A full list loses its oldest range.
    fn insert(&mut self, now: Instant, mut range: Range<PacketNumber>) {
        if self.ranges.last().is_none_or(|newest| newest.end < range.end) {
            self.newest_at = now;
        }
        let index = self.ranges.partition_point(|older| older.end < range.start);
        while self.ranges.get(index).is_some_and(|touching| touching.start <= range.end) {
            let touching = self.remove(index);
            range = range.start.min(touching.start)..range.end.max(touching.end);
        }
        if self.ranges.is_full() {
            self.remove(0);
        }
        let index = self.ranges.partition_point(|older| older.end < range.start);
        self.ranges.insert(index, range);
        self.repeats.insert(index, 0);
    }

    fn remove(&mut self, index: usize) -> Range<PacketNumber> {
        self.repeats.remove(index);
        self.ranges.remove(index)
    }

    /// The most bytes that [`write`](Self::write) would write now.
    #[inline]
    pub(super) fn len(&self) -> usize {
        if self.unacked == 0 { 0 } else { Ack::len(self.ranges.len()) }
    }

    /// Writes an acknowledgement if any packet waits for one.
    #[inline]
    pub(super) fn write(&mut self, now: Instant, writer: &mut Writer) {
        let Some(newest) = self.ranges.last().filter(|_| self.unacked > 0) else { return };
        let floor = PacketNumber(newest.end.0.saturating_sub(MAX_ACK_DISTANCE));
        while self.ranges.len() > 1
            && (self.ranges[0].end <= floor || self.repeats[0] >= RANGE_REPEATS)
        {
            self.remove(0);
        }
        self.ranges[0].start = self.ranges[0].start.max(floor);
        writer.ack(now - self.newest_at, self.ecn_marks, &self.ranges);
        self.repeats.iter_mut().for_each(|repeats| *repeats = repeats.saturating_add(1));
        self.full_acks =
            if self.unacked >= ACK_THRESHOLD { self.full_acks.saturating_add(1) } else { 0 };
        (self.unacked, self.due) = (0, Instant::NEVER);
    }
}

#[cfg(test)]
mod tests {
    use senic_wire::{Frame, Frames};

    use super::*;

    /// Records the packets, and returns the ranges of the acknowledgement that follows, newest
    /// first.
    fn acknowledge(
        acks: &mut AckTracker,
        numbers: impl IntoIterator<Item = u64>,
    ) -> Vec<(u64, u64)> {
        for number in numbers {
            acks.record(Instant(0), PacketNumber(number), AckUrgency::Soon, false);
        }
        let mut body = [0; 1000];
        acks.write(Instant(0), &mut Writer::new(&mut body));
        let Some(Ok(Frame::Ack(ack))) = Frames::new(&body).next() else { panic!("no ack") };
        ack.ranges().map(|range| (range.start.0, range.end.0)).collect()
    }

    #[test]
    fn a_sustained_stream_gets_fewer_acknowledgements_until_it_thins_out() {
        let (mut acks, mut numbers) = (AckTracker::new(), 1..);
        let mut packets_until_due = |most| {
            let count = (1..=most).find(|_| {
                acks.record(
                    Instant(0),
                    PacketNumber(numbers.next().unwrap()),
                    AckUrgency::Soon,
                    false,
                );
                acks.due == Instant(0)
            });
            acknowledge(&mut acks, []);
            count
        };
        assert_eq!(packets_until_due(100), Some(1));
        (0..SUSTAINED_AFTER).for_each(|_| assert_eq!(packets_until_due(100), Some(ACK_THRESHOLD)));
        assert_eq!(packets_until_due(100), Some(SUSTAINED_ACK_THRESHOLD));
        assert_eq!(packets_until_due(3), None);
        assert_eq!(packets_until_due(100), Some(ACK_THRESHOLD));
    }

    #[test]
    fn late_packets_close_gaps() {
        let mut acks = AckTracker::new();
        assert_eq!(acknowledge(&mut acks, [1, 2, 4, 8]), [(8, 9), (4, 5), (1, 3)]);
        assert_eq!(acknowledge(&mut acks, [3, 7]), [(7, 9), (1, 5)]);
    }

    #[test]
    fn a_gap_is_forgotten_after_its_repeats() {
        let mut acks = AckTracker::new();
        assert_eq!(acknowledge(&mut acks, [1, 3]).len(), 2);
        let lens: Vec<_> = (4..9).map(|number| acknowledge(&mut acks, [number]).len()).collect();
        assert_eq!(lens, [2, 2, 2, 1, 1]);
    }

    #[test]
    fn endless_gaps_and_huge_jumps_keep_the_newest() {
        let mut acks = AckTracker::new();
        let ranges = acknowledge(&mut acks, (0..1000).step_by(2));
        assert_eq!((ranges.len(), ranges[0]), (MAX_ACK_RANGES, (998, 999)));
        assert_eq!(acknowledge(&mut acks, [1 << 40]), [(1 << 40, (1 << 40) + 1)]);
    }
}
