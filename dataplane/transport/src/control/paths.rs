//! Which of a peer's routes are tried, kept and dropped.
//!
//! The side that initiated the session opens the paths. It tries routes until every NIC that can be
//! reached is in a path that works, and closes the paths that turn out to be unneeded. A route that
//! fails is retried for as long as one of its two NICs is idle. Each shard of a NIC counts as a NIC
//! here.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use senic_keymgr::Session;
use senic_wire::limits::MAX_SHARDS;
use senic_wire::{DropReason, Message, PathOffer, Serial};

use super::local_node::LocalNode;
use super::path_entry::{PathContext, PathEntry};
use super::path_selection::{self, NicPair};
use super::{ControlToEngine, PathView};
use crate::association::Association;
use crate::messages::ControlToWorker;
use crate::metrics::{MAX_PEER_PATHS, PathIndex};
use crate::{Instant, Rings, Route};

/// How long a path that is closed gracefully still takes packets. In this time the peer learns of
/// the close, and the packets in flight arrive.
pub const DRAIN_TIME: Duration = Duration::from_millis(500);

/// The control side's table of the paths to one peer.
pub(super) struct Paths {
    association: Arc<Association>,
    /// The routes that are being tried or used, oldest first.
    entries: Vec<PathEntry>,
    /// The paths that are closing gracefully. They keep their keys and path indexes until they
    /// expire.
    draining: Vec<PathEntry>,
    /// Maps each of the peer's addresses that has answered to the number of the peer's rail behind
    /// it, and to how many shards that rail has.
    peer_rails: HashMap<SocketAddr, (u8, u8)>,
    /// The path index that was given out last. Indexes are given out in rotation, so that one
    /// worker has long dropped a path by the time that another worker gets its index.
    last_path_index: usize,
}

impl Paths {
    pub(super) fn new(association: Arc<Association>) -> Self {
        Self {
            association,
            entries: Vec::new(),
            draining: Vec::new(),
            peer_rails: HashMap::new(),
            last_path_index: MAX_PEER_PATHS - 1,
        }
    }

    /// The routes whose paths are up.
    pub(super) fn working(&self) -> Vec<Route> {
        self.entries.iter().filter(|entry| entry.is_up()).map(|entry| entry.route).collect()
    }

    pub(super) fn views(&self) -> Vec<PathView> {
        self.entries.iter().filter_map(PathEntry::view).collect()
    }

    pub(super) fn rail_numbers(&self) -> Vec<(SocketAddr, u8)> {
        self.peer_rails.iter().map(|(&address, &(rail, _))| (address, rail)).collect()
    }

    pub(super) fn on_new_session(&mut self, now: Instant) {
        self.entries.iter_mut().for_each(|entry| entry.on_new_session(now));
    }

    /// Makes every path expire at `latest` or earlier, unless it gets new keys.
    pub(super) fn expire_by(&mut self, latest: Instant) {
        self.entries.iter_mut().for_each(|entry| entry.expires = entry.expires.min(latest));
    }

    /// Does what is due, and returns the next deadline. `session` is `Some` only if this side
    /// initiated the session, and so opens the paths.
    pub(super) fn advance<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        routes: &[Route],
        mut session: Option<&mut Session>,
    ) -> Instant {
        self.draining
            .extract_if(.., |entry| entry.expires <= now)
            .for_each(|entry| entry.remove(node));
        self.entries
            .iter_mut()
            .for_each(|entry| entry.sync_with_worker(now, node, &self.association));
        let shard_routes = |&route: &Route| {
            let remote = self.peer_rails.get(&route.address);
            route.across_shards(remote.map_or([1; 2], |&(_, shards)| [node.shards(route), shards]))
        };
        let routes = &Vec::from_iter(routes.iter().flat_map(shard_routes));
        self.remove_unneeded(now, node, routes, session.as_deref_mut());
        if session.is_some() {
            self.try_more_routes(now, node, routes);
        }
        let deadline = |entry: &mut PathEntry| {
            let offer = session
                .as_deref_mut()
                .map_or(Instant::NEVER, |session| entry.offer_if_due(now, node, session));
            let grace_end = Some(entry.grace_until).filter(|&until| until > now);
            offer.min(entry.expires).min(grace_end.unwrap_or(Instant::NEVER))
        };
        let drained = self.draining.iter().map(|entry| entry.expires);
        self.entries.iter_mut().map(deadline).chain(drained).min().unwrap_or(Instant::NEVER)
    }

    /// The NICs that a route joins. An address that has not answered yet may be a NIC of its own,
    /// so it gets a number above those of all real rails.
    fn nic_pair(&self, route: Route, routes: &[Route]) -> NicPair {
        let unknown =
            || 256 + routes.iter().take_while(|other| other.address != route.address).count();
        let remote =
            self.peer_rails.get(&route.address).map_or_else(unknown, |&(rail, _)| rail.into());
        let [local_shard, remote_shard] = route.shards.map(usize::from);
        NicPair {
            local: route.rail.0 * MAX_SHARDS + local_shard,
            remote: remote * MAX_SHARDS + remote_shard,
        }
    }

    /// Whether the route leads to a shard that the peer's rail no longer has.
    fn has_lost_peer_shard(&self, route: Route) -> bool {
        self.peer_rails.get(&route.address).is_some_and(|&(_, shards)| route.shards[1] >= shards)
    }

    /// Removes the entries that have expired, whose routes are gone, or whose NICs other working
    /// paths already use. Only the initiator closes a working path for being unneeded.
    fn remove_unneeded<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        routes: &[Route],
        mut session: Option<&mut Session>,
    ) {
        let working = self.working();
        let working_pairs: Vec<_> =
            working.iter().map(|&route| self.nic_pair(route, routes)).collect();
        let needed: Vec<_> = path_selection::choose(&working_pairs)
            .into_iter()
            .map(|index| working[index])
            .collect();
        let is_unneeded = |entry: &PathEntry| match entry.is_up() {
            _ if entry.expires <= now || self.has_lost_peer_shard(entry.route) => true,
            true => session.is_some() && !needed.contains(&entry.route),
            false if now < entry.grace_until => false,
            false if entry.installed.is_none() && !routes.contains(&entry.route) => true,
            false => path_selection::is_covered(
                self.nic_pair(entry.route, routes),
                working_pairs.iter().copied(),
            ),
        };
        let unneeded: Vec<_> =
            self.entries.iter().filter(|entry| is_unneeded(entry)).map(|entry| entry.id).collect();
        for entry in self.entries.extract_if(.., |entry| unneeded.contains(&entry.id)) {
            // If this message is lost, the peer finds its half down and unneeded, and removes it.
            if let Some(session) = session.as_deref_mut().filter(|_| entry.is_up()) {
                node.send_message(session, entry.route, Message::ClosePath { path: entry.id });
            }
            entry.remove(node);
        }
    }

    /// Adds an entry for each untried route that would put an idle NIC to use.
    fn try_more_routes<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        routes: &[Route],
    ) {
        let up_or_starting =
            self.entries.iter().filter(|entry| entry.is_up() || now < entry.grace_until);
        let mut covered: Vec<_> =
            up_or_starting.map(|entry| self.nic_pair(entry.route, routes)).collect();
        let untried =
            routes.iter().filter(|&&route| self.entries.iter().all(|entry| entry.route != route));
        let untried: Vec<_> = untried.map(|&route| (route, self.nic_pair(route, routes))).collect();
        let mut disjoint = Vec::from_iter(
            path_selection::choose_disjoint(&covered).into_iter().map(|index| covered[index]),
        );
        let working = self.working();
        let is_shard_of_working_route = |route: Route| {
            route.shards != [0; 2]
                && working.iter().any(|up| (up.rail, up.address) == (route.rail, route.address))
        };
        // First take the routes that join two idle NICs, and then those that have one. The peer's
        // shards become known late. So for a further shard of a working route, a NIC also counts as
        // idle if it is only in paths that share their other NIC with an earlier path.
        for both_idle in [true, false] {
            for &(route, pair) in &untried {
                let busy = if is_shard_of_working_route(route) { &disjoint } else { &covered };
                let wanted = match both_idle {
                    true => !busy.iter().any(|other| other.shares_a_nic(&pair)),
                    false => !path_selection::is_covered(pair, covered.iter().copied()),
                };
                if wanted {
                    covered.push(pair);
                    disjoint.extend(both_idle.then_some(pair));
                    self.entries.extend(PathEntry::new(now, node, route));
                }
            }
        }
    }

    /// The next path index in rotation that no path has; `None` if all are taken.
    fn free_path_index(&self) -> Option<PathIndex> {
        let taken = |path_index: &PathIndex| {
            let entries = self.entries.iter().chain(&self.draining);
            entries
                .flat_map(|entry| &entry.installed)
                .any(|installed| installed.path_index == *path_index)
        };
        let mut all = (1..=MAX_PEER_PATHS)
            .map(|step| PathIndex((self.last_path_index + step) % MAX_PEER_PATHS));
        all.find(|path_index| !taken(path_index))
    }

    /// Runs `step`, which handles the peer's offer or answer, on the entry at `index`. Then it
    /// records the peer's rail, and the path index if one was used.
    fn exchange_keys(
        &mut self,
        index: usize,
        expires: Instant,
        theirs: PathOffer,
        step: impl FnOnce(&mut PathEntry, &PathContext) -> Result<(), DropReason>,
    ) -> Result<(), DropReason> {
        let context = PathContext {
            association: &self.association,
            path_index: self.free_path_index(),
            expires,
        };
        let entry = &mut self.entries[index];
        let was_installed = entry.installed.is_some();
        step(entry, &context)?;
        self.peer_rails.insert(entry.route.address, (theirs.rail, theirs.workers));
        if let Some(path_index) = context.path_index.filter(|_| !was_installed) {
            self.last_path_index = path_index.0;
        }
        Ok(())
    }

    /// On the responder: takes an offer that came by `route`, and makes an entry for it if there is
    /// none.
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
        let index = self.entries.iter().take_while(|entry| entry.route != route).count();
        if index == self.entries.len() {
            self.entries.push(PathEntry::new(now, node, route).ok_or(DropReason::QueueFull)?);
        }
        self.exchange_keys(index, expires, theirs, |entry, context| {
            entry.on_offer(now, node, session, context, theirs)
        })
    }

    /// On the initiator: takes the answer to the offer whose serial is `to`.
    pub(super) fn on_answer<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        session: &Session,
        expires: Instant,
        to: Serial,
        theirs: PathOffer,
    ) -> Result<(), DropReason> {
        let index =
            self.entries.iter().position(|entry| entry.awaits(to)).ok_or(DropReason::Superseded)?;
        self.exchange_keys(index, expires, theirs, |entry, context| {
            entry.on_answer(now, node, session, context, theirs)
        })
    }

    /// Drains the path whose other half, with the id `path`, the peer has closed.
    pub(super) fn on_close<R: Rings>(&mut self, now: Instant, node: &mut LocalNode<R>, path: u64) {
        let is_other_half = |entry: &&PathEntry| {
            entry.installed.as_ref().is_some_and(|installed| installed.peer_half.path == path)
        };
        let Some(entry) = self.entries.iter().find(is_other_half) else { return };
        let (peer, route) = (self.association.peer, entry.route);
        node.for_engine
            .extend(entry.is_up().then_some(ControlToEngine::PathClosed { peer, route }));
        self.drain(now, node, |other| other == route);
    }

    /// Sends a message to the worker of each path on a `selected` route. `command` makes the
    /// message from the path's slot.
    pub(super) fn command<R: Rings>(
        &self,
        node: &mut LocalNode<R>,
        selected: impl Fn(Route) -> bool,
        command: impl Fn(usize) -> ControlToWorker<R>,
    ) {
        let entries = self.entries.iter().filter(|entry| selected(entry.route));
        entries.for_each(|entry| entry.command(node, &command));
    }

    /// Starts to close the paths on the `selected` routes gracefully. Returns their ids and routes.
    pub(super) fn drain<R: Rings>(
        &mut self,
        now: Instant,
        node: &mut LocalNode<R>,
        selected: impl Fn(Route) -> bool,
    ) -> Vec<(u64, Route)> {
        let drain = |mut entry: PathEntry| {
            let id_and_route = (entry.id, entry.route);
            entry.command(node, ControlToWorker::DrainPath);
            entry.expires = entry.expires.min(now + DRAIN_TIME);
            self.draining.push(entry);
            id_and_route
        };
        self.entries.extract_if(.., |entry| selected(entry.route)).map(drain).collect()
    }

    /// Removes the paths on the `selected` routes at once, even if they are draining. Returns their
    /// ids.
    pub(super) fn remove<R: Rings>(
        &mut self,
        node: &mut LocalNode<R>,
        selected: impl Fn(Route) -> bool,
    ) -> Vec<u64> {
        let mut ids = Vec::new();
        for entries in [&mut self.entries, &mut self.draining] {
            for entry in entries.extract_if(.., |entry| selected(entry.route)) {
                ids.push(entry.id);
                entry.remove(node);
            }
        }
        ids
    }
}
