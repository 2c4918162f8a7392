//! `sb`, spin-block: an answer that is slow to come means that its sender is not running, so the
//! receiver gives up its core.

use std::time::Duration;

use senic_ipc::{Half, Manner};

pub(super) struct SpinBlock;

impl super::Policy for SpinBlock {
    fn name(&self) -> &'static str {
        "sb"
    }

    fn manner(&self, half: Half, spin: Duration) -> Manner {
        Manner { spin: matches!(half, Half::Reader).then_some(spin), yields: true }
    }
}
