//! `cc`, co-ordinated coscheduling: senders block as soon as receivers do, and whoever holds up the most goes first.

use std::time::Duration;

use senic_ipc::{Half, WaitPolicy};

use super::{Occasion, Policy, Row};

/// A sleeper is sure to be waiting for its message. One that runs may have other work, so it takes
/// a real backlog to outweigh that.
const SLEPT: u64 = 8;
const EACH_UNREAD: u64 = 1;

pub(super) struct Coordinated;

impl Policy for Coordinated {
    fn name(&self) -> &'static str {
        "cc"
    }

    fn wait_policy(&self, _: Half, spin: Duration) -> WaitPolicy {
        WaitPolicy { spin: Some(spin), yields: true }
    }

    fn occasion(&self) -> Occasion {
        Occasion::Arrival
    }

    fn score(&self, row: &Row) -> u64 {
        SLEPT * u64::from(row.asleep) + EACH_UNREAD * row.unread as u64
    }
}
