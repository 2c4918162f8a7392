//! `dcs`, dynamic coscheduling: a message's sender is running now, so its receiver should be too.

use super::{Occasion, Policy, Row};

pub(super) struct Dynamic;

impl Policy for Dynamic {
    fn name(&self) -> &'static str {
        "dcs"
    }

    fn occasion(&self) -> Occasion {
        Occasion::Arrival
    }

    fn score(&self, row: &Row) -> u64 {
        row.last_arrival.0
    }
}
