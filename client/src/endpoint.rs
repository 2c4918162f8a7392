//! The application's end of a channel: the state that its reader and writer share, and how they
//! wait for the worker and notify it.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant};

use senic_ipc::control::ChannelInfo;
use senic_ipc::{
    AdaptiveSpin, Doorbell, DoorbellWaiters, ForkGuard, Half, ReadinessFd, Region, WaitPolicy,
};
use senic_wire::{ChannelState, Fault, Offset, Progress};

use crate::Driver;
use crate::interrupt::retry_when_readable;

/// How often a thread that spins without limit checks whether the daemon is alive, whether its wait
/// policy has changed, and whether its timeout has passed.
const SPIN_CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// The longest that a wait keeps yielding its core to a worker before it sleeps. Each time that the
/// worker yields the core back with nothing ready costs the worker two context switches.
const MAX_YIELD_TIME: Duration = Duration::from_micros(200);

/// The most yields of a writer before it sleeps. A writer waits for a large part of its ring to be
/// sent, and the worker that has to send it needs the core.
const MAX_WRITER_YIELDS: u32 = 1;

/// A yield that takes longer than this shows that another busy thread shares the core. Only a
/// sleeping thread gets the core back from such a thread in time.
const SLOW_YIELD: Duration = Duration::from_millis(1);
/// How many waits sleep at once, without yielding, after a slow yield.
const SLEEPS_AFTER_SLOW_YIELD: u32 = 64;

/// How long to sleep before trying again to run an embedded engine that another thread is running.
const DRIVER_RETRY: Duration = Duration::from_millis(1);

/// The time from which [`ADAPTIVE_SPIN`] counts.
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

thread_local! {
    /// The calling thread's extra spin time. Its budget is the thread's, however many channels the
    /// thread waits on.
    static ADAPTIVE_SPIN: Cell<AdaptiveSpin> = Cell::default();
}

/// The state that a channel's reader and writer share.
pub(crate) struct Endpoint {
    pub(crate) info: ChannelInfo,
    /// The memory shared with the worker: the control block, the scheduling hints and both rings.
    pub(crate) region: Region,
    pub(crate) fork_guard: ForkGuard,
    doorbell: Doorbell,
    waiters: DoorbellWaiters,
    /// Set once the worker's end of the doorbell has closed. The progress in the control block is
    /// then final.
    doorbell_closed: AtomicBool,
    /// The embedded engine that serves the channel; `None` if a daemon does.
    driver: Option<Arc<dyn Driver>>,
}

/// Holds one half's descriptor for `poll`, which is created when the application first asks for it.
pub(crate) type ReadinessSlot = OnceLock<Arc<ReadinessFd>>;

/// The settings and state of one half's waits.
pub(crate) struct Waiter {
    half: Half,
    /// The C API shares this slot, so that it can reach the descriptor while the half is locked.
    pub(crate) readiness: Arc<ReadinessSlot>,
    /// How long one wait may last; `None` means no limit.
    pub(crate) timeout: Option<Duration>,
    pub(crate) nonblocking: bool,
    /// A signal interrupts a wait.
    pub(crate) interruptible: bool,
    /// How many more waits skip yielding and sleep at once, because of a slow yield.
    sleeps_left: AtomicU32,
}

impl Waiter {
    pub(crate) fn new(half: Half) -> Self {
        Self {
            half,
            readiness: Arc::default(),
            timeout: None,
            nonblocking: false,
            interruptible: false,
            sleeps_left: 0.into(),
        }
    }

    /// Whether a wait can fail with `WouldBlock`, `TimedOut` or `Interrupted`.
    #[inline]
    pub(crate) fn has_wait_limit(&self) -> bool {
        self.nonblocking || self.interruptible || self.timeout.is_some()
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
            doorbell_closed: false.into(),
            driver,
        })
    }

    /// Returns the descriptor in a half's `slot`, and creates it on first use.
    pub(crate) fn readiness<'a>(
        &self,
        slot: &'a ReadinessSlot,
    ) -> io::Result<&'a Arc<ReadinessFd>> {
        match slot.get() {
            Some(existing) => Ok(existing),
            None => ReadinessFd::new(&self.doorbell).map(|new| slot.get_or_init(|| new.into())),
        }
    }

    #[inline]
    pub(crate) fn window(&self) -> usize {
        self.region.window().bytes()
    }

    /// What the worker has last published. A closed doorbell counts as the fault `Stopped`.
    #[inline]
    pub(crate) fn progress(&self) -> Progress {
        let doorbell_closed = self.doorbell_closed.load(Acquire);
        let progress = self.region.control_block().progress();
        Progress { fault: progress.fault.or(doorbell_closed.then_some(Fault::Stopped)), ..progress }
    }

    /// Whether the channel has no fault, and the peer's application has not closed it.
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        let progress = self.progress();
        progress.fault.is_none() && !progress.peer.gone
    }

    /// Makes sure that the worker sees a change to the control block, by ringing the doorbell if
    /// the channel is parked.
    #[inline]
    pub(crate) fn notify(&self) {
        if self.region.control_block().take_worker_wake_request() {
            self.doorbell.ring();
            self.driver.iter().for_each(|driver| driver.on_doorbell());
        }
    }

    /// Sets the flags of `state` in the control block, and notifies the worker.
    pub(crate) fn set_flags(&self, state: ChannelState) -> io::Result<()> {
        self.fork_guard.check()?;
        self.region.control_block().set_flags(state);
        self.notify();
        self.poll_engine()
    }

    /// Polls an embedded engine once. Does nothing if a daemon serves the channel.
    #[inline]
    pub(crate) fn poll_engine(&self) -> io::Result<()> {
        self.driver.iter().try_for_each(|driver| driver.drive(None, &mut || true).map(drop))
    }

    /// Waits until `ready` returns true or the channel has a fault, and returns the progress then.
    /// Only a change of flags, or the half's counter reaching `at`, wakes the thread, so `ready`
    /// must depend on nothing else. The counter is `filled` for the reader and `freed` for the
    /// writer.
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
            return self.poll_ready(waiter, at, ready).map(|()| self.progress());
        }
        if waiter.interruptible {
            let (readiness, attempt) =
                (self.readiness(&waiter.readiness)?, || self.poll_ready(waiter, at, ready));
            return retry_when_readable(readiness.as_fd(), waiter.timeout, attempt)
                .map(|()| self.progress());
        }
        let deadline = waiter.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let (hints, mut may_spin) = (self.region.hints().of(waiter.half), true);
        // When an adaptive spin began, and its usual length.
        let (mut adaptive, mut outcome) = (None, Ok(()));
        while !ready() {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            match &self.driver {
                Some(driver) if driver.drive(left, &mut ready)? => {}
                Some(_) => self.sleep(waiter.half, at, Some(DRIVER_RETRY), ready),
                None if may_spin => {
                    let WaitPolicy { spin, yields, adapts } = hints.wait_policy();
                    adaptive = spin.filter(|_| adapts).map(|usual| (EPOCH.elapsed(), usual));
                    let spin = adaptive.map(|(_, usual)| ADAPTIVE_SPIN.get().limit(usual)).or(spin);
                    let limit =
                        spin.unwrap_or(SPIN_CHECK_INTERVAL).min(left.unwrap_or(Duration::MAX));
                    hints.set_thread(self.thread_id());
                    hints.add_spin(self.spin(waiter, yields.then_some(at), limit, ready));
                    may_spin = spin.is_none();
                    if may_spin && !ready() && self.doorbell.is_hung_up() {
                        self.doorbell_closed.store(true, Release);
                    }
                }
                None => self.sleep(waiter.half, at, left, ready),
            }
            if left.is_some_and(|left| left.is_zero()) && !ready() {
                outcome = Err(self.error(io::ErrorKind::TimedOut, "the timeout has passed"));
                break;
            }
        }
        if let Some((began, usual)) = adaptive {
            let (now, mut spin) = (EPOCH.elapsed(), ADAPTIVE_SPIN.get());
            spin.on_wait_end(now, now - began, usual);
            if outcome.is_err() {
                spin.on_timeout();
            }
            ADAPTIVE_SPIN.set(spin);
        }
        outcome.map(|()| self.progress())
    }

    /// The non-blocking form of a wait. Unless `ready`, it asks to be woken at `at` and fails with
    /// `WouldBlock`. Only then does it leave the half's readiness fd unreadable.
    fn poll_ready(&self, waiter: &Waiter, at: Offset, ready: impl Fn() -> bool) -> io::Result<()> {
        self.poll_engine()?;
        if ready() {
            return Ok(());
        }
        let record_hangup =
            |is_connected: bool| _ = self.doorbell_closed.fetch_or(!is_connected, Release);
        let readiness = waiter.readiness.get();
        readiness.into_iter().for_each(|readiness| record_hangup(readiness.clear()));
        self.waiters.arm(self.region.control_block(), (waiter.half, at), || {
            record_hangup(self.doorbell.drain())
        });
        if !ready() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        readiness.into_iter().for_each(|readiness| readiness.set(&self.doorbell));
        Ok(())
    }

    /// Busy-polls until `ready` or `limit`, and returns the time spent. If `yields_until` is set
    /// and the thread is on a worker's core, it yields the core between polls. The channel's owner
    /// worker yields it back when the counter reaches `yields_until`, so neither side needs the
    /// doorbell.
    fn spin(
        &self,
        waiter: &Waiter,
        yields_until: Option<Offset>,
        limit: Duration,
        ready: impl Fn() -> bool,
    ) -> Duration {
        let (hints, start, mut waited) = (self.region.hints(), Instant::now(), Duration::ZERO);
        let core = rustix::thread::sched_getcpu();
        let shares_owner_core = hints.application_runs_on(core);
        if yields_until.is_none() || !self.info.worker_cores.contains(&core) {
            while !ready() && waited < limit {
                std::hint::spin_loop();
                waited = start.elapsed();
            }
        } else if waiter.sleeps_left.load(Relaxed) > 0 {
            waiter.sleeps_left.fetch_sub(1, Relaxed);
        } else {
            let mut slowest = Duration::ZERO;
            hints.yield_until(waiter.half, yields_until.filter(|_| shares_owner_core));
            let mut yields =
                0..if matches!(waiter.half, Half::Writer) { MAX_WRITER_YIELDS } else { u32::MAX };
            while !ready() && waited < limit.min(MAX_YIELD_TIME) && yields.next().is_some() {
                std::thread::yield_now();
                let before = std::mem::replace(&mut waited, start.elapsed());
                slowest = slowest.max(waited - before);
            }
            hints.yield_until(waiter.half, None);
            waiter
                .sleeps_left
                .store(if slowest > SLOW_YIELD { SLEEPS_AFTER_SLOW_YIELD } else { 0 }, Relaxed);
        }
        waited
    }

    /// The calling thread's id, cached to avoid a system call. The child of a `fork` has another
    /// id, so it does not use its parent's cache.
    fn thread_id(&self) -> u32 {
        thread_local! {
            static CACHED: Cell<Option<(ForkGuard, u32)>> = const { Cell::new(None) };
        }
        let cached = CACHED.get().filter(|(fork_guard, _)| fork_guard.is_this_process());
        let cached = cached.unwrap_or_else(|| {
            (self.fork_guard, rustix::thread::gettid().as_raw_nonzero().get().cast_unsigned())
        });
        CACHED.set(Some(cached));
        cached.1
    }

    /// Sleeps on the doorbell, and records that in the scheduling hints.
    fn sleep(&self, half: Half, at: Offset, limit: Option<Duration>, ready: impl Fn() -> bool) {
        let (hints, start) = (self.region.hints().of(half), Instant::now());
        hints.set_asleep(true);
        self.waiters.sleep(self.region.control_block(), (half, at), limit, ready, || {
            if !self.doorbell.listen(limit) {
                self.doorbell_closed.store(true, Release);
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
            Fault::PeerRestarted
            | Fault::PeerStopped
            | Fault::PeerShutDown
            | Fault::RemovedByPeer => io::ErrorKind::ConnectionReset,
            Fault::PeerMisbehaved | Fault::Corrupted => io::ErrorKind::InvalidData,
            Fault::Stopped | Fault::Revoked => io::ErrorKind::ConnectionAborted,
        };
        self.error(kind, fault)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if self.fork_guard.is_this_process() {
            self.doorbell.hang_up();
        }
    }
}
