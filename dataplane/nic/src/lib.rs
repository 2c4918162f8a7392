//! How a rail moves packets: through AF_XDP, DPDK or kernel sockets.
//!
//! A [`Rail`] is one worker's part. It takes packets into a batch and sends the batch when it is
//! flushed. No call on it blocks, or allocates but for a new connection.

mod dpdk;
mod echo;
pub mod frame;
mod hops;
mod site;
mod socket_filter;
mod stats_reader;
mod tcp;
mod udp;
mod xdp;

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

pub use dpdk::{DpdkControl, DpdkRail, HAS_DPDK, start_dpdk};
pub use echo::{Echo, Probe};
pub use hops::NextHopFeed;
pub use senic_ebpf::MAX_QUEUES;
pub use site::RailInterface;
pub use socket_filter::{Counter, DropCounters, SocketFilter};
pub use stats_reader::{NicStats, StatsReader};
pub use tcp::TcpRail;
pub use udp::{Segmentation, UdpRail};
pub use xdp::{XdpControl, XdpDevice, XdpError, XdpRail, XdpSetup};

/// Takes a packet's source, whether it has the ECN "congestion experienced" mark, and its payload.
pub trait Deliver: FnMut(SocketAddr, bool, &mut [u8]) {}

impl<F: FnMut(SocketAddr, bool, &mut [u8])> Deliver for F {}

pub enum Rail {
    Xdp(Box<XdpRail>),
    Dpdk(Box<DpdkRail>),
    Udp(UdpRail),
    Tcp(Box<TcpRail>),
}

impl Rail {
    /// A new rail's sockets admit nobody. Returns the guard that they had for that shard's port.
    pub fn set_filter(&mut self, shard: usize, guard: Arc<SocketFilter>) -> Arc<SocketFilter> {
        let place = match self {
            Self::Xdp(rail) => &mut rail.kernel.guard,
            Self::Dpdk(rail) => match rail.guards.get_mut(shard) {
                Some(place) => place,
                None => return guard,
            },
            Self::Udp(rail) => &mut rail.guard,
            Self::Tcp(rail) => &mut rail.guard,
        };
        std::mem::replace(place, guard)
    }

    /// Delivers one batch, and returns how many packets that was. Sources that seldom have any
    /// and cost a system call are left out unless `poll_all`.
    #[inline]
    pub fn receive(&mut self, poll_all: bool, deliver: impl Deliver) -> usize {
        match self {
            Self::Xdp(rail) => rail.receive(poll_all, deliver),
            Self::Dpdk(rail) => rail.receive(deliver),
            Self::Udp(rail) => rail.receive(deliver),
            Self::Tcp(rail) => rail.receive(deliver),
        }
    }

    /// How many packets of up to `size` bytes it takes for `to` before the next flush.
    #[inline]
    pub fn room(&mut self, to: SocketAddr, size: usize) -> usize {
        match self {
            Self::Xdp(rail) => rail.room(size),
            Self::Dpdk(rail) => rail.room(),
            Self::Udp(rail) => rail.room(size),
            Self::Tcp(rail) => rail.room(to, size),
        }
    }

    /// Lends `fill` a buffer of `size` bytes, and queues as many as it returns. With no room, it
    /// does not call `fill`.
    #[inline]
    pub fn send(
        &mut self,
        to: SocketAddr,
        size: usize,
        fill: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) {
        match self {
            Self::Xdp(rail) => rail.send(to, size, fill),
            Self::Dpdk(rail) => rail.send(to, size, fill),
            Self::Udp(rail) => rail.send(to, size, fill),
            Self::Tcp(rail) => rail.send(to, size, fill),
        }
    }

    /// Returns whether everything has left. If not, it needs another flush soon.
    #[inline]
    pub fn flush(&mut self) -> bool {
        match self {
            Self::Xdp(rail) => rail.flush(),
            Self::Dpdk(rail) => rail.flush(),
            Self::Udp(rail) => rail.flush(),
            // Its descriptor tells when a connection takes the rest.
            Self::Tcp(rail) => {
                rail.flush();
                true
            }
        }
    }

    /// No descriptor tells when packets wait, so it must be asked.
    pub fn needs_polling(&self) -> bool {
        matches!(self, Self::Dpdk(_))
    }

    /// Calls `watch` with each descriptor that is readable when packets wait.
    pub fn descriptors<'a>(&'a self, watch: impl FnMut(BorrowedFd<'a>)) {
        match self {
            Self::Xdp(rail) => rail.descriptors().for_each(watch),
            Self::Dpdk(_) => {}
            Self::Udp(rail) => rail.descriptors().for_each(watch),
            Self::Tcp(rail) => std::iter::once(rail.descriptor()).for_each(watch),
        }
    }

    /// The same for the packets that only a thorough receive finds.
    pub fn rare_descriptors<'a>(&'a self, watch: impl FnMut(BorrowedFd<'a>)) {
        if let Self::Xdp(rail) = self {
            rail.kernel.descriptors().for_each(watch);
        }
    }
}
