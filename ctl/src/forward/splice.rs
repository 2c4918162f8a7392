//! Joins a socket and a channel, with a thread for each direction.
//!
//! The end of the stream in either direction is passed on as a half-close. After a failure the
//! channel is aborted and the socket keeps its linger time of zero, so that neither side mistakes a
//! truncated stream for a complete one.

use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use senic::{Channel, Reader, Writer};
use socket2::Socket;

/// How often a blocked direction checks whether the other direction has failed.
const FAILURE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The state that the two directions' threads share.
struct Splice<'a> {
    socket: &'a Socket,
    /// Either direction has failed, so the other must stop.
    failed: AtomicBool,
    /// The channel's stream has ended, and the socket's write side is shut down or is about to be.
    ended: AtomicBool,
}

/// Copies bytes both ways until both streams have ended, or either direction fails.
pub(super) fn splice(socket: &Socket, mut channel: Channel) -> io::Result<()> {
    socket.set_write_timeout(Some(FAILURE_CHECK_INTERVAL))?;
    channel.set_timeout(Some(FAILURE_CHECK_INTERVAL));
    let ((reader, writer), splice) =
        (channel.split(), Splice { socket, failed: false.into(), ended: false.into() });
    thread::scope(|scope| {
        let send = || splice.send(writer).or_else(|error| splice.fail(error));
        let outward = thread::Builder::new().spawn_scoped(scope, send)?;
        let inward = splice.receive(reader).or_else(|error| splice.fail(error));
        inward.and(outward.join().unwrap_or(Ok(())))
    })?;
    socket.set_linger(None)
}

impl Splice<'_> {
    /// Records a failure, and wakes the thread that reads the socket. Only the first failure is
    /// returned as an error, since a second one is its consequence.
    fn fail(&self, error: io::Error) -> io::Result<()> {
        let is_first = !self.failed.swap(true, SeqCst);
        let _ = self.socket.shutdown(Shutdown::Read);
        if is_first { Err(error) } else { Ok(()) }
    }

    /// Repeats a call that has timed out or was interrupted, as long as neither direction has
    /// failed.
    fn retry(&self, mut call: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
        loop {
            match call() {
                // A timeout with an OS error code is the kernel's own `ETIMEDOUT`: the connection
                // is dead.
                Err(error)
                    if error.kind() == ErrorKind::TimedOut && error.raw_os_error().is_some() =>
                {
                    return Err(error);
                }
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::TimedOut | ErrorKind::WouldBlock | ErrorKind::Interrupted
                    ) && !self.failed.load(SeqCst) => {}
                outcome => return outcome,
            }
        }
    }

    /// Copies from the socket to the channel.
    fn send(&self, mut writer: Writer) -> io::Result<()> {
        let mut socket = self.socket;
        while self.retry(|| writer.write_in_place(|space| socket.read(space)))? > 0 {}
        // The kernel reports a reset to only one system call. If a write got the report, the read
        // sees an ordinary end of stream, so check that the socket is still connected.
        if self.failed.load(SeqCst) || socket.peer_addr().is_err() && !self.ended.load(SeqCst) {
            return Err(ErrorKind::ConnectionReset.into());
        }
        writer.shutdown()
    }

    /// Copies from the channel to the socket.
    fn receive(&self, mut reader: Reader) -> io::Result<()> {
        let mut socket = self.socket;
        while self.retry(|| reader.fill_buf().map(<[_]>::len))? > 0 {
            let len = self.retry(|| socket.write(reader.fill_buf()?))?;
            reader.consume(len);
        }
        self.ended.store(true, SeqCst);
        socket.shutdown(Shutdown::Write)
    }
}
