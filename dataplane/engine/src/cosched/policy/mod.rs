//! The coscheduling policies: how processes wait, and which of them is boosted when. A policy sees
//! nothing of a process but its [`ProcessState`].

mod cc;
mod dcs;
mod pb;
mod sb;
mod spin;

use std::time::Duration;

use senic_ipc::{Half, WaitPolicy};
use senic_transport::Instant;

/// What a policy knows of one process that has a channel open.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ProcessState {
    /// How many messages have arrived that the process has not begun to read, up to a limit.
    pub(super) unread: usize,
    /// The process has gone to sleep in a receive, and has not run since.
    pub(super) asleep: bool,
    /// When data last arrived on any of the process's channels. Zero if none has.
    pub(super) last_arrival: Instant,
    /// When the process was last chosen for a boost. Zero if it never was.
    pub(super) last_boost: Instant,
}

/// When a policy is asked to choose a process to boost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BoostTiming {
    /// The policy gives no boosts.
    Never,
    /// The policy chooses when a message arrives.
    OnArrival,
    /// The policy chooses once in each such period, while any process has unread messages.
    Every(Duration),
}

/// A coscheduling policy. With the default methods, processes spin for ever and none is boosted.
pub(super) trait Policy: Sync {
    /// The policy's name in the configuration.
    fn name(&self) -> &'static str;

    /// How a channel's reading or writing half is to wait. `spin` is how long to busy-poll before
    /// sleeping: `application_spin` if that is configured, and otherwise a time that follows the
    /// round-trip time and the cost of a wake-up.
    fn wait_policy(&self, _half: Half, _spin: Duration) -> WaitPolicy {
        WaitPolicy { spin: None, yields: false, adapts: false }
    }

    fn boost_timing(&self) -> BoostTiming {
        BoostTiming::Never
    }

    /// Ranks a process. Among the processes on a core that have unread messages and have not used
    /// up their share of boosts, the one with the highest score is boosted.
    fn score(&self, _state: &ProcessState) -> u64 {
        0
    }
}

/// Returns the policy that the configuration names.
pub(super) fn named(name: senic_config::Policy) -> &'static dyn Policy {
    match name {
        senic_config::Policy::Spin => &spin::Spin,
        senic_config::Policy::Dcs => &dcs::Dynamic,
        senic_config::Policy::Pb => &pb::PeriodicBoost,
        senic_config::Policy::Sb => &sb::SpinBlock,
        senic_config::Policy::Cc => &cc::Coordinated,
    }
}

#[cfg(test)]
mod tests {
    use senic_config::Policy::{Cc, Dcs, Pb, Sb};

    use super::*;

    #[test]
    fn only_cc_lets_a_sender_sleep_as_soon_as_a_receiver() {
        let spins = |name| {
            [Half::Reader, Half::Writer].map(|half| {
                named(name)
                    .wait_policy(half, Duration::from_micros(30))
                    .spin
                    .map(|spin| spin.as_micros())
            })
        };
        assert_eq!([Pb, Sb, Cc].map(spins), [[None; 2], [Some(30), Some(1000)], [Some(30); 2]]);
    }

    #[test]
    fn each_policy_that_boosts_picks_its_own_process() {
        let state = |unread, asleep, arrival, boost| ProcessState {
            unread,
            asleep,
            last_arrival: Instant(arrival),
            last_boost: Instant(boost),
        };
        let states = [
            state(1, false, 9, 5),
            state(1, false, 1, 1),
            state(1, true, 1, 5),
            state(3, false, 1, 5),
            state(99, false, 1, 5),
        ];
        let choice = |name, among: &[usize]| {
            among.iter().copied().max_by_key(|&index| named(name).score(&states[index]))
        };
        assert_eq!([Dcs, Pb, Cc].map(|name| choice(name, &[0, 1, 2, 3])), [0, 1, 2].map(Some));
        assert_eq!((choice(Cc, &[3, 0, 1]), choice(Cc, &[4, 2])), (Some(3), Some(4)));
    }
}
