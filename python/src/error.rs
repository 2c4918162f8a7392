//! Turns the library's errors into the exceptions that Python's sockets raise.

use std::io::{self, ErrorKind};

use pyo3::PyErr;
use pyo3::exceptions::PyOSError;
use pyo3::exceptions::socket::gaierror;

pub(crate) fn to_python(error: &io::Error) -> PyErr {
    let errno = match error.kind() {
        _ if let Some(errno) = error.raw_os_error() => errno,
        ErrorKind::NotFound => return gaierror::new_err((libc::EAI_NONAME, error.to_string())),
        ErrorKind::AddrInUse => libc::EADDRINUSE,
        ErrorKind::BrokenPipe => libc::EPIPE,
        ErrorKind::ConnectionAborted => libc::ECONNABORTED,
        // The second kind means that senicd is not running.
        ErrorKind::ConnectionRefused | ErrorKind::NotConnected => libc::ECONNREFUSED,
        // The second kind means that the stream was cut off.
        ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof => libc::ECONNRESET,
        ErrorKind::HostUnreachable => libc::EHOSTUNREACH,
        ErrorKind::InvalidData => libc::EPROTO,
        ErrorKind::InvalidInput => libc::EINVAL,
        ErrorKind::PermissionDenied => libc::EACCES,
        ErrorKind::QuotaExceeded => libc::ENOBUFS,
        ErrorKind::TimedOut => libc::ETIMEDOUT,
        ErrorKind::WouldBlock => libc::EAGAIN,
        _ => libc::EIO,
    };
    // Python picks the subclass by the number.
    PyOSError::new_err((errno, error.to_string()))
}

/// The error of a call on what has been closed.
pub(crate) fn closed() -> io::Error {
    io::Error::from_raw_os_error(libc::EBADF)
}
