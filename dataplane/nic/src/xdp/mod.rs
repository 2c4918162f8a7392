//! The `xdp` backend: an AF_XDP socket on every receive queue. senic builds and parses the Ethernet
//! frames itself.
//!
//! The rail's kernel UDP socket stays open beside the AF_XDP sockets. That socket reserves the
//! port, and receives what the XDP program passes to the kernel. It also sends the packets whose
//! next hop is not known yet, which makes the kernel resolve that hop.

mod control;
mod device;
mod error;
mod ring;
mod sizes;
mod socket;
mod sockets;
mod umem;

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub use control::XdpControl;
pub use device::{XdpAttachment, XdpDevice, XdpSetup};
pub use error::XdpError;

use self::control::Counters;
use self::sockets::Sockets;
use crate::frame::{self, Datagram, MAX_HEADERS};
use crate::hops::HeaderCache;
use crate::{Deliver, UdpRail};

/// One worker's handle to an `xdp` rail.
pub struct XdpRail {
    sockets: Sockets,
    /// The kernel UDP socket on the same address and port.
    pub(crate) kernel: UdpRail,
    headers: HeaderCache,
    /// Receive statistics, shared with the control thread.
    counters: Arc<Counters>,
}

impl XdpRail {
    #[inline]
    pub(crate) fn receive(&mut self, poll_all: bool, mut deliver: impl Deliver) -> usize {
        self.headers.refresh();
        let from_kernel = if poll_all { self.kernel.receive(true, &mut deliver) } else { 0 };
        if from_kernel > 0 {
            self.counters.kernel_packets.fetch_add(from_kernel as u64, Relaxed);
        }
        let from_sockets = self.sockets.receive(|frame| {
            if let Some(Datagram { from, marked, payload, .. }) = frame::parse(frame) {
                deliver(from, marked, payload);
            }
        });
        if from_sockets > 0 && !self.counters.has_received.load(Relaxed) {
            self.counters.has_received.store(true, Relaxed);
        }
        from_kernel + from_sockets
    }

    /// Queues a whole Ethernet frame.
    pub fn send_frame(&mut self, frame: &[u8]) {
        self.sockets.send(frame.len(), |buffer| {
            buffer.copy_from_slice(frame);
            Some(frame.len())
        });
    }

    #[inline]
    pub(crate) fn room(&mut self, size: usize) -> usize {
        self.sockets.room(MAX_HEADERS + size)
    }

    #[inline]
    pub(crate) fn send(
        &mut self,
        to: SocketAddr,
        size: usize,
        fill: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) {
        let Some(headers) = self.headers.to(to) else { return self.kernel.send(to, size, fill) };
        self.sockets.send(headers.size() + size, |frame| headers.wrap(frame, fill));
    }

    #[inline]
    pub(crate) fn flush(&mut self) -> bool {
        self.sockets.flush() & self.kernel.flush()
    }

    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.sockets.descriptors().map(|(_, socket)| socket)
    }
}
