//! `senic._native`: the calls of the client library, on which the Python package is built.
//! `senic/_native.pyi` has their types.
//!
//! A call that waits takes a timeout in seconds, as a Python socket has it: `None` waits for ever, and zero
//! raises `BlockingIOError` in place of waiting.

mod buffer;
mod channel;
mod error;
mod open;
mod wait;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::channel::Channel;
    #[pymodule_export]
    use crate::open::{Connecting, Listener, node};
}
