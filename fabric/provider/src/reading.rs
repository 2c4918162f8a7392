//! Reading completion queues and counters, which is also what progresses the endpoints.

use std::time::Duration;

use crate::completions::{Completion, Counter};
use crate::error::{Errno, Result};
use crate::objects::{Objects, lock};
use crate::progress::now;
use crate::waiting::{after_empty_poll, block_until};

/// Takes each entry that is read: its position, the bytes in an entry, and the completion.
pub(crate) trait Sink: FnMut(usize, usize, &Completion) {}
impl<F: FnMut(usize, usize, &Completion)> Sink for F {}

/// `fi_cq_read`: returns how many of `count` entries `sink` has got.
#[inline]
pub(crate) fn read_queue(key: usize, count: usize, sink: impl Sink) -> Result<usize> {
    let mut objects = lock();
    objects.progress_bound(|objects| &objects.bindable.queues[key].endpoints);
    if objects.bindable.queues[key].is_empty() {
        objects = after_empty_poll(objects, |objects| &mut objects.bindable.queues[key].poller);
    }
    objects.take_entries(key, count, sink)
}

/// `fi_cq_sread`: like [`read_queue`], but waits for an entry, a signal or the timeout.
pub(crate) fn wait_for_queue(
    key: usize,
    count: usize,
    timeout: Option<Duration>,
    sink: impl Sink,
) -> Result<usize> {
    let mut objects = lock();
    objects.bindable.queues[key].blocked_readers += 1;
    let (mut objects, _) = block_until(objects, timeout, |objects| {
        let queue = &objects.bindable.queues[key];
        (queue.is_signalled || !queue.is_empty()).then_some(())
    });
    let queue = &mut objects.bindable.queues[key];
    queue.blocked_readers -= 1;
    queue.is_signalled &= queue.blocked_readers > 0 || !queue.is_empty();
    objects.take_entries(key, count, sink)
}

/// `fi_cq_signal`: ends the blocking reads of a queue, or the next if there is none.
pub(crate) fn signal_queue(key: usize) {
    let mut objects = lock();
    objects.bindable.queues[key].is_signalled = true;
    objects.on_activity();
}

impl Objects {
    /// An error entry is no activity: a program that probes in a loop gets one on every turn.
    #[inline]
    fn take_entries(&mut self, key: usize, count: usize, mut sink: impl Sink) -> Result<usize> {
        let queue = &mut self.bindable.queues[key];
        let size = queue.entry_size;
        let taken = queue.read(count, |position, completion| sink(position, size, completion))?;
        self.waits.pacer.on_activity(now);
        Ok(taken)
    }
}

/// `fi_cntr_read`. A read that finds the same count as the last is an empty poll.
pub(crate) fn read_counter(key: usize) -> u64 {
    let mut objects = lock();
    objects.progress_bound(|objects| &objects.bindable.counters[key].endpoints);
    let counter = &objects.bindable.counters[key];
    if counter.successes == counter.last_read {
        objects = after_empty_poll(objects, |objects| &mut objects.bindable.counters[key].poller);
    }
    let counter = &mut objects.bindable.counters[key];
    counter.last_read = counter.successes;
    counter.successes
}

/// `fi_cntr_readerr`.
pub(crate) fn read_counter_failures(key: usize) -> u64 {
    let mut objects = lock();
    objects.progress_bound(|objects| &objects.bindable.counters[key].endpoints);
    objects.bindable.counters[key].failures
}

/// `fi_cntr_wait`: waits until the count reaches `threshold`. Fails with `FI_EAVAIL` when the count
/// of failures changes.
pub(crate) fn wait_for_counter(
    key: usize,
    threshold: u64,
    timeout: Option<Duration>,
) -> Result<()> {
    let objects = lock();
    let failures_before = objects.bindable.counters[key].failures;
    let (_objects, outcome) = block_until(objects, timeout, |objects| {
        let Some(counter) = objects.bindable.counters.get(key) else {
            return Some(Err(Errno::INVAL));
        };
        let has_failed = (counter.failures != failures_before).then_some(Err(Errno::AVAIL));
        (counter.successes >= threshold).then_some(Ok(())).or(has_failed)
    });
    outcome.unwrap_or(Err(Errno::TIMEDOUT))
}

/// Changes a counter on the application's behalf.
pub(crate) fn change_counter(key: usize, change: impl FnOnce(&mut Counter)) {
    let mut objects = lock();
    change(&mut objects.bindable.counters[key]);
    objects.on_activity();
}
