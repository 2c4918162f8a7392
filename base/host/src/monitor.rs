//! Signals that the kernel's links, addresses, routes or neighbours have changed, but not how.
//!
//! The caller responds by querying what it cares about again. So a lost notification is just one
//! more reason to query, and no copy of a table can drift from the kernel's.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

/// A netlink socket that becomes readable when a watched table changes.
pub struct Monitor(Socket);

impl Monitor {
    /// Watches links, addresses, routes, next hops, routing rules, and settings such as `rp_filter`.
    pub fn routes() -> io::Result<Self> {
        Self::subscribe(&[
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV4_NETCONF,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV6_RULE,
            libc::RTNLGRP_NEXTHOP,
        ])
    }

    /// Watches the ARP and IPv6 neighbour tables.
    pub fn neighbours() -> io::Result<Self> {
        Self::subscribe(&[libc::RTNLGRP_NEIGH])
    }

    fn subscribe(groups: &[u32]) -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        socket.set_non_blocking(true)?;
        groups.iter().try_for_each(|&group| socket.add_membership(group))?;
        Ok(Self(socket))
    }

    /// Discards up to 256 pending notifications. If more are pending, the socket stays readable.
    pub fn drain(&self) {
        let _ = (0..256).try_for_each(|_| self.0.recv(&mut &mut [0; 16][..], 0).map(drop));
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
