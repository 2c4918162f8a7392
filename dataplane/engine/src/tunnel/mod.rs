//! The tunnel: IP packets between a TUN interface and channels.
//!
//! Each worker serves one of the interface's queues itself, so that a packet crosses no thread.
//! It hashes the flows to each peer onto a few channels of its own, opened when first needed.

mod interface;
mod receiver;
mod routes;
mod sender;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

pub(crate) use interface::Interface;
pub(crate) use routes::TunnelRoutes;
use rustc_hash::FxHashMap;
use senic_host::TunQueue;
use senic_transport::{Instant, Worker};
use senic_wire::tunnel::{MAX_MESSAGE, Packet, is_host};
use senic_wire::{ChannelId, DropReason, Name, PREFIX_LEN};

use self::sender::TunnelSender;
use crate::rings::{SharedRings, TunnelChannel};

/// Channels from one worker to one peer.
const CHANNELS_PER_PEER: u64 = 8;

/// Packets moved at once, and bytes read: about what a path sends in its turn.
const BATCH: usize = 64;
const BATCH_BYTES: usize = 60_000;

/// For this long after a packet, every turn spends a system call on looking for the next.
const BUSY_FOR: Duration = Duration::from_millis(2);

const SWEEP_EVERY: Duration = Duration::from_secs(10);

/// One worker's part.
pub(crate) struct Tunnel {
    queue: TunQueue,
    pub(crate) routes: Arc<TunnelRoutes>,
    senders: FxHashMap<(Name, u64), TunnelSender>,
    buffer: Box<[u8]>,
    arrivals: Vec<ChannelId>,
    busy_until: Instant,
    /// In the last turn.
    has_read: bool,
    /// Somebody has deleted the interface.
    is_deleted: bool,
    sweep_at: Instant,
}

impl Tunnel {
    pub(crate) fn new(queue: TunQueue, routes: Arc<TunnelRoutes>) -> Self {
        let (senders, arrivals, busy_until, has_read, is_deleted, sweep_at) = Default::default();
        Self {
            queue,
            routes,
            senders,
            buffer: vec![0; PREFIX_LEN + MAX_MESSAGE].into(),
            arrivals,
            busy_until,
            has_read,
            is_deleted,
            sweep_at,
        }
    }

    pub(crate) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        (!self.is_deleted).then(|| self.queue.reader.as_fd())
    }

    /// The kernel has a packet, or is likely to have one soon.
    #[inline]
    pub(crate) fn expect(&mut self, now: Instant) {
        self.busy_until = now + BUSY_FOR;
    }

    /// Takes a batch from the kernel. Returns whether there was any. `open` asks the control thread
    /// to open a new channel.
    #[inline]
    pub(crate) fn read(
        &mut self,
        now: Instant,
        poll_all: bool,
        worker: &mut Worker<SharedRings>,
        open: impl Fn(Arc<TunnelChannel>),
    ) -> bool {
        if now >= self.sweep_at {
            self.sweep_at = now + SWEEP_EVERY;
            self.senders
                .extract_if(|_, sender| sender.is_idle(now))
                .for_each(|(_, sender)| sender.close(worker));
        }
        // After a pause the first packet is likely alone, and should not wait for a vain read.
        let most = if self.has_read { BATCH } else { (poll_all || now < self.busy_until).into() };
        let mut bytes = 0;
        for _ in 0..most {
            let read = rustix::io::read(&self.queue.reader, &mut self.buffer[PREFIX_LEN..]);
            self.is_deleted = read == Err(rustix::io::Errno::BADFD);
            let Ok(len @ 1..) = read else { break };
            self.send(now, worker, &open, len).unwrap_or_else(|reason| worker.count_drop(reason));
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
        open: impl Fn(Arc<TunnelChannel>),
        len: usize,
    ) -> Result<(), DropReason> {
        self.buffer[..PREFIX_LEN].copy_from_slice(&(len as u32).to_be_bytes());
        let whole = self.buffer.get(..PREFIX_LEN + len).ok_or(DropReason::TunnelMalformed)?;
        let packet = Packet::parse(&whole[PREFIX_LEN..], len)?;
        if !is_host(packet.destination) {
            // The kernel's own chatter, such as its search for routers.
            return Ok(());
        }
        let Some(&peer) = self.routes.allowed_ips.find(packet.destination) else {
            packet
                .unreachable(&whole[PREFIX_LEN..])
                .map(|reply| rustix::io::write(&self.queue.writer, &reply));
            return Err(DropReason::TunnelNoPeer);
        };
        let key = (peer, packet.flow() % CHANNELS_PER_PEER);
        if let Some(sender) =
            self.senders.get_mut(&key).filter(|sender| !sender.needs_replacing(now))
        {
            return sender.send(now, worker, whole);
        }
        let channel =
            TunnelChannel::new(peer, self.routes.window).or(Err(DropReason::TunnelFull))?;
        let mut sender = TunnelSender::new(now, channel.clone());
        let outcome = sender.send(now, worker, whole);
        open(channel);
        self.senders.insert(key, sender).into_iter().for_each(|old| old.close(worker));
        outcome
    }

    /// Gives the kernel what has come from peers. Returns whether there was any.
    #[inline]
    pub(crate) fn write(&mut self, now: Instant, worker: &mut Worker<SharedRings>) -> bool {
        self.arrivals.append(&mut worker.follow_up().tunnel_arrivals);
        let busy = !self.arrivals.is_empty();
        self.arrivals.retain(|&id| {
            (0..BATCH).all(|_| {
                let channel = worker.mark_active(id).and_then(SharedRings::tunnel_channel);
                let outcome = channel.and_then(|channel| {
                    receiver::deliver_next(channel, self.queue.writer.as_fd(), &self.routes)
                });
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
