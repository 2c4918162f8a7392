//! Carries the engines' questions and answers between this node and one peer, in control packets.
//!
//! The asker fetches an answer in bursts of chunks, and asks again for those that are missing. So
//! only the asker has a timer for resending, and at most one burst of an answer is in flight.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use senic_wire::{AnswerChunk, Chunk, Message, Query};

use crate::time::Backoff;
use crate::{Instant, Route};

/// The wait before a query is first resent. It doubles with each resend.
const INITIAL_RESEND_INTERVAL: Duration = Duration::from_millis(20);
const MAX_RESEND_INTERVAL: Duration = Duration::from_millis(200);

/// How many questions may be under way in each direction.
const MAX_QUESTIONS: usize = 32;

/// How long an answer is kept after the peer's last query for it.
const ANSWER_LIFETIME: Duration = Duration::from_secs(2);

/// Identifies a question between two nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QuestionId(pub(super) u64);

/// A question for a peer, with the limits on its answer.
#[derive(Clone, Copy)]
pub struct Question {
    pub text: Chunk,
    pub max_answer_bytes: usize,
    pub deadline: Instant,
}

/// Why a question has no answer. In each message, "it" is the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoAnswer {
    #[error("it is not connected")]
    PeerDown,
    #[error("its release of senic is too old for that")]
    TooOld,
    #[error("too many questions to it are under way")]
    Busy,
    #[error("it does not answer")]
    TimedOut,
    #[error("it has declined")]
    Declined,
    #[error("the question or its answer is too long")]
    TooLong,
}

/// How a question of this node's has ended.
pub(super) type Outcome = (QuestionId, Result<Vec<u8>, NoAnswer>);

#[derive(Default)]
pub(super) struct Queries {
    outgoing: Vec<Outgoing>,
    /// The peer's questions, oldest first.
    incoming: VecDeque<Incoming>,
}

/// A question whose answer this node is fetching.
struct Outgoing {
    /// The query for the chunks that the current burst lacks.
    query: Query,
    max_answer_bytes: usize,
    deadline: Instant,
    /// Bytes in the whole answer; `None` until its first chunk has come.
    total: Option<usize>,
    /// The answer up to the end of the current burst, with zeroes for the missing chunks.
    answer: Vec<u8>,
    resend: Backoff,
    /// How often the query for the current burst has been sent.
    attempts: usize,
}

struct Incoming {
    /// The peer's latest query, and the route that it came by.
    query: (Query, Route),
    /// `None` until the engine has answered.
    answer: Option<Arc<[u8]>>,
    expires: Instant,
}

impl Queries {
    pub(super) fn ask(
        &mut self,
        now: Instant,
        QuestionId(id): QuestionId,
        Question { text, max_answer_bytes, deadline }: Question,
    ) -> Result<(), NoAnswer> {
        if self.outgoing.len() == MAX_QUESTIONS {
            return Err(NoAnswer::Busy);
        }
        self.outgoing.push(Outgoing {
            query: Query { id, first: 0, wanted: u16::MAX, question: text },
            max_answer_bytes,
            deadline,
            total: None,
            answer: Vec::new(),
            resend: resend_from(now),
            attempts: 0,
        });
        Ok(())
    }

    pub(super) fn deadline(&self) -> Instant {
        let outgoing = self.outgoing.iter().map(|asked| asked.resend.at.min(asked.deadline));
        let incoming = self.incoming.iter().map(|asked| asked.expires);
        outgoing.chain(incoming).min().unwrap_or(Instant::NEVER)
    }

    /// Forgets old answers, and returns this node's questions whose time is up.
    pub(super) fn expire(&mut self, now: Instant) -> impl Iterator<Item = Outcome> {
        self.incoming.retain(|asked| now < asked.expires);
        let expired = self.outgoing.extract_if(.., move |asked| asked.deadline <= now);
        expired.map(|asked| (QuestionId(asked.query.id), Err(NoAnswer::TimedOut)))
    }

    /// A query to send now, and how often it has been sent before.
    pub(super) fn next_due(&mut self, now: Instant) -> Option<(Query, usize)> {
        let asked = self.outgoing.iter_mut().find(|asked| asked.resend.at <= now)?;
        asked.resend.fire(now);
        asked.attempts += 1;
        Some((asked.query, asked.attempts - 1))
    }

    /// Takes a chunk from the peer. Returns the outcome of its question, if that is now known.
    pub(super) fn on_chunk(&mut self, now: Instant, chunk: &AnswerChunk) -> Option<Outcome> {
        let position = self.outgoing.iter().position(|asked| asked.query.id == chunk.id)?;
        let outcome = self.outgoing[position].on_chunk(now, chunk)?;
        let answer = self.outgoing.swap_remove(position).answer;
        Some((QuestionId(chunk.id), outcome.map(|()| answer)))
    }

    /// Takes a query from the peer. Returns whether its question is new, and must go to the engine.
    pub(super) fn on_query(&mut self, now: Instant, query: Query, route: Route) -> bool {
        let expires = now + ANSWER_LIFETIME;
        if let Some(asked) = self.incoming.iter_mut().find(|asked| asked.query.0.id == query.id) {
            (asked.query, asked.expires) = ((query, route), expires);
            return false;
        }
        if self.incoming.len() == MAX_QUESTIONS {
            self.incoming.pop_front();
        }
        // If the peer has part of an answer that this node has forgotten, a new one might not fit it.
        let is_new = (query.first, query.wanted) == (0, u16::MAX);
        let answer = (!is_new).then(Arc::default);
        self.incoming.push_back(Incoming { query: (query, route), answer, expires });
        is_new
    }

    pub(super) fn set_answer(&mut self, QuestionId(id): QuestionId, answer: Arc<[u8]>) {
        if let Some(asked) = self.incoming.iter_mut().find(|asked| asked.query.0.id == id) {
            asked.answer.get_or_insert(answer);
        }
    }

    /// The chunks that the peer's latest query asks for, each with the route to send it by.
    pub(super) fn wanted_chunks(&self, QuestionId(id): QuestionId) -> Vec<(Route, Message)> {
        let asked = self.incoming.iter().find(|asked| asked.query.0.id == id);
        let Some(Incoming { query: (query, route), answer: Some(answer), .. }) = asked else {
            return Vec::new();
        };
        let chunk = |bit: u32| {
            let index = query.first.checked_add(bit)?;
            let bytes = match answer.chunks(Chunk::MAX_LEN).nth(index as usize) {
                None if answer.is_empty() => &[],
                bytes => bytes?,
            };
            let (total, chunk) = (answer.len().try_into().ok()?, Chunk::new(bytes)?);
            Some((*route, Message::AnswerChunk(AnswerChunk { id, total, index, chunk })))
        };
        let wanted = (0..u16::BITS).filter(|bit| query.wanted >> bit & 1 != 0).filter_map(chunk);
        wanted.take(if answer.is_empty() { 1 } else { Query::BURST }).collect()
    }

    /// This node's questions, which will now never be answered.
    pub(super) fn into_unanswered(self) -> impl Iterator<Item = Outcome> {
        self.outgoing.into_iter().map(|asked| (QuestionId(asked.query.id), Err(NoAnswer::PeerDown)))
    }
}

impl Outgoing {
    /// Returns `None` while the answer is incomplete. A chunk that is not wanted, or does not fit the
    /// others, is ignored.
    fn on_chunk(&mut self, now: Instant, chunk: &AnswerChunk) -> Option<Result<(), NoAnswer>> {
        let (total, bytes) = (chunk.total as usize, chunk.chunk.bytes());
        if total == 0 || total > self.max_answer_bytes {
            return Some(Err(if total == 0 { NoAnswer::Declined } else { NoAnswer::TooLong }));
        }
        let bit = 1_u16.checked_shl(chunk.index.checked_sub(self.query.first)?)?;
        let start = chunk.index as usize * Chunk::MAX_LEN;
        if *self.total.get_or_insert(total) != total
            || self.query.wanted & bit == 0
            || bytes.len() != total.checked_sub(start)?.min(Chunk::MAX_LEN)
        {
            return None;
        }
        let first = self.query.first as usize;
        self.answer.resize(total.min((first + Query::BURST) * Chunk::MAX_LEN), 0);
        self.answer.get_mut(start..start + bytes.len())?.copy_from_slice(bytes);
        let chunks_in_burst = self.answer.len().div_ceil(Chunk::MAX_LEN) - first;
        self.query.wanted &= !bit & (u16::MAX >> (Query::BURST - chunks_in_burst));
        if self.query.wanted != 0 {
            self.resend = resend_from(now + INITIAL_RESEND_INTERVAL);
        } else if self.answer.len() == total {
            return Some(Ok(()));
        } else {
            (self.query.first, self.query.wanted) = ((first + Query::BURST) as u32, u16::MAX);
            (self.resend, self.attempts) = (resend_from(now), 0);
        }
        None
    }
}

fn resend_from(at: Instant) -> Backoff {
    Backoff::new(at, INITIAL_RESEND_INTERVAL, MAX_RESEND_INTERVAL)
}
