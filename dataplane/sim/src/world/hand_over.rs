//! Hands a node over to a new instance of itself, as `senicctl upgrade` does.

use std::collections::BTreeSet;
use std::time::Duration;

use senic_transport::TRUNK_OWNER;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::World;
use crate::event_queue::{Event, Thread};
use crate::memory::MemoryRings;
use crate::node::{Node, NodeSpec, SimNic};

impl World {
    /// Replaces the node with a new instance, which runs after `pause`. `change` may change its
    /// configuration, the number of workers included.
    pub fn hand_over(&mut self, node: usize, pause: Duration, change: impl FnOnce(&mut NodeSpec)) {
        self.drain_queues(node);
        let old_workers = self.specs[node].workers;
        change(&mut self.specs[node]);
        let mut successor = self.successor_of(node);
        let waiting_trunks = &mut self.nodes[node].workers[TRUNK_OWNER.0].new_trunks;
        successor.workers[TRUNK_OWNER.0].new_trunks.append(waiting_trunks);
        self.nodes[node] = successor;
        for thread in &mut self.nodes[node].workers {
            thread.worker.mark_all_active();
            thread.mux.mark_all_active();
        }
        self.resume_after(node, old_workers.max(self.specs[node].workers), pause);
    }

    /// Begins a hand-over whose new instance dies just before it would take over, after `pause`.
    pub fn fail_hand_over(&mut self, node: usize, pause: Duration) {
        self.drain_queues(node);
        drop(self.successor_of(node));
        self.resume_after(node, self.specs[node].workers, pause);
    }

    fn resume_after(&mut self, node: usize, workers: usize, pause: Duration) {
        let workers = (0..workers).map(|worker| Thread::Worker { node, worker });
        for thread in workers.chain([Thread::Control { node }]) {
            self.event_queue.pause(thread, self.now + pause);
            self.event_queue.wake(thread, self.now);
        }
    }

    /// Runs the control side, and delivers the messages between the node's threads, until none is left.
    fn drain_queues(&mut self, node: usize) {
        let mut has_messages = true;
        while std::mem::take(&mut has_messages) {
            self.run_control(node);
            let (now, instance) = (self.now, &mut self.nodes[node]);
            let emit = |at, packet| _ = self.event_queue.add(at, Event::AtSwitch(packet));
            let (rails, rng, local) =
                (&mut self.rails[node], &mut self.rng, instance.local_time(now));
            let mut nic = SimNic { now, node, rails, rng, emit };
            for thread in &mut instance.workers {
                has_messages |= thread.drain_queues(local, &mut nic);
                instance.from_workers.extend(thread.worker.take_for_control());
            }
        }
        let threads = self.nodes[node].workers.iter_mut();
        let woken = Vec::from_iter(threads.flat_map(|thread| thread.worker.follow_up().clone()));
        self.wake_applications(woken);
    }

    /// Starts an instance that goes on from a snapshot of the running one.
    fn successor_of(&mut self, node: usize) -> Node {
        let (old, mut memories, mut records) = (&mut self.nodes[node], Vec::new(), Vec::new());
        let mut export = |rings: &MemoryRings| {
            memories.push(rings.clone());
            Ok(memories.len() - 1)
        };
        let workers = old.workers.iter_mut().map(|thread| &mut thread.worker);
        let transport = old.control.snapshot(workers, |_, rings, _| export(rings));
        let mux = old.mux().snapshot(export, &mut records);
        let (transport, mux) = through_json(&(transport.expect("no I/O"), mux.expect("no I/O")));

        let (mut new, mut trunks, mut channels) = (self.boot(node), BTreeSet::new(), 0);
        let (now, workers) =
            (new.local_time(self.now), new.workers.iter_mut().map(|thread| &mut thread.worker));
        let restored = new.control.restore(now, transport, workers, |index: usize, channel| {
            trunks.extend(channel.params.trunk.then_some(channel.id));
            channels += usize::from(!channel.params.trunk);
            Ok(memories[index].clone())
        });
        let import = |index: usize| Ok(memories[index].clone());
        restored.and(new.mux().restore(mux, import, &mut &records[..])).expect("a valid snapshot");
        (new.trunks, new.open_channels) = (trunks, channels);
        new
    }
}

/// The snapshot as the next instance reads it.
fn through_json<T: Serialize + DeserializeOwned>(snapshot: &T) -> T {
    serde_json::to_vec(snapshot).and_then(|json| serde_json::from_slice(&json)).expect("JSON")
}
