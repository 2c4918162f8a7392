//! The policies: how processes wait, and which of them is boosted when. They see only [`Row`]s.

mod cc;
mod dcs;
mod pb;
mod sb;
mod spin;

use std::time::Duration;

use senic_ipc::{Half, WaitPolicy};
use senic_transport::Instant;

/// What is known of one registered process.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Row {
    pub(super) unread: usize,
    /// It has gone to sleep in a receive, and has not run since.
    pub(super) asleep: bool,
    pub(super) last_arrival: Instant,
    pub(super) last_boost: Instant,
}

/// When a policy is asked to choose.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Occasion {
    Never,
    Arrival,
    /// While any process has unread messages.
    Every(Duration),
}

pub(super) trait Policy: Sync {
    fn name(&self) -> &'static str;

    /// `spin` is how long spinning is worth it.
    fn wait_policy(&self, _half: Half, _spin: Duration) -> WaitPolicy {
        WaitPolicy { spin: None, yields: false }
    }

    fn occasion(&self) -> Occasion {
        Occasion::Never
    }

    /// Of the processes on a core that have unread messages and a boost to spare, the one with the
    /// highest score gets it.
    fn score(&self, _row: &Row) -> u64 {
        0
    }
}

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
        let row = |unread, asleep, arrival, boost| Row {
            unread,
            asleep,
            last_arrival: Instant(arrival),
            last_boost: Instant(boost),
        };
        let rows = [
            row(1, false, 9, 5),
            row(1, false, 1, 1),
            row(1, true, 1, 5),
            row(3, false, 1, 5),
            row(99, false, 1, 5),
        ];
        let choice = |name, among: &[usize]| {
            among.iter().copied().max_by_key(|&place| named(name).score(&rows[place]))
        };
        assert_eq!([Dcs, Pb, Cc].map(|name| choice(name, &[0, 1, 2, 3])), [0, 1, 2].map(Some));
        assert_eq!((choice(Cc, &[3, 0, 1]), choice(Cc, &[4, 2])), (Some(3), Some(4)));
    }
}
