//! Everything slow in the protocol: handshakes, key changes, and opening paths and channels.
//!
//! The thread repeats: [`poll`](Control::poll), act on each [`notice`](Control::notice), wake
//! whom [`take_wakes`](Control::take_wakes) names, and sleep until
//! [`deadline`](Control::deadline) or a worker wakes it. It sends and receives by way of the
//! workers.

mod channels;
mod connection;
mod cover;
mod handshakes;
mod node;
mod opens;
mod paths;
mod peer;
mod record;
mod roster;
mod types;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

pub use paths::DRAIN;
use rand::CryptoRng;
use senic_keymgr::{ControlPacket, Identity};
use senic_wire::{Call, ChannelId, DropReason, Fault, Refusal, WorkerId};
use slab::Slab;
pub use types::{
    ConnectError, Group, Incoming, KeyChange, Notice, PathView, PeerId, PeerSetup, PeerView,
    RailSetup, Settings,
};

use self::node::Node;
use self::peer::Peer;
use crate::link::{Command, Event, Link, Wakes};
use crate::mail::Mail;
use crate::timers::Timers;
use crate::{Instant, Load, Rings, Route, Worker};

/// Packets taken from each queue in one poll, so that a flood cannot hold up the timers.
const PACKETS_PER_POLL: usize = 64;

pub struct Control<R> {
    node: Node<R>,
    peers: Slab<Peer>,
    by_address: HashMap<SocketAddr, PeerId>,
    timers: Timers,
    /// Of the list of peers, as all of them have been told it.
    edition: u64,
}

impl<R: Rings> Control<R> {
    /// Makes a node with no peers.
    pub fn new(
        settings: Settings,
        identity: Arc<Identity>,
        rng: Box<dyn CryptoRng + Send>,
    ) -> (Self, Vec<Worker<R>>) {
        let links: Vec<_> =
            (0..settings.workers).map(|_| Link::new(settings.waiting_packets)).collect();
        let workers = (Mail::network(settings.workers, settings.parcels).into_iter().enumerate())
            .map(|(id, mail)| Worker::new(WorkerId(id), Arc::clone(&links[id]), mail))
            .collect();
        let mut node = Node::new(settings, identity, rng, links);
        node.peer_list.replace(0, node.settings.own_digest);
        let (peers, by_address, timers) = Default::default();
        (Self { node, peers, by_address, timers, edition: 0 }, workers)
    }

    /// The name, the number of workers and the sizes of queues must stay the same. A rail that
    /// differs loses its paths and routes: at once, or after [`DRAIN`] if it is only disabled. With
    /// a new identity, every peer needs a new gate.
    pub fn reconfigure(&mut self, now: Instant, settings: Settings, identity: Arc<Identity>) {
        let rails = self.node.settings.rails.clone();
        let both = |route: Route| (rails.get(route.rail.0), settings.rails.get(route.rail.0));
        let disabled = |route| match both(route) {
            (Some(old), Some(new)) => {
                old.enabled && *new == RailSetup { enabled: false, ..old.clone() }
            }
            _ => false,
        };
        let changed = |route| both(route).0 != both(route).1 && !disabled(route);
        for (_, peer) in &mut self.peers {
            peer.close_routes(&mut self.node, changed);
            peer.drain_routes(now, &mut self.node, disabled);
        }

        let terms = |Node { settings, identity, .. }: &Node<R>| {
            (
                identity.public_key(),
                settings.ciphers.clone(),
                settings.peer_timeout,
                settings.rekey_interval,
            )
        };
        let before = terms(&self.node);
        self.node.peer_list.replace(self.node.settings.own_digest, settings.own_digest);
        (self.node.settings, self.node.identity) = (settings, identity);
        self.node.channels.regroup(&self.node.settings.groups);
        if terms(&self.node) != before {
            let keepalive = self.node.keepalive();
            self.node.command_all(|| Command::Keepalive(keepalive));
            self.peers.iter_mut().for_each(|(_, peer)| peer.on_new_terms(now, &self.node));
        }
        self.attend_all(now);
    }

    fn attend_all(&mut self, now: Instant) {
        self.peers.iter().for_each(|(id, _)| self.timers.set(id, now));
    }

    /// The peer may connect at once. To be called, it needs [`set_routes`](Self::set_routes).
    pub fn add_peer(&mut self, setup: PeerSetup) -> PeerId {
        let id = PeerId(self.peers.vacant_key());
        self.by_address.extend(setup.addresses.iter().map(|&address| (address, id)));
        self.peers.insert(Peer::new(id, setup, &mut self.node));
        id
    }

    /// Its name must stay the same. Its channels go on, if it can pass the new gate.
    pub fn update_peer(&mut self, now: Instant, id: PeerId, setup: PeerSetup) {
        self.forget_addresses(id);
        self.by_address.extend(setup.addresses.iter().map(|&address| (address, id)));
        if let Some(peer) = self.peers.get_mut(id.0) {
            peer.update(now, &mut self.node, setup);
            self.timers.set(id.0, now);
        }
    }

    /// Fails its channels. The next peer that is added may get its id.
    pub fn remove_peer(&mut self, id: PeerId) {
        self.forget_addresses(id);
        if let Some(peer) = self.peers.try_remove(id.0) {
            peer.remove(&mut self.node);
        }
    }

    fn forget_addresses(&mut self, id: PeerId) {
        for address in self.peers.get(id.0).into_iter().flat_map(|peer| &peer.addresses) {
            // Another peer may have been given it already.
            if self.by_address.get(address) == Some(&id) {
                self.by_address.remove(address);
            }
        }
    }

    /// Says by which routes the peer may be reachable. Those that work become paths.
    pub fn set_routes(&mut self, now: Instant, peer: PeerId, routes: Vec<Route>) {
        self.with_peer(now, peer, |peer, _| peer.set_routes(now, routes));
    }

    pub fn poll(&mut self, now: Instant) {
        for worker in 0..self.node.links.len() {
            while let Some(event) = self.node.links[worker].events.pop() {
                self.on_event(now, event);
            }
            for queue in 0..2 {
                for _ in 0..PACKETS_PER_POLL {
                    let Some((route, packet)) = self.node.links[worker].packets[queue].pop() else {
                        break;
                    };
                    self.on_packet(now, worker, route, packet);
                }
            }
        }
        if std::mem::replace(&mut self.edition, self.node.peer_list.edition()) != self.edition {
            self.attend_all(now);
        }
        while let Some(peer) = self.timers.pop(now) {
            self.with_peer(now, PeerId(peer), |_, _| ());
        }
        self.node.channels.release(now, &mut self.node.notices);
    }

    fn on_packet(&mut self, now: Instant, worker: usize, route: Route, mut packet: ControlPacket) {
        if !self.node.is_enabled(route) {
            return;
        }
        let peer = self.by_address.get(&route.address).copied();
        let outcome = peer.and_then(|peer| {
            self.with_peer(now, peer, |peer, node| peer.receive(now, node, route, &mut packet))
        });
        if let Err(reason) = outcome.unwrap_or(Err(DropReason::UnknownSource)) {
            self.node.links[worker].count_drop(reason);
            self.node.notices.push_back(Notice::Dropped { peer, route, reason });
        }
    }

    fn on_event(&mut self, now: Instant, event: Event<R>) {
        match event {
            Event::Health(peer) => _ = self.with_peer(now, peer, |_, _| ()),
            Event::Worn(peer) => _ = self.with_peer(now, peer, |peer, _| peer.rekey(now)),
            Event::Pong(peer, route, rtt) => {
                self.node.notices.push_back(Notice::Pong { peer, route, rtt });
            }
            Event::Installed(channel) => {
                self.node.notices.push_back(Notice::Installed(channel));
                if let Some(peer) = self.node.channels.peer_of(channel) {
                    self.with_peer(now, peer, |peer, node| peer.on_installed(now, node, channel));
                }
            }
            Event::Closed(home) => self.node.channels.on_closed(now, home.channel.id),
        }
    }

    /// Runs `change`, and then whatever is due for the peer.
    fn with_peer<T>(
        &mut self,
        now: Instant,
        id: PeerId,
        change: impl FnOnce(&mut Peer, &mut Node<R>) -> T,
    ) -> Option<T> {
        let peer = self.peers.get_mut(id.0)?;
        let result = change(peer, &mut self.node);
        self.timers.set(id.0, peer.advance(now, &mut self.node));
        Some(result)
    }

    /// When to poll next if nothing else happens. May be in the past.
    pub fn deadline(&self) -> Instant {
        let mut queues = self.node.links.iter().flat_map(|link| &link.packets);
        if queues.any(|queue| !queue.is_empty()) || self.edition != self.node.peer_list.edition() {
            return Instant(0);
        }
        self.timers.next().min(self.node.channels.deadline())
    }

    pub fn notice(&mut self) -> Option<Notice> {
        self.node.notices.pop_front()
    }

    /// Gives the workers their commands.
    pub fn take_wakes(&mut self) -> Wakes {
        self.node.flush()
    }

    /// Starts to open a channel, whose rings have the call's window. A [`Notice::Opened`] follows,
    /// and a [`Notice::Released`] in the end. To give up meanwhile, let the rings say that the
    /// application is gone.
    pub fn connect(
        &mut self,
        now: Instant,
        peer: PeerId,
        call: Call,
        home: Option<WorkerId>,
        rings: R,
    ) -> Result<ChannelId, ConnectError> {
        self.with_peer(now, peer, |peer, node| peer.connect(node, call, home, rings))
            .unwrap_or(Err(ConnectError::PeerDown))
    }

    /// Answers a [`Notice::Incoming`], before the next poll. A [`Notice::Released`] follows for
    /// the channel that it returns.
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

    /// Probes each of the peer's paths. A [`Notice::Pong`] follows for those that work.
    pub fn ping(&mut self, now: Instant, peer: PeerId) {
        self.with_peer(now, peer, |peer, node| peer.ping(node));
    }

    pub fn load(&mut self, now: Instant, peer: PeerId, route: Route, load: Load) {
        self.with_peer(now, peer, |peer, node| peer.load(node, route, load));
    }

    /// Starts a new handshake with the peer.
    pub fn rekey(&mut self, now: Instant, peer: PeerId) {
        self.with_peer(now, peer, |peer, _| peer.rekey(now));
    }

    /// Tells all peers that this node is going, and fails all channels. After
    /// [`take_wakes`](Self::take_wakes), only the workers need polling.
    pub fn shut_down(&mut self) {
        for (_, peer) in &mut self.peers {
            peer.take_leave(&mut self.node, Fault::Stopped);
        }
    }

    pub fn peer(&self, peer: PeerId) -> Option<PeerView> {
        self.peers.get(peer.0).map(Peer::view)
    }

    pub fn drops(&self, reason: DropReason) -> u64 {
        self.node.links.iter().map(|link| link.drops(reason)).sum()
    }
}
