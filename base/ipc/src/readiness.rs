//! The readiness fd: a descriptor that becomes readable when a doorbell rings, and stays readable
//! even if another thread drains that doorbell.
//!
//! A channel's two halves share one doorbell, so if both polled it, each would consume the other's
//! wake-ups. A readiness fd is an epoll instance that holds the doorbell, edge-triggered. Epoll
//! forgets an edge if the socket is no longer ready when it is polled, so the readiness fd also
//! asks for writability, which the doorbell always has.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::Doorbell;

const EVENTS: EventFlags =
    EventFlags::IN.union(EventFlags::OUT).union(EventFlags::RDHUP).union(EventFlags::ET);

/// The descriptor that an application polls for one half of a channel.
pub struct ReadinessFd(OwnedFd);

impl ReadinessFd {
    /// Creates a readiness fd for `doorbell`. The descriptor starts out readable.
    pub fn new(doorbell: &Doorbell) -> io::Result<Self> {
        let set = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&set, doorbell, EventData::new_u64(0), EVENTS)?;
        Ok(Self(set))
    }

    /// Makes the descriptor readable, as if `doorbell` had rung.
    pub fn set(&self, doorbell: &Doorbell) {
        let _ = epoll::modify(&self.0, doorbell, EventData::new_u64(0), EVENTS);
    }

    /// Makes the descriptor unreadable until the doorbell next rings. Returns false if the
    /// doorbell's other side is gone.
    pub fn clear(&self) -> bool {
        let mut events = [MaybeUninit::<epoll::Event>::uninit()];
        let found = epoll::wait(&self.0, &mut events, Some(&Timespec::default()));
        !found.is_ok_and(|(events, _)| {
            events.iter().any(|&epoll::Event { flags, .. }| flags.contains(EventFlags::RDHUP))
        })
    }
}

impl AsFd for ReadinessFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for ReadinessFd {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
