//! Views of the application's memory: the buffers of transfers, and registered regions.

use std::ffi::c_void;
use std::sync::Arc;

use libc::iovec;
use senic_messaging::Buffer;

use super::array;
use crate::abi::fi_ioc;
use crate::error::{Errno, Result};
use crate::offer::{IOV_LIMIT, MAX_TRANSFER};

/// Memory that the application has lent to the provider, in one piece or in several.
#[derive(Clone)]
pub(crate) struct Memory {
    /// The address of the first byte; or, with `pieces`, its offset in them.
    start: usize,
    len: usize,
    /// The address and the length of each piece, if there are several.
    pieces: Option<Arc<[(usize, usize)]>>,
}

impl Memory {
    pub(crate) const EMPTY: Self = Self { start: 0, len: 0, pieces: None };

    /// A transfer's buffer.
    ///
    /// # Safety
    /// Unless `buf` is null, the bytes are the provider's to read, or for a receive to write, for
    /// as long as the view or any part of it is used.
    #[inline]
    pub(super) unsafe fn new(buf: *mut c_void, len: usize) -> Result<Self> {
        Errno::MSGSIZE.unless(len <= MAX_TRANSFER)?;
        let memory = Self { start: buf.expose_provenance(), len, pieces: None };
        Errno::INVAL.unless(memory.is_addressable()).map(|()| memory)
    }

    /// A registered region. It may be the whole address space, of which partners then use only what
    /// the application has told them of.
    ///
    /// # Safety
    /// As for [`new`](Self::new), for the parts that partners ask for.
    pub(super) unsafe fn region(buf: *mut c_void, len: usize) -> Self {
        let start = buf.expose_provenance();
        Self { start, len: len.min(usize::MAX - start), pieces: None }
    }

    /// # Safety
    /// `iov` is an [`array`], and each of its entries meets the terms of [`new`](Self::new).
    #[inline]
    pub(super) unsafe fn from_iov(iov: *const iovec, count: usize) -> Result<Self> {
        Errno::INVAL.unless(count <= IOV_LIMIT)?;
        // SAFETY: the caller's promise.
        unsafe {
            Self::join(array(iov, count)?.iter().map(|iov| Self::new(iov.iov_base, iov.iov_len)))
        }
    }

    /// Like [`from_iov`](Self::from_iov), for entries that count elements of `size` bytes.
    pub(super) unsafe fn from_ioc(ioc: *const fi_ioc, count: usize, size: usize) -> Result<Self> {
        Errno::INVAL.unless(count <= IOV_LIMIT)?;
        // SAFETY: the caller's promise.
        unsafe {
            let pieces = array(ioc, count)?.iter();
            Self::join(pieces.map(|ioc| Self::new(ioc.addr, ioc.count.saturating_mul(size))))
        }
    }

    /// Joins views that are each in one piece.
    #[inline]
    fn join(mut views: impl ExactSizeIterator<Item = Result<Self>>) -> Result<Self> {
        if views.len() <= 1 {
            return views.next().unwrap_or(Ok(Self::EMPTY));
        }
        let pieces = views.map(|view| view.map(|view| (view.start, view.len)));
        let pieces = pieces.collect::<Result<Arc<[_]>>>()?;
        Ok(Self { start: 0, len: pieces.iter().map(|(_, len)| len).sum(), pieces: Some(pieces) })
    }

    /// The address of the first byte, or zero if the memory is in several pieces.
    #[inline]
    pub(crate) fn address(&self) -> usize {
        if self.is_contiguous() { self.start } else { 0 }
    }

    #[inline]
    pub(crate) fn is_contiguous(&self) -> bool {
        self.pieces.is_none()
    }

    /// Whether a view in one piece can be a slice: it is not at null, too long, or wrapping around.
    #[inline]
    pub(crate) fn is_addressable(&self) -> bool {
        self.len == 0
            || self.start != 0
                && self.len <= MAX_TRANSFER
                && self.start.checked_add(self.len).is_some()
    }

    /// Calls `each` with the pieces of a range that are not empty. The range is cut to the view.
    #[inline]
    fn for_each_piece(&self, at: usize, len: usize, mut each: impl FnMut(*mut u8, usize)) {
        let at = at.min(self.len);
        let (mut skip, mut left) = (self.start + at, len.min(self.len - at));
        let mut visit = |address, len| {
            if len > 0 {
                each(std::ptr::with_exposed_provenance_mut(address), len);
            }
        };
        let Some(pieces) = &self.pieces else { return visit(skip, left) };
        for &(address, len) in pieces.iter() {
            let skipped = skip.min(len);
            let taken = left.min(len - skipped);
            visit(address + skipped, taken);
            (skip, left) = (skip - skipped, left - taken);
        }
    }
}

impl Buffer for Memory {
    #[inline]
    fn size(&self) -> usize {
        self.len
    }

    #[inline]
    fn part(&self, at: usize, len: usize) -> Self {
        let at = at.min(self.len);
        Self { start: self.start + at, len: len.min(self.len - at), pieces: self.pieces.clone() }
    }

    #[inline]
    fn read(&self, at: usize, len: usize, mut each: impl FnMut(&[u8])) {
        self.for_each_piece(at, len, |first, len| {
            // SAFETY: the piece lies within the view, whose bytes the application has lent.
            each(unsafe { std::slice::from_raw_parts(first, len) })
        });
    }

    #[inline]
    fn write(&self, at: usize, len: usize, mut each: impl FnMut(&mut [u8])) {
        self.for_each_piece(at, len, |first, len| {
            // SAFETY: the piece lies within the view, whose bytes the application has lent. Views
            // are used only under the provider's lock, and one slice at a time.
            each(unsafe { std::slice::from_raw_parts_mut(first, len) });
        });
    }
}

#[cfg(test)]
impl Memory {
    /// A view of `len` new bytes, which are never freed.
    pub(crate) fn leaked(len: usize) -> Self {
        // SAFETY: nothing else has the bytes.
        unsafe { Self::region(vec![0_u8; len].leak().as_mut_ptr().cast(), len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_of_several_pieces_has_their_bytes_in_order() {
        let views = [3, 0, 4, 2].map(Memory::leaked);
        let memory = Memory::join(views.iter().cloned().map(Ok)).unwrap();
        let mut values = 1..;
        memory.part(2, 6).write(0, 100, |piece| piece.fill_with(|| values.next().unwrap()));
        let mut pieces = Vec::new();
        memory.read(0, memory.size(), |piece| pieces.push(piece.to_vec()));
        assert_eq!(pieces, [&[0, 0, 1][..], &[2, 3, 4, 5], &[6, 0]]);
    }

    #[test]
    fn a_region_of_the_whole_address_space_reaches_everything_but_null() {
        // SAFETY: only the bytes of `target` are read through the region.
        let everything = unsafe { Memory::region(std::ptr::null_mut(), usize::MAX) };
        let (target, mut seen) = (Memory::leaked(2), Vec::<u8>::new());
        target.write(0, 2, |piece| piece.fill(7));
        everything.part(target.address(), 2).read(0, 2, |piece| seen.extend(piece));
        assert_eq!(seen, [7, 7]);
        assert!(!everything.part(0, 1).is_addressable());
    }
}
