//! The sending ends of one worker's tunnel channels to one peer.
//!
//! The channels are given only what the paths will take soon. Packets that must wait longer do so in
//! the flows' queues, where they can pass each other.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use senic_ipc::Ring;
use senic_transport::{Instant, Worker};
use senic_wire::tunnel::MAX_MESSAGE;
use senic_wire::{DropReason, Offset, PREFIX_LEN};

use super::flow_queues::{FlowKey, Schedule};
use super::routes::TunnelRoutes;
use crate::rings::{SharedRings, TunnelChannel};

/// How many channels one worker spreads its flows to one peer over. A lost packet holds up only the
/// flows on its own channel, until that channel's ring is full.
const CHANNELS_PER_PEER: usize = 8;

/// The channels together hold this many seconds' worth of unsent bytes, at the paths' rate.
const BACKLOG_SECONDS: f64 = 0.002;
/// The channels may hold this many unsent bytes at any rate.
const MIN_BACKLOG: usize = 16 << 10;

/// A failed channel is replaced no sooner than this after it was opened.
const REOPEN_AFTER: Duration = Duration::from_millis(50);

/// A channel that is unused for this long is closed, which frees its memory.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// One worker's channels to one peer, and the flows that wait for them.
#[derive(Default)]
pub(super) struct PeerSender {
    channels: [Option<TunnelSender>; CHANNELS_PER_PEER],
    pub(super) schedule: Schedule,
    /// How many more bytes the channels take, at least.
    room: usize,
}

impl PeerSender {
    /// Whether the channels take another packet.
    #[inline]
    pub(super) fn has_room(&mut self, worker: &Worker<SharedRings>) -> bool {
        if self.room == 0 {
            let (mut unsent, mut limit, mut ring_room) = (0, MIN_BACKLOG, usize::MAX);
            for sender in self.channels.iter().flatten().filter(|sender| !sender.has_failed()) {
                let progress = sender.channel.id.get().and_then(|&id| worker.send_progress(id));
                // A channel that is still opening does not hold the others up.
                let (next_unsent, rate) = progress.unwrap_or((sender.written, 0.0));
                unsent += sender.written - next_unsent;
                limit = limit.max((rate * BACKLOG_SECONDS) as usize);
                ring_room =
                    ring_room.min(sender.ring_room().saturating_sub(PREFIX_LEN + MAX_MESSAGE));
            }
            self.room = limit.saturating_sub(unsent).min(ring_room);
        }
        self.room > 0
    }

    /// Writes a message, which is a packet behind its length prefix, to the channel for its flow. If
    /// that channel is not open, `open` is called to have it opened.
    #[inline]
    pub(super) fn send(
        &mut self,
        now: Instant,
        worker: &mut Worker<SharedRings>,
        (routes, open): (&TunnelRoutes, impl Fn(Arc<TunnelChannel>)),
        (peer, flow): FlowKey,
        message: &[u8],
    ) -> Result<(), DropReason> {
        self.room = self.room.saturating_sub(message.len());
        let slot = &mut self.channels[flow as usize % CHANNELS_PER_PEER];
        if let Some(sender) = slot.as_mut().filter(|sender| !sender.needs_replacing(now)) {
            return sender.send(now, worker, message);
        }
        let channel =
            TunnelChannel::new(peer, routes.window, true).or(Err(DropReason::TunnelFull))?;
        let mut sender = TunnelSender::new(now, channel.clone());
        let outcome = sender.send(now, worker, message);
        open(channel);
        slot.replace(sender).into_iter().for_each(|old| old.close(worker));
        self.room = 0;
        outcome
    }

    /// Closes the channels that have been idle for long. Returns whether anything is left.
    pub(super) fn close_idle(&mut self, now: Instant, worker: &mut Worker<SharedRings>) -> bool {
        for slot in &mut self.channels {
            slot.take_if(|sender| sender.is_idle(now))
                .into_iter()
                .for_each(|idle| idle.close(worker));
        }
        self.channels.iter().any(Option::is_some) || !self.schedule.is_empty()
    }
}

/// Writes packets into the send ring of one tunnel channel.
struct TunnelSender {
    channel: Arc<TunnelChannel>,
    /// The offset in the send ring at which the next packet goes.
    written: Offset,
    opened_at: Instant,
    /// When a packet was last queued.
    used_at: Instant,
}

impl TunnelSender {
    /// Makes a sender that queues packets at once, although the control thread has yet to open
    /// `channel`.
    fn new(now: Instant, channel: Arc<TunnelChannel>) -> Self {
        Self { channel, written: Offset(0), opened_at: now, used_at: now }
    }

    fn has_failed(&self) -> bool {
        let progress = self.channel.region.control_block().progress();
        // If the control thread could not open the channel, it has dropped its reference.
        Arc::strong_count(&self.channel) == 1 || progress.peer.gone || progress.fault.is_some()
    }

    fn needs_replacing(&self, now: Instant) -> bool {
        self.has_failed() && now > self.opened_at + REOPEN_AFTER
    }

    fn is_idle(&self, now: Instant) -> bool {
        now > self.used_at + IDLE_TIMEOUT
    }

    /// The free bytes in the send ring.
    #[inline]
    fn ring_room(&self) -> usize {
        let region = &self.channel.region;
        region.control_block().progress().freed + region.window().bytes() - self.written
    }

    /// Queues `message`, unless the channel has failed or its ring is full.
    #[inline]
    fn send(
        &mut self,
        now: Instant,
        worker: &mut Worker<SharedRings>,
        message: &[u8],
    ) -> Result<(), DropReason> {
        if self.has_failed() {
            return Err(DropReason::TunnelPeerDown);
        }
        if message.len() > self.ring_room() {
            return Err(DropReason::TunnelFull);
        }
        let (region, end) = (&self.channel.region, self.written + message.len());
        self.channel.id.get().map(|&id| worker.mark_active(id));
        region.write(Ring::Send, self.written, message);
        region.control_block().set_written(end);
        (self.written, self.used_at) = (end, now);
        Ok(())
    }

    /// Marks the channel as closed, and has the worker notice that.
    fn close(self, worker: &mut Worker<SharedRings>) {
        self.channel.gone.store(true, Relaxed);
        self.channel.id.get().map(|&id| worker.mark_active(id));
    }
}
