//! A channel's rings in plain memory.

use std::cell::RefCell;
use std::rc::Rc;

use senic_transport::Rings;
use senic_wire::{ChannelState, Offset, Progress, Window};

/// Names the applications that have news, by flow and side.
pub(crate) type Woken = Rc<RefCell<Vec<(usize, usize)>>>;

#[derive(Clone)]
pub(crate) struct Memory {
    pub(crate) inner: Rc<RefCell<Inner>>,
    window: Window,
    owner: (usize, usize),
    woken: Woken,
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
    pub(crate) fn new(window: Window, owner: (usize, usize), woken: Woken) -> Self {
        let [send, receive] = [(); 2].map(|()| vec![0; window.bytes()]);
        let inner = Rc::new(RefCell::new(Inner { send, receive, ..Inner::default() }));
        Self { inner, window, owner, woken }
    }

    /// Where `len` bytes at `at` start in a ring, and how many of them come before its end.
    fn split(&self, at: Offset, len: usize) -> (usize, usize) {
        let start = at.0 as usize % self.window.bytes();
        (start, len.min(self.window.bytes() - start))
    }
}

impl Rings for Memory {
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

    fn publish(&self, progress: Progress) {
        self.inner.borrow_mut().progress = progress;
        self.woken.borrow_mut().push(self.owner);
    }

    fn park(&self) {
        self.inner.borrow_mut().parked = true;
    }

    fn unpark(&self) {
        self.inner.borrow_mut().parked = false;
    }
}
