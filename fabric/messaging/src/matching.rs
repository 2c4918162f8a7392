//! The receives that wait for messages, and the unexpected messages that wait for receives. Both are
//! matched oldest first.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::{Buffer, Error, Event, Filter, Host, MessageInfo};

/// A receive that waits for a message.
pub(crate) struct Posted<H: Host> {
    pub(crate) filter: Filter,
    pub(crate) buffer: H::Buffer,
    pub(crate) context: H::Context,
    /// `Some` for a multi-receive.
    pub(crate) shared: Option<SharedBuffer>,
}

/// How a multi-receive has given out its buffer.
pub(crate) struct SharedBuffer {
    min_free: usize,
    used: usize,
    /// The posted receive and each unfinished message hold one reference. Messages can finish out of
    /// order, and the event of the last holder releases the buffer.
    holders: Arc<()>,
}

impl SharedBuffer {
    pub(crate) fn new(min_free: usize) -> Self {
        Self { min_free, used: 0, holders: Arc::new(()) }
    }
}

/// A receive that has matched a message, and waits for its body.
pub(crate) struct Receive<H: Host> {
    message: MessageInfo,
    /// As much of the posted buffer as the message fills.
    pub(crate) buffer: H::Buffer,
    context: H::Context,
    holders: Option<Arc<()>>,
}

/// A message that no receive has taken.
pub(crate) struct Unexpected {
    pub(crate) message: MessageInfo,
    /// The index of the partner that sent it.
    pub(crate) partner: usize,
    pub(crate) body: Body,
}

pub(crate) enum Body {
    Here(Vec<u8>),
    /// The body waits at the sender, under this id.
    Announced(u64),
}

impl Unexpected {
    /// Bytes of memory that the message takes.
    pub(crate) fn cost(&self) -> usize {
        2 * size_of::<Self>() + if let Body::Here(bytes) = &self.body { bytes.len() } else { 0 }
    }
}

impl<H: Host> Posted<H> {
    /// Gives the message its part of the buffer. Returns the receive too, if it stays posted.
    #[inline]
    pub(crate) fn take(mut self, message: MessageInfo) -> (Receive<H>, Option<Self>) {
        let at = self.shared.as_ref().map_or(0, |shared| shared.used);
        let free = self.buffer.size() - at;
        let len = message.len.min(free);
        let buffer = self.buffer.part(at, len);
        match &mut self.shared {
            Some(shared) if free - len >= shared.min_free.max(1) => {
                shared.used += len;
                let (context, holders) = (self.context.clone(), Some(shared.holders.clone()));
                (Receive { message, buffer, context, holders }, Some(self))
            }
            _ => {
                let holders = self.shared.map(|shared| shared.holders);
                (Receive { message, buffer, context: self.context, holders }, None)
            }
        }
    }

    pub(crate) fn fail(self, error: Error) -> Event<H::Context, H::Buffer> {
        let is_last = is_last_holder(self.shared.map(|shared| shared.holders));
        Event::ReceiveFailed { context: self.context, error, is_last }
    }
}

impl<H: Host> Receive<H> {
    #[inline]
    pub(crate) fn finish(self, result: Result<(), Error>) -> Event<H::Context, H::Buffer> {
        let Self { message, buffer, context, holders } = self;
        let is_last = is_last_holder(holders);
        match result {
            Ok(()) => Event::Received { context, message, buffer, is_last },
            Err(error) => Event::ReceiveFailed { context, error, is_last },
        }
    }
}

#[inline]
fn is_last_holder(holders: Option<Arc<()>>) -> bool {
    holders.is_none_or(|holders| Arc::into_inner(holders).is_some())
}

/// In each pair of queues, the first is for untagged messages and the second for tagged ones.
pub(crate) struct Matching<H: Host> {
    posted: [VecDeque<Posted<H>>; 2],
    unexpected: [VecDeque<Unexpected>; 2],
    /// The messages that the application has claimed, by its key.
    pub(crate) claimed: FxHashMap<u64, Unexpected>,
}

impl<H: Host> Matching<H> {
    pub(crate) fn new() -> Self {
        let (posted, unexpected, claimed) = Default::default();
        Self { posted, unexpected, claimed }
    }

    #[inline]
    pub(crate) fn post(&mut self, posted: Posted<H>) {
        self.posted[usize::from(posted.filter.tag.is_some())].push_back(posted);
    }

    /// Matches a message with the oldest receive that takes it.
    #[inline]
    pub(crate) fn match_message(&mut self, message: MessageInfo) -> Option<Receive<H>> {
        let queue = &mut self.posted[usize::from(message.envelope.tag.is_some())];
        let index = queue.iter().position(|posted| posted.filter.matches(&message))?;
        let (receive, rest) = queue.remove(index)?.take(message);
        rest.into_iter().for_each(|rest| queue.insert(index, rest));
        Some(receive)
    }

    /// Removes the first posted receive that `is_wanted`.
    pub(crate) fn take_posted(
        &mut self,
        is_wanted: impl Fn(&Posted<H>) -> bool,
    ) -> Option<Posted<H>> {
        self.posted.iter_mut().find_map(|queue| queue.remove(queue.iter().position(&is_wanted)?))
    }

    /// Removes all posted receives whose filters `are_wanted`.
    pub(crate) fn take_all_posted(
        &mut self,
        are_wanted: impl Fn(&Filter) -> bool,
    ) -> Vec<Posted<H>> {
        let mut taken = Vec::new();
        for queue in &mut self.posted {
            for posted in std::mem::take(queue) {
                if are_wanted(&posted.filter) {
                    taken.push(posted)
                } else {
                    queue.push_back(posted)
                }
            }
        }
        taken
    }

    pub(crate) fn add_unexpected(&mut self, unexpected: Unexpected) {
        self.unexpected[usize::from(unexpected.message.envelope.tag.is_some())]
            .push_back(unexpected);
    }

    pub(crate) fn peek(&self, filter: &Filter) -> Option<MessageInfo> {
        let queue = &self.unexpected[usize::from(filter.tag.is_some())];
        queue.iter().map(|unexpected| unexpected.message).find(|message| filter.matches(message))
    }

    /// Removes the oldest unexpected message that passes the filter.
    #[inline]
    pub(crate) fn take_unexpected(&mut self, filter: &Filter) -> Option<Unexpected> {
        let queue = &mut self.unexpected[usize::from(filter.tag.is_some())];
        queue.remove(queue.iter().position(|unexpected| filter.matches(&unexpected.message))?)
    }
}
