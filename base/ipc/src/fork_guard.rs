//! Tells the child of a `fork` from its parent, without a system call.
//!
//! The child has a copy of every key and counter, and shares every ring. If both went on, they
//! would use the same nonces and overwrite each other's bytes.

#![expect(unsafe_code, reason = "a page that the kernel zeroes in a child")]

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::{MmapMut, MmapRaw};
use rustix::mm::{Advice, madvise};

/// A page that holds this process's number, or zero if it has none yet. The kernel zeroes the page
/// in the child of a `fork`.
static PAGE: OnceLock<MmapRaw> = OnceLock::new();

/// The last process number given out. A child inherits this counter, and so takes a number that
/// none of its ancestors has.
static LAST_NUMBER: AtomicU64 = AtomicU64::new(0);

/// Remembers which process created an object, so that a forked child can be kept from using it.
#[derive(Clone, Copy)]
pub struct ForkGuard {
    /// The running process's number, in [`PAGE`].
    current: &'static AtomicU64,
    /// The number of the process that created this guard.
    number: u64,
}

impl ForkGuard {
    pub fn this_process() -> io::Result<Self> {
        let page = match PAGE.get() {
            Some(page) => page,
            None => {
                let page = MmapRaw::from(MmapMut::map_anon(size_of::<u64>())?);
                // SAFETY: the mapping is ours alone, and the advice changes nothing in this
                // process.
                unsafe { madvise(page.as_mut_ptr().cast(), page.len(), Advice::LinuxWipeOnFork) }?;
                PAGE.get_or_init(|| page)
            }
        };
        // SAFETY: the page is aligned, never unmapped, and only ever used as this atomic.
        let current = unsafe { AtomicU64::from_ptr(page.as_mut_ptr().cast()) };
        let _ =
            current.compare_exchange(0, LAST_NUMBER.fetch_add(1, Relaxed) + 1, Relaxed, Relaxed);
        Ok(Self { current, number: current.load(Relaxed) })
    }

    #[inline]
    pub fn is_this_process(self) -> bool {
        self.current.load(Relaxed) == self.number
    }

    /// Fails in any process but the one that created this guard.
    #[inline]
    pub fn check(self) -> io::Result<()> {
        let message = "the child of a fork cannot use its parent's channels or engine";
        if self.is_this_process() { Ok(()) } else { Err(io::Error::other(message)) }
    }
}
