//! What workers say to each other, in batches through bounded lock-free queues.
//!
//! Each ordered pair of workers owns a fixed set of parcels, which go round: filled by one,
//! read by the other, sent back empty. When none has come back, notes with bytes are refused.
//! Other notes must not be lost, and pile up in the open parcel; the packets in flight bound them.

use std::sync::Arc;

use crossbeam_queue::ArrayQueue;
use senic_wire::{ChannelId, ChannelState, Fault, Offset, Protection, Span, WorkerId};

use crate::association::AssociationId;
use crate::channel::{Cargo, Channel, Fate};
use crate::link::{Wakes, members};

/// Bytes that a parcel carries: one batch of packets.
const PARCEL_BYTES: usize = 64 << 10;

/// Notes with bytes that a parcel carries. It has room for as many others again.
const PARCEL_NOTES: usize = 128;

pub(crate) enum Note<R> {
    /// To a path's worker: a sealed packet that the NIC put on another worker's queue.
    Packet { marked: bool },
    /// To any worker: the channel has something to send.
    Ready(Arc<Channel<R>>),
    /// To a worker that was told so: it has more now, which must not wait for a timer.
    Nudge(AssociationId),
    /// To a worker that was told so: one of the association's channels has closed.
    Retire(AssociationId),
    /// To all workers: the sender has dropped the association's paths, so no more news follows.
    Ended(AssociationId, Fault),
    /// To the channel's home.
    Home(ChannelId, News),
}

/// What a channel's home is told, by its own worker or another.
#[derive(Clone, Copy)]
pub(crate) enum News {
    /// Comes with the fragment's bytes. That of an unreliable channel names its bundle.
    Fragment(Origin, Offset, Option<Span>),
    State(Origin, ChannelState),
    Fate(Cargo, Fate),
    /// The worker found nothing to send, and needs a new [`Note::Ready`] to look again.
    Unlisted(WorkerId),
}

/// Whose packet a frame came in, and how that was protected.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub(crate) association: AssociationId,
    pub(crate) protection: Protection,
}

pub(crate) struct Parcel<R> {
    from: WorkerId,
    /// Each with the number of bytes that belong to it.
    notes: Vec<(Note<R>, usize)>,
    bytes: Vec<u8>,
}

impl<R> Parcel<R> {
    fn new(from: WorkerId) -> Self {
        let notes = Vec::with_capacity(2 * PARCEL_NOTES);
        Self { from, notes, bytes: Vec::with_capacity(PARCEL_BYTES) }
    }

    pub(crate) fn unpack(&mut self, mut read: impl FnMut(Note<R>, &mut [u8])) {
        let mut rest = &mut self.bytes[..];
        for (note, len) in self.notes.drain(..) {
            read(note, rest.split_off_mut(..len).unwrap_or_default());
        }
        self.bytes.clear();
    }
}

type Queue<R> = Arc<ArrayQueue<Parcel<R>>>;

/// One worker's dealings with one other.
struct Counterpart<R> {
    open: Parcel<R>,
    /// A stack, so that a light load keeps using the few parcels that are in the cache.
    spare: Vec<Parcel<R>>,
    their_inbox: Queue<R>,
    our_empties: Queue<R>,
    their_empties: Queue<R>,
}

impl<R> Counterpart<R> {
    fn dispatch(&mut self) -> bool {
        while !self.our_empties.is_empty() {
            self.spare.extend(self.our_empties.pop());
        }
        let Some(empty) = self.spare.pop() else { return false };
        // An inbox has a place for every parcel that can be sent to it.
        let _ = self.their_inbox.push(std::mem::replace(&mut self.open, empty));
        true
    }
}

pub(crate) struct Mail<R> {
    inbox: Queue<R>,
    /// By worker; `None` is this one.
    others: Vec<Option<Counterpart<R>>>,
    /// The workers whose open parcel has notes.
    unsent: u64,
}

impl<R> Mail<R> {
    /// Joins `workers` with each other, with `parcels` under way at most between any two.
    pub(crate) fn network(workers: usize, parcels: usize) -> Vec<Self> {
        let queues = |count: usize, size: usize| -> Vec<Queue<R>> {
            (0..count).map(|_| Arc::new(ArrayQueue::new(size))).collect()
        };
        let inboxes = queues(workers, workers * parcels);
        let empties = queues(workers * workers, parcels);
        let counterpart = |us: usize, them: usize| Counterpart {
            open: Parcel::new(WorkerId(us)),
            spare: (0..parcels).map(|_| Parcel::new(WorkerId(us))).collect(),
            their_inbox: inboxes[them].clone(),
            our_empties: empties[us * workers + them].clone(),
            their_empties: empties[them * workers + us].clone(),
        };
        let mail = |us: usize| Self {
            inbox: inboxes[us].clone(),
            others: (0..workers).map(|them| (them != us).then(|| counterpart(us, them))).collect(),
            unsent: 0,
        };
        (0..workers).map(mail).collect()
    }

    pub(crate) fn workers(&self) -> usize {
        self.others.len()
    }

    /// A note for a worker that does not exist is thrown away, here and below.
    pub(crate) fn post(&mut self, to: WorkerId, note: Note<R>) {
        if let Some(Some(other)) = self.others.get_mut(to.0) {
            other.open.notes.push((note, 0));
            self.unsent |= 1 << to.0;
        }
    }

    /// For what the network causes, and so may be refused. Returns whether it was taken.
    #[must_use]
    pub(crate) fn offer(&mut self, to: WorkerId, note: Note<R>, bytes: &[u8]) -> bool {
        let Some(Some(other)) = self.others.get_mut(to.0) else { return true };
        let full = other.open.bytes.len() + bytes.len() > PARCEL_BYTES
            || other.open.notes.len() >= PARCEL_NOTES;
        if full && !other.dispatch() {
            return false;
        }
        other.open.bytes.extend_from_slice(bytes);
        other.open.notes.push((note, bytes.len()));
        self.unsent |= 1 << to.0;
        true
    }

    pub(crate) fn flush(&mut self, wakes: &mut Wakes) {
        for to in members(self.unsent).map(WorkerId) {
            wakes.add(to);
            if self.others[to.0].as_mut().is_some_and(Counterpart::dispatch) {
                self.unsent &= !(1 << to.0);
            }
        }
    }

    /// After a flush: some notes still wait for an empty parcel.
    pub(crate) fn is_backed_up(&self) -> bool {
        self.unsent != 0
    }

    pub(crate) fn has_parcels(&self) -> bool {
        !self.inbox.is_empty()
    }

    #[inline]
    pub(crate) fn collect(&self) -> Option<Parcel<R>> {
        // Looking first spares the fence that popping from an empty queue costs.
        self.has_parcels().then(|| self.inbox.pop())?
    }

    pub(crate) fn give_back(&self, parcel: Parcel<R>) {
        if let Some(other) = &self.others[parcel.from.0] {
            // That queue has a place for each of the pair's parcels but the open one.
            let _ = other.their_empties.push(parcel);
        }
    }
}
