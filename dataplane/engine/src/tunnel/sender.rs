//! The sending end of a channel, which keeps its queue short.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use senic_ipc::Ring;
use senic_transport::{Instant, Worker};
use senic_wire::tunnel::MAX_MESSAGE;
use senic_wire::{DropReason, Offset};

use crate::rings::{SharedRings, TunnelChannel};

/// Packets are dropped while one has waited this long for a path. That outlasts a rail's failure,
/// and a thread's wait for its core.
const LONGEST_WAIT: Duration = Duration::from_millis(10);

/// How long a channel that has failed is not replaced.
const RETRY: Duration = Duration::from_millis(50);

/// An unused channel gives its memory back after this long.
const IDLE: Duration = Duration::from_secs(60);

pub(super) struct TunnelSender {
    channel: Arc<TunnelChannel>,
    written: Offset,
    opened_at: Instant,
    used_at: Instant,
    /// The end of one packet, and when it was admitted. The next is chosen when it has left.
    marker: (Offset, Instant),
}

impl TunnelSender {
    /// The channel takes packets at once, although it is yet to be opened.
    pub(super) fn new(now: Instant, channel: Arc<TunnelChannel>) -> Self {
        Self {
            channel,
            written: Offset(0),
            opened_at: now,
            used_at: now,
            marker: Default::default(),
        }
    }

    fn has_failed(&self) -> bool {
        let progress = self.channel.region.control_block().progress();
        // Nobody else holds a channel that could not be opened.
        Arc::strong_count(&self.channel) == 1 || progress.peer.gone || progress.fault.is_some()
    }

    pub(super) fn needs_replacing(&self, now: Instant) -> bool {
        self.has_failed() && now > self.opened_at + RETRY
    }

    pub(super) fn is_idle(&self, now: Instant) -> bool {
        now > self.used_at + IDLE
    }

    /// `message` has its length in front.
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
        let is_late = unsent < self.marker.0
            && now > self.marker.1 + LONGEST_WAIT
            && self.written - unsent > MAX_MESSAGE;
        if is_late || end > region.control_block().progress().freed + region.window().bytes() {
            return Err(DropReason::TunnelFull);
        }
        if unsent >= self.marker.0 {
            self.marker = (end, now);
        }
        region.write(Ring::Send, self.written, message);
        region.control_block().set_written(end);
        (self.written, self.used_at) = (end, now);
        Ok(())
    }

    pub(super) fn close(self, worker: &mut Worker<SharedRings>) {
        self.channel.gone.store(true, Relaxed);
        self.channel.id.get().map(|&id| worker.mark_active(id));
    }
}
