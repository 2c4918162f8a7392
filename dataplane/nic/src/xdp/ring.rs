//! The rings that an AF_XDP socket shares with the kernel. Each has one producer and one consumer.
//!
//! Indexes only grow, and wrap. An entry belongs to the producer until the producer's index has
//! passed it, and then to the consumer until the consumer's has.

#![expect(unsafe_code, reason = "rings that the kernel shares")]

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use memmap2::{MmapOptions, MmapRaw};
use rustix::net::xdp::XdpRingOffset;

/// `struct xdp_desc`: a frame, or a part of one, in a socket's packet memory.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Descriptor {
    pub(super) address: u64,
    pub(super) len: u32,
    pub(super) options: u32,
}

/// A type that a ring can hold. Every bit pattern that the kernel may write must be a valid value.
pub(super) trait Entry: Copy {}

impl Entry for u64 {}
impl Entry for Descriptor {}

/// Our end of a ring. We are the producer of the fill and transmit rings, and the consumer of the
/// receive and completion rings.
pub(super) struct Ring<T> {
    map: MmapRaw,
    /// Where the two indexes and the entries lie in `map`.
    offsets: XdpRingOffset,
    /// The number of slots, a power of two.
    size: u32,
    /// Our producer or consumer index. The kernel sees it only after `submit` or `release`.
    local_index: u32,
    entries: PhantomData<T>,
}

impl<T: Entry> Ring<T> {
    /// Maps the socket's ring at the mmap offset `position`. `size` must be the number of slots
    /// that was set with the ring's socket option.
    pub(super) fn map(
        socket: &OwnedFd,
        position: u64,
        offsets: XdpRingOffset,
        size: u32,
    ) -> io::Result<Self> {
        let len = offsets.desc as usize + size as usize * size_of::<T>();
        let map =
            MmapOptions::new().offset(position).len(len).populate().map_raw(socket.as_raw_fd())?;
        Ok(Self { map, offsets, size, local_index: 0, entries: PhantomData })
    }

    /// The shared producer or consumer index at `offset` in the mapping.
    #[inline]
    fn index(&self, offset: u64) -> &AtomicU32 {
        // SAFETY: the kernel puts both indexes, aligned, before the entries, and accesses them
        // atomically.
        unsafe { AtomicU32::from_ptr(self.map.as_mut_ptr().add(offset as usize).cast()) }
    }

    /// Returns the entry at our index, and moves that index on.
    #[inline]
    fn advance(&mut self) -> *mut T {
        let slot = (self.local_index & (self.size - 1)) as usize;
        self.local_index = self.local_index.wrapping_add(1);
        self.map
            .as_mut_ptr()
            .wrapping_add(self.offsets.desc as usize + slot * size_of::<T>())
            .cast()
    }

    /// Writes an entry, which the kernel sees after [`submit`](Self::submit). The caller sizes the
    /// ring so that it cannot be full, which saves reading the cache line of the kernel's index.
    #[inline]
    pub(super) fn push(&mut self, entry: T) {
        // SAFETY: the slot is in the mapping, and aligned. Nothing in this process refers to it.
        unsafe { self.advance().write(entry) };
    }

    /// Publishes the pushed entries to the kernel.
    #[inline]
    pub(super) fn submit(&mut self) {
        self.index(self.offsets.producer).store(self.local_index, Release);
    }

    /// How many pushed entries the kernel has yet to take.
    #[inline]
    pub(super) fn backlog(&self) -> u32 {
        self.local_index.wrapping_sub(self.index(self.offsets.consumer).load(Acquire))
    }

    /// Reads up to `max` of the entries that the kernel has produced. Their slots stay occupied
    /// until [`release`](Self::release).
    #[inline]
    pub(super) fn pop(&mut self, max: u32) -> impl ExactSizeIterator<Item = T> {
        let waiting =
            self.index(self.offsets.producer).load(Acquire).wrapping_sub(self.local_index);
        // SAFETY: the slot is in the mapping, and the kernel has finished writing it.
        (0..waiting.min(max)).map(|_| unsafe { self.advance().read() })
    }

    /// Returns the slots of the popped entries to the kernel.
    #[inline]
    pub(super) fn release(&mut self) {
        self.index(self.offsets.consumer).store(self.local_index, Release);
    }
}
