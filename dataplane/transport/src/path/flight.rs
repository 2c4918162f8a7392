//! The packets that a path has sent and not yet seen acknowledged, and which of them are lost.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use arrayvec::ArrayVec;
use senic_wire::limits::MAX_ACK_RANGES;
use senic_wire::{Ack, ChannelId, PacketNumber};

use crate::Instant;
use crate::channel::{Outcome, SentFrames};

/// A packet is lost once a packet this many numbers later is acknowledged (RFC 9002, section
/// 6.1.1).
const PACKET_THRESHOLD: u64 = 3;

/// How many sent packets an idle path has room to track.
const IDLE_CAPACITY: usize = 32;

/// How many sent packets a path makes room for when it outgrows [`IDLE_CAPACITY`]. The step is
/// large so that a busy path need not allocate again.
const BUSY_CAPACITY: usize = 8192;

/// A path shrinks back to [`IDLE_CAPACITY`] when it has needed no more for this long.
const IDLE_AFTER: Duration = Duration::from_secs(10);

/// What a path remembers of a packet until the packet is acknowledged or lost.
#[derive(Clone, Copy)]
pub(super) struct SentPacket {
    pub(super) number: PacketNumber,
    /// When the packet was sent.
    pub(super) at: Instant,
    /// Bytes of UDP payload.
    pub(super) size: u16,
    /// The bytes in flight when the packet was sent, including its own. By the time that it is
    /// acknowledged, all of those have arrived or are lost.
    pub(super) bytes_in_flight: u32,
    /// The channel that the packet carried frames for, and those frames. `None` for a probe or
    /// padding.
    pub(super) frames: Option<(ChannelId, SentFrames)>,
}

/// The packets that one acknowledgement has newly acknowledged.
pub(super) struct Acked {
    /// The packets' total size.
    pub(super) bytes: usize,
    /// The size of the largest packet, in bytes.
    pub(super) largest: usize,
    /// The packet with the highest number.
    pub(super) newest: SentPacket,
}

/// The packets that one pass of loss detection has declared lost. All zero if there are none.
#[derive(Default)]
pub(super) struct Lost {
    /// The packets' total size.
    pub(super) bytes: usize,
    /// The size of the largest packet, in bytes.
    pub(super) largest: usize,
    /// When the last of the packets was sent.
    pub(super) sent_at: Instant,
}

/// A path's packets in flight, with loss detection as in QUIC.
pub(super) struct InFlight {
    /// The packets in the order sent, each with whether it has been acknowledged. The packet at the
    /// front is always unacknowledged.
    packets: VecDeque<(SentPacket, bool)>,
    /// The total size of the unacknowledged packets.
    bytes: usize,
    /// The highest packet number that has been acknowledged.
    newest_acked: PacketNumber,
    /// When `packets` last needed more than [`IDLE_CAPACITY`].
    busy_at: Instant,
}

impl InFlight {
    pub(super) fn new() -> Self {
        let packets = VecDeque::with_capacity(IDLE_CAPACITY);
        Self { packets, bytes: 0, newest_acked: PacketNumber(0), busy_at: Instant(0) }
    }

    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub(super) fn oldest(&self) -> Option<&SentPacket> {
        self.packets.front().map(|(sent, _)| sent)
    }

    #[inline]
    pub(super) fn push(&mut self, sent: SentPacket) {
        if self.packets.len() >= IDLE_CAPACITY {
            self.packets.reserve(BUSY_CAPACITY.saturating_sub(self.packets.len()));
            self.busy_at = sent.at;
        }
        self.bytes += usize::from(sent.size);
        self.packets.push_back((sent, false));
    }

    pub(super) fn shrink_if_idle(&mut self, now: Instant) {
        if now > self.busy_at + IDLE_AFTER && self.packets.len() < IDLE_CAPACITY {
            self.packets.shrink_to(IDLE_CAPACITY);
        }
    }

    /// Reports the frames of each newly acknowledged packet. Returns `None` if there is no such
    /// packet.
    pub(super) fn on_ack(&mut self, ack: &Ack, report: impl OnOutcome) -> Option<Acked> {
        let ranges: ArrayVec<Range<PacketNumber>, MAX_ACK_RANGES> = ack.ranges().collect();
        let mut coalescer = Coalescer::new(Outcome::Acked, report);
        let (mut bytes, mut largest, mut newest) = (0, 0, None);
        for range in ranges.iter().rev() {
            let first = self.packets.partition_point(|(sent, _)| sent.number < range.start);
            let within = |(sent, _): &&mut (SentPacket, bool)| sent.number < range.end;
            for (sent, acked) in self.packets.range_mut(first..).take_while(within) {
                if !std::mem::replace(acked, true) {
                    bytes += usize::from(sent.size);
                    (largest, newest) = (largest.max(sent.size.into()), Some(*sent));
                    coalescer.add(sent);
                }
            }
        }
        let newest = newest?;
        self.bytes -= bytes;
        self.newest_acked = self.newest_acked.max(newest.number);
        self.pop_acked();
        Some(Acked { bytes, largest, newest })
    }

    /// When the oldest packet will count as lost: `delay` after it was sent, provided that a later
    /// packet has been acknowledged. Otherwise [`Instant::NEVER`].
    #[inline]
    pub(super) fn loss_time(&self, delay: Duration) -> Instant {
        let overtaken = self.oldest().filter(|sent| sent.number < self.newest_acked);
        overtaken.map_or(Instant::NEVER, |sent| sent.at + delay)
    }

    /// Removes and reports the packets that are lost by the packet threshold, or by the time
    /// threshold `delay`.
    pub(super) fn detect_loss(
        &mut self,
        now: Instant,
        delay: Duration,
        report: impl OnOutcome,
    ) -> Lost {
        self.lose_while(report, |in_flight, oldest| {
            oldest.number.0 + PACKET_THRESHOLD <= in_flight.newest_acked.0
                || in_flight.loss_time(delay) <= now
        })
    }

    /// Declares all packets lost but the last `keep`.
    pub(super) fn abandon(&mut self, keep: usize, report: impl OnOutcome) {
        self.lose_while(report, |in_flight, _| in_flight.packets.len() > keep);
    }

    /// Reports the frames of every unacknowledged packet with `outcome`, so that another path can
    /// resend them. The packets stay in flight.
    pub(super) fn reinject(&self, outcome: Outcome, report: impl OnOutcome) {
        let mut coalescer = Coalescer::new(outcome, report);
        self.packets.iter().filter(|(_, acked)| !acked).for_each(|(sent, _)| coalescer.add(sent));
    }

    /// Declares the oldest packet lost for as long as `is_lost` says so.
    fn lose_while(
        &mut self,
        report: impl OnOutcome,
        is_lost: impl Fn(&Self, &SentPacket) -> bool,
    ) -> Lost {
        let (mut total, mut coalescer) = (Lost::default(), Coalescer::new(Outcome::Lost, report));
        while let Some(&oldest) = self.oldest().filter(|oldest| is_lost(self, oldest)) {
            self.bytes -= usize::from(oldest.size);
            total.bytes += usize::from(oldest.size);
            total.largest = total.largest.max(oldest.size.into());
            total.sent_at = oldest.at;
            coalescer.add(&oldest);
            self.packets.pop_front();
            self.pop_acked();
        }
        total
    }

    /// Removes the acknowledged packets at the front.
    fn pop_acked(&mut self) {
        while self.packets.pop_front_if(|(_, acked)| *acked).is_some() {}
    }
}

/// A callback that is told the outcome of frames that were sent for a channel.
pub(super) trait OnOutcome: FnMut(ChannelId, SentFrames, Outcome) {}

impl<F: FnMut(ChannelId, SentFrames, Outcome)> OnOutcome for F {}

/// Merges the frames of packets that carried consecutive bytes of one channel, and reports each
/// such run once. The last run is reported on drop.
struct Coalescer<F: OnOutcome> {
    /// The outcome that every run is reported with.
    outcome: Outcome,
    /// The run that is not reported yet, because the next packet may extend it.
    pending: Option<(ChannelId, SentFrames)>,
    report: F,
}

impl<F: OnOutcome> Coalescer<F> {
    fn new(outcome: Outcome, report: F) -> Self {
        Self { outcome, pending: None, report }
    }

    #[inline]
    fn add(&mut self, sent: &SentPacket) {
        let Some((channel, frames)) = sent.frames else { return };
        match &mut self.pending {
            Some((run_channel, run))
                if *run_channel == channel
                    && run.span.end == frames.span.start
                    && !frames.state =>
            {
                run.span.end = frames.span.end;
            }
            _ => {
                self.flush();
                self.pending = sent.frames;
            }
        }
    }

    /// Reports the pending run, if there is one.
    fn flush(&mut self) {
        if let Some((channel, run)) = self.pending.take() {
            (self.report)(channel, run, self.outcome);
        }
    }
}

impl<F: OnOutcome> Drop for Coalescer<F> {
    fn drop(&mut self) {
        self.flush();
    }
}
