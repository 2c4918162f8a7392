//! The sending end of a tunnel channel, which drops packets to keep the channel's queue short.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use senic_ipc::Ring;
use senic_transport::{Instant, Worker};
use senic_wire::tunnel::MAX_MESSAGE;
use senic_wire::{DropReason, Offset};

use crate::rings::{SharedRings, TunnelChannel};

/// New packets are dropped while a queued packet has waited this long for a path. The limit is long
/// enough to ride out a rail's failure, or a thread's wait for its core.
const MAX_QUEUE_DELAY: Duration = Duration::from_millis(10);

/// A failed channel is replaced no sooner than this after it was opened.
const REOPEN_AFTER: Duration = Duration::from_millis(50);

/// A channel that is unused for this long is closed, which frees its memory.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// Writes packets into the send ring of one tunnel channel.
pub(super) struct TunnelSender {
    channel: Arc<TunnelChannel>,
    /// The offset in the send ring at which the next packet goes.
    written: Offset,
    opened_at: Instant,
    /// When a packet was last queued.
    used_at: Instant,
    /// The end offset of the one packet whose queueing delay is being timed. Once that packet has
    /// been sent, the next to be queued is timed.
    timed_end: Offset,
    /// When the timed packet was queued.
    timed_at: Instant,
}

impl TunnelSender {
    /// Makes a sender that queues packets at once, although the control thread has yet to open
    /// `channel`.
    pub(super) fn new(now: Instant, channel: Arc<TunnelChannel>) -> Self {
        Self {
            channel,
            written: Offset(0),
            opened_at: now,
            used_at: now,
            timed_end: Offset::default(),
            timed_at: Instant::default(),
        }
    }

    fn has_failed(&self) -> bool {
        let progress = self.channel.region.control_block().progress();
        // If the control thread could not open the channel, it has dropped its reference.
        Arc::strong_count(&self.channel) == 1 || progress.peer.gone || progress.fault.is_some()
    }

    pub(super) fn needs_replacing(&self, now: Instant) -> bool {
        self.has_failed() && now > self.opened_at + REOPEN_AFTER
    }

    pub(super) fn is_idle(&self, now: Instant) -> bool {
        now > self.used_at + IDLE_TIMEOUT
    }

    /// Queues `message`, which is a packet behind its length prefix. Drops the packet if the
    /// channel has failed, its ring is full, or its queueing delay is too long.
    #[inline]
    pub(super) fn send(
        &mut self,
        now: Instant,
        worker: &mut Worker<SharedRings>,
        message: &[u8],
    ) -> Result<(), DropReason> {
        if self.has_failed() {
            return Err(DropReason::TunnelPeerDown);
        }
        let (region, end) = (&self.channel.region, self.written + message.len());
        let unsent = self
            .channel
            .id
            .get()
            .and_then(|&id| worker.mark_active_for_sending(id))
            .unwrap_or_default();
        let is_delayed = unsent < self.timed_end
            && now > self.timed_at + MAX_QUEUE_DELAY
            && self.written - unsent > MAX_MESSAGE;
        if is_delayed || end > region.control_block().progress().freed + region.window().bytes() {
            return Err(DropReason::TunnelFull);
        }
        if unsent >= self.timed_end {
            (self.timed_end, self.timed_at) = (end, now);
        }
        region.write(Ring::Send, self.written, message);
        region.control_block().set_written(end);
        (self.written, self.used_at) = (end, now);
        Ok(())
    }

    /// Marks the channel as closed, and has the worker notice that.
    pub(super) fn close(self, worker: &mut Worker<SharedRings>) {
        self.channel.gone.store(true, Relaxed);
        self.channel.id.get().map(|&id| worker.mark_active(id));
    }
}
