//! The C API. cbindgen generates `include/senic.h` from these files, comments included.
//!
//! Every `unsafe` function and block here relies on what that header requires of its callers: each
//! pointer is null or valid for what the call does with it, and a handle is not used after it is
//! closed.

#![expect(unsafe_code, reason = "pointers from C")]
#![expect(unreachable_pub, reason = "cbindgen exports only what is public")]
#![expect(non_camel_case_types, reason = "the names in C")]

mod channel;
mod error;
mod node;
mod open;

use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::time::Duration;

fn null_pointer() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, "a pointer that is needed is null")
}

/// Borrows the object behind a handle. Fails if the pointer is null.
unsafe fn handle<'a, T>(pointer: *const T) -> io::Result<&'a T> {
    // SAFETY: the C caller passes a pointer that is null or valid.
    unsafe { pointer.as_ref() }.ok_or_else(null_pointer)
}

/// Borrows an output parameter, which may be uninitialised. Fails if the pointer is null.
unsafe fn output<'a, T>(pointer: *mut T) -> io::Result<&'a mut std::mem::MaybeUninit<T>> {
    // SAFETY: the C caller passes a pointer that is null or valid.
    unsafe { pointer.cast::<std::mem::MaybeUninit<T>>().as_mut() }.ok_or_else(null_pointer)
}

/// Borrows a C string; `None` if the pointer is null.
unsafe fn string<'a>(pointer: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the C caller passes a pointer that is null or valid.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) })
}

/// Frees a handle that came from `Box::into_raw`. Does nothing if the pointer is null.
unsafe fn release<T>(pointer: *mut T) {
    error::status(|| {
        // SAFETY: the C caller passes a pointer that is null or valid.
        drop((!pointer.is_null()).then(|| unsafe { Box::from_raw(pointer) }));
        Ok(())
    });
}

/// Converts milliseconds as `poll` takes them into a timeout and whether the call is non-blocking.
/// A negative value means no timeout, and zero means non-blocking.
fn parse_timeout(milliseconds: c_int) -> (Option<Duration>, bool) {
    (u64::try_from(milliseconds).ok().map(Duration::from_millis), milliseconds == 0)
}
