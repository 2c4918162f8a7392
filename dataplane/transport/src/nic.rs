//! How a worker sends packets.

use crate::Route;

/// A worker's rails, for sending.
pub trait Nic {
    /// How many packets of up to `size` bytes can be sent by the route now.
    fn room(&mut self, route: Route, size: usize) -> usize;

    /// Lends `fill` a buffer of `size` bytes, and sends as many as it returns. With no room, it
    /// does not call `fill`.
    fn send(&mut self, route: Route, size: usize, fill: impl FnOnce(&mut [u8]) -> Option<usize>);
}
