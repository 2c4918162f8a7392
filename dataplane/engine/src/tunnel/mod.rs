//! The tunnel: IP packets between a TUN interface and channels.
//!
//! Each worker serves one of the interface's queues itself, so that a packet crosses no thread.
//! A worker hashes the flows to each peer onto a few channels of its own, opened when first needed.

mod flow_queues;
mod interface;
mod packet_pool;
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
use senic_wire::tunnel::{MAX_MESSAGE, Packet, clamp_mss, is_unicast};
use senic_wire::{ChannelId, DropReason, Name, PREFIX_LEN};

use self::flow_queues::{FlowQueues, RESERVED_ENTRIES, flow_key};
use self::sender::PeerSender;
use crate::rings::{SharedRings, TunnelChannel};

/// The memory for one worker's packets that wait for full rails.
const QUEUE_BYTES: usize = 16 << 20;

/// The largest segment that a TCP connection in the tunnel may use. A fast connection still sends
/// 64 KB at once, by segmentation offload. A slow one could not go below one such segment.
const MAX_MSS: u16 = 1440;

/// The most packets that one turn reads from the TUN queue, or writes to it from one channel.
const BATCH_PACKETS: usize = 64;
/// A turn stops reading after this many bytes, which is about what a path sends in its turn.
const BATCH_BYTES: usize = 60_000;

/// How long after a packet every turn spends a system call on polling the TUN queue.
const BUSY_POLL_FOR: Duration = Duration::from_millis(2);

/// How often idle tunnel channels are looked for and closed.
const SWEEP_EVERY: Duration = Duration::from_secs(10);

/// One worker's part of the tunnel.
pub(crate) struct Tunnel {
    /// The queue of the TUN interface that this worker reads and writes.
    queue: TunQueue,
    pub(crate) routes: Arc<TunnelRoutes>,
    senders: FxHashMap<Name, PeerSender>,
    flow_queues: FlowQueues,
    /// The peers for which packets wait in `flow_queues`.
    backlogged: Vec<Name>,
    /// Holds the packet that was just read, behind room for its length prefix.
    buffer: Box<[u8]>,
    /// The incoming channels that may have packets to write to the kernel.
    arrivals: Vec<ChannelId>,
    /// Until this time, every turn polls the TUN queue.
    busy_poll_until: Instant,
    /// The last turn read at least one packet.
    read_last_turn: bool,
    /// The TUN interface has been deleted, so its descriptor must not be waited on.
    is_deleted: bool,
    /// When idle channels are next closed.
    sweep_at: Instant,
}

impl Tunnel {
    pub(crate) fn new(queue: TunQueue, routes: Arc<TunnelRoutes>) -> Self {
        let (senders, arrivals, busy_poll_until, read_last_turn, is_deleted, sweep_at) =
            Default::default();
        Self {
            queue,
            routes,
            senders,
            flow_queues: FlowQueues::new(QUEUE_BYTES),
            backlogged: Vec::with_capacity(RESERVED_ENTRIES),
            buffer: vec![0; PREFIX_LEN + MAX_MESSAGE].into(),
            arrivals,
            busy_poll_until,
            read_last_turn,
            is_deleted,
            sweep_at,
        }
    }

    /// The descriptor that is readable when the kernel has a packet. `None` once the interface has
    /// been deleted.
    pub(crate) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        (!self.is_deleted).then(|| self.queue.reader.as_fd())
    }

    /// Moves to a queue of a new interface, after the old one was deleted.
    pub(crate) fn replace_queue(&mut self, queue: TunQueue) {
        (self.queue, self.is_deleted) = (queue, false);
    }

    /// Starts busy polling, because the kernel has a packet or is likely to have one soon.
    #[inline]
    pub(crate) fn expect_packet(&mut self, now: Instant) {
        self.busy_poll_until = now + BUSY_POLL_FOR;
    }

    /// Reads a batch of packets from the kernel into their channels, and returns whether there was
    /// any. `poll_all` forces a read although no packet is expected. `open` asks the control thread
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
            self.senders.retain(|_, sender| sender.close_idle(now, worker));
        }
        // The first packet after a pause is likely to be alone, and should not wait for a second
        // read that finds nothing.
        let max_packets = if self.read_last_turn {
            BATCH_PACKETS
        } else {
            (poll_all || now < self.busy_poll_until).into()
        };
        let mut bytes = 0;
        for _ in 0..max_packets {
            let read = rustix::io::read(&self.queue.reader, &mut self.buffer[PREFIX_LEN..]);
            self.is_deleted = read == Err(rustix::io::Errno::BADFD);
            let Ok(len @ 1..) = read else { break };
            self.send(now, worker, &open, len).unwrap_or_else(|reason| worker.count_drop(reason));
            self.expect_packet(now);
            bytes += len;
            if bytes >= BATCH_BYTES {
                break;
            }
        }
        self.read_last_turn = bytes > 0;
        !self.backlogged.is_empty() && self.send_queued(now, worker, open) || self.read_last_turn
    }

    /// Moves waiting packets to the channels that have room for them, and returns whether it did.
    fn send_queued(
        &mut self,
        now: Instant,
        worker: &mut Worker<SharedRings>,
        open: impl Fn(Arc<TunnelChannel>),
    ) -> bool {
        let Self { senders, flow_queues, routes, buffer, .. } = self;
        let mut sent = false;
        self.backlogged.retain(|peer| {
            let Some(sender) = senders.get_mut(peer) else { return false };
            for _ in 0..BATCH_PACKETS {
                if !sender.has_room(worker) {
                    break;
                }
                let Some((key, len)) = flow_queues.pop(&mut sender.schedule, now, buffer) else {
                    return false;
                };
                let outcome = sender.send(now, worker, (routes, &open), key, &buffer[..len]);
                outcome.unwrap_or_else(|reason| worker.count_drop(reason));
                sent = true;
            }
            true
        });
        (0..std::mem::take(&mut flow_queues.dropped))
            .for_each(|_| worker.count_drop(DropReason::TunnelFull));
        sent
    }

    /// Routes the packet of `len` bytes in the buffer, and writes it to the channel for its flow
    /// or queues it. A packet with no route is answered with ICMP "unreachable".
    #[inline]
    fn send(
        &mut self,
        now: Instant,
        worker: &mut Worker<SharedRings>,
        open: impl Fn(Arc<TunnelChannel>),
        len: usize,
    ) -> Result<(), DropReason> {
        self.buffer[..PREFIX_LEN].copy_from_slice(&(len as u32).to_be_bytes());
        let message = self.buffer.get_mut(..PREFIX_LEN + len).ok_or(DropReason::TunnelMalformed)?;
        clamp_mss(&mut message[PREFIX_LEN..], MAX_MSS);
        let packet = Packet::parse(&message[PREFIX_LEN..], len)?;
        if !is_unicast(packet.destination) {
            // Multicast and broadcast, such as the kernel's router solicitations, are ignored.
            return Ok(());
        }
        let Some(&peer) = self.routes.allowed_ips.find(packet.destination) else {
            packet
                .unreachable(&message[PREFIX_LEN..])
                .map(|reply| rustix::io::write(&self.queue.writer, &reply));
            return Err(DropReason::TunnelNoPeer);
        };
        let (sender, key) = (self.senders.entry(peer).or_default(), flow_key(peer, packet.flow()));
        if sender.schedule.is_empty() {
            if sender.has_room(worker) {
                return sender.send(now, worker, (&self.routes, open), key, message);
            }
            self.backlogged.push(peer);
        }
        self.flow_queues.push(&mut sender.schedule, now, key, message);
        Ok(())
    }

    /// Writes the packets that have come from peers to the kernel. Returns whether any channel had
    /// arrivals.
    #[inline]
    pub(crate) fn write(&mut self, now: Instant, worker: &mut Worker<SharedRings>) -> bool {
        self.arrivals.append(&mut worker.follow_up().tunnel_arrivals);
        let had_arrivals = !self.arrivals.is_empty();
        self.arrivals.retain(|&id| {
            (0..BATCH_PACKETS).all(|_| {
                let channel = worker.mark_active(id).and_then(SharedRings::tunnel_channel);
                let outcome = channel.and_then(|channel| {
                    receiver::deliver_next(channel, self.queue.writer.as_fd(), &self.routes)
                });
                outcome
                    .map(|outcome| outcome.unwrap_or_else(|reason| worker.count_drop(reason)))
                    .is_some()
            })
        });
        if had_arrivals {
            self.expect_packet(now);
        }
        had_arrivals
    }
}
