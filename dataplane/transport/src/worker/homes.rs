//! The channels whose home a worker is: which of them it watches, and who else sends for them.

use std::time::Duration;

use rustc_hash::FxHashMap;

use senic_wire::{ChannelId, Fault, WorkerId};

use super::Office;
use super::lanes::Lanes;
use crate::association::AssociationId;
use crate::channel::Home;
use crate::link::{Event, members};
use crate::mail::{News, Note, Origin};
use crate::path::Outbox;
use crate::{Instant, Rings};

/// A channel that has been quiet for this long is parked, so that a poll costs no more with many
/// idle channels than with none. Its application then pays one system call to be noticed.
const PARK_AFTER: Duration = Duration::from_millis(1);

/// Beyond this many, a channel is parked as soon as one poll finds it quiet. Looking at them all
/// would cost more than the system calls.
const MOST_WATCHED: usize = 64;

pub(super) struct Homes<R> {
    /// By the slot in the channel's id.
    slots: Vec<Option<Resident<R>>>,
    /// The slots that every poll looks at.
    watched: Vec<usize>,
    /// How many workers have said that each has ended.
    ending: FxHashMap<AssociationId, usize>,
}

struct Resident<R> {
    home: Box<Home<R>>,
    id: ChannelId,
    /// The workers that have the channel in a lane, or a note on the way that says so.
    listed: u64,
    watched: bool,
    /// Something has happened since the last poll.
    stirred: bool,
    stirred_at: Instant,
    /// The application did something just as the channel was to be parked.
    wrote: bool,
}

impl<R: Rings> Resident<R> {
    /// Returns whether it stays parked.
    fn park(&mut self, worker: WorkerId) -> bool {
        let unlisted =
            |this: &Self| this.listed >> worker.0 & 1 == 0 && this.home.channel.has_work();
        if self.stirred {
            return false;
        }
        self.home.channel.rings.park();
        self.wrote = self.home.service();
        if self.wrote || unlisted(self) {
            self.home.channel.rings.unpark();
            self.stirred = true;
        }
        self.watched = self.stirred;
        !self.watched
    }
}

impl<R: Rings> Homes<R> {
    pub(super) fn new() -> Self {
        Self { slots: Vec::new(), watched: Vec::new(), ending: FxHashMap::default() }
    }

    pub(super) fn install(&mut self, home: Box<Home<R>>) {
        let id = home.channel.id;
        if id.slot() >= self.slots.len() {
            self.slots.resize_with(id.slot() + 1, || None);
            self.watched.reserve(self.slots.len());
        }
        let stirred_at = Instant(0);
        self.slots[id.slot()] = Some(Resident {
            home,
            id,
            listed: 0,
            watched: false,
            stirred: false,
            stirred_at,
            wrote: false,
        });
        self.rouse(id);
    }

    pub(super) fn rouse(&mut self, id: ChannelId) -> Option<&Home<R>> {
        self.stir(id).map(|resident| &*resident.home)
    }

    #[inline]
    fn stir(&mut self, id: ChannelId) -> Option<&mut Resident<R>> {
        let resident = self.slots.get_mut(id.slot())?.as_mut().filter(|found| found.id == id)?;
        resident.stirred = true;
        if !std::mem::replace(&mut resident.watched, true) {
            resident.home.channel.rings.unpark();
            self.watched.push(id.slot());
        }
        Some(resident)
    }

    /// News of a channel that has closed, or from a peer that it does not belong to, is ignored.
    #[inline]
    pub(super) fn tell(&mut self, id: ChannelId, news: News, bytes: &[u8]) {
        let Some(Resident { home, listed, .. }) = self.stir(id) else { return };
        let Origin { association: own, protection: least } = home.expected;
        match news {
            News::Fragment(from, ..) | News::State(from, _) if from.association != own => {}
            News::Fragment(from, ..) | News::State(from, _) if !from.protection.meets(least) => {
                home.fail(Fault::PeerMisbehaved)
            }
            News::Fragment(_, offset, bundle) => home.on_fragment(offset, bundle, bytes),
            News::State(_, state) => home.on_state(state),
            News::Fate(cargo, fate) => home.on_fate(cargo, fate),
            News::Unlisted(worker) => *listed &= !(1 << worker.0),
        }
    }

    /// Returns whether all stay parked.
    pub(super) fn park_all(&mut self, worker: WorkerId) -> bool {
        let slots = &mut self.slots;
        self.watched.retain(|&slot| slots[slot].as_mut().is_some_and(|one| !one.park(worker)));
        self.watched.is_empty()
    }
}

impl<R: Rings> Office<R> {
    /// Looks at the watched channels, and puts those with something to send in their lanes.
    /// Returns whether any had something new.
    pub(super) fn service_homes(&mut self, now: Instant, lanes: &mut Lanes<R>) -> bool {
        let (mut busy, mut place) = (false, 0);
        while let Some(&slot) = self.homes.watched.get(place) {
            let Some(resident) = &mut self.homes.slots[slot] else { break };
            let wrote = resident.home.service() | std::mem::take(&mut resident.wrote);
            let busy_now = wrote | std::mem::take(&mut resident.stirred);
            if busy_now {
                (resident.stirred_at, busy) = (now, true);
            }
            let channel = &resident.home.channel;
            if wrote && channel.steering.is_eager() {
                for worker in members(resident.listed).map(WorkerId) {
                    if worker == self.id {
                        lanes.nudge(channel.association.id);
                    } else {
                        self.mail.post(worker, Note::Nudge(channel.association.id));
                    }
                }
            }
            if resident.listed >> self.id.0 & 1 == 0 && channel.has_work() {
                resident.listed |= 1 << self.id.0;
                lanes.list(channel.clone());
            }
            if resident.home.is_done() {
                self.homes.watched.swap_remove(place);
                self.close(slot, lanes);
            } else if (place >= MOST_WATCHED && !busy_now || now > resident.stirred_at + PARK_AFTER)
                && resident.park(self.id)
            {
                self.homes.watched.swap_remove(place);
            } else {
                place += 1;
            }
        }
        busy
    }

    /// Tells the other workers of what this one's own paths could not take. A small message thus
    /// leaves without crossing threads, and a large one is striped.
    pub(super) fn call_for_help(&mut self) {
        let others = u64::MAX >> (64 - self.mail.workers()) & !(1 << self.id.0);
        for &slot in self.homes.watched.iter().filter(|_| others != 0) {
            let Some(Resident { home, listed, .. }) = &mut self.homes.slots[slot] else { continue };
            if others & !*listed != 0 && home.channel.has_work() {
                for worker in members(others & !*listed).map(WorkerId) {
                    self.mail.post(worker, Note::Ready(home.channel.clone()));
                }
                *listed |= others;
            }
        }
    }

    pub(super) fn discard(&mut self, id: ChannelId, lanes: &mut Lanes<R>) {
        if self.homes.stir(id).is_some() {
            self.homes.watched.retain(|&slot| slot != id.slot());
            self.close(id.slot(), lanes);
        }
    }

    /// Fails the association's channels once every worker has said that it has ended. Until then,
    /// bytes that the peer has seen acknowledged may still be in the mail.
    pub(super) fn on_ended(
        &mut self,
        association: AssociationId,
        fault: Fault,
        lanes: &mut Lanes<R>,
    ) {
        let count = self.homes.ending.entry(association).or_default();
        *count += 1;
        if *count == self.mail.workers() {
            self.homes.ending.remove(&association);
            self.fail_all(association, fault, lanes);
        }
    }

    fn fail_all(&mut self, association: AssociationId, fault: Fault, lanes: &mut Lanes<R>) {
        for slot in 0..self.homes.slots.len() {
            if let Some(Resident { home, .. }) = &mut self.homes.slots[slot]
                && home.channel.association.id == association
            {
                home.fail(fault);
                home.service();
                self.close(slot, lanes);
            }
        }
        self.homes.watched.retain(|&slot| self.homes.slots[slot].is_some());
    }

    /// The caller takes the slot off the watched list.
    fn close(&mut self, slot: usize, lanes: &mut Lanes<R>) {
        let Some(Resident { mut home, listed, .. }) = self.homes.slots[slot].take() else { return };
        home.set_stalled(false);
        home.channel.close();
        let association = home.channel.association.id;
        for worker in members(listed).map(WorkerId) {
            if worker == self.id {
                lanes.drop_closed(association);
            } else {
                self.mail.post(worker, Note::Retire(association));
            }
        }
        self.event(Event::Closed(home));
    }
}
