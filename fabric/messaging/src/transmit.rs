//! Cuts requests into segments, and writes them to the send ring as credit and room allow.

use std::collections::LinkedList;

use senic_wire::{Record, RecordKind, Segment, SegmentFrame, Throttle, Writer};

use crate::partner::{MAX_FETCHES, OVERHEAD, Partner, Payload, Request, Sink, Then};
use crate::{Access, Buffer, Busy, DoneWhen, Endpoint, Event, Host, MAX_PENDING, Regions, Rings};

/// The longest message that is sent before a receive has matched it, in bytes. Beyond this, the round
/// trip of a rendezvous costs less than the copy of an unexpected message.
pub(crate) const MAX_EAGER: usize = 64 << 10;

/// The most bytes of an operation in one segment. The daemon forwards only whole records.
const MAX_CHUNK: usize = 32 << 10;

/// An operation is not cut into segments of fewer bytes than this. So an atomic operation, with its
/// two arrays, is never cut.
const MIN_CHUNK: usize = 2 * senic_wire::Atomic::MAX_LEN;

/// Why a segment was not sent.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Blocked {
    /// There is nothing to send, or it has to wait for something from the partner.
    Partner,
    /// The send ring is full.
    Ring,
}

/// Selects one of a partner's queues.
type Queue<H> = fn(&mut Partner<H>) -> &mut LinkedList<Request<H>>;

impl<H: Host> Endpoint<H> {
    /// Starts one of the application's requests. An injected one is sent whole, or not at all.
    #[inline]
    pub(crate) fn start_request(
        &mut self,
        index: usize,
        mut request: Request<H>,
        inject: bool,
    ) -> Result<(), Busy> {
        if self.partners[index].pending() >= MAX_PENDING {
            return Err(Busy);
        }
        if !inject {
            self.choose_protocol(index, &mut request);
        }
        let is_first =
            self.send_owed_record(index).is_ok() && self.partners[index].requests.is_empty();
        let outcome = if is_first && self.send_segment(index, &mut request) == Ok(true) {
            self.on_sent(index, request);
            self.publish();
            return Ok(());
        } else if inject {
            Err(Busy)
        } else {
            self.partners[index].backlog += request.backlog();
            self.partners[index].requests.push_back(request);
            Ok(())
        };
        self.transmit_requests(index);
        outcome
    }

    /// Turns a message that has not begun into an announcement, if its body has to wait for a match.
    #[inline]
    fn choose_protocol(&mut self, index: usize, request: &mut Request<H>) {
        if let SegmentFrame::Message { envelope, len } = request.frame
            && (len > MAX_EAGER as u64
                || matches!(request.then, Then::Done(_, DoneWhen::Matched))
                || self.partners[index].throttle != Throttle::Open)
        {
            request.frame = SegmentFrame::Announce { envelope, len, id: self.next_id };
            self.next_id += 1;
        }
    }

    /// Sends a partner's pulls and requests as far as they go now. Replies wait for `progress`, which has
    /// the registered memory.
    pub(crate) fn transmit_requests(&mut self, index: usize) {
        let queues: [Queue<H>; 2] = [|partner| &mut partner.pulls, |partner| &mut partner.requests];
        let mut blocked = self.send_owed_record(index).err();
        for queue in queues {
            while blocked != Some(Blocked::Ring) {
                blocked = self.send_from(index, queue).err();
                if blocked.is_some() {
                    break;
                }
            }
        }
        if blocked == Some(Blocked::Ring) {
            self.activate(index);
        }
        self.publish();
    }

    /// Has the next `progress` look at what there is to send to the partner.
    #[inline]
    pub(crate) fn activate(&mut self, index: usize) {
        if !std::mem::replace(&mut self.partners[index].is_active, true) {
            self.active.push_back(index);
        }
    }

    /// Gives the active partners turns, until none has anything to send or the ring is full.
    #[inline]
    pub(crate) fn transmit(&mut self, regions: &impl Regions<H::Buffer>) {
        while let Some(&index) = self.active.front() {
            match self.take_turn(index, regions) {
                Ok(()) => self.active.rotate_left(1),
                Err(Blocked::Partner) => {
                    self.partners[index].is_active = false;
                    self.active.pop_front();
                }
                Err(Blocked::Ring) => return self.active.rotate_left(1),
            }
        }
    }

    /// Sends the partner one segment from each of its queues, or else an acknowledgement if it needs one.
    fn take_turn(
        &mut self,
        index: usize,
        regions: &impl Regions<H::Buffer>,
    ) -> Result<(), Blocked> {
        self.send_owed_record(index)?;
        if self.partners[index].lost.is_some() {
            return Err(Blocked::Partner);
        }
        if !self.partners[index].rejects.is_empty() {
            return self.send_header_only(index, SegmentFrame::Reject);
        }
        let outcomes = [
            self.send_from(index, |partner| &mut partner.pulls),
            self.send_from(index, |partner| &mut partner.requests),
            self.send_reply(index, regions),
        ];
        if outcomes.contains(&Ok(())) {
            return Ok(());
        }
        let partner = &self.partners[index];
        if partner.owes_ack
            || partner.credit.needs_update(&self.pool)
            || partner.advertised != self.throttle_for(index)
        {
            self.send_header_only(index, SegmentFrame::Ack)?;
        }
        Err(if outcomes.contains(&Err(Blocked::Ring)) { Blocked::Ring } else { Blocked::Partner })
    }

    #[inline]
    fn send_owed_record(&mut self, index: usize) -> Result<(), Blocked> {
        let Some(kind) = self.partners[index].owed_record else { return Ok(()) };
        let record = Record::with_partner(kind, self.partners[index].address, 0);
        self.check_room(record.total_len())?;
        self.rings.write(self.written, &record.to_bytes());
        self.written += record.total_len();
        self.partners[index].owed_record = None;
        Ok(())
    }

    /// Sends a segment of the first reply. Registered memory is lent to the reply only for that time.
    fn send_reply(
        &mut self,
        index: usize,
        regions: &impl Regions<H::Buffer>,
    ) -> Result<(), Blocked> {
        let partner = &mut self.partners[index];
        let reply = partner.replies.front_mut().ok_or(Blocked::Partner)?;
        let Payload::Registered(memory, len) = reply.payload else {
            return self.send_from(index, |partner| &mut partner.replies);
        };
        let Some(buffer) = regions.find(memory, len, Access { read: true, write: false }) else {
            partner.backlog -= reply.backlog();
            *reply = Request::new(SegmentFrame::ReplyError, Payload::none(), Then::FetchServed);
            partner.backlog += reply.backlog();
            return self.send_from(index, |partner| &mut partner.replies);
        };
        reply.payload = Payload::Buffer(buffer);
        let count = partner.replies.len();
        let outcome = self.send_from(index, |partner| &mut partner.replies);
        let replies = &mut self.partners[index].replies;
        if replies.len() == count
            && let Some(unfinished) = replies.front_mut()
        {
            unfinished.payload = Payload::Registered(memory, len);
        }
        outcome
    }

    /// Sends a segment of the first request in one of the partner's queues.
    fn send_from(&mut self, index: usize, queue: Queue<H>) -> Result<(), Blocked> {
        let partner = &mut self.partners[index];
        let mut request = queue(partner).pop_front().ok_or(Blocked::Partner)?;
        partner.backlog -= request.backlog();
        self.choose_protocol(index, &mut request);
        let outcome = self.send_segment(index, &mut request);
        if outcome == Ok(true) {
            self.on_sent(index, request);
        } else {
            self.partners[index].backlog += request.backlog();
            queue(&mut self.partners[index]).push_front(request);
        }
        outcome.map(drop)
    }

    /// Sends the request's next segment, and returns whether that was its last.
    #[inline]
    fn send_segment(&mut self, index: usize, request: &mut Request<H>) -> Result<bool, Blocked> {
        use SegmentFrame::{Announce, Message, More, Write};
        let (partner, unsent) = (&self.partners[index], request.unsent());
        let is_held_back = match (request.frame, &request.then) {
            (Message { .. } | Announce { .. }, _) => partner.throttle == Throttle::Paused,
            (_, Then::AwaitReply(Sink::Fetch(..))) => partner.fetches >= MAX_FETCHES,
            _ => false,
        };
        if is_held_back || partner.credit.available() < OVERHEAD + unsent.min(MIN_CHUNK) {
            return Err(Blocked::Partner);
        }
        let len = unsent.min(MAX_CHUNK).min(partner.credit.available() - OVERHEAD);
        self.check_room(OVERHEAD + len)?;
        let ack_now = len == unsent
            && !matches!(request.frame, Announce { .. })
            && matches!(request.then, Then::Done(_, DoneWhen::Delivered | DoneWhen::Matched));
        self.write_head(index, request.frame, (len, unsent - len), ack_now);
        let mut write = |bytes: &[u8]| {
            self.rings.write(self.written, bytes);
            self.written += bytes.len();
        };
        match &request.payload {
            Payload::Buffer(buffer) => buffer.read(request.sent, len, write),
            Payload::Bytes(bytes) => write(&bytes[request.sent..][..len]),
            Payload::Registered(..) => {}
        }
        request.sent += len;
        if matches!(request.frame, Message { .. } | Write { .. }) {
            request.frame = More;
        }
        Ok(len == unsent)
    }

    fn send_header_only(&mut self, index: usize, frame: SegmentFrame) -> Result<(), Blocked> {
        self.check_room(OVERHEAD).map(|()| self.write_head(index, frame, (0, 0), false))
    }

    #[inline]
    fn check_room(&self, len: usize) -> Result<(), Blocked> {
        let has_room = self.written + len <= self.rings.freed() + self.rings.capacity();
        if has_room { Ok(()) } else { Err(Blocked::Ring) }
    }

    /// Writes the headers of a segment that has `len` bytes of an operation, with `left` more to come.
    #[inline]
    fn write_head(
        &mut self,
        index: usize,
        frame: SegmentFrame,
        (len, left): (usize, usize),
        ack_now: bool,
    ) {
        let throttle = self.throttle_for(index);
        let partner = &mut self.partners[index];
        // The end of a refused operation is acknowledged only by its `Reject`.
        let ack = match frame {
            SegmentFrame::Reject => partner.rejects.pop_front(),
            _ => partner.rejects.front().map(|end| end - 1),
        };
        let ack = ack.unwrap_or(partner.credit.received);
        let segment = Segment {
            sequence: partner.credit.sent,
            ack,
            window: partner.credit.grant(&mut self.pool, ack),
            backlog: partner.backlog.saturating_add(left).try_into().unwrap_or(u32::MAX),
            throttle,
            ack_now,
            frame,
        };
        let mut head = [0; OVERHEAD];
        let mut writer = Writer::new(&mut head[Record::HEADER_LEN..]);
        segment.write(&mut writer);
        let record =
            Record::with_partner(RecordKind::Data, partner.address, writer.written() + len);
        head[..Record::HEADER_LEN].copy_from_slice(&record.to_bytes());
        self.rings.write(self.written, &head[..record.total_len() - len]);
        self.written += record.total_len() - len;
        partner.credit.sent += if frame.costs_credit() { record.total_len() as u64 } else { 0 };
        partner.owes_ack &= ack < partner.credit.received;
        partner.advertised = throttle;
    }

    /// Goes on with a request whose last segment has been sent.
    #[inline]
    fn on_sent(&mut self, index: usize, request: Request<H>) {
        let partner = &mut self.partners[index];
        if let SegmentFrame::Announce { id, .. } = request.frame {
            self.announced.insert((index, id), Request { frame: SegmentFrame::Reply, ..request });
            return;
        }
        match request.then {
            Then::Done(context, DoneWhen::Sent) if partner.is_accepted => {
                self.events.push_back(Event::Done(context, Ok(())))
            }
            Then::Done(context, DoneWhen::Sent) => partner.unacked.push_back((0, context)),
            Then::Done(context, _) => partner.unacked.push_back((partner.credit.sent, context)),
            Then::AwaitReply(sink) => {
                partner.fetches += usize::from(matches!(sink, Sink::Fetch(..)));
                partner.awaiting.push_back(sink);
            }
            Then::FetchServed => partner.fetches_served -= 1,
        }
    }
}
