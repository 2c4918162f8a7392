//! A channel's shared memory and doorbell, as the transport sees them.

mod client;
mod mux;
mod tunnel;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};

use rustix::event::epoll::EventFlags;
use rustix::thread::sched_getcpu;
use senic_ipc::{Doorbell, Region, Ring};
use senic_transport::{Instant, Rings};
use senic_wire::{ChannelId, ChannelParams, ChannelState, NodeId, Offset, Progress, Window};

pub(crate) use self::client::{ArrivalTrigger, ClientMemory, CoreRequest};
pub(crate) use self::mux::{Endpoint, MuxRings, Trunk, mux_window, node_id};
pub(crate) use self::tunnel::TunnelChannel;

/// A fragment of this many bytes fills a packet of the smallest size, so more are likely to follow.
const FULL_FRAGMENT: usize = 1100;

/// What a worker watches a doorbell for. It is edge-triggered, since a closed doorbell stays readable
/// until its rings have drained.
pub(crate) const DOORBELL_EVENTS: EventFlags =
    EventFlags::IN.union(EventFlags::RDHUP).union(EventFlags::ET);

/// Identifies the memory of a channel or an endpoint.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum RegionId {
    Channel(ChannelId),
    /// The endpoint with this number.
    Endpoint(u64),
    /// The end with this number of a channel within this node.
    Local(u64),
}

impl From<ChannelId> for RegionId {
    fn from(channel: ChannelId) -> Self {
        Self::Channel(channel)
    }
}

/// What a worker's thread has to do for the channels that have made progress in a poll.
#[derive(Default)]
pub(crate) struct FollowUp {
    /// An application that shares the worker's core has data, or room, and waits for the core.
    pub(crate) core_request: Option<CoreRequest>,
    /// The tunnel channels that have packets for the kernel, or have been closed by their peer.
    pub(crate) tunnel_arrivals: Vec<ChannelId>,
    /// The nodes whose trunks have made progress.
    pub(crate) trunk_progress: Vec<NodeId>,
}

/// The engine's end of a channel's send and receive rings.
pub(crate) enum SharedRings {
    /// A channel of an application, which maps the same memory.
    Client {
        memory: Arc<ClientMemory>,
        /// The engine's end of the socket pair by which the worker and the application wake each
        /// other.
        doorbell: Doorbell,
        /// The application's end of the doorbell has closed. Only the owner worker touches this.
        gone: AtomicBool,
    },
    /// A channel of the tunnel, whose memory is private to the engine.
    Tunnel(Arc<TunnelChannel>),
    /// A channel of the multiplexer, whose memory is private too.
    Trunk(Arc<Trunk>),
}

/// The application's end of a new channel, until it is handed over on the control socket.
pub(crate) struct ClientFiles {
    /// The file that holds the channel's shared memory.
    pub(crate) memfd: Arc<OwnedFd>,
    /// The application's end of the doorbell.
    pub(crate) doorbell: Doorbell,
    /// The size of the largest message that the channel takes, in bytes.
    pub(crate) max_message: usize,
    /// The engine's mapping of `memfd`, for the coscheduler. This field is not sent to the
    /// application.
    pub(crate) memory: Arc<ClientMemory>,
}

impl SharedRings {
    /// Makes the memory and the doorbell of an application's channel, and returns both ends.
    pub(crate) fn new(
        window: Window,
        params: ChannelParams,
        keeps_memfd: bool,
    ) -> io::Result<(Self, ClientFiles)> {
        let ((region, memfd), (doorbell, application_doorbell)) =
            (Region::create(window)?, Doorbell::pair()?);
        let memfd = Arc::new(memfd);
        let memory = ClientMemory::new(region, keeps_memfd.then(|| memfd.clone()));
        Ok((
            Self::Client { memory: memory.clone(), doorbell, gone: false.into() },
            ClientFiles {
                memfd,
                doorbell: application_doorbell,
                max_message: params.max_message(window),
                memory,
            },
        ))
    }

    #[inline]
    fn region(&self) -> &Region {
        match self {
            Self::Client { memory, .. } => &memory.region,
            Self::Tunnel(channel) => &channel.region,
            Self::Trunk(trunk) => &trunk.region,
        }
    }

    /// After a fragment of `len` bytes at `at`, prefetches the next one if the fragment was full.
    #[inline]
    fn prefetch_next(&self, ring: Ring, at: Offset, len: usize) {
        if len >= FULL_FRAGMENT {
            self.region().prefetch(ring, at + len, len);
        }
    }

    /// The flag that is set when the application, the tunnel or the multiplexer has closed the channel.
    #[inline]
    fn gone(&self) -> &AtomicBool {
        match self {
            Self::Client { gone, .. } => gone,
            Self::Tunnel(channel) => &channel.gone,
            Self::Trunk(trunk) => &trunk.gone,
        }
    }

    pub(crate) fn doorbell(&self) -> Option<&Doorbell> {
        if let Self::Client { doorbell, .. } = self { Some(doorbell) } else { None }
    }

    #[inline]
    pub(crate) fn tunnel_channel(&self) -> Option<&TunnelChannel> {
        if let Self::Tunnel(channel) = self { Some(channel) } else { None }
    }

    /// Drains a readable doorbell, and records if the application has closed its end. `hung_up` is
    /// whether epoll reported a hang-up.
    pub(crate) fn answer_doorbell(&self, hung_up: bool) {
        if self.doorbell().is_some_and(|doorbell| !doorbell.drain()) || hung_up {
            self.gone().store(true, Relaxed);
        }
    }
}

impl Rings for SharedRings {
    type FollowUp = FollowUp;

    fn window(&self) -> Window {
        self.region().window()
    }

    #[inline]
    fn read(&self, at: Offset, into: &mut [u8]) {
        self.region().read(Ring::Send, at, into);
        self.prefetch_next(Ring::Send, at, into.len());
    }

    #[inline]
    fn lend(&self, at: Offset, len: usize) -> Option<&[AtomicU8]> {
        self.region().lend(Ring::Send, at, len)
    }

    #[inline]
    fn write(&self, at: Offset, bytes: &[u8]) {
        self.region().write(Ring::Receive, at, bytes);
        self.prefetch_next(Ring::Receive, at, bytes.len());
    }

    #[inline]
    fn application(&self) -> (Offset, ChannelState) {
        let (written, state) = self.region().control_block().application();
        (written, ChannelState { gone: self.gone().load(Relaxed), ..state })
    }

    #[inline]
    fn publish(&self, now: Instant, id: ChannelId, progress: Progress, follow_up: &mut FollowUp) {
        match self {
            Self::Client { memory, doorbell, .. } => {
                follow_up.core_request =
                    follow_up.core_request.max(memory.publish(now, progress, doorbell))
            }
            Self::Trunk(trunk) => {
                let _ = trunk.region.control_block().publish(progress);
                follow_up.trunk_progress.push(trunk.node);
            }
            Self::Tunnel(channel) => {
                let _ = channel.region.control_block().publish(progress);
                let consumed = channel.region.control_block().application().1.consumed;
                if progress.filled > consumed || progress.peer.gone {
                    follow_up.tunnel_arrivals.push(id);
                }
            }
        }
    }

    fn park(&self) {
        self.region().control_block().park();
    }

    fn unpark(&self) {
        self.region().control_block().unpark();
        self.region().hints().worker_runs_on(sched_getcpu());
    }
}
