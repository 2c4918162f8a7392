//! Sets of threads, as bits in a word.

use senic_wire::WorkerId;

/// The threads that a worker has queued work for, and that must be woken if they sleep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wakeups {
    pub control: bool,
    /// Bit n stands for worker n.
    workers: u64,
}

impl Wakeups {
    pub fn workers(self) -> impl Iterator<Item = WorkerId> {
        members(self.workers).map(WorkerId)
    }

    pub(crate) fn add(&mut self, worker: WorkerId) {
        self.workers |= 1 << worker.0;
    }
}

/// The positions of the bits that are set, lowest first.
#[inline]
pub(crate) fn members(mut set: u64) -> impl Iterator<Item = usize> + Clone {
    std::iter::from_fn(move || {
        let lowest = set.trailing_zeros() as usize;
        set &= set.checked_sub(1)?;
        Some(lowest)
    })
}
