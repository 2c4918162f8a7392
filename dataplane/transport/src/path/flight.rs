//! The packets that a path has sent and not yet seen acknowledged, and which of them are lost.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use arrayvec::ArrayVec;
use senic_wire::limits::MAX_ACK_RANGES;
use senic_wire::{Ack, ChannelId, PacketNumber};

use crate::Instant;
use crate::channel::{Outcome, SentFrames};

/// A packet is lost when one this many numbers later has arrived (RFC 9002, section 6.1.1).
const REORDERING: u64 = 3;

/// Records that an idle path has room for.
const IDLE_RECORDS: usize = 32;

/// Records that a path makes room for when it first outgrows that, so as not to grow again.
const BUSY_RECORDS: usize = 8192;

/// It gives that room back when it has not needed it for this long.
const IDLE_AFTER: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(super) struct Sent {
    pub(super) number: PacketNumber,
    pub(super) at: Instant,
    pub(super) size: u16,
    /// Bytes in flight as it left, its own included. All have arrived or are lost when it has.
    pub(super) flight: u32,
    /// A probe has none.
    pub(super) frames: Option<(ChannelId, SentFrames)>,
}

/// What an acknowledgement told that was new.
pub(super) struct Acked {
    pub(super) bytes: usize,
    pub(super) largest: usize,
    pub(super) newest: Sent,
}

#[derive(Default)]
pub(super) struct Lost {
    pub(super) bytes: usize,
    pub(super) largest: usize,
    /// When the last of them was sent.
    pub(super) sent_at: Instant,
}

pub(super) struct Flight {
    /// In the order sent, each with whether it has been acknowledged. The first has not.
    packets: VecDeque<(Sent, bool)>,
    bytes: usize,
    newest_acked: PacketNumber,
    busy_at: Instant,
}

impl Flight {
    pub(super) fn new() -> Self {
        let packets = VecDeque::with_capacity(IDLE_RECORDS);
        Self { packets, bytes: 0, newest_acked: PacketNumber(0), busy_at: Instant(0) }
    }

    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub(super) fn oldest(&self) -> Option<&Sent> {
        self.packets.front().map(|(sent, _)| sent)
    }

    #[inline]
    pub(super) fn push(&mut self, sent: Sent) {
        if self.packets.len() >= IDLE_RECORDS {
            self.packets.reserve(BUSY_RECORDS.saturating_sub(self.packets.len()));
            self.busy_at = sent.at;
        }
        self.bytes += usize::from(sent.size);
        self.packets.push_back((sent, false));
    }

    pub(super) fn shrink_if_idle(&mut self, now: Instant) {
        if now > self.busy_at + IDLE_AFTER && self.packets.len() < IDLE_RECORDS {
            self.packets.shrink_to(IDLE_RECORDS);
        }
    }

    pub(super) fn on_ack(&mut self, ack: &Ack, report: impl Report) -> Option<Acked> {
        let ranges: ArrayVec<Range<PacketNumber>, MAX_ACK_RANGES> = ack.ranges().collect();
        let mut runs = Runs::new(Outcome::Acked, report);
        let (mut bytes, mut largest, mut newest) = (0, 0, None);
        for range in ranges.iter().rev() {
            let first = self.packets.partition_point(|(sent, _)| sent.number < range.start);
            let within = |(sent, _): &&mut (Sent, bool)| sent.number < range.end;
            for (sent, acked) in self.packets.range_mut(first..).take_while(within) {
                if !std::mem::replace(acked, true) {
                    bytes += usize::from(sent.size);
                    (largest, newest) = (largest.max(sent.size.into()), Some(*sent));
                    runs.add(sent);
                }
            }
        }
        let newest = newest?;
        self.bytes -= bytes;
        self.newest_acked = self.newest_acked.max(newest.number);
        self.skip_acked();
        Some(Acked { bytes, largest, newest })
    }

    /// When the oldest packet will count as lost, if a later one has overtaken it.
    #[inline]
    pub(super) fn loss_time(&self, delay: Duration) -> Instant {
        let overtaken = self.oldest().filter(|sent| sent.number < self.newest_acked);
        overtaken.map_or(Instant::NEVER, |sent| sent.at + delay)
    }

    pub(super) fn detect_loss(
        &mut self,
        now: Instant,
        delay: Duration,
        report: impl Report,
    ) -> Lost {
        self.lose_while(report, |flight, oldest| {
            oldest.number.0 + REORDERING <= flight.newest_acked.0 || flight.loss_time(delay) <= now
        })
    }

    /// Gives up on all packets but the last `keep`.
    pub(super) fn abandon(&mut self, keep: usize, report: impl Report) {
        self.lose_while(report, |flight, _| flight.packets.len() > keep);
    }

    /// Reports every unacknowledged packet, and keeps waiting for it.
    pub(super) fn reinject(&self, outcome: Outcome, report: impl Report) {
        let mut runs = Runs::new(outcome, report);
        self.packets.iter().filter(|(_, acked)| !acked).for_each(|(sent, _)| runs.add(sent));
    }

    fn lose_while(&mut self, report: impl Report, lost: impl Fn(&Self, &Sent) -> bool) -> Lost {
        let (mut total, mut runs) = (Lost::default(), Runs::new(Outcome::Lost, report));
        while let Some(&oldest) = self.oldest().filter(|oldest| lost(self, oldest)) {
            self.bytes -= usize::from(oldest.size);
            total.bytes += usize::from(oldest.size);
            total.largest = total.largest.max(oldest.size.into());
            total.sent_at = oldest.at;
            runs.add(&oldest);
            self.packets.pop_front();
            self.skip_acked();
        }
        total
    }

    fn skip_acked(&mut self) {
        while self.packets.pop_front_if(|(_, acked)| *acked).is_some() {}
    }
}

/// Takes the outcome of a channel's cargo.
pub(super) trait Report: FnMut(ChannelId, SentFrames, Outcome) {}

impl<F: FnMut(ChannelId, SentFrames, Outcome)> Report for F {}

/// Joins the cargoes of packets that continue each other, and reports each run once.
struct Runs<F: Report> {
    outcome: Outcome,
    open: Option<(ChannelId, SentFrames)>,
    report: F,
}

impl<F: Report> Runs<F> {
    fn new(outcome: Outcome, report: F) -> Self {
        Self { outcome, open: None, report }
    }

    #[inline]
    fn add(&mut self, sent: &Sent) {
        let Some((channel, frames)) = sent.frames else { return };
        match &mut self.open {
            Some((open, run))
                if *open == channel && run.span.end == frames.span.start && !frames.state =>
            {
                run.span.end = frames.span.end;
            }
            _ => {
                self.finish();
                self.open = sent.frames;
            }
        }
    }

    fn finish(&mut self) {
        if let Some((channel, run)) = self.open.take() {
            (self.report)(channel, run, self.outcome);
        }
    }
}

impl<F: Report> Drop for Runs<F> {
    fn drop(&mut self) {
        self.finish();
    }
}
