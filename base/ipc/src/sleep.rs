//! Lets a channel's two halves sleep on its one bell.
//!
//! Only one of them listens to the bell. The other waits for that one to wake, which it does at
//! every ring, whoever the ring was meant for.

use std::sync::PoisonError;
use std::time::Duration;

use crate::sync::{Condvar, Mutex};

#[derive(Default)]
pub struct Sleepers {
    listening: Mutex<bool>,
    rung: Condvar,
}

impl Sleepers {
    /// Sleeps until the next ring at most, unless `ready` already. Ask for the ring first.
    /// `listen` sleeps on the bell and silences it; it and the other half both keep to `limit`.
    pub fn sleep(
        &self,
        limit: Option<Duration>,
        ready: impl FnOnce() -> bool,
        listen: impl FnOnce(),
    ) {
        let lock = || self.listening.lock().unwrap_or_else(PoisonError::into_inner);
        let mut listening = lock();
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
    }
}
