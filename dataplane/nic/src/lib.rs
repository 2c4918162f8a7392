//! How a rail moves packets: through AF_XDP, DPDK or kernel sockets.
//!
//! A rail is one of a node's network interfaces, and a [`Rail`] value is one worker thread's handle
//! to it. The handle collects outgoing packets in a batch and sends the batch when it is flushed.
//! No method blocks, and none allocates except to set up a new TCP connection.

mod checksum;
mod dpdk;
mod echo;
pub mod frame;
mod hops;
mod interface;
mod socket_filter;
mod stats_reader;
mod tcp;
mod udp;
mod xdp;

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

pub use dpdk::{DpdkControl, DpdkRail, HAS_DPDK, is_dpdk_started, start_dpdk};
pub use echo::{Echo, Probe};
pub use hops::NextHopFeed;
pub use interface::RailInterface;
pub use senic_ebpf::MAX_QUEUES;
pub use socket_filter::{Counter, DropCounters, SocketFilter};
pub use stats_reader::{NicStats, StatsReader};
pub use tcp::TcpRail;
pub use udp::{Segmentation, UdpRail};
pub use xdp::{XdpAttachment, XdpControl, XdpDevice, XdpError, XdpRail, XdpSetup};

/// The callback for each received packet. Its arguments are the source address, whether the packet
/// has the ECN "congestion experienced" mark, and the payload.
pub trait Deliver: FnMut(SocketAddr, bool, &mut [u8]) {}

impl<F: FnMut(SocketAddr, bool, &mut [u8])> Deliver for F {}

/// One worker's handle to a rail, with a variant for each backend.
pub enum Rail {
    Xdp(Box<XdpRail>),
    Dpdk(Box<DpdkRail>),
    Udp(UdpRail),
    Tcp(Box<TcpRail>),
}

impl Rail {
    /// Installs the filter for the port of `shard` (one worker's share of the rail), and returns
    /// the previous filter. Only a `dpdk` rail has a filter for each shard; it returns `filter`
    /// itself if there is no such shard. A new rail's filter admits no source.
    pub fn set_filter(&mut self, shard: usize, filter: Arc<SocketFilter>) -> Arc<SocketFilter> {
        let slot = match self {
            Self::Xdp(rail) => &mut rail.kernel.filter,
            Self::Dpdk(rail) => match rail.filters.get_mut(shard) {
                Some(slot) => slot,
                None => return filter,
            },
            Self::Udp(rail) => &mut rail.filter,
            Self::Tcp(rail) => &mut rail.filter,
        };
        std::mem::replace(slot, filter)
    }

    /// Delivers one batch of received packets, and returns their number. A kernel socket that
    /// is unlikely to have packets is read only if `poll_all` is set, since that costs a system call.
    #[inline]
    pub fn receive(&mut self, poll_all: bool, deliver: impl Deliver) -> usize {
        match self {
            Self::Xdp(rail) => rail.receive(poll_all, deliver),
            Self::Dpdk(rail) => rail.receive(deliver),
            Self::Udp(rail) => rail.receive(poll_all, deliver),
            Self::Tcp(rail) => rail.receive(deliver),
        }
    }

    /// How many more packets of up to `size` bytes can be queued for `to` before the next flush.
    #[inline]
    pub fn room(&mut self, to: SocketAddr, size: usize) -> usize {
        match self {
            Self::Xdp(rail) => rail.room(size),
            Self::Dpdk(rail) => rail.room(),
            Self::Udp(rail) => rail.room(size),
            Self::Tcp(rail) => rail.room(to, size),
        }
    }

    /// Queues one packet. `fill` writes it into a buffer of `size` bytes and returns its length, or
    /// `None` to send nothing. If the send queue is full, `fill` is not called.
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

    /// Sends the queued packets. Returns `false` if some are still queued, in which case the caller
    /// must flush again soon.
    #[inline]
    pub fn flush(&mut self) -> bool {
        match self {
            Self::Xdp(rail) => rail.flush(),
            Self::Dpdk(rail) => rail.flush(),
            Self::Udp(rail) => rail.flush(),
            // The rail's epoll fd wakes the worker when a blocked connection can take more bytes.
            Self::Tcp(rail) => {
                rail.flush();
                true
            }
        }
    }

    /// Whether the rail must be polled, because it has no fd that signals received packets.
    pub fn needs_polling(&self) -> bool {
        matches!(self, Self::Dpdk(_))
    }

    /// Has the next packet make one of the [`descriptors`](Self::descriptors) readable. Call this
    /// before sleeping on them.
    pub fn request_wake_up(&self) {
        if let Self::Udp(rail) = self {
            rail.request_wake_up();
        }
    }

    /// Calls `visit` with each fd that becomes readable when the rail has received packets.
    pub fn descriptors<'a>(&'a self, visit: impl FnMut(BorrowedFd<'a>)) {
        match self {
            Self::Xdp(rail) => rail.descriptors().for_each(visit),
            Self::Dpdk(_) => {}
            Self::Udp(rail) => rail.ring_descriptor().into_iter().for_each(visit),
            Self::Tcp(rail) => std::iter::once(rail.descriptor()).for_each(visit),
        }
    }

    /// The UDP sockets and the listening TCP sockets that hold the rail's ports.
    pub fn bound_sockets(&self) -> Vec<BorrowedFd<'_>> {
        match self {
            Self::Xdp(rail) => rail.kernel.sockets().collect(),
            Self::Udp(rail) => rail.sockets().collect(),
            Self::Tcp(rail) => rail.listeners().collect(),
            Self::Dpdk(_) => Vec::new(),
        }
    }

    /// Calls `visit` with the fd of each socket that [`receive`](Self::receive) is sure to read only
    /// when `poll_all` is set.
    pub fn poll_all_descriptors<'a>(&'a self, visit: impl FnMut(BorrowedFd<'a>)) {
        match self {
            Self::Xdp(rail) => rail.kernel.sockets().for_each(visit),
            Self::Udp(rail) => rail.sockets().for_each(visit),
            Self::Dpdk(_) | Self::Tcp(_) => {}
        }
    }
}
