//! The `dpdk` backend: a polled device, with a pair of queues for each worker.
//!
//! Where the kernel does not see the device, workers pass ARP and neighbour discovery to a thread of
//! the rail's own, and drop all else that is not senic's. Where the kernel's driver shares the NIC,
//! as with mlx5, the device takes only senic's ports and the kernel finds the neighbours.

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
pub use device::{HAS_DPDK, start_dpdk};
use senic_host::{Capabilities, Mac, Netlink, keep_capabilities};

use self::device::Queue;
use self::discovery::{Frame, Message, Station};
use self::neighbours::Neighbours;
use crate::frame::{self, Datagram};
use crate::hops::HeaderCache;
use crate::{Deliver, NextHopFeed, NicStats, RailInterface, SocketFilter};

/// Messages that wait for the rail's thread, and frames that wait for a worker. More are dropped.
const WAITING: usize = 1024;

/// How often the rail's thread looks at them.
const LOOK_EVERY: Duration = Duration::from_millis(20);

/// Between the workers and the rail's thread. Each side looks, so neither has to wake the other.
struct NeighbourQueues {
    heard: ArrayQueue<Message>,
    outbox: ArrayQueue<Frame>,
}

type Routes = HashMap<IpAddr, IpAddr>;

/// A device that has been started.
struct Opened {
    /// By worker.
    queues: Vec<Queue>,
    mac: Mac,
    /// The index of the kernel's link on the same NIC, if the device leaves other traffic to that.
    kernel_link: Option<u32>,
}

/// One worker's part of a rail.
pub struct DpdkRail {
    /// By shard. The NIC's hash may put a packet for any worker's port on this queue.
    pub(crate) guards: Vec<Arc<SocketFilter>>,
    queue: Queue,
    first: SocketAddr,
    headers: HeaderCache,
    neighbours: Arc<NeighbourQueues>,
}

/// The control thread's part.
pub struct DpdkControl {
    pub mac: Mac,
    /// Where the kernel shares the NIC: its link, and the feed for the next hops that it finds.
    pub kernel: Option<(u32, NextHopFeed)>,
    device: String,
    routes: Sender<Routes>,
}

impl DpdkControl {
    pub fn stats(&self) -> NicStats {
        device::stats(&self.device)
    }

    /// Whether the device's driver has asked for a reset, which opening the rail anew carries out.
    pub fn needs_reset(&self) -> bool {
        device::needs_reset(&self.device)
    }

    /// Replaces the next hop for each peer address.
    pub fn set_routes(&self, hops: Routes) {
        let _ = self.routes.send(hops);
    }
}

impl DpdkRail {
    /// Call [`start_dpdk`] first. The site has one address.
    pub fn open(
        device: &str,
        site: &RailInterface,
        netlink: &Netlink,
    ) -> io::Result<(Vec<Self>, DpdkControl)> {
        let address = *site.addresses.first().ok_or(io::ErrorKind::AddrNotAvailable)?;
        let Opened { queues, mac, kernel_link } = device::open(device, site, address, netlink)?;
        let ((routes, new_routes), mut feed) = (mpsc::channel(), NextHopFeed::default());
        let neighbours = Arc::new(NeighbourQueues {
            heard: ArrayQueue::new(WAITING),
            outbox: ArrayQueue::new(WAITING),
        });
        let rail = |(shard, queue)| Self {
            guards: site.ports().map(|_| Arc::default()).collect(),
            queue,
            first: SocketAddr::new(address, site.port),
            headers: feed.subscribe(&site.shard(shard)),
            neighbours: neighbours.clone(),
        };
        let rails = queues.into_iter().enumerate().map(rail).collect();
        let mut control = DpdkControl { mac, kernel: None, device: device.into(), routes };
        if let Some(link) = kernel_link {
            control.kernel = Some((link, feed));
        } else {
            let resolve =
                move || resolve(Station { ip: address, mac }, &new_routes, &neighbours, &feed);
            std::thread::Builder::new().name("senic-neighbours".into()).spawn(resolve)?;
        }
        Ok((rails, control))
    }

    #[inline]
    pub(crate) fn receive(&mut self, mut deliver: impl Deliver) -> usize {
        self.headers.refresh();
        while !self.neighbours.outbox.is_empty()
            && self.queue.room() > 0
            && let Some(frame) = self.neighbours.outbox.pop()
        {
            self.queue.send(frame.len(), |buffer| {
                buffer.copy_from_slice(&frame);
                Some(frame.len())
            });
        }
        self.queue.receive(|bytes| match frame::parse(bytes) {
            Some(Datagram { from, to, marked, payload }) => {
                let guard = self.guards.get(usize::from(to.port().wrapping_sub(self.first.port())));
                if to.ip() == self.first.ip()
                    && guard.is_some_and(|guard| guard.admits(from.ip(), 1))
                {
                    deliver(from, marked, payload);
                }
            }
            None => {
                let is_ours = |heard: &Message| {
                    heard.wanted.is_none_or(|ip| ip == self.first.ip() || ip == heard.sender.ip)
                };
                Message::parse(bytes)
                    .filter(is_ours)
                    .map(|heard| self.neighbours.heard.push(heard));
            }
        })
    }

    #[inline]
    pub(crate) fn room(&mut self) -> usize {
        self.queue.room()
    }

    /// A packet for a next hop that has not answered yet is lost.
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

/// The rail's own thread, which ends with the rail.
fn resolve(
    own: Station,
    routes: &Receiver<Routes>,
    NeighbourQueues { heard, outbox }: &NeighbourQueues,
    feed: &NextHopFeed,
) {
    let _ = keep_capabilities(Capabilities::empty());
    let (start, mut neighbours) = (Instant::now(), Neighbours::new(own));
    loop {
        match routes.recv_timeout(LOOK_EVERY) {
            Ok(hops) => neighbours.reach(hops),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        for message in std::iter::from_fn(|| heard.pop()).take(WAITING) {
            neighbours.hear(message).map(|answer| outbox.push(answer));
        }
        if let Some(table) =
            neighbours.poll(start.elapsed(), |question| outbox.push(question).is_ok())
        {
            feed.publish(own.mac, table);
        }
    }
}
