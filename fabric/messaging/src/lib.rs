//! What two endpoints say to each other: tagged and untagged messages, remote reads and writes, and
//! atomic operations. This crate has no I/O, no clock and no `unsafe`.
//!
//! An [`Endpoint`] writes records into its send ring and reads them from its receive ring, and the
//! daemon carries them, once and in order. The caller starts operations, calls
//! [`progress`](Endpoint::progress), and takes an [`Event`] for each operation that has ended.
//!
//! - Each pair of endpoints has its own credit, so a partner that stops reading stalls no other.
//! - A short message goes at once. A long one is announced, and its body follows when a receive has
//!   matched it.
//! - The target's endpoint carries out reads, writes and atomic operations, in the order sent.
//! - A partner that is lost stays lost, and every operation that needs it ends with an error.

mod atomic;
mod credit;
mod endpoint;
mod host;
mod matching;
mod operations;
mod partner;
mod receive;
mod transmit;
mod types;
mod unexpected;

pub use endpoint::Endpoint;
pub use host::{Access, Buffer, Host, Regions, Rings};
pub use senic_wire::{
    Atomic, Cause, Datatype, EndpointAddress, Envelope, NodeId, Operation, RemoteMemory,
};
pub use types::{Busy, DoneWhen, Error, Event, Filter, MessageInfo, SendOptions, TagFilter};

/// The most bytes in an operation that is injected, and in a read that no later write can overtake.
pub const MAX_INJECT: usize = 512;

/// The most operations that may be under way with one partner, apart from announced messages.
pub const MAX_PENDING: usize = 1 << 16;
