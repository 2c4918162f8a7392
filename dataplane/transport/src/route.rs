//! A local rail and one address of a peer, and which worker serves them on each side.
//!
//! A rail with several workers has a shard for each. Shard n has its own NIC queues, and uses the
//! rail's port plus n. Only data packets use those extra ports. Handshake and control packets go
//! from shard 0 to shard 0.

use std::net::SocketAddr;

use senic_wire::RailId;

/// One way by which a peer may be reachable. A route that works and has keys becomes a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    /// The local rail.
    pub rail: RailId,
    /// The peer's address as configured, whose port is that of the peer's shard 0.
    pub address: SocketAddr,
    /// The shard of the local rail, then the shard of the peer's rail.
    pub shards: [u8; 2],
}

impl Route {
    /// Makes a route between shard 0 on each side.
    #[inline]
    pub fn new(rail: RailId, address: SocketAddr) -> Self {
        Self { rail, address, shards: [0; 2] }
    }

    /// The address to send to: the configured one, with the peer's shard added to its port.
    #[inline]
    pub fn destination(self) -> SocketAddr {
        SocketAddr::new(self.address.ip(), self.address.port().wrapping_add(self.shards[1].into()))
    }

    /// The fewest routes between this route's two NICs that use every shard on both sides. `counts`
    /// holds the number of local shards, then the number of the peer's.
    pub(crate) fn across_shards(self, counts: [u8; 2]) -> impl Iterator<Item = Self> {
        let shards = move |index: u8| counts.map(|count| index.checked_rem(count).unwrap_or(0));
        (0..counts[0].max(counts[1])).map(move |index| Self { shards: shards(index), ..self })
    }
}
