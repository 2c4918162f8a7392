//! What senic shares with an application.
//!
//! Each channel is a sealed memfd, the [`Region`], that holds a [`ControlBlock`] and two rings, and a
//! socket pair, the [`Doorbell`], by which either side wakes the other or learns of its death.
//! An application asks for channels over the [`control`] socket.
//!
//! Nothing that an application writes to a region can make the other side read or write outside
//! it. Whether the values make sense is for the transport to check.

pub mod admin;
pub mod control;
mod control_block;
mod doorbell;
mod fork_guard;
mod hints;
pub mod jobs;
pub mod latency;
mod options;
mod racy_copy;
mod readiness;
mod region;
pub mod status;
mod sync;
mod version_offer;
mod waiters;

pub use control_block::{ControlBlock, Half};
pub use doorbell::Doorbell;
pub use fork_guard::ForkGuard;
pub use hints::{HalfHints, SchedHints, WaitPolicy};
pub use readiness::ReadinessFd;
pub use region::{Region, Ring};
pub use waiters::DoorbellWaiters;

#[cfg(test)]
mod model;
