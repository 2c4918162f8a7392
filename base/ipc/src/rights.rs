//! Keeps descriptors from being passed to a socket.
//!
//! Whoever reads such a message closes the files in it, and a client could pass one whose closing
//! blocks. Linux has the option since 6.16.

#![expect(unsafe_code, reason = "a socket option that rustix lacks")]

use std::os::fd::{AsRawFd, OwnedFd};

const SO_PASSRIGHTS: libc::c_int = 83;

/// A listening socket passes it on to those that it accepts.
pub(crate) fn refuse_rights(socket: &OwnedFd) {
    let off: libc::c_int = 0;
    let (value, size) = ((&raw const off).cast(), size_of_val(&off) as libc::socklen_t);
    // SAFETY: the kernel reads one integer.
    unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, SO_PASSRIGHTS, value, size) };
}
