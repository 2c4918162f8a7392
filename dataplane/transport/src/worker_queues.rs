//! What workers say to each other, in batches through bounded lock-free queues.
//!
//! Each ordered pair of workers owns a fixed set of parcels, which go round: filled by one,
//! read by the other, sent back empty. When none has come back, messages with bytes are refused.
//! Other messages must not be lost, and pile up in the open batch; the packets in flight bound them.

use std::sync::Arc;

use crossbeam_queue::ArrayQueue;
use senic_wire::WorkerId;

use crate::messages::WorkerToWorker;
use crate::wakeups::{Wakeups, members};

/// Bytes that a batch carries: one batch of packets.
const BATCH_BYTES: usize = 64 << 10;

/// Messages with bytes that a batch carries. It has room for as many others again.
const BATCH_MESSAGES: usize = 128;

pub(crate) struct Batch<R> {
    from: WorkerId,
    /// Each with the number of bytes that belong to it.
    messages: Vec<(WorkerToWorker<R>, usize)>,
    bytes: Vec<u8>,
}

impl<R> Batch<R> {
    fn new(from: WorkerId) -> Self {
        let messages = Vec::with_capacity(2 * BATCH_MESSAGES);
        Self { from, messages, bytes: Vec::with_capacity(BATCH_BYTES) }
    }

    pub(crate) fn unpack(&mut self, mut read: impl FnMut(WorkerToWorker<R>, &mut [u8])) {
        let mut rest = &mut self.bytes[..];
        for (message, len) in self.messages.drain(..) {
            read(message, rest.split_off_mut(..len).unwrap_or_default());
        }
        self.bytes.clear();
    }
}

type Queue<R> = Arc<ArrayQueue<Batch<R>>>;

/// One worker's dealings with one other.
struct Neighbour<R> {
    open: Batch<R>,
    /// A stack, so that a light load keeps using the few parcels that are in the cache.
    spare: Vec<Batch<R>>,
    their_inbox: Queue<R>,
    our_empties: Queue<R>,
    their_empties: Queue<R>,
}

impl<R> Neighbour<R> {
    fn dispatch(&mut self) -> bool {
        while !self.our_empties.is_empty() {
            self.spare.extend(self.our_empties.pop());
        }
        let Some(empty) = self.spare.pop() else { return false };
        // An inbox has a place for every batch that can be sent to it.
        let _ = self.their_inbox.push(std::mem::replace(&mut self.open, empty));
        true
    }
}

pub(crate) struct WorkerQueues<R> {
    inbox: Queue<R>,
    /// By worker; `None` is this one.
    others: Vec<Option<Neighbour<R>>>,
    /// The workers whose open batch has messages.
    unsent: u64,
}

impl<R> WorkerQueues<R> {
    /// Joins `workers` with each other, with `batches` under way at most between any two.
    pub(crate) fn mesh(workers: usize, batches: usize) -> Vec<Self> {
        let queues = |count: usize, size: usize| -> Vec<Queue<R>> {
            (0..count).map(|_| Arc::new(ArrayQueue::new(size))).collect()
        };
        let inboxes = queues(workers, workers * batches);
        let empties = queues(workers * workers, batches);
        let neighbour = |us: usize, them: usize| Neighbour {
            open: Batch::new(WorkerId(us)),
            spare: (0..batches).map(|_| Batch::new(WorkerId(us))).collect(),
            their_inbox: inboxes[them].clone(),
            our_empties: empties[us * workers + them].clone(),
            their_empties: empties[them * workers + us].clone(),
        };
        let of_worker = |us: usize| Self {
            inbox: inboxes[us].clone(),
            others: (0..workers).map(|them| (them != us).then(|| neighbour(us, them))).collect(),
            unsent: 0,
        };
        (0..workers).map(of_worker).collect()
    }

    pub(crate) fn count(&self) -> usize {
        self.others.len()
    }

    /// A message for a worker that does not exist is thrown away, here and below.
    pub(crate) fn send(&mut self, to: WorkerId, message: WorkerToWorker<R>) {
        if let Some(Some(other)) = self.others.get_mut(to.0) {
            other.open.messages.push((message, 0));
            self.unsent |= 1 << to.0;
        }
    }

    /// For what the network causes, and so may be refused. Returns whether it was taken.
    #[must_use]
    pub(crate) fn try_send(
        &mut self,
        to: WorkerId,
        message: WorkerToWorker<R>,
        bytes: &[u8],
    ) -> bool {
        let Some(Some(other)) = self.others.get_mut(to.0) else { return true };
        let full = other.open.bytes.len() + bytes.len() > BATCH_BYTES
            || other.open.messages.len() >= BATCH_MESSAGES;
        if full && !other.dispatch() {
            return false;
        }
        other.open.bytes.extend_from_slice(bytes);
        other.open.messages.push((message, bytes.len()));
        self.unsent |= 1 << to.0;
        true
    }

    pub(crate) fn flush(&mut self, wakeups: &mut Wakeups) {
        for to in members(self.unsent).map(WorkerId) {
            wakeups.add(to);
            if self.others[to.0].as_mut().is_some_and(Neighbour::dispatch) {
                self.unsent &= !(1 << to.0);
            }
        }
    }

    /// After a flush: some messages still wait for an empty batch.
    pub(crate) fn is_backed_up(&self) -> bool {
        self.unsent != 0
    }

    pub(crate) fn has_batches(&self) -> bool {
        !self.inbox.is_empty()
    }

    #[inline]
    pub(crate) fn receive(&self) -> Option<Batch<R>> {
        // Looking first spares the fence that popping from an empty queue costs.
        self.has_batches().then(|| self.inbox.pop())?
    }

    pub(crate) fn give_back(&self, batch: Batch<R>) {
        if let Some(other) = &self.others[batch.from.0] {
            // That queue has a place for each of the pair's parcels but the open one.
            let _ = other.their_empties.push(batch);
        }
    }
}
