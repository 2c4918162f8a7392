//! Lets a thread go ahead of others for a while: a lower nice value, and a short slice, which since
//! Linux 6.12 gives it an early deadline.

#![expect(unsafe_code, reason = "system calls that rustix lacks")]

use std::io;

use libc::sched_attr;
use rustix::process::{Pid, setpriority_process};
use rustix::thread::{CapabilitySet, capabilities};

use crate::Thread;

/// Three times the weight.
const NICE: i32 = 5;

/// The shortest that the kernel takes, in nanoseconds.
const SLICE: u64 = 100_000;

const RESET_ON_FORK: u64 = libc::SCHED_FLAG_RESET_ON_FORK as u64;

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
        let sched_flags = before.sched_flags | RESET_ON_FORK;
        let sched_nice = (before.sched_nice - NICE).max(-20);
        set(thread.id, sched_attr { sched_flags, sched_nice, sched_runtime: SLICE, ..before })?;
        Ok(Some(Self { thread, before }))
    }

    /// Lets the calling thread go ahead of those that it boosts, so that it ends their boosts in
    /// time. Returns whether it has the privilege for all that.
    pub fn prepare() -> bool {
        let is_capable =
            capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_NICE));
        let raise = |own: sched_attr| {
            set(
                0,
                sched_attr {
                    sched_nice: own.sched_nice.min(-2 * NICE),
                    sched_runtime: SLICE,
                    ..own
                },
            )
        };
        is_capable && get(0).and_then(raise).is_ok()
    }

    fn undo(&self, thread: u32, now: sched_attr) {
        let sched_attr { sched_flags, sched_runtime, sched_nice, .. } = self.before;
        // It may have changed its own meanwhile, and keeps that if it is less favourable. This call
        // works in any class, and comes first so that no child inherits the boost.
        let (id, sched_nice) =
            (Pid::from_raw(thread.cast_signed()), sched_nice.max(now.sched_nice));
        let _ = setpriority_process(id, sched_nice);
        let _ = set(thread, sched_attr { sched_flags, sched_nice, sched_runtime, ..now });
    }
}

impl Drop for Boost {
    fn drop(&mut self) {
        let has_moved = self.thread.has_ended();
        let thread = if has_moved { self.thread.process.leader() } else { self.thread };
        // The mark of a boost, which only privilege can remove.
        let is_boosted = |now: &sched_attr| now.sched_flags & RESET_ON_FORK != 0;
        if !(has_moved && thread.has_ended())
            && let Some(now) = get(thread.id).ok().filter(is_boosted)
        {
            self.undo(thread.id, now);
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

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;
    use crate::Process;

    #[test]
    fn a_boost_is_undone_whatever_its_thread_does_meanwhile() {
        if !Boost::prepare() {
            return assert_ne!(std::env::var("CI").as_deref(), Ok("true"), "this test needs root");
        }
        setpriority_process(None, 0).unwrap();
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let (id, user) = (child.id(), rustix::process::geteuid().as_raw());
        let thread = Process::find(id, user).unwrap().thread(id).unwrap();
        let state = || get(id).map(|now| (now.sched_nice, now.sched_flags)).unwrap();

        // As if another thread had been boosted, and had then run a new program.
        let mut boost = Boost::new(thread).unwrap().unwrap();
        assert_eq!(state(), (-NICE, RESET_ON_FORK));
        boost.thread.id = 1;
        drop(boost);
        assert_eq!(state(), (0, 0));

        for (own_choice, kept) in [(-4, 0), (7, 7)] {
            let boost = Boost::new(thread).unwrap().unwrap();
            setpriority_process(Pid::from_raw(id as i32), own_choice).unwrap();
            drop(boost);
            assert_eq!(state(), (kept, 0));
        }
        assert!(Boost::new(thread).unwrap().is_none());
        child.wait().unwrap();
    }
}
