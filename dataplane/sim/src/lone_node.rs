//! Endpoints on a node that has no network and no clock, for tests that make each call themselves. The
//! node has the id 0. It has one peer, which reads everything and sends only what the test writes.

use std::time::Duration;

use senic_messaging::{Access, Buffer, Endpoint, Event, Regions, RemoteMemory, Rings};
use senic_mux::{Driver, Mux, Settings};
use senic_wire::{EndpointAddress, NodeId, Offset};

use crate::buffer::{HeapBuffer, SimHost};
use crate::memory::{MemoryRings, Owner};
use crate::multiplexer::window;

pub struct LoneNode {
    mux: Mux<MemoryRings>,
    /// The trunk from the peer.
    trunk: MemoryRings,
    /// An operation's context is a number of the test's choice.
    pub endpoints: Vec<Endpoint<SimHost<usize>>>,
    /// The memory that all endpoints have registered, under the key 0. `None` deregisters it.
    pub registered: Option<HeapBuffer>,
}

struct NoNetwork;

impl Driver for NoNetwork {
    type Rings = MemoryRings;

    fn open_trunk(&mut self, node: NodeId) -> Option<MemoryRings> {
        Some(MemoryRings::new(window(), Owner::Trunk(node)))
    }

    fn publish(&mut self, rings: &MemoryRings, read: Offset, written: Offset) {
        let progress = &mut rings.shared.borrow_mut().progress;
        if rings.is_trunk() {
            progress.freed = written;
        } else {
            (progress.freed, progress.filled) = (read, written);
        }
    }

    fn close(&mut self, _: MemoryRings) {}
}

struct Registered<'a>(Option<&'a HeapBuffer>);

impl Regions<HeapBuffer> for Registered<'_> {
    fn find(&self, memory: RemoteMemory, len: usize, _: Access) -> Option<HeapBuffer> {
        let (region, at) = (self.0.filter(|_| memory.key == 0)?, memory.address as usize);
        (at.checked_add(len)? <= region.size()).then(|| region.part(at, len))
    }
}

impl LoneNode {
    pub const PEER: NodeId = NodeId(1);

    /// A node with an endpoint for each uid.
    pub fn new(uids: &[u32]) -> Self {
        let mut mux = Mux::new(NodeId(0));
        let endpoint = |(index, &uid)| {
            let rings = MemoryRings::new(window(), Owner::Rank(index));
            mux.add_endpoint(index as u64, uid, rings.clone());
            Endpoint::new(Self::address(index), rings)
        };
        let endpoints = uids.iter().enumerate().map(endpoint).collect();
        let trunk = MemoryRings::new(window(), Owner::Trunk(Self::PEER));
        mux.add_trunk(Self::PEER, trunk.clone(), &mut NoNetwork);
        let mut node =
            Self { mux, trunk, endpoints, registered: Some(HeapBuffer::new(vec![0; 1 << 20])) };
        node.set_user_sets(Vec::new());
        node
    }

    pub fn address(index: usize) -> EndpointAddress {
        EndpointAddress { node: NodeId(0), number: index as u64 }
    }

    pub fn set_user_sets(&mut self, user_sets: Vec<Vec<u32>>) {
        self.mux
            .configure(Settings { user_sets, peers: [Self::PEER].into() }.into(), &mut NoNetwork);
    }

    /// Runs the multiplexer and these endpoints until none of them has anything to do.
    pub fn run(&mut self, running: &[usize]) {
        loop {
            let mut is_busy = self.mux.poll(Duration::ZERO, &mut NoNetwork);
            for &index in running {
                is_busy |= self.endpoints[index].progress(&Registered(self.registered.as_ref()));
            }
            if !is_busy {
                return;
            }
        }
    }

    pub fn events(&mut self, index: usize) -> Vec<Event<usize, HeapBuffer>> {
        std::iter::from_fn(|| self.endpoints[index].take_event()).collect()
    }

    /// Ends the process of an endpoint.
    pub fn kill(&mut self, index: usize) {
        self.endpoints[index].rings().shared.borrow_mut().state.gone = true;
    }

    /// Appends any bytes to the trunk from the peer.
    pub fn write_from_peer(&mut self, bytes: &[u8]) {
        let shared = &mut *self.trunk.shared.borrow_mut();
        self.trunk.write_ring(&mut shared.receive, shared.progress.filled, bytes);
        shared.progress.filled += bytes.len();
        self.mux.mark_trunks_active(Self::PEER);
    }

    /// Appends any bytes to the send ring of an endpoint that is not run.
    pub fn write_raw(&mut self, index: usize, bytes: &[u8]) {
        let rings = self.endpoints[index].rings();
        let at = rings.shared.borrow().written;
        rings.write(at, bytes);
        rings.publish(at + bytes.len(), rings.filled());
    }
}
