//! Lets a channel's two halves, the reader and the writer, sleep on the one doorbell that they
//! share.
//!
//! Only one half at a time blocks on the doorbell. The other waits on a condition variable, which
//! the first signals whenever it wakes, whichever half the doorbell rang for.

use std::sync::PoisonError;
use std::time::Duration;

use senic_wire::Offset;

use crate::sync::{Condvar, Mutex};
use crate::{ControlBlock, Half};

/// Coordinates the threads that wait for one channel's doorbell.
#[derive(Default)]
pub struct DoorbellWaiters {
    /// Whether a half is blocked on the doorbell.
    listening: Mutex<bool>,
    /// Signalled when the half that was blocked on the doorbell wakes.
    rung: Condvar,
}

impl DoorbellWaiters {
    /// Sleeps until the counter of `half` reaches `at`, a flag changes, the doorbell rings for the
    /// other half, or `timeout` passes. Does not sleep if `ready` returns true. `listen` must block
    /// on the doorbell, for `timeout` at most, and drain it.
    pub fn sleep(
        &self,
        control_block: &ControlBlock,
        (half, at): (Half, Offset),
        timeout: Option<Duration>,
        ready: impl FnOnce() -> bool,
        listen: impl FnOnce(),
    ) {
        let lock = || self.listening.lock().unwrap_or_else(PoisonError::into_inner);
        let mut listening = lock();
        // The request is made under the mutex. Otherwise the other half could consume the wake-up
        // that answers it, without this half noticing.
        control_block.request_wake(half, at);
        match (ready(), *listening, timeout) {
            (true, ..) => {}
            (false, true, Some(timeout)) => drop(self.rung.wait_timeout(listening, timeout)),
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

    /// Makes a wake request like [`sleep`](Self::sleep), for a half that polls a
    /// [`ReadinessFd`](crate::ReadinessFd) instead of sleeping here. `drain` must discard the
    /// doorbell's pending wake-ups without blocking. Clear the readiness fd before this call, and
    /// check the progress after it.
    pub fn arm(
        &self,
        control_block: &ControlBlock,
        (half, at): (Half, Offset),
        drain: impl FnOnce(),
    ) {
        let listening = self.listening.lock().unwrap_or_else(PoisonError::into_inner);
        // If the other half is blocked on the doorbell, the pending wake-ups must be left for it.
        if !*listening {
            drain();
        }
        control_block.request_wake(half, at);
    }
}
