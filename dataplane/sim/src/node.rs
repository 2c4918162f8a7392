//! One life of a node: its control side and workers, each a thread that sleeps and can be paused.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use rand::prelude::*;
use senic_keymgr::{Credentials, Identity, PeerAuthenticator, Secret, USAGE_LIMIT};
use senic_transport::{
    Control, ControlToWorker, Group, Instant, Nic, PeerId, PeerSetup, RailSetup, Route, Settings,
    Worker, WorkerToControl,
};
use senic_wire::{ChannelId, Cipher, Name, RailId, WorkerId};

use crate::memory::Memory;
use crate::network::{Packet, Port, Rail, RailSpec};

/// Packets that wait for a worker. More are dropped.
const RECEIVE_RING: usize = 4096;

#[derive(Clone, Debug)]
pub struct NodeSpec {
    pub rails: Vec<RailSpec>,
    /// Rails are dealt out to them in turn.
    pub workers: usize,
    /// Workers on each rail. All of its packets land on the first one's queue.
    pub shards: usize,
    /// Each rail's packets land on the next worker's queue, as a NIC's hash may put them.
    pub misdirected: bool,
    pub batches: usize,
    pub groups: Vec<Group>,
    /// Its routes lead only to the addresses on the same switch. Otherwise it has a default route
    /// on every rail, and must try them all.
    pub knows_the_way: bool,
    pub peer_timeout: Duration,
    pub rekey_interval: Duration,
    pub key_limit: u64,
    pub ciphers: Vec<Cipher>,
    /// Keys and secrets are named by numbers. This is its own key, among those that it could have.
    pub key: u64,
    /// Those that it takes from each peer.
    pub peer_keys: Vec<u64>,
    pub secrets: Vec<u64>,
    pub disabled_rails: Vec<usize>,
    /// The nodes that it does not have for peers.
    pub strangers: Vec<usize>,
}

impl NodeSpec {
    /// A worker per rail.
    pub fn new(rails: impl IntoIterator<Item = RailSpec>) -> Self {
        let rails = Vec::from_iter(rails);
        Self {
            workers: rails.len(),
            rails,
            shards: 1,
            misdirected: false,
            batches: 64,
            groups: Vec::new(),
            knows_the_way: true,
            peer_timeout: Duration::from_secs(30),
            rekey_interval: Duration::from_secs(120),
            key_limit: USAGE_LIMIT,
            ciphers: Cipher::ALL.into(),
            key: 0,
            peer_keys: vec![0],
            secrets: Vec::new(),
            disabled_rails: Vec::new(),
            strangers: Vec::new(),
        }
    }
}

pub(crate) struct Node {
    /// The world's time at which this node's clock started.
    started: Instant,
    pub(crate) control: Control<Memory>,
    pub(crate) from_workers: Vec<WorkerToControl<Memory>>,
    pub(crate) workers: Vec<WorkerThread>,
    /// By node.
    pub(crate) peers: Vec<Option<PeerId>>,
}

pub(crate) struct WorkerThread {
    pub(crate) worker: Worker<Memory>,
    pub(crate) from_control: Vec<ControlToWorker<Memory>>,
    arrived: VecDeque<Packet>,
    pub(crate) doorbells: Vec<ChannelId>,
}

fn identity(node: usize, key: u64) -> Identity {
    Identity::generate(&mut StdRng::seed_from_u64(key << 32 | node as u64))
}

fn name(node: usize) -> Name {
    format!("n{node}").parse().expect("a plain name")
}

impl NodeSpec {
    fn credentials(&self, index: usize) -> Credentials {
        let secret = |&seed: &u64| Secret::generate(&mut StdRng::seed_from_u64(!seed));
        Credentials {
            identity: identity(index, self.key).into(),
            secrets: self.secrets.iter().map(secret).collect(),
        }
    }

    pub(crate) fn authenticator(&self, index: usize, peer: usize) -> PeerAuthenticator {
        let keys =
            Vec::from_iter(self.peer_keys.iter().map(|&key| identity(peer, key).public_key()));
        PeerAuthenticator::new(&self.credentials(index), [name(index), name(peer)], &keys)
            .expect("real keys")
    }

    fn settings(&self, index: usize) -> Settings {
        let rail = |(place, rail): (usize, &RailSpec)| RailSetup {
            enabled: !self.disabled_rails.contains(&place),
            workers: (0..self.shards.min(self.workers))
                .map(|shard| WorkerId((place + shard) % self.workers))
                .collect(),
            mtu: rail.mtu,
            mac: [0; 6],
            kernel_paced: false,
        };
        Settings {
            name: name(index),
            workers: self.workers,
            rails: self.rails.iter().enumerate().map(rail).collect(),
            peer_timeout: self.peer_timeout,
            rekey_interval: self.rekey_interval,
            key_limit: self.key_limit,
            batches: self.batches,
            control_queue_packets: 1024,
            groups: self.groups.clone(),
            ciphers: self.ciphers.clone(),
            own_digest: 0,
        }
    }

    fn routes(&self, far: &Self, addresses: &[SocketAddr]) -> Vec<Route> {
        let from = |rail: usize| {
            let near =
                move |far: &RailSpec| !self.knows_the_way || far.switch == self.rails[rail].switch;
            let reached = addresses.iter().zip(&far.rails).filter(move |(_, far)| near(far));
            reached.map(move |(&address, _)| Route::new(RailId(rail), address))
        };
        (0..self.rails.len())
            .filter(|rail| !self.disabled_rails.contains(rail))
            .flat_map(from)
            .collect()
    }
}

impl Node {
    /// It has no peers until it is configured.
    pub(crate) fn start(
        now: Instant,
        index: usize,
        specs: &[NodeSpec],
        rng: &mut SmallRng,
    ) -> Self {
        let (settings, identity) =
            (specs[index].settings(index), specs[index].credentials(index).identity);
        let (control, workers) = Control::new(settings, identity, Box::new(StdRng::from_rng(rng)));
        let thread = |worker| WorkerThread {
            worker,
            from_control: Vec::new(),
            arrived: VecDeque::new(),
            doorbells: Vec::new(),
        };
        Self {
            started: now,
            control,
            from_workers: Vec::new(),
            workers: workers.into_iter().map(thread).collect(),
            peers: vec![None; specs.len()],
        }
    }

    pub(crate) fn configure(
        &mut self,
        now: Instant,
        index: usize,
        specs: &[NodeSpec],
        peers: &[usize],
    ) {
        let (now, spec) = (self.local_time(now), &specs[index]);
        self.control.reconfigure(now, spec.settings(index), spec.credentials(index).identity);
        for &node in peers {
            if spec.strangers.contains(&node) {
                self.peers[node].take().into_iter().for_each(|peer| self.control.remove_peer(peer));
                continue;
            }
            let addresses: Vec<_> =
                (0..specs[node].rails.len()).map(|rail| Port { node, rail }.address()).collect();
            let routes = spec.routes(&specs[node], &addresses);
            let authenticator = spec.authenticator(index, node);
            let setup =
                PeerSetup { name: name(node), authenticator, addresses, digest: 1 << (node % 64) };
            let peer = match self.peers[node] {
                Some(peer) => {
                    self.control.update_peer(now, peer, setup);
                    peer
                }
                None => *self.peers[node].insert(self.control.add_peer(setup)),
            };
            self.control.set_routes(now, peer, routes);
        }
    }

    pub(crate) fn local_time(&self, now: Instant) -> Instant {
        Instant(now.0 - self.started.0)
    }

    pub(crate) fn world_time(&self, local: Instant) -> Instant {
        Instant(local.0.saturating_add(self.started.0))
    }
}

impl WorkerThread {
    pub(crate) fn deliver(&mut self, packet: Packet) {
        if self.arrived.len() < RECEIVE_RING {
            self.arrived.push_back(packet);
        }
    }

    /// One turn of the thread's loop. Returns whether it may sleep now.
    pub(crate) fn run(&mut self, now: Instant, nic: &mut impl Nic) -> bool {
        for message in self.from_control.drain(..) {
            self.worker.on_control_message(now, message, nic);
        }
        for channel in self.doorbells.drain(..) {
            self.worker.mark_active(channel);
        }
        for Packet { from, to, marked, mut bytes } in self.arrived.drain(..) {
            let route = Route::new(RailId(to.rail), from.address());
            self.worker.receive(now, route, marked, &mut bytes);
        }
        !self.worker.poll(now, nic) && self.worker.park(now)
    }
}

/// A node's rails, as one turn of a worker sees them.
pub(crate) struct Wire<'a, F> {
    pub(crate) now: Instant,
    pub(crate) node: usize,
    pub(crate) rails: &'a mut [Rail],
    pub(crate) rng: &'a mut SmallRng,
    pub(crate) emit: F,
}

impl<F: FnMut(Instant, Packet)> Nic for Wire<'_, F> {
    fn room(&mut self, route: Route, _size: usize) -> usize {
        self.rails[route.rail.0].room(self.now)
    }

    fn send(&mut self, route: Route, size: usize, fill: impl FnOnce(&mut [u8]) -> Option<usize>) {
        let mut bytes = vec![0; size];
        if self.room(route, size) > 0
            && let Some(len) = fill(&mut bytes)
            && let Some(to) = Port::at(route.address)
        {
            bytes.truncate(len);
            let from = Port { node: self.node, rail: route.rail.0 };
            let packet = Packet { from, to, marked: false, bytes };
            self.rails[route.rail.0].send(self.now, packet, self.rng, &mut self.emit);
        }
    }
}
