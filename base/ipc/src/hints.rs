//! Scheduling hints: what a channel's application and the daemon tell each other through shared
//! memory, so that they share CPU cores well.
//!
//! Every hint is advisory. A stale or false value costs time, but never loses a byte or a wake-up.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use rustix::thread::futex;
use senic_wire::{Offset, Progress};

use crate::Half;

/// How a channel's reader or writer waits before it goes to sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WaitPolicy {
    /// How long to busy-poll before sleeping. `None` means never to sleep.
    pub spin: Option<Duration>,
    /// Whether to yield the core while polling, if a worker runs on the same core.
    pub yields: bool,
    /// Whether an [`AdaptiveSpin`](crate::AdaptiveSpin) may lengthen `spin`.
    pub adapts: bool,
}

/// All scheduling hints of one channel. A new channel's are all zero.
#[repr(C)]
pub struct SchedHints {
    cores: CachePadded<CoreHints>,
    /// Indexed by [`Half`].
    halves: [CachePadded<HalfHints>; 2],
}

/// The hints that a worker reads, to take turns with an application on one core.
#[repr(C)]
struct CoreHints {
    /// Indexed by [`Half`]: the offset that the half's counter must reach before the half wants its
    /// core back. Zero while the half is not yielding.
    yield_until: [AtomicU64; 2],
    /// The core that the application last ran on, plus one; zero if unknown.
    application: AtomicU32,
    /// The core that the worker last ran on, plus one; zero if unknown.
    worker: AtomicU32,
    /// Nonzero while the application sleeps on this futex, with a timeout, and not on the doorbell. Taking
    /// turns on one core costs less that way.
    futex: AtomicU32,
}

/// The hints about one half of a channel. The daemon writes `wait_policy`, and the application
/// writes the rest.
#[repr(C)]
pub struct HalfHints {
    /// An encoded [`WaitPolicy`]: the spin time in nanoseconds, or [`SPIN_FOREVER`], in the low 32
    /// bits, and the [`YIELDS`] and [`ADAPTS`] bits above them.
    wait_policy: AtomicU64,
    /// The total time that the half has spent busy-polling.
    spun_ns: AtomicU64,
    /// The total time that the half has spent asleep.
    slept_ns: AtomicU64,
    /// The offset of the first message that the reader has not begun to read. Unused by the writer.
    next_message: AtomicU64,
    /// The id of the last thread that waited on this half, in that thread's own PID namespace; zero
    /// if none has.
    thread: AtomicU32,
    /// Nonzero while the half sleeps.
    asleep: AtomicU32,
}

/// The encoding of a [`WaitPolicy::spin`] of `None`.
const SPIN_FOREVER: u32 = u32::MAX;
/// The bit that encodes [`WaitPolicy::yields`].
const YIELDS: u64 = 1 << 32;
/// The bit that encodes [`WaitPolicy::adapts`].
const ADAPTS: u64 = 1 << 33;

impl SchedHints {
    #[inline]
    pub fn of(&self, half: Half) -> &HalfHints {
        &self.halves[half as usize]
    }

    /// Records the application's core, and returns whether the worker last ran on the same one.
    pub fn application_runs_on(&self, core: usize) -> bool {
        record_core(&self.cores.application, &self.cores.worker, core)
    }

    /// Records the worker's core, and returns whether the application last ran on the same one.
    pub fn worker_runs_on(&self, core: usize) -> bool {
        record_core(&self.cores.worker, &self.cores.application, core)
    }

    /// Asks the worker to yield the core back when the half's counter reaches `at`. `None`
    /// withdraws the request.
    pub fn yield_until(&self, half: Half, at: Option<Offset>) {
        self.cores.yield_until[half as usize].store(at.map_or(0, |at| at.0), Relaxed);
    }

    /// Asks to be woken by the futex, or again by the doorbell. Call it before a wake request is made.
    pub fn set_sleeps_on_futex(&self, uses_futex: bool) {
        self.cores.futex.store(uses_futex.into(), SeqCst);
    }

    /// Sleeps until [`wake_futex`](Self::wake_futex), a signal or the timeout. The daemon's death does not
    /// end the sleep.
    pub fn sleep_on_futex(&self, timeout: Duration) {
        let timeout = futex::Timespec::try_from(timeout).unwrap_or_default();
        let _ = futex::wait(&self.cores.futex, futex::Flags::empty(), 1, Some(&timeout));
    }

    /// Wakes an application that sleeps on the futex. Returns false if it needs the doorbell.
    #[inline]
    pub fn wake_futex(&self) -> bool {
        self.cores.futex.swap(0, SeqCst) != 0
            && futex::wake(&self.cores.futex, futex::Flags::empty(), 1).is_ok()
    }

    /// Whether `progress` reaches the offset that a half which has yielded its core is waiting for.
    #[inline]
    pub fn wants_core(&self, progress: &Progress) -> bool {
        let mut halves = self.cores.yield_until.iter().zip([progress.filled, progress.freed]);
        halves.any(|(at, reached)| (1..=reached.0).contains(&at.load(Relaxed)))
    }
}

fn record_core(ours: &AtomicU32, theirs: &AtomicU32, core: usize) -> bool {
    let core = core as u32 + 1;
    if ours.load(Relaxed) != core {
        ours.store(core, Relaxed);
    }
    theirs.load(Relaxed) == core
}

/// The methods that the application calls.
impl HalfHints {
    pub fn wait_policy(&self) -> WaitPolicy {
        let bits = self.wait_policy.load(Relaxed);
        let spin = Some(bits as u32).filter(|&nanos| nanos != SPIN_FOREVER);
        WaitPolicy {
            spin: spin.map(|nanos| Duration::new(0, nanos)),
            yields: bits & YIELDS != 0,
            adapts: bits & ADAPTS != 0,
        }
    }

    pub fn set_thread(&self, thread: u32) {
        self.thread.store(thread, Relaxed);
    }

    #[inline]
    pub fn set_next_message(&self, at: Offset) {
        self.next_message.store(at.0, Relaxed);
    }

    pub fn set_asleep(&self, asleep: bool) {
        self.asleep.store(asleep.into(), Relaxed);
    }

    pub fn add_spin(&self, time: Duration) {
        add(&self.spun_ns, time);
    }

    pub fn add_sleep(&self, time: Duration) {
        add(&self.slept_ns, time);
    }
}

/// Adds `time` to a total in nanoseconds. Each total has one writer, so a load and a store suffice.
fn add(total: &AtomicU64, time: Duration) {
    total.store(total.load(Relaxed).saturating_add(time.as_nanos() as u64), Relaxed);
}

/// The methods that the daemon calls.
impl HalfHints {
    pub fn set_wait_policy(&self, WaitPolicy { spin, yields, adapts }: WaitPolicy) {
        let nanos =
            spin.map_or(SPIN_FOREVER, |spin| spin.as_nanos().min((SPIN_FOREVER - 1).into()) as u32);
        let flags = (YIELDS * u64::from(yields)) | (ADAPTS * u64::from(adapts));
        self.wait_policy.store(u64::from(nanos) | flags, Relaxed);
    }

    pub fn thread(&self) -> Option<u32> {
        Some(self.thread.load(Relaxed)).filter(|&thread| thread != 0)
    }

    pub fn next_message(&self) -> Offset {
        Offset(self.next_message.load(Relaxed))
    }

    pub fn is_asleep(&self) -> bool {
        self.asleep.load(Relaxed) != 0
    }

    /// The total time that the half has spun, and the total that it has slept. A wait that is still
    /// in progress is not counted.
    pub fn waits(&self) -> [Duration; 2] {
        [&self.spun_ns, &self.slept_ns].map(|total| Duration::from_nanos(total.load(Relaxed)))
    }
}
