//! DPDK's devices and their queues: whole Ethernet frames in, whole frames out.
//!
//! A device stays open until the process ends, and a rail that is opened anew gets it again. Every
//! `unsafe` block here rests on two invariants: one [`Queue`] at most exists for each of a device's
//! queues, and each buffer is in `spare`, in `queued`, in a receive batch, or DPDK's.

#![expect(unsafe_code, reason = "calls into DPDK")]

use std::cell::OnceCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::{io, ptr, slice};

use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};
use senic_host::{Capabilities, Mac, keep_capabilities};

use crate::Vitals;

pub const HAS_DPDK: bool = true;

/// Buffers in one call, as in `shim.c`.
const BATCH: usize = 32;

/// Frames that wait for a flush, at most.
const QUEUED: usize = 128;

/// Threads that get caches by way of one queue. Any thread may run an embedded engine, and the
/// caches of many would hold the whole pool.
const CACHES: usize = 2;

/// Bytes in a buffer beyond the MTU. They hold Ethernet's framing, and cover NICs that round a
/// buffer's size down.
const SLACK: usize = 1024;

#[repr(C)]
struct Port {
    pool: *mut c_void,
    id: u16,
    mac: Mac,
}

// SAFETY: any thread may use a pool, and the rest never changes.
unsafe impl Send for Port {}
// SAFETY: the same.
unsafe impl Sync for Port {}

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

#[derive(Default)]
#[repr(C)]
struct Readings {
    errors: u64,
    drops: u64,
    ring_drops: u64,
    megabits: u32,
    link_up: bool,
    has_counts: bool,
}

unsafe extern "C" {
    fn senic_dpdk_start(
        count: c_int,
        arguments: *mut *mut c_char,
        first: extern "C" fn(*mut c_void),
    ) -> c_int;
    fn senic_dpdk_join();
    fn senic_dpdk_leave();
    fn senic_dpdk_open(
        device: *const c_char,
        name: *const c_char,
        queues: u16,
        mtu: u32,
        capacity: u16,
        port: &mut Port,
        step: &mut *const c_char,
    ) -> c_int;
    fn senic_dpdk_read(id: u16, readings: &mut Readings);
    fn senic_dpdk_receive(port: &Port, queue: u16, buffers: &mut [Buffer; BATCH]) -> usize;
    fn senic_dpdk_allocate(port: &Port, buffers: &mut [Buffer; BATCH]) -> usize;
    fn senic_dpdk_free(buffers: *const Buffer, count: usize);
    fn senic_dpdk_send(port: &Port, queue: u16, buffers: *const Buffer, count: usize) -> usize;
}

static STARTED: OnceLock<c_int> = OnceLock::new();

/// Those that are open, each with the string, queues and MTU that it was opened with.
static DEVICES: Mutex<Vec<(Terms, Arc<Port>)>> = Mutex::new(Vec::new());

type Terms = (String, usize, usize);

/// Starts DPDK, which looks at no PCI device but these. Only a process's first call counts.
pub fn start_dpdk(devices: &[&str], extra: &[String]) -> io::Result<()> {
    let core = format!("--lcores=0@{}", sched_getcpu());
    let mut words = vec![
        "senic",
        "--no-shconf",
        "--no-telemetry",
        "--huge-unlink",
        "--log-level=*:error",
        &core,
    ];
    if extra.iter().any(|word| word == "--no-huge") {
        words.retain(|&word| word != "--huge-unlink");
    }
    let on_pci = Vec::from_iter(devices.iter().filter(|device| name(device).contains(':')));
    words.extend(on_pci.iter().flat_map(|device| ["-a", device]));
    words.extend(on_pci.is_empty().then_some("--no-pci"));
    words.extend(extra.iter().map(String::as_str));
    let words = words.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>()?;

    // It pins the thread that starts it.
    let cores = sched_getaffinity(None)?;
    let status = *STARTED.get_or_init(|| {
        let count = words.len();
        let words = words.into_iter().map(CString::into_raw).chain([ptr::null_mut()]);
        // SAFETY: it is called once, with `count` strings that it may keep and reorder.
        unsafe {
            senic_dpdk_start(count as c_int, Vec::from_iter(words).leak().as_mut_ptr(), renounce)
        }
    });
    sched_setaffinity(None, &cores)?;
    check(status, "start; it needs huge pages, or `--no-huge` in `dpdk_arguments`")
}

/// Of a device that has been opened.
pub(super) fn vitals(device: &str) -> Vitals {
    let (devices, mut read) =
        (DEVICES.lock().unwrap_or_else(PoisonError::into_inner), Readings::default());
    if let Some((_, port)) = devices.iter().find(|((other, ..), _)| name(other) == name(device)) {
        // SAFETY: the device is open, and the lock keeps other control calls away. Its queues may
        // be in use meanwhile.
        unsafe { senic_dpdk_read(port.id, &mut read) };
    }
    let [errors, drops, ring_drops] =
        [read.errors, read.drops, read.ring_drops].map(|count| read.has_counts.then_some(count));
    let megabits = Some(read.megabits).filter(|&speed| speed > 0);
    Vitals { link_up: read.link_up, megabits, errors, drops, ring_drops }
}

extern "C" fn renounce(_: *mut c_void) {
    let _ = keep_capabilities(Capabilities::empty());
}

fn name(device: &str) -> &str {
    device.split(',').next().unwrap_or(device)
}

fn check(status: c_int, step: &str) -> io::Result<()> {
    let cause = io::Error::from_raw_os_error(-status);
    if status == 0 { Ok(()) } else { Err(io::Error::other(format!("DPDK cannot {step}: {cause}"))) }
}

/// A thread's caches in DPDK's pools, which spare it an atomic operation for each buffer.
struct Membership;

thread_local! {
    static MEMBERSHIP: OnceCell<Membership> = const { OnceCell::new() };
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
pub(super) struct Queue {
    port: Arc<Port>,
    number: u16,
    capacity: usize,
    /// Those that are left to give.
    memberships: Range<usize>,
    spare: Vec<Buffer>,
    queued: Vec<Buffer>,
    batch: [Buffer; BATCH],
}

impl Queue {
    /// Returns the device's Ethernet address too.
    pub(super) fn open(device: &str, count: usize, mtu: usize) -> io::Result<(Vec<Self>, Mac)> {
        check(*STARTED.get().unwrap_or(&-libc::ENODEV), "open a device before it has started")?;
        let mut devices = DEVICES.lock().unwrap_or_else(PoisonError::into_inner);
        let (terms, capacity) = ((device.to_owned(), count, mtu), mtu + SLACK);
        let port = match devices.iter().find(|((other, ..), _)| name(other) == name(device)) {
            Some((old, port)) if *old == terms && Arc::strong_count(port) == 1 => {
                // The last queues were dropped on other threads.
                std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
                port.clone()
            }
            Some(_) => return Err(io::Error::other("this process has that device open already")),
            None => {
                let port =
                    Arc::new(Port::open(&terms, capacity.try_into().map_err(io::Error::other)?)?);
                devices.push((terms, port.clone()));
                port
            }
        };
        let queue = |number| Self {
            port: port.clone(),
            number,
            capacity,
            memberships: 0..CACHES,
            spare: Vec::with_capacity(BATCH),
            queued: Vec::with_capacity(QUEUED),
            batch: [NO_BUFFER; BATCH],
        };
        Ok(((0..count as u16).map(queue).collect(), port.mac))
    }

    /// Delivers a batch, and returns how many frames that was.
    #[inline]
    pub(super) fn receive(&mut self, mut deliver: impl FnMut(&mut [u8])) -> usize {
        let _ = MEMBERSHIP.try_with(|own| {
            if own.get().is_none() && self.memberships.next().is_some() {
                own.get_or_init(Membership::new);
            }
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
    pub(super) fn room(&mut self) -> usize {
        if self.spare.is_empty() {
            // SAFETY: the batch is only overwritten.
            let count = unsafe { senic_dpdk_allocate(&self.port, &mut self.batch) };
            self.spare.extend(&self.batch[..count]);
        }
        if self.spare.is_empty() { 0 } else { QUEUED - self.queued.len() }
    }

    /// Lends `fill` a buffer of `size` bytes, and queues as many as it returns.
    #[inline]
    pub(super) fn send(&mut self, size: usize, fill: impl FnOnce(&mut [u8]) -> Option<usize>) {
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
    pub(super) fn flush(&mut self) -> bool {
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

impl Port {
    fn open((device, queues, mtu): &Terms, capacity: u16) -> io::Result<Self> {
        let mut device = device.clone();
        // That driver overruns its ring if it fills up in the middle of a frame of several buffers.
        if device.starts_with("net_memif") && !device.contains("bsize=") {
            device += &format!(",bsize={}", capacity.next_multiple_of(64));
        }
        let (name, device) = (CString::new(name(&device))?, CString::new(device)?);
        let (mut port, mut step) =
            (Self { pool: ptr::null_mut(), id: 0, mac: [0; 6] }, c"".as_ptr());
        let (device, name, queues, mtu) =
            (device.as_ptr(), name.as_ptr(), *queues as u16, *mtu as u32);
        // SAFETY: DPDK has started, no queue of this device exists, and the strings outlive the call.
        let status =
            unsafe { senic_dpdk_open(device, name, queues, mtu, capacity, &mut port, &mut step) };
        // SAFETY: it points at a string literal.
        check(status, &unsafe { CStr::from_ptr(step) }.to_string_lossy()).map(|()| port)
    }
}
