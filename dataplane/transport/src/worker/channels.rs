//! The channels that a worker owns: which of them it polls, and which workers send for them.
//!
//! A channel is either polled or parked. Every poll reads a polled channel's control block. A parked
//! channel costs nothing until a packet, a message or its application's doorbell marks it active.

use std::time::Duration;

use rustc_hash::FxHashMap;
use senic_wire::{ChannelId, Fault, WorkerId};

use super::outbox::Outbox;
use super::scheduler::SendScheduler;
use crate::association::AssociationId;
use crate::channel::{Channel, Origin, OwnedChannel};
use crate::messages::{PathToOwner, WorkerToControl, WorkerToWorker};
use crate::wakeups::members;
use crate::{Instant, Rings};

/// A channel that has been quiet for this long is parked, so that a poll costs no more with many
/// idle channels than with none. Its application then pays one system call to be noticed.
const PARK_AFTER: Duration = Duration::from_millis(1);

/// Beyond this many polled channels, one is parked as soon as a poll finds it quiet. Looking at them
/// all would cost more than the system calls.
const MOST_POLLED: usize = 64;

pub(super) struct OwnedChannels<R> {
    worker: WorkerId,
    /// The adopted channels come first. The others follow, in the order of the slots in their ids.
    slots: Vec<Option<Slot<R>>>,
    /// The index in `slots` of each channel whose id names a worker that a hand-over has done away with.
    adopted: FxHashMap<ChannelId, usize>,
    /// The slots of the channels that are not parked.
    polled: Vec<usize>,
    /// For each association that is ending, how many workers have dropped its paths.
    ending: FxHashMap<AssociationId, usize>,
}

struct Slot<R> {
    owned: Box<OwnedChannel<R>>,
    /// A copy of the channel's id, so that a look-up touches less memory.
    id: ChannelId,
    /// Bit n is set if worker n has the channel in its send queue, or has been told to put it there.
    queued_by: u64,
    is_polled: bool,
    /// Something has happened to the channel since the last poll.
    is_active: bool,
    /// The last poll that found the channel active.
    active_at: Instant,
    /// The application changed something just as the channel was to be parked.
    wrote_while_parking: bool,
}

impl<R: Rings> Slot<R> {
    /// The channel has something to send, and is not in this worker's send queue.
    fn needs_queueing(&self, worker: WorkerId) -> bool {
        self.queued_by >> worker.0 & 1 == 0 && self.owned.channel.has_work()
    }

    /// Parks the channel unless it turns out to have work. Returns whether it is parked.
    fn try_park(&mut self, now: Instant, outbox: &mut Outbox<R>) -> bool {
        if self.is_active {
            return false;
        }
        self.owned.channel.rings.park();
        self.wrote_while_parking = self.owned.service(now, &mut outbox.follow_up);
        if self.wrote_while_parking || self.needs_queueing(outbox.id) {
            self.owned.channel.rings.unpark();
            self.is_active = true;
        }
        self.is_polled = self.is_active;
        !self.is_polled
    }

    /// Has each worker that queues the channel look at its peer again.
    fn reschedule(&self, scheduler: &mut SendScheduler<R>, outbox: &mut Outbox<R>) {
        let association = self.owned.channel.association.id;
        for worker in members(self.queued_by).map(WorkerId) {
            if worker == outbox.id {
                scheduler.reschedule(association);
            } else {
                outbox.workers.send(worker, WorkerToWorker::Reschedule(association));
            }
        }
    }
}

impl<R: Rings> OwnedChannels<R> {
    pub(super) fn new(worker: WorkerId) -> Self {
        let (slots, adopted, polled, ending) = Default::default();
        Self { worker, slots, adopted, polled, ending }
    }

    /// Where in `slots` the channel is, if it is open.
    #[inline]
    fn index_of(&self, id: ChannelId) -> Option<usize> {
        if id.worker() == self.worker {
            Some(self.adopted.len() + id.slot())
        } else {
            self.adopted.get(&id).copied()
        }
    }

    /// Installs the channels of a hand-over as parked ones. There must be no others yet.
    pub(super) fn install_restored(&mut self, channels: Vec<OwnedChannel<R>>) {
        let ids = channels.iter().map(|owned| owned.channel.id);
        self.adopted = ids.filter(|id| id.worker() != self.worker).zip(0..).collect();
        channels.into_iter().for_each(|owned| self.insert(owned.into()));
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut OwnedChannel<R>> {
        self.slots.iter_mut().flatten().map(|slot| &mut *slot.owned)
    }

    pub(super) fn install(&mut self, owned: Box<OwnedChannel<R>>) {
        let id = owned.channel.id;
        self.insert(owned);
        self.activate(id);
    }

    fn insert(&mut self, owned: Box<OwnedChannel<R>>) {
        let id = owned.channel.id;
        let Some(index) = self.index_of(id) else { return };
        if index >= self.slots.len() {
            self.slots.resize_with(index + 1, || None);
            self.polled.reserve(self.slots.len());
        }
        self.slots[index] = Some(Slot {
            owned,
            id,
            queued_by: 0,
            is_polled: false,
            is_active: false,
            active_at: Instant(0),
            wrote_while_parking: false,
        });
    }

    /// The channel, unless it has closed.
    pub(super) fn get(&self, id: ChannelId) -> Option<&Channel<R>> {
        let slot = self.slots.get(self.index_of(id)?)?.as_ref().filter(|found| found.id == id)?;
        Some(&slot.owned.channel)
    }

    /// Has the next poll look at the channel, and returns it unless it has closed.
    pub(super) fn mark_active(&mut self, id: ChannelId) -> Option<&Channel<R>> {
        self.activate(id).map(|slot| &*slot.owned.channel)
    }

    #[inline]
    fn activate(&mut self, id: ChannelId) -> Option<&mut Slot<R>> {
        let index = self.index_of(id)?;
        let slot = self.slots.get_mut(index)?.as_mut().filter(|found| found.id == id)?;
        slot.is_active = true;
        if !std::mem::replace(&mut slot.is_polled, true) {
            slot.owned.channel.rings.unpark();
            self.polled.push(index);
        }
        Some(slot)
    }

    /// A message for a channel that has closed is ignored, and so is a frame from a peer that the
    /// channel does not belong to.
    #[inline]
    pub(super) fn deliver(&mut self, id: ChannelId, message: PathToOwner, bytes: &[u8]) {
        use PathToOwner::{Dequeued, Fragment, Outcome, State};
        let Some(Slot { owned, queued_by, .. }) = self.activate(id) else { return };
        let Origin { association, protection } = owned.expected;
        match message {
            Fragment(from, ..) | State(from, _) if from.association != association => {}
            Fragment(from, ..) | State(from, _) if !from.protection.meets(protection) => {
                owned.fail(Fault::PeerMisbehaved)
            }
            Fragment(_, offset, bundle) => owned.on_fragment(offset, bundle, bytes),
            State(_, state) => owned.on_state(state),
            Outcome(frames, outcome) => owned.on_outcome(frames, outcome),
            Dequeued(worker) => *queued_by &= !(1 << worker.0),
        }
    }

    /// Parks every channel that has no work. Returns whether that is all of them.
    pub(super) fn park_all(&mut self, now: Instant, outbox: &mut Outbox<R>) -> bool {
        let slots = &mut self.slots;
        self.polled
            .retain(|&index| slots[index].as_mut().is_some_and(|slot| !slot.try_park(now, outbox)));
        self.polled.is_empty()
    }

    /// Catches up with each polled channel's application, and queues the channels that have something
    /// to send. Returns whether any channel was active.
    pub(super) fn service(
        &mut self,
        now: Instant,
        scheduler: &mut SendScheduler<R>,
        outbox: &mut Outbox<R>,
    ) -> bool {
        let (mut any_active, mut position) = (false, 0);
        while let Some(&index) = self.polled.get(position) {
            let Some(slot) = &mut self.slots[index] else { break };
            let wrote = slot.owned.service(now, &mut outbox.follow_up)
                | std::mem::take(&mut slot.wrote_while_parking);
            let is_active = wrote | std::mem::take(&mut slot.is_active);
            if is_active {
                (slot.active_at, any_active) = (now, true);
            }
            if wrote && slot.owned.channel.steering.is_eager() {
                slot.reschedule(scheduler, outbox);
            }
            if slot.needs_queueing(outbox.id) {
                slot.queued_by |= 1 << outbox.id.0;
                scheduler.enqueue(slot.owned.channel.clone());
            }
            let is_quiet =
                position >= MOST_POLLED && !is_active || now > slot.active_at + PARK_AFTER;
            if slot.owned.is_done() {
                self.polled.swap_remove(position);
                self.close(index, scheduler, outbox);
            } else if is_quiet && slot.try_park(now, outbox) {
                self.polled.swap_remove(position);
            } else {
                position += 1;
            }
        }
        any_active
    }

    /// Offers the other workers what this worker's own paths could not take. A small message thus
    /// leaves without crossing threads, and a large one is striped.
    pub(super) fn share_backlog(&mut self, outbox: &mut Outbox<R>) {
        let others = u64::MAX >> (64 - outbox.workers.count()) & !(1 << outbox.id.0);
        for &index in self.polled.iter().filter(|_| others != 0) {
            let Some(Slot { owned, queued_by, .. }) = &mut self.slots[index] else { continue };
            if others & !*queued_by != 0 && owned.channel.has_work() {
                for worker in members(others & !*queued_by).map(WorkerId) {
                    outbox.workers.send(worker, WorkerToWorker::Ready(owned.channel.clone()));
                }
                *queued_by |= others;
            }
        }
    }

    /// Closes a channel that never opened.
    pub(super) fn discard(
        &mut self,
        id: ChannelId,
        scheduler: &mut SendScheduler<R>,
        outbox: &mut Outbox<R>,
    ) {
        if let Some(index) = self.index_of(id).filter(|_| self.get(id).is_some()) {
            self.polled.retain(|&polled| polled != index);
            self.close(index, scheduler, outbox);
        }
    }

    /// Notes that one more worker has dropped the association's paths, and fails its channels after
    /// the last. Until then, bytes that the peer has seen acknowledged may still be in a queue.
    pub(super) fn on_ended(
        &mut self,
        now: Instant,
        association: AssociationId,
        fault: Fault,
        scheduler: &mut SendScheduler<R>,
        outbox: &mut Outbox<R>,
    ) {
        let count = self.ending.entry(association).or_default();
        *count += 1;
        if *count < outbox.workers.count() {
            return;
        }
        self.ending.remove(&association);
        for index in 0..self.slots.len() {
            if let Some(Slot { owned, .. }) = &mut self.slots[index]
                && owned.channel.association.id == association
            {
                owned.fail(fault);
                owned.service(now, &mut outbox.follow_up);
                self.close(index, scheduler, outbox);
            }
        }
        self.polled.retain(|&index| self.slots[index].is_some());
    }

    /// Hands the channel back to the control side. The caller takes the slot out of `polled`.
    fn close(&mut self, index: usize, scheduler: &mut SendScheduler<R>, outbox: &mut Outbox<R>) {
        let Some(Slot { mut owned, queued_by, .. }) = self.slots[index].take() else { return };
        owned.set_stalled(false);
        owned.channel.close();
        let association = owned.channel.association.id;
        for worker in members(queued_by).map(WorkerId) {
            if worker == outbox.id {
                scheduler.drop_closed(association);
            } else {
                outbox.workers.send(worker, WorkerToWorker::ChannelClosed(association));
            }
        }
        outbox.for_control.push(WorkerToControl::Closed(owned));
    }
}
