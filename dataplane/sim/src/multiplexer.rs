//! Joins the endpoints' multiplexer to simulated memory and to a simulated worker.

use senic_mux::{Driver, MIN_RING, RingState};
use senic_transport::Worker;
use senic_wire::{Cause, NodeId, Offset, Window};

use crate::memory::{MemoryRings, Owner};

/// The size of the rings of endpoints and trunks. The smallest size fills them most often.
pub(crate) fn window() -> Window {
    Window::new(MIN_RING as u64).expect("a valid window")
}

impl senic_mux::Rings for MemoryRings {
    fn capacity(&self) -> usize {
        self.window.bytes()
    }

    fn state(&self) -> RingState {
        let shared = self.shared.borrow();
        let progress = shared.progress;
        match self.owner {
            Owner::Trunk(_) => RingState {
                input_end: progress.filled,
                output_taken: progress.freed,
                ended: (shared.is_refused || progress.fault.is_some() || progress.peer.gone)
                    .then_some(Cause::NodeLost),
            },
            _ => RingState {
                input_end: shared.written,
                output_taken: shared.state.consumed,
                ended: shared.state.gone.then_some(Cause::Died),
            },
        }
    }

    fn read(&self, at: Offset, into: &mut [u8]) {
        let shared = self.shared.borrow();
        self.read_ring(if self.is_trunk() { &shared.receive } else { &shared.send }, at, into);
    }

    fn write(&self, at: Offset, bytes: &[u8]) {
        let shared = &mut *self.shared.borrow_mut();
        self.write_ring(
            if self.is_trunk() { &mut shared.send } else { &mut shared.receive },
            at,
            bytes,
        );
    }

    fn copy(&self, at: Offset, source: &Self, from: Offset, len: usize) {
        let mut bytes = vec![0; len];
        source.read(from, &mut bytes);
        self.write(at, &bytes);
    }

    fn set_parked(&self, is_parked: bool) {
        self.shared.borrow_mut().parked = is_parked;
    }
}

impl senic_messaging::Rings for MemoryRings {
    fn capacity(&self) -> usize {
        self.window.bytes()
    }

    fn filled(&self) -> Offset {
        self.shared.borrow().progress.filled
    }

    fn freed(&self) -> Offset {
        self.shared.borrow().progress.freed
    }

    fn read(&self, at: Offset, into: &mut [u8]) {
        self.read_ring(&self.shared.borrow().receive, at, into);
    }

    fn write(&self, at: Offset, bytes: &[u8]) {
        self.write_ring(&mut self.shared.borrow_mut().send, at, bytes);
    }

    fn publish(&self, written: Offset, consumed: Offset) {
        let shared = &mut *self.shared.borrow_mut();
        (shared.written, shared.state.consumed) = (written, consumed);
        shared.has_rung |= std::mem::take(&mut shared.parked);
    }
}

pub(crate) struct SimDriver<'a> {
    pub(crate) worker: &'a mut Worker<MemoryRings>,
    /// The trunks that the control thread has yet to open.
    pub(crate) new_trunks: &'a mut Vec<MemoryRings>,
}

impl Driver for SimDriver<'_> {
    type Rings = MemoryRings;

    fn open_trunk(&mut self, node: NodeId) -> Option<MemoryRings> {
        Some(self.new_trunks.push_mut(MemoryRings::new(window(), Owner::Trunk(node))).clone())
    }

    fn publish(&mut self, rings: &MemoryRings, read: Offset, written: Offset) {
        let mut shared = rings.shared.borrow_mut();
        if rings.is_trunk() {
            (shared.state.consumed, shared.written) = (read, written);
            let id = shared.id;
            drop(shared);
            id.map(|id| self.worker.mark_active(id));
        } else {
            (shared.progress.freed, shared.progress.filled) = (read, written);
            self.worker.follow_up().push(rings.owner);
        }
    }

    fn close(&mut self, rings: MemoryRings) {
        rings.shared.borrow_mut().state.gone = true;
        let id = rings.shared.borrow().id;
        id.map(|id| self.worker.mark_active(id));
    }
}
