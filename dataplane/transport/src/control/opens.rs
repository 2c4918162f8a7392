//! Opens channels to and from one peer, each exactly once however often a message is repeated.
//!
//! Each side numbers its open requests, and resends each until it is answered. A side tells the
//! peer its channel id only when the owner worker has the channel. So frames for an unknown channel
//! are always for a closed one, and can be acknowledged and ignored.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use senic_wire::limits::MAX_PENDING_OPENS;
use senic_wire::{ChannelId, Message, OpenChannel, OpenRequest, Refusal};

use crate::snapshot::OpensSnapshot;
use crate::time::Backoff;
use crate::{Instant, Route};

/// The wait before an open request is first resent. It doubles with each resend.
const INITIAL_RESEND_INTERVAL: Duration = Duration::from_millis(20);
const MAX_RESEND_INTERVAL: Duration = Duration::from_millis(500);

/// The answer to an open request: the accepting side's id for the channel, or why it refuses.
type Answer = Result<ChannelId, Refusal>;

/// The open requests between this node and one peer, in both directions.
#[derive(Default)]
pub(super) struct Opens {
    /// The sequence number of this node's next request.
    next_sequence: u64,
    /// This node's unanswered requests, by sequence number. None is ever abandoned, because the
    /// peer may have accepted it.
    outgoing: BTreeMap<u64, PendingOpen>,
    /// When each outgoing request is to be sent next, with its sequence number, earliest first.
    resends: BTreeSet<(Instant, u64)>,
    /// The peer has received the answers to all of its requests below this sequence number.
    peer_answered_below: u64,
    /// The peer's requests from `peer_answered_below` on, by sequence number. Each has this node's
    /// answer, or `None` while the answer may not be sent yet.
    incoming: BTreeMap<u64, Option<Answer>>,
    /// The channels whose owner workers have not confirmed yet that they have them.
    installing: HashMap<ChannelId, Installing>,
}

/// An open request from this node that has no answer yet.
struct PendingOpen {
    /// This node's id for the channel.
    channel: ChannelId,
    request: OpenRequest,
    resend: Backoff,
    /// How many times the request has been sent.
    attempts: usize,
}

/// What to send once a channel's owner has the channel.
enum Installing {
    /// This node's request with this sequence number.
    Outgoing(u64),
    /// The answer to the peer's request with this sequence number, by this route.
    Incoming(u64, Route),
}

/// What to do about an open request from the peer.
pub(super) enum OpenAction {
    /// The request is new: pass it to the engine.
    New,
    /// The request has been answered before: send this answer again.
    Repeat(Answer),
    /// The request's answer is not ready, or its sequence number is out of range.
    Ignore,
}

impl Opens {
    /// Every request of the peer's must have its answer, and every channel its owner.
    pub(super) fn snapshot(&self) -> OpensSnapshot {
        let request = |(&sequence, open): (_, &PendingOpen)| (sequence, open.channel, open.request);
        let answer = |(&sequence, &answer): (_, &Option<Answer>)| Some((sequence, answer?));
        OpensSnapshot {
            next_sequence: self.next_sequence,
            requests: self.outgoing.iter().map(request).collect(),
            peer_answered_below: self.peer_answered_below,
            answers: self.incoming.iter().filter_map(answer).collect(),
        }
    }

    /// Goes on from a snapshot, with all unanswered requests due at `now`.
    pub(super) fn restored(now: Instant, snapshot: OpensSnapshot) -> Self {
        let OpensSnapshot { next_sequence, requests, peer_answered_below, answers } = snapshot;
        let incoming =
            answers.into_iter().map(|(sequence, answer)| (sequence, Some(answer))).collect();
        let mut opens = Self { peer_answered_below, incoming, ..Self::default() };
        for (sequence, channel, request) in requests {
            opens.next_sequence = sequence;
            opens.add_request(channel, request);
            opens.on_installed(now, channel);
        }
        Self { next_sequence, ..opens }
    }

    /// All of this node's requests below this sequence number have been answered.
    fn answered_below(&self) -> u64 {
        self.outgoing.first_key_value().map_or(self.next_sequence, |(&oldest, _)| oldest)
    }

    /// Whether the peer would accept the sequence number of one more request.
    pub(super) fn has_room(&self) -> bool {
        self.next_sequence - self.answered_below() < MAX_PENDING_OPENS
    }

    /// Adds a request, which is first sent after [`on_installed`](Self::on_installed).
    pub(super) fn add_request(&mut self, channel: ChannelId, request: OpenRequest) {
        let resend = Backoff::new(Instant(0), INITIAL_RESEND_INTERVAL, MAX_RESEND_INTERVAL);
        self.outgoing
            .insert(self.next_sequence, PendingOpen { channel, request, resend, attempts: 0 });
        self.installing.insert(channel, Installing::Outgoing(self.next_sequence));
        self.next_sequence += 1;
    }

    /// Records that a channel's owner has it. If this node opens the channel, its request becomes
    /// due. If the peer does, this returns the answer to send, and the route for it.
    pub(super) fn on_installed(
        &mut self,
        now: Instant,
        channel: ChannelId,
    ) -> Option<(Route, Message)> {
        match self.installing.remove(&channel)? {
            Installing::Outgoing(sequence) => {
                self.outgoing.get_mut(&sequence)?.resend.at = now;
                self.resends.insert((now, sequence));
                None
            }
            Installing::Incoming(sequence, route) => {
                Some((route, self.record_answer(sequence, Ok(channel))))
            }
        }
    }

    pub(super) fn deadline(&self) -> Instant {
        self.resends.first().map_or(Instant::NEVER, |&(at, _)| at)
    }

    /// A request to send now, and how many times it has been sent before.
    pub(super) fn next_due(&mut self, now: Instant) -> Option<(OpenChannel, usize)> {
        let answered = self.answered_below();
        let (_, sequence) = (self.deadline() <= now).then(|| self.resends.pop_first())??;
        let pending = self.outgoing.get_mut(&sequence)?;
        pending.resend.fire(now);
        pending.attempts += 1;
        self.resends.insert((pending.resend.at, sequence));
        let PendingOpen { channel, request, attempts, .. } = *pending;
        Some((OpenChannel { sequence, answered, channel, request }, attempts - 1))
    }

    /// Takes the peer's answer to a request. Returns this node's channel, unless the request was
    /// answered before.
    pub(super) fn on_answer(&mut self, sequence: u64) -> Option<ChannelId> {
        let pending = self.outgoing.remove(&sequence)?;
        self.resends.remove(&(pending.resend.at, sequence));
        Some(pending.channel)
    }

    /// Takes a request from the peer, and forgets the answers that the peer says it has received.
    pub(super) fn on_open(&mut self, open: &OpenChannel) -> OpenAction {
        self.peer_answered_below = self.peer_answered_below.max(open.answered);
        self.incoming = self.incoming.split_off(&self.peer_answered_below);
        if !(self.peer_answered_below..self.peer_answered_below + MAX_PENDING_OPENS)
            .contains(&open.sequence)
        {
            return OpenAction::Ignore;
        }
        match self.incoming.get(&open.sequence) {
            Some(&Some(answer)) => OpenAction::Repeat(answer),
            Some(None) => OpenAction::Ignore,
            None => {
                self.incoming.insert(open.sequence, None);
                OpenAction::New
            }
        }
    }

    /// Accepts the peer's request. [`on_installed`](Self::on_installed) returns the answer later.
    pub(super) fn accept(&mut self, sequence: u64, channel: ChannelId, route: Route) {
        self.installing.insert(channel, Installing::Incoming(sequence, route));
    }

    /// Remembers the answer in case the request is repeated, and returns the message to send.
    pub(super) fn record_answer(&mut self, sequence: u64, answer: Answer) -> Message {
        self.incoming.entry(sequence).and_modify(|entry| *entry = Some(answer));
        Message::AnswerChannel { sequence, answer }
    }

    /// This node's channels whose requests will now never be answered.
    pub(super) fn into_unanswered(self) -> impl Iterator<Item = ChannelId> {
        self.outgoing.into_values().map(|pending| pending.channel)
    }
}
