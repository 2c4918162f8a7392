//! Copies bytes that another thread or process may be writing at the same time.
//!
//! In Rust a plain copy of such bytes is a data race, and so undefined behaviour. A copy made of
//! relaxed atomic byte accesses is defined: it gives some mix of old and new bytes. The language
//! has no fast copy of that kind, so this module calls `memcpy` from assembly. The compiler must
//! assume nothing about an assembly block beyond what some Rust code could do, and to the processor
//! `memcpy` is just such a series of accesses.

#![expect(unsafe_code, reason = "a copy of memory that others write")]

/// Copies `len` bytes from `from` to `to`.
///
/// # Safety
/// Each range must be valid for `len` bytes, and the two must not overlap. Any other access to them
/// during the call must be atomic, or come from this function, from the kernel or from another
/// process.
#[inline]
pub(crate) unsafe fn racy_copy(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: the call follows the C convention, and the caller vouches for the ranges.
    unsafe {
        std::arch::asm!("call {}", in(reg) libc::memcpy as *const (), in("rdi") to, in("rsi") from, in("rdx") len, clobber_abi("C"));
    }
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    // SAFETY: the call follows the C convention, and the caller vouches for the ranges.
    unsafe {
        std::arch::asm!("blr {}", in(reg) libc::memcpy as *const (), in("x0") to, in("x1") from, in("x2") len, clobber_abi("C"));
    }
    #[cfg(any(miri, not(any(target_arch = "x86_64", target_arch = "aarch64"))))]
    for at in 0..len {
        use std::sync::atomic::AtomicU8;
        use std::sync::atomic::Ordering::Relaxed;
        // SAFETY: both bytes lie in the caller's ranges, and a relaxed load works on read-only memory.
        unsafe {
            let byte = (*from.add(at).cast::<AtomicU8>()).load(Relaxed);
            (*to.add(at).cast::<AtomicU8>()).store(byte, Relaxed);
        }
    }
}
