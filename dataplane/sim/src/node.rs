//! A simulated node, from one start to the next: its control side and its workers, each a thread
//! that sleeps and can be paused.

use std::collections::{BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use rand::prelude::*;
use senic_keymgr::{Credentials, Identity, PeerAuthenticator, Secret, USAGE_LIMIT};
use senic_mux::Mux;
use senic_transport::{
    Control, ControlToWorker, Group, Instant, Nic, PeerId, PeerSetup, RailSetup, Route, Settings,
    TRUNK_OWNER, Worker, WorkerToControl,
};
use senic_wire::{ChannelId, Cipher, Name, NodeId, RailId, WorkerId};

use crate::memory::{MemoryRings, Owner};
use crate::multiplexer::SimDriver;
use crate::network::{Endpoint, Packet, Rail, RailSpec};

/// How many packets may wait for a worker. Any more are dropped.
const RECEIVE_RING: usize = 4096;

/// A simulated node's hardware and configuration.
#[derive(Clone, Debug)]
pub struct NodeSpec {
    pub rails: Vec<RailSpec>,
    /// The number of workers. Rails are assigned to them in round-robin order.
    pub workers: usize,
    /// How many workers share each rail. All of a rail's packets land on its first worker's queue.
    pub shards: usize,
    /// Each rail's packets land on the next worker's queue instead, as a NIC's hash may put them.
    pub misdirected: bool,
    /// How many batches may be on their way from one worker to another.
    pub batches: usize,
    pub groups: Vec<Group>,
    /// The node has routes only to the addresses on the same switch as each rail. Otherwise it has
    /// a default route on every rail, and must try them all.
    pub has_specific_routes: bool,
    pub peer_timeout: Duration,
    pub rekey_interval: Duration,
    /// How many bytes one key may seal.
    pub key_limit: u64,
    pub ciphers: Vec<Cipher>,
    /// Which of its possible private keys the node uses. Keys and secrets are generated from
    /// numbers, so the same number always gives a node the same key.
    pub key: u64,
    /// The numbers of the keys that the node accepts from each peer.
    pub peer_keys: Vec<u64>,
    /// The numbers of the shared secrets that the node holds.
    pub secrets: Vec<u64>,
    /// The indexes of the rails that the configuration disables.
    pub disabled_rails: Vec<usize>,
    /// The indexes of the nodes that are left out of this node's list of peers.
    pub excluded_peers: Vec<usize>,
}

impl NodeSpec {
    /// A node with these rails, a worker for each, and default settings.
    pub fn new(rails: impl IntoIterator<Item = RailSpec>) -> Self {
        let rails = Vec::from_iter(rails);
        Self {
            workers: rails.len(),
            rails,
            shards: 1,
            misdirected: false,
            batches: 64,
            groups: Vec::new(),
            has_specific_routes: true,
            peer_timeout: Duration::from_secs(30),
            rekey_interval: Duration::from_secs(120),
            key_limit: USAGE_LIMIT,
            ciphers: Cipher::ALL.into(),
            key: 0,
            peer_keys: vec![0],
            secrets: Vec::new(),
            disabled_rails: Vec::new(),
            excluded_peers: Vec::new(),
        }
    }
}

/// A running node.
pub(crate) struct Node {
    /// The world's time at which this node's clock started.
    started: Instant,
    pub(crate) control: Control<MemoryRings>,
    /// The workers' messages that the control thread has not handled yet.
    pub(crate) from_workers: Vec<WorkerToControl<MemoryRings>>,
    pub(crate) workers: Vec<WorkerThread>,
    /// This node's id for each other node, by that node's index; `None` if it is not a peer.
    pub(crate) peers: Vec<Option<PeerId>>,
    /// The channels that are trunks.
    pub(crate) trunks: BTreeSet<ChannelId>,
    /// How many other channels have not been released.
    pub(crate) open_channels: usize,
}

/// A worker, with the input that waits for its next run.
pub(crate) struct WorkerThread {
    pub(crate) worker: Worker<MemoryRings>,
    pub(crate) from_control: Vec<ControlToWorker<MemoryRings>>,
    /// The receive ring.
    arrived: VecDeque<Packet>,
    /// The parked channels whose applications have rung their doorbells.
    pub(crate) doorbells: Vec<ChannelId>,
    /// The multiplexer has endpoints and trunks only on the worker that owns the trunks.
    pub(crate) mux: Mux<MemoryRings>,
    /// The trunks that the multiplexer has asked for, and the control thread has not opened.
    pub(crate) new_trunks: Vec<MemoryRings>,
    /// The trunks that the control thread has accepted, and the multiplexer has not been given.
    pub(crate) accepted_trunks: Vec<MemoryRings>,
}

/// The key pair with the number `key` of the node with this index.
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

    /// The authenticator with which the node at `index` checks the node at `peer`.
    pub(crate) fn authenticator(&self, index: usize, peer: usize) -> PeerAuthenticator {
        let keys =
            Vec::from_iter(self.peer_keys.iter().map(|&key| identity(peer, key).public_key()));
        PeerAuthenticator::new(&self.credentials(index), [name(index), name(peer)], &keys)
            .expect("real keys")
    }

    fn settings(&self, index: usize) -> Settings {
        let rail = |(rail_index, rail): (usize, &RailSpec)| RailSetup {
            enabled: !self.disabled_rails.contains(&rail_index),
            workers: (0..self.shards.min(self.workers))
                .map(|shard| WorkerId((rail_index + shard) % self.workers))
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
            cipher_library: Default::default(),
            own_digest: 0,
        }
    }

    /// This node's routes to a peer, whose rails have these addresses.
    fn routes(&self, remote: &Self, addresses: &[SocketAddr]) -> Vec<Route> {
        let from = |rail: usize| {
            let is_reachable = move |remote: &RailSpec| {
                !self.has_specific_routes || remote.switch == self.rails[rail].switch
            };
            let reached =
                addresses.iter().zip(&remote.rails).filter(move |(_, remote)| is_reachable(remote));
            reached.map(move |(&address, _)| Route::new(RailId(rail), address))
        };
        (0..self.rails.len())
            .filter(|rail| !self.disabled_rails.contains(rail))
            .flat_map(from)
            .collect()
    }
}

impl Node {
    /// Starts the node at `index`. It has no peers until [`configure`](Self::configure) is called.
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
            mux: Mux::new(NodeId(index as u64)),
            new_trunks: Vec::new(),
            accepted_trunks: Vec::new(),
        };
        Self {
            started: now,
            control,
            from_workers: Vec::new(),
            workers: workers.into_iter().map(thread).collect(),
            peers: vec![None; specs.len()],
            trunks: BTreeSet::new(),
            open_channels: 0,
        }
    }

    /// Applies the node's current spec, and adds, updates or removes each of `peers`.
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
            if spec.excluded_peers.contains(&node) {
                self.peers[node].take().into_iter().for_each(|peer| self.control.remove_peer(peer));
                continue;
            }
            let addresses: Vec<_> = (0..specs[node].rails.len())
                .map(|rail| Endpoint { node, rail }.address())
                .collect();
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
        let peers = peers.iter().map(|&node| NodeId(node as u64)).collect();
        let WorkerThread { worker, mux, new_trunks, .. } = &mut self.workers[TRUNK_OWNER.0];
        let settings = senic_mux::Settings { peers, user_sets: Vec::new() };
        mux.configure(settings.into(), &mut SimDriver { worker, new_trunks });
    }

    pub(crate) fn mux(&mut self) -> &mut Mux<MemoryRings> {
        &mut self.workers[TRUNK_OWNER.0].mux
    }

    /// Records that a trunk has been given its channel.
    pub(crate) fn add_trunk(&mut self, id: ChannelId, trunk: &MemoryRings) {
        trunk.shared.borrow_mut().id = Some(id);
        self.trunks.insert(id);
    }

    /// Converts the world's time to this node's clock.
    pub(crate) fn local_time(&self, now: Instant) -> Instant {
        Instant(now.0 - self.started.0)
    }

    /// Converts this node's clock to the world's time.
    pub(crate) fn world_time(&self, local: Instant) -> Instant {
        Instant(local.0.saturating_add(self.started.0))
    }
}

impl WorkerThread {
    /// Puts a packet in the receive ring, or drops it if the ring is full.
    pub(crate) fn deliver(&mut self, packet: Packet) {
        if self.arrived.len() < RECEIVE_RING {
            self.arrived.push_back(packet);
        }
    }

    /// Runs one iteration of the thread's loop. Returns whether the thread may sleep now.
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
        let had_work = self.poll_mux(now) | self.worker.poll(now, nic) | self.poll_mux(now);
        !had_work
            && self.worker.park(now)
            && !self.worker.follow_up().iter().any(|owner| matches!(owner, Owner::Trunk(_)))
            && self.mux.park()
    }

    /// Reads the messages from other threads, and does nothing else. Returns whether there were any.
    pub(crate) fn drain_queues(&mut self, now: Instant, nic: &mut impl Nic) -> bool {
        let has_messages = !self.from_control.is_empty() || !self.accepted_trunks.is_empty();
        for message in self.from_control.drain(..) {
            self.worker.on_control_message(now, message, nic);
        }
        self.add_accepted_trunks();
        self.worker.drain_queues(now) || has_messages
    }

    fn add_accepted_trunks(&mut self) {
        let driver = &mut SimDriver { worker: &mut self.worker, new_trunks: &mut self.new_trunks };
        for trunk in self.accepted_trunks.drain(..) {
            if let Owner::Trunk(node) = trunk.owner {
                self.mux.add_trunk(node, trunk, driver);
            }
        }
    }

    fn poll_mux(&mut self, now: Instant) -> bool {
        self.add_accepted_trunks();
        let driver = &mut SimDriver { worker: &mut self.worker, new_trunks: &mut self.new_trunks };
        driver.worker.follow_up().retain(|&owner| {
            let Owner::Trunk(node) = owner else { return true };
            self.mux.mark_trunks_active(node);
            false
        });
        self.mux.poll(now - Instant(0), driver)
    }
}

/// The [`Nic`] that a worker sends through during one iteration of its loop.
pub(crate) struct SimNic<'a, F> {
    pub(crate) now: Instant,
    /// The index of the sending node.
    pub(crate) node: usize,
    pub(crate) rails: &'a mut [Rail],
    pub(crate) rng: &'a mut SmallRng,
    /// Called with each packet that reaches the switch, and the time at which it does.
    pub(crate) emit: F,
}

impl<F: FnMut(Instant, Packet)> Nic for SimNic<'_, F> {
    fn room(&mut self, route: Route, _size: usize) -> usize {
        self.rails[route.rail.0].room(self.now)
    }

    fn send(&mut self, route: Route, size: usize, fill: impl FnOnce(&mut [u8]) -> Option<usize>) {
        let mut bytes = vec![0; size];
        if self.room(route, size) > 0
            && let Some(len) = fill(&mut bytes)
            && let Some(to) = Endpoint::at(route.address)
        {
            bytes.truncate(len);
            let from = Endpoint { node: self.node, rail: route.rail.0 };
            let packet = Packet { from, to, marked: false, bytes };
            self.rails[route.rail.0].send(self.now, packet, self.rng, &mut self.emit);
        }
    }
}
