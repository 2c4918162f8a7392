//! One worker's pair of queues on a DPDK port: whole Ethernet frames in, whole frames out.
//!
//! Every `unsafe` block here rests on two invariants: one [`Queue`] at most exists for each of a
//! port's queues, and each buffer is in `spare`, in `queued`, in a receive batch, or DPDK's.

use std::cell::OnceCell;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;
use std::{ptr, slice};

use super::port::Port;

/// Buffers in one call, as in `shim.c`.
const BATCH: usize = 32;

/// Frames that wait for a flush, at most.
const QUEUED: usize = 128;

/// Threads that get caches by way of one queue. Any thread may run an embedded engine, and the
/// caches of many would hold the whole pool.
const CACHES: usize = 2;

#[derive(Clone, Copy)]
#[repr(C)]
struct Buffer {
    mbuf: *mut c_void,
    data: *mut u8,
    len: usize,
}

// SAFETY: a buffer has one owner, on any thread.
unsafe impl Send for Buffer {}

const NO_BUFFER: Buffer = Buffer { mbuf: ptr::null_mut(), data: ptr::null_mut(), len: 0 };

unsafe extern "C" {
    fn senic_dpdk_join();
    fn senic_dpdk_leave();
    fn senic_dpdk_receive(port: &Port, queue: u16, buffers: &mut [Buffer; BATCH]) -> usize;
    fn senic_dpdk_allocate(port: &Port, buffers: &mut [Buffer; BATCH]) -> usize;
    fn senic_dpdk_free(buffers: *const Buffer, count: usize);
    fn senic_dpdk_send(port: &Port, queue: u16, buffers: *const Buffer, count: usize) -> usize;
}

/// A thread's caches in DPDK's pools, which spare it an atomic operation for each buffer.
struct Membership;

thread_local! {
    /// Decided by the first queue that the thread uses, since it holds for every pool.
    static MEMBERSHIP: OnceCell<Option<Membership>> = const { OnceCell::new() };
}

impl Membership {
    fn new() -> Self {
        // SAFETY: only a queue comes here, so DPDK has started.
        unsafe { senic_dpdk_join() };
        Self
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // SAFETY: as above.
        unsafe { senic_dpdk_leave() };
    }
}

/// One receive queue and one transmit queue.
pub(crate) struct Queue {
    port: Arc<Port>,
    number: u16,
    capacity: usize,
    /// How many more threads may register a mempool cache.
    memberships: Range<usize>,
    spare: Vec<Buffer>,
    queued: Vec<Buffer>,
    batch: [Buffer; BATCH],
}

impl Queue {
    /// Each of the port's buffers holds `capacity` bytes.
    pub(super) fn new(port: Arc<Port>, number: u16, capacity: usize) -> Self {
        Self {
            port,
            number,
            capacity,
            memberships: 0..CACHES,
            spare: Vec::with_capacity(BATCH),
            queued: Vec::with_capacity(QUEUED),
            batch: [NO_BUFFER; BATCH],
        }
    }

    /// Delivers a batch, and returns how many frames that was.
    #[inline]
    pub(crate) fn receive(&mut self, mut deliver: impl FnMut(&mut [u8])) -> usize {
        let _ = MEMBERSHIP.try_with(|own| {
            own.get_or_init(|| self.memberships.next().map(|_| Membership::new()));
        });
        // SAFETY: the queue is ours, and the batch is only overwritten.
        let count = unsafe { senic_dpdk_receive(&self.port, self.number, &mut self.batch) };
        for buffer in &self.batch[..count] {
            // SAFETY: DPDK has just handed this buffer over, with that many bytes in it.
            deliver(unsafe { slice::from_raw_parts_mut(buffer.data, buffer.len) });
        }
        // SAFETY: nothing borrows these buffers any more.
        unsafe { senic_dpdk_free(self.batch.as_ptr(), count) };
        count
    }

    /// How many frames can be sent.
    #[inline]
    pub(crate) fn room(&mut self) -> usize {
        if self.spare.is_empty() {
            // SAFETY: the batch is only overwritten.
            let count = unsafe { senic_dpdk_allocate(&self.port, &mut self.batch) };
            self.spare.extend(&self.batch[..count]);
        }
        if self.spare.is_empty() { 0 } else { QUEUED - self.queued.len() }
    }

    /// Lends `fill` a buffer of `size` bytes, and queues as many as it returns.
    #[inline]
    pub(crate) fn send(&mut self, size: usize, fill: impl FnOnce(&mut [u8]) -> Option<usize>) {
        let fits = size <= self.capacity && self.room() > 0;
        let Some(&buffer) = self.spare.last().filter(|_| fits) else { return };
        // SAFETY: a spare buffer is ours, and has `capacity` bytes of mapped memory.
        if let Some(len) = fill(unsafe { slice::from_raw_parts_mut(buffer.data, size) }) {
            self.spare.pop();
            self.queued.push(Buffer { len: len.min(size), ..buffer });
        }
    }

    /// Returns whether the device has taken everything.
    #[inline]
    pub(crate) fn flush(&mut self) -> bool {
        let mut rest = &self.queued[..];
        while !rest.is_empty() {
            // SAFETY: the queue is ours, and the buffers that it takes leave `queued`.
            match unsafe { senic_dpdk_send(&self.port, self.number, rest.as_ptr(), rest.len()) } {
                0 => break,
                count => rest = &rest[count..],
            }
        }
        self.queued.drain(..self.queued.len() - rest.len());
        self.queued.is_empty()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        for buffers in [&self.spare, &self.queued] {
            // SAFETY: these are ours.
            unsafe { senic_dpdk_free(buffers.as_ptr(), buffers.len()) };
        }
    }
}
