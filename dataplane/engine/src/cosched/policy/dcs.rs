//! `dcs`, dynamic coscheduling: a message's sender is running now, so its receiver should be too.

use super::{BoostTiming, Policy, ProcessState};

/// Processes spin, and the one with the latest arrival is boosted.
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
