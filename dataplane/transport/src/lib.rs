//! senic's protocol, with no socket, thread or clock: packets, time and randomness are arguments.
//!
//! A node is one [`Control`] and some [`Worker`]s, each driven by a thread of the caller's.
//! The control side makes handshakes and opens paths and channels. Workers move the bytes: they
//! take packets through [`Worker::receive`], give packets to a [`Nic`], and reach applications
//! through [`Rings`]. The queues between them all are in here too, so that a simulator runs the
//! same code as the daemon. The caller only has to wake whoever [`Wakes`] names.

mod association;
mod channel;
mod control;
mod link;
mod mail;
mod path;
mod route;
mod survey;
mod time;
mod timers;
mod worker;

pub use channel::Rings;
pub use control::{
    ConnectError, Control, DRAIN, Group, Incoming, KeyChange, Notice, PathView, PeerId, PeerSetup,
    PeerView, RailSetup, Settings,
};
pub use link::Wakes;
pub use path::{Count, Counts, Load, PathState, PathStats};
pub use route::Route;
pub use time::Instant;
pub use worker::{Nic, Worker};
