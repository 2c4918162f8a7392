//! The C functions that name this node and its peers.

use std::ffi::{CString, c_char, c_int};
use std::ptr;

use super::error::status;
use super::open::client;
use super::{output, release};

/// This node's name and its peers' names, as they were at one moment.
pub struct senic_node {
    name: CString,
    peers: Vec<CString>,
}

/// Asks the daemon for the names of this node and its peers. `socket` is as for `senic_connect`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_node_get(
    socket: *const c_char,
    node: *mut *mut senic_node,
) -> c_int {
    status(|| {
        // SAFETY: the C caller passes pointers that are null or valid.
        let (client, node) = unsafe { (client(socket), output(node)?) };
        let (names, text) = (client.node()?, |name| CString::new(name).unwrap_or_default());
        let (name, peers) = (text(names.name), names.peers.into_iter().map(text).collect());
        node.write(Box::into_raw(Box::new(senic_node { name, peers })));
        Ok(())
    })
}

/// This node's name. The string is valid until `senic_node_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_node_name(node: *const senic_node) -> *const c_char {
    // SAFETY: the C caller passes pointers that are null or valid.
    unsafe { node.as_ref() }.map_or(ptr::null(), |node| node.name.as_ptr())
}

/// The name of the peer with this index, from 0, or NULL if there are no more peers. The string is valid
/// until `senic_node_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_node_peer(node: *const senic_node, index: usize) -> *const c_char {
    // SAFETY: the C caller passes pointers that are null or valid.
    unsafe { node.as_ref() }
        .and_then(|node| node.peers.get(index))
        .map_or(ptr::null(), |name| name.as_ptr())
}

/// Frees the names, which may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_node_free(node: *mut senic_node) {
    // SAFETY: the handle came from `Box::into_raw`, and is not used again.
    unsafe { release(node) }
}
