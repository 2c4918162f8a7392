//! How much a path may send, and the making of each packet.

use std::time::Duration;

use senic_wire::{ChannelId, HEADER_LEN, Protection, TAG_LEN, Writer};

use super::PathEvent;
use super::flight::Sent;
use super::{Count, Path, PathOutput};
use crate::channel::SentFrames;
use crate::metrics::Condition;
use crate::{Instant, Nic};

/// Latency traffic does not wait for the window or the pace, until it is this many bytes over the
/// window. So a message of up to this size leaves at once, and in one piece.
const LATENCY_BURST: usize = 16 << 10;

/// How old the round-trip time of a path that is passed over may be, at least.
const STALE: Duration = Duration::from_millis(20);

impl Path {
    /// Bytes in a full packet.
    #[inline]
    pub(crate) fn packet_size(&self) -> usize {
        self.size.get()
    }

    /// Bytes of frames that it holds.
    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.size.get() - HEADER_LEN - TAG_LEN
    }

    /// Bytes of that which an acknowledgement takes in the next packet.
    #[inline]
    pub(crate) fn ack_len(&self) -> usize {
        self.acks.len()
    }

    #[inline]
    pub(crate) fn can_carry(&self) -> bool {
        self.health.condition == Condition::Up && self.keys.can_seal() && !self.draining
    }

    /// Full packets of cargo that may leave now. Call it only when some waits: if the answer is
    /// none, the path learns that it is the limit.
    #[inline]
    pub(crate) fn allowance(&mut self, now: Instant, urgent: bool) -> usize {
        if self.kernel_paced {
            return usize::MAX;
        }
        let (window, size) = (self.congestion.window(), self.size.get());
        let room = window.saturating_sub(self.flight.bytes()) / size;
        let paced = self.pacer.refill(now, window, self.rtt(), size) / size;
        if room == 0 || paced == 0 && 2 * self.flight.bytes() >= window {
            self.congestion.on_limited();
        }
        if room > 0 && paced == 0 {
            self.resume(self.pacer.resume_time());
        }
        let may_burst = urgent && self.flight.bytes() < window + LATENCY_BURST;
        room.min(paced).max(if may_burst { LATENCY_BURST / size + 3 } else { 0 })
    }

    /// Call it before each turn at sending.
    #[inline]
    pub(crate) fn begin_turn(&mut self, now: Instant) {
        if let Some((since, count)) = self.held.take() {
            self.stats.add(count, (now - since).as_nanos() as usize);
        }
        self.resume_at = Instant::NEVER;
        if self.unreported_bytes > 0 {
            self.stats.add(Count::ReceivedBytes, std::mem::take(&mut self.unreported_bytes));
        }
    }

    /// The turn leaves data waiting. The time until the next is counted so.
    #[inline]
    pub(crate) fn hold(&mut self, now: Instant, count: Count) {
        self.held = Some((now, count));
    }

    #[inline]
    pub(crate) fn wants_padding(&mut self, now: Instant) -> bool {
        let due = self.load.due(now);
        if due > now {
            self.resume(due);
        }
        due <= now && self.can_carry()
    }

    /// Sends a full packet that carries nothing, and is acknowledged like any other.
    pub(crate) fn send_padding(&mut self, now: Instant, nic: &mut impl Nic) {
        self.load.on_sent(now);
        let pad = |writer: &mut Writer| {
            writer.probe();
            writer.pad();
            true
        };
        if let Some(sent) = self.send(now, nic, Protection::Encrypt, pad) {
            self.pacer.spend(sent.size.into());
            self.flight.push(sent);
        }
    }

    /// Asks for another turn by then.
    #[inline]
    pub(crate) fn resume(&mut self, at: Instant) {
        self.resume_at = self.resume_at.min(at);
    }

    /// The path was passed over for a faster one, which must not rest on an old measurement.
    pub(crate) fn on_passed_over(&mut self, now: Instant) {
        if self.flight.bytes() == 0 {
            self.health.refresh(now, STALE.max(4 * self.rtt()));
        }
    }

    /// Sends a packet whose frames `write` makes, unless that returns false. Returns whether it
    /// was sent.
    #[inline]
    pub(crate) fn send_frames(
        &mut self,
        now: Instant,
        nic: &mut impl Nic,
        frames: (ChannelId, SentFrames),
        is_resend: bool,
        protection: Protection,
        write: impl FnOnce(&mut Writer) -> bool,
    ) -> bool {
        let Some(sent) = self.send(now, nic, protection, write) else { return false };
        self.pacer.spend(sent.size.into());
        self.flight.push(Sent { frames: Some(frames), ..sent });
        self.stats.add(Count::Retransmits, is_resend.into());
        true
    }

    /// Whether a probe or an acknowledgement is due, with no cargo to travel with.
    #[inline]
    pub(crate) fn has_ack_or_probe_due(&self, now: Instant) -> bool {
        let wants_mtu_probe =
            self.health.condition == Condition::Up && self.size.wants_mtu_probe(now);
        (self.health.probe_due || self.acks.due <= now || wants_mtu_probe) && self.keys.can_seal()
    }

    pub(crate) fn send_ack_or_probe(&mut self, now: Instant, nic: &mut impl Nic) {
        if self.health.condition == Condition::Up && self.size.wants_mtu_probe(now) {
            self.send_mtu_probe(now, nic);
        }
        let probe = std::mem::take(&mut self.health.probe_due);
        let sent = self.send(now, nic, Protection::Encrypt, |writer| {
            if probe {
                writer.probe();
            }
            true
        });
        if probe && let Some(sent) = sent {
            self.flight.push(sent);
        }
    }

    /// A trial is not in flight: its loss says nothing of congestion or of the path's health. The
    /// probe after it brings the acknowledgement that shows such a loss.
    fn send_mtu_probe(&mut self, now: Instant, nic: &mut impl Nic) {
        let mut number = None;
        nic.send(self.route, self.size.next_probe_size(), |packet| {
            packet.fill(0);
            Writer::new(&mut packet[HEADER_LEN..]).probe();
            number = self.keys.seal(Protection::Encrypt, packet);
            self.stats.add(Count::SentBytes, packet.len());
            number.map(|_| packet.len())
        });
        self.size.on_probe_sent(now, number);
        self.health.probe_due = true;
    }

    #[inline]
    pub(crate) fn request_rekey_if_due(&mut self, out: &mut impl PathOutput) {
        if self.keys.needs_rekey() && !std::mem::replace(&mut self.rekey_requested, true) {
            out.event(self.association.peer, PathEvent::RekeyDue);
        }
    }

    #[inline]
    fn send(
        &mut self,
        now: Instant,
        nic: &mut impl Nic,
        protection: Protection,
        write: impl FnOnce(&mut Writer) -> bool,
    ) -> Option<Sent> {
        let (capacity, mut sent) = (self.capacity(), None);
        nic.send(self.route, self.size.get(), |packet| {
            let mut writer = Writer::new(packet.get_mut(HEADER_LEN..HEADER_LEN + capacity)?);
            self.acks.write(now, &mut writer);
            let ack_len = writer.written();
            let complete = write(&mut writer);
            if !complete {
                // The acknowledgement counts as given, so it must still leave.
                writer.truncate(ack_len);
            }
            let size = HEADER_LEN + writer.written() + TAG_LEN;
            if writer.written() == 0 {
                return None;
            }
            let number = self.keys.seal(protection, &mut packet[..size])?;
            self.stats.add(Count::SentBytes, size);
            sent = complete.then_some(Sent {
                number,
                at: now,
                size: size as u16,
                flight: (self.flight.bytes() + size) as u32,
                frames: None,
            });
            Some(size)
        });
        sent
    }
}
