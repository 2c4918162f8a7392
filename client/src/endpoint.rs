//! What a channel's two halves share: its memory, and the ways to wait and to be noticed.

use std::cell::Cell;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use senic_ipc::control::ChannelInfo;
use senic_ipc::{Doorbell, DoorbellWaiters, ForkGuard, Half, ReadinessFd, Region, WaitPolicy};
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
    pub(crate) info: ChannelInfo,
    pub(crate) region: Region,
    pub(crate) fork_guard: ForkGuard,
    doorbell: Doorbell,
    waiters: DoorbellWaiters,
    /// For each [`Half`], its descriptor for `poll`, once the application has asked for that.
    readiness: [OnceLock<Arc<ReadinessFd>>; 2],
    /// The doorbell's other end has closed, so the progress is final.
    orphaned: AtomicBool,
    driver: Option<Arc<dyn Driver>>,
}

/// How one half waits.
pub(crate) struct Waiter {
    half: Half,
    pub(crate) timeout: Option<Duration>,
    pub(crate) nonblocking: bool,
    sleeps_left: AtomicU32,
}

impl Waiter {
    pub(crate) fn new(half: Half) -> Self {
        Self { half, timeout: None, nonblocking: false, sleeps_left: 0.into() }
    }

    #[inline]
    pub(crate) fn may_give_up(&self) -> bool {
        self.nonblocking || self.timeout.is_some()
    }
}

impl Endpoint {
    pub(crate) fn new(
        info: ChannelInfo,
        memory: &OwnedFd,
        doorbell: OwnedFd,
        driver: Option<Arc<dyn Driver>>,
    ) -> io::Result<Self> {
        let (region, waiters) = (Region::open(memory)?, DoorbellWaiters::default());
        Ok(Self {
            info,
            region,
            fork_guard: ForkGuard::this_process()?,
            doorbell: doorbell.into(),
            waiters,
            readiness: Default::default(),
            orphaned: false.into(),
            driver,
        })
    }

    /// The half's descriptor for `poll`, which is made on first use.
    pub(crate) fn readiness(&self, half: Half) -> io::Result<&Arc<ReadinessFd>> {
        let slot = &self.readiness[half as usize];
        match slot.get() {
            Some(made) => Ok(made),
            None => ReadinessFd::new(&self.doorbell).map(|new| slot.get_or_init(|| new.into())),
        }
    }

    #[inline]
    pub(crate) fn window(&self) -> usize {
        self.region.window().bytes()
    }

    #[inline]
    pub(crate) fn progress(&self) -> Progress {
        let orphaned = self.orphaned.load(Acquire);
        let progress = self.region.control_block().progress();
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
        if self.region.control_block().worker_needs_doorbell() {
            self.doorbell.ring();
            self.driver.iter().for_each(|driver| driver.on_doorbell());
        }
    }

    pub(crate) fn raise(&self, state: ChannelState) -> io::Result<()> {
        self.fork_guard.check()?;
        self.region.control_block().raise(state);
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
        let (hints, mut may_spin) = (self.region.hints().of(waiter.half), true);
        while !ready() {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            match &self.driver {
                Some(driver) if driver.drive(left, &mut ready)? => {}
                Some(_) => self.sleep(waiter.half, at, Some(DRIVER_RETRY), ready),
                None if may_spin => {
                    let WaitPolicy { spin, yields } = hints.wait_policy();
                    let limit = spin.unwrap_or(SPIN_STEP).min(left.unwrap_or(Duration::MAX));
                    hints.set_thread(self.this_thread());
                    hints.add_spin(self.spin(waiter, yields.then_some(at), limit, ready));
                    may_spin = spin.is_none();
                    if may_spin && !ready() && self.doorbell.is_hung_up() {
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
        let readiness = self.readiness[waiter.half as usize].get();
        readiness.into_iter().for_each(|readiness| note(readiness.clear()));
        self.waiters
            .arm(self.region.control_block(), (waiter.half, at), || note(self.doorbell.drain()));
        if !ready() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        readiness.into_iter().for_each(|readiness| readiness.set(&self.doorbell));
        Ok(())
    }

    /// Spins, and returns for how long. On a worker's core it may hand that over. The home worker
    /// hands it back when the counter reaches `yields_until`, which spares both the doorbell.
    fn spin(
        &self,
        waiter: &Waiter,
        yields_until: Option<Offset>,
        limit: Duration,
        ready: impl Fn() -> bool,
    ) -> Duration {
        let (hints, start, mut waited) = (self.region.hints(), Instant::now(), Duration::ZERO);
        let core = rustix::thread::sched_getcpu();
        let is_home = hints.application_runs_on(core);
        if yields_until.is_none() || !self.info.worker_cores.contains(&core) {
            while !ready() && waited < limit {
                std::hint::spin_loop();
                waited = start.elapsed();
            }
        } else if waiter.sleeps_left.load(Relaxed) > 0 {
            waiter.sleeps_left.fetch_sub(1, Relaxed);
        } else {
            let mut slowest = Duration::ZERO;
            hints.yield_until(waiter.half, yields_until.filter(|_| is_home));
            while !ready() && waited < limit.min(LONGEST_YIELDING) {
                std::thread::yield_now();
                let before = std::mem::replace(&mut waited, start.elapsed());
                slowest = slowest.max(waited - before);
            }
            hints.yield_until(waiter.half, None);
            waiter
                .sleeps_left
                .store(if slowest > SLOW_YIELD { CROWDED_SLEEPS } else { 0 }, Relaxed);
        }
        waited
    }

    /// Its id, without a system call. The child of a fork has another.
    fn this_thread(&self) -> u32 {
        thread_local! {
            static KNOWN: Cell<Option<(ForkGuard, u32)>> = const { Cell::new(None) };
        }
        let known = KNOWN.get().filter(|(fork_guard, _)| fork_guard.is_this_process());
        let known = known.unwrap_or_else(|| {
            (self.fork_guard, rustix::thread::gettid().as_raw_nonzero().get().cast_unsigned())
        });
        KNOWN.set(Some(known));
        known.1
    }

    fn sleep(&self, half: Half, at: Offset, limit: Option<Duration>, ready: impl Fn() -> bool) {
        let (hints, start) = (self.region.hints().of(half), Instant::now());
        hints.set_asleep(true);
        self.waiters.sleep(self.region.control_block(), (half, at), limit, ready, || {
            if !self.doorbell.listen(limit) {
                self.orphaned.store(true, Release);
            }
        });
        hints.set_asleep(false);
        hints.add_sleep(start.elapsed());
    }

    pub(crate) fn error(&self, kind: io::ErrorKind, cause: impl std::fmt::Display) -> io::Error {
        io::Error::new(kind, format!("channel with {}: {cause}", self.info.peer))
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
