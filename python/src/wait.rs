//! Waits with the GIL released. A wait is cut into time slices, between which Python's signal handlers run.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::error::to_python;

/// Ctrl-C, or a `close` on another thread, goes unnoticed for at most two of these.
const SLICE: Duration = Duration::from_millis(100);

/// Repeats `attempt` while it fails with `WouldBlock`. `attempt` is told how long it may wait.
pub(crate) fn retry<T: Send>(
    python: Python,
    timeout: Option<f64>,
    mut attempt: impl FnMut(Duration) -> io::Result<T> + Send,
) -> PyResult<T> {
    let timeout = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let (start, mut left) = (Instant::now(), timeout.unwrap_or(Duration::MAX));
    loop {
        match python.detach(|| attempt(left.min(SLICE))) {
            Err(error) if error.kind() == ErrorKind::WouldBlock && !left.is_zero() => {}
            outcome => return outcome.map_err(|error| to_python(&error)),
        }
        python.check_signals()?;
        left = timeout.unwrap_or(Duration::MAX).saturating_sub(start.elapsed());
        if left.is_zero() {
            return Err(to_python(&ErrorKind::TimedOut.into()));
        }
    }
}

/// Waits for up to `slice` until the descriptor is readable.
pub(crate) fn until_readable(descriptor: impl AsFd, slice: Duration) {
    let _ = poll(
        &mut [PollFd::new(&descriptor, PollFlags::IN)],
        Timespec::try_from(slice).ok().as_ref(),
    );
}

/// Makes a request of the daemon on a thread of its own, since a daemon that is stopped never replies.
pub(crate) fn for_daemon<T: Send + 'static>(
    python: Python,
    request: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = mpsc::channel();
    let thread = std::thread::Builder::new().spawn(move || _ = sender.send(request()))?;
    let reply = retry(python, None, move |slice| match receiver.recv_timeout(slice) {
        Err(mpsc::RecvTimeoutError::Timeout) => Err(ErrorKind::WouldBlock.into()),
        reply => reply.map_err(io::Error::other),
    })?;
    // The program may fork next, which is safest with no other thread.
    let _ = thread.join();
    reply.map_err(|error| to_python(&error))
}
