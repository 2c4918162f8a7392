//! Keeps keys out of core dumps, debuggers and freed memory.

#![expect(unsafe_code, reason = "an allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::io;

use rustix::process::{DumpableBehavior, Resource, Rlimit, set_dumpable_behavior, setrlimit};

/// The largest heap block that is wiped when freed. Every block that holds a key is smaller. Packet
/// buffers are larger, and would cost time to wipe.
const MAX_WIPED_BYTES: usize = 16 << 10;

/// Turns off core dumps, and keeps unprivileged debuggers from attaching. Call this before any key
/// is read.
pub(crate) fn forbid_dumps() -> io::Result<()> {
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// The system allocator, except that small blocks are zeroed when freed, because `ring` and `snow`
/// do not wipe their own keys.
struct WipingAllocator;

#[global_allocator]
static ALLOCATOR: WipingAllocator = WipingAllocator;

// SAFETY: every block comes from the system allocator, and is written to only while its owner frees
// it. `realloc` keeps its default implementation, which calls `alloc` and `dealloc` and so wipes
// the old block.
unsafe impl GlobalAlloc for WipingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller upholds `GlobalAlloc`'s contract, which is also `System`'s.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller upholds `GlobalAlloc`'s contract, which is also `System`'s.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if layout.size() <= MAX_WIPED_BYTES {
            // SAFETY: the block has this size, and nobody uses it any more.
            unsafe { libc::explicit_bzero(block.cast(), layout.size()) };
        }
        // SAFETY: the caller upholds `GlobalAlloc`'s contract, which is also `System`'s.
        unsafe { System.dealloc(block, layout) }
    }
}
