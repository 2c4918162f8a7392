//! The interface to an engine that is embedded in this process. Not part of the public API.

use std::io;
use std::time::Duration;

use senic_ipc::control::Connection;

/// An embedded engine, whose worker runs on the application's threads while they use its channels.
pub trait Driver: Send + Sync {
    /// Returns a connection to the engine, in place of one to a daemon's control socket.
    fn connection(&self) -> io::Result<Connection>;

    /// Tells the engine that a channel's doorbell has been rung, so that its next poll checks the
    /// doorbells.
    fn on_doorbell(&self);

    /// Polls the engine on this thread: once, and then until `done` returns true or `limit` passes.
    /// Returns false at once if another thread is running the engine.
    fn drive(&self, limit: Option<Duration>, done: &mut dyn FnMut() -> bool) -> io::Result<bool>;
}
