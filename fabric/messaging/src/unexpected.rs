//! Holds the messages that no receive has taken, and bounds their memory by throttling their senders.

use senic_wire::{SegmentFrame, Throttle};

use crate::matching::{Body, Receive, Unexpected};
use crate::partner::{Payload, Request, Sink, Then};
use crate::receive::{Violation, fill};
use crate::{Buffer, Endpoint, Host, MessageInfo};

/// With this many bytes in unexpected messages, their senders are told to keep the bodies.
const HEADERS_ONLY_AT: usize = 32 << 20;

/// With this many bytes, the senders are told to start no message.
const PAUSE_AT: usize = 64 << 20;

/// A partner is not paused while its own unexpected messages take no more than this many bytes. So a
/// flood from others does not keep it from sending a few.
const ALLOWANCE: usize = 2 << 10;

/// With this many bytes, a partner that sends one more is given up. Only a partner that ignores the
/// throttle, or the first messages of over 15,000 partners, can bring the total here.
const GIVE_UP_AT: usize = 1 << 30;

fn throttle_at(bytes: usize) -> Throttle {
    match bytes {
        ..HEADERS_ONLY_AT => Throttle::Open,
        HEADERS_ONLY_AT..PAUSE_AT => Throttle::HeadersOnly,
        PAUSE_AT.. => Throttle::Paused,
    }
}

impl<H: Host> Endpoint<H> {
    /// Which messages to take from a partner.
    #[inline]
    pub(crate) fn throttle_for(&self, index: usize) -> Throttle {
        throttle_at(self.unexpected_bytes).min(match self.partners[index].unexpected {
            0 => Throttle::Open,
            1..=ALLOWANCE => Throttle::HeadersOnly,
            _ => Throttle::Paused,
        })
    }

    /// Gives a message whose body is not in the ring to a receive, or keeps it as unexpected.
    pub(crate) fn on_message(
        &mut self,
        index: usize,
        message: MessageInfo,
        body: Body,
    ) -> Result<(), Violation> {
        if let Some(receive) = self.matching.match_message(message) {
            self.deliver(index, body, receive);
            return Ok(());
        }
        if self.unexpected_bytes >= GIVE_UP_AT {
            return Err(Violation);
        }
        let unexpected = Unexpected { message, partner: index, body };
        self.unexpected_bytes += unexpected.cost();
        self.partners[index].unexpected += unexpected.cost();
        self.matching.add_unexpected(unexpected);
        self.update_throttle(index);
        Ok(())
    }

    /// Gives an unexpected message to the receive that has matched it.
    pub(crate) fn deliver_unexpected(&mut self, unexpected: Unexpected, receive: Receive<H>) {
        let (index, before) = (unexpected.partner, throttle_at(self.unexpected_bytes));
        self.unexpected_bytes -= unexpected.cost();
        self.partners[index].unexpected -= unexpected.cost();
        let has_eased = throttle_at(self.unexpected_bytes) < before;
        let affected = if has_eased { 0..self.partners.len() } else { index..index + 1 };
        affected.for_each(|index| self.update_throttle(index));
        let needs_pull = matches!(unexpected.body, Body::Announced(_));
        self.deliver(index, unexpected.body, receive);
        if needs_pull && self.partners[index].lost.is_none() {
            self.transmit_requests(index);
        }
    }

    fn update_throttle(&mut self, index: usize) {
        let partner = &self.partners[index];
        if partner.lost.is_none() && partner.advertised != self.throttle_for(index) {
            self.activate(index);
        }
    }

    /// Finishes a receive, or queues the pull of its body.
    fn deliver(&mut self, index: usize, body: Body, receive: Receive<H>) {
        match body {
            Body::Here(bytes) => {
                fill(&receive.buffer, &bytes);
                self.events.push_back(receive.finish(Ok(())));
            }
            Body::Announced(id) => {
                if let Some(error) = self.report_loss(index) {
                    return self.events.push_back(receive.finish(Err(error)));
                }
                let frame = SegmentFrame::Pull { id, len: receive.buffer.size() as u64 };
                let pull =
                    Request::new(frame, Payload::none(), Then::AwaitReply(Sink::Receive(receive)));
                self.partners[index].backlog += pull.backlog();
                self.partners[index].pulls.push_back(pull);
                self.activate(index);
            }
        }
    }
}
