//! Which of the peer's packets to acknowledge, and when.

use std::ops::Range;
use std::time::Duration;

use arrayvec::ArrayVec;
use senic_wire::limits::MAX_ACK_RANGES;
use senic_wire::{Ack, PacketNumber, Writer};

use crate::Instant;

/// How long an acknowledgement waits for more packets, or for data to travel with.
pub(super) const ACK_DELAY: Duration = Duration::from_micros(100);

/// Packets that are acknowledged at once. An acknowledgement costs as much as a data packet.
const ACK_EVERY: u32 = 16;

/// Acknowledgements that repeat a range. If all are lost, its packets are resent needlessly.
const REPEATS: u8 = 4;

/// How far back an acknowledgement reaches, in packet numbers. Its format allows twice this.
const REACH: u64 = 1 << 31;

/// How much a received packet wants an acknowledgement.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    None,
    Soon,
    Now,
}

pub(super) struct Acks {
    /// Oldest first, and apart from each other.
    ranges: ArrayVec<Range<PacketNumber>, MAX_ACK_RANGES>,
    /// For each range, the acknowledgements that have held it since it last grew.
    repeats: ArrayVec<u8, MAX_ACK_RANGES>,
    newest_at: Instant,
    unacked: u32,
    marks: u32,
    pub(super) due: Instant,
}

impl Acks {
    pub(super) fn new() -> Self {
        Self {
            ranges: ArrayVec::new(),
            repeats: ArrayVec::new(),
            newest_at: Instant(0),
            unacked: 0,
            marks: 0,
            due: Instant::NEVER,
        }
    }

    /// `number` was never recorded before. `marked` is the ECN "congestion experienced" mark.
    #[inline]
    pub(super) fn record(
        &mut self,
        now: Instant,
        number: PacketNumber,
        urgency: Urgency,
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
        self.marks = self.marks.wrapping_add(marked.into());
        if urgency != Urgency::None {
            self.unacked = self.unacked.saturating_add(1);
            let hurry = urgency == Urgency::Now || !in_order || self.unacked >= ACK_EVERY;
            self.due = self.due.min(if hurry { now } else { now + ACK_DELAY });
        }
    }

    fn insert(&mut self, now: Instant, mut range: Range<PacketNumber>) {
        if self.ranges.last().is_none_or(|newest| newest.end < range.end) {
            self.newest_at = now;
        }
        let place = self.ranges.partition_point(|older| older.end < range.start);
        while self.ranges.get(place).is_some_and(|touching| touching.start <= range.end) {
            let touching = self.remove(place);
            range = range.start.min(touching.start)..range.end.max(touching.end);
        }
        if self.ranges.is_full() {
            self.remove(0);
        }
        let place = self.ranges.partition_point(|older| older.end < range.start);
        self.ranges.insert(place, range);
        self.repeats.insert(place, 0);
    }

    fn remove(&mut self, place: usize) -> Range<PacketNumber> {
        self.repeats.remove(place);
        self.ranges.remove(place)
    }

    /// Bytes that [`write`](Self::write) takes at most.
    #[inline]
    pub(super) fn len(&self) -> usize {
        if self.unacked == 0 { 0 } else { Ack::len(self.ranges.len()) }
    }

    /// Writes an acknowledgement if any packet waits for one.
    #[inline]
    pub(super) fn write(&mut self, now: Instant, writer: &mut Writer) {
        let Some(newest) = self.ranges.last().filter(|_| self.unacked > 0) else { return };
        let floor = PacketNumber(newest.end.0.saturating_sub(REACH));
        while self.ranges.len() > 1 && (self.ranges[0].end <= floor || self.repeats[0] >= REPEATS) {
            self.remove(0);
        }
        self.ranges[0].start = self.ranges[0].start.max(floor);
        writer.ack(now - self.newest_at, self.marks, &self.ranges);
        self.repeats.iter_mut().for_each(|repeats| *repeats = repeats.saturating_add(1));
        (self.unacked, self.due) = (0, Instant::NEVER);
    }
}

#[cfg(test)]
mod tests {
    use senic_wire::{Frame, Frames};

    use super::*;

    fn acknowledge(acks: &mut Acks, numbers: impl IntoIterator<Item = u64>) -> Vec<(u64, u64)> {
        for number in numbers {
            acks.record(Instant(0), PacketNumber(number), Urgency::Soon, false);
        }
        let mut body = [0; 1000];
        acks.write(Instant(0), &mut Writer::new(&mut body));
        let Some(Ok(Frame::Ack(ack))) = Frames::new(&body).next() else { panic!("no ack") };
        ack.ranges().map(|range| (range.start.0, range.end.0)).collect()
    }

    #[test]
    fn late_packets_close_gaps() {
        let mut acks = Acks::new();
        assert_eq!(acknowledge(&mut acks, [1, 2, 4, 8]), [(8, 9), (4, 5), (1, 3)]);
        assert_eq!(acknowledge(&mut acks, [3, 7]), [(7, 9), (1, 5)]);
    }

    #[test]
    fn a_gap_is_forgotten_after_its_repeats() {
        let mut acks = Acks::new();
        assert_eq!(acknowledge(&mut acks, [1, 3]).len(), 2);
        let lens: Vec<_> = (4..9).map(|number| acknowledge(&mut acks, [number]).len()).collect();
        assert_eq!(lens, [2, 2, 2, 1, 1]);
    }

    #[test]
    fn endless_gaps_and_huge_jumps_keep_the_newest() {
        let mut acks = Acks::new();
        let ranges = acknowledge(&mut acks, (0..1000).step_by(2));
        assert_eq!((ranges.len(), ranges[0]), (MAX_ACK_RANGES, (998, 999)));
        assert_eq!(acknowledge(&mut acks, [1 << 40]), [(1 << 40, (1 << 40) + 1)]);
    }
}
