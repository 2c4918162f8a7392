//! A worker's send scheduler. For each peer it holds the worker's paths to that peer, and the
//! channels that wait for those paths.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use slab::Slab;

use crate::Rings;
use crate::association::AssociationId;
use crate::channel::Channel;

/// Channels that have something to send, served in round-robin order.
pub(super) type Queue<R> = VecDeque<Arc<Channel<R>>>;

/// One worker's paths and waiting channels for one peer. A channel is in at most one of the two
/// queues, and at most once.
pub(super) struct PeerQueue<R> {
    /// The slots of the paths in the worker's table.
    pub(super) paths: Vec<usize>,
    /// The latency channels, which are served first.
    pub(super) latency: Queue<R>,
    /// All other channels, and latency channels that had too large a backlog.
    pub(super) bulk: Queue<R>,
    /// This peer queue is listed in [`SendScheduler::active`].
    active: bool,
}

/// The peer queues of one worker, and the order in which they get to send.
pub(super) struct SendScheduler<R> {
    pub(super) peers: Slab<PeerQueue<R>>,
    /// The index in `peers` of each association's queue.
    by_association: FxHashMap<AssociationId, usize>,
    /// The indexes of the peer queues that may have something to send, served in round-robin order.
    /// A peer queue that only waits for an acknowledgement or a timer is not listed, so idle peers
    /// cost nothing.
    active: VecDeque<usize>,
}

impl<R: Rings> SendScheduler<R> {
    pub(super) fn new() -> Self {
        Self { peers: Slab::new(), by_association: FxHashMap::default(), active: VecDeque::new() }
    }

    /// The index of the association's peer queue, which is made if there is none.
    pub(super) fn index_of(&mut self, association: AssociationId) -> usize {
        *self.by_association.entry(association).or_insert_with(|| {
            self.active.reserve(self.peers.len() + 1);
            let [latency, bulk] = [(); 2].map(|()| VecDeque::with_capacity(4));
            self.peers.insert(PeerQueue { paths: Vec::new(), latency, bulk, active: false })
        })
    }

    pub(super) fn remove(&mut self, association: AssociationId) -> Option<PeerQueue<R>> {
        let index = self.by_association.remove(&association)?;
        self.active.retain(|&active| active != index);
        self.peers.try_remove(index)
    }

    /// Adds a channel to its peer's queue. The channel must not be queued here already.
    pub(super) fn enqueue(&mut self, channel: Arc<Channel<R>>) {
        // Another worker's message can arrive after the control side has had the peer queue
        // removed.
        if !channel.association.has_ended() {
            let index = self.index_of(channel.association.id);
            let PeerQueue { latency, bulk, .. } = &mut self.peers[index];
            if channel.steering.params.latency { latency } else { bulk }.push_back(channel);
            self.activate(index);
        }
    }

    /// Removes the association's closed channels from its peer queue.
    pub(super) fn drop_closed(&mut self, association: AssociationId) {
        if let Some(&index) = self.by_association.get(&association) {
            let PeerQueue { latency, bulk, .. } = &mut self.peers[index];
            [latency, bulk]
                .into_iter()
                .for_each(|queue| queue.retain(|channel| !channel.is_closed()));
        }
    }

    /// Gives the association's peer queue a turn, if it has a queue here.
    pub(super) fn reschedule(&mut self, association: AssociationId) {
        if let Some(&index) = self.by_association.get(&association) {
            self.activate(index);
        }
    }

    /// Lists a peer queue for a turn, unless it is listed already.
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

    /// Takes the peer queue whose turn is next off the list.
    pub(super) fn next_active(&mut self) -> Option<usize> {
        self.active.pop_front().inspect(|&index| self.peers[index].active = false)
    }
}
