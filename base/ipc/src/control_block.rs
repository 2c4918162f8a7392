//! The counters at the start of a region, and the protocol for sleeping on them.
//!
//! Each side writes only its own counters. Before a side stops looking, it says so, and then
//! looks once more. After a side changes a counter, it looks whether the other has stopped. A
//! full fence between the two steps, on both sides, means that one of them sees the other. So
//! while both are awake nobody makes a system call, and no wake-up is lost.

use crossbeam_utils::CachePadded;
use senic_wire::{ChannelState, Fault, Offset, Progress};

use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::sync::atomic::{AtomicU32, AtomicU64, fence};

/// One of the two threads that an application may use a channel from.
#[derive(Clone, Copy, Debug)]
pub enum Half {
    /// Waits for [`Progress::filled`].
    Reader,
    /// Waits for [`Progress::freed`].
    Writer,
}

/// All zeroes is the board of a new channel.
#[derive(Default)]
#[repr(C)]
pub struct ControlBlock {
    application: CachePadded<Application>,
    worker: CachePadded<Worker>,
    sleep: CachePadded<Sleep>,
}

#[derive(Default)]
#[repr(C)]
struct Application {
    written: AtomicU64,
    consumed: AtomicU64,
    /// [`ChannelState::flags`].
    flags: AtomicU32,
}

#[derive(Default)]
#[repr(C)]
struct Worker {
    freed: AtomicU64,
    filled: AtomicU64,
    peer_end: AtomicU64,
    /// The peer's [`ChannelState::flags`], and above them the fault's code.
    flags: AtomicU32,
}

#[derive(Default)]
#[repr(C)]
struct Sleep {
    /// By [`Half`]: the offset that it sleeps until, or zero.
    wake_at: [AtomicU64; 2],
    parked: AtomicU32,
}

/// The application's side.
impl ControlBlock {
    #[inline]
    pub fn set_written(&self, written: Offset) {
        self.application.written.store(written.0, Release);
    }

    #[inline]
    pub fn set_consumed(&self, consumed: Offset) {
        self.application.consumed.store(consumed.0, Release);
    }

    /// Adds the flags of `state`. Its offsets do not count.
    pub fn raise(&self, state: ChannelState) {
        self.application.flags.fetch_or(state.flags().into(), Release);
    }

    /// Call it after a change that the worker must see. If it says so, ring the doorbell.
    #[inline]
    #[must_use]
    pub fn worker_needs_doorbell(&self) -> bool {
        fence(SeqCst);
        self.sleep.parked.load(Relaxed) != 0 && self.sleep.parked.swap(0, Relaxed) != 0
    }

    /// The peer's `consumed` is not passed on. An end or a fault comes with the final offsets.
    #[inline]
    pub fn progress(&self) -> Progress {
        let Worker { freed, filled, peer_end, flags } = &*self.worker;
        let [peer_flags, fault, ..] = flags.load(Acquire).to_le_bytes();
        Progress {
            freed: Offset(freed.load(Acquire)),
            filled: Offset(filled.load(Acquire)),
            peer: ChannelState::from_flags(peer_flags, Offset(0), Offset(peer_end.load(Relaxed))),
            fault: Fault::from_code(fault),
        }
    }

    /// Asks for the doorbell when the half's counter reaches `at`, or any flag changes. Look at the
    /// progress again before sleeping.
    pub(crate) fn wake_me(&self, half: Half, at: Offset) {
        self.sleep.wake_at[half as usize].store(at.0.max(1), Relaxed);
        fence(SeqCst);
    }

    pub(crate) fn cancel_wake(&self, half: Half) {
        self.sleep.wake_at[half as usize].store(0, Relaxed);
    }
}

/// The worker's side.
impl ControlBlock {
    /// How far the application has written, and its state. An end is at that offset.
    #[inline]
    pub fn application(&self) -> (Offset, ChannelState) {
        let Application { written, consumed, flags } = &*self.application;
        let flags = flags.load(Acquire) as u8;
        let written = Offset(written.load(Acquire));
        (written, ChannelState::from_flags(flags, Offset(consumed.load(Acquire)), written))
    }

    /// Returns whether to ring the doorbell.
    #[inline]
    #[must_use]
    pub fn publish(&self, progress: Progress) -> bool {
        let Worker { freed, filled, peer_end, flags } = &*self.worker;
        freed.store(progress.freed.0, Release);
        filled.store(progress.filled.0, Release);
        let fault = progress.fault.map_or(0, |fault| fault as u8);
        let new_flags = u32::from_le_bytes([progress.peer.flags(), fault, 0, 0]);
        let flagged = new_flags != flags.load(Relaxed);
        if flagged {
            peer_end.store(progress.peer.end.map_or(0, |end| end.at.0), Relaxed);
            flags.store(new_flags, Release);
        }
        fence(SeqCst);
        let mut ring = false;
        for (wake_at, reached) in self.sleep.wake_at.iter().zip([progress.filled, progress.freed]) {
            let at = wake_at.load(Relaxed);
            if at != 0 && (flagged || at <= reached.0) {
                // If the half has asked anew meanwhile, the doorbell makes it ask once more.
                wake_at.swap(0, Relaxed);
                ring = true;
            }
        }
        ring
    }

    /// Asks for the doorbell at the application's next change. Look at it again before sleeping.
    pub fn park(&self) {
        self.sleep.parked.swap(1, Relaxed);
        fence(SeqCst);
    }

    pub fn unpark(&self) {
        self.sleep.parked.swap(0, Relaxed);
    }
}
