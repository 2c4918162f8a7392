//! What the two sides of a channel tell each other so as to share cores well.
//!
//! All of it is advice. A stale or false value costs time, and never a byte or a wake-up.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use senic_wire::{Offset, Progress};

use crate::Half;

/// How a half spends a wait before it sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WaitPolicy {
    /// None is for ever.
    pub spin: Option<Duration>,
    /// It hands the core over if the worker needs the same one.
    pub yields: bool,
}

/// All zeroes is that of a new channel.
#[repr(C)]
pub struct SchedHints {
    cores: CachePadded<Cores>,
    halves: [CachePadded<HalfHints>; 2],
}

/// What a worker reads.
#[repr(C)]
struct Cores {
    /// By [`Half`]: the offset that it yields its core until, or zero.
    yield_until: [AtomicU64; 2],
    /// Where each side last ran, plus one.
    application: AtomicU32,
    worker: AtomicU32,
}

#[repr(C)]
pub struct HalfHints {
    /// The daemon's: nanoseconds or [`FOR_EVER`], and above them [`YIELDS`].
    wait_policy: AtomicU64,
    spun_ns: AtomicU64,
    slept_ns: AtomicU64,
    /// The reader's: where the first message starts that it has not begun.
    next_message: AtomicU64,
    /// The last to wait on it, by the id that it has in its own namespace.
    thread: AtomicU32,
    asleep: AtomicU32,
}

const FOR_EVER: u32 = u32::MAX;
const YIELDS: u64 = 1 << 32;

impl SchedHints {
    #[inline]
    pub fn of(&self, half: Half) -> &HalfHints {
        &self.halves[half as usize]
    }

    /// Notes the application's core, and returns whether it is the worker's too.
    pub fn application_runs_on(&self, core: usize) -> bool {
        note_core(&self.cores.application, &self.cores.worker, core)
    }

    /// Notes the worker's core, and returns whether it is the application's too.
    pub fn worker_runs_on(&self, core: usize) -> bool {
        note_core(&self.cores.worker, &self.cores.application, core)
    }

    /// Asks the worker for the core back when the half's counter reaches `at`.
    pub fn yield_until(&self, half: Half, at: Option<Offset>) {
        self.cores.yield_until[half as usize].store(at.map_or(0, |at| at.0), Relaxed);
    }

    /// Whether a half that has yielded its core has what it waits for.
    #[inline]
    pub fn wants_core(&self, progress: &Progress) -> bool {
        let mut halves = self.cores.yield_until.iter().zip([progress.filled, progress.freed]);
        halves.any(|(at, reached)| (1..=reached.0).contains(&at.load(Relaxed)))
    }
}

fn note_core(ours: &AtomicU32, theirs: &AtomicU32, core: usize) -> bool {
    let core = core as u32 + 1;
    if ours.load(Relaxed) != core {
        ours.store(core, Relaxed);
    }
    theirs.load(Relaxed) == core
}

/// The application's side.
impl HalfHints {
    pub fn wait_policy(&self) -> WaitPolicy {
        let bits = self.wait_policy.load(Relaxed);
        let spin = Some(bits as u32).filter(|&nanos| nanos != FOR_EVER);
        WaitPolicy { spin: spin.map(|nanos| Duration::new(0, nanos)), yields: bits & YIELDS != 0 }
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

/// It has one writer.
fn add(total: &AtomicU64, time: Duration) {
    total.store(total.load(Relaxed).saturating_add(time.as_nanos() as u64), Relaxed);
}

/// The daemon's side.
impl HalfHints {
    pub fn set_wait_policy(&self, WaitPolicy { spin, yields }: WaitPolicy) {
        let nanos = spin.map_or(FOR_EVER, |spin| spin.as_nanos().min((FOR_EVER - 1).into()) as u32);
        self.wait_policy.store(u64::from(nanos) | if yields { YIELDS } else { 0 }, Relaxed);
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

    /// The time that it has spun, and slept, in waits that are over.
    pub fn waits(&self) -> [Duration; 2] {
        [&self.spun_ns, &self.slept_ns].map(|total| Duration::from_nanos(total.load(Relaxed)))
    }
}
