//! Gives up capabilities. They belong to a thread, and pass to those that it starts.

use std::io;

pub use rustix::thread::CapabilitySet as Capabilities;
use rustix::thread::{self, CapabilitySets};

/// The calling thread keeps no others, and can never regain any, not even by running a program.
pub fn keep_capabilities(kept: Capabilities) -> io::Result<()> {
    thread::set_no_new_privs(true)?;
    let permitted = thread::capabilities(None)?.permitted & kept;
    for capability in kept.complement().iter() {
        // This takes a capability itself. Without that, the line above has the same effect.
        let _ = thread::remove_capability_from_bounding_set(capability);
    }
    let sets =
        CapabilitySets { effective: permitted, permitted, inheritable: Capabilities::empty() };
    Ok(thread::set_capabilities(None, sets)?)
}
