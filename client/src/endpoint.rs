//! What a channel's two halves share: its memory, and the ways to wait and to be noticed.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use senic_ipc::control::Particulars;
use senic_ipc::{Bell, Half, Owner, Region, Sleepers};
use senic_wire::{ChannelState, Fault, Offset, Progress};

use crate::Driver;

/// How long to spin before sleeping: a round trip in a rack, and about what a wake-up costs.
const SPIN: Duration = Duration::from_micros(50);

/// How soon to try again for an embedded engine that another thread is running.
const DRIVER_RETRY: Duration = Duration::from_millis(1);

pub(crate) struct Endpoint {
    pub(crate) particulars: Particulars,
    pub(crate) region: Region,
    pub(crate) owner: Owner,
    bell: Bell,
    sleepers: Sleepers,
    /// The bell's other end has closed, so the progress is final.
    orphaned: AtomicBool,
    driver: Option<Arc<dyn Driver>>,
}

impl Endpoint {
    pub(crate) fn new(
        particulars: Particulars,
        memory: &OwnedFd,
        bell: OwnedFd,
        driver: Option<Arc<dyn Driver>>,
    ) -> io::Result<Self> {
        let (region, sleepers) = (Region::open(memory)?, Sleepers::default());
        Ok(Self {
            particulars,
            region,
            owner: Owner::this_process()?,
            bell: bell.into(),
            sleepers,
            orphaned: false.into(),
            driver,
        })
    }

    #[inline]
    pub(crate) fn window(&self) -> usize {
        self.region.window().bytes()
    }

    #[inline]
    pub(crate) fn progress(&self) -> Progress {
        let orphaned = self.orphaned.load(Acquire);
        let progress = self.region.board().progress();
        Progress { fault: progress.fault.or(orphaned.then_some(Fault::Stopped)), ..progress }
    }

    /// There is no fault, and the other side has not closed.
    #[inline]
    pub(crate) fn is_sound(&self) -> bool {
        let seen = self.progress();
        seen.fault.is_none() && !seen.peer.gone
    }

    /// Makes sure that the worker sees what has changed on the board.
    #[inline]
    pub(crate) fn notify(&self) {
        if self.region.board().worker_needs_bell() {
            self.bell.ring();
        }
    }

    pub(crate) fn raise(&self, state: ChannelState) -> io::Result<()> {
        self.owner.check()?;
        self.region.board().raise(state);
        self.notify();
        self.push()
    }

    /// Gives an embedded engine one turn. A daemon needs none.
    #[inline]
    pub(crate) fn push(&self) -> io::Result<()> {
        self.driver.iter().try_for_each(|driver| driver.drive(&mut || true).map(drop))
    }

    /// Waits until `ready` or a fault. `ready` may depend only on the flags, and on the half's
    /// counter reaching `at`.
    pub(crate) fn wait(
        &self,
        half: Half,
        at: Offset,
        ready: impl Fn(&Progress) -> bool,
    ) -> io::Result<Progress> {
        let mut ready = || {
            let progress = self.progress();
            progress.fault.is_some() || ready(&progress)
        };
        if self.driver.is_none() {
            self.spin(ready);
        }
        while !ready() {
            match &self.driver {
                Some(driver) if driver.drive(&mut ready)? => {}
                Some(_) => self.sleep(half, at, Some(DRIVER_RETRY), ready),
                None => self.sleep(half, at, None, ready),
            }
        }
        Ok(self.progress())
    }

    fn spin(&self, ready: impl Fn() -> bool) {
        if !self.region.board().application_runs_on(rustix::thread::sched_getcpu()) {
            let start = Instant::now();
            while !ready() && start.elapsed() < SPIN {
                std::hint::spin_loop();
            }
        }
    }

    fn sleep(&self, half: Half, at: Offset, limit: Option<Duration>, ready: impl Fn() -> bool) {
        self.sleepers.sleep(self.region.board(), (half, at), limit, ready, || {
            if !self.bell.listen(limit) {
                self.orphaned.store(true, Release);
            }
        });
    }

    pub(crate) fn error(&self, kind: io::ErrorKind, cause: impl std::fmt::Display) -> io::Error {
        io::Error::new(kind, format!("channel with {}: {cause}", self.particulars.peer))
    }

    pub(crate) fn fault(&self, fault: Fault) -> io::Error {
        let kind = match fault {
            Fault::PeerSilent => io::ErrorKind::TimedOut,
            Fault::PeerRestarted | Fault::PeerStopped => io::ErrorKind::ConnectionReset,
            Fault::PeerMisbehaved | Fault::Corrupted => io::ErrorKind::InvalidData,
            Fault::Stopped | Fault::Revoked => io::ErrorKind::ConnectionAborted,
        };
        self.error(kind, fault)
    }
}
