//! The C functions that read, write and close a channel.

use std::ffi::{CString, c_char, c_int, c_void};
use std::io::{self, BufRead, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{ptr, slice};

use senic_ipc::Half;

use super::error::{return_count, status};
use super::{handle, null_pointer, output, parse_timeout, release};
use crate::endpoint::{Endpoint, ReadinessSlot};
use crate::{Channel, Reader, Writer};

/// A connection to an application on a peer. One thread may read it while another writes.
pub struct senic_channel {
    /// The receiving half, and the buffer that holds the message that `senic_recv` last returned.
    reader: Mutex<(Reader, Vec<u8>)>,
    writer: Mutex<Writer>,
    /// The `thread_id` of the thread that is inside the callback of `senic_write_in_place`, and so
    /// holds `writer`. Zero if there is none.
    filling_thread: AtomicUsize,
    /// The state that both halves share, for calls that must not wait for a mutex that a blocked
    /// read or write holds.
    endpoint: Arc<Endpoint>,
    /// Each half's descriptor for `poll`, indexed by `Half`. No mutex guards these either.
    readiness: [Arc<ReadinessSlot>; 2],
    /// The name of the node at the other end.
    peer: CString,
    /// The uid of the user who opened the channel; `None` on the side that opened it.
    uid: Option<u32>,
    /// The name of the user with that `uid`, if the peer sent one.
    user: Option<CString>,
}

impl senic_channel {
    pub(super) fn new(channel: Channel) -> *mut Self {
        let text = |text: &str| CString::new(text).unwrap_or_default();
        let (peer, uid, user) =
            (text(channel.peer()), channel.peer_uid(), channel.peer_user().map(text));
        let (reader, writer) = channel.split();
        Box::into_raw(Box::new(Self {
            endpoint: reader.endpoint.clone(),
            readiness: [&reader.waiter, &writer.waiter].map(|waiter| waiter.readiness.clone()),
            reader: (reader, Vec::new()).into(),
            writer: writer.into(),
            filling_thread: 0.into(),
            peer,
            uid,
            user,
        }))
    }

    /// The half's descriptor for `poll`.
    fn descriptor(&self, half: Half) -> io::Result<usize> {
        Ok(self.endpoint.readiness(&self.readiness[half as usize])?.as_raw_fd() as usize)
    }
}

unsafe fn reader<'a>(channel: *mut senic_channel) -> io::Result<MutexGuard<'a, (Reader, Vec<u8>)>> {
    // SAFETY: the C caller passes pointers that are null or valid.
    Ok(unsafe { handle(channel) }?.reader.lock().unwrap_or_else(PoisonError::into_inner))
}

unsafe fn writer<'a>(channel: *mut senic_channel) -> io::Result<MutexGuard<'a, Writer>> {
    // SAFETY: the C caller passes pointers that are null or valid.
    let channel = unsafe { handle(channel) }?;
    let filling_thread = channel.filling_thread.load(Relaxed);
    if filling_thread != 0 && filling_thread == thread_id() {
        let cause = "the callback of senic_write_in_place cannot use the channel's writing half";
        return Err(channel.endpoint.error(io::ErrorKind::InvalidInput, cause));
    }
    Ok(channel.writer.lock().unwrap_or_else(PoisonError::into_inner))
}

/// A nonzero number that no other running thread has, and that costs no system call.
fn thread_id() -> usize {
    thread_local! {
        static MARK: u8 = const { 0 };
    }
    MARK.with(|mark| ptr::from_ref(mark).addr())
}

/// Checks a C buffer, and returns a pointer from which a slice of `len` bytes can be made. An empty
/// buffer may be null.
fn slice_pointer(bytes: *const c_void, len: usize) -> io::Result<*mut u8> {
    match len {
        0 => Ok(ptr::dangling_mut()),
        _ if bytes.is_null() => Err(null_pointer()),
        _ if len > isize::MAX as usize => Err(io::ErrorKind::InvalidInput.into()),
        _ => Ok(bytes.cast_mut().cast()),
    }
}

/// Reads up to `len` bytes of the stream, and returns how many. Zero means that the stream has
/// ended cleanly.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_read(
    channel: *mut senic_channel,
    buffer: *mut c_void,
    len: usize,
) -> isize {
    return_count(|| {
        // SAFETY: the C caller's pointers are null or valid. The buffer may be uninitialised.
        let (mut half, buffer) = unsafe {
            (
                reader(channel)?,
                slice::from_raw_parts_mut(
                    slice_pointer(buffer, len)?.cast::<MaybeUninit<u8>>(),
                    len,
                ),
            )
        };
        half.0
            .read_with(len, |at, bytes| _ = buffer[at..][..bytes.len()].write_copy_of_slice(bytes))
    })
}

/// Writes bytes as one message, and returns how many. It writes all of them, up to 1 GiB, unless a
/// write timeout is set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_write(
    channel: *mut senic_channel,
    bytes: *const c_void,
    len: usize,
) -> isize {
    // SAFETY: the C caller passes pointers that are null or valid.
    return_count(|| unsafe {
        writer(channel)?.write(slice::from_raw_parts(slice_pointer(bytes, len)?, len))
    })
}

/// Sends one whole message, which may be empty. After `SENIC_E_AGAIN` or `SENIC_E_TIMED_OUT`
/// nothing was sent. The exception is a message larger than the window: it is refused if the write
/// timeout is 0, and a timeout half-way through it cuts the stream off.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_send(
    channel: *mut senic_channel,
    message: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the C caller passes pointers that are null or valid.
    status(|| unsafe {
        writer(channel)?.send(slice::from_raw_parts(slice_pointer(message, len)?, len))
    })
}

/// Receives one whole message, whose bytes stay valid until the next `senic_recv`. Returns 1, or 0
/// at the clean end of the stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_recv(
    channel: *mut senic_channel,
    message: *mut *const c_void,
    len: *mut usize,
) -> c_int {
    return_count(|| {
        // SAFETY: the C caller passes pointers that are null or valid.
        let (mut half, message, len) =
            unsafe { (reader(channel)?, output(message)?, output(len)?) };
        let (reader, buffer) = &mut *half;
        let has_message = reader.recv(buffer)?;
        message.write(buffer.as_ptr().cast());
        len.write(buffer.len());
        Ok(has_message.into())
    }) as c_int
}

/// Points `bytes` at the next unread bytes in the receive ring, without a copy. They stay valid
/// until the next call that reads. Returns how many; zero means that the stream has ended cleanly.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_peek(
    channel: *mut senic_channel,
    bytes: *mut *const c_void,
) -> isize {
    return_count(|| {
        // SAFETY: the C caller passes pointers that are null or valid.
        let (mut half, bytes) = unsafe { (reader(channel)?, output(bytes)?) };
        let lent = half.0.fill_buf()?;
        bytes.write(lent.as_ptr().cast());
        Ok(lent.len())
    })
}

/// Marks `len` of the bytes that `senic_peek` returned as read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_consume(channel: *mut senic_channel, len: usize) -> c_int {
    status(|| {
        // SAFETY: the C caller passes pointers that are null or valid.
        let mut half = unsafe { reader(channel) }?;
        half.0.endpoint.fork_guard.check().map(|()| half.0.consume(len))
    })
}

/// Calls `fill` with free space in the send ring. `fill` returns how many bytes it wrote, and those
/// are sent as one message. Returns that number. In `fill`, calls on the writing half fail.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_write_in_place(
    channel: *mut senic_channel,
    fill: Option<
        unsafe extern "C" fn(context: *mut c_void, space: *mut c_void, len: usize) -> usize,
    >,
    context: *mut c_void,
) -> isize {
    return_count(|| {
        let fill = fill.ok_or_else(null_pointer)?;
        // SAFETY: the C caller passes pointers that are null or valid.
        let (mut writer, filling_thread) =
            unsafe { (writer(channel)?, &handle(channel)?.filling_thread) };
        writer.write_in_place(|space| {
            filling_thread.store(thread_id(), Relaxed);
            // SAFETY: the C caller passes a function that takes these arguments.
            let len = unsafe { fill(context, space.as_mut_ptr().cast(), space.len()) };
            filling_thread.store(0, Relaxed);
            Ok(len)
        })
    })
}

/// Ends the stream cleanly. The other direction stays open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_shutdown(channel: *mut senic_channel) -> c_int {
    // SAFETY: the C caller passes pointers that are null or valid.
    status(|| unsafe { writer(channel) }?.shutdown())
}

/// Ends the stream cleanly, and waits until the other side has read it to its end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_finish(channel: *mut senic_channel) -> c_int {
    // SAFETY: the C caller passes pointers that are null or valid.
    status(|| unsafe { writer(channel) }?.finish())
}

/// Sets how long reading waits. As for `poll`, -1 is for ever, the default. With 0, a call that
/// would wait returns `SENIC_E_AGAIN`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_set_read_timeout(
    channel: *mut senic_channel,
    timeout_ms: c_int,
) -> c_int {
    status(|| {
        // SAFETY: the C caller passes pointers that are null or valid.
        let (mut half, (timeout, nonblocking)) =
            (unsafe { reader(channel) }?, parse_timeout(timeout_ms));
        half.0.set_timeout(timeout);
        half.0.set_nonblocking(nonblocking);
        Ok(())
    })
}

/// Sets how long writing waits. As for `poll`, -1 is for ever, the default. With 0, a call that
/// would wait returns `SENIC_E_AGAIN`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_set_write_timeout(
    channel: *mut senic_channel,
    timeout_ms: c_int,
) -> c_int {
    status(|| {
        // SAFETY: the C caller passes pointers that are null or valid.
        let (mut half, (timeout, nonblocking)) =
            (unsafe { writer(channel) }?, parse_timeout(timeout_ms));
        half.set_timeout(timeout);
        half.set_nonblocking(nonblocking);
        Ok(())
    })
}

/// A descriptor that becomes readable (POLLIN) when reading is worth trying again after
/// `SENIC_E_AGAIN`. Do not close it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_read_fd(channel: *mut senic_channel) -> c_int {
    return_count(|| {
        // SAFETY: the C caller passes pointers that are null or valid.
        unsafe { handle(channel) }?.descriptor(Half::Reader)
    }) as c_int
}

/// A descriptor that becomes readable (POLLIN) when writing is worth trying again after
/// `SENIC_E_AGAIN`. Do not close it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_write_fd(channel: *mut senic_channel) -> c_int {
    return_count(|| {
        // SAFETY: the C caller passes pointers that are null or valid.
        unsafe { handle(channel) }?.descriptor(Half::Writer)
    }) as c_int
}

/// The authenticated name of the node at the other end. The string is valid until the channel is
/// closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_peer(channel: *mut senic_channel) -> *const c_char {
    // SAFETY: the C caller passes pointers that are null or valid.
    unsafe { channel.as_ref() }.map_or(ptr::null(), |channel| channel.peer.as_ptr())
}

/// On an accepted channel, the id of the user who opened it. Otherwise -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_peer_uid(channel: *mut senic_channel) -> i64 {
    // SAFETY: the C caller passes pointers that are null or valid.
    unsafe { channel.as_ref() }.and_then(|channel| channel.uid).map_or(-1, i64::from)
}

/// On an accepted channel, the name of the user who opened it, if the peer sent one. Otherwise
/// NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_peer_user(channel: *mut senic_channel) -> *const c_char {
    // SAFETY: the C caller passes pointers that are null or valid.
    unsafe { channel.as_ref() }
        .and_then(|channel| channel.user.as_ref())
        .map_or(ptr::null(), |user| user.as_ptr())
}

/// Frees the channel, which may be NULL. What was written is still delivered, but unless the stream
/// was ended, its reader then gets `SENIC_E_CUT_OFF`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn senic_close(channel: *mut senic_channel) {
    // SAFETY: the handle came from `Box::into_raw`, and is not used again.
    unsafe { release(channel) }
}
