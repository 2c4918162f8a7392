//! Attacks on a simulated world: by someone on the network, or by someone who has stolen a node's
//! keys.

use std::time::Duration;

use rand::prelude::*;
use senic_keymgr::MACS_LEN;
use senic_wire::{HEADER_LEN, Header, Kind, PacketNumber};

use super::World;
use crate::event_queue::{Event, Thread};

impl World {
    /// Delivers up to `count` of the earlier handshake and control packets again, chosen at random.
    pub fn replay(&mut self, count: usize) {
        for packet in self.captured.sample(&mut self.rng, count) {
            self.event_queue.add(self.now, Event::AtRail(packet.clone()));
        }
    }

    /// Forges an initiation from the node with the highest possible attempt count, as a thief of
    /// its MAC keys could. The peer then takes the node's real initiations for replays.
    pub fn forge_highest_attempt(&mut self, node: usize) {
        let mut sent = self.captured.iter().filter(|packet| packet.from.node == node);
        let (mut packet, mut header) = sent
            .find_map(|packet| {
                let header = Header::parse(&packet.bytes).ok()?;
                (header.kind == Kind::Initiation).then(|| (packet.clone(), header))
            })
            .expect("an initiation");
        header.number = PacketNumber(header.index.0.wrapping_add(u32::MAX).into());
        let noise = &packet.bytes[HEADER_LEN..packet.bytes.len() - MACS_LEN];
        let authenticator = self.specs[node].authenticator(node, packet.to.node);
        packet.bytes = authenticator
            .add_macs(&[&header.to_bytes(), noise].concat())
            .expect("MAC keys")
            .to_vec();
        self.event_queue.add(self.now, Event::AtRail(packet));
    }

    /// Replaces the node with a freshly started copy for `time`. Then the original goes on, knowing
    /// nothing of the copy.
    pub fn impersonate(&mut self, node: usize, time: Duration) {
        let copy = self.boot(node);
        let original = std::mem::replace(&mut self.nodes[node], copy);
        self.run_for(time);
        self.nodes[node] = original;
        let workers = (0..self.specs[node].workers).map(|worker| Thread::Worker { node, worker });
        for thread in workers.chain([Thread::Control { node }]) {
            self.event_queue.wake(thread, self.now);
        }
    }
}
