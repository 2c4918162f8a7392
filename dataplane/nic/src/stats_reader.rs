//! How a NIC and the rings behind it are doing, for a thread other than their workers.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::sockopt::xdp_statistics;
use rustix::net::xdp::XdpStatistics;
use senic_host::Netlink;

use crate::site::socket_drops;
use crate::{Rail, RailInterface};

/// Counts are of packets. Each is none where the driver does not tell.
#[derive(Clone, Copy, Debug, Default)]
pub struct NicStats {
    pub link_up: bool,
    pub megabits: Option<u32>,
    pub errors: Option<u64>,
    pub drops: Option<u64>,
    pub ring_drops: Option<u64>,
}

/// For a NIC that the kernel drives. The rail's sockets stay open until this is dropped too.
pub struct StatsReader(Vec<OwnedFd>);

impl StatsReader {
    pub fn new(parts: &[Rail]) -> io::Result<Self> {
        let mut sockets = Vec::new();
        for part in parts {
            part.descriptors(|socket| sockets.push(socket));
            part.rare_descriptors(|socket| sockets.push(socket));
        }
        sockets.iter().map(|socket| socket.try_clone_to_owned()).collect::<Result<_, _>>().map(Self)
    }

    /// The kernel's `XDP_STATISTICS` by name, each summed over the rail's AF_XDP sockets.
    pub fn xdp_statistics(&self) -> [(&'static str, u64); 6] {
        let all = Vec::from_iter(self.0.iter().flat_map(xdp_statistics));
        let sum = |field: fn(&XdpStatistics) -> Option<u64>| all.iter().filter_map(field).sum();
        [
            ("rx_dropped", sum(|one| Some(one.rx_dropped))),
            ("rx_invalid_descs", sum(|one| Some(one.rx_invalid_descs))),
            ("rx_ring_full", sum(|one| one.rx_ring_full)),
            ("rx_fill_ring_empty_descs", sum(|one| one.rx_fill_ring_empty_descs)),
            ("tx_invalid_descs", sum(|one| Some(one.tx_invalid_descs))),
            ("tx_ring_empty_descs", sum(|one| one.tx_ring_empty_descs)),
        ]
    }

    pub fn read(&self, netlink: &Netlink, site: &RailInterface) -> NicStats {
        let overflows = |socket: &OwnedFd| match xdp_statistics(socket) {
            Ok(ring) => Some(ring.rx_dropped + ring.rx_ring_full.unwrap_or(0)),
            Err(_) => socket_drops(socket),
        };
        let link = netlink.link(&site.interface).ok();
        NicStats {
            link_up: link.as_ref().is_some_and(|link| link.running),
            megabits: senic_host::link_speed(&site.interface),
            errors: link.as_ref().map(|link| link.errors),
            drops: link.map(|link| link.drops),
            ring_drops: self.0.iter().filter_map(overflows).reduce(|sum, more| sum + more),
        }
    }
}
