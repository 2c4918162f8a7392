//! Completion queues and counters: where an application learns that its operations have ended.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::offset_of;

use crate::abi::*;
use crate::error::{Errno, Failure, Result};
use crate::pacing::Poller;

/// An operation that has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Completion {
    pub(crate) entry: fi_cq_tagged_entry,
    /// The sender's index in the address vector, or `FI_ADDR_NOTAVAIL`.
    pub(crate) source: u64,
    pub(crate) failure: Option<Failure>,
    /// How many bytes of a truncated message were dropped.
    pub(crate) overflow: usize,
}

impl Completion {
    #[inline]
    pub(crate) fn new(op_context: Context, flags: u64, failure: Option<Failure>) -> Self {
        let entry = fi_cq_tagged_entry { op_context, flags, ..Default::default() };
        Self { entry, source: FI_ADDR_UNSPEC, failure, overflow: 0 }
    }
}

/// Holds successes and failures in the order in which they happened. It grows, and never overruns.
pub(crate) struct CompletionQueue {
    pub(crate) domain: usize,
    /// The endpoints that a read progresses.
    pub(crate) endpoints: Vec<usize>,
    pub(crate) poller: Poller,
    /// Bytes in an entry of the queue's format.
    pub(crate) entry_size: usize,
    /// How many threads are in `fi_cq_sread`.
    pub(crate) blocked_readers: usize,
    /// `fi_cq_signal` was called, and not all blocked readers have returned since.
    pub(crate) is_signalled: bool,
    completions: VecDeque<Completion>,
}

impl CompletionQueue {
    pub(crate) fn new(domain: usize, format: c_int) -> Result<Self> {
        let entry_size = match format {
            FI_CQ_FORMAT_CONTEXT => offset_of!(fi_cq_tagged_entry, flags),
            FI_CQ_FORMAT_MSG => offset_of!(fi_cq_tagged_entry, buf),
            FI_CQ_FORMAT_DATA => offset_of!(fi_cq_tagged_entry, tag),
            FI_CQ_FORMAT_TAGGED => size_of::<fi_cq_tagged_entry>(),
            _ => return Err(Errno::INVAL),
        };
        Ok(Self {
            domain,
            endpoints: Vec::new(),
            poller: Poller::default(),
            entry_size,
            blocked_readers: 0,
            is_signalled: false,
            completions: VecDeque::new(),
        })
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.completions.is_empty()
    }

    #[inline]
    pub(crate) fn push(&mut self, completion: Completion) {
        self.completions.push_back(completion);
    }

    /// Takes up to `count` successes that no failure precedes, and returns how many. `each` gets
    /// each with its position.
    #[inline]
    pub(crate) fn read(
        &mut self,
        count: usize,
        mut each: impl FnMut(usize, &Completion),
    ) -> Result<usize> {
        Errno::AVAIL.unless(self.completions.front().ok_or(Errno::AGAIN)?.failure.is_none())?;
        let mut taken = 0;
        while taken < count
            && let Some(completion) = self.completions.pop_front_if(|next| next.failure.is_none())
        {
            each(taken, &completion);
            taken += 1;
        }
        Ok(taken)
    }

    /// Takes the oldest failure.
    pub(crate) fn read_failure(&mut self) -> Option<(Completion, Failure)> {
        let index = self.completions.iter().position(|completion| completion.failure.is_some())?;
        self.completions
            .remove(index)
            .and_then(|completion| Some((completion, completion.failure?)))
    }
}

/// Counts the operations that have succeeded, and those that have failed.
#[derive(Default)]
pub(crate) struct Counter {
    pub(crate) domain: usize,
    /// The endpoints that a read progresses.
    pub(crate) endpoints: Vec<usize>,
    pub(crate) poller: Poller,
    pub(crate) successes: u64,
    pub(crate) failures: u64,
    /// `successes` as the application last read it.
    pub(crate) last_read: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_read_in_its_turn() {
        let mut queue = CompletionQueue::new(0, FI_CQ_FORMAT_CONTEXT).unwrap();
        for (context, failure) in [(1, None), (2, None), (3, Some(Failure::Cancelled)), (4, None)] {
            queue.push(Completion::new(context, FI_RECV, failure));
        }
        let mut seen = Vec::new();
        let mut read = |queue: &mut CompletionQueue, count| {
            queue.read(count, |_, completion| seen.push(completion.entry.op_context))
        };
        let reads = [0, 1, 9, 9].map(|count| read(&mut queue, count));
        assert_eq!(reads, [Ok(0), Ok(1), Ok(1), Err(Errno::AVAIL)]);
        assert_eq!(queue.read_failure().unwrap().0.entry.op_context, 3);
        assert_eq!([9, 9].map(|count| read(&mut queue, count)), [Ok(1), Err(Errno::AGAIN)]);
        assert_eq!(seen, [1, 2, 4]);
    }
}
