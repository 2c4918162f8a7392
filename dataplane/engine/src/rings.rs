//! A channel's shared memory and bell, as the transport sees them.

use std::cell::Cell;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::thread::sched_getcpu;
use senic_ipc::{Bell, Region, Ring};
use senic_transport::{Instant, Rings};
use senic_wire::{ChannelState, Offset, Progress, Style, Window};

use crate::cosched::Mailbox;
use crate::tunnel::Duct;

thread_local! {
    /// This thread has news for an application that shares its core.
    pub(crate) static GIVE_WAY: Cell<bool> = const { Cell::new(false) };
    /// When this thread's worker last read the clock.
    pub(crate) static NOW: Cell<Instant> = const { Cell::new(Instant(0)) };
}

pub(crate) enum SharedRings {
    Client {
        mailbox: Arc<Mailbox>,
        bell: Bell,
        /// The application's end of the bell has closed. Only the home worker touches this.
        gone: AtomicBool,
    },
    Tunnel(Arc<Duct>),
}

/// What the application gets.
pub(crate) struct ClientFiles {
    pub(crate) memory: OwnedFd,
    pub(crate) bell: Bell,
    pub(crate) max_message: usize,
    /// Not for the application.
    pub(crate) mailbox: Arc<Mailbox>,
}

impl SharedRings {
    pub(crate) fn new(window: Window, style: Style) -> io::Result<(Self, ClientFiles)> {
        let ((region, memory), (bell, theirs)) = (Region::create(window)?, Bell::pair()?);
        let mailbox = Mailbox::new(region);
        Ok((
            Self::Client { mailbox: mailbox.clone(), bell, gone: false.into() },
            ClientFiles { memory, bell: theirs, max_message: style.max_message(window), mailbox },
        ))
    }

    #[inline]
    fn region(&self) -> &Region {
        match self {
            Self::Client { mailbox, .. } => &mailbox.region,
            Self::Tunnel(duct) => &duct.region,
        }
    }

    #[inline]
    fn gone(&self) -> &AtomicBool {
        match self {
            Self::Client { gone, .. } => gone,
            Self::Tunnel(duct) => &duct.gone,
        }
    }

    pub(crate) fn bell(&self) -> Option<&Bell> {
        if let Self::Client { bell, .. } = self { Some(bell) } else { None }
    }

    #[inline]
    pub(crate) fn duct(&self) -> Option<&Duct> {
        if let Self::Tunnel(duct) = self { Some(duct) } else { None }
    }

    /// Call it when the bell is readable. `hung_up` is what epoll said of it.
    pub(crate) fn answer_bell(&self, hung_up: bool) {
        if self.bell().is_some_and(|bell| !bell.silence()) || hung_up {
            self.gone().store(true, Relaxed);
        }
    }
}

impl Rings for SharedRings {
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
        let (written, state) = self.region().board().application();
        (written, ChannelState { gone: self.gone().load(Relaxed), ..state })
    }

    #[inline]
    fn publish(&self, progress: Progress) {
        let sleeps = self.region().board().publish(progress);
        match self {
            Self::Client { mailbox, bell, .. } => {
                let notes = mailbox.region.notes();
                if sleeps {
                    bell.ring();
                }
                let shares_core = sleeps && notes.worker_runs_on(sched_getcpu());
                GIVE_WAY.set(GIVE_WAY.get() || shares_core || notes.wants_core(&progress));
                mailbox.on_filled(NOW.get(), progress.filled);
            }
            Self::Tunnel(duct) => duct.on_progress(progress),
        }
    }

    fn park(&self) {
        self.region().board().park();
    }

    fn unpark(&self) {
        self.region().board().unpark();
        self.region().notes().worker_runs_on(sched_getcpu());
    }
}
