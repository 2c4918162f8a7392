//! The part of a channel that one worker owns. Only that worker fills the receive ring, frees the
//! send ring, and validates what the application and the peer report.

mod hand_over;

use std::collections::VecDeque;
use std::sync::Arc;

use senic_wire::{ChannelState, End, Fault, Offset, Progress, Span};

use super::Origin;
use super::bundles::Bundler;
use super::range_set::RangeSet;
use super::reassembler::Reassembler;
use super::{Channel, Outcome, Rings, SentFrames};
use crate::Instant;

/// The peer gets new flow-control credit each time that the application has read one part in this
/// many of the window.
const CREDIT_STEPS: usize = 8;

/// The owner worker's state for one channel.
pub struct OwnedChannel<R> {
    pub(crate) channel: Arc<Channel<R>>,
    /// The association that frames must come from, and the protection that they must have at least.
    /// It is copied from `channel`, so that a fragment touches less memory.
    pub(crate) expected: Origin,
    /// The size of each ring, in bytes.
    window: usize,
    /// The bytes that have been written to the receive ring.
    received: RangeSet,
    /// The sent bytes that the peer has acknowledged. On an unreliable channel this includes bytes
    /// that have been given up. The send ring is free up to the first gap.
    acked: RangeSet,
    /// How far the application has written, as last validated.
    written: Offset,
    /// The application has written beyond the peer's flow-control credit.
    stalled: bool,
    /// The local application's state, as last validated.
    local: ChannelState,
    /// The local state that was last given to the paths to send.
    announced: ChannelState,
    /// The peer has acknowledged a state frame which says that the local application is gone.
    last_state_acked: bool,
    /// The state of the peer's application, merged from its state frames.
    peer: ChannelState,
    /// The first fault that failed the channel; `None` if it has not failed.
    fault: Option<Fault>,
    /// The progress that the application was last told.
    published: Progress,
    /// Byte ranges to resend, which wait for room in the shared channel's resend queue.
    pending_resends: VecDeque<(Span, Outcome)>,
    /// The sending and receiving state of an unreliable channel; `None` on a reliable one.
    unreliable: Option<Box<(Bundler, Reassembler)>>,
}

impl<R: Rings> OwnedChannel<R> {
    pub(crate) fn new(channel: Arc<Channel<R>>) -> Box<Self> {
        let window = channel.rings.window();
        let max_message = channel.steering.params.max_message(window);
        let unreliable_state =
            || Box::new((Bundler::new(window, max_message), Reassembler::new(window, max_message)));
        Box::new(Self {
            unreliable: channel.steering.params.unreliable.then(unreliable_state),
            expected: Origin {
                association: channel.association.id,
                protection: channel.steering.params.protection,
            },
            channel,
            window: window.bytes(),
            received: RangeSet::new(window),
            acked: RangeSet::new(window),
            written: Offset(0),
            stalled: false,
            local: ChannelState::default(),
            announced: ChannelState::default(),
            last_state_acked: false,
            peer: ChannelState::default(),
            fault: None,
            published: Progress::default(),
            pending_resends: VecDeque::with_capacity(64),
        })
    }

    /// Takes received bytes for `offset`. `bundle` must be `Some` exactly if the channel is
    /// unreliable. A fragment that breaks that rule, or exceeds the credit, fails the channel.
    #[inline]
    pub(crate) fn on_fragment(&mut self, offset: Offset, bundle: Option<Span>, bytes: &[u8]) {
        let (span, limit) = (Span::new(offset, bytes.len()), self.local.consumed + self.window);
        match (self.unreliable.as_deref_mut(), bundle) {
            (None, None) if span.end <= limit => {}
            (Some((_, reassembler)), Some(bundle)) if reassembler.is_valid_length(bundle) => {
                let whole = reassembler
                    .add(bundle, offset, bytes)
                    .filter(|_| self.published.peer.end.is_none());
                // A reader that is a window behind loses messages.
                if let Some(pieces) =
                    whole.filter(|_| self.received.front() + bundle.len() <= limit)
                {
                    for piece in pieces {
                        self.channel.rings.write(self.received.front(), piece);
                        self.received.insert(Span::new(self.received.front(), piece.len()));
                    }
                }
                return;
            }
            _ => return self.fail(Fault::PeerMisbehaved),
        }
        // The application may be reading the bytes before the first gap, so those are not
        // rewritten.
        let new = span.above(self.received.front());
        if !new.is_empty() && !self.local.gone {
            self.channel.rings.write(new.start, &bytes[new.start - offset..]);
            self.received.insert(new);
        }
    }

    /// Takes a state frame from the peer.
    pub(crate) fn on_state(&mut self, state: ChannelState) {
        if state.consumed > self.written || state.gone && state.end.is_none() {
            return self.fail(Fault::PeerMisbehaved);
        }
        self.peer.merge(state);
        if self.peer.gone {
            self.channel.set_peer_gone();
        }
        self.update_limit();
    }

    /// Takes the outcome of sent frames. Acknowledged bytes are recorded, and others are queued for
    /// resending if the channel is reliable. A state frame is resent on any channel.
    #[inline]
    pub(crate) fn on_outcome(&mut self, frames: SentFrames, outcome: Outcome) {
        self.last_state_acked |= outcome == Outcome::Acked && frames.last_state;
        if outcome != Outcome::Acked && frames.state {
            self.channel.announce(self.announced);
        }
        if let Some((bundler, _)) = self.unreliable.as_deref_mut() {
            bundler.on_outcome(frames.span, outcome);
        }
        if outcome == Outcome::Acked {
            self.acked.insert(frames.span);
        } else if self.unreliable.is_none()
            && frames.span.end > self.acked.front()
            && !frames.span.is_empty()
            && !self.peer.gone
        {
            self.pending_resends.push_back((frames.span, outcome));
        }
    }

    /// Fails the channel. The application sees the fault, and the peer sees an incomplete stream.
    pub(crate) fn fail(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
        self.set_local_state(ChannelState { gone: true, ..self.local });
    }

    /// Reads what the application has done, tells it of progress, and gives the paths what there is
    /// to send. Returns whether the application had done anything, or new bundles were made.
    #[inline]
    pub(crate) fn service(&mut self, now: Instant, follow_up: &mut R::FollowUp) -> bool {
        let active = !self.local.gone && self.read_application();
        if let Some((bundler, _)) = self.unreliable.as_deref() {
            // Lost bytes are kept for their second copy only while that cannot stall the writer.
            let overdue = Offset(self.written.0.saturating_sub(self.window as u64 / 2));
            self.acked.skip_to(bundler.sent_until().min(self.channel.next_copy().max(overdue)));
        }
        self.publish(now, follow_up);
        let active = self.make_bundles() | active;
        self.announce();
        while let Some(&(span, outcome)) = self.pending_resends.front()
            && (!self.channel.is_worth_resending(outcome)
                || self.channel.offer_resend(span, outcome))
        {
            self.pending_resends.pop_front();
        }
        active
    }

    /// Whether the channel can close, because nothing more is owed to the application or the peer.
    #[inline]
    pub(crate) fn is_done(&self) -> bool {
        let delivered = self.unreliable.is_some() || self.acked.front() == self.written;
        self.last_state_acked && (self.peer.gone || delivered)
    }

    /// On an unreliable channel, makes bundles of new messages and lets the paths send them.
    /// Returns whether it made any.
    #[inline]
    fn make_bundles(&mut self) -> bool {
        let (Some((bundler, _)), Some(bundles)) =
            (self.unreliable.as_deref_mut(), &self.channel.bundles)
        else {
            return false;
        };
        let before = bundler.end();
        let result =
            bundler.add_bundles(&self.channel.rings, bundles, self.written, self.published.freed);
        let end = bundler.end();
        self.channel.offsets.set_limit(end);
        result.unwrap_or_else(|fault| self.fail(fault));
        end > before
    }

    /// Reads the application's offset and state, and fails the channel if they are impossible.
    /// Returns whether they had changed.
    #[inline]
    fn read_application(&mut self) -> bool {
        let (written, mut state) = self.channel.rings.application();
        state.end = state.end.map(|end| End { at: written, ..end });
        if (written, state) == (self.written, self.local) {
            return false;
        }
        let may_write_to = self.local.end.map_or(self.published.freed + self.window, |end| end.at);
        let is_valid = (self.written..=may_write_to).contains(&written)
            && (self.local.consumed..=self.published.filled).contains(&state.consumed)
            && state.flags() & self.local.flags() == self.local.flags()
            && self.local.end.is_none_or(|end| state.end == Some(end));
        if is_valid {
            self.written = written;
            self.update_limit();
            self.set_local_state(state);
        } else {
            self.fail(Fault::Corrupted);
        }
        true
    }

    /// Sets the local state. An application that is gone without an end gets an incomplete one.
    fn set_local_state(&mut self, mut state: ChannelState) {
        if state.gone {
            state.end.get_or_insert(End { at: self.written, complete: false });
        }
        self.local = state;
    }

    /// Has the paths send the local state, if a flag has changed or enough new credit has built up.
    #[inline]
    fn announce(&mut self) {
        let mut state = self.local;
        if let Some(((bundler, _), bundles)) =
            self.unreliable.as_deref().zip(self.channel.bundles.as_ref())
        {
            // An unreliable channel has no credit. Its end makes the peer discard later messages,
            // so the end is held back until every message is acknowledged or lost.
            state.consumed = Offset(0);
            let settled = bundler.is_settled(bundles, self.acked.front());
            if !settled && !self.peer.gone && self.announced.end.is_none() {
                (state.end, state.gone) = (None, false);
            }
        }
        let credit = state.consumed - self.announced.consumed;
        if credit >= self.window / CREDIT_STEPS || state.flags() != self.announced.flags() {
            self.announced = state;
            self.channel.announce(state);
        }
    }

    /// On a reliable channel, lets the paths send what is both written and within the peer's
    /// credit.
    fn update_limit(&mut self) {
        if self.unreliable.is_none() {
            let credit = self.peer.consumed + self.window;
            self.channel.offsets.set_limit(self.written.min(credit));
            self.set_stalled(self.written > credit);
        }
    }

    /// Keeps the association's count of stalled channels up to date. Call it with false before the
    /// channel closes.
    #[inline]
    pub(crate) fn set_stalled(&mut self, stalled: bool) {
        if std::mem::replace(&mut self.stalled, stalled) != stalled {
            self.channel.association.count_stall(stalled);
        }
    }

    /// Tells the application of any progress since the last call.
    #[inline]
    fn publish(&mut self, now: Instant, follow_up: &mut R::FollowUp) {
        let (freed, filled) = (self.acked.front(), self.received.front());
        if let (Some(end), Some(_)) = (&mut self.peer.end, &self.unreliable) {
            // The peer's end offset includes the bytes that were lost, which the reader never sees.
            end.at = filled;
        }
        let progress = Progress { freed, filled, peer: self.peer, fault: self.fault };
        if progress != self.published {
            self.published = progress;
            self.channel.offsets.set_freed(freed);
            self.channel.rings.publish(now, self.channel.id, progress, follow_up);
        }
    }
}
