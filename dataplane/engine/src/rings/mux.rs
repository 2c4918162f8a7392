//! The memory of endpoints and trunks, as the multiplexer sees it.
//!
//! For an endpoint the multiplexer plays the part that a worker plays for a channel. For a trunk it
//! plays the application's.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use rustix::event::epoll::{self, EventData};
use rustix::thread::sched_getcpu;
use senic_config::Config;
use senic_ipc::{Doorbell, Region, Ring};
use senic_mux::{MIN_RING, RingState};
use senic_transport::TRUNK_OWNER;
use senic_wire::{Cause, ChannelId, Name, NodeId, Offset, Window};

use super::{ClientMemory, DOORBELL_EVENTS};
use crate::runtime::Runtime;

/// An application's endpoint.
pub(crate) struct Endpoint {
    pub(crate) number: u64,
    pub(crate) memory: Arc<ClientMemory>,
    pub(crate) doorbell: Doorbell,
    /// A pidfd of the endpoint's process, if the daemon can see that. The doorbell alone would not show the
    /// process's death while a child of it holds a copy.
    pub(crate) process: Option<OwnedFd>,
    /// The process has ended, or its end of the doorbell has closed. Only the multiplexer's worker touches this.
    pub(crate) gone: AtomicBool,
}

impl Endpoint {
    /// Has the doorbell and the process's end wake the multiplexer's worker. The epoll key of the doorbell is
    /// the endpoint's number, and that of the pidfd is the number's complement.
    pub(crate) fn watch(&self, runtime: &Runtime) {
        let doorbells = &runtime.workers[TRUNK_OWNER.0].doorbells;
        let watch = |fd, key| epoll::add(doorbells, fd, EventData::new_u64(key), DOORBELL_EVENTS);
        let watched = watch(self.doorbell.as_fd(), self.number)
            .and(self.process.iter().try_for_each(|pidfd| watch(pidfd.as_fd(), !self.number)));
        self.gone.fetch_or(watched.is_err(), Relaxed);
    }
}

/// A channel that carries endpoints' records in one direction, from the node that opened it.
pub(crate) struct Trunk {
    /// The node at the other end.
    pub(crate) node: NodeId,
    pub(crate) region: Region,
    /// Set by the control thread, before the owner worker is given the channel.
    pub(crate) id: OnceLock<ChannelId>,
    /// Set by the control thread, if the trunk could not be opened.
    pub(crate) refusal: OnceLock<Cause>,
    /// The multiplexer has closed the trunk.
    pub(crate) gone: AtomicBool,
}

impl Trunk {
    pub(crate) fn new(node: NodeId, window: Window) -> io::Result<Arc<Self>> {
        let (id, refusal, gone) = Default::default();
        Ok(Arc::new(Self { node, region: Region::private(window)?, id, refusal, gone }))
    }
}

/// The id by which endpoints' addresses name a node.
pub(crate) fn node_id(name: Name) -> NodeId {
    NodeId(senic_keymgr::digest(name.as_str().as_bytes()))
}

/// The size of the rings of this node's endpoints, and of the trunks that it opens.
pub(crate) fn mux_window(config: &Config) -> Window {
    Window::new(config.window.bytes().max(MIN_RING) as u64).unwrap_or(Window::DEFAULT)
}

#[derive(Clone)]
pub(crate) enum MuxRings {
    Endpoint(Arc<Endpoint>),
    Trunk(Arc<Trunk>),
}

impl MuxRings {
    /// The memory, the ring that the multiplexer reads, and the ring that it writes.
    #[inline]
    fn parts(&self) -> (&Region, Ring, Ring) {
        match self {
            Self::Endpoint(endpoint) => (&endpoint.memory.region, Ring::Send, Ring::Receive),
            Self::Trunk(trunk) => (&trunk.region, Ring::Receive, Ring::Send),
        }
    }
}

impl senic_mux::Rings for MuxRings {
    #[inline]
    fn capacity(&self) -> usize {
        self.parts().0.window().bytes()
    }

    #[inline]
    fn state(&self) -> RingState {
        match self {
            Self::Endpoint(endpoint) => {
                let is_gone = endpoint.gone.load(Relaxed);
                let (written, state) = endpoint.memory.region.control_block().application();
                let is_closed = state.end.is_some_and(|end| end.complete);
                RingState {
                    input_end: written,
                    output_taken: state.consumed,
                    ended: is_closed.then_some(Cause::Closed).or(is_gone.then_some(Cause::Died)),
                }
            }
            Self::Trunk(trunk) => {
                let progress = trunk.region.control_block().progress();
                let is_lost = progress.fault.is_some() || progress.peer.gone;
                RingState {
                    input_end: progress.filled,
                    output_taken: progress.freed,
                    ended: trunk.refusal.get().copied().or(is_lost.then_some(Cause::NodeLost)),
                }
            }
        }
    }

    #[inline]
    fn read(&self, at: Offset, into: &mut [u8]) {
        let (region, input, _) = self.parts();
        region.read(input, at, into);
    }

    #[inline]
    fn write(&self, at: Offset, bytes: &[u8]) {
        let (region, _, output) = self.parts();
        region.write(output, at, bytes);
    }

    #[inline]
    fn copy(&self, at: Offset, source: &Self, from: Offset, len: usize) {
        let ((region, _, output), (source, input, _)) = (self.parts(), source.parts());
        region.copy_from((output, at), source, (input, from), len);
    }

    fn set_parked(&self, is_parked: bool) {
        let region = self.parts().0;
        if is_parked {
            region.control_block().park();
        } else {
            region.control_block().unpark();
            region.hints().worker_runs_on(sched_getcpu());
        }
    }
}
