//! The application on the node's channels while the peer is the one that misbehaves.

use std::cell::Cell;

use senic_transport::{Instant, Rings};
use senic_wire::{ChannelId, ChannelState, Offset, Progress, Window};

use crate::node::NewRings;

/// An application that reads all that arrives, and writes as many zeroes. `Echo` panics if the node
/// writes outside the free part of the receive ring, or moves a counter backwards.
pub(crate) struct Echo {
    window: Window,
    /// What the channel's owner has last published.
    progress: Cell<Progress>,
}

impl NewRings for Echo {
    fn new(window: Window) -> Self {
        Self { window, progress: Cell::default() }
    }
}

impl Rings for Echo {
    type FollowUp = ();

    fn window(&self) -> Window {
        self.window
    }

    fn read(&self, _: Offset, into: &mut [u8]) {
        into.fill(0);
    }

    fn write(&self, at: Offset, bytes: &[u8]) {
        let filled = self.progress.get().filled;
        assert!(filled <= at && at + bytes.len() <= filled + self.window.bytes());
    }

    fn application(&self) -> (Offset, ChannelState) {
        let Progress { freed, filled, .. } = self.progress.get();
        (
            filled.min(freed + self.window.bytes()),
            ChannelState { consumed: filled, ..ChannelState::default() },
        )
    }

    fn publish(&self, _: Instant, _: ChannelId, progress: Progress, (): &mut ()) {
        let before = self.progress.replace(progress);
        assert!(before.freed <= progress.freed && before.filled <= progress.filled);
    }

    fn park(&self) {}

    fn unpark(&self) {}
}
