//! How much a path may send, and how it builds and seals each packet.
//!
//! A worker gives its paths turns. In one turn a path sends a burst of channel frames, and then any
//! acknowledgement or probe that is due.

use std::sync::atomic::AtomicU8;
use std::time::Duration;

use senic_wire::{ChannelId, HEADER_LEN, Protection, TAG_LEN, Writer};

use super::PathEvent;
use super::flight::SentPacket;
use super::{Count, Path, PathOutput};
use crate::channel::SentFrames;
use crate::metrics::HealthState;
use crate::{Instant, Nic};

/// Latency traffic ignores the congestion window and the pacer until the path is this many bytes
/// over its window. So a message of up to this size leaves at once, and in one piece.
const LATENCY_BURST: usize = 16 << 10;

/// A path that is skipped for a faster one is probed when its last RTT sample is older than this,
/// and older than four round trips.
const STALE_RTT_AGE: Duration = Duration::from_millis(20);

/// Fewer bytes than this are faster to copy into the packet than to seal where they lie.
const MIN_OUT_OF_PLACE: usize = 1024;

/// How a packet's body is sealed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sealing<'a> {
    pub(crate) protection: Protection,
    /// The body's last bytes, if they are to be read from a send ring and not from the packet.
    pub(crate) tail: &'a [AtomicU8],
}

impl Path {
    /// Whether a fragment of `len` bytes is best sealed straight from its send ring.
    #[inline]
    pub(crate) fn seals_from_ring(&self, protection: Protection, len: usize) -> bool {
        self.keys.seals_out_of_place()
            && protection == Protection::Encrypt
            && len >= MIN_OUT_OF_PLACE
    }

    /// The bytes of UDP payload in a full packet.
    #[inline]
    pub(crate) fn packet_size(&self) -> usize {
        self.mtu.get()
    }

    /// The bytes of frames that a full packet holds.
    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.mtu.get() - HEADER_LEN - TAG_LEN
    }

    /// The most bytes of frames that an acknowledgement will take in the next packet.
    #[inline]
    pub(crate) fn ack_len(&self) -> usize {
        self.acks.len()
    }

    /// Whether the path may send channel frames: it is up, has a usable key and is not draining.
    #[inline]
    pub(crate) fn can_send_data(&self) -> bool {
        self.health.state == HealthState::Up && self.keys.can_seal() && !self.draining
    }

    /// How many full packets the congestion window and the pacer allow now. `is_latency` is for
    /// latency traffic, which may exceed both.
    ///
    /// Call it only when data waits, since an answer of zero can mark the path as window-limited.
    #[inline]
    pub(crate) fn sendable_packets(&mut self, now: Instant, is_latency: bool) -> usize {
        if self.kernel_paced {
            return usize::MAX;
        }
        let (window, size) = (self.congestion.window(), self.mtu.get());
        let room = window.saturating_sub(self.in_flight.bytes()) / size;
        let paced = self.pacer.refill(now, window, self.rtt(), size) / size;
        if room == 0 || paced == 0 && 2 * self.in_flight.bytes() >= window {
            self.congestion.on_window_limited();
        }
        if room > 0 && paced == 0 {
            let resume_at = self.pacer.wait();
            self.resume(resume_at);
        }
        let may_burst = is_latency && self.in_flight.bytes() < window + LATENCY_BURST;
        room.min(paced).max(if may_burst { LATENCY_BURST / size + 3 } else { 0 })
    }

    /// Updates the counters and clears the resume timer. Call it before each turn at sending.
    #[inline]
    pub(crate) fn begin_turn(&mut self, now: Instant) {
        if let Some((since, count)) = self.waiting_since.take() {
            self.stats.add(count, (now - since).as_nanos() as usize);
        }
        self.resume_at = Instant::NEVER;
        if self.unreported_bytes > 0 {
            self.stats.add(Count::ReceivedBytes, std::mem::take(&mut self.unreported_bytes));
        }
    }

    /// Records that this turn leaves data waiting. The time until the next turn is added to
    /// `count`.
    #[inline]
    pub(crate) fn record_wait(&mut self, now: Instant, count: Count) {
        self.waiting_since = Some((now, count));
    }

    /// Whether the test load has a packet to send now. If it has one later, the path asks for a
    /// turn then.
    #[inline]
    pub(crate) fn wants_padding(&mut self, now: Instant) -> bool {
        let due = self.load.due(now);
        if due > now {
            self.resume(due);
        }
        due <= now && self.can_send_data()
    }

    /// Sends a full packet that carries nothing, and is acknowledged like any other.
    pub(crate) fn send_padding(&mut self, now: Instant, nic: &mut impl Nic) {
        self.load.on_sent(now);
        let pad = |writer: &mut Writer| {
            writer.probe();
            writer.pad();
            true
        };
        if let Some(sent) = self.send(now, nic, Sealing::default(), pad) {
            self.pacer.spend(sent.size.into());
            self.in_flight.push(sent);
        }
    }

    /// Asks for another turn at `at` or earlier.
    #[inline]
    pub(crate) fn resume(&mut self, at: Instant) {
        self.resume_at = self.resume_at.min(at);
    }

    /// Records that a channel has skipped this path, as for a faster one. An idle path is then
    /// probed now and again, so that the choice does not rest on an old measurement.
    pub(crate) fn on_skipped(&mut self, now: Instant) {
        if self.in_flight.bytes() == 0 {
            self.health.probe_if_stale(now, STALE_RTT_AGE.max(4 * self.rtt()));
        }
    }

    /// Sends a packet of channel frames, which `write` writes and `frames` describes. `write`
    /// returns false to cancel them. Returns whether the frames were sent.
    #[inline]
    pub(crate) fn send_frames(
        &mut self,
        now: Instant,
        nic: &mut impl Nic,
        frames: (ChannelId, SentFrames),
        is_resend: bool,
        sealing: Sealing,
        write: impl FnOnce(&mut Writer) -> bool,
    ) -> bool {
        let Some(sent) = self.send(now, nic, sealing, write) else { return false };
        self.pacer.spend(sent.size.into());
        self.in_flight.push(SentPacket { frames: Some(frames), ..sent });
        self.stats.add(Count::Retransmits, is_resend.into());
        true
    }

    /// Whether a probe, an MTU probe or an acknowledgement is due, and needs a packet of its own.
    #[inline]
    pub(crate) fn has_ack_or_probe_due(&self, now: Instant) -> bool {
        let wants_mtu_probe = self.health.state == HealthState::Up && self.mtu.wants_mtu_probe(now);
        (self.health.probe_due || self.acks.due <= now || wants_mtu_probe) && self.keys.can_seal()
    }

    pub(crate) fn send_ack_or_probe(&mut self, now: Instant, nic: &mut impl Nic) {
        if self.health.state == HealthState::Up && self.mtu.wants_mtu_probe(now) {
            self.send_mtu_probe(now, nic);
        }
        let probe = std::mem::take(&mut self.health.probe_due);
        let sent = self.send(now, nic, Sealing::default(), |writer| {
            if probe {
                writer.probe();
            }
            true
        });
        if probe && let Some(sent) = sent {
            self.in_flight.push(sent);
        }
    }

    /// Sends an MTU probe. It is not tracked as in flight, because its loss says nothing of
    /// congestion or of the path's health. An ordinary probe follows, whose acknowledgement shows
    /// such a loss.
    fn send_mtu_probe(&mut self, now: Instant, nic: &mut impl Nic) {
        let mut number = None;
        nic.send(self.route, self.mtu.next_probe_size(), |packet| {
            packet.fill(0);
            Writer::new(&mut packet[HEADER_LEN..]).probe();
            number = self.keys.seal(Protection::Encrypt, packet);
            self.stats.add(Count::SentBytes, packet.len());
            number.map(|_| packet.len())
        });
        self.mtu.on_probe_sent(now, number);
        self.health.probe_due = true;
    }

    /// Tells the control side, once for each key, when the key nears its usage limit.
    #[inline]
    pub(crate) fn request_rekey_if_due(&mut self, out: &mut impl PathOutput) {
        if self.keys.needs_rekey() && !std::mem::replace(&mut self.rekey_requested, true) {
            out.event(self.association.peer, PathEvent::RekeyDue);
        }
    }

    /// Seals and sends one packet, with any pending acknowledgement and then the frames from
    /// `write`. Returns `None` if nothing was sent, or if `write` returned false to cancel its
    /// frames.
    #[inline]
    fn send(
        &mut self,
        now: Instant,
        nic: &mut impl Nic,
        Sealing { protection, tail }: Sealing,
        write: impl FnOnce(&mut Writer) -> bool,
    ) -> Option<SentPacket> {
        let (capacity, mut sealed) = (self.capacity(), None);
        nic.send(self.route, self.mtu.get(), |packet| {
            let mut writer = Writer::new(packet.get_mut(HEADER_LEN..HEADER_LEN + capacity)?);
            self.acks.write(now, &mut writer);
            let ack_len = writer.written();
            let complete = write(&mut writer);
            if !complete {
                // The acknowledgement is already recorded as sent, so it must still leave.
                writer.truncate(ack_len);
            }
            let size = HEADER_LEN + writer.written() + TAG_LEN;
            if writer.written() == 0 {
                return None;
            }
            let tail = if complete { tail } else { &[] };
            let number = self.keys.seal_with_tail(protection, &mut packet[..size], tail)?;
            self.stats.add(Count::SentBytes, size);
            sealed = complete.then_some((number, size));
            Some(size)
        });
        sealed.map(|(number, size)| SentPacket {
            number,
            at: now,
            size: size as u16,
            bytes_in_flight: (self.in_flight.bytes() + size) as u32,
            frames: None,
        })
    }
}
