//! The doorbell: a socket pair by which a channel's worker and application wake each other. Ringing
//! sends one byte, and end of file shows that the other side has closed or died.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// One end of a doorbell. Only [`listen`](Self::listen) can block, whatever the other side does to
/// its end.
pub struct Doorbell(OwnedFd);

impl Doorbell {
    /// Returns the worker's end, and then the application's.
    pub fn pair() -> io::Result<(Self, Self)> {
        let (ours, theirs) = rustix::net::socketpair(
            AddressFamily::UNIX,
            SocketType::STREAM,
            SocketFlags::CLOEXEC,
            None,
        )?;
        crate::sockopt::refuse_passed_fds(&ours);
        Ok((Self(ours), Self(theirs)))
    }

    /// Wakes the other side. Errors are ignored: sending fails only if the other side is gone, or
    /// already has a full buffer of wake-ups to read.
    pub fn ring(&self) {
        let _ = rustix::net::send(&self.0, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Discards pending wake-ups without blocking. Returns false if the other side is gone.
    pub fn drain(&self) -> bool {
        let read = rustix::net::recv(&self.0, &mut [0; 64], RecvFlags::DONTWAIT);
        matches!(read, Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR))
    }

    /// Shows the other side that this one is gone, even if the child of a `fork` holds a copy of it.
    pub fn hang_up(&self) {
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Both);
    }

    /// Whether the other side is gone. Consumes no wake-up.
    pub fn is_hung_up(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
    }

    /// Sleeps until the doorbell rings, a signal arrives or `timeout` passes, and discards pending
    /// wake-ups. Returns false if the other side is gone.
    pub fn listen(&self, timeout: Option<Duration>) -> bool {
        let Some(timeout) = timeout.and_then(|timeout| Timespec::try_from(timeout).ok()) else {
            let read = rustix::net::recv(&self.0, &mut [0; 64], RecvFlags::empty());
            return matches!(read, Ok((1.., _)) | Err(Errno::INTR));
        };
        let _ = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&timeout));
        self.drain()
    }
}

impl From<OwnedFd> for Doorbell {
    fn from(socket: OwnedFd) -> Self {
        Self(socket)
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
