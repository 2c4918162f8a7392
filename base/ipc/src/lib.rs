//! The interface between senic and an application on the same node.
//!
//! Each channel has a sealed memfd, the [`Region`], which holds a [`ControlBlock`] and two rings.
//! It also has a socket pair, the [`Doorbell`], by which either side wakes the other or learns of
//! its death. An application asks for channels over the [`control`] socket.
//!
//! [`DoorbellWaiters`] lets a channel's reading and writing halves sleep on the one doorbell,
//! [`ReadinessFd`] lets an event loop poll one half, and [`ForkGuard`] keeps a forked child from
//! using a channel. The region also holds [`SchedHints`], by which the application and the daemon
//! share cores: the daemon sets each half's [`WaitPolicy`], which says how long to spin before
//! sleeping. [`status`], [`events`], [`jobs`] and [`latency`] are the JSON reports of the `senicctl`
//! commands of those names, and [`cluster`] is what nodes tell each other. [`hand_over`] is not for applications: it joins a daemon to its successor.
//!
//! Nothing that an application writes to a region can make the worker read or write outside it. The
//! transport checks whether the values make sense.

mod adaptive_spin;
pub mod admin;
pub mod cluster;
pub mod comparison;
pub mod control;
mod control_block;
mod doorbell;
pub mod events;
mod fork_guard;
pub mod hand_over;
mod hints;
pub mod jobs;
pub mod latency;
mod prefetch;
mod racy_copy;
mod readiness;
mod region;
mod sockopt;
pub mod status;
/// The standard library's atomics, or loom's in a test.
mod sync;
mod version_offer;
mod waiters;

pub use adaptive_spin::AdaptiveSpin;
pub use control_block::{ControlBlock, Half};
pub use doorbell::Doorbell;
pub use fork_guard::ForkGuard;
pub use hints::{HalfHints, SchedHints, WaitPolicy};
pub use prefetch::prefetch;
pub use readiness::ReadinessFd;
pub use region::{Region, Ring};
pub use waiters::DoorbellWaiters;

/// Loom's model of the wake-up protocol.
#[cfg(test)]
mod model;
