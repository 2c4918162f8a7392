//! The rings of a channel or an endpoint, in plain memory.

use std::cell::RefCell;
use std::rc::Rc;

use senic_transport::{Instant, Rings};
use senic_wire::{ChannelId, ChannelState, NodeId, Offset, Progress, Window};

/// A handle to one channel's memory. The application and the transport each hold a clone.
#[derive(Clone)]
pub struct MemoryRings {
    pub(crate) shared: Rc<RefCell<SharedState>>,
    pub(crate) window: Window,
    pub(crate) owner: Owner,
}

/// Who is on the application's side of the rings.
#[derive(Clone, Copy)]
pub enum Owner {
    /// The flow with this index, and one of its two sides.
    Flow(usize, usize),
    /// The multiplexer, with a trunk to or from this node.
    Trunk(NodeId),
    /// The rank with this index.
    Rank(usize),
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
    /// A rank has rung its endpoint's doorbell.
    pub(crate) has_rung: bool,
    /// A trunk's id, once it has one.
    pub(crate) id: Option<ChannelId>,
    /// A trunk has not opened.
    pub(crate) is_refused: bool,
}

impl MemoryRings {
    pub(crate) fn new(window: Window, owner: Owner) -> Self {
        let [send, receive] = [(); 2].map(|()| vec![0; window.bytes()]);
        let shared = Rc::new(RefCell::new(SharedState { send, receive, ..SharedState::default() }));
        Self { shared, window, owner }
    }

    /// Where `len` bytes at `at` start in a ring, and how many of them come before its end.
    fn split(&self, at: Offset, len: usize) -> (usize, usize) {
        let start = at.0 as usize % self.window.bytes();
        (start, len.min(self.window.bytes() - start))
    }

    pub(crate) fn is_trunk(&self) -> bool {
        matches!(self.owner, Owner::Trunk(_))
    }

    pub(crate) fn read_ring(&self, ring: &[u8], at: Offset, into: &mut [u8]) {
        let (start, first) = self.split(at, into.len());
        let (head, tail) = into.split_at_mut(first);
        head.copy_from_slice(&ring[start..][..first]);
        tail.copy_from_slice(&ring[..tail.len()]);
    }

    pub(crate) fn write_ring(&self, ring: &mut [u8], at: Offset, bytes: &[u8]) {
        let (start, first) = self.split(at, bytes.len());
        let (head, tail) = bytes.split_at(first);
        ring[start..][..first].copy_from_slice(head);
        ring[..tail.len()].copy_from_slice(tail);
    }
}

impl Rings for MemoryRings {
    /// The applications that have to be woken.
    type FollowUp = Vec<Owner>;

    fn window(&self) -> Window {
        self.window
    }

    fn read(&self, at: Offset, into: &mut [u8]) {
        self.read_ring(&self.shared.borrow().send, at, into);
    }

    fn write(&self, at: Offset, bytes: &[u8]) {
        self.write_ring(&mut self.shared.borrow_mut().receive, at, bytes);
    }

    fn application(&self) -> (Offset, ChannelState) {
        let shared = self.shared.borrow();
        (shared.written, shared.state)
    }

    fn publish(&self, _: Instant, _: ChannelId, progress: Progress, woken: &mut Self::FollowUp) {
        self.shared.borrow_mut().progress = progress;
        woken.push(self.owner);
    }

    fn park(&self) {
        self.shared.borrow_mut().parked = true;
    }

    fn unpark(&self) {
        self.shared.borrow_mut().parked = false;
    }
}
