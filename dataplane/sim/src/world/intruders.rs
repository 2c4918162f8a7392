//! What the network, or a thief of a node's keys, can do to a world.

use std::time::Duration;

use rand::prelude::*;
use senic_keymgr::MACS_LEN;
use senic_wire::{HEADER_LEN, Header, Kind, PacketNumber};

use super::World;
use crate::agenda::{Event, Thread};

impl World {
    /// Delivers some of the old handshake and control packets again.
    pub fn replay(&mut self, count: usize) {
        for packet in self.overheard.sample(&mut self.rng, count) {
            self.agenda.add(self.now, Event::AtRail(packet.clone()));
        }
    }

    /// Forges the initiation with the highest count in the node's series.
    pub fn use_up_series(&mut self, node: usize) {
        let mut sent = self.overheard.iter().filter(|packet| packet.from.node == node);
        let (mut packet, mut header) = sent
            .find_map(|packet| {
                let header = Header::parse(&packet.bytes).ok()?;
                (header.kind == Kind::Initiation).then(|| (packet.clone(), header))
            })
            .expect("an initiation");
        header.number = PacketNumber(header.index.0.wrapping_add(u32::MAX).into());
        let noise = &packet.bytes[HEADER_LEN..packet.bytes.len() - MACS_LEN];
        let authenticator = self.specs[node].authenticator(node, packet.to.node);
        packet.bytes =
            authenticator.add_macs(&[&header.to_bytes(), noise].concat()).expect("a lock").to_vec();
        self.agenda.add(self.now, Event::AtRail(packet));
    }

    /// A copy of the node takes its place for a time. Then the node goes on, knowing nothing of it.
    pub fn impersonate(&mut self, node: usize, time: Duration) {
        let copy = self.boot(node);
        let original = std::mem::replace(&mut self.nodes[node], copy);
        self.run_for(time);
        self.nodes[node] = original;
        let workers = (0..self.specs[node].workers).map(|worker| Thread::Worker { node, worker });
        for thread in workers.chain([Thread::Control { node }]) {
            self.agenda.wake(thread, self.now);
        }
    }
}
