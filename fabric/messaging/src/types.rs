//! The arguments of an endpoint's operations, and their outcomes.

use senic_wire::{Cause, EndpointAddress, Envelope};

/// When a send counts as done. None is done before the daemon has found the partner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DoneWhen {
    /// The daemon has all of the message, and delivers it even if this process ends.
    #[default]
    Sent,
    /// The partner's endpoint has taken all of the message from its ring.
    Delivered,
    /// A receive has matched the message, and has all that it takes of it.
    Matched,
}

/// How a message is sent.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendOptions {
    pub done_when: DoneWhen,
    /// The buffer, of at most [`MAX_INJECT`](crate::MAX_INJECT) bytes, is free again when the call
    /// returns. The call fails with [`Busy`] unless the daemon can have the message at once. Such a
    /// message is never announced, so `Matched` counts as `Delivered`.
    pub inject: bool,
}

/// Which messages a receive takes.
#[derive(Clone, Copy, Debug)]
pub struct Filter {
    /// `None` takes messages from any partner.
    pub source: Option<EndpointAddress>,
    /// `None` takes the untagged messages.
    pub tag: Option<TagFilter>,
}

/// Takes the tags that are equal to `tag` in all bits but those of `ignore`.
#[derive(Clone, Copy, Debug)]
pub struct TagFilter {
    pub tag: u64,
    pub ignore: u64,
}

impl Filter {
    #[inline]
    pub(crate) fn matches(&self, message: &MessageInfo) -> bool {
        let has_tag = match (self.tag, message.envelope.tag) {
            (Some(TagFilter { tag, ignore }), Some(theirs)) => (tag ^ theirs) & !ignore == 0,
            (ours, theirs) => ours.is_none() && theirs.is_none(),
        };
        has_tag && self.source.is_none_or(|source| source == message.source)
    }
}

/// A message that has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MessageInfo {
    pub source: EndpointAddress,
    pub envelope: Envelope,
    /// Bytes in the message as it was sent.
    pub len: usize,
}

/// The operation was not started. It can be after more progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Busy;

/// Why an operation has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("endpoint {0} is out of reach: {1}")]
    Lost(EndpointAddress, Cause),
    #[error("the target has not registered that memory, under that key, for that access")]
    Refused,
    #[error("the receive was cancelled")]
    Cancelled,
    #[error("the operation's arguments do not fit together, or pass a limit")]
    Invalid,
}

/// Something that the caller has to report. `C` is an operation's context, and `B` a buffer.
#[derive(Debug)]
pub enum Event<C, B> {
    /// A send, a write, a read or an atomic operation has ended.
    Done(C, Result<(), Error>),
    /// A receive has a message.
    Received {
        context: C,
        message: MessageInfo,
        /// The part of the posted buffer that holds the message. If it is shorter than the message,
        /// the message was truncated.
        buffer: B,
        /// The endpoint has finished with the posted buffer. Only a multi-receive has events without
        /// this.
        is_last: bool,
    },
    /// A receive has ended without its message.
    ReceiveFailed { context: C, error: Error, is_last: bool },
    /// A partner has written `len` bytes to registered memory, and has asked to have `data` reported.
    Written { source: EndpointAddress, len: usize, data: u64 },
    /// A partner has been lost. This comes once, before the errors of the operations that needed it.
    Lost(EndpointAddress, Cause),
}
