//! Lets a thread go ahead of others for a while: a lower nice value, and a short slice, which since
//! Linux 6.12 gives it an early deadline.

#![expect(unsafe_code, reason = "system calls that rustix lacks")]

use std::io;

use libc::sched_attr;

use crate::Thread;

/// Three times the weight.
const NICE: i32 = 5;

/// The shortest that the kernel takes, in nanoseconds.
const SLICE: u64 = 100_000;

/// Dropping it ends the boost.
pub struct Boost {
    thread: Thread,
    before: sched_attr,
}

impl Boost {
    /// Gives nothing for a thread that has asked for less than usual, or has a class of its own.
    pub fn new(thread: Thread) -> io::Result<Option<Self>> {
        let before = get(thread.id)?;
        if before.sched_policy != libc::SCHED_OTHER as u32 || before.sched_nice > 0 {
            return Ok(None);
        }
        // Or its children would keep the boost.
        let sched_flags = before.sched_flags | libc::SCHED_FLAG_RESET_ON_FORK as u64;
        let sched_nice = (before.sched_nice - NICE).max(-20);
        set(thread.id, sched_attr { sched_flags, sched_nice, sched_runtime: SLICE, ..before })?;
        Ok(Some(Self { thread, before }))
    }

    /// Whether the calling thread may boost others.
    pub fn is_permitted() -> bool {
        get(0).is_ok_and(|own| {
            let sched_nice = (own.sched_nice - 1).clamp(-20, -NICE);
            set(0, sched_attr { sched_nice, ..own }).is_ok() && set(0, own).is_ok()
        })
    }
}

impl Drop for Boost {
    fn drop(&mut self) {
        // It may have changed its own meanwhile, and keeps that if it is less favourable.
        if let Some(Ok(now)) = self.thread.core().map(|_| get(self.thread.id)) {
            let sched_attr { sched_flags, sched_runtime, sched_nice, .. } = self.before;
            let sched_nice = sched_nice.max(now.sched_nice);
            let _ =
                set(self.thread.id, sched_attr { sched_flags, sched_nice, sched_runtime, ..now });
        }
    }
}

/// Gives the calling thread the short slice, or the usual one again. Its share of the core stays
/// the same, but when it wakes it need not wait for the end of another's slice. Takes no privilege.
pub fn set_short_slice(short: bool) -> io::Result<()> {
    set(0, sched_attr { sched_runtime: if short { SLICE } else { 0 }, ..get(0)? })
}

fn get(thread: u32) -> io::Result<sched_attr> {
    // SAFETY: it holds only integers.
    let mut attributes: sched_attr = unsafe { std::mem::zeroed() };
    // SAFETY: the kernel writes that many bytes at most.
    check(unsafe {
        libc::syscall(
            libc::SYS_sched_getattr,
            thread,
            &raw mut attributes,
            size_of::<sched_attr>(),
            0,
        )
    })?;
    Ok(attributes)
}

fn set(thread: u32, attributes: sched_attr) -> io::Result<()> {
    let attributes = sched_attr { size: size_of::<sched_attr>() as u32, ..attributes };
    // SAFETY: the kernel reads `size` bytes.
    check(unsafe { libc::syscall(libc::SYS_sched_setattr, thread, &raw const attributes, 0) })
}

fn check(status: libc::c_long) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
