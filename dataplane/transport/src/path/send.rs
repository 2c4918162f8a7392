//! How much a path may send, and the making of each packet.

use senic_wire::{ChannelId, HEADER_LEN, TAG_LEN, Writer};

use super::flight::Sent;
use super::health::Condition;
use super::{Outbox, Path};
use crate::channel::Cargo;
use crate::link::Event;
use crate::{Instant, Nic};

impl Path {
    /// Bytes of frames that a packet holds.
    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.max_packet - HEADER_LEN - TAG_LEN
    }

    /// Bytes of that which an acknowledgement takes in the next packet.
    #[inline]
    pub(crate) fn ack_len(&self) -> usize {
        self.acks.len()
    }

    /// Full packets of cargo that may leave now. Call it only when some waits: if the answer is
    /// none, the path learns that it is the limit.
    #[inline]
    pub(crate) fn allowance(&mut self, now: Instant) -> usize {
        if self.health.condition != Condition::Up || !self.keys.can_seal() {
            return 0;
        }
        let window = self.congestion.window();
        let room = window.saturating_sub(self.flight.bytes()) / self.max_packet;
        let paced = self.pacer.refill(now, window, self.rtt(), self.max_packet) / self.max_packet;
        if room.min(paced) == 0 {
            self.congestion.on_limited();
        }
        if room > 0 && paced == 0 {
            self.paced_until = self.pacer.resume_time();
        }
        room.min(paced)
    }

    /// Call it before each turn at sending.
    #[inline]
    pub(crate) fn begin_turn(&mut self) {
        self.paced_until = Instant::NEVER;
    }

    /// Sends a packet whose frames `write` makes, unless that returns false. Returns whether it
    /// was sent.
    #[inline]
    pub(crate) fn send_cargo(
        &mut self,
        now: Instant,
        nic: &mut impl Nic,
        cargo: (ChannelId, Cargo),
        is_resend: bool,
        write: impl FnOnce(&mut Writer) -> bool,
    ) -> bool {
        let Some(sent) = self.send(now, nic, write) else { return false };
        self.pacer.spend(sent.size.into());
        self.flight.push(Sent { cargo: Some(cargo), ..sent });
        self.stats.retransmits.add(is_resend.into());
        true
    }

    /// Whether a probe or an acknowledgement is due, with no cargo to travel with.
    #[inline]
    pub(crate) fn owes_packet(&self, now: Instant) -> bool {
        (self.health.probe_due || self.acks.due <= now) && self.keys.can_seal()
    }

    pub(crate) fn send_owed(&mut self, now: Instant, nic: &mut impl Nic) {
        let probe = std::mem::take(&mut self.health.probe_due);
        let sent = self.send(now, nic, |writer| {
            if probe {
                writer.probe();
            }
            true
        });
        if probe && let Some(sent) = sent {
            self.flight.push(sent);
        }
    }

    #[inline]
    pub(crate) fn report_wear<R>(&mut self, out: &mut impl Outbox<R>) {
        if self.keys.is_worn() && !std::mem::replace(&mut self.wear_reported, true) {
            out.event(Event::Worn(self.association.peer));
        }
    }

    #[inline]
    fn send(
        &mut self,
        now: Instant,
        nic: &mut impl Nic,
        write: impl FnOnce(&mut Writer) -> bool,
    ) -> Option<Sent> {
        let (capacity, mut sent) = (self.capacity(), None);
        nic.send(self.route, self.max_packet, |packet| {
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
            let number = self.keys.seal(&mut packet[..size])?;
            self.stats.tx_bytes.add(size);
            sent = complete.then_some(Sent { number, at: now, size: size as u16, cargo: None });
            Some(size)
        });
        sent
    }
}
