//! One life of a node: its control side and workers, each a thread that sleeps and can be paused.

use std::collections::VecDeque;
use std::time::Duration;

use rand::prelude::*;
use senic_keymgr::{Identity, USAGE_LIMIT};
use senic_transport::{
    Control, Group, Instant, Nic, PeerId, PeerSetup, RailSetup, Route, Settings, Worker,
};
use senic_wire::{ChannelId, Name, RailId, WorkerId};

use crate::memory::Memory;
use crate::network::{Packet, Port, Rail, RailSpec};

/// Packets that wait for a worker. More are dropped.
const RECEIVE_RING: usize = 4096;

#[derive(Clone, Debug)]
pub struct NodeSpec {
    pub rails: Vec<RailSpec>,
    /// Rails are dealt out to them in turn.
    pub workers: usize,
    /// Each rail's packets land on the next worker's queue, as a NIC's hash may put them.
    pub misdirected: bool,
    pub parcels: usize,
    pub groups: Vec<Group>,
    /// Its routes lead only to the addresses on the same switch. Otherwise it has a default route
    /// on every rail, and must try them all.
    pub knows_the_way: bool,
    pub peer_timeout: Duration,
    pub rekey_interval: Duration,
    pub key_limit: u64,
}

impl NodeSpec {
    /// A worker per rail.
    pub fn new(rails: impl IntoIterator<Item = RailSpec>) -> Self {
        let rails = Vec::from_iter(rails);
        Self {
            workers: rails.len(),
            rails,
            misdirected: false,
            parcels: 64,
            groups: Vec::new(),
            knows_the_way: true,
            peer_timeout: Duration::from_secs(30),
            rekey_interval: Duration::from_secs(120),
            key_limit: USAGE_LIMIT,
        }
    }
}

pub(crate) struct Node {
    /// The world's time at which this node's clock started.
    started: Instant,
    pub(crate) control: Control<Memory>,
    pub(crate) workers: Vec<WorkerThread>,
    /// By node.
    pub(crate) peers: Vec<Option<PeerId>>,
}

pub(crate) struct WorkerThread {
    pub(crate) worker: Worker<Memory>,
    arrived: VecDeque<Packet>,
    pub(crate) doorbells: Vec<ChannelId>,
}

fn identity(node: usize) -> Identity {
    Identity::generate(&mut StdRng::seed_from_u64(node as u64))
}

fn name(node: usize) -> Name {
    format!("n{node}").parse().expect("a plain name")
}

impl Node {
    pub(crate) fn start(
        now: Instant,
        index: usize,
        specs: &[NodeSpec],
        peers: &[usize],
        rng: &mut SmallRng,
    ) -> Self {
        let spec = &specs[index];
        let rail = |(place, rail): (usize, &RailSpec)| RailSetup {
            worker: WorkerId(place % spec.workers),
            mtu: rail.mtu,
            mac: [0; 6],
            kernel_paced: false,
        };
        let settings = Settings {
            name: name(index),
            workers: spec.workers,
            rails: spec.rails.iter().enumerate().map(rail).collect(),
            peer_timeout: spec.peer_timeout,
            rekey_interval: spec.rekey_interval,
            key_limit: spec.key_limit,
            parcels: spec.parcels,
            groups: spec.groups.clone(),
        };
        let (mut control, workers) =
            Control::new(settings, identity(index), Box::new(StdRng::from_rng(rng)));
        let mut ids = vec![None; specs.len()];
        for &node in peers {
            let addresses: Vec<_> =
                (0..specs[node].rails.len()).map(|rail| Port { node, rail }.address()).collect();
            let from = |rail: usize| {
                let near = move |far: &RailSpec| {
                    !spec.knows_the_way || far.switch == spec.rails[rail].switch
                };
                let reached =
                    addresses.iter().zip(&specs[node].rails).filter(move |(_, far)| near(far));
                reached.map(move |(&address, _)| Route { rail: RailId(rail), address })
            };
            let routes = (0..spec.rails.len()).flat_map(from).collect();
            let setup =
                PeerSetup { name: name(node), public_key: identity(node).public_key(), addresses };
            let peer = control.add_peer(setup).expect("a real key");
            control.set_routes(Instant(0), peer, routes);
            ids[node] = Some(peer);
        }
        let thread =
            |worker| WorkerThread { worker, arrived: VecDeque::new(), doorbells: Vec::new() };
        Self {
            started: now,
            control,
            workers: workers.into_iter().map(thread).collect(),
            peers: ids,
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
        for channel in self.doorbells.drain(..) {
            self.worker.rouse(channel);
        }
        for Packet { from, to, marked, mut bytes } in self.arrived.drain(..) {
            let route = Route { rail: RailId(to.rail), address: from.address() };
            self.worker.receive(now, route, marked, &mut bytes);
        }
        !self.worker.poll(now, nic) && self.worker.park()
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
