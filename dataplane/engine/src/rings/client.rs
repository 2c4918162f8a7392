//! The memory of an application's channel or endpoint, and a record of its arrivals that other threads can read.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use rustix::thread::sched_getcpu;
use senic_ipc::{Doorbell, Half, Region, Ring};
use senic_transport::Instant;
use senic_wire::{Offset, PREFIX_LEN, Progress};

use crate::waker::Waker;

/// A channel's shared memory, with the arrival record that the owner worker writes and the
/// coscheduler reads.
pub(crate) struct ClientMemory {
    pub(crate) region: Region,
    /// The region's file, which a daemon keeps for the next one. An embedded engine has `None`.
    pub(crate) memfd: Option<Arc<OwnedFd>>,
    /// The offset up to which the receive ring has been filled. The control block has this too, but
    /// the application could change that copy.
    filled: AtomicU64,
    /// When `filled` last advanced, in nanoseconds of the engine's clock. Zero before any arrival.
    pub(crate) last_arrival: AtomicU64,
    /// The arrival trigger of the channel's process. Unset if the process is not coscheduled.
    pub(crate) trigger: OnceLock<Arc<ArrivalTrigger>>,
}

/// How an application that has data, or room, waits for the core that it shares with a worker.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CoreRequest {
    /// It has preempted the worker that woke it, and so has had its turn.
    Served,
    /// It has yielded the core to the worker.
    Yielded,
    /// It slept, and has not run since the worker woke it.
    Woken,
}

/// Wakes the coscheduler when data arrives on any channel of one process. The trigger fires only
/// once each time it is armed, so a flood of messages costs the coscheduler no more than a few
/// messages do. A missed arrival costs only a boost.
pub(crate) struct ArrivalTrigger {
    /// Set by the coscheduler, and cleared by the worker that fires the trigger.
    pub(crate) armed: AtomicBool,
    /// Wakes the coscheduler's thread.
    pub(crate) waker: Arc<Waker>,
}

impl ClientMemory {
    pub(crate) fn new(region: Region, memfd: Option<Arc<OwnedFd>>) -> Arc<Self> {
        let (filled, last_arrival, trigger) = Default::default();
        Arc::new(Self { region, memfd, filled, last_arrival, trigger })
    }

    /// Tells the application of progress, and wakes it if it waits for that. Returns how it waits for the
    /// calling worker's core, if it does.
    #[inline]
    pub(crate) fn publish(
        &self,
        now: Instant,
        progress: Progress,
        doorbell: &Doorbell,
    ) -> Option<CoreRequest> {
        let (control_block, hints) = (self.region.control_block(), self.region.hints());
        let needs_wake_up = control_block.publish(progress);
        self.on_filled(now, progress.filled);
        if !needs_wake_up {
            return hints.wants_core(&progress).then_some(CoreRequest::Yielded);
        }
        let before = control_block.application();
        if !hints.wake_futex() {
            doorbell.ring();
        }
        let has_run = control_block.application() != before;
        hints.worker_runs_on(sched_getcpu()).then_some(if has_run {
            CoreRequest::Served
        } else {
            CoreRequest::Woken
        })
    }

    /// Records an arrival and fires the trigger, if `filled` has changed.
    #[inline]
    fn on_filled(&self, now: Instant, filled: Offset) {
        if self.filled.load(Relaxed) != filled.0 {
            self.filled.store(filled.0, Relaxed);
            self.last_arrival.store(now.0, Relaxed);
            if let Some(ArrivalTrigger { armed, waker }) = self.trigger.get().map(Arc::as_ref)
                && armed.load(Relaxed)
                && armed.swap(false, Relaxed)
            {
                waker.wake();
            }
        }
    }

    /// Counts the messages, up to `limit`, that have begun to arrive and that the application has
    /// not begun to read.
    pub(crate) fn unread(&self, limit: usize) -> usize {
        let filled = self.filled.load(Relaxed);
        let has_prefix_arrived =
            |at: &u64| filled.checked_sub(*at).is_some_and(|ahead| ahead >= PREFIX_LEN as u64);
        let next = |&at: &u64| {
            let mut prefix = [0; PREFIX_LEN];
            self.region.read(Ring::Receive, Offset(at), &mut prefix);
            at.checked_add(PREFIX_LEN as u64 + u64::from(u32::from_be_bytes(prefix)))
                .filter(has_prefix_arrived)
        };
        let first =
            Some(self.region.hints().of(Half::Reader).next_message().0).filter(has_prefix_arrived);
        std::iter::successors(first, next).take(limit).count()
    }
}
