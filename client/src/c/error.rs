//! Converts Rust errors and panics into the C API's error codes and messages.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::io::{self, ErrorKind};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// What a call returns when it fails. Later releases may add more.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum senic_error {
    /// Any other failure.
    SENIC_E_FAILED = -1,
    /// A non-blocking call would have had to wait.
    SENIC_E_AGAIN = -2,
    /// The timeout has passed, or the peer did not answer in time.
    SENIC_E_TIMED_OUT = -3,
    /// An argument is invalid.
    SENIC_E_INVALID = -4,
    /// senicd is not running.
    SENIC_E_NO_DAEMON = -5,
    /// There is no peer of that name.
    SENIC_E_UNKNOWN_PEER = -6,
    /// Nothing listens on that port, or the peer has no room for the channel.
    SENIC_E_REFUSED = -7,
    /// The access rules forbid the request.
    SENIC_E_DENIED = -8,
    /// The port has a listener already.
    SENIC_E_PORT_IN_USE = -9,
    /// A limit on channels or memory is reached.
    SENIC_E_LIMIT = -10,
    /// A write failed, as the other side has closed or this side has ended its stream.
    SENIC_E_CLOSED = -11,
    /// The writer went away without ending its stream.
    SENIC_E_CUT_OFF = -12,
    /// The peer was silent for longer than `peer_timeout`.
    SENIC_E_PEER_SILENT = -13,
    /// The peer has stopped or restarted.
    SENIC_E_PEER_RESET = -14,
    /// The local senicd has stopped, or has removed the peer.
    SENIC_E_ABORTED = -15,
    /// The peer broke the protocol, or the shared memory was corrupted.
    SENIC_E_PROTOCOL = -16,
    /// A signal has interrupted a wait that was asked to be interruptible.
    SENIC_E_INTERRUPTED = -17,
}

/// Each error code, with the Rust error kind that maps to it and its text for `senic_strerror`. The
/// first entry also serves for any other kind.
const ERRORS: [(senic_error, ErrorKind, &CStr); 17] = [
    (senic_error::SENIC_E_FAILED, ErrorKind::Other, c"it failed"),
    (senic_error::SENIC_E_AGAIN, ErrorKind::WouldBlock, c"the call would have to wait"),
    (senic_error::SENIC_E_TIMED_OUT, ErrorKind::TimedOut, c"the timeout has passed"),
    (senic_error::SENIC_E_INVALID, ErrorKind::InvalidInput, c"an argument is invalid"),
    (senic_error::SENIC_E_NO_DAEMON, ErrorKind::NotConnected, c"senicd is not running"),
    (senic_error::SENIC_E_UNKNOWN_PEER, ErrorKind::NotFound, c"there is no such peer"),
    (senic_error::SENIC_E_REFUSED, ErrorKind::ConnectionRefused, c"the peer refused the channel"),
    (senic_error::SENIC_E_DENIED, ErrorKind::PermissionDenied, c"the access rules forbid it"),
    (senic_error::SENIC_E_PORT_IN_USE, ErrorKind::AddrInUse, c"the port has a listener already"),
    (
        senic_error::SENIC_E_LIMIT,
        ErrorKind::QuotaExceeded,
        c"a limit on channels or memory is reached",
    ),
    (senic_error::SENIC_E_CLOSED, ErrorKind::BrokenPipe, c"the channel is closed for writing"),
    (senic_error::SENIC_E_CUT_OFF, ErrorKind::UnexpectedEof, c"the stream was cut off"),
    (senic_error::SENIC_E_PEER_SILENT, ErrorKind::HostUnreachable, c"the peer has fallen silent"),
    (
        senic_error::SENIC_E_PEER_RESET,
        ErrorKind::ConnectionReset,
        c"the peer has stopped or restarted",
    ),
    (
        senic_error::SENIC_E_ABORTED,
        ErrorKind::ConnectionAborted,
        c"senicd has stopped, or has removed the peer",
    ),
    (senic_error::SENIC_E_PROTOCOL, ErrorKind::InvalidData, c"the channel is corrupted"),
    (
        senic_error::SENIC_E_INTERRUPTED,
        ErrorKind::Interrupted,
        c"a signal has interrupted the wait",
    ),
];

thread_local! {
    /// The message of this thread's last failure.
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of a C function, and returns its count. An error or a panic becomes a negative
/// error code, and its message is saved for `senic_last_error`.
pub(super) fn return_count(body: impl FnOnce() -> io::Result<usize>) -> isize {
    let outcome = catch_unwind(AssertUnwindSafe(body));
    let error = match outcome
        .unwrap_or_else(|_| Err(io::Error::other("the library has a bug: it panicked")))
    {
        Ok(count) => return count.cast_signed(),
        Err(error) => error,
    };
    // The thread-local variable may already be destroyed if the thread is exiting.
    let _ = LAST_ERROR
        .try_with(|last| last.replace(CString::new(error.to_string()).unwrap_or_default()));
    ERRORS.iter().find(|(_, kind, _)| *kind == error.kind()).unwrap_or(&ERRORS[0]).0 as isize
}

/// Like [`return_count`], for a function that returns zero on success.
pub(super) fn status(body: impl FnOnce() -> io::Result<()>) -> c_int {
    return_count(|| body().map(|()| 0)) as c_int
}

/// Returns a short description of an error code, as a static string.
#[unsafe(no_mangle)]
pub extern "C" fn senic_strerror(code: c_int) -> *const c_char {
    let known = ERRORS.iter().find(|(known, ..)| *known as c_int == code).map(|&(.., text)| text);
    known.unwrap_or(if code >= 0 { c"it succeeded" } else { ERRORS[0].2 }).as_ptr()
}

/// Returns the full message of this thread's last failure, with its object and cause. The string is
/// valid until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn senic_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_code() {
        assert_eq!(return_count(|| panic!("on purpose")), senic_error::SENIC_E_FAILED as isize);
        assert!(LAST_ERROR.with_borrow(|last| last.to_string_lossy().contains("it panicked")));
    }
}
