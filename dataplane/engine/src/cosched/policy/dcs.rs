//! `dcs`, dynamic coscheduling: a message's sender is running now, so its receiver should be too.

use super::{BoostTiming, Policy, ProcessState};

/// A process that waits on a channel busy-polls and never sleeps. On each core, the process that
/// last received data is boosted.
pub(super) struct Dynamic;

impl Policy for Dynamic {
    fn name(&self) -> &'static str {
        "dcs"
    }

    fn boost_timing(&self) -> BoostTiming {
        BoostTiming::OnArrival
    }

    fn score(&self, state: &ProcessState) -> u64 {
        state.last_arrival.0
    }
}
