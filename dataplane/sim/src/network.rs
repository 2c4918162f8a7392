//! Rails joined by switches.
//!
//! A packet waits in its sender's transmit ring, leaves at that rail's rate, and travels. It then
//! waits in the switch's queue, or is dropped there, and arrives at the receiving rail's rate.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use rand::prelude::*;
use senic_transport::Instant;

/// Packets in a transmit ring.
const RING: usize = 256;

/// Bytes of Ethernet, IP and UDP around a packet.
const OVERHEAD: usize = 14 + 20 + 8;

#[derive(Clone, Copy, Debug)]
pub struct RailSpec {
    /// Rails reach each other if they are on the same switch.
    pub switch: usize,
    pub bits_per_second: f64,
    /// From this rail to any other.
    pub delay: Duration,
    /// How long a packet can wait in the switch for this rail.
    pub queue: Duration,
    pub mtu: usize,
}

impl RailSpec {
    /// A rail in a rack.
    pub fn new(switch: usize, bits_per_second: f64) -> Self {
        let (delay, queue) = (Duration::from_micros(25), Duration::from_millis(2));
        Self { switch, bits_per_second, delay, queue, mtu: 1500 }
    }

    fn time_for(&self, bytes: usize) -> Duration {
        Duration::from_secs_f64((8 * (bytes + OVERHEAD)) as f64 / self.bits_per_second)
    }
}

/// What happens to the packets that a rail sends. The numbers are probabilities.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// All packets of this kind are lost.
    pub censored: Option<senic_wire::Kind>,
    pub loss: f64,
    pub duplication: f64,
    /// Held back for up to a millisecond.
    pub reordering: f64,
    /// One bit flipped, or cut short.
    pub corruption: f64,
    /// Given the ECN mark.
    pub marking: f64,
    /// Made to arrive as if by other rails of the same two nodes.
    pub redirection: f64,
    /// Packets with more bytes than this are lost.
    pub largest: Option<usize>,
}

impl Faults {
    pub const CUT: Self = Self {
        censored: None,
        loss: 1.0,
        duplication: 0.0,
        reordering: 0.0,
        corruption: 0.0,
        marking: 0.0,
        redirection: 0.0,
        largest: None,
    };
}

/// A node and one of its rails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Port {
    pub(crate) node: usize,
    pub(crate) rail: usize,
}

impl Port {
    pub(crate) fn address(self) -> SocketAddr {
        (Ipv4Addr::new(10, self.rail as u8, (self.node >> 8) as u8, self.node as u8), 7364).into()
    }

    pub(crate) fn at(address: SocketAddr) -> Option<Self> {
        let SocketAddr::V4(address) = address else { return None };
        let [_, rail, high, low] = address.ip().octets().map(usize::from);
        Some(Self { node: high << 8 | low, rail })
    }
}

#[derive(Clone)]
pub(crate) struct Packet {
    pub(crate) from: Port,
    pub(crate) to: Port,
    pub(crate) marked: bool,
    pub(crate) bytes: Vec<u8>,
}

pub(crate) struct Rail {
    pub(crate) spec: RailSpec,
    pub(crate) faults: Faults,
    sending_until: Instant,
    receiving_until: Instant,
}

impl Rail {
    pub(crate) fn new(spec: RailSpec) -> Self {
        Self {
            spec,
            faults: Faults::default(),
            sending_until: Instant(0),
            receiving_until: Instant(0),
        }
    }

    pub(crate) fn room(&self, now: Instant) -> usize {
        let waiting =
            (self.sending_until - now).div_duration_f64(self.spec.time_for(self.spec.mtu));
        RING.saturating_sub(waiting as usize)
    }

    /// Calls `emit` with each copy that reaches the switch, and when.
    pub(crate) fn send(
        &mut self,
        now: Instant,
        mut packet: Packet,
        rng: &mut SmallRng,
        mut emit: impl FnMut(Instant, Packet),
    ) {
        let start = self.sending_until.max(now);
        self.sending_until = start + self.spec.time_for(packet.bytes.len());
        let Faults { loss, duplication, reordering, corruption, marking, .. } = self.faults;
        if rng.random_bool(loss)
            || self.faults.largest.is_some_and(|most| packet.bytes.len() > most)
        {
            return;
        }
        if rng.random_bool(corruption) {
            let place = rng.random_range(0..packet.bytes.len());
            match rng.random_range(0..10) {
                bit @ 0..8 => packet.bytes[place] ^= 1 << bit,
                _ => packet.bytes.truncate(place),
            }
        }
        packet.marked = rng.random_bool(marking);
        let arrival = start + self.spec.delay;
        let late = arrival + Duration::from_micros(rng.random_range(0..1000));
        if rng.random_bool(duplication) {
            emit(late, packet.clone());
        }
        emit(if rng.random_bool(reordering) { late } else { arrival }, packet);
    }

    /// When a packet that reaches the switch now arrives here, unless the queue is full. That
    /// counts bytes, as `tbf` does, so a small packet may fit where a large one does not.
    pub(crate) fn enqueue(&mut self, now: Instant, bytes: usize) -> Option<Instant> {
        let arrival = self.receiving_until.max(now) + self.spec.time_for(bytes);
        (arrival - now <= self.spec.queue + self.spec.time_for(self.spec.mtu)).then(|| {
            self.receiving_until = arrival;
            arrival
        })
    }
}
