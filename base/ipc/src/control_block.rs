//! The ring control block: the counters at the start of a channel's shared memory, and the protocol
//! for sleeping until they change.
//!
//! The application and the worker each write only their own counters. Before a side stops polling,
//! it stores a wake request, and then checks the counters once more. After a side changes a
//! counter, it checks for the other's wake request, and rings the doorbell if there is one. Both
//! sides put a full fence between their two steps, so at least one sees the other's store. No
//! wake-up is lost, and while both are awake neither makes a system call.

use crossbeam_utils::CachePadded;
use senic_wire::{ChannelState, Fault, Offset, Progress};

use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::sync::atomic::{AtomicU32, AtomicU64, fence};

/// The reading or the writing half of a channel. An application may use each from its own thread.
#[derive(Clone, Copy, Debug)]
pub enum Half {
    /// The half that receives. The counter that it waits on is [`Progress::filled`].
    Reader,
    /// The half that sends. The counter that it waits on is [`Progress::freed`].
    Writer,
}

/// The counters that a channel's application and worker share. A new channel's are all zero.
#[derive(Default)]
#[repr(C)]
pub struct ControlBlock {
    application: CachePadded<ApplicationCounters>,
    worker: CachePadded<WorkerCounters>,
    wake: CachePadded<WakeRequests>,
}

/// The fields that only the application writes.
#[derive(Default)]
#[repr(C)]
struct ApplicationCounters {
    /// The offset up to which the application has filled the send ring.
    written: AtomicU64,
    /// The offset up to which the application has read the receive ring.
    consumed: AtomicU64,
    /// The application's [`ChannelState::flags`].
    flags: AtomicU32,
}

/// The fields that only the worker writes: an encoded [`Progress`].
#[derive(Default)]
#[repr(C)]
struct WorkerCounters {
    /// The offset up to which the send ring may be overwritten.
    freed: AtomicU64,
    /// The offset up to which the receive ring may be read.
    filled: AtomicU64,
    /// The offset at which the peer's stream ends. Valid only if `flags` says that it has an end.
    peer_end: AtomicU64,
    /// The peer's [`ChannelState::flags`] in the lowest byte. The next has the code of the
    /// [`Fault`] as the first release knows it, and the third has the exact code, or zero.
    flags: AtomicU32,
}

/// Each side's request to be woken by the doorbell. A side clears the other's when it rings.
#[derive(Default)]
#[repr(C)]
struct WakeRequests {
    /// Indexed by [`Half`]: the offset that the half's counter must reach to wake it. Zero means no
    /// request.
    wake_at: [AtomicU64; 2],
    /// Nonzero while the worker has parked the channel, that is, stopped polling it.
    parked: AtomicU32,
}

/// The methods that the application calls.
impl ControlBlock {
    #[inline]
    pub fn set_written(&self, written: Offset) {
        self.application.written.store(written.0, Release);
    }

    #[inline]
    pub fn set_consumed(&self, consumed: Offset) {
        self.application.consumed.store(consumed.0, Release);
    }

    /// Sets the flags that are set in `state`, and clears none. The offsets in `state` are ignored.
    pub fn set_flags(&self, state: ChannelState) {
        self.application.flags.fetch_or(state.flags().into(), Release);
    }

    /// Returns whether the channel was parked, in which case the caller must ring the doorbell.
    /// Call this after every change that the worker must see.
    #[inline]
    #[must_use]
    pub fn take_worker_wake_request(&self) -> bool {
        fence(SeqCst);
        self.wake.parked.load(Relaxed) != 0 && self.wake.parked.swap(0, Relaxed) != 0
    }

    /// Reads what the worker has published. The peer's `consumed` is not published, and reads as
    /// zero. If the result has an end or a fault, its offsets are those published with it or later.
    #[inline]
    pub fn progress(&self) -> Progress {
        let WorkerCounters { freed, filled, peer_end, flags } = &*self.worker;
        let [peer_flags, fault, exact_fault, _] = flags.load(Acquire).to_le_bytes();
        Progress {
            freed: Offset(freed.load(Acquire)),
            filled: Offset(filled.load(Acquire)),
            peer: ChannelState::from_flags(peer_flags, Offset(0), Offset(peer_end.load(Relaxed))),
            fault: Fault::from_code(exact_fault)
                .filter(|exact| exact.in_first_release() as u8 == fault)
                .or(Fault::from_code(fault)),
        }
    }

    /// Asks for the doorbell when the half's counter reaches `at`, or when any flag changes. The
    /// caller must check the progress again before it sleeps.
    pub fn request_wake(&self, half: Half, at: Offset) {
        self.wake.wake_at[half as usize].store(at.0.max(1), Relaxed);
        fence(SeqCst);
    }

    /// Withdraws the request that [`request_wake`](Self::request_wake) made.
    pub fn cancel_wake(&self, half: Half) {
        self.wake.wake_at[half as usize].store(0, Relaxed);
    }
}

/// The methods that the worker calls.
impl ControlBlock {
    /// Returns the offset up to which the application has written, and its state. If the stream has
    /// ended, it ends at that offset.
    #[inline]
    pub fn application(&self) -> (Offset, ChannelState) {
        let ApplicationCounters { written, consumed, flags } = &*self.application;
        let flags = flags.load(Acquire) as u8;
        let written = Offset(written.load(Acquire));
        (written, ChannelState::from_flags(flags, Offset(consumed.load(Acquire)), written))
    }

    /// Makes `progress` visible to the application. Returns whether that meets a half's wake
    /// request, in which case the caller must ring the doorbell.
    #[inline]
    #[must_use]
    pub fn publish(&self, progress: Progress) -> bool {
        let WorkerCounters { freed, filled, peer_end, flags } = &*self.worker;
        freed.store(progress.freed.0, Release);
        filled.store(progress.filled.0, Release);
        let [fault, exact_fault] =
            progress.fault.map_or([0; 2], |fault| [fault.in_first_release() as u8, fault as u8]);
        let new_flags = u32::from_le_bytes([progress.peer.flags(), fault, exact_fault, 0]);
        let flags_changed = new_flags != flags.load(Relaxed);
        if flags_changed {
            peer_end.store(progress.peer.end.map_or(0, |end| end.at.0), Relaxed);
            flags.store(new_flags, Release);
        }
        fence(SeqCst);
        let mut needs_doorbell = false;
        for (wake_at, reached) in self.wake.wake_at.iter().zip([progress.filled, progress.freed]) {
            let at = wake_at.load(Relaxed);
            if at != 0 && (flags_changed || at <= reached.0) {
                // This may erase a newer request from the same half. The doorbell then wakes that
                // half, and it repeats the request.
                wake_at.swap(0, Relaxed);
                needs_doorbell = true;
            }
        }
        needs_doorbell
    }

    /// Asks for the doorbell at the application's next change. The caller must check the
    /// application's counters again before it stops polling them.
    pub fn park(&self) {
        self.wake.parked.swap(1, Relaxed);
        fence(SeqCst);
    }

    /// Withdraws the request that [`park`](Self::park) made.
    pub fn unpark(&self) {
        self.wake.parked.swap(0, Relaxed);
    }
}
