//! A seeded network in virtual time, under the real transport and key code.
//!
//! A [`World`] holds nodes with several workers each, the rails between them, and applications
//! on channels and endpoints that check every byte. A test lets time pass, and breaks things in between. Threads sleep and
//! are woken by the same rules as in the daemon, so a lost wake-up shows as a stall.
//!
//! Every encryption is recorded, and a world fails when it is dropped if a key and nonce pair was
//! used twice.

#![expect(clippy::expect_used, reason = "a simulator reports faults by panicking")]

mod app;
mod buffer;
mod cubic;
mod event_queue;
mod gossip;
mod lone_node;
mod memory;
mod messages;
mod multiplexer;
mod network;
mod node;
mod rank;
mod world;

pub use app::{Flow, FlowEnd, Outcome};
pub use buffer::HeapBuffer;
pub use gossip::Members;
pub use lone_node::LoneNode;
pub use messages::Messages;
pub use network::{Faults, RailSpec};
pub use node::NodeSpec;
pub use rank::{Job, Rank};
pub use world::{CubicId, FlowId, World};
