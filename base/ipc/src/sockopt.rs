//! Options of a Unix socket that rustix lacks.

#![expect(unsafe_code, reason = "socket options")]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

const SO_PASSRIGHTS: libc::c_int = 83;

/// Forbids passing descriptors (`SCM_RIGHTS`) to `socket`, and to the sockets that it accepts.
///
/// Whoever reads such a message closes the files in it, and a client could pass a file whose
/// closing blocks. Linux has the option since 6.16; on older kernels this does nothing.
pub(crate) fn refuse_passed_fds(socket: &OwnedFd) {
    let off: libc::c_int = 0;
    let (value, size) = ((&raw const off).cast(), size_of_val(&off) as libc::socklen_t);
    // SAFETY: the kernel reads one integer.
    unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, SO_PASSRIGHTS, value, size) };
}

/// The pid, uid and gid of the process at the other end. The pid is zero if that process is not
/// visible in this PID namespace.
pub(crate) fn peer_credentials(socket: &OwnedFd) -> io::Result<libc::ucred> {
    let mut ids = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let (value, mut size) = ((&raw mut ids).cast(), size_of_val(&ids) as libc::socklen_t);
    // SAFETY: the kernel writes `size` bytes at most.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            value,
            &raw mut size,
        )
    };
    if status == 0 { Ok(ids) } else { Err(io::Error::last_os_error()) }
}

/// The supplementary groups that the other end had when it connected.
pub(crate) fn peer_groups(socket: &OwnedFd) -> io::Result<Vec<u32>> {
    let mut groups = vec![0_u32; 32];
    loop {
        let (value, mut size) =
            (groups.as_mut_ptr().cast(), size_of_val(&groups[..]) as libc::socklen_t);
        // SAFETY: the kernel writes `size` bytes at most, and then how many it has or needs.
        let status = unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERGROUPS,
                value,
                &raw mut size,
            )
        };
        let error = (status != 0).then(io::Error::last_os_error);
        groups.resize(size as usize / size_of::<u32>(), 0);
        match error {
            None => return Ok(groups),
            Some(error) if error.raw_os_error() == Some(libc::ERANGE) => {}
            Some(error) => return Err(error),
        }
    }
}

/// Whether the other end has yet to read something that was sent to it.
pub(crate) fn has_unread(socket: &OwnedFd) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the kernel writes one integer.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    bytes > 0
}
