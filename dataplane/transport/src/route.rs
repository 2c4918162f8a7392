//! A local rail and one address of a peer, and which worker serves them on each side.
//!
//! A rail with several workers has a shard for each: its own queues, and the port that many above
//! the rail's. Only data packets use those ports. All others go between the first shards.

use std::net::SocketAddr;

use senic_wire::RailId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    pub rail: RailId,
    /// As configured.
    pub address: SocketAddr,
    /// This side's, and the peer's.
    pub shards: [u8; 2],
}

impl Route {
    /// Between the first shards.
    #[inline]
    pub fn new(rail: RailId, address: SocketAddr) -> Self {
        Self { rail, address, shards: [0; 2] }
    }

    /// Where its packets go.
    #[inline]
    pub fn destination(self) -> SocketAddr {
        SocketAddr::new(self.address.ip(), self.address.port().wrapping_add(self.shards[1].into()))
    }

    /// The fewest routes between the same NICs that use every shard, given how many each side has.
    pub(crate) fn spread(self, counts: [u8; 2]) -> impl Iterator<Item = Self> {
        let shards = move |turn: u8| counts.map(|count| turn.checked_rem(count).unwrap_or(0));
        (0..counts[0].max(counts[1])).map(move |turn| Self { shards: shards(turn), ..self })
    }
}
