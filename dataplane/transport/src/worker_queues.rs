//! The queues between workers. Messages travel in batches, through bounded lock-free queues.
//!
//! Each ordered pair of workers owns a fixed set of batches, which circulate: the sender fills one,
//! and the receiver reads it and returns it empty. While the sender has no empty batch, messages
//! that carry bytes from the network are refused once the current batch is full. Other messages
//! must not be lost, so they pile up in the current batch. The packets in flight bound their
//! number.

use std::sync::Arc;

use crossbeam_queue::ArrayQueue;
use senic_wire::WorkerId;

use crate::messages::WorkerToWorker;
use crate::wakeups::{Wakeups, members};

/// The most bytes that one batch carries: as many as one burst of packets from the NIC.
const BATCH_BYTES: usize = 64 << 10;

/// [`WorkerQueues::try_send`] takes a batch as full at this many messages. A batch has room for as
/// many again, for the messages that cannot be refused.
const BATCH_MESSAGES: usize = 128;

/// Messages from one worker to another, handed over together.
pub(crate) struct Batch<R> {
    /// The sending worker, to which the empty batch returns.
    from: WorkerId,
    /// Each message, with how many of `bytes` belong to it.
    messages: Vec<(WorkerToWorker<R>, usize)>,
    /// The bytes attached to the messages, back to back and in the same order.
    bytes: Vec<u8>,
}

impl<R> Batch<R> {
    fn new(from: WorkerId) -> Self {
        let messages = Vec::with_capacity(2 * BATCH_MESSAGES);
        Self { from, messages, bytes: Vec::with_capacity(BATCH_BYTES) }
    }

    /// Calls `read` with each message and its bytes, and leaves the batch empty.
    pub(crate) fn unpack(&mut self, mut read: impl FnMut(WorkerToWorker<R>, &mut [u8])) {
        let mut rest = &mut self.bytes[..];
        for (message, len) in self.messages.drain(..) {
            read(message, rest.split_off_mut(..len).unwrap_or_default());
        }
        self.bytes.clear();
    }
}

type Queue<R> = Arc<ArrayQueue<Batch<R>>>;

/// This worker's end of the queues to and from one other worker.
struct QueuePair<R> {
    /// The batch that new messages for the other worker are added to.
    current: Batch<R>,
    /// Empty batches. This is a stack, so that a light load reuses the few that are in the cache.
    free: Vec<Batch<R>>,
    /// Where full batches for the other worker go.
    their_inbox: Queue<R>,
    /// Where the other worker returns this worker's batches.
    our_empties: Queue<R>,
    /// Where this worker returns the other worker's batches.
    their_empties: Queue<R>,
}

impl<R> QueuePair<R> {
    /// Sends the current batch and starts an empty one. Returns false, and sends nothing, if there
    /// is no empty batch.
    fn send_batch(&mut self) -> bool {
        while !self.our_empties.is_empty() {
            self.free.extend(self.our_empties.pop());
        }
        let Some(empty) = self.free.pop() else { return false };
        // The push cannot fail: an inbox has room for every batch that can be sent to it.
        let _ = self.their_inbox.push(std::mem::replace(&mut self.current, empty));
        true
    }
}

/// One worker's queues to and from all other workers.
pub(crate) struct WorkerQueues<R> {
    /// Full batches from all other workers.
    inbox: Queue<R>,
    /// Indexed by worker id. This worker's own entry is `None`.
    others: Vec<Option<QueuePair<R>>>,
    /// Bit n is set if the current batch for worker n holds messages.
    unsent: u64,
}

impl<R> WorkerQueues<R> {
    /// Makes the queues of `workers` workers, each joined to all others. At most `batches` batches
    /// can be on their way from one worker to another.
    pub(crate) fn mesh(workers: usize, batches: usize) -> Vec<Self> {
        let queues = |count: usize, size: usize| -> Vec<Queue<R>> {
            (0..count).map(|_| Arc::new(ArrayQueue::new(size))).collect()
        };
        let inboxes = queues(workers, workers * batches);
        let empties = queues(workers * workers, batches);
        let queue_pair = |us: usize, them: usize| QueuePair {
            current: Batch::new(WorkerId(us)),
            free: (0..batches).map(|_| Batch::new(WorkerId(us))).collect(),
            their_inbox: inboxes[them].clone(),
            our_empties: empties[us * workers + them].clone(),
            their_empties: empties[them * workers + us].clone(),
        };
        let worker_queues = |us: usize| Self {
            inbox: inboxes[us].clone(),
            others: (0..workers).map(|them| (them != us).then(|| queue_pair(us, them))).collect(),
            unsent: 0,
        };
        (0..workers).map(worker_queues).collect()
    }

    /// The number of workers, including this one.
    pub(crate) fn count(&self) -> usize {
        self.others.len()
    }

    /// Queues a message that must not be lost. A message for this worker itself, or for one that
    /// does not exist, is discarded.
    pub(crate) fn send(&mut self, to: WorkerId, message: WorkerToWorker<R>) {
        if let Some(Some(other)) = self.others.get_mut(to.0) {
            other.current.messages.push((message, 0));
            self.unsent |= 1 << to.0;
        }
    }

    /// Queues a message that a received packet has caused, with its bytes. Returns false if there
    /// is no room. A message for this worker itself, or for one that does not exist, is discarded
    /// and counts as taken.
    #[must_use]
    pub(crate) fn try_send(
        &mut self,
        to: WorkerId,
        message: WorkerToWorker<R>,
        bytes: &[u8],
    ) -> bool {
        let Some(Some(other)) = self.others.get_mut(to.0) else { return true };
        let full = other.current.bytes.len() + bytes.len() > BATCH_BYTES
            || other.current.messages.len() >= BATCH_MESSAGES;
        if full && !other.send_batch() {
            return false;
        }
        other.current.bytes.extend_from_slice(bytes);
        other.current.messages.push((message, bytes.len()));
        self.unsent |= 1 << to.0;
        true
    }

    /// Sends each batch that holds messages, if an empty one can replace it, and adds the receivers
    /// to `wakeups`.
    pub(crate) fn flush(&mut self, wakeups: &mut Wakeups) {
        for to in members(self.unsent).map(WorkerId) {
            wakeups.add(to);
            if self.others[to.0].as_mut().is_some_and(QueuePair::send_batch) {
                self.unsent &= !(1 << to.0);
            }
        }
    }

    /// Whether the last flush left messages unsent for want of an empty batch.
    pub(crate) fn is_backed_up(&self) -> bool {
        self.unsent != 0
    }

    /// Whether another worker has sent a batch that has not been received yet.
    pub(crate) fn has_batches(&self) -> bool {
        !self.inbox.is_empty()
    }

    #[inline]
    pub(crate) fn receive(&self) -> Option<Batch<R>> {
        // Checking first avoids the fence that popping from an empty queue costs.
        self.has_batches().then(|| self.inbox.pop())?
    }

    /// Returns a batch that has been unpacked to its sender.
    pub(crate) fn give_back(&self, batch: Batch<R>) {
        if let Some(other) = &self.others[batch.from.0] {
            // The push cannot fail: the queue has room for all of the sender's batches but the one
            // that it is filling.
            let _ = other.their_empties.push(batch);
        }
    }
}
