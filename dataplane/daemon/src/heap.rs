//! Keeps the daemon's memory in proportion to its use.
//!
//! A channel has bitmaps for the gaps in its streams, which stay untouched unless packets are lost.
//! In a mapping of their own they take no memory until then, and go back to the kernel when the
//! channel closes. By default glibc stops using mappings for a size once such a block has been freed.

#![expect(unsafe_code, reason = "mallopt")]

/// The smallest heap block that gets a mapping of its own.
const MIN_MAPPED_BYTES: libc::c_int = 32 << 10;

/// Call this before any thread is started.
pub(crate) fn map_large_blocks() {
    // SAFETY: the call only changes a setting of the allocator.
    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, MIN_MAPPED_BYTES) };
}
