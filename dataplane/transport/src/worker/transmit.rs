//! Whose turn it is to send: peers in turn, each one's paths fastest first, its channels in turn.

use std::collections::VecDeque;
use std::sync::Arc;

use senic_wire::{STATE_LEN, STREAM_HEADER_LEN};

use super::{LanePath, Office, Worker};
use crate::channel::{Cargo, Channel, Claim, Fate};
use crate::mail::News;
use crate::path::{Outbox, Path};
use crate::{Instant, Nic, Rings};

/// Bytes that a path sends in one turn: what one segmentation offload takes.
const TURN_BYTES: usize = 64_000;

/// How a path's turn ended.
#[derive(Default)]
struct Turn {
    sent: bool,
    /// The path could send more at once, if its rail takes it.
    wants_more: bool,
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
                let turn = self.office.take_turn(now, path, &mut lane.ready, nic);
                sent |= turn.sent;
                wants_more |= turn.wants_more;
                // A packet that is owed waits for room on the rail, and not for its timer.
                let soonest = if turn.wants_more { now + super::RETRY } else { now };
                self.timers.set(slot, path.deadline().max(soonest));
            }
            if wants_more {
                self.lanes.activate(index);
            }
        }
        sent
    }
}

impl<R: Rings> Office<R> {
    #[inline]
    fn take_turn(
        &mut self,
        now: Instant,
        path: &mut Path,
        ready: &mut VecDeque<Arc<Channel<R>>>,
        nic: &mut impl Nic,
    ) -> Turn {
        path.begin_turn();
        let mut turn = Turn::default();
        let mut quota = TURN_BYTES / path.max_packet;
        while let Some(channel) = ready.front() {
            if !channel.has_work() {
                self.tell(channel.id, News::Unlisted(self.id));
                ready.pop_front();
                continue;
            }
            let allowance = path.allowance(now);
            if allowance == 0 {
                break;
            }
            let packets = allowance.min(quota).min(nic.room(path.route.rail, path.max_packet));
            if packets == 0 {
                turn.wants_more = true;
                break;
            }
            quota -= self.send_run(now, path, channel, packets, nic).clamp(1, quota);
            turn.sent = true;
            ready.rotate_left(1);
        }
        if path.owes_packet(now) {
            if nic.room(path.route.rail, path.max_packet) > 0 {
                path.send_owed(now, nic);
                turn.sent = true;
            } else {
                turn.wants_more = true;
            }
        }
        path.report_wear(self);
        turn
    }

    /// Claims up to `packets` packets' worth of one channel and sends it. Returns how many left.
    #[inline]
    fn send_run(
        &mut self,
        now: Instant,
        path: &mut Path,
        channel: &Channel<R>,
        packets: usize,
        nic: &mut impl Nic,
    ) -> usize {
        let Some(&remote) = channel.remote.get() else { return 0 };
        let mut state = channel.take_state();
        let payload = path.capacity() - STREAM_HEADER_LEN;
        let mut extras = path.ack_len() + state.map_or(0, |_| STATE_LEN);
        let spill = |cargo, fate| self.fate(channel.id, cargo, fate);
        let Claim { span: mut rest, is_resend } = channel.claim(packets * payload - extras, spill);
        let mut count = 0;
        while state.is_some() || !rest.is_empty() {
            let (span, state) = (rest.take(payload - std::mem::take(&mut extras)), state.take());
            let last_state = state.is_some_and(|state| state.gone);
            let cargo = Cargo { span, state: state.is_some(), last_state };
            let sent = path.send_cargo(now, nic, (channel.id, cargo), is_resend, |writer| {
                if let Some(state) = state {
                    writer.state(remote, state);
                }
                span.is_empty() || channel.copy(span.start, is_resend, writer.stream(remote, span))
            });
            count += 1;
            if !sent {
                let span = senic_wire::Span { start: span.start, end: rest.end };
                self.fate(channel.id, Cargo { span, ..cargo }, Fate::Lost);
                break;
            }
        }
        count
    }
}
