//! How long a thread polls before it sleeps, on a machine where waking it may take longer than its
//! usual spin. This module has no I/O.
//!
//! Where a wake-up is that slow, the two ends of a ping-pong each fall asleep while the other is
//! being woken, and stay in that state. So after a wait that has ended soon after the usual spin, a
//! thread spins for twice as long as that wait took. The thread is then awake for the answer, and
//! the other end is awake for the next request.
//!
//! The extra spinning comes out of a budget, since messages may simply be that far apart.

use std::time::Duration;

/// A wait that takes longer than this is not due to slow wake-ups, and ends the extra spinning.
const LONGEST_SHORT_WAIT: Duration = Duration::from_millis(3);

/// The budget grows by one part in this many of the time that passes.
const BUDGET_DIVISOR: u32 = 5;

/// The most that the budget holds. Once it is spent, it is not used again until it is full, so that
/// it pays for enough waits in a row for all the threads on a message's way to be awake at once.
const FULL_BUDGET: Duration = Duration::from_millis(12);

/// One thread's extra spin time and its budget. The default has an empty budget.
#[derive(Clone, Copy, Default)]
pub struct AdaptiveSpin {
    /// The spin that would have covered the last slow wait; zero if that wait was too long.
    wanted: Duration,
    /// How much longer the thread may spin beyond its usual spins.
    budget: Duration,
    /// The budget has been full since it was last spent.
    is_budget_open: bool,
    /// When the last slow wait ended.
    updated_at: Duration,
}

impl AdaptiveSpin {
    /// How long to spin in the next wait, whose spin is normally `usual`.
    #[inline]
    pub fn limit(&self, usual: Duration) -> Duration {
        if self.is_budget_open { usual.max(self.wanted) } else { usual }
    }

    /// Records a wait that has ended at `now`, which may count from any fixed time. Waits that end
    /// within the `usual` spin need not be recorded.
    #[inline]
    pub fn on_wait_end(&mut self, now: Duration, waited: Duration, usual: Duration) {
        if waited <= usual {
            return;
        }
        let spent = waited.min(self.limit(usual)) - usual;
        let earned = now.saturating_sub(self.updated_at) / BUDGET_DIVISOR;
        self.budget = (self.budget + earned).saturating_sub(spent).min(FULL_BUDGET);
        self.is_budget_open =
            self.budget == FULL_BUDGET || self.is_budget_open && !self.budget.is_zero();
        self.wanted = if waited <= LONGEST_SHORT_WAIT { 2 * waited } else { Duration::ZERO };
        self.updated_at = now;
    }

    /// Records that the last wait ended by a timeout, so that a longer spin would not have helped.
    pub fn on_timeout(&mut self) {
        self.wanted = Duration::ZERO;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const USUAL: Duration = Duration::from_micros(200);
    /// How long a thread that is awake takes to pass a message on.
    const HOP: Duration = Duration::from_micros(4);

    /// A ping-pong between two applications, by way of two workers, each on a core of its own.
    #[derive(Default)]
    struct PingPong {
        now: Duration,
        /// Each thread's policy, and when its wait began.
        threads: [(AdaptiveSpin, Duration); 4],
        /// How long the threads have spun in all, beyond their usual spins.
        extra_spin: Duration,
    }

    impl PingPong {
        /// Runs for a second, with a `pause` before each request. Returns the median round trip.
        fn run(&mut self, wake_up: Duration, pause: Duration) -> Duration {
            let (end, mut round_trips) = (self.now + Duration::from_secs(1), Vec::new());
            while self.now < end {
                self.now += pause;
                let start = self.now;
                self.threads[0].1 = start;
                for thread in [1, 2, 3, 2, 1, 0] {
                    let (spin, since) = &mut self.threads[thread];
                    let limit = spin.limit(USUAL);
                    self.extra_spin += (self.now - *since).min(limit).saturating_sub(USUAL);
                    self.now += if self.now - *since > limit { wake_up } else { Duration::ZERO };
                    spin.on_wait_end(self.now, self.now - *since, USUAL);
                    self.now += HOP;
                    *since = self.now;
                }
                round_trips.push(self.now - start);
            }
            round_trips.sort_unstable();
            round_trips[round_trips.len() / 2]
        }
    }

    #[test]
    fn a_ping_pong_leaves_the_slow_state_however_it_got_there() {
        for wake_up in [110, 275, 450].map(Duration::from_micros) {
            for pause in [300, 1000, 2500, 20_000].map(Duration::from_micros) {
                let mut ping_pong = PingPong::default();
                ping_pong.run(wake_up, pause);
                assert_eq!(
                    ping_pong.run(wake_up, Duration::ZERO),
                    6 * HOP,
                    "{wake_up:?} {pause:?}"
                );
            }
        }
    }

    #[test]
    fn spaced_messages_cost_no_more_than_the_budget_and_rare_ones_nothing() {
        let extra_spin = |pause| {
            let mut ping_pong = PingPong::default();
            ping_pong.run(Duration::from_micros(30), Duration::from_micros(pause));
            ping_pong.extra_spin
        };
        assert!(extra_spin(1000) <= 4 * Duration::from_secs(1) / BUDGET_DIVISOR);
        assert_eq!(extra_spin(5000), Duration::ZERO);
    }
}
