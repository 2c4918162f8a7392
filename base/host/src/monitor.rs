//! Tells that one of the kernel's tables has changed, and not how.
//!
//! The reader asks again for what it cares about. So a lost notification is just one more
//! reason to ask, and no copy of a table can drift from the kernel's.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

/// Readable when something has changed.
pub struct Monitor(Socket);

impl Monitor {
    /// Links, addresses, routes and routing rules.
    pub fn routes() -> io::Result<Self> {
        Self::of(&[
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV6_RULE,
        ])
    }

    pub fn neighbours() -> io::Result<Self> {
        Self::of(&[libc::RTNLGRP_NEIGH])
    }

    fn of(groups: &[u32]) -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        socket.set_non_blocking(true)?;
        groups.iter().try_for_each(|&group| socket.add_membership(group))?;
        Ok(Self(socket))
    }

    /// Throws away some of the notifications so far.
    pub fn drain(&self) {
        let _ = (0..256).try_for_each(|_| self.0.recv(&mut &mut [0; 16][..], 0).map(drop));
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
