//! Lets a channel's two halves sleep on its one bell.
//!
//! Only one of them listens to the bell. The other waits for that one to wake, which it does at
//! every ring, whoever the ring was meant for.

use std::sync::PoisonError;
use std::time::Duration;

use senic_wire::Offset;

use crate::sync::{Condvar, Mutex};
use crate::{Board, Half};

#[derive(Default)]
pub struct Sleepers {
    listening: Mutex<bool>,
    rung: Condvar,
}

impl Sleepers {
    /// Sleeps until `half` reaches `at`, a flag changes or the bell rings for the other half,
    /// unless `ready` already. `listen` sleeps on the bell and silences it, and keeps to `limit`.
    pub fn sleep(
        &self,
        board: &Board,
        (half, at): (Half, Offset),
        limit: Option<Duration>,
        ready: impl FnOnce() -> bool,
        listen: impl FnOnce(),
    ) {
        let lock = || self.listening.lock().unwrap_or_else(PoisonError::into_inner);
        let mut listening = lock();
        // Under the lock, or the other half could take the ring that ends this request unnoticed.
        board.wake_me(half, at);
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
        board.cancel_wake(half);
    }

    /// For a half that does not sleep here, but watches a [`Latch`](crate::Latch): asks for the
    /// bell as [`sleep`](Self::sleep) does. `silence` reads the rings so far, without waiting.
    /// Clear the latch before this, and look at the progress after it.
    pub fn arm(&self, board: &Board, (half, at): (Half, Offset), silence: impl FnOnce()) {
        let listening = self.listening.lock().unwrap_or_else(PoisonError::into_inner);
        // Those are the listener's to find.
        if !*listening {
            silence();
        }
        board.wake_me(half, at);
    }
}
