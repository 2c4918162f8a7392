//! The part of a channel that one worker owns: it alone fills the receive ring, frees the send
//! ring, and believes or doubts what the application and the peer say.

use std::collections::VecDeque;
use std::sync::Arc;

use senic_wire::{ChannelState, End, Fault, Offset, Progress, Span};

use super::Origin;
use super::bundles::Bundler;
use super::range_set::RangeSet;
use super::reassembler::Reassembler;
use super::{Channel, Outcome, Rings, SentFrames};
use crate::Instant;

/// The peer gets new credit each time the application has read this fraction of a window.
const CREDIT_STEPS: usize = 8;

pub struct OwnedChannel<R> {
    pub(crate) channel: Arc<Channel<R>>,
    /// Copied from the channel, so that a fragment touches less memory.
    pub(crate) expected: Origin,
    window: usize,
    received: RangeSet,
    acked: RangeSet,
    written: Offset,
    /// That is beyond the peer's credit.
    stalled: bool,
    local: ChannelState,
    /// The state last handed to the paths.
    announced: ChannelState,
    /// The peer knows that the application is gone.
    farewell_acked: bool,
    peer: ChannelState,
    fault: Option<Fault>,
    published: Progress,
    /// Resends that wait for a place in the channel's queue.
    backlog: VecDeque<(Span, Outcome)>,
    unreliable: Option<Box<(Bundler, Reassembler)>>,
}

impl<R: Rings> OwnedChannel<R> {
    pub(crate) fn new(channel: Arc<Channel<R>>) -> Box<Self> {
        let window = channel.rings.window();
        let longest = channel.steering.params.max_message(window);
        let halves =
            || Box::new((Bundler::new(window, longest), Reassembler::new(window, longest)));
        Box::new(Self {
            unreliable: channel.steering.params.unreliable.then(halves),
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
            farewell_acked: false,
            peer: ChannelState::default(),
            fault: None,
            published: Progress::default(),
            backlog: VecDeque::with_capacity(64),
        })
    }

    #[inline]
    pub(crate) fn on_fragment(&mut self, offset: Offset, bundle: Option<Span>, bytes: &[u8]) {
        let (span, limit) = (Span::new(offset, bytes.len()), self.local.consumed + self.window);
        match (self.unreliable.as_deref_mut(), bundle) {
            (None, None) if span.end <= limit => {}
            (Some((_, reassembler)), Some(bundle)) if reassembler.takes(bundle) => {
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
        // The application may be reading the bytes before the front.
        let new = span.above(self.received.front());
        if !new.is_empty() && !self.local.gone {
            self.channel.rings.write(new.start, &bytes[new.start - offset..]);
            self.received.insert(new);
        }
    }

    pub(crate) fn on_state(&mut self, state: ChannelState) {
        if state.consumed > self.written || state.gone && state.end.is_none() {
            return self.fail(Fault::PeerMisbehaved);
        }
        self.peer.merge(state);
        if self.peer.gone {
            self.channel.mute();
        }
        self.update_limit();
    }

    #[inline]
    pub(crate) fn on_outcome(&mut self, frames: SentFrames, outcome: Outcome) {
        self.farewell_acked |= outcome == Outcome::Acked && frames.last_state;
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
            self.backlog.push_back((frames.span, outcome));
        }
    }

    /// Ends the channel for the application, and as a cut-off stream for the peer.
    pub(crate) fn fail(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
        self.adopt(ChannelState { gone: true, ..self.local });
    }

    /// Catches up with the application, in both directions. Returns whether it had done anything.
    #[inline]
    pub(crate) fn service(&mut self, now: Instant, follow_up: &mut R::FollowUp) -> bool {
        let active = !self.local.gone && self.read_application();
        if let Some((bundler, _)) = self.unreliable.as_deref() {
            // Lost bytes wait for their second copy only while that cannot stall the writer.
            let overdue = Offset(self.written.0.saturating_sub(self.window as u64 / 2));
            self.acked.skip_to(bundler.spent().min(self.channel.next_copy().max(overdue)));
        }
        self.publish(now, follow_up);
        let active = self.cut_bundles() | active;
        self.announce();
        while let Some(&(span, outcome)) = self.backlog.front()
            && (!self.channel.is_worth_resending(outcome)
                || self.channel.offer_resend(span, outcome))
        {
            self.backlog.pop_front();
        }
        active
    }

    /// Nothing more is owed to the application or the peer.
    #[inline]
    pub(crate) fn is_done(&self) -> bool {
        let delivered = self.unreliable.is_some() || self.acked.front() == self.written;
        self.farewell_acked && (self.peer.gone || delivered)
    }

    /// Returns whether there are new ones.
    #[inline]
    fn cut_bundles(&mut self) -> bool {
        let (Some((bundler, _)), Some(bundles)) =
            (self.unreliable.as_deref_mut(), &self.channel.bundles)
        else {
            return false;
        };
        let before = bundler.end();
        let outcome = bundler.cut(&self.channel.rings, bundles, self.written, self.published.freed);
        let end = bundler.end();
        self.channel.offsets.set_limit(end);
        outcome.unwrap_or_else(|fault| self.fail(fault));
        end > before
    }

    #[inline]
    fn read_application(&mut self) -> bool {
        let (written, mut state) = self.channel.rings.application();
        state.end = state.end.map(|end| End { at: written, ..end });
        if (written, state) == (self.written, self.local) {
            return false;
        }
        let may_write_to = self.local.end.map_or(self.published.freed + self.window, |end| end.at);
        let plausible = (self.written..=may_write_to).contains(&written)
            && (self.local.consumed..=self.published.filled).contains(&state.consumed)
            && state.flags() & self.local.flags() == self.local.flags()
            && self.local.end.is_none_or(|end| state.end == Some(end));
        if plausible {
            self.written = written;
            self.update_limit();
            self.adopt(state);
        } else {
            self.fail(Fault::Corrupted);
        }
        true
    }

    fn adopt(&mut self, mut state: ChannelState) {
        if state.gone {
            state.end.get_or_insert(End { at: self.written, complete: false });
        }
        self.local = state;
    }

    #[inline]
    fn announce(&mut self) {
        let mut state = self.local;
        if let Some(((bundler, _), bundles)) =
            self.unreliable.as_deref().zip(self.channel.bundles.as_ref())
        {
            // There is no credit. And the end shuts late messages out, so it must follow them all.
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

    fn update_limit(&mut self) {
        if self.unreliable.is_none() {
            let credit = self.peer.consumed + self.window;
            self.channel.offsets.set_limit(self.written.min(credit));
            self.set_stalled(self.written > credit);
        }
    }

    /// Clear it before closing.
    #[inline]
    pub(crate) fn set_stalled(&mut self, stalled: bool) {
        if std::mem::replace(&mut self.stalled, stalled) != stalled {
            self.channel.association.count_stall(stalled);
        }
    }

    #[inline]
    fn publish(&mut self, now: Instant, follow_up: &mut R::FollowUp) {
        let (freed, filled) = (self.acked.front(), self.received.front());
        if let (Some(end), Some(_)) = (&mut self.peer.end, &self.unreliable) {
            // The peer counts the bytes that were lost too.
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
