//! Completion queues, counters and event queues.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::time::Duration;

use super::descriptor::open;
use super::{Fid, copy_text, count, required, status, unsupported};
use crate::abi::*;
use crate::completions::{Completion, CompletionQueue, Counter};
use crate::error::{Errno, Result, describe};
use crate::objects::lock;
use crate::reading::{self, Sink};

static QUEUE_OPS: fi_ops_cq = fi_ops_cq {
    size: size_of::<fi_ops_cq>(),
    read,
    readfrom,
    readerr,
    sread,
    sreadfrom,
    signal,
    strerror,
};

static COUNTER_OPS: fi_ops_cntr = fi_ops_cntr {
    size: size_of::<fi_ops_cntr>(),
    read: read_counter,
    readerr: read_counter_failures,
    add,
    set,
    wait,
    adderr,
    seterr,
};

static EVENT_QUEUE_OPS: fi_ops_eq = fi_ops_eq {
    size: size_of::<fi_ops_eq>(),
    read: no_event,
    readerr: no_event,
    write: unsupported,
    sread: wait_for_event,
    strerror,
};

/// The blocking calls work with any of these. None gives the application an object of its own to
/// wait on: `FI_GETWAIT` is not supported.
fn check_wait_object(wait_obj: c_int) -> Result<()> {
    Errno::NOSYS
        .unless([FI_WAIT_NONE, FI_WAIT_UNSPEC, FI_WAIT_FD, FI_WAIT_YIELD].contains(&wait_obj))
}

/// A negative timeout means none.
fn timeout(milliseconds: c_int) -> Option<Duration> {
    milliseconds.try_into().ok().map(Duration::from_millis)
}

pub(super) extern "C" fn open_queue(
    domain: Fid,
    attr: Option<&mut fi_cq_attr>,
    out: Out<Fid>,
    context: Context,
) -> c_int {
    open(out, || {
        let attr = required(attr)?;
        check_wait_object(attr.wait_obj)?;
        Errno::BADFLAGS.unless(attr.flags & !FI_AFFINITY == 0)?;
        if attr.format == 0 {
            attr.format = FI_CQ_FORMAT_CONTEXT;
        }
        let queue = CompletionQueue::new(domain.key(FI_CLASS_DOMAIN)?, attr.format)?;
        Ok(Fid::new(FI_CLASS_CQ, lock().bindable.queues.insert(queue), context, &QUEUE_OPS))
    })
}

/// Writes what is read to the application's arrays of `len` entries and of their sources.
///
/// # Safety
/// Each pointer is null or has room for `len` elements, and the sink gets no more than that.
#[inline]
unsafe fn sink(entries: *mut u8, len: usize, sources: *mut u64) -> Result<impl Sink> {
    Errno::INVAL.unless(len == 0 || !entries.is_null())?;
    // SAFETY: the caller's promise. `size` is at most that of `entry`, which has no padding.
    Ok(move |position: usize, size: usize, Completion { entry, source, .. }: &Completion| unsafe {
        entries
            .add(position * size)
            .copy_from_nonoverlapping(std::ptr::from_ref(entry).cast(), size);
        if !sources.is_null() {
            sources.add(position).write(*source);
        }
    })
}

unsafe extern "C" fn read(queue: Fid, entries: *mut u8, len: usize) -> isize {
    // SAFETY: the contract.
    unsafe { readfrom(queue, entries, len, std::ptr::null_mut()) }
}

unsafe extern "C" fn readfrom(
    queue: Fid,
    entries: *mut u8,
    len: usize,
    sources: *mut u64,
) -> isize {
    count(|| {
        // SAFETY: the contract.
        let sink = unsafe { sink(entries, len, sources) }?;
        reading::read_queue(queue.key(FI_CLASS_CQ)?, len, sink)
    })
}

unsafe extern "C" fn sread(
    queue: Fid,
    entries: *mut u8,
    len: usize,
    condition: *const c_void,
    milliseconds: c_int,
) -> isize {
    // SAFETY: the contract.
    unsafe { sreadfrom(queue, entries, len, std::ptr::null_mut(), condition, milliseconds) }
}

/// A condition is only a hint, so one entry ends the wait.
unsafe extern "C" fn sreadfrom(
    queue: Fid,
    entries: *mut u8,
    len: usize,
    sources: *mut u64,
    _condition: *const c_void,
    milliseconds: c_int,
) -> isize {
    count(|| {
        // SAFETY: the contract.
        let sink = unsafe { sink(entries, len, sources) }?;
        reading::wait_for_queue(queue.key(FI_CLASS_CQ)?, len, timeout(milliseconds), sink)
    })
}

/// `prov_errno` says all that there is to say, so there is never any `err_data`.
extern "C" fn readerr(queue: Fid, out: Option<&mut fi_cq_err_entry>, _flags: u64) -> isize {
    count(|| {
        let (key, out) = (queue.key(FI_CLASS_CQ)?, required(out)?);
        let (completion, failure) =
            lock().bindable.queues[key].read_failure().ok_or(Errno::AGAIN)?;
        (out.entry, out.olen) = (completion.entry, completion.overflow);
        (out.err, out.prov_errno) = (failure.errno().0, failure.prov_errno());
        if std::mem::take(&mut out.err_data_size) == 0 {
            out.err_data = std::ptr::null_mut();
        }
        Ok(1)
    })
}

extern "C" fn signal(queue: Fid) -> c_int {
    status(|| queue.key(FI_CLASS_CQ).map(reading::signal_queue))
}

/// Without a buffer, the text is valid until the thread's next call.
unsafe extern "C" fn strerror(
    _: Fid,
    prov_errno: c_int,
    _err_data: *const c_void,
    into: *mut c_char,
    room: usize,
) -> *const c_char {
    thread_local!(static LAST: RefCell<CString> = RefCell::default());
    let text = describe(prov_errno);
    if into.is_null() || room == 0 {
        let kept = LAST.try_with(|last| {
            last.replace(CString::new(text).unwrap_or_default());
            last.borrow().as_ptr()
        });
        return kept.unwrap_or(c"".as_ptr());
    }
    // SAFETY: the contract.
    unsafe { copy_text(&text, into, room) };
    into
}

pub(super) extern "C" fn open_counter(
    domain: Fid,
    attr: Option<&fi_cntr_attr>,
    out: Out<Fid>,
    context: Context,
) -> c_int {
    open(out, || {
        let attr = required(attr)?;
        check_wait_object(attr.wait_obj)?;
        Errno::NOSYS.unless(attr.events == FI_CNTR_EVENTS_COMP)?;
        let counter = Counter { domain: domain.key(FI_CLASS_DOMAIN)?, ..Default::default() };
        Ok(Fid::new(FI_CLASS_CNTR, lock().bindable.counters.insert(counter), context, &COUNTER_OPS))
    })
}

/// Runs a read of a counter, which has no way to report an error and then gives zero.
fn value(counter: Fid, read: fn(usize) -> u64) -> u64 {
    let mut value = 0;
    status(|| counter.key(FI_CLASS_CNTR).map(|key| value = read(key)));
    value
}

extern "C" fn read_counter(counter: Fid) -> u64 {
    value(counter, reading::read_counter)
}

extern "C" fn read_counter_failures(counter: Fid) -> u64 {
    value(counter, reading::read_counter_failures)
}

fn change(counter: Fid, change: impl FnOnce(&mut Counter)) -> c_int {
    status(|| counter.key(FI_CLASS_CNTR).map(|key| reading::change_counter(key, change)))
}

extern "C" fn add(counter: Fid, value: u64) -> c_int {
    change(counter, |counter| counter.successes = counter.successes.wrapping_add(value))
}

extern "C" fn set(counter: Fid, value: u64) -> c_int {
    change(counter, |counter| counter.successes = value)
}

extern "C" fn adderr(counter: Fid, value: u64) -> c_int {
    change(counter, |counter| counter.failures = counter.failures.wrapping_add(value))
}

extern "C" fn seterr(counter: Fid, value: u64) -> c_int {
    change(counter, |counter| counter.failures = value)
}

extern "C" fn wait(counter: Fid, threshold: u64, milliseconds: c_int) -> c_int {
    status(|| {
        reading::wait_for_counter(counter.key(FI_CLASS_CNTR)?, threshold, timeout(milliseconds))
    })
}

pub(super) extern "C" fn open_event_queue(
    fabric: Fid,
    attr: Option<&fi_eq_attr>,
    out: Out<Fid>,
    context: Context,
) -> c_int {
    open(out, || {
        let (fabric, attr) = (fabric.key(FI_CLASS_FABRIC)?, required(attr)?);
        check_wait_object(attr.wait_obj)?;
        Ok(Fid::new(FI_CLASS_EQ, lock().event_queues.insert(fabric), context, &EVENT_QUEUE_OPS))
    })
}

/// An event queue is always empty. This reads none of its arguments.
extern "C" fn no_event() -> isize {
    count(|| Err(Errno::AGAIN))
}

extern "C" fn wait_for_event(
    _: Fid,
    _: *mut u32,
    _: *mut u8,
    _: usize,
    milliseconds: c_int,
    _: u64,
) -> isize {
    std::thread::sleep(timeout(milliseconds).unwrap_or(Duration::MAX));
    no_event()
}
