//! The memory of an application's channel, and a record of its arrivals that other threads can read.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use senic_ipc::{Half, Region, Ring};
use senic_transport::Instant;
use senic_wire::{Offset, PREFIX_LEN};

use crate::waker::Waker;

pub(crate) struct ClientMemory {
    pub(crate) region: Region,
    /// The worker's own copy, which the application cannot change.
    filled: AtomicU64,
    pub(crate) last_arrival: AtomicU64,
    pub(crate) trigger: OnceLock<Arc<ArrivalTrigger>>,
}

/// One process's. It wakes the coscheduler at the first arrival after each arming, so a flood of
/// messages costs that thread no more than a few. A missed one costs only a boost.
pub(crate) struct ArrivalTrigger {
    pub(crate) armed: AtomicBool,
    pub(crate) waker: Arc<Waker>,
}

impl ClientMemory {
    pub(super) fn new(region: Region) -> Arc<Self> {
        let (filled, last_arrival, trigger) = Default::default();
        Arc::new(Self { region, filled, last_arrival, trigger })
    }

    /// For the owner worker, after it has shown the application this much.
    #[inline]
    pub(super) fn on_filled(&self, now: Instant, filled: Offset) {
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

    /// Messages that have begun to arrive, and that the reader has not begun.
    pub(crate) fn unread(&self, most: usize) -> usize {
        let filled = self.filled.load(Relaxed);
        let has_come =
            |at: &u64| filled.checked_sub(*at).is_some_and(|ahead| ahead >= PREFIX_LEN as u64);
        let next = |&at: &u64| {
            let mut prefix = [0; PREFIX_LEN];
            self.region.read(Ring::Receive, Offset(at), &mut prefix);
            at.checked_add(PREFIX_LEN as u64 + u64::from(u32::from_be_bytes(prefix)))
                .filter(has_come)
        };
        let first = Some(self.region.hints().of(Half::Reader).next_message().0).filter(has_come);
        std::iter::successors(first, next).take(most).count()
    }
}
