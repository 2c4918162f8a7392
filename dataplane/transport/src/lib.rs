//! senic's protocol, with no socket, thread or clock: packets, time and randomness are arguments.
//!
//! A node is one [`Control`] and some [`Worker`]s, each driven by a thread of the caller's.
//! The control side makes handshakes and opens paths and channels. Workers move the bytes: they
//! take packets through [`Worker::receive`], give packets to a [`Nic`], and reach applications
//! through [`Rings`]. The queues between workers are in here too, so that a simulator runs the same
//! code as the daemon. The caller carries [`ControlToWorker`] and [`WorkerToControl`] messages, and
//! wakes the threads that [`Wakeups`] names.

mod association;
mod channel;
mod control;
mod gossip;
mod link;
mod messages;
mod metrics;
mod nic;
mod path;
mod route;
mod snapshot;
mod time;
mod timers;
mod wakeups;
mod worker;
mod worker_queues;

pub use channel::Rings;
pub use control::{
    ConnectError, Control, ControlToEngine, DRAIN_TIME, Group, Incoming, KeyChange, Mixup,
    NoAnswer, PathView, PeerId, PeerSetup, PeerView, Question, QuestionId, RailSetup, Settings,
};
pub use gossip::Gossip;
pub use messages::{ControlToWorker, WorkerToControl};
pub use nic::Nic;
pub use path::{Count, Counts, Load, PathState, PathStats};
pub use route::Route;
pub use snapshot::{RestoredChannel, Snapshot};
pub use time::Instant;
pub use wakeups::Wakeups;
pub use worker::Worker;

/// The worker that owns every trunk. The endpoints' multiplexer runs on it.
pub const TRUNK_OWNER: senic_wire::WorkerId = senic_wire::WorkerId(0);
