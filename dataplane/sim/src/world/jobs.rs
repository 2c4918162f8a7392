//! Jobs whose ranks talk through endpoints, and the trunks that those need. A node's id is its index.

use std::rc::Rc;

use rand::prelude::*;
use senic_transport::{Incoming, Instant, TRUNK_OWNER};
use senic_wire::{ChannelParams, EndpointAddress, NodeId, OpenRequest, User};

use super::{LOOP_TIME, World};
use crate::event_queue::Thread;
use crate::memory::{MemoryRings, Owner};
use crate::multiplexer::window;
use crate::{Job, Rank};

impl World {
    /// Starts a job, and returns the indexes of its ranks in [`ranks`](Self::ranks).
    pub fn start_job(&mut self, job: Job) -> std::ops::Range<usize> {
        let address =
            |&node| EndpointAddress { node: NodeId(node as u64), number: self.rng.random() };
        let addresses = job.nodes.iter().map(address).collect();
        let (job, first): (Rc<(Job, Vec<_>)>, _) = (Rc::new((job, addresses)), self.ranks.len());
        for (own, &node) in job.0.nodes.iter().enumerate() {
            let rings = MemoryRings::new(window(), Owner::Rank(first + own));
            self.nodes[node].mux().add_endpoint(job.1[own].number, 0, rings.clone());
            self.ranks.push(Rank::new(job.clone(), own, rings));
            self.wake_mux(node);
            self.run_rank(first + own);
        }
        first..self.ranks.len()
    }

    /// The ranks of all jobs.
    pub fn ranks(&self) -> &[Rank] {
        &self.ranks
    }

    /// Makes a rank stop or resume calling its endpoint.
    pub fn set_rank_running(&mut self, rank: usize, is_running: bool) {
        self.ranks[rank].is_running = is_running;
        self.run_rank(rank);
    }

    /// Makes a rank stop or resume posting receives.
    pub fn set_rank_receiving(&mut self, rank: usize, is_receiving: bool) {
        self.ranks[rank].is_receiving = is_receiving;
        self.run_rank(rank);
    }

    pub fn kill_rank(&mut self, rank: usize) {
        self.ranks[rank].is_killed = true;
        let mut shared = self.ranks[rank].endpoint.rings().shared.borrow_mut();
        (shared.state.gone, shared.has_rung) = (true, true);
        drop(shared);
        self.run_rank(rank);
    }

    /// Runs a rank, and passes on the ring of its doorbell.
    pub(super) fn run_rank(&mut self, rank: usize) {
        self.ranks[rank].run();
        let endpoint = &self.ranks[rank].endpoint;
        let EndpointAddress { node: NodeId(node), number } = endpoint.address();
        if std::mem::take(&mut endpoint.rings().shared.borrow_mut().has_rung) {
            self.nodes[node as usize].mux().mark_active(number);
            self.wake_mux(node as usize);
        }
    }

    fn wake_mux(&mut self, node: usize) {
        self.event_queue.wake(Thread::Worker { node, worker: TRUNK_OWNER.0 }, self.now + LOOP_TIME);
    }

    /// Opens the trunks that the node's multiplexer has asked for, as far as their peers are connected.
    pub(super) fn open_trunks(&mut self, now: Instant, node: usize) {
        let instance = &mut self.nodes[node];
        for trunk in std::mem::take(&mut instance.workers[TRUNK_OWNER.0].new_trunks) {
            let Owner::Trunk(NodeId(other)) = trunk.owner else { continue };
            let peer = instance.peers[other as usize].expect("a peer");
            let params = ChannelParams { trunk: true, ..ChannelParams::default() };
            let request = OpenRequest { port: 0, window: window(), params, user: User::default() };
            if trunk.shared.borrow().state.gone {
                continue;
            }
            match instance.control.connect(now, peer, request, Some(TRUNK_OWNER), trunk.clone()) {
                Ok(id) => instance.add_trunk(id, &trunk),
                Err(_) => instance.workers[TRUNK_OWNER.0].new_trunks.push(trunk),
            }
        }
    }

    pub(super) fn accept_trunk(&mut self, now: Instant, node: usize, incoming: Incoming) {
        let instance = &mut self.nodes[node];
        let other = instance.peers.iter().position(|&peer| peer == Some(incoming.peer));
        let owner = Owner::Trunk(NodeId(other.expect("a peer") as u64));
        let trunk = MemoryRings::new(incoming.request.window, owner);
        if let Some(id) = instance.control.answer(now, incoming, Ok(trunk.clone())) {
            instance.add_trunk(id, &trunk);
            instance.workers[TRUNK_OWNER.0].accepted_trunks.push(trunk);
        }
    }

    /// Tells the multiplexer that its trunk has not opened.
    pub(super) fn refuse_trunk(&mut self, node: usize, trunk: &MemoryRings) {
        trunk.shared.borrow_mut().is_refused = true;
        self.nodes[node].workers[TRUNK_OWNER.0].worker.follow_up().push(trunk.owner);
        self.wake_mux(node);
    }
}
