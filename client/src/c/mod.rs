//! The C API. cbindgen makes `include/senic.h` from these files, comments included.
//!
//! Every `unsafe` block here rests on what that header asks of its callers: each pointer is null
//! or valid for what the call does with it, and a handle is not used after it is closed.

#![expect(unsafe_code, reason = "pointers from C")]
#![expect(unreachable_pub, reason = "cbindgen exports only what is public")]
#![expect(non_camel_case_types, reason = "the names in C")]

mod channel;
mod error;
mod open;

use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::time::Duration;

fn null_pointer() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, "a pointer that is needed is null")
}

unsafe fn handle<'a, T>(pointer: *const T) -> io::Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.ok_or_else(null_pointer)
}

/// A place for a result, which may not be initialised.
unsafe fn output<'a, T>(pointer: *mut T) -> io::Result<&'a mut std::mem::MaybeUninit<T>> {
    // SAFETY: the caller's promise.
    unsafe { pointer.cast::<std::mem::MaybeUninit<T>>().as_mut() }.ok_or_else(null_pointer)
}

unsafe fn string<'a>(pointer: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller's promise.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) })
}

unsafe fn release<T>(pointer: *mut T) {
    error::status(|| {
        // SAFETY: the caller's promise.
        drop((!pointer.is_null()).then(|| unsafe { Box::from_raw(pointer) }));
        Ok(())
    });
}

/// A timeout and whether the call is non-blocking, from milliseconds as `poll` takes them.
fn patience(milliseconds: c_int) -> (Option<Duration>, bool) {
    (u64::try_from(milliseconds).ok().map(Duration::from_millis), milliseconds == 0)
}
