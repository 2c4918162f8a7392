//! The control side's table of all channels on this node.
//!
//! The table keeps a reference to each channel until no worker has one, so that a worker never pays
//! for freeing the rings.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use senic_wire::limits::MAX_CHANNELS;
use senic_wire::{ChannelId, WorkerId};
use slab::Slab;

use super::{ControlToEngine, Group, PeerId};
use crate::association::Association;
use crate::channel::{Channel, Steering};
use crate::{Instant, Rings};

/// How soon to check again on a closed channel that a worker still refers to.
const RELEASE_RETRY: Duration = Duration::from_millis(10);

/// Every channel that has not been released, whether it is opening, open or closed.
pub(super) struct Channels<R> {
    /// Indexed by the owner worker, and then by the slot in the channel's id.
    channels: Vec<Slab<Arc<Channel<R>>>>,
    /// Rises with each new channel and is part of its id, so that a reused slot gets a new id.
    generation: u64,
    /// The channels that their owners have closed, and that are not released yet.
    closed: Vec<ChannelId>,
    /// When to try to release the closed channels; [`Instant::NEVER`] if there are none.
    release_at: Instant,
}

impl<R: Rings> Channels<R> {
    pub(super) fn new(workers: usize, generation: u64) -> Self {
        let channels = (0..workers).map(|_| Slab::new()).collect();
        Self { channels, generation, closed: Vec::new(), release_at: Instant::NEVER }
    }

    /// Makes a channel and gives it an id. Returns `None` if `owner` has reached its limit on
    /// channels.
    pub(super) fn add(
        &mut self,
        owner: WorkerId,
        association: Arc<Association>,
        steering: Steering,
        rings: R,
    ) -> Option<Arc<Channel<R>>> {
        let slots = &mut self.channels[owner.0];
        (slots.len() < MAX_CHANNELS).then(|| {
            self.generation += 1;
            let id = ChannelId::new(owner, slots.vacant_key(), self.generation);
            slots
                .vacant_entry()
                .insert(Arc::new(Channel::new(id, association, steering, rings)))
                .clone()
        })
    }

    pub(super) fn get(&self, id: ChannelId) -> Option<&Arc<Channel<R>>> {
        self.channels.get(id.owner().0)?.get(id.slot()).filter(|channel| channel.id == id)
    }

    /// Applies a new configuration of rail groups to every channel.
    pub(super) fn apply_groups(&self, groups: &[Group]) {
        self.channels
            .iter()
            .flatten()
            .for_each(|(_, channel)| channel.steering.apply_groups(groups));
    }

    pub(super) fn peer_of(&self, id: ChannelId) -> Option<PeerId> {
        self.get(id).map(|channel| channel.association.peer)
    }

    pub(super) fn on_closed(&mut self, now: Instant, id: ChannelId) {
        self.closed.push(id);
        self.release_at = now;
    }

    pub(super) fn deadline(&self) -> Instant {
        self.release_at
    }

    /// Frees the closed channels that no worker refers to any more, and tells the engine of each.
    pub(super) fn release(&mut self, now: Instant, for_engine: &mut VecDeque<ControlToEngine>) {
        if now < self.release_at {
            return;
        }
        self.closed.retain(|&id| {
            let slots = &mut self.channels[id.owner().0];
            let held = Arc::strong_count(&slots[id.slot()]) > 1;
            if !held {
                slots.remove(id.slot());
                for_engine.push_back(ControlToEngine::Released(id));
            }
            held
        });
        self.release_at = if self.closed.is_empty() { Instant::NEVER } else { now + RELEASE_RETRY };
    }
}
