//! The data plane of one thread: its paths, and the channels whose home it is.
//!
//! The thread repeats: [`receive`](Worker::receive) what has arrived, [`poll`](Worker::poll),
//! wake whom [`take_wakes`](Worker::take_wakes) names. When polling finds nothing to do and
//! [`park`](Worker::park) agrees, it may sleep until [`deadline`](Worker::deadline).

mod commands;
mod homes;
mod lanes;

mod receive;
mod transmit;

use std::sync::Arc;
use std::time::Duration;

use senic_wire::{ChannelId, DropReason, Offset, WorkerId};

use self::homes::Homes;
use self::lanes::Lanes;
use crate::association::AssociationId;
use crate::channel::{Cargo, Fate};
use crate::link::{Event, Link, Wakes};
use crate::mail::{Mail, News, Note};
use crate::path::{Outbox, Path};
use crate::timers::Timers;
use crate::{Instant, Rings, Route};

/// How soon to try again when a rail or another worker's queue is full. Nothing wakes a worker
/// when they drain.
const RETRY: Duration = Duration::from_micros(50);

/// Parcels read in one poll, so that a busy neighbour cannot keep a worker from its own rails.
const PARCELS_PER_POLL: usize = 8;

/// A worker's rails, for sending.
pub trait Nic {
    /// How many packets of up to `size` bytes can be sent by the route now.
    fn room(&mut self, route: Route, size: usize) -> usize;

    /// Lends `fill` a buffer of `size` bytes, and sends as many as it returns. With no room, it
    /// does not call `fill`.
    fn send(&mut self, route: Route, size: usize, fill: impl FnOnce(&mut [u8]) -> Option<usize>);
}

pub struct Worker<R> {
    /// By the slot that the control side chose.
    paths: Vec<Option<LanePath>>,
    timers: Timers,
    lanes: Lanes<R>,
    office: Office<R>,
    retry_at: Instant,
}

struct LanePath {
    path: Box<Path>,
    lane: usize,
    /// Copied from the path's, so that a packet touches less memory.
    association: AssociationId,
}

/// Takes news to whichever thread it is for, this one included.
struct Office<R> {
    id: WorkerId,
    homes: Homes<R>,
    mail: Mail<R>,
    link: Arc<Link<R>>,
    wakes: Wakes,
}

impl<R: Rings> Worker<R> {
    pub(crate) fn new(id: WorkerId, link: Arc<Link<R>>, mail: Mail<R>) -> Self {
        Self {
            paths: Vec::new(),
            timers: Timers::default(),
            lanes: Lanes::new(),
            office: Office { id, homes: Homes::new(), mail, link, wakes: Wakes::default() },
            retry_at: Instant::NEVER,
        }
    }

    /// Does what is due, and returns whether there was anything. Packets that have arrived by
    /// `now` should be received first, or their paths will be taken for silent.
    pub fn poll(&mut self, now: Instant, nic: &mut impl Nic) -> bool {
        let mut busy = self.obey(now, nic);
        for _ in 0..PARCELS_PER_POLL {
            let Some(mut parcel) = self.office.mail.collect() else { break };
            parcel.unpack(|note, bytes| self.read_note(now, note, bytes));
            self.office.mail.give_back(parcel);
            busy = true;
        }
        while let Some(slot) = self.timers.pop(now) {
            if let Some(Some(LanePath { path, lane, .. })) = self.paths.get_mut(slot) {
                path.on_timeout(now, &mut self.office);
                self.lanes.activate(*lane);
            }
        }
        busy |= self.office.service_homes(now, &mut self.lanes);
        busy |= self.transmit(now, nic);
        self.office.call_for_help();
        self.office.mail.flush(&mut self.office.wakes);
        self.retry_at = if self.office.mail.is_backed_up() { now + RETRY } else { Instant::NEVER };
        busy
    }

    /// Whether the last poll has left something that could be sent now.
    #[inline]
    pub fn has_more(&self) -> bool {
        self.lanes.any_active()
    }

    fn read_note(&mut self, now: Instant, note: Note<R>, bytes: &mut [u8]) {
        match note {
            Note::Packet { marked } => self.receive_forwarded(now, marked, bytes),
            Note::Ready(channel) => self.lanes.list(channel),
            Note::Nudge(association) => self.lanes.nudge(association),
            Note::Retire(association) => self.lanes.drop_closed(association),
            Note::Ended(association, fault) => {
                self.office.on_ended(association, fault, &mut self.lanes)
            }
            Note::Home(channel, news) => self.office.homes.tell(channel, news, bytes),
        }
    }

    /// When to poll next if nothing else happens.
    pub fn deadline(&self) -> Instant {
        self.timers.next().min(self.retry_at)
    }

    pub fn take_wakes(&mut self) -> Wakes {
        std::mem::take(&mut self.office.wakes)
    }

    /// Prepares for sleep, and returns false if there is work after all. The threads that wake
    /// this one must be able to see that it sleeps before this is called.
    pub fn park(&mut self) -> bool {
        self.office.homes.park_all(self.office.id)
            && self.office.link.commands.is_empty()
            && !self.office.mail.has_parcels()
            && !self.lanes.any_active()
    }

    /// Looks at a parked channel again, and returns its rings if it is still open.
    pub fn rouse(&mut self, channel: ChannelId) -> Option<&R> {
        self.office.homes.rouse(channel).map(|home| &home.channel.rings)
    }

    /// Like [`rouse`](Self::rouse), and returns the first byte that still waits for a path.
    #[inline]
    pub fn rouse_for_sending(&mut self, channel: ChannelId) -> Option<Offset> {
        self.office.homes.rouse(channel).map(|home| home.channel.next_unsent())
    }

    pub fn count_drop(&self, reason: DropReason) {
        self.office.link.count_drop(reason);
    }
}

impl<R: Rings> Office<R> {
    /// For news that must not be lost.
    #[inline]
    fn tell(&mut self, channel: ChannelId, news: News) {
        if channel.home() == self.id {
            self.homes.tell(channel, news, &[]);
        } else {
            self.mail.post(channel.home(), Note::Home(channel, news));
        }
    }

    /// For news from the network. Returns whether it was taken.
    #[inline]
    fn hand_over(&mut self, channel: ChannelId, news: News, bytes: &[u8]) -> bool {
        if channel.home() == self.id {
            self.homes.tell(channel, news, bytes);
            return true;
        }
        self.mail.offer(channel.home(), Note::Home(channel, news), bytes)
    }
}

impl<R: Rings> Outbox<R> for Office<R> {
    #[inline]
    fn fate(&mut self, channel: ChannelId, cargo: Cargo, fate: Fate) {
        self.tell(channel, News::Fate(cargo, fate));
    }

    fn event(&mut self, event: Event<R>) {
        self.link.events.push(event);
        self.wakes.control = true;
    }
}
