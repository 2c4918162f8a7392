//! A channel's rings in plain memory.

use std::cell::RefCell;
use std::rc::Rc;

use senic_transport::{Instant, Rings};
use senic_wire::{ChannelId, ChannelState, Offset, Progress, Window};

#[derive(Clone)]
pub(crate) struct Memory {
    pub(crate) inner: Rc<RefCell<Inner>>,
    window: Window,
    /// The flow that the channel carries, and which of its two sides this is.
    application: (usize, usize),
}

#[derive(Default)]
pub(crate) struct Inner {
    pub(crate) send: Vec<u8>,
    pub(crate) receive: Vec<u8>,
    pub(crate) written: Offset,
    pub(crate) state: ChannelState,
    pub(crate) progress: Progress,
    pub(crate) parked: bool,
}

impl Memory {
    pub(crate) fn new(window: Window, application: (usize, usize)) -> Self {
        let [send, receive] = [(); 2].map(|()| vec![0; window.bytes()]);
        let inner = Rc::new(RefCell::new(Inner { send, receive, ..Inner::default() }));
        Self { inner, window, application }
    }

    /// Where `len` bytes at `at` start in a ring, and how many of them come before its end.
    fn split(&self, at: Offset, len: usize) -> (usize, usize) {
        let start = at.0 as usize % self.window.bytes();
        (start, len.min(self.window.bytes() - start))
    }
}

impl Rings for Memory {
    /// The applications that have to be woken, by flow and side.
    type FollowUp = Vec<(usize, usize)>;

    fn window(&self) -> Window {
        self.window
    }

    fn read(&self, at: Offset, into: &mut [u8]) {
        let (ring, (start, first)) = (&self.inner.borrow().send, self.split(at, into.len()));
        let (head, tail) = into.split_at_mut(first);
        head.copy_from_slice(&ring[start..][..first]);
        tail.copy_from_slice(&ring[..tail.len()]);
    }

    fn write(&self, at: Offset, bytes: &[u8]) {
        let (ring, (start, first)) =
            (&mut self.inner.borrow_mut().receive, self.split(at, bytes.len()));
        let (head, tail) = bytes.split_at(first);
        ring[start..][..first].copy_from_slice(head);
        ring[..tail.len()].copy_from_slice(tail);
    }

    fn application(&self) -> (Offset, ChannelState) {
        let inner = self.inner.borrow();
        (inner.written, inner.state)
    }

    fn publish(&self, _: Instant, _: ChannelId, progress: Progress, woken: &mut Self::FollowUp) {
        self.inner.borrow_mut().progress = progress;
        woken.push(self.application);
    }

    fn park(&self) {
        self.inner.borrow_mut().parked = true;
    }

    fn unpark(&self) {
        self.inner.borrow_mut().parked = false;
    }
}
