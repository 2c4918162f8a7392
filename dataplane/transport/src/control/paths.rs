//! Which of a peer's routes are tried, kept and dropped.
//!
//! The side that started the session is the opener. It tries routes until every NIC that can be
//! reached is in a path that works, and closes those that turn out spare. A route that fails is
//! retried for as long as one of its two NICs is idle. Each shard of a NIC counts as a NIC here.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use senic_keymgr::Session;
use senic_wire::limits::MAX_SHARDS;
use senic_wire::{DropReason, Message, PathOffer, Serial};

use super::local_node::LocalNode;
use super::path_entry::{PathContext, PathEntry};
use super::path_selection::{self, Ends};
use super::{ControlToEngine, PathView};
use crate::association::Association;
use crate::messages::ControlToWorker;
use crate::metrics::{MAX_PEER_PATHS, PathIndex};
use crate::{Instant, Rings, Route};

/// How long a path that is closed in good order still takes packets: the peer has to hear of it,
/// and what is in flight to arrive.
pub const DRAIN: Duration = Duration::from_millis(500);

pub(super) struct Paths {
    association: Arc<Association>,
    /// Oldest first.
    records: Vec<PathEntry>,
    /// They keep their keys and ordinals until they expire.
    draining: Vec<PathEntry>,
    /// The peer's rail behind each address that has answered, and how many shards that has.
    far_rails: HashMap<SocketAddr, (u8, u8)>,
    /// The path_index given out last. They go round, so that a worker has long dropped a path when
    /// another worker gets its path_index.
    last_ordinal: usize,
}

impl Paths {
    pub(super) fn new(association: Arc<Association>) -> Self {
        Self {
            association,
            records: Vec::new(),
            draining: Vec::new(),
            far_rails: HashMap::new(),
            last_ordinal: MAX_PEER_PATHS - 1,
        }
    }

    pub(super) fn working(&self) -> Vec<Route> {
        self.records.iter().filter(|record| record.is_up()).map(|record| record.route).collect()
    }

    pub(super) fn views(&self) -> Vec<PathView> {
        self.records.iter().filter_map(PathEntry::view).collect()
    }

    pub(super) fn on_new_session(&mut self, now: Instant) {
        self.records.iter_mut().for_each(|record| record.on_new_session(now));
    }

    pub(super) fn expire_by(&mut self, latest: Instant) {
        self.records.iter_mut().for_each(|record| record.expires = record.expires.min(latest));
    }

    /// Does what is due, and returns the next deadline. `session` is given to the opener only.
    pub(super) fn advance<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        routes: &[Route],
        mut session: Option<&mut Session>,
    ) -> Instant {
        self.draining
            .extract_if(.., |record| record.expires <= now)
            .for_each(|record| record.remove(node));
        self.records.iter_mut().for_each(|record| record.catch_up(now, node, &self.association));
        let spread = |&route: &Route| {
            let far = self.far_rails.get(&route.address);
            route.spread(far.map_or([1; 2], |&(_, shards)| [node.shards(route), shards]))
        };
        let routes = &Vec::from_iter(routes.iter().flat_map(spread));
        self.drop_spare(now, node, routes, session.as_deref_mut());
        if session.is_some() {
            self.try_more(now, node, routes);
        }
        let deadline = |record: &mut PathEntry| {
            let offer = session
                .as_deref_mut()
                .map_or(Instant::NEVER, |session| record.offer(now, node, session));
            let verdict = Some(record.on_trial_until).filter(|&until| until > now);
            offer.min(record.expires).min(verdict.unwrap_or(Instant::NEVER))
        };
        let drained = self.draining.iter().map(|record| record.expires);
        self.records.iter_mut().map(deadline).chain(drained).min().unwrap_or(Instant::NEVER)
    }

    /// An address that has not answered yet may be a NIC of its own.
    fn ends(&self, route: Route, routes: &[Route]) -> Ends {
        let unknown =
            || 256 + routes.iter().take_while(|other| other.address != route.address).count();
        let far = self.far_rails.get(&route.address).map_or_else(unknown, |&(rail, _)| rail.into());
        let [near_shard, far_shard] = route.shards.map(usize::from);
        Ends { near: route.rail.0 * MAX_SHARDS + near_shard, far: far * MAX_SHARDS + far_shard }
    }

    /// The peer's rail has fewer workers than it had.
    fn is_orphaned(&self, route: Route) -> bool {
        self.far_rails.get(&route.address).is_some_and(|&(_, shards)| route.shards[1] >= shards)
    }

    fn drop_spare<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        routes: &[Route],
        mut session: Option<&mut Session>,
    ) {
        let working = self.working();
        let ends: Vec<_> = working.iter().map(|&route| self.ends(route, routes)).collect();
        let needed: Vec<_> =
            path_selection::choose(&ends).into_iter().map(|place| working[place]).collect();
        let is_spare = |record: &PathEntry| match record.is_up() {
            _ if record.expires <= now || self.is_orphaned(record.route) => true,
            true => session.is_some() && !needed.contains(&record.route),
            false if now < record.on_trial_until => false,
            false if record.live.is_none() && !routes.contains(&record.route) => true,
            false => {
                path_selection::is_covered(self.ends(record.route, routes), ends.iter().copied())
            }
        };
        let spare: Vec<_> =
            self.records.iter().filter(|record| is_spare(record)).map(|record| record.id).collect();
        for record in self.records.extract_if(.., |record| spare.contains(&record.id)) {
            // If this is lost, the peer finds its half down, and spare.
            if let Some(session) = session.as_deref_mut().filter(|_| record.is_up()) {
                node.say(session, record.route, Message::ClosePath { path: record.id });
            }
            record.remove(node);
        }
    }

    fn try_more<R: Rings>(&mut self, now: Instant, node: &mut LocalNode<R>, routes: &[Route]) {
        let hopeful =
            self.records.iter().filter(|record| record.is_up() || now < record.on_trial_until);
        let mut covered: Vec<_> = hopeful.map(|record| self.ends(record.route, routes)).collect();
        let untried =
            routes.iter().filter(|&&route| self.records.iter().all(|record| record.route != route));
        let untried: Vec<_> = untried.map(|&route| (route, self.ends(route, routes))).collect();
        let mut paired = Vec::from_iter(
            path_selection::pair_off(&covered).into_iter().map(|place| covered[place]),
        );
        let working = self.working();
        let is_promising = |route: Route| {
            route.shards != [0; 2]
                && working.iter().any(|up| (up.rail, up.address) == (route.rail, route.address))
        };
        // First those that join two idle NICs, and then those that bring in one. Shards become known
        // late, so they may also join two that only have a share in other paths.
        for both_idle in [true, false] {
            for &(route, ends) in &untried {
                let busy = if is_promising(route) { &paired } else { &covered };
                let wanted = match both_idle {
                    true => !busy.iter().any(|other| other.shares_a_nic(&ends)),
                    false => !path_selection::is_covered(ends, covered.iter().copied()),
                };
                if wanted {
                    covered.push(ends);
                    paired.extend(both_idle.then_some(ends));
                    self.records.extend(PathEntry::new(now, node, route));
                }
            }
        }
    }

    fn free_ordinal(&self) -> Option<PathIndex> {
        let taken = |path_index: &PathIndex| {
            let records = self.records.iter().chain(&self.draining);
            records.flat_map(|record| &record.live).any(|live| live.path_index == *path_index)
        };
        let mut all =
            (1..=MAX_PEER_PATHS).map(|step| PathIndex((self.last_ordinal + step) % MAX_PEER_PATHS));
        all.find(|path_index| !taken(path_index))
    }

    /// Runs one side's part in keying the record at `index`.
    fn key(
        &mut self,
        index: usize,
        expires: Instant,
        theirs: PathOffer,
        part: impl FnOnce(&mut PathEntry, &PathContext) -> Result<(), DropReason>,
    ) -> Result<(), DropReason> {
        let place = PathContext {
            association: &self.association,
            path_index: self.free_ordinal(),
            expires,
        };
        let record = &mut self.records[index];
        let was_live = record.live.is_some();
        part(record, &place)?;
        self.far_rails.insert(record.route.address, (theirs.rail, theirs.workers));
        if let Some(path_index) = place.path_index.filter(|_| !was_live) {
            self.last_ordinal = path_index.0;
        }
        Ok(())
    }

    pub(super) fn on_offer<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        session: &mut Session,
        expires: Instant,
        route: Route,
        theirs: PathOffer,
    ) -> Result<(), DropReason> {
        let route = Route { shards: [theirs.shards[1], theirs.shards[0]], ..route };
        if route.shards[0] >= node.shards(route) {
            return Err(DropReason::Superseded);
        }
        let index = self.records.iter().take_while(|record| record.route != route).count();
        if index == self.records.len() {
            self.records.push(PathEntry::new(now, node, route).ok_or(DropReason::QueueFull)?);
        }
        self.key(index, expires, theirs, |record, place| {
            record.on_offer(now, node, session, place, theirs)
        })
    }

    pub(super) fn on_answer<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        session: &Session,
        expires: Instant,
        to: Serial,
        theirs: PathOffer,
    ) -> Result<(), DropReason> {
        let index = self
            .records
            .iter()
            .position(|record| record.awaits(to))
            .ok_or(DropReason::Superseded)?;
        self.key(index, expires, theirs, |record, place| {
            record.on_answer(now, node, session, place, theirs)
        })
    }

    pub(super) fn on_close<R: Rings>(&mut self, now: Instant, node: &mut LocalNode<R>, path: u64) {
        let is_its_half = |record: &&PathEntry| {
            record.live.as_ref().is_some_and(|live| live.partner.path == path)
        };
        let Some(record) = self.records.iter().find(is_its_half) else { return };
        let (peer, route) = (self.association.peer, record.route);
        node.notices.extend(record.is_up().then_some(ControlToEngine::PathClosed { peer, route }));
        self.drain(now, node, |other| other == route);
    }

    pub(super) fn command<R: Rings>(
        &self,
        node: &mut LocalNode<R>,
        chosen: impl Fn(Route) -> bool,
        command: impl Fn(usize) -> ControlToWorker<R>,
    ) {
        let records = self.records.iter().filter(|record| chosen(record.route));
        records.for_each(|record| record.command(node, &command));
    }

    /// Returns their ids and routes.
    pub(super) fn drain<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        doomed: impl Fn(Route) -> bool,
    ) -> Vec<(u64, Route)> {
        let drain = |mut record: PathEntry| {
            let names = (record.id, record.route);
            record.command(node, ControlToWorker::DrainPath);
            record.expires = record.expires.min(now + DRAIN);
            self.draining.push(record);
            names
        };
        self.records.extract_if(.., |record| doomed(record.route)).map(drain).collect()
    }

    /// At once. Returns their ids.
    pub(super) fn remove<R: Rings>(
        &mut self,
        node: &mut LocalNode<R>,
        doomed: impl Fn(Route) -> bool,
    ) -> Vec<u64> {
        let mut ids = Vec::new();
        for records in [&mut self.records, &mut self.draining] {
            for record in records.extract_if(.., |record| doomed(record.route)) {
                ids.push(record.id);
                record.remove(node);
            }
        }
        ids
    }
}
