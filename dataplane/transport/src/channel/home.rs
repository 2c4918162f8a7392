//! The part of a channel that one worker owns: it alone fills the receive ring, frees the send
//! ring, and believes or doubts what the application and the peer say.

use std::collections::VecDeque;
use std::sync::Arc;

use senic_wire::{ChannelState, End, Fault, Offset, Progress, Span};

use super::coverage::Coverage;
use super::{Cargo, Channel, Fate, Rings};

/// The peer gets new credit each time the application has read this fraction of a window.
const CREDIT_STEPS: usize = 8;

pub(crate) struct Home<R> {
    pub(crate) channel: Arc<Channel<R>>,
    window: usize,
    received: Coverage,
    acked: Coverage,
    written: Offset,
    local: ChannelState,
    /// The state last handed to the paths.
    announced: ChannelState,
    /// The peer knows that the application is gone.
    farewell_acked: bool,
    peer: ChannelState,
    fault: Option<Fault>,
    published: Progress,
    /// Resends that wait for a place in the channel's queue.
    backlog: VecDeque<(Span, Fate)>,
}

impl<R: Rings> Home<R> {
    pub(crate) fn new(channel: Arc<Channel<R>>) -> Box<Self> {
        let window = channel.rings.window();
        Box::new(Self {
            channel,
            window: window.bytes(),
            received: Coverage::new(window),
            acked: Coverage::new(window),
            written: Offset(0),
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
    pub(crate) fn on_fragment(&mut self, offset: Offset, bytes: &[u8]) {
        let span = Span::new(offset, bytes.len());
        if span.end > self.local.consumed + self.window {
            return self.fail(Fault::PeerMisbehaved);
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
    pub(crate) fn on_fate(&mut self, cargo: Cargo, fate: Fate) {
        if fate == Fate::Acked {
            self.acked.insert(cargo.span);
            self.farewell_acked |= cargo.last_state;
            return;
        }
        if cargo.state {
            self.channel.announce(self.announced);
        }
        if cargo.span.end > self.acked.front() && !cargo.span.is_empty() && !self.peer.gone {
            self.backlog.push_back((cargo.span, fate));
        }
    }

    /// Ends the channel for the application, and as a cut-off stream for the peer.
    pub(crate) fn fail(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
        self.adopt(ChannelState { gone: true, ..self.local });
    }

    /// Catches up with the application, in both directions. Returns whether it had done anything.
    #[inline]
    pub(crate) fn service(&mut self) -> bool {
        let active = !self.local.gone && self.read_application();
        self.publish();
        while let Some(&(span, fate)) = self.backlog.front()
            && (!self.channel.is_worth_resending(fate) || self.channel.offer_resend(span, fate))
        {
            self.backlog.pop_front();
        }
        active
    }

    /// Nothing more is owed to the application or the peer.
    #[inline]
    pub(crate) fn is_done(&self) -> bool {
        self.farewell_acked && (self.peer.gone || self.acked.front() == self.written)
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
        let credit = state.consumed - self.announced.consumed;
        if credit >= self.window / CREDIT_STEPS || state.flags() != self.announced.flags() {
            self.announced = state;
            self.channel.announce(state);
        }
    }

    fn update_limit(&self) {
        self.channel.set_limit(self.written.min(self.peer.consumed + self.window));
    }

    #[inline]
    fn publish(&mut self) {
        let (freed, filled) = (self.acked.front(), self.received.front());
        let progress = Progress { freed, filled, peer: self.peer, fault: self.fault };
        if progress != self.published {
            self.published = progress;
            self.channel.set_freed(freed);
            self.channel.rings.publish(progress);
        }
    }
}
