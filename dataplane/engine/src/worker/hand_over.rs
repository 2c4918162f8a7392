//! What the control thread does with a worker whose thread is paused, or has not begun.

use senic_mux::Mux;

use super::WorkerLoop;
use crate::messages::ToControl;
use crate::rings::MuxRings;

impl WorkerLoop {
    /// Reads the messages from other threads, and takes in no packet. Returns whether there were any.
    pub(crate) fn drain_queues(&mut self) -> bool {
        self.now = self.runtime.now();
        let mut had_messages = false;
        while self.read_inbox() {
            had_messages = true;
            // A message may have made the multiplexer write to rings, which only a poll publishes.
            self.poll_mux();
        }
        had_messages |= self.worker.drain_queues(self.now);
        self.runtime.send_to_control(self.worker.take_for_control().map(ToControl::Transport));
        had_messages
    }

    /// The multiplexer, if this worker runs it.
    pub(crate) fn mux(&mut self) -> Option<&mut Mux<MuxRings>> {
        self.mux.as_mut().map(|multiplexer| &mut multiplexer.mux)
    }

    /// Closes the worker's parts of the rails, and leaves the rest to the process's exit.
    pub(crate) fn close_rails(self) {
        std::mem::forget(self.worker);
    }

    /// Has the next turn look at every channel and endpoint, once this daemon has the node.
    pub(crate) fn mark_all_active(&mut self) {
        self.worker.mark_all_active();
        self.mux().into_iter().for_each(Mux::mark_all_active);
    }
}
