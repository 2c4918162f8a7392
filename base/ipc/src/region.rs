//! A channel's shared memory. It holds one page for the control block and the scheduling hints,
//! then the send ring, and then the receive ring.
//!
//! The other process, or another thread, can write anywhere in this memory at any time. So the
//! first page holds only atomics, and the rings are copied with [`racy_copy`]. A race can change
//! which bytes a reader gets, and nothing else.

#![expect(unsafe_code, reason = "memory that another process shares")]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicUsize, fence};

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fstat, ftruncate, memfd_create};
use rustix::io::{pread, pwrite};
use senic_wire::{Offset, RELEASE, Versions, Window};

use crate::racy_copy::racy_copy;
use crate::{ControlBlock, SchedHints};

/// Bytes in the region's first page, which precedes the rings. Also the unit of prefaulting.
const PAGE_SIZE: usize = 4096;
/// Where the scheduling hints start in the first page. The control block starts at zero.
const HINTS_OFFSET: usize = PAGE_SIZE / 2;

/// The versions of the region's layout that this release supports.
pub(crate) const LAYOUTS: Versions = Versions::FIRST;
/// Where a region records the version of its layout. In every version, that is the last two bytes
/// of the first page.
const LAYOUT_OFFSET: usize = PAGE_SIZE - size_of::<u16>();

/// The most bytes of a ring that are prefaulted ahead of a write.
const MAX_PREFAULT: usize = 256 << 10;

/// One of a channel's two rings, named from the application's point of view.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ring {
    Send,
    Receive,
}

impl Ring {
    /// Must be called before writing to a ring. A worker that copies bytes from the send ring
    /// checks afterwards that they were not freed meanwhile. This fence ensures that a worker that
    /// has seen a newly written byte also sees that the old byte was freed.
    #[inline]
    fn before_overwriting(self) {
        if matches!(self, Self::Send) {
            fence(Release);
        }
    }
}

/// One side's mapping of a channel's shared memory.
pub struct Region {
    map: MmapRaw,
    /// The size of each ring.
    window: Window,
    /// Indexed by [`Ring`]: how many bytes from the ring's start this mapping has prefaulted for
    /// writing.
    prefaulted: [AtomicUsize; 2],
}

impl Region {
    /// Bytes in a region. All of them take up memory once both rings have wrapped around.
    pub fn size(window: Window) -> usize {
        PAGE_SIZE + 2 * window.bytes()
    }

    /// Creates a region, and returns it with the memfd to pass to the application. The memfd is
    /// sealed against resizing, so no access to the mapping can raise `SIGBUS`.
    pub fn create(window: Window) -> io::Result<(Self, OwnedFd)> {
        let file = memfd_create("senic-channel", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, Self::size(window) as u64)?;
        pwrite(&file, &LAYOUTS.0.to_ne_bytes(), LAYOUT_OFFSET as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::map(&file)?, file))
    }

    /// Creates a region in anonymous memory, for a channel whose two sides are in one process.
    pub fn private(window: Window) -> io::Result<Self> {
        Ok(Self {
            map: MmapOptions::new().len(Self::size(window)).map_anon()?.into(),
            window,
            prefaulted: Default::default(),
        })
    }

    /// Returns a memfd with a copy of the control block, of the bytes that the send ring has not freed,
    /// and of the unread bytes before `received_end`. Nothing may be using the region meanwhile.
    pub fn export(&self, received_end: Offset) -> io::Result<OwnedFd> {
        let (copy, file) = Self::create(self.window)?;
        let (written, state) = self.control_block().application();
        let progress = self.control_block().progress();
        let received_end = received_end.max(progress.filled);
        for (ring, start, end) in
            [(Ring::Send, progress.freed, written), (Ring::Receive, state.consumed, received_end)]
        {
            // Only the pages that hold bytes are worth their faults.
            copy.prefaulted[ring as usize].store(usize::MAX, Relaxed);
            copy.copy_from(
                (ring, start),
                self,
                (ring, start),
                (end - start).min(self.window.bytes()),
            );
        }
        copy.control_block().set_written(written);
        copy.control_block().set_consumed(state.consumed);
        copy.control_block().set_flags(state);
        let _ = copy.control_block().publish(progress);
        Ok(file)
    }

    /// Maps a memfd from [`create`](Self::create). Fails if its layout or size is not one that this
    /// release knows.
    pub fn open(file: &OwnedFd) -> io::Result<Self> {
        let mut layout = [0; 2];
        pread(file, &mut layout, LAYOUT_OFFSET as u64)?;
        let layout = Versions(u16::from_ne_bytes(layout));
        if LAYOUTS.highest_shared(layout).is_none() {
            return Err(io::Error::other(format!(
                "the channel's memory has {layout} of the layout, and senic {RELEASE} knows {LAYOUTS}"
            )));
        }
        Self::map(file)
    }

    /// Maps a memfd whose layout is known. The daemon must not rely on the version in an application's
    /// region, which that application can overwrite.
    pub fn map(file: &OwnedFd) -> io::Result<Self> {
        let size = fstat(file)?.st_size as usize;
        let window = Window::new(size.saturating_sub(PAGE_SIZE) as u64 / 2).ok();
        let window = window.filter(|&window| Self::size(window) == size);
        let window = window.ok_or_else(|| io::Error::other("not a channel's memory"))?;
        Ok(Self {
            map: MmapOptions::new().len(size).map_raw(file)?,
            window,
            prefaulted: Default::default(),
        })
    }

    #[inline]
    pub fn window(&self) -> Window {
        self.window
    }

    #[inline]
    pub fn control_block(&self) -> &ControlBlock {
        const { assert!(size_of::<ControlBlock>() <= HINTS_OFFSET) };
        // SAFETY: the mapping starts with a whole page, and lives as long as `self`. A control
        // block is only atomic integers, so any bytes are valid and may change under a shared
        // reference.
        unsafe { &*self.map.as_ptr().cast() }
    }

    #[inline]
    pub fn hints(&self) -> &SchedHints {
        const { assert!(HINTS_OFFSET + size_of::<SchedHints>() <= LAYOUT_OFFSET) };
        // SAFETY: the hints lie in the first page, after the control block, and the mapping lives
        // as long as `self`. They are only atomic integers, so any bytes are valid and may change.
        unsafe { &*self.map.as_ptr().add(HINTS_OFFSET).cast() }
    }

    /// Returns the address of stream offset `at` in the ring, and how many of `len` bytes lie
    /// between there and the end of the ring.
    #[inline]
    fn locate(&self, ring: Ring, at: Offset, len: usize) -> (*mut u8, usize) {
        let size = self.window.bytes();
        let index = at.0 as usize & (size - 1);
        let start = self.map.as_mut_ptr().wrapping_add(PAGE_SIZE + ring as usize * size + index);
        (start, len.min(size - index))
    }

    /// Copies bytes out of the ring, starting at stream offset `at`.
    #[inline]
    pub fn read(&self, ring: Ring, mut at: Offset, mut into: &mut [u8]) {
        while !into.is_empty() {
            let (start, len) = self.locate(ring, at, into.len());
            // SAFETY: `locate` stays inside the mapping, and `into` has `len` bytes. Every safe
            // method reaches the rings as atomic bytes, or through the kernel.
            unsafe { racy_copy(start, into.as_mut_ptr(), len) };
            (at, into) = (at + len, &mut into[len..]);
        }
    }

    /// Lends `len` bytes of the ring from stream offset `at`, or `None` if the ring wraps around
    /// within them.
    #[inline]
    pub fn lend(&self, ring: Ring, at: Offset, len: usize) -> Option<&[AtomicU8]> {
        let (start, in_one_piece) = self.locate(ring, at, len);
        // SAFETY: `locate` stays inside the mapping, which lives as long as `self`. Every safe method
        // reaches the rings as atomic bytes, or through the kernel.
        (in_one_piece == len).then(|| unsafe { std::slice::from_raw_parts(start.cast(), len) })
    }

    /// Prefetches `len` bytes from stream offset `at` for a worker, which reads the send ring and
    /// writes the receive ring.
    #[inline]
    pub fn prefetch(&self, ring: Ring, at: Offset, len: usize) {
        let (start, len) = self.locate(ring, at, len);
        match ring {
            Ring::Send => crate::prefetch::<false>(start, len),
            Ring::Receive => crate::prefetch::<true>(start, len),
        }
    }

    /// Maps pages ahead of a write that ends at `end`. A page fault costs as much as a round trip,
    /// so until the ring first wraps around, its pages are populated in batches. Each batch is as
    /// long as all before it, up to [`MAX_PREFAULT`]. Many channels never need a second page, so the
    /// first is left to its fault.
    #[inline]
    fn prefault(&self, ring: Ring, end: Offset) {
        let (prefaulted, size) =
            (self.prefaulted[ring as usize].load(Relaxed), self.window.bytes());
        if prefaulted < size && end.0 > prefaulted.max(PAGE_SIZE) as u64 {
            let end = end.0.min(size as u64) as usize;
            let prefault_end = (end + end.min(MAX_PREFAULT)).next_multiple_of(PAGE_SIZE).min(size);
            // A peer chooses the offsets and may leave a large gap, which is not worth populating.
            let start = prefaulted.max(prefault_end.saturating_sub(2 * MAX_PREFAULT));
            self.prefaulted[ring as usize].store(prefault_end, Relaxed);
            let map_offset = PAGE_SIZE + ring as usize * size + start;
            let _ = self.map.advise_range(Advice::PopulateWrite, map_offset, prefault_end - start);
        }
    }

    /// Copies `bytes` into the ring, starting at stream offset `at`.
    #[inline]
    pub fn write(&self, ring: Ring, mut at: Offset, mut bytes: &[u8]) {
        self.prefault(ring, at + bytes.len());
        ring.before_overwriting();
        while !bytes.is_empty() {
            let (start, len) = self.locate(ring, at, bytes.len());
            // SAFETY: `locate` stays inside the mapping, and `bytes` has `len` bytes. Every safe
            // method reaches the rings as atomic bytes, or through the kernel.
            unsafe { racy_copy(bytes.as_ptr(), start, len) };
            (at, bytes) = (at + len, &bytes[len..]);
        }
    }

    /// Copies `len` bytes into a ring from a ring of `source`. A ring is not copied to itself.
    #[inline]
    pub fn copy_from(
        &self,
        (ring, mut at): (Ring, Offset),
        source: &Self,
        (source_ring, mut from): (Ring, Offset),
        mut len: usize,
    ) {
        if std::ptr::eq(self, source) && ring == source_ring {
            return;
        }
        self.prefault(ring, at + len);
        ring.before_overwriting();
        while len > 0 {
            let (start, piece) = source.locate(source_ring, from, len);
            let (target, piece) = self.locate(ring, at, piece);
            // SAFETY: `locate` stays inside each mapping, and two rings do not overlap. Every safe
            // method reaches the rings as atomic bytes, or through the kernel.
            unsafe { racy_copy(start, target, piece) };
            (at, from, len) = (at + piece, from + piece, len - piece);
        }
    }

    /// Writes `len` bytes of the ring, starting at stream offset `at`, to `file` in one system
    /// call. `len` must not exceed the window.
    #[inline]
    pub fn write_to(&self, file: BorrowedFd, ring: Ring, at: Offset, len: usize) -> io::Result<()> {
        let (start, first) = self.locate(ring, at, len);
        let pieces = [(start, first), self.locate(ring, at + first, len - first)];
        let pieces = pieces.map(|(start, iov_len)| libc::iovec { iov_base: start.cast(), iov_len });
        // SAFETY: `locate` stays inside the mapping, which the kernel only reads.
        let written = unsafe { libc::writev(file.as_raw_fd(), pieces.as_ptr(), 2) };
        if written < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    /// Returns a pointer to `len` bytes of the ring from stream offset `at`, or to fewer if the
    /// ring wraps around first. Only the side that trusts the other may use this. Dereferencing the
    /// pointer is sound while the control block's counters assign those bytes to the caller.
    #[inline]
    pub fn slice_ptr(&self, ring: Ring, at: Offset, len: usize) -> *mut [u8] {
        ring.before_overwriting();
        let (start, len) = self.locate(ring, at, len);
        std::ptr::slice_from_raw_parts_mut(start, len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_races_with_a_writer_gets_old_and_new_bytes_and_no_others() {
        let region = Region::private(Window::new(4096).unwrap()).unwrap();
        let (at, mut seen) = (Offset(4000), [9; 300]);
        std::thread::scope(|scope| {
            scope.spawn(|| region.write(Ring::Send, at, &[1; 300]));
            region.read(Ring::Send, at, &mut seen);
        });
        assert!(seen.iter().all(|&byte| byte <= 1));
        region.read(Ring::Send, at, &mut seen);
        assert_eq!(seen, [1; 300]);
    }

    #[test]
    fn memory_of_an_unknown_layout_is_refused_with_both_versions() {
        let (_, file) = Region::create(Window::DEFAULT).unwrap();
        pwrite(&file, &0b10_u16.to_ne_bytes(), 4094).unwrap();
        let error = Region::open(&file).err().unwrap().to_string();
        assert!(error.contains("has version 2") && error.contains("knows version 1"), "{error}");
    }
}
