//! What a worker does between two turns: poll again, yield its core, or sleep.

use std::time::Duration;

use senic_transport::Instant;

use crate::clock::Clock;

/// How often a worker yields, unless its last yield has let another thread bring it work.
const YIELD_EVERY: Duration = Duration::from_micros(20);

/// A yield that takes longer than this has let another thread run.
const EMPTY_YIELD: Duration = Duration::from_micros(3);

/// A yield that takes this long has met a thread that keeps the core. For [`CONTENDED_FOR`] the worker
/// then sleeps in place of spinning, and has a short slice: a packet can wake such a sleeper at once,
/// but not a thread that waits for its turn.
const SLOW_YIELD: Duration = Duration::from_micros(500);
const CONTENDED_FOR: Duration = Duration::from_millis(20);

pub(super) enum Step {
    Poll,
    Yield,
    /// The worker has been without work for this long.
    Sleep(Duration),
}

#[derive(Default)]
pub(super) struct IdlePolicy {
    /// How long to poll without work before sleeping.
    pub(super) spin: Duration,
    /// The thread is the worker's own, so its slice may be changed. An application's thread is not.
    pub(super) owns_thread: bool,
    /// The first of the latest turns that had no work.
    idle_since: Option<Instant>,
    yield_at: Instant,
    /// Another thread has run during the last yield.
    yield_was_taken: bool,
    contended_until: Instant,
    has_short_slice: bool,
}

impl IdlePolicy {
    /// Call it when a thread starts to run the worker.
    pub(super) fn restart(&mut self) {
        self.idle_since = None;
    }

    #[inline]
    pub(super) fn on_turn(&mut self, now: Instant, had_work: bool) {
        if std::mem::take(&mut self.yield_was_taken) && had_work {
            self.yield_at = now;
        }
        self.idle_since = self.idle_since.or(Some(now)).filter(|_| !had_work);
    }

    /// While the worker `expects_reply` from an application or the tunnel, it does not yield.
    #[inline]
    pub(super) fn next_step(&mut self, now: Instant, expects_reply: bool) -> Step {
        let is_contended = now < self.contended_until && self.spin != Duration::MAX;
        if self.owns_thread
            && is_contended != std::mem::replace(&mut self.has_short_slice, is_contended)
        {
            let _ = senic_host::set_short_slice(is_contended);
        }
        match self.idle_since.map(|since| now - since) {
            Some(idle) if is_contended || idle >= self.spin => Step::Sleep(idle),
            // The kernel's receive thread may be waiting for the core, with acknowledgements in hand.
            _ if !is_contended && !expects_reply && now >= self.yield_at => Step::Yield,
            _ => Step::Poll,
        }
    }

    pub(super) fn yield_core(&mut self, clock: Clock) {
        let before = clock.now();
        std::thread::yield_now();
        let after = clock.now();
        (self.yield_at, self.yield_was_taken) = (after + YIELD_EVERY, after - before > EMPTY_YIELD);
        if after - before > SLOW_YIELD {
            self.contended_until = after + CONTENDED_FOR;
        }
    }

    /// Yields to an application that has just been given data. That is no reason to yield again.
    pub(super) fn yield_to_application(&mut self, clock: Clock) {
        self.yield_core(clock);
        self.yield_was_taken = false;
    }

    pub(super) fn on_wake_up(&mut self, now: Instant) {
        self.yield_at = now + YIELD_EVERY;
    }
}
