//! The `dpdk` backend: a device that the kernel does not see, with a pair of queues for each worker.
//!
//! Workers pass ARP and neighbour discovery to a thread of the rail's own, and drop all else that
//! is not senic's.

#[cfg_attr(not(feature = "dpdk"), path = "absent.rs")]
mod device;
mod discovery;
mod neighbours;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::Instant;

use crossbeam_queue::ArrayQueue;
pub use device::{HAS_DPDK, start_dpdk};
use senic_host::{Capabilities, Mac, keep_capabilities};

use self::device::Queue;
use self::discovery::{Frame, Message, Station};
use self::neighbours::Neighbours;
use crate::frame::{self, Datagram};
use crate::hops::Envelopes;
use crate::{Deliver, Guard, HopFeed, Site};

/// Messages that wait for the rail's thread, and frames that wait for a worker. More are dropped.
const WAITING: usize = 1024;

enum Errand {
    Hear(Message),
    Reach(HashMap<IpAddr, IpAddr>),
}

/// One worker's part of a rail.
pub struct DpdkRail {
    pub(crate) guard: Arc<Guard>,
    queue: Queue,
    address: IpAddr,
    /// Any worker's: the NIC's hash chooses the queue.
    ports: RangeInclusive<u16>,
    envelopes: Envelopes,
    errands: SyncSender<Errand>,
    outbox: Arc<ArrayQueue<Frame>>,
}

/// The control thread's part.
pub struct DpdkControl {
    pub mac: Mac,
    errands: SyncSender<Errand>,
}

impl DpdkControl {
    /// Replaces the next hop for each peer address.
    pub fn set_routes(&self, hops: HashMap<IpAddr, IpAddr>) {
        let _ = self.errands.send(Errand::Reach(hops));
    }
}

impl DpdkRail {
    /// Call [`start_dpdk`] first. The site has one address.
    pub fn open(device: &str, site: &Site) -> io::Result<(Vec<Self>, DpdkControl)> {
        let address = *site.addresses.first().ok_or(io::ErrorKind::AddrNotAvailable)?;
        let (queues, mac) = Queue::open(device, site.shards, site.link.mtu)?;
        let (errands, inbox) = mpsc::sync_channel(WAITING);
        let (outbox, mut feed) = (Arc::new(ArrayQueue::new(WAITING)), HopFeed::default());
        let rail = |(shard, queue)| Self {
            guard: Arc::default(),
            queue,
            address,
            ports: site.ports(),
            envelopes: feed.subscribe(&site.shard(shard)),
            errands: errands.clone(),
            outbox: outbox.clone(),
        };
        let rails = queues.into_iter().enumerate().map(rail).collect();
        let resolve = move || resolve(Station { ip: address, mac }, &inbox, &outbox, &feed);
        std::thread::Builder::new().name("senic-neighbours".into()).spawn(resolve)?;
        Ok((rails, DpdkControl { mac, errands }))
    }

    #[inline]
    pub(crate) fn receive(&mut self, mut deliver: impl Deliver) -> usize {
        self.envelopes.refresh();
        while !self.outbox.is_empty()
            && let Some(frame) = self.outbox.pop()
        {
            self.queue.send(frame.len(), |buffer| {
                buffer.copy_from_slice(&frame);
                Some(frame.len())
            });
        }
        self.queue.receive(|bytes| match frame::parse(bytes) {
            Some(Datagram { from, to, marked, payload }) => {
                let is_ours = to.ip() == self.address && self.ports.contains(&to.port());
                if is_ours && self.guard.admits(from.ip(), 1) {
                    deliver(from, marked, payload);
                }
            }
            None => {
                _ = Message::parse(bytes).map(|heard| self.errands.try_send(Errand::Hear(heard)))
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
        match self.envelopes.to(to) {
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
fn resolve(own: Station, errands: &Receiver<Errand>, outbox: &ArrayQueue<Frame>, feed: &HopFeed) {
    let _ = keep_capabilities(Capabilities::empty());
    let (start, mut neighbours) = (Instant::now(), Neighbours::new(own));
    loop {
        match errands.recv_timeout(neighbours.deadline().saturating_sub(start.elapsed())) {
            Ok(Errand::Hear(message)) => {
                _ = neighbours.hear(message).map(|answer| outbox.push(answer))
            }
            Ok(Errand::Reach(hops)) => neighbours.reach(hops),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        if let Some(table) =
            neighbours.poll(start.elapsed(), |question| outbox.push(question).is_ok())
        {
            feed.publish(own.mac, table);
        }
    }
}
