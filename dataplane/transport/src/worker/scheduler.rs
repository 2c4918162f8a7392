//! For each peer, a worker's paths to it and the channels that wait for them.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use slab::Slab;

use crate::Rings;
use crate::association::AssociationId;
use crate::channel::Channel;

pub(super) type Queue<R> = VecDeque<Arc<Channel<R>>>;

pub(super) struct PeerQueue<R> {
    pub(super) paths: Vec<usize>,
    /// Each is served in turn, the urgent first. A channel is in one of them, once at most.
    pub(super) urgent: Queue<R>,
    pub(super) ready: Queue<R>,
    active: bool,
}

pub(super) struct SendScheduler<R> {
    pub(super) peers: Slab<PeerQueue<R>>,
    by_association: FxHashMap<AssociationId, usize>,
    /// The lanes that may have something to send, served in turn. A lane that only waits for an
    /// acknowledgement or a timer is not among them, so idle peers cost nothing.
    active: VecDeque<usize>,
}

impl<R: Rings> SendScheduler<R> {
    pub(super) fn new() -> Self {
        Self { peers: Slab::new(), by_association: FxHashMap::default(), active: VecDeque::new() }
    }

    /// Makes the lane if need be.
    pub(super) fn index_of(&mut self, association: AssociationId) -> usize {
        *self.by_association.entry(association).or_insert_with(|| {
            self.active.reserve(self.peers.len() + 1);
            let [urgent, ready] = [(); 2].map(|()| VecDeque::with_capacity(4));
            self.peers.insert(PeerQueue { paths: Vec::new(), urgent, ready, active: false })
        })
    }

    pub(super) fn remove(&mut self, association: AssociationId) -> Option<PeerQueue<R>> {
        let index = self.by_association.remove(&association)?;
        self.active.retain(|&active| active != index);
        self.peers.try_remove(index)
    }

    pub(super) fn enqueue(&mut self, channel: Arc<Channel<R>>) {
        // Mail can come after the command that removed the lane.
        if !channel.association.has_ended() {
            let index = self.index_of(channel.association.id);
            let PeerQueue { urgent, ready, .. } = &mut self.peers[index];
            if channel.steering.params.latency { urgent } else { ready }.push_back(channel);
            self.activate(index);
        }
    }

    pub(super) fn drop_closed(&mut self, association: AssociationId) {
        if let Some(&index) = self.by_association.get(&association) {
            let PeerQueue { urgent, ready, .. } = &mut self.peers[index];
            [urgent, ready]
                .into_iter()
                .for_each(|queue| queue.retain(|channel| !channel.is_closed()));
        }
    }

    pub(super) fn reschedule(&mut self, association: AssociationId) {
        if let Some(&index) = self.by_association.get(&association) {
            self.activate(index);
        }
    }

    #[inline]
    pub(super) fn activate(&mut self, index: usize) {
        if !std::mem::replace(&mut self.peers[index].active, true) {
            self.active.push_back(index);
        }
    }

    pub(super) fn any_active(&self) -> bool {
        !self.active.is_empty()
    }

    pub(super) fn active_count(&self) -> usize {
        self.active.len()
    }

    pub(super) fn next_active(&mut self) -> Option<usize> {
        self.active.pop_front().inspect(|&index| self.peers[index].active = false)
    }
}
