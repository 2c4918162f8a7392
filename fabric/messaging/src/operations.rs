//! The calls by which an application starts operations. Each operation that is started ends in an
//! [`Event`], also when its partner is lost or its arguments are invalid.

use senic_wire::{Atomic, EndpointAddress, Envelope, RemoteMemory, SegmentFrame};

use crate::matching::{Posted, SharedBuffer};
use crate::partner::{Payload, Request, Sink, Then};
use crate::{
    Buffer, Busy, DoneWhen, Endpoint, Error, Event, Filter, Host, MAX_INJECT, MessageInfo,
    SendOptions,
};

impl<H: Host> Endpoint<H> {
    /// Sends a message. The buffer must stay as it is until the event, unless it is injected.
    #[inline]
    pub fn send(
        &mut self,
        to: EndpointAddress,
        envelope: Envelope,
        buffer: H::Buffer,
        SendOptions { done_when, inject }: SendOptions,
        context: H::Context,
    ) -> Result<(), Busy> {
        let frame = SegmentFrame::Message { envelope, len: buffer.size() as u64 };
        let then = Then::Done(context, done_when);
        self.start(to, Request::new(frame, Payload::Buffer(buffer), then), inject)
    }

    /// Writes the buffer to a partner's registered memory. The write is done when the partner has
    /// carried it out. With `data`, the partner gets an [`Event::Written`]. `inject` is as in
    /// [`SendOptions`].
    pub fn write(
        &mut self,
        (to, target): (EndpointAddress, RemoteMemory),
        buffer: H::Buffer,
        data: Option<u64>,
        inject: bool,
        context: H::Context,
    ) -> Result<(), Busy> {
        let frame = SegmentFrame::Write { target, len: buffer.size() as u64, data };
        let then = Then::Done(context, DoneWhen::Delivered);
        self.start(to, Request::new(frame, Payload::Buffer(buffer), then), inject)
    }

    /// Fills the buffer from a partner's registered memory.
    pub fn read(
        &mut self,
        (from, source): (EndpointAddress, RemoteMemory),
        buffer: H::Buffer,
        context: H::Context,
    ) -> Result<(), Busy> {
        let frame = SegmentFrame::Read { source, len: buffer.size() as u64 };
        let then = Then::AwaitReply(Sink::Fetch(buffer, context));
        self.start(from, Request::new(frame, Payload::none(), then), false)
    }

    /// Applies an atomic operation to a partner's registered memory. `operands` holds the operands,
    /// and then the compare values if the operation has any. `result` gets the old values. With
    /// `inject`, the call fails with [`Busy`] unless the daemon can have the operation at once.
    pub fn atomic(
        &mut self,
        (to, target): (EndpointAddress, RemoteMemory),
        (atomic, operands): (Atomic, Vec<u8>),
        result: Option<H::Buffer>,
        inject: bool,
        context: H::Context,
    ) -> Result<(), Busy> {
        if !atomic.is_valid()
            || operands.len() != atomic.operands_len()
            || result.as_ref().is_some_and(|result| result.size() < atomic.target_len())
        {
            self.events.push_back(Event::Done(context, Err(Error::Invalid)));
            return Ok(());
        }
        let frame = SegmentFrame::Atomic { target, atomic, fetch: result.is_some() };
        let then = match result {
            Some(result) => {
                Then::AwaitReply(Sink::Fetch(result.part(0, atomic.target_len()), context))
            }
            None => Then::Done(context, DoneWhen::Delivered),
        };
        self.start(to, Request::new(frame, Payload::Bytes(operands), then), inject)
    }

    /// Sends a request as far as credit and the ring allow, and queues the rest of it.
    #[inline]
    fn start(
        &mut self,
        to: EndpointAddress,
        request: Request<H>,
        inject: bool,
    ) -> Result<(), Busy> {
        let index = self.partner_index(to);
        let is_too_long = inject
            && matches!(&request.payload, Payload::Buffer(buffer) if buffer.size() > MAX_INJECT);
        match self.report_loss(index).or(is_too_long.then_some(Error::Invalid)) {
            Some(error) => self.fail_then(request.then, error),
            None => self.start_request(index, request, inject)?,
        }
        Ok(())
    }

    /// Posts a receive, which takes the oldest message that passes the filter, or else the next.
    #[inline]
    pub fn receive(&mut self, filter: Filter, buffer: H::Buffer, context: H::Context) {
        self.post(Posted { filter, buffer, context, shared: None })
    }

    /// Posts a buffer that takes one message after another, until fewer than `min_free` bytes of it
    /// are left.
    pub fn receive_many(
        &mut self,
        filter: Filter,
        buffer: H::Buffer,
        min_free: usize,
        context: H::Context,
    ) {
        let shared = Some(SharedBuffer::new(min_free));
        self.post(Posted { filter, buffer, context, shared })
    }

    #[inline]
    fn post(&mut self, mut posted: Posted<H>) {
        while let Some(unexpected) = self.matching.take_unexpected(&posted.filter) {
            let (receive, rest) = posted.take(unexpected.message);
            self.deliver_unexpected(unexpected, receive);
            let Some(rest) = rest else { return };
            posted = rest;
        }
        match self.loss_for(&posted.filter) {
            Some(error) => self.events.push_back(posted.fail(error)),
            None => self.matching.post(posted),
        }
    }

    /// Describes the message that a receive with this filter would take now, if there is one. Fails if
    /// such a receive would.
    pub fn peek(&mut self, filter: &Filter) -> Result<Option<MessageInfo>, Error> {
        match self.matching.peek(filter) {
            None => self.loss_for(filter).map_or(Ok(None), Err),
            found => Ok(found),
        }
    }

    /// Like [`peek`](Self::peek), and keeps the message for
    /// [`receive_claimed`](Self::receive_claimed) with the same `key`.
    pub fn claim(&mut self, filter: &Filter, key: u64) -> Result<Option<MessageInfo>, Error> {
        if self.matching.claimed.contains_key(&key) {
            return Err(Error::Invalid);
        }
        let message = self.peek(filter)?;
        let taken = self.matching.take_unexpected(filter);
        self.matching.claimed.extend(taken.map(|unexpected| (key, unexpected)));
        Ok(message)
    }

    /// Receives a claimed message. An empty buffer discards it, which the event shows as truncation.
    pub fn receive_claimed(&mut self, key: u64, buffer: H::Buffer, context: H::Context) {
        let Some(unexpected) = self.matching.claimed.remove(&key) else {
            let error = Error::Invalid;
            return self.events.push_back(Event::ReceiveFailed { context, error, is_last: true });
        };
        let filter = Filter { source: None, tag: None };
        let (receive, _) =
            Posted { filter, buffer, context, shared: None }.take(unexpected.message);
        self.deliver_unexpected(unexpected, receive);
    }

    /// Cancels the first posted receive whose context `is_it`, and returns whether there was one. A
    /// receive that has matched a message is not posted any more.
    pub fn cancel(&mut self, is_it: impl Fn(&H::Context) -> bool) -> bool {
        let posted = self.matching.take_posted(|posted| is_it(&posted.context));
        posted.map(|posted| self.events.push_back(posted.fail(Error::Cancelled))).is_some()
    }
}
