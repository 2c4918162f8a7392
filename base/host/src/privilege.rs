//! Drops capabilities. Capabilities belong to a thread, and are inherited by the threads that it
//! starts.

use std::io;

pub use rustix::thread::CapabilitySet as Capabilities;
use rustix::thread::{self, CapabilitySets};

/// Drops all of the calling thread's capabilities except `kept`. The thread can never regain them,
/// not even by running a program.
pub fn keep_capabilities(kept: Capabilities) -> io::Result<()> {
    thread::set_no_new_privs(true)?;
    let permitted = thread::capabilities(None)?.permitted & kept;
    for capability in kept.complement().iter() {
        // Shrinking the bounding set needs `CAP_SETPCAP`. Without that, `no_new_privs` has the same
        // effect.
        let _ = thread::remove_capability_from_bounding_set(capability);
    }
    let sets =
        CapabilitySets { effective: permitted, permitted, inheritable: Capabilities::empty() };
    Ok(thread::set_capabilities(None, sets)?)
}
