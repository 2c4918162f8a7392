//! Turns an endpoint's events into entries in its completion queues, and into counts.

use rustc_hash::FxHashSet;
use senic_messaging::{Buffer, Cause, EndpointAddress, Event, MessageInfo, NodeId};
use slab::Slab;

use crate::abi::*;
use crate::address_vector::AddressVector;
use crate::completions::{Completion, CompletionQueue, Counter};
use crate::entry::{Memory, warn_user};
use crate::error::Failure;

/// The flags of the kinds of operation that can each have a counter.
pub(crate) const COUNTED: [u64; 4] = [FI_SEND, FI_RECV, FI_READ, FI_WRITE];

/// An operation that is under way: how to report its end.
#[derive(Clone, Copy)]
pub(crate) struct Pending {
    pub(crate) context: Context,
    /// The flags of its completion, which say what kind of operation it is.
    pub(crate) kind: u64,
    pub(crate) reports: Reports,
    /// It is a multi-receive.
    pub(crate) takes_many: bool,
    /// It is a receive that drops its message, and so is never truncated.
    pub(crate) discards: bool,
}

/// Which outcomes of an operation get an entry in the completion queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reports {
    Always,
    Failure,
    /// An injected message has no context, and MPI follows the context of every error entry. The
    /// loss of its partner fails the next operation with that partner instead.
    Never,
}

impl Pending {
    #[inline]
    pub(crate) fn new(context: Context, kind: u64, reports: Reports) -> Self {
        Self { context, kind, reports, takes_many: false, discards: false }
    }
}

/// The completion queue of one direction of an endpoint.
#[derive(Clone, Copy, Default)]
pub(crate) struct QueueBinding {
    pub(crate) queue: Option<usize>,
    /// Only an operation with `FI_COMPLETION` reports its success.
    pub(crate) is_selective: bool,
}

impl QueueBinding {
    #[inline]
    pub(crate) fn reports(self, flags: u64) -> Reports {
        if self.is_selective && flags & FI_COMPLETION == 0 {
            Reports::Failure
        } else {
            Reports::Always
        }
    }
}

/// The objects that an endpoint is bound to, by their keys.
pub(crate) struct Bindings {
    pub(crate) address: EndpointAddress,
    pub(crate) caps: u64,
    pub(crate) vector: Option<usize>,
    pub(crate) tx: QueueBinding,
    pub(crate) rx: QueueBinding,
    /// In the order of [`COUNTED`].
    pub(crate) counters: [Option<usize>; COUNTED.len()],
    /// The numbers of the other endpoints on this node with which tagged messages were exchanged.
    pub(crate) local_partners: FxHashSet<u64>,
}

impl Bindings {
    pub(crate) fn new(address: EndpointAddress, caps: u64) -> Self {
        Self {
            address,
            caps,
            vector: None,
            tx: QueueBinding::default(),
            rx: QueueBinding::default(),
            counters: Default::default(),
            local_partners: FxHashSet::default(),
        }
    }

    #[inline]
    pub(crate) fn on_tagged_message(&mut self, partner: EndpointAddress) {
        if partner.node == self.address.node && partner != self.address {
            self.local_partners.insert(partner.number);
        }
    }
}

/// The objects that endpoints can be bound to.
#[derive(Default)]
pub(crate) struct Bindable {
    pub(crate) vectors: Slab<AddressVector>,
    pub(crate) queues: Slab<CompletionQueue>,
    pub(crate) counters: Slab<Counter>,
    /// The losses that the user has been told of: each node, with the code of each cause.
    warned: FxHashSet<(Option<NodeId>, u8)>,
}

impl Bindable {
    #[inline]
    pub(crate) fn report(&mut self, bindings: &mut Bindings, event: Event<Pending, Memory>) {
        match event {
            Event::Done(pending, outcome) => {
                let failure = outcome.err().map(Failure::from);
                self.finish(
                    bindings,
                    pending,
                    Completion::new(pending.context, pending.kind, failure),
                );
            }
            Event::Received { context: pending, message, buffer, is_last } => {
                let mut completion = self.describe(bindings, pending, &message);
                if !pending.discards {
                    (completion.entry.buf, completion.entry.len) =
                        (buffer.address(), buffer.size());
                    completion.overflow = message.len.saturating_sub(buffer.size());
                    completion.failure = (completion.overflow > 0).then_some(Failure::Truncated);
                }
                if message.envelope.tag.is_some() {
                    bindings.on_tagged_message(message.source);
                }
                self.finish_receive(bindings, pending, completion, is_last);
            }
            Event::ReceiveFailed { context: pending, error, is_last } => {
                let completion = Completion::new(pending.context, pending.kind, Some(error.into()));
                self.finish_receive(bindings, pending, completion, is_last);
            }
            Event::Written { source, len, data } => {
                let mut completion =
                    Completion::new(0, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA, None);
                (completion.entry.len, completion.entry.data) = (len, data);
                completion.source = self.index_of(bindings, source);
                self.push(bindings.rx, completion);
            }
            Event::Lost(partner, cause) => self.warn_of_loss(partner, cause),
        }
    }

    /// The completion of a receive or a peek that has found `message`.
    #[inline]
    pub(crate) fn describe(
        &self,
        bindings: &Bindings,
        pending: Pending,
        MessageInfo { source, envelope, len }: &MessageInfo,
    ) -> Completion {
        let entry = fi_cq_tagged_entry {
            op_context: pending.context,
            flags: pending.kind | envelope.data.map_or(0, |_| FI_REMOTE_CQ_DATA),
            len: *len,
            buf: 0,
            data: envelope.data.unwrap_or(0),
            tag: envelope.tag.unwrap_or(0),
        };
        Completion { entry, source: self.index_of(bindings, *source), failure: None, overflow: 0 }
    }

    #[inline]
    fn index_of(&self, bindings: &Bindings, source: EndpointAddress) -> u64 {
        let vector = bindings.vector.filter(|_| bindings.caps & FI_SOURCE != 0);
        vector.map_or(FI_ADDR_UNSPEC, |vector| self.vectors[vector].index_of(source))
    }

    /// The release of a multi-receive's buffer is always reported.
    #[inline]
    fn finish_receive(
        &mut self,
        bindings: &Bindings,
        mut pending: Pending,
        mut completion: Completion,
        is_last: bool,
    ) {
        if pending.takes_many && is_last {
            completion.entry.flags |= FI_MULTI_RECV;
            pending.reports = Reports::Always;
        }
        self.finish(bindings, pending, completion);
    }

    #[inline]
    fn finish(&mut self, bindings: &Bindings, pending: Pending, completion: Completion) {
        let has_failed = completion.failure.is_some();
        let kind = COUNTED.iter().position(|kind| pending.kind & kind != 0);
        if let Some(counter) = kind.and_then(|kind| bindings.counters[kind]) {
            let Counter { successes, failures, .. } = &mut self.counters[counter];
            let count = if has_failed { failures } else { successes };
            *count = count.wrapping_add(1);
        }
        if pending.reports == Reports::Always || pending.reports == Reports::Failure && has_failed {
            self.push(
                if pending.kind & FI_RECV != 0 { bindings.rx } else { bindings.tx },
                completion,
            );
        }
    }

    #[inline]
    pub(crate) fn push(&mut self, binding: QueueBinding, completion: Completion) {
        if let Some(queue) = binding.queue {
            self.queues[queue].push(completion);
        }
    }

    /// Tells the user of a loss that an operator has to act on, once for each node and cause.
    #[cold]
    fn warn_of_loss(&mut self, partner: EndpointAddress, cause: Cause) {
        use Cause::*;
        let node = match cause {
            Closed | Died | NoEndpoint | Other => return,
            Denied | UnknownNode | NodeLost | TooOld | Exhausted | Misbehaved => Some(partner.node),
            Stopped => None,
        };
        if self.warned.insert((node, cause as u8)) {
            warn_user(&senic_messaging::Error::Lost(partner, cause).to_string());
        }
    }
}
