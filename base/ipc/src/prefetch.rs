//! Asks the CPU for memory ahead of its use, so that it arrives while a packet is being sealed or
//! opened.

#![allow(unsafe_code, reason = "prefetch instructions")]
#![cfg_attr(any(miri, not(target_arch = "x86_64")), allow(unused))]

const CACHE_LINE: usize = 64;

/// Further ahead than this many bytes, the CPU's own prefetcher has found the stream.
const MAX_LEN: usize = 2048;

/// Prefetches up to `len` bytes from `start`, which need not be a valid address. Does nothing on a
/// CPU other than x86-64.
#[inline]
pub fn prefetch<const FOR_WRITING: bool>(start: *const u8, len: usize) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    for offset in (0..len.min(MAX_LEN)).step_by(CACHE_LINE) {
        use std::arch::asm;
        let line = start.wrapping_add(offset);
        // SAFETY: a prefetch changes nothing that a program can see, and never faults.
        unsafe {
            match FOR_WRITING {
                true => {
                    asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
                }
                false => {
                    asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
                }
            }
        }
    }
}
