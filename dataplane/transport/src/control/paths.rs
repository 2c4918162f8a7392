//! Opens a peer's paths and gives them keys.
//!
//! The side that started the session makes an offer on each route, and again whenever a path
//! needs keys or does not work. Every offer and every answer has a serial of its own, so nothing
//! is ever derived twice. The opener takes only the answer to its latest offer; the other side
//! starts using its new key when it sees the opener use it.

use std::sync::Arc;
use std::time::Duration;

use senic_keymgr::{Session, Ticket};
use senic_wire::{DropReason, KeyIndex, Message, PathOffer, Serial};

use super::node::Node;
use super::{Notice, PathView};
use crate::association::{Association, MAX_PEER_PATHS, Ordinal};
use crate::link::Command;
use crate::path::{Path, PathSetup};
use crate::time::Backoff;
use crate::{Instant, PathState, PathStats, Rings, Route};

/// An offer is repeated after this, and so gives up on the answer to the one before.
const FIRST_REOFFER: Duration = Duration::from_millis(100);

/// The longest pause between offers on a route that has worked. It is above any round trip.
const SLOWEST_REOFFER: Duration = Duration::from_millis(800);

/// The same on a route that never has.
const SLOWEST_TRIAL: Duration = Duration::from_secs(4);

/// A path that is down probes by itself. New keys help only if the peer has lost its half.
const DOWN_GRACE: Duration = Duration::from_secs(1);

/// What a path's keys may outlive their session by, beyond what timeouts explain.
const KEY_GRACE: Duration = Duration::from_secs(10);

pub(super) struct Paths {
    association: Arc<Association>,
    /// By [`Ordinal`].
    records: Vec<Option<Record>>,
}

struct Record {
    id: u64,
    route: Route,
    slot: usize,
    generation: u32,
    /// Set once the worker has the path.
    live: Option<Live>,
    /// When the record is dropped, unless the path gets new keys.
    expires: Instant,
    /// As the opener: the offer that awaits its answer.
    offer: Option<(Ticket, KeyIndex)>,
    reoffer: Backoff,
    /// As the other side: the last offer answered in this session.
    answered: Option<Serial>,
}

struct Live {
    /// The id of the peer's path, whose packet numbers this one has learnt.
    partner: u64,
    stats: Arc<PathStats>,
    max_packet: usize,
    reported: PathState,
    /// Its keys come from the current session.
    fresh: bool,
}

impl Paths {
    pub(super) fn new(association: Arc<Association>) -> Self {
        Self { association, records: Vec::new() }
    }

    fn records(&self) -> impl Iterator<Item = &Record> {
        self.records.iter().flatten()
    }

    pub(super) fn working(&self) -> Vec<Route> {
        self.records().filter(|record| record.is_up()).map(|record| record.route).collect()
    }

    pub(super) fn views(&self) -> Vec<PathView> {
        let view = |record: &Record| {
            let Live { stats, max_packet, .. } = record.live.as_ref()?;
            Some(PathView { route: record.route, max_packet: *max_packet, stats: stats.clone() })
        };
        self.records().filter_map(view).collect()
    }

    pub(super) fn on_new_session(&mut self, now: Instant) {
        for record in self.records.iter_mut().flatten() {
            (record.offer, record.answered) = (None, None);
            record.schedule(now);
            record.live.iter_mut().for_each(|live| live.fresh = false);
        }
    }

    /// Does what is due, and returns the next deadline. `session` is given to the opener only.
    pub(super) fn advance<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut Node<R>,
        routes: &[Route],
        mut session: Option<&mut Session>,
    ) -> Instant {
        for place in &mut self.records {
            if let Some(record) = place.take_if(|record| record.expires <= now) {
                node.command(node.worker(record.route), Command::RemovePath(record.slot));
                node.free_path_slot(record.route, record.slot);
            }
        }
        for &route in routes.iter().filter(|_| session.is_some()) {
            self.find_or_add(now, node, route);
        }
        let mut deadline = Instant::NEVER;
        for record in self.records.iter_mut().flatten() {
            if let Some(live) = &mut record.live
                && let state = live.stats.state()
                && state != std::mem::replace(&mut live.reported, state)
            {
                let (peer, route) = (self.association.peer, record.route);
                node.notices.push_back(Notice::Path { peer, route, state });
                if live.fresh {
                    record.schedule(now + DOWN_GRACE);
                }
            }
            let settled = record.is_up() && record.live.as_ref().is_some_and(|live| live.fresh);
            if let Some(session) = session.as_deref_mut().filter(|_| !settled) {
                if record.reoffer.fire(now) {
                    let (ticket, offer) = record.half(node, session);
                    record.offer = Some((ticket, offer.index));
                    send(node, session, record.route, Message::OpenPath(offer));
                }
                deadline = deadline.min(record.reoffer.at);
            }
            deadline = deadline.min(record.expires);
        }
        deadline
    }

    pub(super) fn on_offer<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut Node<R>,
        session: &mut Session,
        route: Route,
        theirs: PathOffer,
    ) -> Result<(), DropReason> {
        let association = self.association.clone();
        let (ordinal, record) = self.find_or_add(now, node, route).ok_or(DropReason::QueueFull)?;
        if record.answered >= Some(theirs.serial) {
            return Err(DropReason::Superseded);
        }
        record.answered = Some(theirs.serial);
        let (ticket, offer) = record.half(node, session);
        let keys = session.pair(ticket, offer.index, theirs.serial, theirs.index);
        record.make_live(now, node, association, ordinal, theirs);
        // The worker gets the keys before it gets the answer to send.
        node.command(node.worker(route), Command::OfferKeys(record.slot, keys));
        send(node, session, route, Message::AcceptPath { to: theirs.serial, offer });
        Ok(())
    }

    pub(super) fn on_answer<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut Node<R>,
        session: &Session,
        to: Serial,
        theirs: PathOffer,
    ) -> Result<(), DropReason> {
        for (ordinal, record) in self.records.iter_mut().enumerate() {
            if let Some(record) = record
                && let Some((ticket, index)) = record.offer.take_if(|(sent, _)| sent.serial() == to)
            {
                let keys = session.pair(ticket, index, theirs.serial, theirs.index);
                record.make_live(
                    now,
                    node,
                    self.association.clone(),
                    Ordinal(ordinal as u8),
                    theirs,
                );
                record.schedule(now + DOWN_GRACE);
                node.command(node.worker(record.route), Command::AdoptKeys(record.slot, keys));
                return Ok(());
            }
        }
        Err(DropReason::Superseded)
    }

    pub(super) fn ping<R: Rings>(&self, node: &mut Node<R>) {
        for record in self.records().filter(|record| record.live.is_some()) {
            node.command(node.worker(record.route), Command::Ping(record.slot));
        }
    }

    /// The workers must have been told that the association has ended.
    pub(super) fn free_slots<R: Rings>(self, node: &mut Node<R>) {
        self.records().for_each(|record| node.free_path_slot(record.route, record.slot));
    }

    fn find_or_add<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut Node<R>,
        route: Route,
    ) -> Option<(Ordinal, &mut Record)> {
        let known = |place: &Option<Record>| place.as_ref().is_some_and(|one| one.route == route);
        let ordinal = (self.records.iter().position(known))
            .or_else(|| self.records.iter().position(Option::is_none))
            .or(Some(self.records.len()).filter(|&len| len < MAX_PEER_PATHS))?;
        if ordinal == self.records.len() {
            self.records.push(None);
        }
        let place = &mut self.records[ordinal];
        if place.is_none() {
            *place = Some(Record {
                id: node.rng.next_u64(),
                route,
                slot: node.take_path_slot(route)?,
                generation: node.rng.next_u32(),
                live: None,
                expires: now + key_life(node),
                offer: None,
                reoffer: Backoff::new(now, FIRST_REOFFER, SLOWEST_TRIAL),
                answered: None,
            });
        }
        place.as_mut().map(|record| (Ordinal(ordinal as u8), record))
    }
}

impl Record {
    fn is_up(&self) -> bool {
        self.live.as_ref().is_some_and(|live| live.reported == PathState::Up)
    }

    fn schedule(&mut self, at: Instant) {
        let slowest = if self.live.is_some() { SLOWEST_REOFFER } else { SLOWEST_TRIAL };
        self.reoffer = Backoff::new(at, FIRST_REOFFER, slowest);
    }

    /// This side's half of new keys.
    fn half<R: Rings>(&mut self, node: &Node<R>, session: &mut Session) -> (Ticket, PathOffer) {
        self.generation = self.generation.wrapping_add(1);
        let index = KeyIndex::for_path(node.worker(self.route), self.slot, self.generation);
        let ticket = session.ticket();
        let (serial, max_packet) = (ticket.serial(), node.max_packet(self.route));
        (ticket, PathOffer { path: self.id, serial, index, max_packet })
    }

    /// Notes that keys are on their way to the worker, and gives it the path first if need be.
    fn make_live<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut Node<R>,
        association: Arc<Association>,
        ordinal: Ordinal,
        theirs: PathOffer,
    ) {
        self.expires = now + key_life(node);
        if self.live.take_if(|live| live.partner != theirs.path).is_some() {
            node.command(node.worker(self.route), Command::RemovePath(self.slot));
        }
        let live = self.live.get_or_insert_with(|| {
            let stats = Arc::new(PathStats::new());
            let max_packet = node.max_packet(self.route).min(theirs.max_packet);
            let setup = PathSetup {
                association,
                ordinal,
                route: self.route,
                max_packet,
                keepalive: node.keepalive(),
                key_limit: node.settings.key_limit,
                stats: stats.clone(),
            };
            node.command(
                node.worker(self.route),
                Command::AddPath(self.slot, Path::new(now, setup)),
            );
            Live { partner: theirs.path, stats, max_packet, reported: PathState::Down, fresh: true }
        });
        live.fresh = true;
    }
}

/// A path that works gets new keys well within this, even after an outage that the peer survives.
fn key_life<R>(node: &Node<R>) -> Duration {
    let settings = &node.settings;
    (settings.rekey_interval.saturating_add(settings.peer_timeout))
        .saturating_mul(2)
        .saturating_add(KEY_GRACE)
}

pub(super) fn send<R: Rings>(
    node: &mut Node<R>,
    session: &mut Session,
    route: Route,
    message: Message,
) {
    if let Some(packet) = session.seal(message) {
        node.send(route, &packet);
    }
}
