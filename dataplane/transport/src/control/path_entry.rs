//! One route that is being tried or used, and its keys.
//!
//! Every offer and every answer has a serial of its own, so nothing is ever derived twice. The
//! opener takes only the answer to its latest offer. The other side starts using its new key when
//! it sees the opener use it.

use std::sync::Arc;
use std::time::Duration;

use senic_keymgr::{PendingKey, Session};
use senic_wire::{DropReason, KeyIndex, Message, PathOffer, Serial};

use super::local_node::LocalNode;
use super::{ControlToEngine, KeyChange, PathView};
use crate::association::Association;
use crate::messages::ControlToWorker;
use crate::metrics::PathIndex;
use crate::path::{Path, PathSetup};
use crate::time::Backoff;
use crate::{Instant, PathState, PathStats, Rings, Route};

/// An offer is repeated after this, and so gives up on the answer to the one before.
const FIRST_REOFFER: Duration = Duration::from_millis(100);

/// The longest pause between offers. It is above any round trip.
const SLOWEST_REOFFER: Duration = Duration::from_millis(800);

/// A route that is not up this long after its first offer makes way for others.
const TRIAL: Duration = Duration::from_millis(250);

/// A path that is down probes by itself. New keys help only if the peer has lost its half.
const DOWN_GRACE: Duration = Duration::from_secs(1);

pub(super) struct PathEntry {
    pub(super) id: u64,
    pub(super) route: Route,
    /// Until then it gets the benefit of the doubt, although it is not up.
    pub(super) on_trial_until: Instant,
    /// When the record is dropped, unless the path changes to new keys.
    pub(super) expires: Instant,
    /// Set once the worker has the path.
    pub(super) live: Option<InstalledPath>,
    slot: usize,
    generation: u32,
    /// As the opener: the offer that awaits its answer.
    offer: Option<(PendingKey, KeyIndex)>,
    reoffer: Backoff,
    /// As the other side: the last offer answered in this session.
    answered: Option<Serial>,
}

pub(super) struct InstalledPath {
    pub(super) path_index: PathIndex,
    /// The peer's first offer. Its id names the path whose packet numbers this one has learnt.
    pub(super) partner: PathOffer,
    stats: Arc<PathStats>,
    reported: PathState,
    /// Its keys come from the current session.
    fresh: bool,
    /// That of the keys in use, as last seen. An offer alone must not prolong the keys before it.
    key_expiry: Instant,
}

/// What a record needs to give its worker a path.
pub(super) struct PathContext<'a> {
    pub(super) association: &'a Arc<Association>,
    /// One that no path has, if there is any.
    pub(super) path_index: Option<PathIndex>,
    /// When the session ends, and with it all keys that come from it.
    pub(super) expires: Instant,
}

impl PathEntry {
    pub(super) fn new<R: Rings>(
        now: Instant,
        node: &mut LocalNode<R>,
        route: Route,
    ) -> Option<Self> {
        Some(Self {
            id: node.rng.next_u64(),
            route,
            on_trial_until: now + TRIAL,
            expires: now + node.key_life(),
            live: None,
            slot: node.take_path_slot(route)?,
            generation: node.rng.next_u32(),
            offer: None,
            reoffer: Backoff::new(now, FIRST_REOFFER, SLOWEST_REOFFER),
            answered: None,
        })
    }

    pub(super) fn is_up(&self) -> bool {
        self.live.as_ref().is_some_and(|live| live.reported == PathState::Up)
    }

    pub(super) fn view(&self) -> Option<PathView> {
        let InstalledPath { stats, partner, .. } = self.live.as_ref()?;
        Some(PathView { route: self.route, mac: partner.mac, stats: stats.clone() })
    }

    pub(super) fn on_new_session(&mut self, now: Instant) {
        (self.offer, self.answered) = (None, None);
        self.schedule(now);
        self.live.iter_mut().for_each(|live| live.fresh = false);
    }

    /// Takes note if the worker has changed keys, or found the path up or down.
    pub(super) fn catch_up<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        association: &Association,
    ) {
        let Some(live) = &mut self.live else { return };
        if let Some(expiry) = live.stats.key_expiry().filter(|&expiry| expiry != live.key_expiry) {
            (live.key_expiry, self.expires) = (expiry, expiry.min(now + node.key_life()));
        }
        let state = live.stats.state();
        if state != std::mem::replace(&mut live.reported, state) {
            node.notices.push_back(ControlToEngine::Path {
                peer: association.peer,
                route: self.route,
                state,
            });
            self.on_trial_until = now;
            if live.fresh {
                self.schedule(now + DOWN_GRACE);
            }
        }
    }

    /// As the opener: makes an offer if one is due. Returns when the next is.
    pub(super) fn offer<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        session: &mut Session,
    ) -> Instant {
        if self.is_up() && self.live.as_ref().is_some_and(|live| live.fresh) {
            return Instant::NEVER;
        }
        if self.reoffer.fire(now) {
            let (pending_key, offer) = self.half(node, session);
            self.offer = Some((pending_key, offer.index));
            node.say(session, self.route, Message::OpenPath(offer));
        }
        self.reoffer.at
    }

    pub(super) fn on_offer<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        session: &mut Session,
        place: &PathContext,
        theirs: PathOffer,
    ) -> Result<(), DropReason> {
        if self.answered >= Some(theirs.serial) {
            return Err(DropReason::Superseded);
        }
        self.answered = Some(theirs.serial);
        self.make_live(now, node, place, theirs)?;
        let (pending_key, offer) = self.half(node, session);
        let keys = session.pair(pending_key, offer.index, theirs.serial, theirs.index);
        // The worker gets the keys before it gets the answer to send.
        node.command(
            node.worker(self.route),
            ControlToWorker::OfferKeys(self.slot, keys, place.expires),
        );
        node.say(session, self.route, Message::AcceptPath { to: theirs.serial, offer });
        Ok(())
    }

    pub(super) fn awaits(&self, serial: Serial) -> bool {
        self.offer.as_ref().is_some_and(|(pending_key, _)| pending_key.serial() == serial)
    }

    pub(super) fn on_answer<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        session: &Session,
        place: &PathContext,
        theirs: PathOffer,
    ) -> Result<(), DropReason> {
        let (pending_key, index) = self.offer.take().ok_or(DropReason::Superseded)?;
        self.make_live(now, node, place, theirs)?;
        self.schedule(now + DOWN_GRACE);
        let keys = session.pair(pending_key, index, theirs.serial, theirs.index);
        node.command(
            node.worker(self.route),
            ControlToWorker::AdoptKeys(self.slot, keys, place.expires),
        );
        Ok(())
    }

    /// `command` is given the path's slot.
    pub(super) fn command<R: Rings>(
        &self,
        node: &mut LocalNode<R>,
        command: impl FnOnce(usize) -> ControlToWorker<R>,
    ) {
        node.command(node.worker(self.route), command(self.slot));
    }

    pub(super) fn remove<R: Rings>(self, node: &mut LocalNode<R>) {
        node.command(node.worker(self.route), ControlToWorker::RemovePath(self.slot));
        node.notices.push_back(ControlToEngine::Key(KeyChange::PathDropped(self.index(node))));
        node.free_path_slot(self.route, self.slot);
    }

    fn schedule(&mut self, at: Instant) {
        self.reoffer = Backoff::new(at, FIRST_REOFFER, SLOWEST_REOFFER);
    }

    fn index<R: Rings>(&self, node: &LocalNode<R>) -> KeyIndex {
        KeyIndex::for_path(node.worker(self.route), self.slot, self.generation)
    }

    /// This side's half of new keys.
    fn half<R: Rings>(
        &mut self,
        node: &mut LocalNode<R>,
        session: &mut Session,
    ) -> (PendingKey, PathOffer) {
        // An offer that got no answer has left its index unused.
        self.generation = self.generation.wrapping_add(self.offer.is_none().into());
        let (pending_key, rail) = (session.pending_key(), self.route.rail.0);
        let offer = PathOffer {
            path: self.id,
            serial: pending_key.serial(),
            index: self.index(node),
            max_packet: node.max_packet(self.route),
            rail: rail as u8,
            mac: node.settings.rails[rail].mac,
            workers: node.shards(self.route),
            shards: self.route.shards,
        };
        node.notices.push_back(ControlToEngine::Key(KeyChange::PathKeyed(offer.index)));
        (pending_key, offer)
    }

    /// Notes that keys are on their way to the worker, and gives it the path first if need be.
    fn make_live<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        place: &PathContext,
        partner: PathOffer,
    ) -> Result<(), DropReason> {
        if let Some(live) = self.live.as_mut().filter(|live| live.partner.path == partner.path) {
            live.fresh = true;
            return Ok(());
        }
        let path_index = self
            .live
            .as_ref()
            .map(|old| old.path_index)
            .or(place.path_index)
            .ok_or(DropReason::QueueFull)?;
        let (worker, max_packet) =
            (node.worker(self.route), node.max_packet(self.route).min(partner.max_packet));
        let stats = Arc::new(PathStats::new(place.association.clone(), max_packet));
        let setup = PathSetup {
            association: place.association.clone(),
            path_index,
            route: self.route,
            max_packet,
            kernel_paced: node.settings.rails[self.route.rail.0].kernel_paced,
            keepalive: node.keepalive(),
            key_limit: node.settings.key_limit,
            stats: stats.clone(),
        };
        node.command(worker, ControlToWorker::RemovePath(self.slot));
        node.command(worker, ControlToWorker::AddPath(self.slot, Path::new(now, setup)));
        self.live = Some(InstalledPath {
            path_index,
            partner,
            stats,
            reported: PathState::Down,
            fresh: true,
            key_expiry: place.expires,
        });
        (self.expires, self.on_trial_until) = (place.expires, now + DOWN_GRACE);
        Ok(())
    }
}
