//! One worker's pair of queues on a DPDK port: whole Ethernet frames in, whole frames out.
//!
//! Every `unsafe` block here rests on two invariants: at most one [`Queue`] exists for each of a
//! port's queues, and each buffer is in exactly one of `free`, `queued` and a receive batch, or
//! else belongs to DPDK.

use std::cell::OnceCell;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;
use std::{ptr, slice};

use senic_ipc::prefetch;

use super::port::Port;

/// The most buffers that one call into the shim handles. Must equal `BATCH` in `shim.c`.
const BATCH: usize = 32;

/// The most frames that can be queued between flushes.
const MAX_QUEUED: usize = 128;

/// The most threads that may register a mempool cache through one queue. Any thread may run an
/// embedded engine, and the caches of many threads would hold the whole pool.
const MAX_CACHES: usize = 2;

/// A packet buffer. Mirrors `struct buffer` in `shim.c`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Buffer {
    /// The `rte_mbuf` that owns the bytes.
    mbuf: *mut c_void,
    /// The first byte of the frame.
    data: *mut u8,
    /// The frame's length in bytes.
    len: usize,
}

// SAFETY: a buffer has one owner, on any thread.
unsafe impl Send for Buffer {}

const NO_BUFFER: Buffer = Buffer { mbuf: ptr::null_mut(), data: ptr::null_mut(), len: 0 };

unsafe extern "C" {
    fn senic_dpdk_register_thread();
    fn senic_dpdk_unregister_thread();
    fn senic_dpdk_receive(port: &Port, queue: u16, buffers: &mut [Buffer; BATCH]) -> usize;
    fn senic_dpdk_allocate(port: &Port, buffers: &mut [Buffer; BATCH]) -> usize;
    fn senic_dpdk_free(buffers: *const Buffer, count: usize);
    fn senic_dpdk_send(port: &Port, queue: u16, buffers: *const Buffer, count: usize) -> usize;
}

/// A thread's registration with DPDK, which gives it a cache in each mempool and so saves an atomic
/// operation for each buffer. Dropping it unregisters the thread.
struct ThreadRegistration;

thread_local! {
    /// This thread's registration, or `None` if it was refused one. A registration covers every
    /// pool, so the first queue that the thread receives on decides.
    static REGISTRATION: OnceCell<Option<ThreadRegistration>> = const { OnceCell::new() };
}

impl ThreadRegistration {
    fn new() -> Self {
        // SAFETY: only a `Queue` calls this, so DPDK has started.
        unsafe { senic_dpdk_register_thread() };
        Self
    }
}

impl Drop for ThreadRegistration {
    fn drop(&mut self) {
        // SAFETY: `new` registered this thread, so DPDK has started.
        unsafe { senic_dpdk_unregister_thread() };
    }
}

/// One receive queue and one transmit queue.
pub(crate) struct Queue {
    port: Arc<Port>,
    /// The index of both queues on the port.
    index: u16,
    /// The size of each buffer, in bytes.
    capacity: usize,
    /// How many more threads may register a mempool cache.
    registrations_left: Range<usize>,
    /// Empty buffers that have been allocated for sending.
    free: Vec<Buffer>,
    /// Filled buffers that the device has not accepted yet.
    queued: Vec<Buffer>,
    /// Scratch space for the buffers that one receive or allocation returns.
    batch: [Buffer; BATCH],
}

impl Queue {
    /// Takes queue `index` of a port whose buffers hold `capacity` bytes each.
    pub(super) fn new(port: Arc<Port>, index: u16, capacity: usize) -> Self {
        Self {
            port,
            index,
            capacity,
            registrations_left: 0..MAX_CACHES,
            free: Vec::with_capacity(BATCH),
            queued: Vec::with_capacity(MAX_QUEUED),
            batch: [NO_BUFFER; BATCH],
        }
    }

    /// Delivers a batch, and returns how many frames that was.
    #[inline]
    pub(crate) fn receive(&mut self, mut deliver: impl FnMut(&mut [u8])) -> usize {
        let _ = REGISTRATION.try_with(|registration| {
            registration
                .get_or_init(|| self.registrations_left.next().map(|_| ThreadRegistration::new()));
        });
        // SAFETY: the queue is ours, and the batch is only overwritten.
        let count = unsafe { senic_dpdk_receive(&self.port, self.index, &mut self.batch) };
        for (index, buffer) in self.batch[..count].iter().enumerate() {
            if let Some(next) = self.batch[..count].get(index + 1) {
                prefetch::<true>(next.data, next.len);
            }
            // SAFETY: DPDK has just handed this buffer over, with that many bytes in it.
            deliver(unsafe { slice::from_raw_parts_mut(buffer.data, buffer.len) });
        }
        // SAFETY: nothing borrows these buffers any more.
        unsafe { senic_dpdk_free(self.batch.as_ptr(), count) };
        count
    }

    /// How many more frames can be queued before the next flush; zero if the pool is empty.
    #[inline]
    pub(crate) fn room(&mut self) -> usize {
        if self.free.is_empty() {
            // SAFETY: the batch is only overwritten.
            let count = unsafe { senic_dpdk_allocate(&self.port, &mut self.batch) };
            self.free.extend(&self.batch[..count]);
        }
        if self.free.is_empty() { 0 } else { MAX_QUEUED - self.queued.len() }
    }

    /// Queues one frame. `fill` writes it into a buffer of `size` bytes and returns its length, or
    /// `None` to send nothing.
    #[inline]
    pub(crate) fn send(&mut self, size: usize, fill: impl FnOnce(&mut [u8]) -> Option<usize>) {
        let fits = size <= self.capacity && self.room() > 0;
        let Some(&buffer) = self.free.last().filter(|_| fits) else { return };
        if let [.., next, _] = self.free[..] {
            prefetch::<true>(next.data, size);
        }
        // SAFETY: a buffer in `free` is ours, and has `capacity` bytes of mapped memory.
        if let Some(len) = fill(unsafe { slice::from_raw_parts_mut(buffer.data, size) }) {
            self.free.pop();
            self.queued.push(Buffer { len: len.min(size), ..buffer });
        }
    }

    /// Passes the queued frames to the device. Returns whether it accepted all of them.
    #[inline]
    pub(crate) fn flush(&mut self) -> bool {
        let mut rest = &self.queued[..];
        while !rest.is_empty() {
            // SAFETY: the queue is ours, and the buffers that it takes leave `queued`.
            match unsafe { senic_dpdk_send(&self.port, self.index, rest.as_ptr(), rest.len()) } {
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
        for buffers in [&self.free, &self.queued] {
            // SAFETY: the buffers in `free` and `queued` are ours, and are not used again.
            unsafe { senic_dpdk_free(buffers.as_ptr(), buffers.len()) };
        }
    }
}
