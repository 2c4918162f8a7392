//! A descriptor that a doorbell makes readable, whoever silences that doorbell.
//!
//! A channel's two halves share one doorbell, so each would take the other's rings. A latch is an epoll
//! set that holds the doorbell by edge. Epoll forgets an edge if the socket is not ready by the time
//! that anyone looks, so the latch also asks for writability, which the doorbell always has.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::Doorbell;

const EVENTS: EventFlags =
    EventFlags::IN.union(EventFlags::OUT).union(EventFlags::RDHUP).union(EventFlags::ET);

pub struct ReadinessFd(OwnedFd);

impl ReadinessFd {
    /// It is readable at first.
    pub fn new(doorbell: &Doorbell) -> io::Result<Self> {
        let set = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&set, doorbell, EventData::new_u64(0), EVENTS)?;
        Ok(Self(set))
    }

    pub fn set(&self, doorbell: &Doorbell) {
        let _ = epoll::modify(&self.0, doorbell, EventData::new_u64(0), EVENTS);
    }

    /// Returns false if the doorbell's other side is gone.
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
