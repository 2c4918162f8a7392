//! Tells the child of a `fork` from its parent.
//!
//! The child has a copy of every key and counter. If both went on sealing, they would use the
//! same nonces.

#![expect(unsafe_code, reason = "madvise")]

use std::io;

use memmap2::{MmapMut, MmapRaw};
use rustix::mm::{Advice, madvise};

/// A page that the kernel zeroes in a child.
pub(crate) struct Canary(MmapRaw);

impl Canary {
    pub(crate) fn new() -> io::Result<Self> {
        let mut page = MmapMut::map_anon(1)?;
        page[0] = 1;
        // SAFETY: the mapping is ours alone, and the advice changes nothing in this process.
        unsafe { madvise(page.as_mut_ptr().cast(), 1, Advice::LinuxWipeOnFork) }?;
        Ok(Self(page.into()))
    }

    #[inline]
    pub(crate) fn is_forked(&self) -> bool {
        // SAFETY: the byte is mapped, and nothing in this process writes it.
        unsafe { self.0.as_ptr().read_volatile() == 0 }
    }
}
