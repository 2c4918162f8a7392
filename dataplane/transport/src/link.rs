//! What the control side and a worker say to each other. Neither ever waits for the other.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam_queue::{ArrayQueue, SegQueue};
use senic_keymgr::{ControlPacket, KeyPair};
use senic_wire::{ChannelId, DropReason, Fault, WorkerId};

use crate::association::AssociationId;
use crate::channel::Home;
use crate::path::Path;
use crate::{Instant, Load, PeerId, Route};

/// Threads that have been given work, and must be woken if they sleep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wakes {
    pub control: bool,
    workers: u64,
}

impl Wakes {
    pub fn workers(self) -> impl Iterator<Item = WorkerId> {
        members(self.workers).map(WorkerId)
    }

    pub(crate) fn add(&mut self, worker: WorkerId) {
        self.workers |= 1 << worker.0;
    }
}

/// The numbers of the bits that are set.
#[inline]
pub(crate) fn members(mut set: u64) -> impl Iterator<Item = usize> + Clone {
    std::iter::from_fn(move || {
        let lowest = set.trailing_zeros() as usize;
        set &= set.checked_sub(1)?;
        Some(lowest)
    })
}

pub(crate) struct Link<R> {
    pub(crate) commands: SegQueue<Command<R>>,
    pub(crate) events: SegQueue<Event<R>>,
    /// Control packets, and apart from them handshakes, which anyone can flood.
    pub(crate) packets: [ArrayQueue<(Route, ControlPacket)>; 2],
    drops: [AtomicU64; DropReason::ALL.len()],
}

impl<R> Link<R> {
    pub(crate) fn new(waiting_packets: usize) -> Arc<Self> {
        Arc::new(Self {
            commands: SegQueue::new(),
            events: SegQueue::new(),
            packets: [(); 2].map(|()| ArrayQueue::new(waiting_packets)),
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

/// To a worker, which obeys them in order. The control side does the allocating.
pub(crate) enum Command<R> {
    Send(Route, Box<ControlPacket>),
    AddPath(usize, Box<Path>),
    /// Keys that the peer is known to hold, and when they expire.
    AdoptKeys(usize, Box<KeyPair>, Instant),
    /// Keys that the peer will use when it has our answer.
    OfferKeys(usize, Box<KeyPair>, Instant),
    DrainPath(usize),
    RemovePath(usize),
    /// For all paths.
    Keepalive(Duration),
    /// Answered by [`Event::Pong`] if the path works.
    Ping(usize),
    Load(usize, Load),
    /// Answered by [`Event::Installed`].
    Install(Box<Home<R>>),
    /// The channel's far end is known now.
    Connected(ChannelId),
    /// Closes a channel that the peer has refused.
    Discard(ChannelId),
    /// Drops the association's paths and fails its channels.
    End(AssociationId, Fault),
}

/// From a worker.
pub(crate) enum Event<R> {
    /// One of the peer's paths has come up or gone down.
    Health(PeerId),
    /// One of the peer's paths needs new keys soon.
    Worn(PeerId),
    Pong(PeerId, Route, Duration),
    /// Frames for the channel would find it now.
    Installed(ChannelId),
    Closed(Box<Home<R>>),
}
