//! `pb`, periodic boost: the processes that have unread messages take turns.

use std::time::Duration;

use super::{Occasion, Policy, Row};

pub(super) struct PeriodicBoost;

impl Policy for PeriodicBoost {
    fn name(&self) -> &'static str {
        "pb"
    }

    fn occasion(&self) -> Occasion {
        Occasion::Every(Duration::from_millis(10))
    }

    fn score(&self, row: &Row) -> u64 {
        u64::MAX - row.last_boost.0
    }
}
