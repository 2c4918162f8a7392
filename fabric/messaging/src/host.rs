//! What an endpoint needs from the program that runs it: rings, buffers and registered memory.

use senic_wire::{Offset, RemoteMemory};

/// The types that one kind of program supplies.
pub trait Host {
    type Rings: Rings;
    type Buffer: Buffer;
    /// The caller's record of an operation, which comes back in the operation's event.
    type Context: Clone;
}

/// The application's side of an endpoint's shared memory.
pub trait Rings {
    /// Bytes in each of the two rings. At least 256 KiB.
    fn capacity(&self) -> usize;

    /// The offset up to which the daemon has filled the receive ring.
    fn filled(&self) -> Offset;

    /// The offset up to which the daemon has taken the send ring's bytes.
    fn freed(&self) -> Offset;

    /// Copies from the receive ring.
    fn read(&self, at: Offset, into: &mut [u8]);

    /// Copies into the send ring.
    fn write(&self, at: Offset, bytes: &[u8]);

    /// Tells the daemon how far the send ring is written and the receive ring is read, and wakes the
    /// daemon if it has parked the endpoint.
    fn publish(&self, written: Offset, consumed: Offset);
}

/// A view of the application's memory, which may lie in several pieces. A clone views the same
/// memory. The endpoint asks only for ranges that lie within [`size`](Self::size).
pub trait Buffer: Clone {
    /// Bytes in the buffer.
    fn size(&self) -> usize;

    /// A view of `len` bytes from `at`.
    fn part(&self, at: usize, len: usize) -> Self;

    /// Calls `each` with the pieces of `len` bytes from `at`, in order.
    fn read(&self, at: usize, len: usize, each: impl FnMut(&[u8]));

    /// Calls `each` to fill the pieces of `len` bytes from `at`, in order.
    fn write(&self, at: usize, len: usize, each: impl FnMut(&mut [u8]));
}

/// What a partner wants to do to registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub read: bool,
    pub write: bool,
}

/// The memory that the application has registered for its partners.
pub trait Regions<B> {
    /// Returns exactly the `len` bytes at `memory`, if one region has them all and allows `access`.
    /// The endpoint drops the buffer before the call that asked for it returns, so a region may be
    /// deregistered between any two calls.
    fn find(&self, memory: RemoteMemory, len: usize, access: Access) -> Option<B>;
}
