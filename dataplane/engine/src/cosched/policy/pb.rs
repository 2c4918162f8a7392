//! `pb`, periodic boost: the processes that have unread messages take turns.

use std::time::Duration;

use super::{BoostTiming, Policy, ProcessState};

/// Processes spin, and every 10 ms the one whose last boost is the oldest is boosted.
pub(super) struct PeriodicBoost;

impl Policy for PeriodicBoost {
    fn name(&self) -> &'static str {
        "pb"
    }

    fn boost_timing(&self) -> BoostTiming {
        BoostTiming::Every(Duration::from_millis(10))
    }

    fn score(&self, state: &ProcessState) -> u64 {
        u64::MAX - state.last_boost.0
    }
}
