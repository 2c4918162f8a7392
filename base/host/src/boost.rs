//! Boosts a thread, which raises its scheduling priority for a while. A boost is a lower nice value
//! and a short time slice; since Linux 6.12 a short slice gives the thread an early deadline.

#![expect(unsafe_code, reason = "system calls that rustix lacks")]

use std::io;

use libc::sched_attr;
use rustix::process::{Pid, setpriority_process};
use rustix::thread::{CapabilitySet, capabilities};

use crate::{BoostRecord, Process, Thread};

/// How far a boost lowers the nice value. Five steps triple the thread's scheduling weight.
const NICE_STEP: i32 = 5;

/// The shortest time slice that the kernel accepts, in nanoseconds.
const SHORT_SLICE_NS: u64 = 100_000;

const RESET_ON_FORK: u64 = libc::SCHED_FLAG_RESET_ON_FORK as u64;

/// The numbers in the record from which another process can end a boost.
pub(crate) const RECORD_WORDS: usize = 7;

/// An active boost of one thread. Dropping it ends the boost.
pub struct Boost {
    thread: Thread,
    /// The thread's scheduling flags, time slice and nice value before the boost.
    before: (u64, u64, i32),
    /// Where the boost is recorded for the guard, until it has ended.
    record: Option<BoostRecord>,
}

impl Boost {
    /// Boosts a thread. Returns `None`, and changes nothing, if the thread has a positive nice
    /// value or a policy other than `SCHED_OTHER`.
    pub fn new(thread: Thread, record: Option<BoostRecord>) -> io::Result<Option<Self>> {
        let before = get_attributes(thread.id)?;
        if before.sched_policy != libc::SCHED_OTHER as u32 || before.sched_nice > 0 {
            return Ok(None);
        }
        let boost = Self {
            thread,
            before: (before.sched_flags, before.sched_runtime, before.sched_nice),
            record,
        };
        boost.record.iter().try_for_each(|record| record.write(boost.to_record()))?;
        // Without this flag, the thread's children would inherit the boost.
        let sched_flags = before.sched_flags | RESET_ON_FORK;
        let sched_nice = (before.sched_nice - NICE_STEP).max(-20);
        set_attributes(
            thread.id,
            sched_attr { sched_flags, sched_nice, sched_runtime: SHORT_SLICE_NS, ..before },
        )?;
        Ok(Some(boost))
    }

    fn to_record(&self) -> [u64; RECORD_WORDS] {
        let (Thread { process, id, start_time }, (flags, slice, nice)) = (self.thread, self.before);
        [process.id.into(), process.start_time, id.into(), start_time, flags, slice, nice as u64]
    }

    pub(crate) fn from_record(record: [u64; RECORD_WORDS]) -> Self {
        let [process_id, process_start, id, start_time, flags, slice, nice] = record;
        let process = Process { id: process_id as u32, start_time: process_start };
        Self {
            thread: Thread { process, id: id as u32, start_time },
            before: (flags, slice, nice as i32),
            record: None,
        }
    }

    /// Raises the calling thread's priority above that of the threads it will boost, so that it can
    /// end their boosts on time. Returns `false` if it lacks the privilege to boost.
    pub fn prepare() -> bool {
        let is_capable =
            capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_NICE));
        let raise = |own: sched_attr| {
            set_attributes(
                0,
                sched_attr {
                    sched_nice: own.sched_nice.min(-2 * NICE_STEP),
                    sched_runtime: SHORT_SLICE_NS,
                    ..own
                },
            )
        };
        is_capable && get_attributes(0).and_then(raise).is_ok()
    }

    /// Restores the attributes from before the boost. `current` holds the thread's present
    /// attributes.
    fn undo(&self, thread: u32, current: sched_attr) {
        let (sched_flags, sched_runtime, sched_nice) = self.before;
        // The thread may have changed its own nice value meanwhile, and keeps that value if it is
        // higher. `setpriority` works under any policy, and comes first so that no child inherits
        // the boost.
        let (id, sched_nice) =
            (Pid::from_raw(thread.cast_signed()), sched_nice.max(current.sched_nice));
        let _ = setpriority_process(id, sched_nice);
        let _ = set_attributes(
            thread,
            sched_attr { sched_flags, sched_nice, sched_runtime, ..current },
        );
    }
}

impl Drop for Boost {
    fn drop(&mut self) {
        // A thread that calls `execve` takes over the id of the process's main thread, so the boost
        // of a thread that seems to have ended may live on there.
        let has_ended = self.thread.has_ended();
        let thread = if has_ended { self.thread.process.leader() } else { self.thread };
        // `RESET_ON_FORK` identifies a boosted thread, since only a privileged caller can clear it.
        let is_boosted = |current: &sched_attr| current.sched_flags & RESET_ON_FORK != 0;
        if !(has_ended && thread.has_ended())
            && let Some(current) = get_attributes(thread.id).ok().filter(is_boosted)
        {
            self.undo(thread.id, current);
        }
    }
}

/// Gives the calling thread the short time slice, or the default one again. The thread's share of
/// the core stays the same, but when it wakes it need not wait for the end of another thread's
/// slice. Needs no privilege.
pub fn set_short_slice(short: bool) -> io::Result<()> {
    set_attributes(
        0,
        sched_attr { sched_runtime: if short { SHORT_SLICE_NS } else { 0 }, ..get_attributes(0)? },
    )
}

/// Calls `sched_getattr`. Thread 0 is the calling thread.
fn get_attributes(thread: u32) -> io::Result<sched_attr> {
    // SAFETY: `sched_attr` holds only integers, so all zeroes is a valid value.
    let mut attributes: sched_attr = unsafe { std::mem::zeroed() };
    // SAFETY: the kernel writes at most the size that is passed.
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

/// Calls `sched_setattr`. Thread 0 is the calling thread.
fn set_attributes(thread: u32, attributes: sched_attr) -> io::Result<()> {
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

    #[test]
    fn a_boost_is_undone_whatever_its_thread_does_meanwhile() {
        if !Boost::prepare() {
            return assert_ne!(std::env::var("CI").as_deref(), Ok("true"), "this test needs root");
        }
        setpriority_process(None, 0).unwrap();
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let (id, user) = (child.id(), rustix::process::geteuid().as_raw());
        let thread = Process::find(id, user).unwrap().thread(id).unwrap();
        let state =
            || get_attributes(id).map(|current| (current.sched_nice, current.sched_flags)).unwrap();

        // Simulate a boosted thread that called `execve`, and so took over the main thread's id.
        let mut boost = Boost::new(thread, None).unwrap().unwrap();
        assert_eq!(state(), (-NICE_STEP, RESET_ON_FORK));
        boost.thread.id = 1;
        drop(boost);
        assert_eq!(state(), (0, 0));

        for (own_choice, kept) in [(-4, 0), (7, 7)] {
            let boost = Boost::new(thread, None).unwrap().unwrap();
            setpriority_process(Pid::from_raw(id as i32), own_choice).unwrap();
            drop(boost);
            assert_eq!(state(), (kept, 0));
        }
        assert!(Boost::new(thread, None).unwrap().is_none());
        child.wait().unwrap();
    }
}
