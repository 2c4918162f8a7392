//! A socket pair that carries nothing but wake-ups, and the news that the other side is gone.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// No call on it blocks but [`listen`](Self::listen), whatever the other side does to its end.
pub struct Doorbell(OwnedFd);

impl Doorbell {
    /// The worker's end, and the application's.
    pub fn pair() -> io::Result<(Self, Self)> {
        let (ours, theirs) = rustix::net::socketpair(
            AddressFamily::UNIX,
            SocketType::STREAM,
            SocketFlags::CLOEXEC,
            None,
        )?;
        crate::options::refuse_rights(&ours);
        Ok((Self(ours), Self(theirs)))
    }

    /// Fails only if the other side is gone or has rings enough to read, so failure is ignored.
    pub fn ring(&self) {
        let _ = rustix::net::send(&self.0, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Reads the rings so far. Returns false if the other side is gone.
    pub fn drain(&self) -> bool {
        let read = rustix::net::recv(&self.0, &mut [0; 64], RecvFlags::DONTWAIT);
        matches!(read, Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR))
    }

    /// Whether the other side is gone. It reads no ring.
    pub fn is_hung_up(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
    }

    /// Sleeps until a ring, a signal or `limit`. Returns false if the other side is gone.
    pub fn listen(&self, limit: Option<Duration>) -> bool {
        let Some(limit) = limit.and_then(|limit| Timespec::try_from(limit).ok()) else {
            let read = rustix::net::recv(&self.0, &mut [0; 64], RecvFlags::empty());
            return matches!(read, Ok((1.., _)) | Err(Errno::INTR));
        };
        let _ = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&limit));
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
