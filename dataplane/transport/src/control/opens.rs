//! Opens channels to and from one peer, each exactly once however often a message is repeated.
//!
//! A side tells the peer its channel id only when the owner worker has the channel. So frames for
//! an unknown channel are always for a closed one, and can be acknowledged and ignored.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use senic_wire::limits::MAX_PENDING_OPENS;
use senic_wire::{ChannelId, Message, OpenChannel, OpenRequest, Refusal};

use crate::time::Backoff;
use crate::{Instant, Route};

const FIRST_RESEND: Duration = Duration::from_millis(20);
const SLOWEST_RESEND: Duration = Duration::from_millis(500);

type Answer = Result<ChannelId, Refusal>;

#[derive(Default)]
pub(super) struct Opens {
    next_sequence: u64,
    /// Ours that have no answer. None is ever abandoned: the peer may have accepted it.
    asked: BTreeMap<u64, Asked>,
    resends: BTreeSet<(Instant, u64)>,
    /// The peer has our answers to all of its opens below this.
    settled: u64,
    /// Its opens from there on, with our answers once they may be sent.
    heard: BTreeMap<u64, Option<Answer>>,
    installing: HashMap<ChannelId, Installing>,
}

struct Asked {
    channel: ChannelId,
    request: OpenRequest,
    resend: Backoff,
    attempts: usize,
}

enum Installing {
    Ours(u64),
    Theirs(u64, Route),
}

/// What to do about the peer's open.
pub(super) enum Verdict {
    New,
    Repeat(Message),
    Ignore,
}

impl Opens {
    fn answered(&self) -> u64 {
        self.asked.first_key_value().map_or(self.next_sequence, |(&oldest, _)| oldest)
    }

    pub(super) fn has_room(&self) -> bool {
        self.next_sequence - self.answered() < MAX_PENDING_OPENS
    }

    pub(super) fn ask(&mut self, channel: ChannelId, request: OpenRequest) {
        let resend = Backoff::new(Instant(0), FIRST_RESEND, SLOWEST_RESEND);
        self.asked.insert(self.next_sequence, Asked { channel, request, resend, attempts: 0 });
        self.installing.insert(channel, Installing::Ours(self.next_sequence));
        self.next_sequence += 1;
    }

    /// Returns an answer that can be sent now.
    pub(super) fn on_installed(
        &mut self,
        now: Instant,
        channel: ChannelId,
    ) -> Option<(Route, Message)> {
        match self.installing.remove(&channel)? {
            Installing::Ours(sequence) => {
                self.asked.get_mut(&sequence)?.resend.at = now;
                self.resends.insert((now, sequence));
                None
            }
            Installing::Theirs(sequence, route) => {
                Some((route, self.answer(sequence, Ok(channel))))
            }
        }
    }

    pub(super) fn deadline(&self) -> Instant {
        self.resends.first().map_or(Instant::NEVER, |&(at, _)| at)
    }

    /// An open to send now, and a number to choose its route by, which differs each time.
    pub(super) fn next_due(&mut self, now: Instant) -> Option<(Message, usize)> {
        let answered = self.answered();
        let (_, sequence) = (self.deadline() <= now).then(|| self.resends.pop_first())??;
        let asked = self.asked.get_mut(&sequence)?;
        asked.resend.fire(now);
        asked.attempts += 1;
        self.resends.insert((asked.resend.at, sequence));
        let Asked { channel, request, attempts, .. } = *asked;
        let open = OpenChannel { sequence, answered, channel, request };
        Some((Message::OpenChannel(open), sequence as usize + attempts - 1))
    }

    /// Returns our channel, if this is the first answer for it.
    pub(super) fn on_answer(&mut self, sequence: u64) -> Option<ChannelId> {
        let asked = self.asked.remove(&sequence)?;
        self.resends.remove(&(asked.resend.at, sequence));
        Some(asked.channel)
    }

    pub(super) fn on_open(&mut self, open: &OpenChannel) -> Verdict {
        self.settled = self.settled.max(open.answered);
        self.heard = self.heard.split_off(&self.settled);
        if !(self.settled..self.settled + MAX_PENDING_OPENS).contains(&open.sequence) {
            return Verdict::Ignore;
        }
        match self.heard.get(&open.sequence) {
            Some(&Some(answer)) => {
                Verdict::Repeat(Message::AnswerChannel { sequence: open.sequence, answer })
            }
            Some(None) => Verdict::Ignore,
            None => {
                self.heard.insert(open.sequence, None);
                Verdict::New
            }
        }
    }

    /// The answer follows from [`on_installed`](Self::on_installed).
    pub(super) fn accept(&mut self, sequence: u64, channel: ChannelId, route: Route) {
        self.installing.insert(channel, Installing::Theirs(sequence, route));
    }

    pub(super) fn answer(&mut self, sequence: u64, answer: Answer) -> Message {
        self.heard.entry(sequence).and_modify(|heard| *heard = Some(answer));
        Message::AnswerChannel { sequence, answer }
    }

    /// The channels that will never get an answer.
    pub(super) fn into_unanswered(self) -> impl Iterator<Item = ChannelId> {
        self.asked.into_values().map(|asked| asked.channel)
    }
}
