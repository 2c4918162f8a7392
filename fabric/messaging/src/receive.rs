//! Reads the records in the receive ring, and acts on their segments. A partner may be faulty, so
//! everything in a segment is checked, and a partner that breaks the protocol is given up.

use senic_wire::{
    Atomic, Cause, Envelope, Offset, Record, RecordKind, RemoteMemory, Segment, SegmentFrame, Span,
};

use crate::matching::Body;
use crate::partner::{Destination, Incoming, MAX_FETCHES, OVERHEAD, Payload, Request, Sink, Then};
use crate::transmit::MAX_EAGER;
use crate::{
    Access, Buffer, Endpoint, Error, Event, Host, MAX_INJECT, MessageInfo, Regions, Rings, atomic,
};

/// The partner has broken the protocol.
pub(crate) struct Violation;

fn require(condition: bool) -> Result<(), Violation> {
    if condition { Ok(()) } else { Err(Violation) }
}

impl<H: Host> Endpoint<H> {
    /// Deals with the next record, and returns whether to go on. The daemon fills the ring with whole
    /// records.
    ///
    /// A write or an atomic operation is left for the next call once this one has new events. An
    /// application that waits for a message, such as a barrier's, then usually sees it before a later
    /// operation changes its memory. libfabric does not promise that, but some programs count on it.
    #[inline]
    pub(crate) fn read_record(
        &mut self,
        filled: Offset,
        has_new_events: bool,
        regions: &impl Regions<H::Buffer>,
    ) -> bool {
        let (at, mut head) = (self.consumed, [0; OVERHEAD]);
        self.rings.read(at, &mut head[..OVERHEAD.min(filled - at)]);
        let record = head.first_chunk().and_then(|header| Record::parse(header).ok());
        let Some(record) = record.filter(|record| record.total_len() <= filled - at) else {
            self.fail(Cause::Stopped);
            return false;
        };
        let segment = Segment::parse(&head[Record::HEADER_LEN..OVERHEAD.min(record.total_len())]);
        if has_new_events
            && let Ok((
                Segment {
                    frame: SegmentFrame::Write { data: None, .. } | SegmentFrame::Atomic { .. },
                    ..
                },
                _,
            )) = segment
        {
            return false;
        }
        self.consumed += record.total_len();
        let index = self.partner_index(record.partner());
        match (record.kind, self.partners[index].lost) {
            (RecordKind::Close(cause), _) => self.lose(index, cause),
            // This partner has not heard of the loss, and must not wait for this endpoint.
            (RecordKind::Open { .. } | RecordKind::Accept, Some(cause)) => self.close(index, cause),
            (_, Some(_)) => {}
            (RecordKind::Open { .. } | RecordKind::Accept, None) => self.on_accepted(index),
            (RecordKind::Data, None) => {
                let outcome = segment.or(Err(Violation)).and_then(|(segment, len)| {
                    let body = Span { start: at + Record::HEADER_LEN + len, end: self.consumed };
                    self.on_header(index, &segment, record.total_len())?;
                    self.on_frame(index, segment.frame, body, regions)
                });
                if outcome.is_err() {
                    self.close(index, Cause::Misbehaved);
                }
            }
        }
        true
    }

    /// Gives a partner up, and tells it so.
    fn close(&mut self, index: usize, cause: Cause) {
        self.lose(index, cause);
        self.partners[index].owed_record = Some(RecordKind::Close(cause));
        self.activate(index);
    }

    fn on_accepted(&mut self, index: usize) {
        let partner = &mut self.partners[index];
        (partner.is_accepted, partner.owed_record) = (true, None);
        let done = partner.unacked.extract_if(|&mut (position, _)| position == 0);
        self.events.extend(done.map(|(_, context)| Event::Done(context, Ok(()))));
    }

    /// Takes the flow control in a segment's header. `len` is the length of its record.
    #[inline]
    fn on_header(&mut self, index: usize, segment: &Segment, len: usize) -> Result<(), Violation> {
        let partner = &mut self.partners[index];
        let credit = &mut partner.credit;
        require(segment.sequence == credit.received && segment.ack <= credit.sent)?;
        if segment.frame.costs_credit() {
            require(credit.on_received(&mut self.pool, len, segment.backlog))?;
        }
        credit.limit = credit.limit.max(segment.ack + u64::from(segment.window));
        partner.throttle = segment.throttle;
        partner.owes_ack |= segment.ack_now;
        while partner.unacked.front().is_some_and(|&(position, _)| position <= segment.ack)
            && let Some((position, context)) = partner.unacked.pop_front()
        {
            let is_refused = position == segment.ack && segment.frame == SegmentFrame::Reject;
            self.events.push_back(Event::Done(
                context,
                if is_refused { Err(Error::Refused) } else { Ok(()) },
            ));
        }
        if partner.backlog > 0 || partner.owes_ack || credit.needs_update(&self.pool) {
            self.activate(index);
        }
        Ok(())
    }

    /// Acts on a frame. `body` is where the bytes after it lie in the receive ring.
    #[inline]
    fn on_frame(
        &mut self,
        index: usize,
        frame: SegmentFrame,
        body: Span,
        regions: &impl Regions<H::Buffer>,
    ) -> Result<(), Violation> {
        let (source, is_between_operations) =
            (self.partners[index].address, self.partners[index].incoming.is_none());
        let message = |envelope: Envelope, len| MessageInfo { source, envelope, len: len as usize };
        match frame {
            SegmentFrame::Ack | SegmentFrame::Reject => require(body.is_empty()),
            SegmentFrame::Pull { id, len } => self.on_pull(index, id, len as usize),
            SegmentFrame::Reply => self.on_reply(index, body),
            SegmentFrame::ReplyError => self.end_reply(index, Err(Error::Refused)),
            SegmentFrame::More => {
                let fits = |incoming: &mut Incoming<H>| body.len() <= incoming.len - incoming.at;
                let incoming = self.partners[index].incoming.take_if(fits).ok_or(Violation)?;
                self.append(index, incoming, body, regions)
            }
            _ if !is_between_operations => Err(Violation),
            SegmentFrame::Message { envelope, len } => {
                let message = message(envelope, len);
                require((body.len()..=MAX_EAGER).contains(&message.len))?;
                let destination = match self.matching.match_message(message) {
                    Some(receive) => Destination::Receive(receive),
                    None => Destination::Heap(message, vec![0; message.len]),
                };
                self.append(index, Incoming { destination, len: message.len, at: 0 }, body, regions)
            }
            SegmentFrame::Announce { envelope, len, id } => {
                self.on_message(index, message(envelope, len), Body::Announced(id))
            }
            SegmentFrame::Write { target, len, data } => {
                require(body.len() <= len as usize)?;
                let destination = Destination::Registered(target, data);
                self.append(
                    index,
                    Incoming { destination, len: len as usize, at: 0 },
                    body,
                    regions,
                )
            }
            SegmentFrame::Read { source, len } => {
                self.on_read(index, source, len as usize, regions)
            }
            SegmentFrame::Atomic { target, atomic, fetch } => {
                self.on_atomic(index, (target, atomic, fetch), body, regions)
            }
        }
    }

    /// Copies bytes of the receive ring to a buffer from `at`, and drops those that do not fit.
    #[inline]
    fn copy_to(&self, buffer: &H::Buffer, at: usize, mut body: Span) {
        let len = body.len().min(buffer.size().saturating_sub(at));
        if len > 0 {
            buffer.write(at, len, |piece| self.rings.read(body.take(piece.len()).start, piece));
        }
    }

    /// Adds bytes to a message or a write that has room for them, and finishes it if it is whole.
    #[inline]
    fn append(
        &mut self,
        index: usize,
        Incoming { mut destination, len, at }: Incoming<H>,
        body: Span,
        regions: &impl Regions<H::Buffer>,
    ) -> Result<(), Violation> {
        match &mut destination {
            Destination::Receive(receive) => self.copy_to(&receive.buffer, at, body),
            Destination::Heap(_, bytes) => {
                self.rings.read(body.start, &mut bytes[at..][..body.len()])
            }
            &mut Destination::Registered(target, _) => {
                match regions.find(target, len, Access { read: false, write: true }) {
                    Some(buffer) => self.copy_to(&buffer, at, body),
                    None => destination = Destination::Refused,
                }
            }
            Destination::Refused => {}
        }
        let (partner, at) = (&mut self.partners[index], at + body.len());
        match destination {
            _ if at < len => partner.incoming = Some(Incoming { destination, len, at }),
            Destination::Receive(receive) => self.events.push_back(receive.finish(Ok(()))),
            Destination::Heap(message, bytes) => {
                self.on_message(index, message, Body::Here(bytes))?
            }
            Destination::Registered(_, data) => {
                let source = partner.address;
                self.events.extend(data.map(|data| Event::Written { source, len, data }));
            }
            Destination::Refused => self.reject(index),
        }
        Ok(())
    }

    /// Refuses the operation whose last segment has just been read.
    fn reject(&mut self, index: usize) {
        let partner = &mut self.partners[index];
        partner.rejects.push_back(partner.credit.received);
        self.activate(index);
    }

    fn on_pull(&mut self, index: usize, id: u64, len: usize) -> Result<(), Violation> {
        require(self.announced.get(&(index, id)).is_some_and(|reply| len <= reply.unsent()))?;
        let mut reply = self.announced.remove(&(index, id)).ok_or(Violation)?;
        if let Payload::Buffer(buffer) = &mut reply.payload {
            *buffer = buffer.part(0, len);
        }
        self.queue_reply(index, reply);
        Ok(())
    }

    fn on_read(
        &mut self,
        index: usize,
        source: RemoteMemory,
        len: usize,
        regions: &impl Regions<H::Buffer>,
    ) -> Result<(), Violation> {
        // A short read is copied now, so that a write which follows it cannot change its result.
        let payload = match len {
            ..=MAX_INJECT => regions
                .find(source, len, Access { read: true, write: false })
                .map(|buffer| Payload::Bytes(to_vec(&buffer))),
            _ => Some(Payload::Registered(source, len)),
        };
        self.serve_fetch(index, payload)
    }

    fn on_atomic(
        &mut self,
        index: usize,
        (target, atomic, fetch): (RemoteMemory, Atomic, bool),
        body: Span,
        regions: &impl Regions<H::Buffer>,
    ) -> Result<(), Violation> {
        require(body.len() == atomic.operands_len())?;
        let access = Access { read: fetch, write: !body.is_empty() };
        let old = regions.find(target, atomic.target_len(), access).map(|buffer| {
            let (old, mut operands) = (to_vec(&buffer), vec![0; body.len()]);
            if access.write {
                self.rings.read(body.start, &mut operands);
                fill(&buffer, &atomic::apply(atomic, &old, &operands));
            }
            old
        });
        if fetch {
            return self.serve_fetch(index, old.map(Payload::Bytes));
        }
        if old.is_none() {
            self.reject(index);
        }
        Ok(())
    }

    /// Queues the reply to a read or a fetching atomic operation. `None` refuses it.
    fn serve_fetch(&mut self, index: usize, payload: Option<Payload<H>>) -> Result<(), Violation> {
        require(self.partners[index].fetches_served < MAX_FETCHES)?;
        self.partners[index].fetches_served += 1;
        let frame = if payload.is_some() { SegmentFrame::Reply } else { SegmentFrame::ReplyError };
        self.queue_reply(
            index,
            Request::new(frame, payload.unwrap_or(Payload::none()), Then::FetchServed),
        );
        Ok(())
    }

    fn queue_reply(&mut self, index: usize, reply: Request<H>) {
        self.partners[index].backlog += reply.backlog();
        self.partners[index].replies.push_back(reply);
        self.activate(index);
    }

    #[inline]
    fn on_reply(&mut self, index: usize, body: Span) -> Result<(), Violation> {
        let partner = &self.partners[index];
        let (buffer, at) = (partner.awaiting.front().ok_or(Violation)?.buffer(), partner.reply_at);
        let left = (buffer.size() - at).checked_sub(body.len()).ok_or(Violation)?;
        self.copy_to(buffer, at, body);
        self.partners[index].reply_at += body.len();
        if left == 0 { self.end_reply(index, Ok(())) } else { Ok(()) }
    }

    fn end_reply(&mut self, index: usize, result: Result<(), Error>) -> Result<(), Violation> {
        let partner = &mut self.partners[index];
        let sink = partner.awaiting.pop_front().ok_or(Violation)?;
        partner.reply_at = 0;
        partner.fetches -= usize::from(matches!(sink, Sink::Fetch(..)));
        self.finish_reply(sink, result);
        Ok(())
    }
}

fn to_vec(buffer: &impl Buffer) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(buffer.size());
    buffer.read(0, buffer.size(), |piece| bytes.extend_from_slice(piece));
    bytes
}

/// Fills the buffer from `bytes`, which has at least as many.
#[inline]
pub(crate) fn fill(buffer: &impl Buffer, mut bytes: &[u8]) {
    buffer.write(0, buffer.size(), |piece| {
        let (head, rest) = bytes.split_at(piece.len());
        piece.copy_from_slice(head);
        bytes = rest;
    });
}
