//! One channel's memory, as the coscheduler and the channel's home worker share it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use senic_ipc::{Half, Region, Ring};
use senic_transport::Instant;
use senic_wire::{Offset, PREFIX_LEN};

use crate::crew::Alarm;

pub(crate) struct Mailbox {
    pub(crate) region: Region,
    /// The worker's own copy, which the application cannot change.
    filled: AtomicU64,
    pub(super) last_arrival: AtomicU64,
    pub(super) tripwire: OnceLock<Arc<Tripwire>>,
}

/// One process's. It wakes the coscheduler at the first arrival after each arming, so a flood of
/// messages costs that thread no more than a few. A missed one costs only a boost.
pub(super) struct Tripwire {
    pub(super) armed: AtomicBool,
    pub(super) alarm: Arc<Alarm>,
}

impl Mailbox {
    pub(crate) fn new(region: Region) -> Arc<Self> {
        let (filled, last_arrival, tripwire) = Default::default();
        Arc::new(Self { region, filled, last_arrival, tripwire })
    }

    /// For the home worker, after it has shown the application this much.
    #[inline]
    pub(crate) fn on_filled(&self, now: Instant, filled: Offset) {
        if self.filled.load(Relaxed) != filled.0 {
            self.filled.store(filled.0, Relaxed);
            self.last_arrival.store(now.0, Relaxed);
            if let Some(Tripwire { armed, alarm }) = self.tripwire.get().map(Arc::as_ref)
                && armed.load(Relaxed)
                && armed.swap(false, Relaxed)
            {
                alarm.sound();
            }
        }
    }

    /// Messages that have begun to arrive, and that the reader has not begun.
    pub(super) fn unread(&self, most: usize) -> usize {
        let filled = self.filled.load(Relaxed);
        let has_come =
            |at: &u64| filled.checked_sub(*at).is_some_and(|ahead| ahead >= PREFIX_LEN as u64);
        let next = |&at: &u64| {
            let mut prefix = [0; PREFIX_LEN];
            self.region.read(Ring::Receive, Offset(at), &mut prefix);
            at.checked_add(PREFIX_LEN as u64 + u64::from(u32::from_be_bytes(prefix)))
                .filter(has_come)
        };
        let first = Some(self.region.notes().of(Half::Reader).next_message().0).filter(has_come);
        std::iter::successors(first, next).take(most).count()
    }
}
