//! What a channel's two halves share: its memory, and the ways to wait and to be noticed.

use std::cell::Cell;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use senic_ipc::control::Particulars;
use senic_ipc::{Bell, Half, Latch, Manner, Owner, Region, Sleepers};
use senic_wire::{ChannelState, Fault, Offset, Progress};

use crate::Driver;

/// How often a thread that spins for ever looks at the daemon, its policy and the timeout.
const SPIN_STEP: Duration = Duration::from_millis(10);

/// Each time that the worker hands the core back in vain costs it two switches.
const LONGEST_YIELDING: Duration = Duration::from_micros(200);

/// A yield that takes this long has met a thread that keeps the core, and from which only a sleeper
/// is woken in time. The next so many waits are sleeps.
const SLOW_YIELD: Duration = Duration::from_millis(1);
const CROWDED_SLEEPS: u32 = 64;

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

/// How one half waits.
pub(crate) struct Waiter {
    half: Half,
    pub(crate) timeout: Option<Duration>,
    pub(crate) nonblocking: bool,
    latch: OnceLock<Arc<Latch>>,
    sleeps_left: AtomicU32,
}

impl Waiter {
    pub(crate) fn new(half: Half) -> Self {
        Self {
            half,
            timeout: None,
            nonblocking: false,
            latch: OnceLock::new(),
            sleeps_left: 0.into(),
        }
    }

    #[inline]
    pub(crate) fn may_give_up(&self) -> bool {
        self.nonblocking || self.timeout.is_some()
    }

    pub(crate) fn latch(&self, endpoint: &Endpoint) -> io::Result<&Arc<Latch>> {
        match self.latch.get() {
            Some(latch) => Ok(latch),
            None => Latch::new(&endpoint.bell).map(|new| self.latch.get_or_init(|| new.into())),
        }
    }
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
            self.driver.iter().for_each(|driver| driver.on_bell());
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
        self.driver.iter().try_for_each(|driver| driver.drive(None, &mut || true).map(drop))
    }

    /// Waits until `ready` or a fault. `ready` may depend only on the flags, and on the half's
    /// counter reaching `at`.
    pub(crate) fn wait(
        &self,
        waiter: &Waiter,
        at: Offset,
        ready: impl Fn(&Progress) -> bool,
    ) -> io::Result<Progress> {
        let mut ready = || {
            let progress = self.progress();
            progress.fault.is_some() || ready(&progress)
        };
        if waiter.nonblocking {
            return self.glance(waiter, at, ready).map(|()| self.progress());
        }
        let deadline = waiter.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let (notes, mut may_spin) = (self.region.notes().of(waiter.half), true);
        while !ready() {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            match &self.driver {
                Some(driver) if driver.drive(left, &mut ready)? => {}
                Some(_) => self.sleep(waiter.half, at, Some(DRIVER_RETRY), ready),
                None if may_spin => {
                    let Manner { spin, yields } = notes.manner();
                    let limit = spin.unwrap_or(SPIN_STEP).min(left.unwrap_or(Duration::MAX));
                    notes.sign(self.this_thread());
                    notes.add_spin(self.spin(waiter, yields.then_some(at), limit, ready));
                    may_spin = spin.is_none();
                    if may_spin && !ready() && self.bell.is_abandoned() {
                        self.orphaned.store(true, Release);
                    }
                }
                None => self.sleep(waiter.half, at, left, ready),
            }
            if left.is_some_and(|left| left.is_zero()) && !ready() {
                return Err(self.error(io::ErrorKind::TimedOut, "the timeout has passed"));
            }
        }
        Ok(self.progress())
    }

    /// Leaves the half's latch unreadable only if it fails with `WouldBlock`.
    fn glance(&self, waiter: &Waiter, at: Offset, ready: impl Fn() -> bool) -> io::Result<()> {
        self.push()?;
        if ready() {
            return Ok(());
        }
        let note = |is_there: bool| _ = self.orphaned.fetch_or(!is_there, Release);
        waiter.latch.get().into_iter().for_each(|latch| note(latch.clear()));
        self.sleepers.arm(self.region.board(), (waiter.half, at), || note(self.bell.silence()));
        if !ready() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        waiter.latch.get().into_iter().for_each(|latch| latch.set(&self.bell));
        Ok(())
    }

    /// Spins, and returns for how long. On a worker's core it may hand that over. The home worker
    /// hands it back when the counter reaches `yields_until`, which spares both the bell.
    fn spin(
        &self,
        waiter: &Waiter,
        yields_until: Option<Offset>,
        limit: Duration,
        ready: impl Fn() -> bool,
    ) -> Duration {
        let (notes, start, mut waited) = (self.region.notes(), Instant::now(), Duration::ZERO);
        let core = rustix::thread::sched_getcpu();
        let is_home = notes.application_runs_on(core);
        if yields_until.is_none() || !self.particulars.worker_cores.contains(&core) {
            while !ready() && waited < limit {
                std::hint::spin_loop();
                waited = start.elapsed();
            }
        } else if waiter.sleeps_left.load(Relaxed) > 0 {
            waiter.sleeps_left.fetch_sub(1, Relaxed);
        } else {
            let mut slowest = Duration::ZERO;
            notes.yield_until(waiter.half, yields_until.filter(|_| is_home));
            while !ready() && waited < limit.min(LONGEST_YIELDING) {
                std::thread::yield_now();
                let before = std::mem::replace(&mut waited, start.elapsed());
                slowest = slowest.max(waited - before);
            }
            notes.yield_until(waiter.half, None);
            waiter
                .sleeps_left
                .store(if slowest > SLOW_YIELD { CROWDED_SLEEPS } else { 0 }, Relaxed);
        }
        waited
    }

    /// Its id, without a system call. The child of a fork has another.
    fn this_thread(&self) -> u32 {
        thread_local! {
            static KNOWN: Cell<Option<(Owner, u32)>> = const { Cell::new(None) };
        }
        let known = KNOWN.get().filter(|(owner, _)| owner.is_this_process());
        let known = known.unwrap_or_else(|| {
            (self.owner, rustix::thread::gettid().as_raw_nonzero().get().cast_unsigned())
        });
        KNOWN.set(Some(known));
        known.1
    }

    fn sleep(&self, half: Half, at: Offset, limit: Option<Duration>, ready: impl Fn() -> bool) {
        let (notes, start) = (self.region.notes().of(half), Instant::now());
        notes.set_asleep(true);
        self.sleepers.sleep(self.region.board(), (half, at), limit, ready, || {
            if !self.bell.listen(limit) {
                self.orphaned.store(true, Release);
            }
        });
        notes.set_asleep(false);
        notes.add_sleep(start.elapsed());
    }

    pub(crate) fn error(&self, kind: io::ErrorKind, cause: impl std::fmt::Display) -> io::Error {
        io::Error::new(kind, format!("channel with {}: {cause}", self.particulars.peer))
    }

    pub(crate) fn fault(&self, fault: Fault) -> io::Error {
        let kind = match fault {
            Fault::PeerSilent => io::ErrorKind::HostUnreachable,
            Fault::PeerRestarted | Fault::PeerStopped => io::ErrorKind::ConnectionReset,
            Fault::PeerMisbehaved | Fault::Corrupted => io::ErrorKind::InvalidData,
            Fault::Stopped | Fault::Revoked => io::ErrorKind::ConnectionAborted,
        };
        self.error(kind, fault)
    }
}
