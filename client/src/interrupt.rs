//! Waits that a signal interrupts.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Repeats `attempt` while it fails with `WouldBlock`, each time that `descriptor` is readable. Fails with
/// `Interrupted` if a signal's handler runs meanwhile: the kernel never restarts `poll`.
pub(crate) fn retry_when_readable<T>(
    descriptor: BorrowedFd,
    timeout: Option<Duration>,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
        let left = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
        let limit = left.and_then(|left| Timespec::try_from(left).ok());
        if left == Some(Duration::ZERO) {
            return Err(io::Error::new(io::ErrorKind::TimedOut, "the timeout has passed"));
        }
        poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], limit.as_ref())?;
    }
}
