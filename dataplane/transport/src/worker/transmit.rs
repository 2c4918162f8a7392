//! Whose turn it is to send: peers in turn, each one's paths fastest first, and on each path the
//! latency channels and then the others, in turn.

use std::time::Duration;

use senic_wire::{ChannelParams, DATAGRAM_HEADER_LEN, STATE_LEN, STREAM_HEADER_LEN, Span};

use super::dispatcher::Dispatcher;
use super::scheduler::Queue;
use super::{PathSlot, RETRY, Worker};
use crate::channel::{Channel, Claim, Outcome, SendQuota, SentFrames};
use crate::messages::PathToOwner;
use crate::path::{Count, Path, PathOutput};
use crate::{Instant, Nic, Rings};

/// Bytes that a path sends in one turn: what one segmentation offload takes.
const TURN_BYTES: usize = 64_000;

/// A latency channel with more than this waiting is served as bulk, so it cannot starve others.
const URGENT_BACKLOG: usize = 256 << 10;

/// How soon to look again for room on a path that the kernel paces. Its buffer lasts longer.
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
    /// Gives each active lane one turn. Returns whether anything was sent.
    pub(super) fn transmit(&mut self, now: Instant, nic: &mut impl Nic) -> bool {
        let mut sent = false;
        for _ in 0..self.scheduler.active_count() {
            let Some(index) = self.scheduler.next_active() else { break };
            let (peer, paths) = (&mut self.scheduler.peers[index], &mut self.paths);
            peer.paths.sort_unstable_by_key(|&slot| paths[slot].as_ref().map(|one| one.path.rtt()));
            let mut wants_more = false;
            for &slot in &peer.paths {
                let Some(PathSlot { path, .. }) = &mut paths[slot] else { continue };
                path.begin_turn(now);
                let (packets_left, dispatcher) =
                    (TURN_BYTES / path.packet_size(), &mut self.dispatcher);
                let mut turn = Turn { now, path, nic, dispatcher, packets_left, sent: false };
                turn.serve(&mut peer.urgent, Some(&mut peer.ready));
                turn.serve(&mut peer.ready, None);
                turn.pad();
                if turn.packets_left == 0 {
                    turn.path.hold(now, Count::CpuNanos);
                }
                let soonest = turn.send_due_ack_or_probe();
                sent |= turn.sent;
                wants_more |= turn.packets_left == 0;
                path.request_rekey_if_due(&mut self.dispatcher);
                self.timers.set(slot, path.deadline().max(soonest));
            }
            if wants_more {
                self.scheduler.activate(index);
            }
        }
        sent
    }
}

impl<R: Rings, N: Nic> Turn<'_, R, N> {
    /// Packets that the rail takes. If none, the path comes back for more.
    #[inline]
    fn room(&mut self) -> usize {
        let room = self.nic.room(self.path.route, self.path.packet_size());
        if room == 0 {
            self.path.resume(self.now + if self.path.kernel_paced { KERNEL_RETRY } else { RETRY });
        }
        room
    }

    /// Packets that the path and the rail take of data that waits.
    #[inline]
    fn allowance(&mut self, urgent: bool) -> usize {
        let packets = match self.path.allowance(self.now, urgent).min(self.packets_left) {
            0 => 0,
            allowance => allowance.min(self.room()),
        };
        if packets == 0 {
            self.path.hold(self.now, Count::NetworkNanos);
        }
        packets
    }

    /// Under a test load, uses what the channels have left.
    #[inline]
    fn pad(&mut self) {
        while self.packets_left > 0
            && self.path.wants_padding(self.now)
            && self.allowance(false) > 0
        {
            self.path.send_padding(self.now, self.nic);
            (self.packets_left, self.sent) = (self.packets_left - 1, true);
        }
    }

    /// Sends the probe or acknowledgement that is due. Returns the soonest that a timer may fire.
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

    /// Goes round the queue for as long as the path can send. An urgent queue has a `slower` one.
    #[inline]
    fn serve(&mut self, queue: &mut Queue<R>, mut slower: Option<&mut Queue<R>>) {
        let (now, mut passed) = (self.now, 0);
        while let Some(channel) =
            queue.front().filter(|_| passed < queue.len() && self.packets_left > 0)
        {
            if !channel.has_work() {
                self.dispatcher.send(channel.id, PathToOwner::Dequeued(self.dispatcher.outbox.id));
                queue.pop_front();
                continue;
            }
            if let Some(slower) = slower.as_mut().filter(|_| channel.backlog(0) > URGENT_BACKLOG) {
                slower.extend(queue.pop_front());
                continue;
            }
            if !self.path.can_carry() {
                self.path.hold(now, Count::NetworkNanos);
                break;
            }
            let packets = match channel.quota(self.path.path_index, self.path.packet_size()) {
                Ok(quota) => match self.allowance(slower.is_some()) {
                    0 => break,
                    packets => self.send_run(channel, quota, packets),
                },
                Err(wait) => {
                    if channel.steering.admits(&channel.association.metrics, self.path.path_index) {
                        self.path.hold(now, Count::NetworkNanos);
                    }
                    self.path.on_passed_over(now);
                    self.path.resume(now + wait);
                    0
                }
            };
            if packets > 0 && slower.is_some() {
                channel.association.metrics.hurry(now);
            }
            passed = if packets == 0 { passed + 1 } else { 0 };
            self.packets_left = self.packets_left.saturating_sub(packets);
            queue.rotate_left(1);
        }
    }

    /// Claims up to `packets` packets' worth of one channel and sends it. Returns how many left.
    #[inline]
    fn send_run(&mut self, channel: &Channel<R>, quota: SendQuota, packets: usize) -> usize {
        let Some(&remote) = channel.remote.get() else { return 0 };
        let Self { now, path, nic, dispatcher, .. } = self;
        let mut state = channel.take_state();
        let ChannelParams { unreliable, protection, .. } = channel.steering.params;
        let header = if unreliable { DATAGRAM_HEADER_LEN } else { STREAM_HEADER_LEN };
        let payload = path.capacity() - header;
        let mut extras = path.ack_len() + state.map_or(0, |_| STATE_LEN);
        let spill = |frames, outcome| dispatcher.outcome(channel.id, frames, outcome);
        let Claim { span: mut rest, is_resend, bundle } =
            channel.claim(quota, packets * payload - extras, spill);
        channel.steering.charge(path.route.rail.0, rest.len());
        let mut count = 0;
        while state.is_some() || !rest.is_empty() {
            let (span, state) = (rest.take(payload - std::mem::take(&mut extras)), state.take());
            let last_state = state.is_some_and(|state| state.gone);
            let frames = SentFrames { span, state: state.is_some(), last_state };
            let sent = path.send_frames(
                *now,
                *nic,
                (channel.id, frames),
                is_resend,
                protection,
                |writer| {
                    if let Some(state) = state {
                        writer.state(remote, state);
                    }
                    let place = match bundle {
                        _ if span.is_empty() => return true,
                        Some(bundle) => writer.datagram(remote, bundle, span),
                        None => writer.stream(remote, span),
                    };
                    channel.copy(span.start, is_resend, place)
                },
            );
            count += 1;
            if !sent {
                // Either another packet has delivered the first of these bytes, or the rail is
                // full.
                let unsent = Span { start: span.start, end: rest.end };
                rest = Some(unsent.above(channel.freed()))
                    .filter(|rest| *rest != unsent)
                    .unwrap_or_default();
                let span = Span::new(unsent.start, unsent.len() - rest.len());
                dispatcher.outcome(channel.id, SentFrames { span, ..frames }, Outcome::Lost);
            }
        }
        if count == 0 {
            // What is left is another path's, but may fall to this one.
            path.resume(*now + path.rtt().max(RETRY));
        }
        self.sent |= count > 0;
        count
    }
}
