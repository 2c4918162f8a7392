//! The tunnel: IP packets between a TUN interface and channels.
//!
//! Each worker serves one of the interface's queues itself, so that a packet crosses no thread.
//! It hashes the flows to each peer onto a few channels of its own, opened when first needed.

mod duct;
mod interface;
mod lane;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

pub(crate) use duct::Duct;
pub(crate) use interface::Interface;
use rustc_hash::FxHashMap;
use senic_host::TunQueue;
use senic_transport::{Instant, Worker};
use senic_wire::tunnel::{MAX_MESSAGE, Packet, is_host};
use senic_wire::{ChannelId, DropReason, Name, PREFIX_LEN, PrefixMap, Window, WorkerId};

use self::duct::ARRIVALS;
use self::lane::Lane;
use crate::crew::{Crew, Order};
use crate::rings::SharedRings;

/// Channels from one worker to one peer.
const LANES: u64 = 8;

/// Packets moved at once, and bytes read: about what a path sends in its turn.
const BATCH: usize = 64;
const BATCH_BYTES: usize = 60_000;

/// For this long after a packet, every turn spends a system call on looking for the next.
const BUSY_FOR: Duration = Duration::from_millis(2);

const SWEEP_EVERY: Duration = Duration::from_secs(10);

/// The peer of each tunnel address.
type Owners = PrefixMap<Name>;

/// What the configuration says. Never changes: the control thread makes a new one.
pub(crate) struct Plan {
    owners: Owners,
    window: Window,
}

/// One worker's part.
pub(crate) struct Tunnel {
    id: WorkerId,
    queue: TunQueue,
    pub(crate) plan: Arc<Plan>,
    lanes: FxHashMap<(Name, u64), Lane>,
    buffer: Box<[u8]>,
    arrivals: Vec<ChannelId>,
    busy_until: Instant,
    /// In the last turn.
    has_read: bool,
    /// Somebody has deleted the interface.
    pub(crate) is_deleted: bool,
    sweep_at: Instant,
}

impl Tunnel {
    fn new(id: WorkerId, queue: TunQueue, plan: Arc<Plan>) -> Self {
        let (lanes, arrivals, busy_until, has_read, is_deleted, sweep_at) = Default::default();
        Self {
            id,
            queue,
            plan,
            lanes,
            buffer: vec![0; PREFIX_LEN + MAX_MESSAGE].into(),
            arrivals,
            busy_until,
            has_read,
            is_deleted,
            sweep_at,
        }
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.queue.reader.as_fd()
    }

    /// The kernel has a packet, or is likely to have one soon.
    #[inline]
    pub(crate) fn expect(&mut self, now: Instant) {
        self.busy_until = now + BUSY_FOR;
    }

    /// Takes a batch from the kernel. Returns whether there was any.
    #[inline]
    pub(crate) fn read(
        &mut self,
        now: Instant,
        thorough: bool,
        worker: &mut Worker<SharedRings>,
        crew: &Crew,
    ) -> bool {
        if now >= self.sweep_at {
            self.sweep_at = now + SWEEP_EVERY;
            self.lanes
                .extract_if(|_, lane| lane.is_idle(now))
                .for_each(|(_, lane)| lane.close(worker));
        }
        // After a pause the first packet is likely alone, and should not wait for a vain read.
        let most = if self.has_read { BATCH } else { (thorough || now < self.busy_until).into() };
        let mut bytes = 0;
        for _ in 0..most {
            let read = rustix::io::read(&self.queue.reader, &mut self.buffer[PREFIX_LEN..]);
            self.is_deleted = read == Err(rustix::io::Errno::BADFD);
            let Ok(len @ 1..) = read else { break };
            self.send(now, worker, crew, len).unwrap_or_else(|reason| worker.count_drop(reason));
            self.expect(now);
            bytes += len;
            if bytes >= BATCH_BYTES {
                break;
            }
        }
        self.has_read = bytes > 0;
        self.has_read
    }

    #[inline]
    fn send(
        &mut self,
        now: Instant,
        worker: &mut Worker<SharedRings>,
        crew: &Crew,
        len: usize,
    ) -> Result<(), DropReason> {
        self.buffer[..PREFIX_LEN].copy_from_slice(&(len as u32).to_be_bytes());
        let whole = self.buffer.get(..PREFIX_LEN + len).ok_or(DropReason::TunnelMalformed)?;
        let packet = Packet::parse(&whole[PREFIX_LEN..], len)?;
        if !is_host(packet.destination) {
            // The kernel's own chatter, such as its search for routers.
            return Ok(());
        }
        let Some(&peer) = self.plan.owners.find(packet.destination) else {
            packet
                .unreachable(&whole[PREFIX_LEN..])
                .map(|reply| rustix::io::write(&self.queue.writer, &reply));
            return Err(DropReason::TunnelNoPeer);
        };
        let key = (peer, packet.flow() % LANES);
        if let Some(lane) = self.lanes.get_mut(&key).filter(|lane| !lane.needs_replacing(now)) {
            return lane.send(now, worker, whole);
        }
        let duct = Duct::new(peer, self.plan.window).or(Err(DropReason::TunnelFull))?;
        let mut lane = Lane::new(now, duct.clone());
        let outcome = lane.send(now, worker, whole);
        crew.order(Order::Open(self.id, duct));
        self.lanes.insert(key, lane).into_iter().for_each(|old| old.close(worker));
        outcome
    }

    /// Gives the kernel what has come from peers. Returns whether there was any.
    #[inline]
    pub(crate) fn write(&mut self, now: Instant, worker: &mut Worker<SharedRings>) -> bool {
        ARRIVALS.with_borrow_mut(|arrivals| self.arrivals.append(arrivals));
        let busy = !self.arrivals.is_empty();
        self.arrivals.retain(|&id| {
            (0..BATCH).all(|_| {
                let duct = worker.rouse(id).and_then(SharedRings::duct);
                let outcome = duct
                    .and_then(|duct| duct.deliver(self.queue.writer.as_fd(), &self.plan.owners));
                outcome
                    .map(|outcome| outcome.unwrap_or_else(|reason| worker.count_drop(reason)))
                    .is_some()
            })
        });
        if busy {
            self.expect(now);
        }
        busy
    }
}
