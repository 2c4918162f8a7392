//! A channel's rings in plain memory.

use std::cell::RefCell;
use std::rc::Rc;

use senic_transport::{Instant, Rings};
use senic_wire::{ChannelId, ChannelState, Offset, Progress, Window};

/// A handle to one channel's memory. The application and the transport each hold a clone.
#[derive(Clone)]
pub(crate) struct MemoryRings {
    pub(crate) shared: Rc<RefCell<SharedState>>,
    window: Window,
    /// The index of the flow that the channel carries, and which of the flow's two sides this is.
    application: (usize, usize),
}

/// What the daemon would keep in shared memory: the two rings and their control block.
#[derive(Default)]
pub(crate) struct SharedState {
    /// The send ring.
    pub(crate) send: Vec<u8>,
    /// The receive ring.
    pub(crate) receive: Vec<u8>,
    /// How far the application has written.
    pub(crate) written: Offset,
    /// What the application tells the transport.
    pub(crate) state: ChannelState,
    /// What the transport tells the application.
    pub(crate) progress: Progress,
    /// The worker has stopped polling the channel, so a change must ring its doorbell.
    pub(crate) parked: bool,
}

impl MemoryRings {
    pub(crate) fn new(window: Window, application: (usize, usize)) -> Self {
        let [send, receive] = [(); 2].map(|()| vec![0; window.bytes()]);
        let shared = Rc::new(RefCell::new(SharedState { send, receive, ..SharedState::default() }));
        Self { shared, window, application }
    }

    /// Where `len` bytes at `at` start in a ring, and how many of them come before its end.
    fn split(&self, at: Offset, len: usize) -> (usize, usize) {
        let start = at.0 as usize % self.window.bytes();
        (start, len.min(self.window.bytes() - start))
    }
}

impl Rings for MemoryRings {
    /// The applications that have to be woken, by flow and side.
    type FollowUp = Vec<(usize, usize)>;

    fn window(&self) -> Window {
        self.window
    }

    fn read(&self, at: Offset, into: &mut [u8]) {
        let (ring, (start, first)) = (&self.shared.borrow().send, self.split(at, into.len()));
        let (head, tail) = into.split_at_mut(first);
        head.copy_from_slice(&ring[start..][..first]);
        tail.copy_from_slice(&ring[..tail.len()]);
    }

    fn write(&self, at: Offset, bytes: &[u8]) {
        let (ring, (start, first)) =
            (&mut self.shared.borrow_mut().receive, self.split(at, bytes.len()));
        let (head, tail) = bytes.split_at(first);
        ring[start..][..first].copy_from_slice(head);
        ring[..tail.len()].copy_from_slice(tail);
    }

    fn application(&self) -> (Offset, ChannelState) {
        let shared = self.shared.borrow();
        (shared.written, shared.state)
    }

    fn publish(&self, _: Instant, _: ChannelId, progress: Progress, woken: &mut Self::FollowUp) {
        self.shared.borrow_mut().progress = progress;
        woken.push(self.application);
    }

    fn park(&self) {
        self.shared.borrow_mut().parked = true;
    }

    fn unpark(&self) {
        self.shared.borrow_mut().parked = false;
    }
}
