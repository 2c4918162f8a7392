//! `sb`, spin-block: an answer that is slow to come means that its sender is not running, so the
//! receiver gives up its core.

use std::time::Duration;

use senic_ipc::{Half, WaitPolicy};

/// The least time for which a sender spins. Senders are meant to keep spinning; the limit only
/// stops one that is stalled for good from keeping a core busy.
const SENDER_SPIN: Duration = Duration::from_millis(1);

/// Processes spin for a while and then sleep, and none is boosted.
pub(super) struct SpinBlock;

impl super::Policy for SpinBlock {
    fn name(&self) -> &'static str {
        "sb"
    }

    fn wait_policy(&self, half: Half, spin: Duration) -> WaitPolicy {
        let spin = if matches!(half, Half::Reader) { spin } else { spin.max(SENDER_SPIN) };
        WaitPolicy { spin: Some(spin), yields: true, adapts: true }
    }
}
