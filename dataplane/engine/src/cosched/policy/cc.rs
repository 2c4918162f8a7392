//! `cc`, co-ordinated coscheduling: senders go to sleep after the same spin time as receivers, and
//! the process that is likeliest to hold others up is boosted first.

use std::time::Duration;

use senic_ipc::{Half, WaitPolicy};

use super::{BoostTiming, Policy, ProcessState};

/// The score for being asleep in a receive. A sleeping process is sure to be waiting for its
/// message. A running one may have other work, so only a real backlog outweighs this.
const ASLEEP_SCORE: u64 = 8;
/// The score for each unread message.
const SCORE_PER_UNREAD: u64 = 1;

pub(super) struct Coordinated;

impl Policy for Coordinated {
    fn name(&self) -> &'static str {
        "cc"
    }

    fn wait_policy(&self, _: Half, spin: Duration) -> WaitPolicy {
        WaitPolicy { spin: Some(spin), yields: true, adapts: true }
    }

    fn boost_timing(&self) -> BoostTiming {
        BoostTiming::OnArrival
    }

    fn score(&self, state: &ProcessState) -> u64 {
        ASLEEP_SCORE * u64::from(state.asleep) + SCORE_PER_UNREAD * state.unread as u64
    }
}
