//! Rails joined by switches.
//!
//! A packet waits in its sender's transmit ring, leaves at that rail's rate, and travels. It then
//! waits in the switch's queue, or is dropped there, and arrives at the receiving rail's rate.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use rand::prelude::*;
use senic_transport::Instant;

/// How many full packets a transmit ring holds.
const TRANSMIT_RING: usize = 256;

/// The bytes of Ethernet, IP and UDP headers on each packet.
const OVERHEAD: usize = 14 + 20 + 8;

/// The properties of one simulated NIC and its link.
#[derive(Clone, Copy, Debug)]
pub struct RailSpec {
    /// Rails reach each other if they are on the same switch.
    pub switch: usize,
    pub bits_per_second: f64,
    /// The one-way delay from this rail to any other.
    pub delay: Duration,
    /// How long a packet can wait in the switch for this rail.
    pub queue: Duration,
    /// The bytes in the rail's largest IP packet.
    pub mtu: usize,
}

impl RailSpec {
    /// A rail with the short delay and queue of a link within one rack.
    pub fn new(switch: usize, bits_per_second: f64) -> Self {
        let (delay, queue) = (Duration::from_micros(25), Duration::from_millis(2));
        Self { switch, bits_per_second, delay, queue, mtu: 1500 }
    }

    /// How long a packet with this many bytes of UDP payload takes on the link.
    fn serialization_time(&self, bytes: usize) -> Duration {
        Duration::from_secs_f64((8 * (bytes + OVERHEAD)) as f64 / self.bits_per_second)
    }
}

/// The faults that affect the packets that a rail sends. Each `f64` is a probability per packet.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// All packets of this kind are lost. Unlike the other faults, this one applies to the packets
    /// that the rail receives.
    pub dropped_kind: Option<senic_wire::Kind>,
    pub loss: f64,
    pub duplication: f64,
    /// The packet is held back for up to a millisecond.
    pub reordering: f64,
    /// The packet has one bit flipped, or is cut short.
    pub corruption: f64,
    /// The packet gets the ECN "congestion experienced" mark.
    pub marking: f64,
    /// The packet arrives as if it had travelled between random rails of the same two nodes.
    pub redirection: f64,
    /// Packets with more bytes of UDP payload than this are lost; `None` for no limit.
    pub max_packet: Option<usize>,
}

impl Faults {
    /// The rail loses every packet that it sends.
    pub const CUT: Self = Self {
        dropped_kind: None,
        loss: 1.0,
        duplication: 0.0,
        reordering: 0.0,
        corruption: 0.0,
        marking: 0.0,
        redirection: 0.0,
        max_packet: None,
    };
}

/// One end of a link: the index of a node, and the index of one of its rails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Endpoint {
    pub(crate) node: usize,
    pub(crate) rail: usize,
}

impl Endpoint {
    /// The rail's IP address, which encodes both indexes, with senic's UDP port.
    pub(crate) fn address(self) -> SocketAddr {
        (Ipv4Addr::new(10, self.rail as u8, (self.node >> 8) as u8, self.node as u8), 7364).into()
    }

    /// The inverse of [`address`](Self::address); `None` for an IPv6 address.
    pub(crate) fn at(address: SocketAddr) -> Option<Self> {
        let SocketAddr::V4(address) = address else { return None };
        let [_, rail, high, low] = address.ip().octets().map(usize::from);
        Some(Self { node: high << 8 | low, rail })
    }
}

/// A UDP packet on its way.
#[derive(Clone)]
pub(crate) struct Packet {
    pub(crate) from: Endpoint,
    pub(crate) to: Endpoint,
    /// The packet has the ECN "congestion experienced" mark.
    pub(crate) marked: bool,
    /// The UDP payload.
    pub(crate) bytes: Vec<u8>,
}

/// The state of one simulated NIC and its link.
pub(crate) struct Rail {
    pub(crate) spec: RailSpec,
    pub(crate) faults: Faults,
    /// When the last packet in the transmit ring will have left.
    sending_until: Instant,
    /// When the last packet in the switch's queue for this rail will have arrived.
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

    /// How many more full packets the transmit ring takes.
    pub(crate) fn room(&self, now: Instant) -> usize {
        let waiting = (self.sending_until - now)
            .div_duration_f64(self.spec.serialization_time(self.spec.mtu));
        TRANSMIT_RING.saturating_sub(waiting as usize)
    }

    /// Sends a packet, subject to the rail's faults. Calls `emit` with each copy that reaches the
    /// switch, and the time at which it does.
    pub(crate) fn send(
        &mut self,
        now: Instant,
        mut packet: Packet,
        rng: &mut SmallRng,
        mut emit: impl FnMut(Instant, Packet),
    ) {
        let start = self.sending_until.max(now);
        self.sending_until = start + self.spec.serialization_time(packet.bytes.len());
        let Faults { loss, duplication, reordering, corruption, marking, .. } = self.faults;
        if rng.random_bool(loss)
            || self.faults.max_packet.is_some_and(|limit| packet.bytes.len() > limit)
        {
            return;
        }
        if rng.random_bool(corruption) {
            let index = rng.random_range(0..packet.bytes.len());
            match rng.random_range(0..10) {
                bit @ 0..8 => packet.bytes[index] ^= 1 << bit,
                _ => packet.bytes.truncate(index),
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

    /// How long the switch takes to deliver what it has queued for this rail.
    pub(crate) fn queue_delay(&self, now: Instant) -> Duration {
        self.receiving_until - now
    }

    /// Queues a packet at the switch for this rail. Returns when it arrives, or `None` if the queue
    /// is full. The queue's limit is in bytes, as with `tbf`, so a small packet may fit where a
    /// large one does not.
    pub(crate) fn enqueue(&mut self, now: Instant, bytes: usize) -> Option<Instant> {
        let arrival = self.receiving_until.max(now) + self.spec.serialization_time(bytes);
        (arrival - now <= self.spec.queue + self.spec.serialization_time(self.spec.mtu)).then(
            || {
                self.receiving_until = arrival;
                arrival
            },
        )
    }
}
