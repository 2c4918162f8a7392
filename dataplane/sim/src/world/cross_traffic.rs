//! TCP connections that compete with the nodes' packets for a switch's queue.

use std::time::Duration;

use rand::prelude::*;

use super::World;
use crate::cubic::{Cubic, SEGMENT};
use crate::event_queue::{Event, Segment};

/// The bytes by which a TCP header with timestamps is longer than a UDP header.
const TCP_EXTRA: usize = 24;

/// The longest random delay of a segment on its way to the switch. Without it the connection would
/// fall into step with the queue, and always be the one to find room there, or never.
const MAX_JITTER: Duration = Duration::from_micros(100);

/// Identifies a TCP connection within its world.
#[derive(Clone, Copy, Debug)]
pub struct CubicId(usize);

impl World {
    /// Starts an endless CUBIC connection to the first rail of `node`.
    pub fn start_cubic(&mut self, node: usize) -> CubicId {
        self.connections.push(Some(Cubic::new(node)));
        self.send_segments(self.connections.len() - 1);
        CubicId(self.connections.len() - 1)
    }

    pub fn stop_cubic(&mut self, id: CubicId) {
        self.connections[id.0] = None;
    }

    /// The bytes that a running connection has delivered.
    pub fn cubic_delivered(&self, id: CubicId) -> u64 {
        self.connections[id.0].as_ref().expect("a running connection").acked * SEGMENT as u64
    }

    /// How long a packet would now wait in the switch for the first rail of `node`.
    pub fn queue_delay(&self, node: usize) -> Duration {
        self.rails[node][0].queue_delay(self.now)
    }

    fn send_segments(&mut self, connection: usize) {
        let Some(cubic) = &mut self.connections[connection] else { return };
        let delay = self.rails[cubic.to][0].spec.delay;
        for _ in 0..cubic.send() {
            let at = self.now + delay + self.rng.random_range(Duration::ZERO..MAX_JITTER);
            self.event_queue
                .add(at, Event::SegmentAtSwitch(Segment { connection, sent_at: self.now }));
        }
    }

    pub(super) fn switch_segment(&mut self, segment: Segment) {
        let Some(cubic) = &self.connections[segment.connection] else { return };
        let rail = &mut self.rails[cubic.to][0];
        let was_lost = rail.enqueue(self.now, SEGMENT + TCP_EXTRA).is_none();
        let at = self.now + rail.queue_delay(self.now) + rail.spec.delay;
        self.event_queue.add(at, Event::SegmentOutcome { segment, was_lost });
    }

    pub(super) fn on_segment_outcome(&mut self, segment: Segment, was_lost: bool) {
        let Some(cubic) = &mut self.connections[segment.connection] else { return };
        if was_lost {
            cubic.on_loss(self.now, segment.sent_at)
        } else {
            cubic.on_ack(self.now)
        };
        self.send_segments(segment.connection);
    }
}
