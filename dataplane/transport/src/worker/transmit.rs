//! Whose turn it is to send: peers in turn, each one's paths fastest first, and on each path the
//! latency channels and then the others, in turn.

use std::time::Duration;

use senic_wire::{DATAGRAM_HEADER_LEN, STATE_LEN, STREAM_HEADER_LEN, Span, Style};

use super::lanes::Queue;
use super::{LanePath, Office, RETRY, Worker};
use crate::channel::{Cargo, Channel, Claim, Fate, Ration};
use crate::mail::News;
use crate::path::{Count, Outbox, Path};
use crate::{Instant, Nic, Rings};

/// Bytes that a path sends in one turn: what one segmentation offload takes.
const TURN_BYTES: usize = 64_000;

/// A latency channel with more than this waiting is served as bulk, so it cannot starve others.
const URGENT_BACKLOG: usize = 256 << 10;

/// How soon to look again for room on a path that the kernel paces. Its buffer lasts longer.
const KERNEL_RETRY: Duration = Duration::from_micros(400);

/// One path's turn.
struct Turn<'a, N> {
    now: Instant,
    path: &'a mut Path,
    nic: &'a mut N,
    /// Packets left to send.
    quota: usize,
    sent: bool,
}

impl<R: Rings> Worker<R> {
    /// Gives each active lane one turn. Returns whether anything was sent.
    pub(super) fn transmit(&mut self, now: Instant, nic: &mut impl Nic) -> bool {
        let mut sent = false;
        for _ in 0..self.lanes.active_count() {
            let Some(index) = self.lanes.next_active() else { break };
            let (lane, paths) = (&mut self.lanes.lanes[index], &mut self.paths);
            lane.paths.sort_unstable_by_key(|&slot| paths[slot].as_ref().map(|one| one.path.rtt()));
            let mut wants_more = false;
            for &slot in &lane.paths {
                let Some(LanePath { path, .. }) = &mut paths[slot] else { continue };
                path.begin_turn(now);
                let quota = TURN_BYTES / path.packet_size();
                let mut turn = Turn { now, path, nic, quota, sent: false };
                self.office.serve(&mut turn, &mut lane.urgent, Some(&mut lane.ready));
                self.office.serve(&mut turn, &mut lane.ready, None);
                turn.pad();
                if turn.quota == 0 {
                    turn.path.hold(now, Count::CpuNanos);
                }
                let soonest = turn.pay_debts();
                sent |= turn.sent;
                wants_more |= turn.quota == 0;
                path.report_wear(&mut self.office);
                self.timers.set(slot, path.deadline().max(soonest));
            }
            if wants_more {
                self.lanes.activate(index);
            }
        }
        sent
    }
}

impl<N: Nic> Turn<'_, N> {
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
        let packets = match self.path.allowance(self.now, urgent).min(self.quota) {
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
        while self.quota > 0 && self.path.wants_padding(self.now) && self.allowance(false) > 0 {
            self.path.send_padding(self.now, self.nic);
            (self.quota, self.sent) = (self.quota - 1, true);
        }
    }

    /// Sends the probe or acknowledgement that is due. Returns the soonest that a timer may fire.
    #[inline]
    fn pay_debts(&mut self) -> Instant {
        if self.path.owes_packet(self.now) {
            if self.room() == 0 {
                return self.now + RETRY;
            }
            self.path.send_owed(self.now, self.nic);
            self.sent = true;
        }
        self.now
    }
}

impl<R: Rings> Office<R> {
    /// Goes round the queue for as long as the path can send. An urgent queue has a `slower` one.
    #[inline]
    fn serve(
        &mut self,
        turn: &mut Turn<impl Nic>,
        queue: &mut Queue<R>,
        mut slower: Option<&mut Queue<R>>,
    ) {
        let (now, mut passed) = (turn.now, 0);
        while let Some(channel) = queue.front().filter(|_| passed < queue.len() && turn.quota > 0) {
            if !channel.has_work() {
                self.tell(channel.id, News::Unlisted(self.id));
                queue.pop_front();
                continue;
            }
            if let Some(slower) = slower.as_mut().filter(|_| channel.backlog(0) > URGENT_BACKLOG) {
                slower.extend(queue.pop_front());
                continue;
            }
            if !turn.path.can_carry() {
                turn.path.hold(now, Count::NetworkNanos);
                break;
            }
            let packets = match channel.ration(turn.path.ordinal, turn.path.packet_size()) {
                Ok(ration) => match turn.allowance(slower.is_some()) {
                    0 => break,
                    packets => self.send_run(turn, channel, ration, packets),
                },
                Err(wait) => {
                    if channel.steering.admits(&channel.association.survey, turn.path.ordinal) {
                        turn.path.hold(now, Count::NetworkNanos);
                    }
                    turn.path.on_passed_over(now);
                    turn.path.resume(now + wait);
                    0
                }
            };
            if packets > 0 && slower.is_some() {
                channel.association.survey.hurry(now);
            }
            passed = if packets == 0 { passed + 1 } else { 0 };
            turn.quota = turn.quota.saturating_sub(packets);
            queue.rotate_left(1);
        }
    }

    /// Claims up to `packets` packets' worth of one channel and sends it. Returns how many left.
    #[inline]
    fn send_run(
        &mut self,
        turn: &mut Turn<impl Nic>,
        channel: &Channel<R>,
        ration: Ration,
        packets: usize,
    ) -> usize {
        let Some(&remote) = channel.remote.get() else { return 0 };
        let Turn { now, path, nic, .. } = turn;
        let mut state = channel.take_state();
        let Style { unreliable, protection, .. } = channel.steering.style;
        let header = if unreliable { DATAGRAM_HEADER_LEN } else { STREAM_HEADER_LEN };
        let payload = path.capacity() - header;
        let mut extras = path.ack_len() + state.map_or(0, |_| STATE_LEN);
        let spill = |cargo, fate| self.fate(channel.id, cargo, fate);
        let Claim { span: mut rest, is_resend, bundle } =
            channel.claim(ration, packets * payload - extras, spill);
        channel.steering.charge(path.route.rail.0, rest.len());
        let mut count = 0;
        while state.is_some() || !rest.is_empty() {
            let (span, state) = (rest.take(payload - std::mem::take(&mut extras)), state.take());
            let last_state = state.is_some_and(|state| state.gone);
            let cargo = Cargo { span, state: state.is_some(), last_state };
            let sent =
                path.send_cargo(*now, *nic, (channel.id, cargo), is_resend, protection, |writer| {
                    if let Some(state) = state {
                        writer.state(remote, state);
                    }
                    let place = match bundle {
                        _ if span.is_empty() => return true,
                        Some(bundle) => writer.datagram(remote, bundle, span),
                        None => writer.stream(remote, span),
                    };
                    channel.copy(span.start, is_resend, place)
                });
            count += 1;
            if !sent {
                // Either another packet has delivered the first of these bytes, or the rail is
                // full.
                let unsent = Span { start: span.start, end: rest.end };
                rest = Some(unsent.above(channel.freed()))
                    .filter(|rest| *rest != unsent)
                    .unwrap_or_default();
                let span = Span::new(unsent.start, unsent.len() - rest.len());
                self.fate(channel.id, Cargo { span, ..cargo }, Fate::Lost);
            }
        }
        if count == 0 {
            // What is left is another path's, but may fall to this one.
            path.resume(*now + path.rtt().max(RETRY));
        }
        turn.sent |= count > 0;
        count
    }
}
