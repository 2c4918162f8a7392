//! The control side's entry for one route that is being tried or used, and the exchange of its
//! keys.
//!
//! The session's initiator sends an offer, and the responder sends an answer. Each describes the
//! sender's half of the path. Every offer and every answer has a serial of its own, so no key is
//! ever derived twice. The initiator takes only the answer to its latest offer. The responder
//! starts to use the new keys when it sees the initiator use them.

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

/// The wait before an unanswered offer is first replaced by a new one. An answer to the old offer
/// is then ignored.
const INITIAL_OFFER_INTERVAL: Duration = Duration::from_millis(100);

/// The longest interval between offers. It is longer than any round trip.
const MAX_OFFER_INTERVAL: Duration = Duration::from_millis(800);

/// A route that has no answer this long after its first offer makes way for other routes.
const NEW_ROUTE_GRACE: Duration = Duration::from_millis(250);

/// How long a path that is down is left to its own probes before it is offered new keys, which help
/// only if the peer has lost its half. A newly installed path has the same time to come up.
const DOWN_GRACE: Duration = Duration::from_secs(1);

/// One route to a peer, from the first offer until its path is removed.
pub(super) struct PathEntry {
    /// A random number that names this side's half of the path in messages to the peer.
    pub(super) id: u64,
    pub(super) route: Route,
    /// Until this time the entry is kept, and its NICs count as in use, although the path is not
    /// up.
    pub(super) grace_until: Instant,
    /// When the entry is removed, unless the path changes to new keys first.
    pub(super) expires: Instant,
    /// The path that the worker has been given; `None` until the first offer or answer from the
    /// peer.
    pub(super) installed: Option<InstalledPath>,
    /// The path's slot in its worker's table.
    slot: usize,
    /// The part of the key index that changes with each new key. It starts at random.
    generation: u32,
    /// On the initiator: the pending key and the key index of the offer that awaits its answer.
    pending_offer: Option<(PendingKey, KeyIndex)>,
    /// On the initiator: the timer for the next offer.
    offer_timer: Backoff,
    /// On the responder: the serial of the last offer that was answered in this session.
    last_answered: Option<Serial>,
}

/// What the control side knows of a path that a worker has.
pub(super) struct InstalledPath {
    pub(super) path_index: PathIndex,
    /// The first offer or answer from the peer. Its id names the peer's half, whose packet numbers
    /// this path has learnt. Another id therefore needs a new path.
    pub(super) peer_half: PathOffer,
    stats: Arc<PathStats>,
    /// The state that the engine was last told.
    reported_state: PathState,
    /// The worker has been sent keys from the current session.
    has_current_keys: bool,
    /// When the keys in use expire, as last read from `stats`. It changes only when the worker uses
    /// new keys, because an offer alone must not prolong the keys before it.
    key_expiry: Instant,
}

/// What an entry needs in order to give its worker a path.
pub(super) struct PathContext<'a> {
    pub(super) association: &'a Arc<Association>,
    /// A path index that is free; `None` if all are taken.
    pub(super) path_index: Option<PathIndex>,
    /// When the session expires, and with it all keys that come from it.
    pub(super) expires: Instant,
}

impl PathEntry {
    /// Returns `None` if the route's worker has no free path slot.
    pub(super) fn new<R: Rings>(
        now: Instant,
        node: &mut LocalNode<R>,
        route: Route,
    ) -> Option<Self> {
        Some(Self {
            id: node.rng.next_u64(),
            route,
            grace_until: now + NEW_ROUTE_GRACE,
            expires: now + node.key_lifetime(),
            installed: None,
            slot: node.take_path_slot(route)?,
            generation: node.rng.next_u32(),
            pending_offer: None,
            offer_timer: Backoff::new(now, INITIAL_OFFER_INTERVAL, MAX_OFFER_INTERVAL),
            last_answered: None,
        })
    }

    pub(super) fn is_up(&self) -> bool {
        self.installed.as_ref().is_some_and(|installed| installed.reported_state == PathState::Up)
    }

    /// The path's description for status reports; `None` until a path is installed.
    pub(super) fn view(&self) -> Option<PathView> {
        let InstalledPath { stats, peer_half, .. } = self.installed.as_ref()?;
        Some(PathView {
            ids: [self.id, peer_half.path],
            route: self.route,
            mac: peer_half.mac,
            stats: stats.clone(),
        })
    }

    /// Forgets the old session's offers, and makes an offer of new keys due.
    pub(super) fn on_new_session(&mut self, now: Instant) {
        (self.pending_offer, self.last_answered) = (None, None);
        self.schedule_offer(now);
        self.installed.iter_mut().for_each(|installed| installed.has_current_keys = false);
    }

    /// Reads from the path's statistics whether the worker has changed keys, or has found the path
    /// up or down. The engine is told of a change of state.
    pub(super) fn sync_with_worker<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        association: &Association,
    ) {
        let Some(installed) = &mut self.installed else { return };
        if let Some(expiry) =
            installed.stats.key_expiry().filter(|&expiry| expiry != installed.key_expiry)
        {
            (installed.key_expiry, self.expires) = (expiry, expiry.min(now + node.key_lifetime()));
        }
        let state = installed.stats.state();
        if state != std::mem::replace(&mut installed.reported_state, state) {
            node.for_engine.push_back(ControlToEngine::Path {
                peer: association.peer,
                route: self.route,
                state,
            });
            self.grace_until = now;
            if installed.has_current_keys {
                self.schedule_offer(now + DOWN_GRACE);
            }
        }
    }

    /// On the initiator: sends an offer if one is due. Returns when the next is due.
    pub(super) fn offer_if_due<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        session: &mut Session,
    ) -> Instant {
        if self.is_up()
            && self.installed.as_ref().is_some_and(|installed| installed.has_current_keys)
        {
            return Instant::NEVER;
        }
        if self.offer_timer.fire(now) {
            let (pending_key, offer) = self.make_half(node, session);
            self.pending_offer = Some((pending_key, offer.index));
            node.send_message(session, self.route, Message::OpenPath(offer));
        }
        self.offer_timer.at
    }

    /// On the responder: derives keys for the peer's offer, gives them to the worker, and answers.
    pub(super) fn on_offer<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        session: &mut Session,
        context: &PathContext,
        theirs: PathOffer,
    ) -> Result<(), DropReason> {
        if self.last_answered >= Some(theirs.serial) {
            return Err(DropReason::Superseded);
        }
        self.last_answered = Some(theirs.serial);
        self.ensure_installed(now, node, context, theirs)?;
        let (pending_key, offer) = self.make_half(node, session);
        let keys = session.pair(
            node.settings.cipher_library,
            pending_key,
            offer.index,
            theirs.serial,
            theirs.index,
        );
        // The worker gets the keys before it gets the answer to send.
        node.command(
            node.worker(self.route),
            ControlToWorker::OfferKeys(self.slot, keys, context.expires),
        );
        node.send_message(session, self.route, Message::AcceptPath { to: theirs.serial, offer });
        Ok(())
    }

    /// Whether this entry's latest offer has this serial, and is unanswered.
    pub(super) fn awaits(&self, serial: Serial) -> bool {
        self.pending_offer.as_ref().is_some_and(|(pending_key, _)| pending_key.serial() == serial)
    }

    /// On the initiator: derives keys from the peer's answer, and has the worker use them.
    pub(super) fn on_answer<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        session: &Session,
        context: &PathContext,
        theirs: PathOffer,
    ) -> Result<(), DropReason> {
        let (pending_key, index) = self.pending_offer.take().ok_or(DropReason::Superseded)?;
        self.ensure_installed(now, node, context, theirs)?;
        self.schedule_offer(now + DOWN_GRACE);
        let keys = session.pair(
            node.settings.cipher_library,
            pending_key,
            index,
            theirs.serial,
            theirs.index,
        );
        node.command(
            node.worker(self.route),
            ControlToWorker::AdoptKeys(self.slot, keys, context.expires),
        );
        Ok(())
    }

    /// Sends the path's worker the message that `command` makes from the path's slot.
    pub(super) fn command<R: Rings>(
        &self,
        node: &mut LocalNode<R>,
        command: impl FnOnce(usize) -> ControlToWorker<R>,
    ) {
        node.command(node.worker(self.route), command(self.slot));
    }

    pub(super) fn remove<R: Rings>(self, node: &mut LocalNode<R>) {
        node.command(node.worker(self.route), ControlToWorker::RemovePath(self.slot));
        node.for_engine
            .push_back(ControlToEngine::Key(KeyChange::PathDropped(self.key_index(node))));
        node.free_path_slot(self.route, self.slot);
    }

    /// Makes the next offer due at `at`, and resets the backoff.
    fn schedule_offer(&mut self, at: Instant) {
        self.offer_timer = Backoff::new(at, INITIAL_OFFER_INTERVAL, MAX_OFFER_INTERVAL);
    }

    /// The key index that this side last chose for the path.
    fn key_index<R: Rings>(&self, node: &LocalNode<R>) -> KeyIndex {
        KeyIndex::for_path(node.worker(self.route), self.slot, self.generation)
    }

    /// Makes this side's half of new keys: the pending key, and the offer or answer that describes
    /// it. The engine is told the key index.
    fn make_half<R: Rings>(
        &mut self,
        node: &mut LocalNode<R>,
        session: &mut Session,
    ) -> (PendingKey, PathOffer) {
        // An offer that got no answer has left its key index unused, so that index serves again.
        self.generation = self.generation.wrapping_add(self.pending_offer.is_none().into());
        let (pending_key, rail) = (session.pending_key(), self.route.rail.0);
        let offer = PathOffer {
            path: self.id,
            serial: pending_key.serial(),
            index: self.key_index(node),
            max_packet: node.max_packet(self.route),
            rail: rail as u8,
            mac: node.settings.rails[rail].mac,
            workers: node.shards(self.route),
            shards: self.route.shards,
        };
        node.for_engine.push_back(ControlToEngine::Key(KeyChange::PathKeyed(offer.index)));
        (pending_key, offer)
    }

    /// Records that keys from the current session are on their way to the worker. First it gives
    /// the worker a new path, if the worker has none or the peer's half has changed.
    fn ensure_installed<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        context: &PathContext,
        peer_half: PathOffer,
    ) -> Result<(), DropReason> {
        if let Some(installed) =
            self.installed.as_mut().filter(|installed| installed.peer_half.path == peer_half.path)
        {
            installed.has_current_keys = true;
            return Ok(());
        }
        let path_index = self
            .installed
            .as_ref()
            .map(|old| old.path_index)
            .or(context.path_index)
            .ok_or(DropReason::QueueFull)?;
        let (worker, max_packet) =
            (node.worker(self.route), node.max_packet(self.route).min(peer_half.max_packet));
        let stats = Arc::new(PathStats::new(context.association.clone(), max_packet));
        let setup = PathSetup {
            association: context.association.clone(),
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
        self.installed = Some(InstalledPath {
            path_index,
            peer_half,
            stats,
            reported_state: PathState::Down,
            has_current_keys: true,
            key_expiry: context.expires,
        });
        (self.expires, self.grace_until) = (context.expires, now + DOWN_GRACE);
        Ok(())
    }
}
