//! The `xdp` backend: an AF_XDP socket on every receive queue, and frames made by hand.
//!
//! The rail's kernel socket stays open beside them. It reserves the port, receives what the XDP
//! program passes, and sends to a next hop that is not known yet, which makes the kernel find it.

mod open;
mod sockets;

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

pub use open::{XdpControl, XdpError, XdpSetup};

use self::sockets::Sockets;
use crate::frame::{self, Datagram, MAX_HEADERS};
use crate::hops::Envelopes;
use crate::{Deliver, UdpRail};

/// One worker's part of a rail.
pub struct XdpRail {
    sockets: Sockets,
    pub(crate) kernel: UdpRail,
    envelopes: Envelopes,
}

impl XdpRail {
    #[inline]
    pub(crate) fn receive(&mut self, thorough: bool, mut deliver: impl Deliver) -> usize {
        self.envelopes.refresh();
        let from_kernel = if thorough { self.kernel.receive(&mut deliver) } else { 0 };
        from_kernel
            + self.sockets.receive(|frame| {
                if let Some(Datagram { from, marked, payload, .. }) = frame::parse(frame) {
                    deliver(from, marked, payload);
                }
            })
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
        let Some(headers) = self.envelopes.to(to) else { return self.kernel.send(to, size, fill) };
        self.sockets.send(headers.size() + size, |frame| headers.wrap(frame, fill));
    }

    #[inline]
    pub(crate) fn flush(&mut self) -> bool {
        self.sockets.flush() & self.kernel.flush()
    }

    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.sockets.descriptors()
    }
}
