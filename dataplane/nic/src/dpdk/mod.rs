//! The `dpdk` backend: a polled device, with a pair of queues for each worker.
//!
//! If the kernel does not see the device, workers pass ARP and neighbour discovery messages to the
//! rail's neighbour thread, and drop all other traffic that is not senic's. If the kernel's driver
//! shares the NIC, as with mlx5, the device receives only senic's ports and the kernel resolves the
//! neighbours.

#[cfg_attr(not(feature = "dpdk"), path = "absent.rs")]
mod device;
mod discovery;
mod neighbours;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;
pub use device::{HAS_DPDK, is_dpdk_started, start_dpdk};
use senic_host::{Capabilities, Mac, Netlink, keep_capabilities};

use self::device::Queue;
use self::discovery::{Frame, Host, Message};
use self::neighbours::Neighbours;
use crate::frame::{self, Datagram};
use crate::hops::HeaderCache;
use crate::{Deliver, NextHopFeed, NicStats, RailInterface, SocketFilter};

/// The capacity of each of the [`NeighbourQueues`]. Entries beyond it are dropped.
const NEIGHBOUR_QUEUE_LEN: usize = 1024;

/// How often the neighbour thread polls its queue of received messages.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The queues between a rail's workers and its neighbour thread. Both sides poll, so neither has to
/// wake the other.
struct NeighbourQueues {
    /// ARP and neighbour discovery messages that workers have received.
    received: ArrayQueue<Message>,
    /// Requests and replies from the neighbour thread, which any worker may send.
    to_send: ArrayQueue<Frame>,
}

/// The next hop's IP address for each peer address.
type Routes = HashMap<IpAddr, IpAddr>;

/// A device that has been started.
struct OpenDevice {
    /// One pair of receive and transmit queues for each worker.
    queues: Vec<Queue>,
    mac: Mac,
    /// The index of the kernel's interface on the same NIC, which gets all traffic but senic's.
    /// `None` if DPDK has the NIC to itself.
    kernel_link: Option<u32>,
}

/// One worker's handle to a `dpdk` rail.
pub struct DpdkRail {
    /// The filter for each shard's port. Every worker has all of them, because the NIC's hash may
    /// put a packet for any shard's port on this worker's queue.
    pub(crate) filters: Vec<Arc<SocketFilter>>,
    queue: Queue,
    /// The rail's IP address and the port of its first shard.
    base_address: SocketAddr,
    headers: HeaderCache,
    neighbours: Arc<NeighbourQueues>,
}

/// The control thread's handle to a `dpdk` rail. Dropping it ends the rail's neighbour thread.
pub struct DpdkControl {
    pub mac: Mac,
    /// Set if the kernel shares the NIC: the kernel's interface index, and the feed on which the
    /// control thread must publish the next hops that the kernel resolves.
    pub kernel: Option<(u32, NextHopFeed)>,
    /// The DPDK device string from the configuration.
    device: String,
    /// Sends new routes to the neighbour thread.
    routes: Sender<Routes>,
}

impl DpdkControl {
    pub fn stats(&self) -> NicStats {
        device::stats(&self.device)
    }

    /// Whether the device's driver has asked for a reset. Reopening the rail performs the reset.
    pub fn needs_reset(&self) -> bool {
        device::needs_reset(&self.device)
    }

    /// Replaces the next hop for each peer address.
    pub fn set_routes(&self, hops: Routes) {
        let _ = self.routes.send(hops);
    }
}

impl DpdkRail {
    /// Opens `device`, and returns a handle for each worker and one for the control thread. Call
    /// [`start_dpdk`] first. A `dpdk` rail has one address, the first in `iface`.
    pub fn open(
        device: &str,
        iface: &RailInterface,
        netlink: &Netlink,
    ) -> io::Result<(Vec<Self>, DpdkControl)> {
        let address = *iface.addresses.first().ok_or(io::ErrorKind::AddrNotAvailable)?;
        let OpenDevice { queues, mac, kernel_link } =
            device::open(device, iface, address, netlink)?;
        let ((routes, new_routes), mut feed) = (mpsc::channel(), NextHopFeed::default());
        let neighbours = Arc::new(NeighbourQueues {
            received: ArrayQueue::new(NEIGHBOUR_QUEUE_LEN),
            to_send: ArrayQueue::new(NEIGHBOUR_QUEUE_LEN),
        });
        let rail = |(shard, queue)| Self {
            filters: iface.ports().map(|_| Arc::default()).collect(),
            queue,
            base_address: SocketAddr::new(address, iface.port),
            headers: feed.subscribe(&iface.shard(shard)),
            neighbours: neighbours.clone(),
        };
        let rails = queues.into_iter().enumerate().map(rail).collect();
        let mut control = DpdkControl { mac, kernel: None, device: device.into(), routes };
        if let Some(link) = kernel_link {
            control.kernel = Some((link, feed));
        } else {
            let run = move || {
                run_neighbour_thread(Host { ip: address, mac }, &new_routes, &neighbours, &feed)
            };
            std::thread::Builder::new().name("senic-neighbours".into()).spawn(run)?;
        }
        Ok((rails, control))
    }

    /// Queues the neighbour thread's frames for sending, and then delivers a batch of packets.
    #[inline]
    pub(crate) fn receive(&mut self, mut deliver: impl Deliver) -> usize {
        self.headers.refresh();
        while !self.neighbours.to_send.is_empty()
            && self.queue.room() > 0
            && let Some(frame) = self.neighbours.to_send.pop()
        {
            self.queue.send(frame.len(), |buffer| {
                buffer.copy_from_slice(&frame);
                Some(frame.len())
            });
        }
        self.queue.receive(|bytes| match frame::parse(bytes) {
            Some(Datagram { from, to, marked, payload }) => {
                let filter =
                    self.filters.get(usize::from(to.port().wrapping_sub(self.base_address.port())));
                if to.ip() == self.base_address.ip()
                    && filter.is_some_and(|filter| filter.admits(from.ip(), 1))
                {
                    deliver(from, marked, payload);
                }
            }
            None => {
                let is_relevant = |message: &Message| {
                    message
                        .requested_ip
                        .is_none_or(|ip| ip == self.base_address.ip() || ip == message.sender.ip)
                };
                Message::parse(bytes)
                    .filter(is_relevant)
                    .map(|message| self.neighbours.received.push(message));
            }
        })
    }

    #[inline]
    pub(crate) fn room(&mut self) -> usize {
        self.queue.room()
    }

    /// Queues one packet. If its next hop is not resolved yet, the packet is built and discarded.
    #[inline]
    pub(crate) fn send(
        &mut self,
        to: SocketAddr,
        size: usize,
        fill: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) {
        match self.headers.to(to) {
            Some(headers) => {
                self.queue.send(headers.size() + size, |frame| headers.wrap(frame, fill))
            }
            None => self.queue.send(size, |frame| fill(frame).and(None)),
        }
    }

    #[inline]
    pub(crate) fn flush(&mut self) -> bool {
        self.queue.flush()
    }
}

/// The body of the neighbour thread, which runs until the rail's [`DpdkControl`] is dropped.
fn run_neighbour_thread(
    local: Host,
    routes: &Receiver<Routes>,
    NeighbourQueues { received, to_send }: &NeighbourQueues,
    feed: &NextHopFeed,
) {
    let _ = keep_capabilities(Capabilities::empty());
    let (start, mut neighbours) = (Instant::now(), Neighbours::new(local));
    loop {
        match routes.recv_timeout(POLL_INTERVAL) {
            Ok(hops) => neighbours.set_routes(hops),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        for message in std::iter::from_fn(|| received.pop()).take(NEIGHBOUR_QUEUE_LEN) {
            neighbours.on_message(message).map(|reply| to_send.push(reply));
        }
        if let Some(table) =
            neighbours.poll(start.elapsed(), |request| to_send.push(request).is_ok())
        {
            feed.publish(local.mac, table);
        }
    }
}
