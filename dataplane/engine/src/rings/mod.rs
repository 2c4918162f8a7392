//! A channel's shared memory and doorbell, as the transport sees them.

mod client;
mod tunnel;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::thread::sched_getcpu;
use senic_ipc::{Doorbell, Region, Ring};
use senic_transport::{Instant, Rings};
use senic_wire::{ChannelId, ChannelParams, ChannelState, Offset, Progress, Window};

pub(crate) use self::client::{ArrivalTrigger, ClientMemory};
pub(crate) use self::tunnel::TunnelChannel;

/// What a worker's thread has to do for the channels that have made progress in a poll.
#[derive(Default)]
pub(crate) struct FollowUp {
    /// An application that shares the worker's core has data, or room, and waits for the core.
    pub(crate) should_yield: bool,
    /// The tunnel channels that have packets for the kernel, or have been closed by their peer.
    pub(crate) tunnel_arrivals: Vec<ChannelId>,
}

pub(crate) enum SharedRings {
    Client {
        memory: Arc<ClientMemory>,
        doorbell: Doorbell,
        /// The application's end of the doorbell has closed. Only the owner worker touches this.
        gone: AtomicBool,
    },
    Tunnel(Arc<TunnelChannel>),
}

/// What the application gets.
pub(crate) struct ClientFiles {
    pub(crate) memfd: OwnedFd,
    pub(crate) doorbell: Doorbell,
    pub(crate) max_message: usize,
    /// Not for the application.
    pub(crate) memory: Arc<ClientMemory>,
}

impl SharedRings {
    pub(crate) fn new(window: Window, params: ChannelParams) -> io::Result<(Self, ClientFiles)> {
        let ((region, memfd), (doorbell, theirs)) = (Region::create(window)?, Doorbell::pair()?);
        let memory = ClientMemory::new(region);
        Ok((
            Self::Client { memory: memory.clone(), doorbell, gone: false.into() },
            ClientFiles {
                memfd,
                doorbell: theirs,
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
        }
    }

    #[inline]
    fn gone(&self) -> &AtomicBool {
        match self {
            Self::Client { gone, .. } => gone,
            Self::Tunnel(channel) => &channel.gone,
        }
    }

    pub(crate) fn doorbell(&self) -> Option<&Doorbell> {
        if let Self::Client { doorbell, .. } = self { Some(doorbell) } else { None }
    }

    #[inline]
    pub(crate) fn tunnel_channel(&self) -> Option<&TunnelChannel> {
        if let Self::Tunnel(channel) = self { Some(channel) } else { None }
    }

    /// Call it when the doorbell is readable. `hung_up` is what epoll said of it.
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
    }

    #[inline]
    fn write(&self, at: Offset, bytes: &[u8]) {
        self.region().write(Ring::Receive, at, bytes);
    }

    #[inline]
    fn application(&self) -> (Offset, ChannelState) {
        let (written, state) = self.region().control_block().application();
        (written, ChannelState { gone: self.gone().load(Relaxed), ..state })
    }

    #[inline]
    fn publish(&self, now: Instant, id: ChannelId, progress: Progress, follow_up: &mut FollowUp) {
        let sleeps = self.region().control_block().publish(progress);
        match self {
            Self::Client { memory, doorbell, .. } => {
                let hints = memory.region.hints();
                if sleeps {
                    doorbell.ring();
                }
                let shares_core = sleeps && hints.worker_runs_on(sched_getcpu());
                follow_up.should_yield |= shares_core || hints.wants_core(&progress);
                memory.on_filled(now, progress.filled);
            }
            Self::Tunnel(channel) => {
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
