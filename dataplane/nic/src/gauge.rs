//! How a NIC and the rings behind it are doing, for a thread other than their workers.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::sockopt::xdp_statistics;
use senic_host::Netlink;

use crate::site::socket_drops;
use crate::{Rail, Site};

/// Counts are of packets. Each is none where the driver does not tell.
#[derive(Clone, Copy, Debug, Default)]
pub struct Vitals {
    pub link_up: bool,
    pub megabits: Option<u32>,
    pub errors: Option<u64>,
    pub drops: Option<u64>,
    pub ring_drops: Option<u64>,
}

/// For a NIC that the kernel drives. The rail's sockets stay open until this is dropped too.
pub struct Gauge(Vec<OwnedFd>);

impl Gauge {
    pub fn new(parts: &[Rail]) -> io::Result<Self> {
        let mut sockets = Vec::new();
        for part in parts {
            part.descriptors(|socket| sockets.push(socket));
            part.rare_descriptors(|socket| sockets.push(socket));
        }
        sockets.iter().map(|socket| socket.try_clone_to_owned()).collect::<Result<_, _>>().map(Self)
    }

    pub fn read(&self, netlink: &Netlink, site: &Site) -> Vitals {
        let overflows = |socket: &OwnedFd| match xdp_statistics(socket) {
            Ok(ring) => Some(ring.rx_dropped + ring.rx_ring_full.unwrap_or(0)),
            Err(_) => socket_drops(socket),
        };
        let link = netlink.link(&site.interface).ok();
        Vitals {
            link_up: link.as_ref().is_some_and(|link| link.running),
            megabits: senic_host::link_speed(&site.interface),
            errors: link.as_ref().map(|link| link.errors),
            drops: link.map(|link| link.drops),
            ring_drops: self.0.iter().filter_map(overflows).reduce(|sum, more| sum + more),
        }
    }
}
