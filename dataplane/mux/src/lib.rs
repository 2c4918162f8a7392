//! The multiplexer: carries records between a node's endpoints, and over trunks to other nodes'. This
//! crate has no I/O and no clock.
//!
//! An endpoint is a pair of rings that one process shares with the daemon. A trunk is a channel that
//! carries all records from this node's endpoints to one other node's, so two nodes that talk have
//! two trunks.
//!
//! The [`Mux`] knows which endpoints are partners. It lets two become partners only if their users may
//! talk, forwards data only between partners, and tells each when the other is gone. Flow control is
//! the endpoints' own business. The multiplexer never leaves a trunk's records unread, so an endpoint
//! that does not read holds up no other: what its ring cannot take waits on the heap.

mod hand_over;
mod link;
mod mux;
mod routing;
mod trunks;

use std::collections::BTreeSet;

pub use hand_over::Snapshot;
pub use link::{RingState, Rings};
pub use mux::Mux;
use senic_wire::{NodeId, Offset};

/// The fewest bytes in each ring of an endpoint or a trunk.
pub const MIN_RING: usize = 256 << 10;

/// What the multiplexer needs to know of the node's configuration.
#[derive(Debug, Default)]
pub struct Settings {
    /// The nodes that a trunk may be opened to.
    pub peers: BTreeSet<NodeId>,
    /// Sets of uids whose endpoints may talk to each other. Those of one uid always may.
    pub user_sets: Vec<Vec<u32>>,
}

impl Settings {
    fn may_talk(&self, one: u32, other: u32) -> bool {
        one == other || self.user_sets.iter().any(|set| set.contains(&one) && set.contains(&other))
    }
}

/// What the multiplexer has the thread that runs it do.
pub trait Driver {
    type Rings: Rings;

    /// Starts to open a trunk to the node, and returns its rings, which take records at once. If the
    /// trunk does not open, the rings' state must say why. `None` means that there is no memory.
    fn open_trunk(&mut self, node: NodeId) -> Option<Self::Rings>;

    /// Tells the other side of the rings how far their input is read and their output is written.
    fn publish(&mut self, rings: &Self::Rings, read: Offset, written: Offset);

    /// Closes an endpoint or a trunk.
    fn close(&mut self, rings: Self::Rings);
}
