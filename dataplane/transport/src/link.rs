//! What a worker shares with the control side: the packets that it passes on, and counters of drops.
//! Neither side ever waits for the other.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_queue::ArrayQueue;
use senic_keymgr::ControlPacket;
use senic_wire::DropReason;

use crate::Route;

pub(crate) struct ControlLink {
    /// Received packets, not yet authenticated: control packets in the first queue, and handshake
    /// packets in the second, so that a flood of handshakes cannot push out control packets.
    pub(crate) packets: [ArrayQueue<(Route, ControlPacket)>; 2],
    /// Dropped packets, by [`DropReason`]: those that the worker dropped, and those that it passed on
    /// and the control side rejected.
    drops: [AtomicU64; DropReason::ALL.len()],
}

impl ControlLink {
    /// Each of the two queues holds `capacity` packets.
    pub(crate) fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self {
            packets: [(); 2].map(|()| ArrayQueue::new(capacity)),
            drops: Default::default(),
        })
    }

    pub(crate) fn count_drop(&self, reason: DropReason) {
        self.drops[reason as usize].fetch_add(1, Relaxed);
    }

    pub(crate) fn drops(&self, reason: DropReason) -> u64 {
        self.drops[reason as usize].load(Relaxed)
    }
}
