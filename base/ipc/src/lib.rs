//! What senic shares with an application.
//!
//! Each channel is a sealed memfd, the [`Region`], that holds a [`Board`] and two rings, and a
//! socket pair, the [`Bell`], by which either side wakes the other or learns of its death.
//! An application asks for channels over the [`control`] socket.
//!
//! Nothing that an application writes to a region can make the other side read or write outside
//! it. Whether the values make sense is for the transport to check.

pub mod admin;
mod bell;
mod board;
pub mod control;
pub mod jobs;
mod latch;
pub mod latency;
mod notes;
mod options;
mod owner;
mod region;
mod sleep;
pub mod status;
mod sync;
mod terms;

pub use bell::Bell;
pub use board::{Board, Half};
pub use latch::Latch;
pub use notes::{HalfNotes, Manner, Notes};
pub use owner::Owner;
pub use region::{Region, Ring};
pub use sleep::Sleepers;

#[cfg(test)]
mod model;
