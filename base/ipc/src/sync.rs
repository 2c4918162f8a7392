//! The unit tests of this crate run under loom, which needs its own primitives.

#[cfg(not(test))]
pub(crate) use std::sync::{Condvar, Mutex, atomic};

#[cfg(test)]
pub(crate) use loom::sync::{Condvar, Mutex, atomic};
