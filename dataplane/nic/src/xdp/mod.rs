//! The `xdp` backend: an AF_XDP socket on every receive queue, and frames made by hand.
//!
//! The rail's kernel socket stays open beside them. It reserves the port, receives what the XDP
//! program passes, and sends to a next hop that is not known yet, which makes the kernel find it.

mod open;
mod sockets;

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use crossbeam_queue::SegQueue;
pub use open::{XdpControl, XdpError};
use rustc_hash::FxHashMap;
use senic_host::Mac;

use self::sockets::Sockets;
use crate::frame::{self, Headers, MAX_HEADERS};
use crate::{Deliver, UdpRail};

/// The rail's own Ethernet address, and that of the next hop towards each peer address.
struct Hops {
    own: Mac,
    next: FxHashMap<IpAddr, Mac>,
}

pub struct XdpRail {
    sockets: Sockets,
    pub(crate) kernel: UdpRail,
    addresses: Vec<SocketAddr>,
    hops: Hops,
    new_hops: Arc<SegQueue<Hops>>,
    /// The last destination's, since packets come in runs.
    headers: Option<(SocketAddr, Headers)>,
}

impl XdpRail {
    #[inline]
    pub(crate) fn receive(&mut self, thorough: bool, mut deliver: impl Deliver) -> usize {
        while !self.new_hops.is_empty()
            && let Some(hops) = self.new_hops.pop()
        {
            (self.hops, self.headers) = (hops, None);
        }
        let from_kernel = if thorough { self.kernel.receive(&mut deliver) } else { 0 };
        from_kernel
            + self.sockets.receive(|frame| {
                if let Some((from, marked, payload)) = frame::parse(frame) {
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
        if self.headers.as_ref().is_none_or(|(last, _)| *last != to) {
            self.headers = self.headers_for(to).map(|headers| (to, headers));
        }
        let Some((_, headers)) = &self.headers else { return self.kernel.send(to, size, fill) };
        self.sockets.send(headers.size() + size, |frame| {
            let len = headers.size() + fill(&mut frame[headers.size()..])?;
            headers.write(&mut frame[..len]);
            Some(len)
        });
    }

    fn headers_for(&self, to: SocketAddr) -> Option<Headers> {
        let next = *self.hops.next.get(&to.ip())?;
        self.addresses.iter().find_map(|&from| Headers::new((self.hops.own, from), (next, to)))
    }

    #[inline]
    pub(crate) fn flush(&mut self) -> bool {
        self.sockets.flush() & self.kernel.flush()
    }

    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.sockets.descriptors()
    }
}
