//! The control side's table of all channels on this node.
//!
//! The table keeps a reference to each channel until no worker has one, so that a worker never pays
//! for freeing the rings.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use senic_wire::limits::{MAX_CHANNELS, MAX_WORKERS};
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
    /// Indexed by the worker, and then by the slot, in the channel's id.
    channels: Vec<Slab<Arc<Channel<R>>>>,
    /// Rises with each new channel and is part of its id, so that a reused slot gets a new id.
    generation: u64,
    /// The channels that their owners have closed, and that are not released yet.
    closed: Vec<ChannelId>,
    /// When to try to release the closed channels; [`Instant::NEVER`] if there are none.
    release_at: Instant,
}

impl<R: Rings> Channels<R> {
    pub(super) fn new(generation: u64) -> Self {
        let channels = (0..MAX_WORKERS).map(|_| Slab::new()).collect();
        Self { channels, generation, closed: Vec::new(), release_at: Instant::NEVER }
    }

    /// Makes a table of channels that have their ids already. Returns `None` if two share a slot.
    pub(super) fn restored(generation: u64, restored: Vec<Arc<Channel<R>>>) -> Option<Self> {
        let (count, mut by_worker) = (restored.len(), vec![Vec::new(); MAX_WORKERS]);
        for channel in restored {
            by_worker[channel.id.worker().0].push((channel.id.slot(), channel));
        }
        let channels = Vec::from_iter(by_worker.into_iter().map(Slab::from_iter));
        (channels.iter().map(Slab::len).sum::<usize>() == count)
            .then(|| Self { channels, ..Self::new(generation) })
    }

    pub(super) fn generation(&self) -> u64 {
        self.generation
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
            self.generation = self.generation.wrapping_add(1);
            let id = ChannelId::new(owner, slots.vacant_key(), self.generation);
            slots
                .vacant_entry()
                .insert(Arc::new(Channel::new(id, association, steering, rings)))
                .clone()
        })
    }

    pub(super) fn get(&self, id: ChannelId) -> Option<&Arc<Channel<R>>> {
        self.channels.get(id.worker().0)?.get(id.slot()).filter(|channel| channel.id == id)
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
            let slots = &mut self.channels[id.worker().0];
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
