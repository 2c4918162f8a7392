//! A worker's send side. Peers are served in round-robin order, and each peer's paths get a turn
//! each, lowest RTT first. In its turn a path serves the latency channels and then the others, each
//! in round-robin order.

use std::time::Duration;

use senic_wire::{ChannelParams, DATAGRAM_HEADER_LEN, STATE_LEN, STREAM_HEADER_LEN, Span};

use super::dispatcher::Dispatcher;
use super::scheduler::Queue;
use super::{PathSlot, RETRY, Worker};
use crate::channel::{Channel, Claim, Outcome, SendQuota, SentFrames};
use crate::messages::PathToOwner;
use crate::path::{Count, Path, PathOutput, Sealing};
use crate::{Instant, Nic, Rings};

/// The most bytes that a path sends in one turn: what one segmentation offload takes.
const TURN_BYTES: usize = 64_000;

/// A latency channel with more bytes than this waiting is served as bulk, so that it cannot starve
/// other channels.
const MAX_LATENCY_BACKLOG: usize = 256 << 10;

/// How soon to check again for room on a path whose congestion the kernel controls. The socket's
/// buffer holds data for longer than this.
const KERNEL_RETRY: Duration = Duration::from_micros(400);

/// One path's turn at sending.
struct Turn<'a, R: Rings, N> {
    now: Instant,
    path: &'a mut Path,
    nic: &'a mut N,
    dispatcher: &'a mut Dispatcher<R>,
    /// How many more packets the path may send in this turn.
    packets_left: usize,
    /// The path has sent something in this turn.
    sent: bool,
}

impl<R: Rings> Worker<R> {
    /// Gives a turn to each path of each active peer queue. Returns whether anything was sent.
    pub(super) fn transmit(&mut self, now: Instant, nic: &mut impl Nic) -> bool {
        let mut sent = false;
        for _ in 0..self.scheduler.active_count() {
            let Some(index) = self.scheduler.next_active() else { break };
            let (peer, paths) = (&mut self.scheduler.peers[index], &mut self.paths);
            peer.paths
                .sort_unstable_by_key(|&slot| paths[slot].as_ref().map(|entry| entry.path.rtt()));
            let mut wants_more = false;
            for &slot in &peer.paths {
                let Some(PathSlot { path, .. }) = &mut paths[slot] else { continue };
                path.begin_turn(now);
                let (packets_left, dispatcher) =
                    (TURN_BYTES / path.packet_size(), &mut self.dispatcher);
                let mut turn = Turn { now, path, nic, dispatcher, packets_left, sent: false };
                turn.serve(&mut peer.latency, Some(&mut peer.bulk));
                turn.serve(&mut peer.bulk, None);
                turn.pad();
                if turn.packets_left == 0 {
                    turn.path.record_wait(now, Count::CpuNanos);
                }
                let earliest_timer = turn.send_due_ack_or_probe();
                sent |= turn.sent;
                wants_more |= turn.packets_left == 0;
                path.request_rekey_if_due(&mut self.dispatcher);
                self.timers.set(slot, path.deadline().max(earliest_timer));
            }
            if wants_more {
                self.scheduler.activate(index);
            }
        }
        sent
    }
}

impl<R: Rings, N: Nic> Turn<'_, R, N> {
    /// How many packets the rail takes now. If it takes none, the path asks for another turn soon.
    #[inline]
    fn room(&mut self) -> usize {
        let room = self.nic.room(self.path.route, self.path.packet_size());
        if room == 0 {
            self.path.resume(self.now + if self.path.kernel_paced { KERNEL_RETRY } else { RETRY });
        }
        room
    }

    /// How many packets of waiting data may be sent now, within the limits of the path, the turn
    /// and the rail. If none may, the wait is counted as the network's.
    #[inline]
    fn sendable_packets(&mut self, is_latency: bool) -> usize {
        let packets = match self.path.sendable_packets(self.now, is_latency).min(self.packets_left)
        {
            0 => 0,
            sendable_packets => sendable_packets.min(self.room()),
        };
        if packets == 0 {
            self.path.record_wait(self.now, Count::NetworkNanos);
        }
        packets
    }

    /// Under a test load, fills what the channels have left of the turn with padding.
    #[inline]
    fn pad(&mut self) {
        while self.packets_left > 0
            && self.path.wants_padding(self.now)
            && self.sendable_packets(false) > 0
        {
            self.path.send_padding(self.now, self.nic);
            (self.packets_left, self.sent) = (self.packets_left - 1, true);
        }
    }

    /// Sends the probe or acknowledgement that is due. Returns the earliest time at which the
    /// path's timer may fire, which is later than now if the rail is full.
    #[inline]
    fn send_due_ack_or_probe(&mut self) -> Instant {
        if self.path.has_ack_or_probe_due(self.now) {
            if self.room() == 0 {
                return self.now + RETRY;
            }
            self.path.send_ack_or_probe(self.now, self.nic);
            self.sent = true;
        }
        self.now
    }

    /// Serves the queue's channels in round-robin order for as long as the path can send.
    /// `bulk_queue` is given if `queue` is the latency queue, and takes the channels whose backlog
    /// is too large.
    #[inline]
    fn serve(&mut self, queue: &mut Queue<R>, mut bulk_queue: Option<&mut Queue<R>>) {
        let (now, mut skipped_in_a_row) = (self.now, 0);
        while let Some(channel) =
            queue.front().filter(|_| skipped_in_a_row < queue.len() && self.packets_left > 0)
        {
            if !channel.has_work() {
                self.dispatcher.send(channel.id, PathToOwner::Dequeued(self.dispatcher.outbox.id));
                queue.pop_front();
                continue;
            }
            if let Some(bulk_queue) =
                bulk_queue.as_mut().filter(|_| channel.backlog(0) > MAX_LATENCY_BACKLOG)
            {
                bulk_queue.extend(queue.pop_front());
                continue;
            }
            if !self.path.can_send_data() {
                self.path.record_wait(now, Count::NetworkNanos);
                break;
            }
            let packets = match channel.quota(self.path.path_index, self.path.packet_size()) {
                Ok(quota) => match self.sendable_packets(bulk_queue.is_some()) {
                    0 => break,
                    packets => self.send_run(channel, quota, packets),
                },
                Err(wait) => {
                    if channel.steering.admits(&channel.association.metrics, self.path.path_index) {
                        self.path.record_wait(now, Count::NetworkNanos);
                    }
                    self.path.on_skipped(now);
                    self.path.resume(now + wait);
                    0
                }
            };
            if packets > 0 && bulk_queue.is_some() {
                channel.association.metrics.on_latency_traffic(now);
            }
            skipped_in_a_row = if packets == 0 { skipped_in_a_row + 1 } else { 0 };
            self.packets_left = self.packets_left.saturating_sub(packets);
            queue.rotate_left(1);
        }
    }

    /// Claims up to `packets` packets' worth of one channel and sends it. Returns how many packets
    /// it sent or tried to send.
    #[inline]
    fn send_run(&mut self, channel: &Channel<R>, quota: SendQuota, packets: usize) -> usize {
        let Some(&remote) = channel.remote.get() else { return 0 };
        let Self { now, path, nic, dispatcher, .. } = self;
        let mut state = channel.take_state();
        let ChannelParams { unreliable, protection, .. } = channel.steering.params;
        let header = if unreliable { DATAGRAM_HEADER_LEN } else { STREAM_HEADER_LEN };
        let payload = path.capacity() - header;
        let mut overhead = path.ack_len() + state.map_or(0, |_| STATE_LEN);
        let spill = |frames, outcome| dispatcher.outcome(channel.id, frames, outcome);
        let Claim { span: mut rest, is_resend, bundle } =
            channel.claim(quota, packets * payload - overhead, spill);
        channel.steering.charge(path.route.rail.0, rest.len());
        let mut count = 0;
        while state.is_some() || !rest.is_empty() {
            let (span, state) = (rest.take(payload - std::mem::take(&mut overhead)), state.take());
            let last_state = state.is_some_and(|state| state.gone);
            let frames = SentFrames { span, state: state.is_some(), last_state };
            let tail = path
                .seals_from_ring(protection, span.len())
                .then(|| channel.lend(span, is_resend))
                .flatten();
            let sent = path.send_frames(
                *now,
                *nic,
                (channel.id, frames),
                is_resend,
                Sealing { protection, tail: tail.unwrap_or_default() },
                |writer| {
                    if let Some(state) = state {
                        writer.state(remote, state);
                    }
                    let buffer = match bundle {
                        _ if span.is_empty() => return true,
                        Some(bundle) => writer.datagram(remote, bundle, span),
                        None => writer.stream(remote, span),
                    };
                    tail.is_some() || channel.copy(span.start, is_resend, buffer)
                },
            );
            count += 1;
            if !sent {
                // Either another packet has delivered the first of these bytes, or the rail is
                // full. In the first case, go on after the freed bytes. What is skipped is reported
                // as lost.
                let unsent = Span { start: span.start, end: rest.end };
                rest = Some(unsent.above(channel.freed()))
                    .filter(|rest| *rest != unsent)
                    .unwrap_or_default();
                let span = Span::new(unsent.start, unsent.len() - rest.len());
                dispatcher.outcome(channel.id, SentFrames { span, ..frames }, Outcome::Lost);
            }
        }
        if count == 0 {
            // The channel's remaining bytes are for another path, but may yet fall to this one.
            path.resume(*now + path.rtt().max(RETRY));
        }
        self.sent |= count > 0;
        count
    }
}
