//! Decides whether a thread that has found nothing to do spins, yields its core or sleeps. This
//! module has no I/O, and times may count from any fixed moment.
//!
//! MPI has no blocking wait: it polls in a loop. So a wait here is a run of empty polls that follow
//! each other closely, and each poll takes one [`Step`] of it before it returns. A program that
//! computes between its polls is not waiting.

use std::time::Duration;

use senic_ipc::{AdaptiveSpin, WaitPolicy};

/// The longest time between two polls of one wait. A turn of MPI's progress loop takes a tenth of
/// it.
const MAX_GAP: Duration = Duration::from_micros(2);
/// Like [`MAX_GAP`], after the thread has given up its core, which leaves the caches cold.
const MAX_COLD_GAP: Duration = Duration::from_micros(20);

/// The longest that a wait keeps yielding its core to a worker before it sleeps. Each time that the
/// worker yields the core back with nothing ready costs the worker two context switches.
const MAX_YIELD_TIME: Duration = Duration::from_micros(200);

/// A yield that takes longer than this shows that another busy thread shares the core. Only a
/// sleeping thread gets the core back from such a thread in time.
const SLOW_YIELD: Duration = Duration::from_millis(1);
/// How many waits sleep at once, without yielding, after a slow yield or a futile one.
const SLEEPS_AFTER_BAD_YIELD: u32 = 64;

/// A yield that returns sooner than this has let no other thread run. The scheduler does that while
/// it owes the caller time, above all when the worker is in another control group or session. Only
/// a sleep then hands the core over.
const EMPTY_YIELD: Duration = Duration::from_micros(2);

/// A poll that sleeps before the spin time is over may be one of a few that a program makes between
/// computations. Such mistakes may cost one part in this many of the time.
const MISTAKE_DIVISOR: u32 = 100;
/// How much time without mistakes is saved up for later ones.
const MISTAKE_MEMORY: Duration = Duration::from_millis(100);

/// The longest sleep of a poll. The program may be waiting for something that does not ring the
/// doorbell, such as its launcher.
pub(crate) const MAX_POLL_SLEEP: Duration = Duration::from_millis(1);
/// The longest sleep of a poll in the midst of traffic. It lies beyond the kernel's next tick, so no timer
/// has to be programmed.
pub(crate) const MAX_TRAFFIC_SLEEP: Duration = Duration::from_millis(5);
/// A program is in the midst of traffic when the daemon has ended this many of its sleeps, and no wait has
/// lasted [`MAX_TRAFFIC_SLEEP`] in between.
const TRAFFIC_WAKE_UPS: u32 = 8;

/// To see what does not ring the doorbell, a thread that polls stays awake for one part in this many of its time.
const AWAKE_DIVISOR: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Spin,
    Yield,
    Sleep,
}

/// Why a thread waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Caller {
    /// It is in a blocking call.
    Blocks,
    /// It polls, and most likely waits for an endpoint.
    Polls,
    /// It polls, and may well be waiting for another thread, or for memory that MPI itself shares.
    /// It must not sleep.
    PollsOtherSources,
}

/// Remembers in which wait a queue or a counter was last polled.
#[derive(Clone, Copy, Default)]
pub(crate) struct Poller(u64);

/// The state of a process's waits.
#[derive(Default)]
pub(crate) struct Pacer {
    wait: Option<Wait>,
    /// The number of the last wait. The first is 1.
    wait_number: u64,
    /// How many more waits skip yielding and sleep at once, because of a slow or futile yield.
    sleeps_left: u32,
    /// How many sleeps the daemon has ended since the last long wait.
    wake_ups: u32,
    /// Before this time, a poll sleeps only when the spin time is over.
    early_sleeps_from: Duration,
    adaptive: AdaptiveSpin,
}

struct Wait {
    began: Duration,
    /// When the last poll returned.
    returned: Duration,
    /// How soon after that the next poll must come.
    max_gap: Duration,
    /// Once the wait has slept, the time before which it does not sleep again.
    awake_until: Option<Duration>,
    /// The last yield let no other thread run.
    was_yield_empty: bool,
    /// If the wait has slept before its spin time was over, and may be no real wait: for how long.
    early_sleep: Option<Duration>,
    /// The policy's spin time, if [`AdaptiveSpin`] may lengthen it.
    usual_spin: Option<Duration>,
}

impl Pacer {
    /// Ends the wait, because something has arrived or the program has started an operation. It
    /// reads `clock` only if the wait has slept early.
    #[inline]
    pub(crate) fn on_activity(&mut self, clock: impl FnOnce() -> Duration) {
        if self.wait.as_ref().is_some_and(|wait| wait.early_sleep.is_some()) {
            self.end_abandoned_wait(clock());
        }
        if let Some(Wait { began, returned, usual_spin: Some(usual), .. }) = self.wait.take() {
            self.adaptive.on_wait_end(returned, returned - began, usual);
        }
    }

    /// Ends the wait, because a blocking call begins one of its own.
    pub(crate) fn on_blocking_call(&mut self) {
        self.wait = None;
    }

    /// Records an empty poll. If the program is waiting, returns the time since its last poll. It
    /// is not waiting before it polls the same thing twice: it may have several queues, and the
    /// next may have an entry.
    #[inline]
    pub(crate) fn on_empty_poll(&mut self, now: Duration, poller: &mut Poller) -> Option<Duration> {
        self.end_abandoned_wait(now);
        let gap = self.on_turn(now);
        (std::mem::replace(&mut poller.0, self.wait_number) == self.wait_number).then_some(gap)
    }

    /// Ends a wait in which the program has stopped polling. If that wait slept early, the sleep was a
    /// mistake.
    #[inline]
    fn end_abandoned_wait(&mut self, now: Duration) {
        let ended = self.wait.take_if(|wait| now > wait.returned + wait.max_gap);
        if let Some(lost) = ended.and_then(|wait| wait.early_sleep) {
            let paid_until = self.early_sleeps_from.max(now.saturating_sub(MISTAKE_MEMORY));
            self.early_sleeps_from = paid_until + lost * MISTAKE_DIVISOR;
        }
    }

    /// Records one turn of a wait, and returns the time since the last.
    #[inline]
    pub(crate) fn on_turn(&mut self, now: Duration) -> Duration {
        let wait = self.wait.get_or_insert_with(|| {
            self.wait_number += 1;
            Wait {
                began: now,
                returned: now,
                max_gap: MAX_GAP,
                awake_until: None,
                was_yield_empty: false,
                early_sleep: None,
                usual_spin: None,
            }
        });
        wait.max_gap = MAX_GAP;
        now.saturating_sub(std::mem::replace(&mut wait.returned, now.max(wait.began)))
    }

    /// What to do in the turn that was last recorded.
    pub(crate) fn step(
        &mut self,
        policy: WaitPolicy,
        is_on_worker_core: bool,
        caller: Caller,
    ) -> Step {
        let Some(wait) = &mut self.wait else { return Step::Spin };
        let takes_turns = policy.yields && is_on_worker_core;
        let stay_awake = if takes_turns { Step::Yield } else { Step::Spin };
        let Some(usual) = policy.spin else { return stay_awake };
        wait.usual_spin = policy.adapts.then_some(usual);
        let limit = if policy.adapts { self.adaptive.limit(usual) } else { usual };
        let limit = if takes_turns { limit.min(MAX_YIELD_TIME) } else { limit };
        let is_early = wait.returned - wait.began < limit;
        let may_sleep_early = match caller {
            Caller::Blocks => true,
            Caller::Polls => wait.returned >= self.early_sleeps_from,
            Caller::PollsOtherSources => false,
        };
        let do_yields_fail = takes_turns && (self.sleeps_left > 0 || wait.was_yield_empty);
        // A program that polls on for as long as it has to stay awake is really waiting.
        wait.early_sleep.take_if(|_| wait.awake_until.is_some_and(|until| wait.returned >= until));
        match (caller, wait.awake_until) {
            (_, None) if is_early && do_yields_fail && may_sleep_early => {
                wait.early_sleep = Some(Duration::ZERO);
                Step::Sleep
            }
            (_, None) if is_early => stay_awake,
            (Caller::PollsOtherSources, _) => Step::Yield,
            (Caller::Polls, Some(awake_until)) if wait.returned < awake_until => Step::Yield,
            _ => Step::Sleep,
        }
    }

    pub(crate) fn is_amid_traffic(&self) -> bool {
        self.wake_ups >= TRAFFIC_WAKE_UPS
    }

    /// Records that a sleep has ended with something for the program.
    pub(crate) fn on_wake_up(&mut self) {
        self.wake_ups = self.wake_ups.saturating_add(1);
        self.wait.iter_mut().for_each(|wait| wait.early_sleep = None);
    }

    /// Records that a yield has not let the worker on this core take what the program has sent.
    pub(crate) fn on_futile_yield(&mut self) {
        self.sleeps_left = SLEEPS_AFTER_BAD_YIELD;
    }

    /// Records that a yield or a sleep, which took `took`, has ended at `now`.
    pub(crate) fn on_step_end(&mut self, now: Duration, step: Step, took: Duration) {
        let Some(wait) = &mut self.wait else { return };
        (wait.returned, wait.max_gap) = (now.max(wait.began), MAX_COLD_GAP);
        match (step, wait.awake_until) {
            (Step::Yield, None) if took > SLOW_YIELD => self.sleeps_left = SLEEPS_AFTER_BAD_YIELD,
            (Step::Yield, None) => wait.was_yield_empty = took < EMPTY_YIELD,
            (Step::Sleep, None) => self.sleeps_left = self.sleeps_left.saturating_sub(1),
            _ => {}
        }
        if step == Step::Sleep {
            if wait.returned - wait.began >= MAX_TRAFFIC_SLEEP {
                self.wake_ups = 0;
            }
            wait.early_sleep = wait.early_sleep.map(|_| took);
            wait.awake_until = Some(now + took.min(MAX_POLL_SLEEP) / (AWAKE_DIVISOR - 1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICROSECOND: Duration = Duration::from_micros(1);
    const SLEEPING: WaitPolicy =
        WaitPolicy { spin: Some(Duration::from_micros(50)), yields: true, adapts: false };

    /// A program that polls one queue, for which nothing ever arrives.
    struct Program {
        pacer: Pacer,
        queue: Poller,
        now: Duration,
        policy: WaitPolicy,
        is_on_worker_core: bool,
        caller: Caller,
        yield_takes: Duration,
    }

    impl Program {
        fn new() -> Self {
            Self {
                pacer: Pacer::default(),
                queue: Poller::default(),
                now: Duration::ZERO,
                policy: SLEEPING,
                is_on_worker_core: true,
                caller: Caller::Polls,
                yield_takes: EMPTY_YIELD,
            }
        }

        /// Polls after `gap`, and returns the step that the poll took.
        fn poll(&mut self, gap: Duration) -> Option<Step> {
            self.now += gap;
            self.pacer.on_empty_poll(self.now, &mut self.queue)?;
            let step = self.pacer.step(self.policy, self.is_on_worker_core, self.caller);
            if step != Step::Spin {
                let took = if step == Step::Sleep { MAX_POLL_SLEEP } else { self.yield_takes };
                self.now += took;
                self.pacer.on_step_end(self.now, step, took);
            }
            Some(step)
        }

        /// Polls once a microsecond, and returns each run of equal steps with its length.
        fn spin(&mut self, polls: usize) -> Vec<(Step, usize)> {
            let steps: Vec<_> = (0..polls).filter_map(|_| self.poll(MICROSECOND)).collect();
            steps.chunk_by(|one, next| one == next).map(|run| (run[0], run.len())).collect()
        }
    }

    #[test]
    fn a_program_that_computes_between_polls_is_never_held_up() {
        let mut program = Program::new();
        assert!((0..10_000).all(|_| program.poll(3 * MICROSECOND).is_none()));
    }

    #[test]
    fn polling_each_of_several_queues_once_is_no_wait() {
        let (mut pacer, mut queues) = (Pacer::default(), [Poller::default(); 3]);
        let mut round = |pacer: &mut Pacer| {
            queues.each_mut().map(|queue| pacer.on_empty_poll(Duration::ZERO, queue).is_some())
        };
        assert_eq!([round(&mut pacer), round(&mut pacer)], [[false; 3], [true; 3]]);
        pacer.on_activity(Duration::default);
        assert_eq!(round(&mut pacer), [false; 3]);
    }

    #[test]
    fn a_wait_spins_for_the_policys_time_and_then_stays_awake_for_a_tenth() {
        let mut program = Program { is_on_worker_core: false, ..Program::new() };
        let expected = [(Step::Spin, 49), (Step::Sleep, 1), (Step::Yield, 37), (Step::Sleep, 1)];
        assert_eq!(program.spin(89), expected);
    }

    #[test]
    fn a_wait_on_a_workers_core_yields_for_200_microseconds_at_most() {
        let policy = WaitPolicy { spin: Some(Duration::from_secs(1)), ..SLEEPING };
        let mut program = Program { policy, ..Program::new() };
        assert_eq!(program.spin(69), [(Step::Yield, 67), (Step::Sleep, 1)]);
    }

    #[test]
    fn after_a_slow_yield_the_next_waits_sleep_at_once() {
        let mut program = Program { yield_takes: 3 * SLOW_YIELD, ..Program::new() };
        let first_steps: Vec<_> = (0..=SLEEPS_AFTER_BAD_YIELD + 1)
            .map(|_| {
                program.pacer.on_activity(|| program.now);
                program.spin(2)[0].0
            })
            .collect();
        let sleeps = [Step::Sleep; SLEEPS_AFTER_BAD_YIELD as usize];
        assert_eq!(first_steps, [&[Step::Yield], &sleeps[..], &[Step::Yield]].concat());
    }

    #[test]
    fn a_yield_that_does_not_hand_the_core_over_is_followed_by_a_sleep() {
        let mut program = Program { yield_takes: Duration::ZERO, ..Program::new() };
        assert_eq!(program.spin(3), [(Step::Yield, 1), (Step::Sleep, 1)]);
    }

    #[test]
    fn a_few_polls_between_computations_sleep_for_a_hundredth_of_the_time_at_most() {
        for starts_operations in [false, true] {
            let mut program = Program { yield_takes: Duration::ZERO, ..Program::new() };
            let mut sleeps = 0;
            while program.now < 1000 * MAX_POLL_SLEEP {
                program.now += 100 * MICROSECOND;
                if starts_operations {
                    program.pacer.on_activity(|| program.now);
                }
                sleeps += program.spin(6).iter().filter(|(step, _)| *step == Step::Sleep).count();
            }
            assert!((9..=11).contains(&sleeps), "{sleeps} sleeps");
        }
    }

    #[test]
    fn a_long_wait_ends_the_long_sleeps_of_traffic() {
        let mut program = Program::new();
        (0..TRAFFIC_WAKE_UPS).for_each(|_| program.pacer.on_wake_up());
        while program.now < MAX_TRAFFIC_SLEEP {
            assert!(program.pacer.is_amid_traffic());
            program.poll(MICROSECOND);
        }
        program.spin(100);
        assert!(!program.pacer.is_amid_traffic());
    }

    #[test]
    fn a_program_with_other_sources_never_sleeps() {
        let caller = Caller::PollsOtherSources;
        let mut program = Program { caller, is_on_worker_core: false, ..Program::new() };
        assert_eq!(program.spin(10_000), [(Step::Spin, 49), (Step::Yield, 9950)]);
    }

    #[test]
    fn a_blocking_call_sleeps_again_at_once() {
        let mut program = Program { caller: Caller::Blocks, ..Program::new() };
        assert_eq!(program.spin(28), [(Step::Yield, 17), (Step::Sleep, 10)]);
    }

    #[test]
    fn the_policy_spin_neither_yields_nor_sleeps() {
        let policy = WaitPolicy { spin: None, yields: false, adapts: false };
        assert_eq!(Program { policy, ..Program::new() }.spin(10_000), [(Step::Spin, 9999)]);
    }
}
