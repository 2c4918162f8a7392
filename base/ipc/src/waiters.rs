//! Lets a channel's two halves sleep on its one doorbell.
//!
//! Only one of them listens to the doorbell. The other waits for that one to wake, which it does at
//! every ring, whoever the ring was meant for.

use std::sync::PoisonError;
use std::time::Duration;

use senic_wire::Offset;

use crate::sync::{Condvar, Mutex};
use crate::{ControlBlock, Half};

#[derive(Default)]
pub struct DoorbellWaiters {
    listening: Mutex<bool>,
    rung: Condvar,
}

impl DoorbellWaiters {
    /// Sleeps until `half` reaches `at`, a flag changes or the doorbell rings for the other half,
    /// unless `ready` already. `listen` sleeps on the doorbell and silences it, and keeps to `limit`.
    pub fn sleep(
        &self,
        control_block: &ControlBlock,
        (half, at): (Half, Offset),
        limit: Option<Duration>,
        ready: impl FnOnce() -> bool,
        listen: impl FnOnce(),
    ) {
        let lock = || self.listening.lock().unwrap_or_else(PoisonError::into_inner);
        let mut listening = lock();
        // Under the lock, or the other half could take the ring that ends this request unnoticed.
        control_block.wake_me(half, at);
        match (ready(), *listening, limit) {
            (true, ..) => {}
            (false, true, Some(limit)) => drop(self.rung.wait_timeout(listening, limit)),
            (false, true, None) => drop(self.rung.wait(listening)),
            (false, false, _) => {
                *listening = true;
                drop(listening);
                listen();
                *lock() = false;
                self.rung.notify_all();
            }
        }
        control_block.cancel_wake(half);
    }

    /// For a half that does not sleep here, but watches a [`ReadinessFd`](crate::ReadinessFd): asks for the
    /// doorbell as [`sleep`](Self::sleep) does. `drain` reads the rings so far, without waiting.
    /// Clear the latch before this, and look at the progress after it.
    pub fn arm(
        &self,
        control_block: &ControlBlock,
        (half, at): (Half, Offset),
        drain: impl FnOnce(),
    ) {
        let listening = self.listening.lock().unwrap_or_else(PoisonError::into_inner);
        // Those are the listener's to find.
        if !*listening {
            drain();
        }
        control_block.wake_me(half, at);
    }
}
