//! Everything slow in the protocol: handshakes, key changes, and opening paths and channels.
//!
//! The thread repeats these steps:
//! 1. It passes on the workers' messages, and calls [`poll`](Control::poll).
//! 2. It acts on each message from [`take_for_engine`](Control::take_for_engine).
//! 3. It carries [`take_for_workers`](Control::take_for_workers) to the workers.
//! 4. It sleeps until [`deadline`](Control::deadline), or until a worker wakes it.
//!
//! The control side sends and receives its packets by way of the workers.

mod absent_peers;
mod channels;
mod connection;
mod hand_over;
mod handshakes;
mod local_node;
mod opens;
mod path_entry;
mod path_selection;
mod paths;
mod peer;
mod peer_list;
mod queries;
mod types;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub use paths::DRAIN_TIME;
pub use queries::{NoAnswer, Question, QuestionId};
use rand::CryptoRng;
use senic_keymgr::{ControlPacket, Identity};
use senic_wire::{ChannelId, DropReason, Fault, ListId, OpenRequest, Refusal, WorkerId};
use slab::Slab;
pub use types::{
    ConnectError, ControlToEngine, Group, Incoming, KeyChange, Mixup, PathView, PeerId, PeerSetup,
    PeerView, RailSetup, Settings,
};

use self::local_node::LocalNode;
use self::peer::Peer;
use crate::link::ControlLink;
use crate::messages::{ControlToWorker, WorkerToControl};
use crate::path::PathEvent;
use crate::timers::Timers;
use crate::worker_queues::WorkerQueues;
use crate::{Instant, Load, Rings, Route, Worker};

/// How many packets one poll takes from each queue, so that a flood cannot hold up the timers.
const PACKETS_PER_POLL: usize = 64;

/// The rate limit on trying a refused handshake packet with other peers' keys, as the time for each
/// peer. It is about a hundred times the work.
const MIXUP_SEARCH_COST: Duration = Duration::from_micros(500);
/// How much unused allowance that limit saves up.
const MIXUP_SEARCH_BURST: Duration = Duration::from_secs(5);

/// The control side of a node. `R` is the type of a channel's [`Rings`].
pub struct Control<R> {
    node: LocalNode<R>,
    /// Indexed by [`PeerId`].
    peers: Slab<Peer>,
    /// The peer that each configured address belongs to.
    by_address: HashMap<SocketAddr, PeerId>,
    /// Each peer's next deadline, by [`PeerId`].
    timers: Timers,
    /// The version of the peer list that the last poll saw. When the list changes, every peer is
    /// sent the new digest.
    peer_list_version: u64,
    /// When the searches of [`find_mixup`](Self::find_mixup) so far would end at their rate limit.
    mixup_searches_until: Instant,
}

impl<R: Rings> Control<R> {
    /// Makes a node with no peers: its control side and its workers.
    pub fn new(
        settings: Settings,
        identity: Arc<Identity>,
        rng: Box<dyn CryptoRng + Send>,
    ) -> (Self, Vec<Worker<R>>) {
        let links: Vec<_> = (0..settings.workers)
            .map(|_| ControlLink::new(settings.control_queue_packets))
            .collect();
        let workers =
            (WorkerQueues::mesh(settings.workers, settings.batches).into_iter().enumerate())
                .map(|(id, queues)| Worker::new(WorkerId(id), Arc::clone(&links[id]), queues))
                .collect();
        let mut node = LocalNode::new(settings, identity, rng, links);
        node.peer_list.replace(0, node.settings.own_digest);
        let (peers, by_address, timers, mixup_searches_until) = Default::default();
        (
            Self { node, peers, by_address, timers, peer_list_version: 0, mixup_searches_until },
            workers,
        )
    }

    /// Applies new settings. The name, the number of workers and the sizes of queues must stay the
    /// same. A rail whose setup differs loses its paths and routes: at once, or after [`DRAIN_TIME`] if
    /// it is only disabled. After a change of identity, every peer needs a new authenticator from
    /// [`update_peer`](Self::update_peer).
    pub fn reconfigure(&mut self, now: Instant, settings: Settings, identity: Arc<Identity>) {
        let rails = self.node.settings.rails.clone();
        let old_and_new =
            |route: Route| (rails.get(route.rail.0), settings.rails.get(route.rail.0));
        let disabled = |route| match old_and_new(route) {
            (Some(old), Some(new)) => {
                old.enabled && *new == RailSetup { enabled: false, ..old.clone() }
            }
            _ => false,
        };
        let changed = |route| old_and_new(route).0 != old_and_new(route).1 && !disabled(route);
        for (_, peer) in &mut self.peers {
            peer.close_routes(&mut self.node, changed);
            peer.drain_routes(now, &mut self.node, disabled);
        }

        let session_settings = |LocalNode { settings, identity, .. }: &LocalNode<R>| {
            (
                identity.public_key(),
                settings.ciphers.clone(),
                settings.peer_timeout,
                settings.rekey_interval,
            )
        };
        let before = session_settings(&self.node);
        self.node.peer_list.replace(self.node.settings.own_digest, settings.own_digest);
        (self.node.settings, self.node.identity) = (settings, identity);
        self.node.channels.apply_groups(&self.node.settings.groups);
        if session_settings(&self.node) != before {
            let keepalive = self.node.keepalive();
            self.node.command_all(|| ControlToWorker::Keepalive(keepalive));
            self.peers.iter_mut().for_each(|(_, peer)| peer.on_settings_changed(now, &self.node));
        }
        self.schedule_all_peers(now);
    }

    /// Makes every peer's timer due now.
    fn schedule_all_peers(&mut self, now: Instant) {
        self.peers.iter().for_each(|(id, _)| self.timers.set(id, now));
    }

    /// Adds a peer, whose handshakes are answered from now on. This node starts handshakes of its
    /// own only after [`set_routes`](Self::set_routes).
    pub fn add_peer(&mut self, setup: PeerSetup) -> PeerId {
        let id = PeerId(self.peers.vacant_key());
        self.by_address.extend(setup.addresses.iter().map(|&address| (address, id)));
        self.peers.insert(Peer::new(id, setup, &mut self.node));
        id
    }

    /// Changes a peer's setup, in which the name must stay the same. The peer's channels go on if
    /// the new authenticator accepts the peer.
    pub fn update_peer(&mut self, now: Instant, id: PeerId, setup: PeerSetup) {
        self.forget_addresses(id);
        self.by_address.extend(setup.addresses.iter().map(|&address| (address, id)));
        if let Some(peer) = self.peers.get_mut(id.0) {
            peer.update(now, &mut self.node, setup);
            self.timers.set(id.0, now);
        }
    }

    /// Removes a peer, and fails its channels. The next peer that is added may get the same id.
    pub fn remove_peer(&mut self, id: PeerId) {
        self.forget_addresses(id);
        if let Some(peer) = self.peers.try_remove(id.0) {
            peer.remove(&mut self.node);
        }
    }

    fn forget_addresses(&mut self, id: PeerId) {
        for address in self.peers.get(id.0).into_iter().flat_map(|peer| &peer.addresses) {
            // The address may have been given to another peer already.
            if self.by_address.get(address) == Some(&id) {
                self.by_address.remove(address);
            }
        }
    }

    /// Sets the routes by which the peer may be reachable. Routes that work become paths.
    pub fn set_routes(&mut self, now: Instant, peer: PeerId, routes: Vec<Route>) {
        self.with_peer(now, peer, |peer, _| peer.set_routes(now, routes));
    }

    /// Handles the packets that the workers have passed on, and the timers that are due.
    pub fn poll(&mut self, now: Instant) {
        for worker in 0..self.node.links.len() {
            for queue in 0..2 {
                for _ in 0..PACKETS_PER_POLL {
                    let Some((route, packet)) = self.node.links[worker].packets[queue].pop() else {
                        break;
                    };
                    self.on_packet(now, worker, route, packet);
                }
            }
        }
        if std::mem::replace(&mut self.peer_list_version, self.node.peer_list.version())
            != self.peer_list_version
        {
            self.schedule_all_peers(now);
        }
        while let Some(peer) = self.timers.pop(now) {
            self.with_peer(now, PeerId(peer), |_, _| ());
        }
        self.node.channels.release(now, &mut self.node.for_engine);
    }

    /// Handles a handshake or control packet. A drop is counted against `worker`, which received
    /// it.
    fn on_packet(&mut self, now: Instant, worker: usize, route: Route, mut packet: ControlPacket) {
        if !self.node.is_enabled(route) {
            return;
        }
        let peer = self.by_address.get(&route.address).copied();
        let result = peer.and_then(|peer| {
            self.with_peer(now, peer, |peer, node| peer.receive(now, node, route, &mut packet))
        });
        if let Err(reason) = result.unwrap_or(Err(DropReason::UnknownSource)) {
            if let Some(peer) = peer.filter(|_| reason.blames_key_or_name()) {
                self.find_mixup(now, peer, &packet);
            }
            self.node.links[worker].count_drop(reason);
            self.node.for_engine.push_back(ControlToEngine::Dropped { peer, route, reason });
        }
    }

    /// Finds out whether a handshake packet from the address of `peer`, whose MACs are wrong, is from or
    /// for another peer. One of the two nodes then has an address in the wrong entry of its list.
    fn find_mixup(&mut self, now: Instant, peer: PeerId, packet: &[u8]) {
        let Some(sender) = self.peers.get(peer.0).filter(|sender| sender.mixup.is_none()) else {
            return;
        };
        if self.mixup_searches_until > now + MIXUP_SEARCH_BURST {
            return;
        }
        let cost = MIXUP_SEARCH_COST * self.peers.len() as u32;
        self.mixup_searches_until = self.mixup_searches_until.max(now) + cost;
        let mut others = self.peers.iter().filter(|&(id, _)| id != peer.0);
        let mixup = others.find_map(|(_, other)| other.mixup_with(sender.name, packet));
        self.peers[peer.0].mixup = mixup;
    }

    /// Takes a message from [`Worker::take_for_control`].
    pub fn on_worker_message(&mut self, now: Instant, message: WorkerToControl<R>) {
        match message {
            WorkerToControl::Path(peer, PathEvent::StateChanged) => {
                _ = self.with_peer(now, peer, |_, _| ())
            }
            WorkerToControl::Path(peer, PathEvent::RekeyDue) => self.rekey(now, peer),
            WorkerToControl::Path(peer, PathEvent::Pong(route, rtt)) => {
                self.node.for_engine.push_back(ControlToEngine::Pong { peer, route, rtt });
            }
            WorkerToControl::Installed(channel) => {
                self.node.for_engine.push_back(ControlToEngine::Installed(channel));
                if let Some(peer) = self.node.channels.peer_of(channel) {
                    self.with_peer(now, peer, |peer, node| peer.on_installed(now, node, channel));
                }
            }
            WorkerToControl::Closed(owned) => self.node.channels.on_closed(now, owned.channel.id),
        }
    }

    /// Runs `change` on a peer, then does whatever is due for that peer and sets its timer. Returns
    /// `None` if there is no such peer.
    fn with_peer<T>(
        &mut self,
        now: Instant,
        id: PeerId,
        change: impl FnOnce(&mut Peer, &mut LocalNode<R>) -> T,
    ) -> Option<T> {
        let peer = self.peers.get_mut(id.0)?;
        let result = change(peer, &mut self.node);
        self.timers.set(id.0, peer.advance(now, &mut self.node));
        Some(result)
    }

    /// When to poll next if nothing else happens. The time may be in the past.
    pub fn deadline(&self) -> Instant {
        let mut queues = self.node.links.iter().flat_map(|link| &link.packets);
        if queues.any(|queue| !queue.is_empty())
            || self.peer_list_version != self.node.peer_list.version()
        {
            return Instant(0);
        }
        self.timers.next().min(self.node.channels.deadline())
    }

    /// The next message for the engine, which is the code that drives this node.
    pub fn take_for_engine(&mut self) -> Option<ControlToEngine> {
        self.node.for_engine.pop_front()
    }

    /// The messages for [`Worker::on_control_message`]. Act on the messages for the engine first,
    /// since a packet filter must know a key before a packet invites the peer to use it.
    pub fn take_for_workers(&mut self) -> impl Iterator<Item = (WorkerId, ControlToWorker<R>)> {
        self.node.for_workers.drain(..)
    }

    /// Starts to open a channel. The rings must have the window that `request` names. With no
    /// `owner`, channels are spread over the workers.
    ///
    /// A [`ControlToEngine::Opened`] follows, and in the end a [`ControlToEngine::Released`]. To
    /// cancel meanwhile, have the rings report that the application is gone.
    pub fn connect(
        &mut self,
        now: Instant,
        peer: PeerId,
        request: OpenRequest,
        owner: Option<WorkerId>,
        rings: R,
    ) -> Result<ChannelId, ConnectError> {
        self.with_peer(now, peer, |peer, node| peer.connect(node, request, owner, rings))
            .unwrap_or(Err(ConnectError::PeerDown))
    }

    /// Accepts or refuses a [`ControlToEngine::Incoming`]. Call it before the next poll. If it
    /// returns a channel, a [`ControlToEngine::Released`] follows for that in the end.
    pub fn answer(
        &mut self,
        now: Instant,
        incoming: Incoming,
        rings: Result<R, Refusal>,
    ) -> Option<ChannelId> {
        self.with_peer(now, incoming.peer, |peer, node| peer.answer(node, &incoming, rings))?
    }

    /// The rings of a channel that has not been released.
    pub fn rings(&self, channel: ChannelId) -> Option<&R> {
        self.node.channels.get(channel).map(|channel| &channel.rings)
    }

    /// Probes each of the peer's paths. A [`ControlToEngine::Pong`] follows for each that works.
    pub fn ping(&mut self, now: Instant, peer: PeerId) {
        self.with_peer(now, peer, |peer, node| peer.ping(node));
    }

    /// Fills the path on `route` with padding, as a test load.
    pub fn load(&mut self, now: Instant, peer: PeerId, route: Route, load: Load) {
        self.with_peer(now, peer, |peer, node| peer.load(node, route, load));
    }

    /// Asks the peer's engine a question. Unless this fails, a [`ControlToEngine::Answered`] follows.
    pub fn ask(
        &mut self,
        now: Instant,
        peer: PeerId,
        question: Question,
    ) -> Result<QuestionId, NoAnswer> {
        let id = QuestionId(self.node.rng.next_u64());
        let asked = self.with_peer(now, peer, |peer, _| peer.ask(now, id, question));
        asked.unwrap_or(Err(NoAnswer::PeerDown)).map(|()| id)
    }

    /// Answers a [`ControlToEngine::Asked`], at once or later. An empty answer declines.
    pub fn reply(&mut self, now: Instant, peer: PeerId, id: QuestionId, answer: Arc<[u8]>) {
        self.with_peer(now, peer, |peer, node| peer.reply(node, id, answer));
    }

    /// Tells all peers, now and when they connect, which signed list this node has.
    pub fn announce_list(&mut self, list: ListId) {
        self.node.peer_list.set_signed(list);
    }

    /// Starts a new handshake with the peer.
    pub fn rekey(&mut self, now: Instant, peer: PeerId) {
        self.with_peer(now, peer, |peer, _| peer.rekey(now));
    }

    /// Tells all peers that this node is going, and fails all channels. After
    /// [`take_for_workers`](Self::take_for_workers), only the workers need polling.
    pub fn shut_down(&mut self) {
        for (_, peer) in &mut self.peers {
            peer.close_connection(&mut self.node, Fault::Stopped);
        }
    }

    /// A snapshot of the peer's state; `None` if there is no such peer.
    pub fn peer(&self, peer: PeerId) -> Option<PeerView> {
        self.peers.get(peer.0).map(Peer::view)
    }

    /// How many packets this node has dropped for this reason, on all workers together.
    pub fn drops(&self, reason: DropReason) -> u64 {
        self.node.links.iter().map(|link| link.drops(reason)).sum()
    }
}
