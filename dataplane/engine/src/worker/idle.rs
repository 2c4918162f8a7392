//! What a worker does between two turns: poll again, yield its core, or sleep.

use std::time::Duration;

use senic_ipc::AdaptiveSpin;
use senic_transport::Instant;

use crate::clock::Clock;
use crate::rings::CoreRequest;

/// How long an idle worker normally polls unless `spin` is configured. This covers a request and its
/// reply within a rack, and costs an idle node no noticeable CPU time.
const USUAL_SPIN: Duration = Duration::from_micros(200);

/// A worker polls for longer than usual only within this time after a channel was active, and so not
/// for the keepalives of an idle node.
const TRAFFIC_IS_RECENT_FOR: Duration = Duration::from_millis(6);

/// How often a worker yields, unless its last yield has let another thread bring it work.
const YIELD_EVERY: Duration = Duration::from_micros(20);

/// How often a worker that has work yields, while its yields find no other thread.
const BUSY_YIELD_EVERY: Duration = Duration::from_micros(150);

/// A yield that takes longer than this has let another thread run.
const EMPTY_YIELD: Duration = Duration::from_micros(3);

/// A yield that takes this long has met a thread that keeps the core, or a hypervisor has taken the
/// core away. If such yields take up a third of the time, the core is contended. For
/// [`CONTENDED_FOR`] the worker then sleeps in place of spinning, and has a short slice: a packet can
/// wake such a sleeper at once, but not a thread that waits for its turn.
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
    /// The configured time to poll without work before sleeping. `None` adapts it.
    pub(super) spin: Option<Duration>,
    adaptive: AdaptiveSpin,
    /// When one of the worker's channels was last active.
    traffic_at: Instant,
    /// The thread is the worker's own, so its slice may be changed. An application's thread is not.
    pub(super) owns_thread: bool,
    /// The first of the latest turns that had no work.
    idle_since: Option<Instant>,
    yield_at: Instant,
    /// Another thread has run during the last yield.
    yield_was_taken: bool,
    last_yield_was_empty: bool,
    /// A yield has not let an application run that the worker had woken. Only sleeping will.
    owes_core: bool,
    /// When the last slow yield ended.
    slow_yield_at: Instant,
    contended_until: Instant,
    has_short_slice: bool,
}

impl IdlePolicy {
    /// Call it when a thread starts to run the worker.
    pub(super) fn restart(&mut self) {
        self.idle_since = None;
    }

    #[inline]
    pub(super) fn on_turn(&mut self, now: Instant, had_work: bool, traffic_at: Instant) {
        if std::mem::take(&mut self.yield_was_taken) && had_work {
            self.yield_at = now;
        }
        if let Some(since) = self.idle_since.filter(|&since| had_work && self.adapts(since)) {
            self.adaptive.on_wait_end(now - Instant(0), now - since, USUAL_SPIN);
        }
        self.traffic_at = traffic_at;
        self.idle_since = self.idle_since.or(Some(now)).filter(|_| !had_work);
    }

    /// Whether a wait that began at `since` may spin for longer than usual.
    #[inline]
    fn adapts(&self, since: Instant) -> bool {
        self.spin.is_none() && since < self.traffic_at + TRAFFIC_IS_RECENT_FOR
    }

    /// How long to spin in a wait that began at `since`.
    #[inline]
    fn spin_limit(&self, since: Instant) -> Duration {
        match self.adapts(since) {
            true => self.adaptive.limit(USUAL_SPIN),
            false => self.spin.unwrap_or(USUAL_SPIN),
        }
    }

    /// While the worker `expects_reply` from an application or the tunnel, it does not yield.
    #[inline]
    pub(super) fn next_step(&mut self, now: Instant, expects_reply: bool) -> Step {
        let is_contended = now < self.contended_until && self.spin != Some(Duration::MAX);
        if self.owns_thread
            && is_contended != std::mem::replace(&mut self.has_short_slice, is_contended)
        {
            let _ = senic_host::set_short_slice(is_contended);
        }
        match self.idle_since {
            Some(since)
                if is_contended || self.owes_core || now - since >= self.spin_limit(since) =>
            {
                self.owes_core = false;
                Step::Sleep(now - since)
            }
            None if self.last_yield_was_empty && now < self.yield_at + BUSY_YIELD_EVERY => {
                Step::Poll
            }
            // The kernel's receive thread may be waiting for the core, with acknowledgements in hand.
            _ if !is_contended && !expects_reply && now >= self.yield_at => Step::Yield,
            _ => Step::Poll,
        }
    }

    pub(super) fn yield_core(&mut self, clock: Clock) {
        let before = clock.now();
        std::thread::yield_now();
        self.on_yield(before, clock.now());
    }

    fn on_yield(&mut self, before: Instant, after: Instant) {
        (self.yield_at, self.yield_was_taken) = (after + YIELD_EVERY, after - before > EMPTY_YIELD);
        self.last_yield_was_empty = !self.yield_was_taken;
        if after - before > SLOW_YIELD {
            let had_core_for = before - self.slow_yield_at.max(self.contended_until);
            if had_core_for < 2 * (after - before) {
                self.contended_until = after + CONTENDED_FOR;
            }
            self.slow_yield_at = after;
        }
    }

    /// Yields to an application that has just been given data. That is no reason to yield again.
    ///
    /// A yield does nothing for a process of another session or cgroup, which the kernel schedules as
    /// another group.
    pub(super) fn yield_to_application(&mut self, clock: Clock, request: CoreRequest) {
        if request == CoreRequest::Served {
            return;
        }
        self.yield_core(clock);
        self.owes_core = request == CoreRequest::Woken
            && self.last_yield_was_empty
            && self.spin != Some(Duration::MAX);
        self.yield_was_taken = false;
    }

    pub(super) fn on_wake_up(&mut self, now: Instant) {
        self.yield_at = now + YIELD_EVERY;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(micros: u64) -> Instant {
        Instant(1_000_000_000 + 1000 * micros)
    }

    /// Whether a worker that has just become idle at this time goes to sleep at once.
    fn sleeps_at_once(policy: &mut IdlePolicy, now: Instant) -> bool {
        policy.restart();
        policy.on_turn(now, false, now);
        matches!(policy.next_step(now, false), Step::Sleep(_))
    }

    #[test]
    fn a_core_is_contended_beside_a_busy_thread_and_not_when_it_is_briefly_taken_away() {
        for (period, is_contended) in [(1020, true), (4000, false), (10_000, false)] {
            let mut policy = IdlePolicy::default();
            (0..3).for_each(|turn| policy.on_yield(at(turn * period), at(turn * period + 1000)));
            assert_eq!(sleeps_at_once(&mut policy, at(3 * period)), is_contended, "{period}");
        }
    }

    #[test]
    fn a_slow_wake_up_lengthens_the_spin_only_after_traffic_and_unless_it_is_configured() {
        for (spin, traffic_at, expected) in
            [(None, at(0), 1100), (None, Instant(0), 200), (Some(USUAL_SPIN), at(0), 200)]
        {
            let mut policy = IdlePolicy { spin, ..IdlePolicy::default() };
            for (micros, had_work) in [(0, true), (0, false), (550, true)] {
                policy.on_turn(at(micros), had_work, traffic_at);
            }
            assert_eq!(policy.spin_limit(at(550)), Duration::from_micros(expected));
        }
    }
}
