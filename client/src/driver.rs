//! The seam for an engine that is embedded in this process. Not part of the public API.

use std::io;
use std::time::Duration;

use senic_ipc::control::Connection;

/// An engine that runs on the threads that use it.
pub trait Driver: Send + Sync {
    /// Stands in for connecting to the control socket.
    fn connection(&self) -> io::Result<Connection>;

    /// A channel's doorbell has been rung, which the next turn must not miss.
    fn on_doorbell(&self);

    /// Runs the engine on this thread: for one turn, and on until `done` or `limit`. Returns false
    /// at once if another thread is running it.
    fn drive(&self, limit: Option<Duration>, done: &mut dyn FnMut() -> bool) -> io::Result<bool>;
}
