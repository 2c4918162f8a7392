//! Joins a socket and a channel, with a thread for each direction.
//!
//! An end is passed on. After a failure the channel is cut off and the socket keeps its linger
//! time of zero, so that neither side takes a part for the whole.

use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use senic::{Channel, Reader, Writer};
use socket2::Socket;

/// How often a direction that waits looks whether the other has failed.
const GLANCE: Duration = Duration::from_secs(1);

struct Splice<'a> {
    socket: &'a Socket,
    failed: AtomicBool,
    /// The socket has been told of the channel's end, or is about to be.
    ended: AtomicBool,
}

pub(super) fn splice(socket: &Socket, mut channel: Channel) -> io::Result<()> {
    socket.set_write_timeout(Some(GLANCE))?;
    channel.set_timeout(Some(GLANCE));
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
    /// Only the first failure is worth telling.
    fn fail(&self, error: io::Error) -> io::Result<()> {
        let is_first = !self.failed.swap(true, SeqCst);
        let _ = self.socket.shutdown(Shutdown::Read);
        if is_first { Err(error) } else { Ok(()) }
    }

    /// Repeats a call that has only run out of time, for as long as nothing has failed.
    fn persist(&self, mut call: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
        loop {
            match call() {
                // The kernel's own timeouts have a code, and are final.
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

    fn send(&self, mut writer: Writer) -> io::Result<()> {
        let mut socket = self.socket;
        while self.persist(|| writer.write_in_place(|space| socket.read(space)))? > 0 {}
        // A reset is told to one call only. If that was a write, the read sees an end.
        if self.failed.load(SeqCst) || socket.peer_addr().is_err() && !self.ended.load(SeqCst) {
            return Err(ErrorKind::ConnectionReset.into());
        }
        writer.shutdown()
    }

    fn receive(&self, mut reader: Reader) -> io::Result<()> {
        let mut socket = self.socket;
        while self.persist(|| reader.fill_buf().map(<[_]>::len))? > 0 {
            let len = self.persist(|| socket.write(reader.fill_buf()?))?;
            reader.consume(len);
        }
        self.ended.store(true, SeqCst);
        socket.shutdown(Shutdown::Write)
    }
}
