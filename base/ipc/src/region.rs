//! A channel's shared memory: a page for the board and the notes, the send ring, and the receive ring.
//!
//! The other process, or another thread, can write anywhere in it at any time. So the first page is all
//! atomics, and the rings are copied with [`racy_copy`]. A race can change which bytes a reader gets,
//! and nothing else.

#![expect(unsafe_code, reason = "memory that another process shares")]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicUsize, fence};

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fstat, ftruncate, memfd_create};
use rustix::io::{pread, pwrite};
use senic_wire::{Offset, RELEASE, Versions, Window};

use crate::racy_copy::racy_copy;
use crate::{ControlBlock, SchedHints};

const BOARD_BYTES: usize = 4096;
const NOTES_AT: usize = BOARD_BYTES / 2;

/// The layouts that this release knows. In all of them, the first page ends with the one in use.
pub(crate) const LAYOUTS: Versions = Versions::FIRST;
const LAYOUT_AT: usize = BOARD_BYTES - size_of::<u16>();

/// Bytes of a ring that are given pages ahead of their use, at most.
const LONGEST_RUN: usize = 256 << 10;

/// Named as the application sees them.
#[derive(Clone, Copy)]
pub enum Ring {
    Send,
    Receive,
}

impl Ring {
    /// A worker that copies bytes from the send ring checks afterwards that they were not freed
    /// meanwhile. This fence makes a worker that has seen a new byte see the freeing too.
    #[inline]
    fn before_overwriting(self) {
        if matches!(self, Self::Send) {
            fence(Release);
        }
    }
}

pub struct Region {
    map: MmapRaw,
    window: Window,
    /// By ring: the bytes at its start whose pages this mapping has been given for writing.
    warm: [AtomicUsize; 2],
}

impl Region {
    /// Bytes that a region takes once both of its rings have been used all round.
    pub fn size(window: Window) -> usize {
        BOARD_BYTES + 2 * window.bytes()
    }

    /// Returns the file to give to the application. It cannot be resized, so no access can fault.
    pub fn create(window: Window) -> io::Result<(Self, OwnedFd)> {
        let file = memfd_create("senic-channel", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, Self::size(window) as u64)?;
        pwrite(&file, &LAYOUTS.0.to_ne_bytes(), LAYOUT_AT as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::open(&file)?, file))
    }

    /// For two sides within one process.
    pub fn private(window: Window) -> io::Result<Self> {
        Ok(Self {
            map: MmapOptions::new().len(Self::size(window)).map_anon()?.into(),
            window,
            warm: Default::default(),
        })
    }

    pub fn open(file: &OwnedFd) -> io::Result<Self> {
        let mut layout = [0; 2];
        pread(file, &mut layout, LAYOUT_AT as u64)?;
        let layout = Versions(u16::from_ne_bytes(layout));
        if LAYOUTS.highest_shared(layout).is_none() {
            return Err(io::Error::other(format!(
                "the channel's memory has {layout} of the layout, and senic {RELEASE} knows {LAYOUTS}"
            )));
        }
        let size = fstat(file)?.st_size as usize;
        let window = Window::new(size.saturating_sub(BOARD_BYTES) as u64 / 2).ok();
        let window = window.filter(|&window| Self::size(window) == size);
        let window = window.ok_or_else(|| io::Error::other("not a channel's memory"))?;
        Ok(Self {
            map: MmapOptions::new().len(size).map_raw(file)?,
            window,
            warm: Default::default(),
        })
    }

    #[inline]
    pub fn window(&self) -> Window {
        self.window
    }

    #[inline]
    pub fn control_block(&self) -> &ControlBlock {
        const { assert!(size_of::<ControlBlock>() <= NOTES_AT) };
        // SAFETY: the mapping starts with a whole page, and lives as long as `self`. A board is
        // only atomic integers, so any bytes are valid and may change under a shared reference.
        unsafe { &*self.map.as_ptr().cast() }
    }

    #[inline]
    pub fn hints(&self) -> &SchedHints {
        const { assert!(NOTES_AT + size_of::<SchedHints>() <= LAYOUT_AT) };
        // SAFETY: as for the board, which ends before them.
        unsafe { &*self.map.as_ptr().add(NOTES_AT).cast() }
    }

    /// Where `at` is, and how many of `len` bytes lie before the end of the ring.
    #[inline]
    fn locate(&self, ring: Ring, at: Offset, len: usize) -> (*mut u8, usize) {
        let size = self.window.bytes();
        let place = at.0 as usize & (size - 1);
        let start = self.map.as_mut_ptr().wrapping_add(BOARD_BYTES + ring as usize * size + place);
        (start, len.min(size - place))
    }

    #[inline]
    pub fn read(&self, ring: Ring, mut at: Offset, mut into: &mut [u8]) {
        while !into.is_empty() {
            let (start, len) = self.locate(ring, at, into.len());
            // SAFETY: `locate` stays inside the mapping, and `into` has `len` bytes. Every safe
            // method reaches the rings by this copy or through the kernel.
            unsafe { racy_copy(start, into.as_mut_ptr(), len) };
            (at, into) = (at + len, &mut into[len..]);
        }
    }

    /// The ring is about to be written up to `end`. A page fault costs as much as a round trip, so
    /// on the first lap the pages come in runs, each as long as all before it.
    #[inline]
    fn expect(&self, ring: Ring, end: Offset) {
        let (warm, size) = (self.warm[ring as usize].load(Relaxed), self.window.bytes());
        if warm < size && end.0 > warm as u64 {
            let end = end.0.min(size as u64) as usize;
            let new = (end + end.min(LONGEST_RUN)).next_multiple_of(BOARD_BYTES).min(size);
            // A peer chooses the offsets, and may leave a gap.
            let start = warm.max(new.saturating_sub(2 * LONGEST_RUN));
            self.warm[ring as usize].store(new, Relaxed);
            let place = BOARD_BYTES + ring as usize * size + start;
            let _ = self.map.advise_range(Advice::PopulateWrite, place, new - start);
        }
    }

    #[inline]
    pub fn write(&self, ring: Ring, mut at: Offset, mut bytes: &[u8]) {
        self.expect(ring, at + bytes.len());
        ring.before_overwriting();
        while !bytes.is_empty() {
            let (start, len) = self.locate(ring, at, bytes.len());
            // SAFETY: `locate` stays inside the mapping, and `bytes` has `len` bytes. Every safe
            // method reaches the rings by this copy or through the kernel.
            unsafe { racy_copy(bytes.as_ptr(), start, len) };
            (at, bytes) = (at + len, &bytes[len..]);
        }
    }

    /// Gives the file `len` bytes of the ring, a window at most, in one write.
    #[inline]
    pub fn write_to(&self, file: BorrowedFd, ring: Ring, at: Offset, len: usize) -> io::Result<()> {
        let (start, first) = self.locate(ring, at, len);
        let pieces = [(start, first), self.locate(ring, at + first, len - first)];
        let pieces = pieces.map(|(start, iov_len)| libc::iovec { iov_base: start.cast(), iov_len });
        // SAFETY: `locate` stays inside the mapping, which the kernel only reads.
        let written = unsafe { libc::writev(file.as_raw_fd(), pieces.as_ptr(), 2) };
        if written < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    /// Up to `len` bytes in place, as far as the end of the ring. Only the side that trusts the
    /// other may use this. It is sound to dereference while the board gives those bytes to the
    /// caller.
    #[inline]
    pub fn place(&self, ring: Ring, at: Offset, len: usize) -> *mut [u8] {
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
        let refusal = Region::open(&file).err().unwrap().to_string();
        assert!(
            refusal.contains("has version 2") && refusal.contains("knows version 1"),
            "{refusal}"
        );
    }
}
