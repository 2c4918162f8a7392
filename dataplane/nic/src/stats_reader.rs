//! Reads the statistics of a rail's NIC and sockets, from a thread other than the rail's workers.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::sockopt::xdp_statistics;
use rustix::net::xdp::XdpStatistics;
use senic_host::Netlink;

use crate::interface::socket_drops;
use crate::{Rail, RailInterface};

/// A NIC's link state and packet counters. A field is `None` if the driver does not report it.
#[derive(Clone, Copy, Debug, Default)]
pub struct NicStats {
    pub link_up: bool,
    /// The link speed in Mb/s.
    pub megabits: Option<u32>,
    /// Packets with receive or transmit errors.
    pub errors: Option<u64>,
    /// Packets that the NIC or its driver dropped.
    pub drops: Option<u64>,
    /// Packets dropped because a worker's receive ring or socket buffer was full.
    pub ring_drops: Option<u64>,
}

/// Reads the statistics of a rail whose NIC has a kernel driver. The reader holds duplicates of the
/// rail's fds, so the sockets stay open until it is dropped too.
pub struct StatsReader(Vec<OwnedFd>);

impl StatsReader {
    pub fn new(shards: &[Rail]) -> io::Result<Self> {
        let mut sockets = Vec::new();
        for shard in shards {
            shard.descriptors(|socket| sockets.push(socket));
            shard.poll_all_descriptors(|socket| sockets.push(socket));
        }
        sockets.iter().map(|socket| socket.try_clone_to_owned()).collect::<Result<_, _>>().map(Self)
    }

    /// The kernel's `XDP_STATISTICS` by name, each summed over the rail's AF_XDP sockets.
    pub fn xdp_statistics(&self) -> [(&'static str, u64); 6] {
        let per_socket = Vec::from_iter(self.0.iter().flat_map(xdp_statistics));
        let sum =
            |field: fn(&XdpStatistics) -> Option<u64>| per_socket.iter().filter_map(field).sum();
        [
            ("rx_dropped", sum(|stats| Some(stats.rx_dropped))),
            ("rx_invalid_descs", sum(|stats| Some(stats.rx_invalid_descs))),
            ("rx_ring_full", sum(|stats| stats.rx_ring_full)),
            ("rx_fill_ring_empty_descs", sum(|stats| stats.rx_fill_ring_empty_descs)),
            ("tx_invalid_descs", sum(|stats| Some(stats.tx_invalid_descs))),
            ("tx_ring_empty_descs", sum(|stats| stats.tx_ring_empty_descs)),
        ]
    }

    pub fn read(&self, netlink: &Netlink, iface: &RailInterface) -> NicStats {
        let overflows = |socket: &OwnedFd| match xdp_statistics(socket) {
            Ok(ring) => Some(ring.rx_dropped + ring.rx_ring_full.unwrap_or(0)),
            Err(_) => socket_drops(socket),
        };
        let link = netlink.link(&iface.interface).ok();
        NicStats {
            link_up: link.as_ref().is_some_and(|link| link.running),
            megabits: senic_host::link_speed(&iface.interface),
            errors: link.as_ref().map(|link| link.errors),
            drops: link.map(|link| link.drops),
            ring_drops: self.0.iter().filter_map(overflows).reduce(|sum, more| sum + more),
        }
    }
}
