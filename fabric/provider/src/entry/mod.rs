//! The functions that libfabric and the application call, and the tables that point to them.
//!
//! These functions check their arguments, turn descriptors into keys and pointers into [`Memory`],
//! and call the safe rest of the crate. They rely on what libfabric's manual asks of every caller:
//! a pointer is null or valid for the length that goes with it, a descriptor is open, and a
//! transfer's buffer is left to the provider until the transfer completes. The comments call that
//! "the contract".

#![expect(unsafe_code, reason = "libfabric's C interface")]

mod address_vector;
mod atomics;
mod descriptor;
mod domain;
mod endpoint;
mod info;
mod library;
mod memory;
mod messages;
mod queues;
mod rma;

use std::ffi::{c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

pub(crate) use descriptor::Fid;
pub(crate) use library::warn_user;
pub(crate) use memory::Memory;

use crate::error::{Errno, Result};

/// Runs the body of a function that returns a count or a negative error number. A panic, which only
/// a bug can cause, becomes `FI_EOTHER`.
#[inline]
fn count(body: impl FnOnce() -> Result<usize>) -> isize {
    match catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Errno::OTHER)) {
        Ok(count) => count.cast_signed(),
        Err(Errno(errno)) => -(errno as isize),
    }
}

/// Like [`count`], for a function that starts a transfer.
#[inline]
fn started(body: impl FnOnce() -> Result<()>) -> isize {
    count(|| body().map(|()| 0))
}

/// Like [`count`], for a function that returns an `int`.
fn status(body: impl FnOnce() -> Result<()>) -> c_int {
    started(body) as c_int
}

/// Fills every slot for what the provider lacks.
extern "C" fn unsupported() -> isize {
    -(Errno::NOSYS.0 as isize)
}

/// An argument that must not be null.
#[inline]
fn required<T>(argument: Option<T>) -> Result<T> {
    argument.ok_or(Errno::INVAL)
}

/// A C array as a slice. The pointer may be null only if the array is empty.
///
/// # Safety
/// Unless it is null, `first` points to `count` values that stay as they are for `'a`.
#[inline]
unsafe fn array<'a, T>(first: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    Errno::INVAL.unless(!first.is_null() && count <= isize::MAX as usize / size_of::<T>())?;
    // SAFETY: the caller's promise, and the check above.
    Ok(unsafe { std::slice::from_raw_parts(first, count) })
}

/// Copies as much of `bytes` as fits in a buffer of `room` bytes.
///
/// # Safety
/// `into` is null, or may be written for `room` bytes.
unsafe fn copy_out(bytes: &[u8], into: *mut u8, room: usize) {
    if !into.is_null() {
        // SAFETY: the caller's promise.
        unsafe { into.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len().min(room)) };
    }
}

/// Copies as much of `text` as fits in a buffer of `room` bytes with a terminating null.
///
/// # Safety
/// As for [`copy_out`].
unsafe fn copy_text(text: &str, into: *mut c_char, room: usize) {
    let fitting = &text.as_bytes()[..text.len().min(room.saturating_sub(1))];
    // SAFETY: the caller's promise.
    unsafe { copy_out(&[fitting, &[0]].concat(), into.cast(), room) };
}
