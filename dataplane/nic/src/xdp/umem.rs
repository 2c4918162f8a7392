//! Packet memory. Each AF_XDP socket has a UMEM of its own, cut from a mapping that a worker's
//! sockets share. A shared UMEM would cost the kernel a record of every buffer for every socket.

#![expect(unsafe_code, reason = "packet memory that the kernel shares")]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};
use rustix::net::sockopt::set_xdp_umem_reg;
use rustix::net::xdp::{XdpUmemReg, XdpUmemRegFlags};

/// A region of a memory mapping, divided into buffers of one size. Nothing else in this process
/// refers to the region.
pub(super) struct Umem {
    map: Arc<MmapRaw>,
    /// The region's offset in `map`, in bytes.
    start: usize,
    /// The region's length in bytes.
    len: usize,
    buffer_size: usize,
}

impl Umem {
    pub(super) fn new(buffers: usize, buffer_size: usize, huge_pages: bool) -> io::Result<Self> {
        let (len, mut options) = (buffers * buffer_size, MmapOptions::new());
        if huge_pages {
            // Only whole huge pages can be unmapped.
            options.huge(None).len(len.next_multiple_of(senic_host::huge_page_size()?));
        } else {
            options.len(len);
        }
        Ok(Self { map: Arc::new(options.map_anon()?.into()), start: 0, len, buffer_size })
    }

    /// Splits off the first `buffers` buffers as a region of their own, or all that are left if
    /// there are fewer.
    pub(super) fn split_off(&mut self, buffers: usize) -> Self {
        let len = (buffers * self.buffer_size).min(self.len);
        let first = Self { map: self.map.clone(), len, ..*self };
        (self.start, self.len) = (self.start + len, self.len - len);
        first
    }

    /// Registers the region as the socket's UMEM. The kernel pins the pages for as long as it uses
    /// them.
    pub(super) fn register(&self, socket: &OwnedFd) -> io::Result<()> {
        let region = XdpUmemReg {
            addr: (self.map.as_ptr().expose_provenance() + self.start) as u64,
            len: self.len as u64,
            chunk_size: self.buffer_size as u32,
            headroom: 0,
            flags: XdpUmemRegFlags::empty(),
            tx_metadata_len: 0,
        };
        Ok(set_xdp_umem_reg(socket, region)?)
    }

    /// The address of each buffer as the rings use it: its offset from the start of the region.
    pub(super) fn addresses(&self) -> impl Iterator<Item = u64> + use<> {
        (0..self.len as u64).step_by(self.buffer_size)
    }

    /// The `len` bytes at `address`, or an empty slice if they do not lie inside the region.
    ///
    /// # Safety
    /// The kernel must not own the buffer at `address` while the slice is borrowed.
    #[inline]
    pub(super) unsafe fn bytes(&mut self, address: u64, len: usize) -> &mut [u8] {
        let offset = address as usize;
        if offset > self.len || len > self.len - offset {
            return &mut [];
        }
        // SAFETY: the range is inside our part of the mapping, `self` is borrowed mutably, and the
        // caller keeps the kernel away.
        unsafe {
            std::slice::from_raw_parts_mut(self.map.as_mut_ptr().add(self.start + offset), len)
        }
    }
}
