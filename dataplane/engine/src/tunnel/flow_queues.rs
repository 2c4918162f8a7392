//! Queues the tunnel's packets while the rails to a peer are full, as FQ-CoDel does (RFC 8290).
//!
//! Each flow has a queue of its own, and the flows to one peer take turns. A flow that sends less than
//! a turn allows need not wait for its turn, so a ping or a keystroke passes bulk transfers. A flow
//! whose queue stands gets an ECN mark or loses a packet, ever more often until it slows down.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::{FxBuildHasher, FxHashMap};
use senic_transport::Instant;
use senic_wire::tunnel::mark_congestion;
use senic_wire::{Name, PREFIX_LEN};

use super::packet_pool::{PacketPool, PacketQueue};

/// How many queues the flows to one peer are hashed onto.
const QUEUES_PER_PEER: u64 = 1024;

/// How many flows or peers a list has room for from the start, so that a backlog makes a worker allocate
/// only if it has more of them than any before.
pub(super) const RESERVED_ENTRIES: usize = 64;

/// The bytes that a flow may send in its turn.
const QUANTUM: isize = 8192;

/// The queueing delay that a flow may keep.
const TARGET: Duration = Duration::from_millis(5);

/// How long a flow's delay must stay above [`TARGET`] before its first mark or drop. It is long
/// enough to ride out a rail's failure, or a thread's wait for its core.
const INTERVAL: Duration = Duration::from_millis(100);

/// A flow with no more packets than this loses none for delay. TCP notices a loss by the packets
/// that follow it, and otherwise needs a timeout.
const MIN_PACKETS: usize = 3;

/// A packet that has waited this long, as in an outage, is of no more use.
const MAX_AGE: Duration = Duration::from_secs(1);

/// A flow's peer, and the number of its queue.
pub(super) type FlowKey = (Name, u64);

/// The key of the flow with this hash.
pub(super) fn flow_key(peer: Name, hash: u64) -> FlowKey {
    (peer, hash % QUEUES_PER_PEER)
}

/// The queues of one worker.
pub(super) struct FlowQueues {
    pool: PacketPool,
    /// Each flow that is in its peer's [`Schedule`].
    flows: FxHashMap<FlowKey, Flow>,
    /// How many packets have been dropped, and not yet counted by the caller.
    pub(super) dropped: usize,
}

/// The order in which one peer's flows are served.
pub(super) struct Schedule {
    /// The flows that had no packet and have one now, with bytes left from their last turn.
    sparse: VecDeque<FlowKey>,
    /// All flows, in the order of their turns.
    turns: VecDeque<FlowKey>,
}

impl Default for Schedule {
    fn default() -> Self {
        let [sparse, turns] = [RESERVED_ENTRIES; 2].map(VecDeque::with_capacity);
        Self { sparse, turns }
    }
}

impl Schedule {
    pub(super) fn is_empty(&self) -> bool {
        self.sparse.is_empty() && self.turns.is_empty()
    }
}

#[derive(Default)]
struct Flow {
    queue: PacketQueue,
    /// The bytes that the flow may still send in its turn.
    deficit: isize,
    /// The flow is in [`Schedule::sparse`].
    is_sparse: bool,
    /// When the next mark or drop is due, and how many there have been since the queue began to
    /// stand. `None` while the queue is short.
    signals: Option<(Instant, u32)>,
}

impl Flow {
    /// CoDel's control law (RFC 8289). Takes the delay of a packet that has left the queue, and
    /// returns whether to signal congestion with that packet.
    fn must_signal(&mut self, now: Instant, delay: Duration) -> bool {
        if delay < TARGET || self.queue.packets < MIN_PACKETS {
            self.signals = None;
            return false;
        }
        let (due, count) = self.signals.get_or_insert((now + INTERVAL, 0));
        if now < *due {
            return false;
        }
        *count = count.saturating_add(1);
        *due = now + INTERVAL.div_f64(f64::from(*count).sqrt());
        true
    }
}

impl FlowQueues {
    /// Makes queues that hold this many bytes in all, which must be more than the longest message.
    pub(super) fn new(bytes: usize) -> Self {
        let flows = FxHashMap::with_capacity_and_hasher(QUEUES_PER_PEER as usize, FxBuildHasher);
        Self { pool: PacketPool::new(bytes), flows, dropped: 0 }
    }

    /// Queues a message, which is a packet behind its length prefix. A flow whose queue is longer
    /// than [`INTERVAL`] ignores congestion, and loses the message.
    pub(super) fn push(
        &mut self,
        schedule: &mut Schedule,
        now: Instant,
        key: FlowKey,
        message: &[u8],
    ) {
        let is_flood = |flow: &Flow| {
            let is_late =
                self.pool.oldest(&flow.queue).is_some_and(|oldest| now > oldest + INTERVAL);
            is_late
                && flow.queue.packets > 2 * MIN_PACKETS
                && flow.queue.bytes > QUANTUM.cast_unsigned()
        };
        if self.flows.get(&key).is_some_and(is_flood) {
            return self.dropped += 1;
        }
        while !self.pool.has_room_for(message.len()) {
            self.halve_longest_queue();
        }
        let flow = self.flows.entry(key).or_insert_with(|| {
            schedule.turns.push_back(key);
            Flow { deficit: QUANTUM, ..Flow::default() }
        });
        if flow.queue.packets == 0
            && flow.deficit > 0
            && !std::mem::replace(&mut flow.is_sparse, true)
        {
            schedule.sparse.push_back(key);
        }
        self.pool.push(&mut flow.queue, now, message);
    }

    /// Drops many packets at once, which spreads the cost of the search for their flow.
    fn halve_longest_queue(&mut self) {
        if let Some(Flow { queue, .. }) =
            self.flows.values_mut().max_by_key(|flow| flow.queue.bytes)
        {
            for _ in 0..queue.packets.div_ceil(2) {
                self.pool.pop(queue, None);
                self.dropped += 1;
            }
        }
    }

    /// Moves the peer's next message to `buffer`, and returns its flow and length. `None` leaves
    /// the schedule empty.
    pub(super) fn pop(
        &mut self,
        schedule: &mut Schedule,
        now: Instant,
        buffer: &mut [u8],
    ) -> Option<(FlowKey, usize)> {
        loop {
            let is_sparse = !schedule.sparse.is_empty();
            let list = if is_sparse { &mut schedule.sparse } else { &mut schedule.turns };
            let key = list.pop_front()?;
            let Some(flow) = self.flows.get_mut(&key) else { continue };
            match self.pool.oldest(&flow.queue).filter(|_| flow.deficit > 0) {
                None if is_sparse => flow.is_sparse = false,
                None if flow.deficit > 0 => _ = self.flows.remove(&key),
                None => {
                    flow.deficit += QUANTUM;
                    list.push_back(key);
                }
                Some(queued_at) => {
                    list.push_front(key);
                    let (len, delay) =
                        (self.pool.pop(&mut flow.queue, Some(buffer)), now - queued_at);
                    if delay < MAX_AGE
                        && (!flow.must_signal(now, delay)
                            || mark_congestion(&mut buffer[PREFIX_LEN..len]))
                    {
                        flow.deficit -= len.cast_signed();
                        return Some((key, len));
                    }
                    self.dropped += 1;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use senic_wire::tunnel::OFFLOAD_LEN;

    use super::*;

    /// Queues for one peer, and the time in milliseconds.
    struct Link {
        queues: FlowQueues,
        schedule: Schedule,
        millis: u64,
    }

    impl Link {
        fn new(bytes: usize) -> Self {
            Self { queues: FlowQueues::new(bytes), schedule: Schedule::default(), millis: 0 }
        }

        fn push(&mut self, flow: u64, message: &[u8]) {
            let (now, key) =
                (Instant(self.millis * 1_000_000), flow_key("b".parse().unwrap(), flow));
            self.queues.push(&mut self.schedule, now, key, message);
        }

        fn pop(&mut self) -> Option<(u64, Vec<u8>)> {
            let (now, mut buffer) = (Instant(self.millis * 1_000_000), vec![0; 1 << 16]);
            let ((_, flow), len) = self.queues.pop(&mut self.schedule, now, &mut buffer)?;
            Some((flow, buffer[..len].into()))
        }
    }

    fn message(number: usize, len: usize) -> Vec<u8> {
        (0..len).map(|index| (index / 7 + number) as u8).collect()
    }

    #[test]
    fn flows_get_equal_bytes_in_order_and_a_sparse_flow_goes_first() {
        let (mut link, sizes) = (Link::new(1 << 22), [1000, 5000, 50_000]);
        for (flow, size) in (0..).zip(sizes) {
            (0..500_000 / size).for_each(|number| link.push(flow, &message(number, size)));
        }
        let mut counts = [0; 3];
        for round in 0..310 {
            let (flow, bytes) = link.pop().unwrap();
            let flow = flow as usize;
            assert!(bytes == message(counts[flow], sizes[flow]));
            counts[flow] += 1;
            if round == 200 {
                for _ in 0..3 {
                    link.push(9, &[9; 64]);
                    assert_eq!(link.pop(), Some((9, vec![9; 64])));
                }
            }
        }
        let sent = [0, 1, 2].map(|flow| counts[flow] * sizes[flow]);
        assert!(sent.iter().all(|bytes| (200_000..=300_000).contains(bytes)), "{sent:?}");
        assert_eq!(link.queues.dropped, 0);
    }

    #[test]
    fn a_standing_queue_is_marked_or_dropped_from_and_a_short_one_is_not() {
        for (standing, tos, expected) in [(20, 0, (0, 6)), (20, 2, (6, 0)), (2, 0, (0, 0))] {
            let (mut link, mut packet) = (Link::new(1 << 20), vec![0; 100]);
            packet[PREFIX_LEN + OFFLOAD_LEN..][..2].copy_from_slice(&[0x45, tos]);
            (0..standing).for_each(|_| link.push(0, &packet));
            let mut marked = 0;
            while link.millis < 470 {
                link.millis += 3;
                link.push(0, &packet);
                marked += usize::from(link.pop().unwrap().1 != packet);
            }
            assert_eq!((marked, link.queues.dropped), expected);
        }
    }

    #[test]
    fn a_full_pool_takes_from_the_longest_queue_and_old_packets_are_not_sent() {
        let mut link = Link::new(1 << 17);
        link.push(1, &[1; 3000]);
        (0..1000).for_each(|_| link.push(0, &[0; 3000]));
        assert_eq!(link.pop(), Some((1, vec![1; 3000])));
        link.millis = 1000;
        assert_eq!(link.pop(), None);
        assert_eq!((link.queues.dropped, link.queues.flows.len()), (1000, 0));
    }
}
