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

/// Holds this process's number, or zero if it has none yet.
static PAGE: OnceLock<MmapRaw> = OnceLock::new();

/// A child inherits it, and so takes a number that none of its ancestors has.
static LAST_NUMBER: AtomicU64 = AtomicU64::new(0);

/// The process that made something.
#[derive(Clone, Copy)]
pub struct ForkGuard {
    current: &'static AtomicU64,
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

    #[inline]
    pub fn check(self) -> io::Result<()> {
        let refusal = "the child of a fork cannot use its parent's channels or engine";
        if self.is_this_process() { Ok(()) } else { Err(io::Error::other(refusal)) }
    }
}
