//! What an endpoint keeps for each partner.
//!
//! The queues are linked lists, because an empty one holds no memory, however long it has been. A
//! partner with nothing under way therefore costs only its [`Partner`].

use std::collections::LinkedList;

use senic_wire::{
    Cause, EndpointAddress, Record, RecordKind, RemoteMemory, Segment, SegmentFrame, Throttle,
};

use crate::credit::Credit;
use crate::matching::Receive;
use crate::{Buffer, DoneWhen, Host, MessageInfo};

/// The most reads and fetching atomic operations that may wait for one partner's replies. This bounds
/// the replies that a target has to queue.
pub(crate) const MAX_FETCHES: usize = 256;

/// The most bytes that a record adds to the bytes of an operation.
pub(crate) const OVERHEAD: usize = Record::HEADER_LEN + Segment::MAX_HEAD_LEN;

pub(crate) struct Partner<H: Host> {
    pub(crate) address: EndpointAddress,
    /// The daemon has found the partner.
    pub(crate) is_accepted: bool,
    pub(crate) lost: Option<Cause>,
    /// An `Open` or a `Close` that waits for room in the ring.
    pub(crate) owed_record: Option<RecordKind>,
    /// The partner is in the endpoint's queue of those that may have something to send.
    pub(crate) is_active: bool,
    pub(crate) credit: Credit,

    /// The application's operations, in order. Only the first can be partly sent.
    pub(crate) requests: LinkedList<Request<H>>,
    /// The pulls of announced messages, which go before everything else.
    pub(crate) pulls: LinkedList<Request<H>>,
    /// The replies to the partner, in the order of its requests. They take turns with `requests`, so
    /// that a long body delays no later message.
    pub(crate) replies: LinkedList<Request<H>>,
    /// The sum of [`Request::backlog`] over those three queues.
    pub(crate) backlog: usize,
    /// The end positions of the partner's operations that were refused, until it has been told.
    pub(crate) rejects: LinkedList<u64>,
    /// The partner waits for an acknowledgement.
    pub(crate) owes_ack: bool,
    /// Which messages the partner takes.
    pub(crate) throttle: Throttle,

    /// The operations that are done when the partner acknowledges this position. Zero stands for the
    /// daemon's `Accept`.
    pub(crate) unacked: LinkedList<(u64, H::Context)>,
    /// Where the partner's replies go, oldest first.
    pub(crate) awaiting: LinkedList<Sink<H>>,
    /// How many bytes of the oldest reply have arrived.
    pub(crate) reply_at: usize,
    /// How many of `awaiting` are not pulls.
    pub(crate) fetches: usize,

    /// The partner's message or write that has partly arrived.
    pub(crate) incoming: Option<Incoming<H>>,
    /// How many of `replies` are not for pulls.
    pub(crate) fetches_served: usize,
    /// Bytes of memory in the partner's unexpected messages.
    pub(crate) unexpected: usize,
    /// The throttle that the partner was last told.
    pub(crate) advertised: Throttle,
}

/// Something to send, in one segment or several.
pub(crate) struct Request<H: Host> {
    /// The frame of the next segment.
    pub(crate) frame: SegmentFrame,
    pub(crate) payload: Payload<H>,
    /// How many bytes of the payload have been sent.
    pub(crate) sent: usize,
    pub(crate) then: Then<H>,
}

pub(crate) enum Payload<H: Host> {
    Buffer(H::Buffer),
    Bytes(Vec<u8>),
    /// This many bytes of registered memory, which is looked up anew for each segment.
    Registered(RemoteMemory, usize),
}

/// What follows when all of a request has been sent.
pub(crate) enum Then<H: Host> {
    Done(H::Context, DoneWhen),
    AwaitReply(Sink<H>),
    /// The request was the reply to a read or an atomic operation.
    FetchServed,
}

/// Where a reply goes.
pub(crate) enum Sink<H: Host> {
    Receive(Receive<H>),
    Fetch(H::Buffer, H::Context),
}

/// A message or a write of `len` bytes, of which `at` have arrived.
pub(crate) struct Incoming<H: Host> {
    pub(crate) destination: Destination<H>,
    pub(crate) len: usize,
    pub(crate) at: usize,
}

pub(crate) enum Destination<H: Host> {
    Receive(Receive<H>),
    /// No receive took the message when it began to arrive.
    Heap(MessageInfo, Vec<u8>),
    /// Registered memory, and the data to report when the write is whole.
    Registered(RemoteMemory, Option<u64>),
    /// The write is refused, and the rest of its bytes are dropped.
    Refused,
}

impl<H: Host> Partner<H> {
    /// A partner that the daemon has yet to be asked for.
    pub(crate) fn new(address: EndpointAddress) -> Self {
        Self {
            address,
            is_accepted: false,
            lost: None,
            owed_record: Some(RecordKind::Open { uid: 0 }),
            is_active: false,
            credit: Credit::new(),
            requests: LinkedList::new(),
            pulls: LinkedList::new(),
            replies: LinkedList::new(),
            backlog: 0,
            rejects: LinkedList::new(),
            owes_ack: false,
            throttle: Throttle::Open,
            unacked: LinkedList::new(),
            awaiting: LinkedList::new(),
            reply_at: 0,
            fetches: 0,
            incoming: None,
            fetches_served: 0,
            unexpected: 0,
            advertised: Throttle::Open,
        }
    }

    /// How many of the application's operations with this partner are under way. Announced
    /// messages do not count, since they may wait for as long as the partner likes.
    #[inline]
    pub(crate) fn pending(&self) -> usize {
        self.requests.len() + self.unacked.len() + self.fetches
    }
}

impl<H: Host> Request<H> {
    #[inline]
    pub(crate) fn new(frame: SegmentFrame, payload: Payload<H>, then: Then<H>) -> Self {
        Self { frame, payload, sent: 0, then }
    }

    /// How many bytes of the payload this request has yet to send.
    #[inline]
    pub(crate) fn unsent(&self) -> usize {
        match (&self.frame, &self.payload) {
            (SegmentFrame::Announce { .. } | SegmentFrame::ReplyError, _) => 0,
            (_, Payload::Buffer(buffer)) => buffer.size() - self.sent,
            (_, Payload::Bytes(bytes)) => bytes.len() - self.sent,
            (_, Payload::Registered(_, len)) => len - self.sent,
        }
    }

    /// About how much credit the rest of the request takes. No window is larger than the cap, which
    /// keeps a sum from overflowing.
    #[inline]
    pub(crate) fn backlog(&self) -> usize {
        OVERHEAD + self.unsent().min(u32::MAX as usize)
    }
}

impl<H: Host> Payload<H> {
    pub(crate) fn none() -> Self {
        Self::Bytes(Vec::new())
    }
}

impl<H: Host> Sink<H> {
    pub(crate) fn buffer(&self) -> &H::Buffer {
        match self {
            Self::Receive(receive) => &receive.buffer,
            Self::Fetch(buffer, _) => buffer,
        }
    }
}
