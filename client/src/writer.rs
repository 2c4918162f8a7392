//! The sending half of a channel.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use senic_ipc::{Half, Ring};
use senic_wire::{ChannelState, End, Offset, PREFIX_LEN, Progress};

use crate::endpoint::{Endpoint, Waiter};

/// A writer that has filled the ring sleeps until this fraction of it is free.
const REFILL_FRACTION: usize = 4;

/// Bytes that are copied before the worker is told, so that it sends while the rest is copied. A
/// path takes as many in one turn.
const PIECE: usize = 56 << 10;

/// The sending half of a [`Channel`](crate::Channel). Each `write` is one message; with a timeout
/// or without blocking, it may take only the first part of over a quarter of the window.
///
/// Dropping it without a [`shutdown`](Self::shutdown) cuts the stream off.
pub struct Writer {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) waiter: Waiter,
    written: Offset,
    /// Where the ring was full, as last seen on the board.
    limit: Offset,
    /// Where an embedded engine last had a turn.
    pushed: Offset,
    ended: bool,
}

impl Writer {
    pub(crate) fn new(endpoint: Arc<Endpoint>) -> Self {
        let [written, limit, pushed] = Default::default();
        Self { endpoint, waiter: Waiter::new(Half::Writer), written, limit, pushed, ended: false }
    }

    /// Makes a call that has waited this long for room fail with `TimedOut`. It may be
    /// made again. None, the default, waits for as long as the channel lasts.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.waiter.timeout = timeout;
    }

    /// Makes a call that would wait fail with `WouldBlock`. It may be made again.
    pub fn set_nonblocking(&mut self, nonblocking: bool) {
        self.waiter.nonblocking = nonblocking;
    }

    /// For `poll` and its kin. After a `WouldBlock`, it becomes *readable* when the call is worth
    /// making again, and stays so until the next `WouldBlock`. It is made on first use.
    pub fn descriptor(&self) -> io::Result<BorrowedFd<'_>> {
        self.endpoint.readiness(Half::Writer).map(|readiness| readiness.as_fd())
    }

    /// Bytes in the longest message: 1 GiB, and less on an unreliable channel.
    pub fn max_message(&self) -> usize {
        self.endpoint.info.max_message
    }

    /// Sends one message, which may be empty or larger than the window. It returns when the last
    /// byte is in the ring.
    ///
    /// If it times out or would block, it has sent nothing. That cannot hold for a message larger
    /// than the window: without blocking it is refused, and a timeout half-way cuts the stream off.
    ///
    /// # Errors
    /// `InvalidInput` above [`max_message`](Self::max_message), `BrokenPipe` if the other side has
    /// closed.
    #[inline]
    pub fn send(&mut self, mut message: &[u8]) -> io::Result<()> {
        if self.waiter.nonblocking && !self.fits(message) {
            let cause = "without blocking, a message must be smaller than the window";
            return Err(self.endpoint.error(io::ErrorKind::InvalidInput, cause));
        }
        self.begin(message)?;
        self.resume(&mut message).inspect_err(|_| _ = self.end(false))
    }

    #[inline]
    fn fits(&self, message: &[u8]) -> bool {
        PREFIX_LEN + message.len() <= self.endpoint.window()
    }

    /// After it, [`resume`](Self::resume) until that succeeds, or else end the stream.
    #[inline]
    pub(crate) fn begin(&mut self, message: &[u8]) -> io::Result<()> {
        if message.len() > self.max_message() {
            let cause = format!("a message is limited to {} bytes", self.max_message());
            return Err(self.endpoint.error(io::ErrorKind::InvalidInput, cause));
        }
        let whole = self.waiter.may_give_up() && self.fits(message);
        self.room(PREFIX_LEN + if whole { message.len() } else { 1 })?;
        self.put(&(message.len() as u32).to_be_bytes());
        Ok(())
    }

    /// Takes what it has sent off the front of `rest`.
    #[inline]
    pub(crate) fn resume(&mut self, rest: &mut &[u8]) -> io::Result<()> {
        loop {
            let len = rest.len().min(self.limit - self.written).min(PIECE);
            self.put(rest.split_off(..len).unwrap_or_default());
            self.commit()?;
            if rest.is_empty() {
                return Ok(());
            }
            self.room(1)?;
        }
    }

    /// Lends `fill` free space in the ring, at least one byte, and sends as many bytes as it
    /// returns as one message; none if that is zero. This spares a copy, for example when `fill`
    /// reads a file.
    pub fn write_in_place(
        &mut self,
        fill: impl FnOnce(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        self.room(PREFIX_LEN + 1)?;
        let start = self.written + PREFIX_LEN;
        let most = (self.limit - start)
            .min(self.endpoint.window() / REFILL_FRACTION)
            .min(self.max_message());
        let place = self.endpoint.region.place(Ring::Send, start, most);
        #[expect(unsafe_code, reason = "lends the ring")]
        // SAFETY: the worker sends nothing from between `written` and `limit`, and `written`
        // cannot move while `self` is borrowed.
        let len = fill(unsafe { &mut *place })?.min(place.len());
        if len > 0 {
            self.put(&(len as u32).to_be_bytes());
            self.written += len;
            self.commit()?;
        }
        Ok(len)
    }

    /// Ends the stream cleanly. The other direction stays open.
    pub fn shutdown(&mut self) -> io::Result<()> {
        self.end(true)
    }

    /// Ends the stream cleanly, and waits until the other side has read it to its end.
    ///
    /// # Errors
    /// `BrokenPipe` if the other side closed before that.
    pub fn finish(&mut self) -> io::Result<()> {
        self.shutdown()?;
        let settled = |seen: &Progress| seen.peer.read_all || seen.peer.gone;
        let seen = self.endpoint.wait(&self.waiter, Offset(u64::MAX), settled)?;
        if seen.peer.read_all { Ok(()) } else { self.check(&seen) }
    }

    pub(crate) fn end(&mut self, complete: bool) -> io::Result<()> {
        if std::mem::replace(&mut self.ended, true) {
            return Ok(());
        }
        self.limit = self.written;
        let end = Some(End { at: self.written, complete });
        self.endpoint.raise(ChannelState { end, ..ChannelState::default() })
    }

    #[inline]
    fn put(&mut self, bytes: &[u8]) {
        self.endpoint.region.write(Ring::Send, self.written, bytes);
        self.written += bytes.len();
    }

    #[inline]
    fn commit(&mut self) -> io::Result<()> {
        self.endpoint.region.control_block().set_written(self.written);
        self.endpoint.notify();
        if self.written - self.pushed >= PIECE { self.flush() } else { Ok(()) }
    }

    /// Waits until `least` bytes are free.
    #[inline]
    fn room(&mut self, least: usize) -> io::Result<()> {
        self.endpoint.fork_guard.check()?;
        if self.limit - self.written >= least && self.endpoint.is_sound() {
            return Ok(());
        }
        if self.ended {
            return Err(self
                .endpoint
                .error(io::ErrorKind::BrokenPipe, "the stream has been ended"));
        }
        let (window, mut seen) = (self.endpoint.window(), self.endpoint.progress());
        if seen.freed + window < self.written + least {
            let goal =
                Offset((self.written + least.max(window / REFILL_FRACTION)).0 - window as u64);
            seen =
                self.endpoint.wait(&self.waiter, goal, |now| now.freed >= goal || now.peer.gone)?;
        }
        self.limit = seen.freed + window;
        self.check(&seen)
    }

    fn check(&self, seen: &Progress) -> io::Result<()> {
        if seen.peer.gone {
            let cause = "the other side closed it before reading everything";
            return Err(self.endpoint.error(io::ErrorKind::BrokenPipe, cause));
        }
        seen.fault.map_or(Ok(()), |fault| Err(self.endpoint.fault(fault)))
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut message = &bytes[..bytes.len().min(self.max_message())];
        if self.waiter.may_give_up() && !message.is_empty() {
            self.room(PREFIX_LEN + message.len().min(self.endpoint.window() / REFILL_FRACTION))?;
            message = &message[..message.len().min(self.limit - self.written - PREFIX_LEN)];
        }
        if !message.is_empty() {
            self.send(message)?;
        }
        Ok(message.len())
    }

    /// A daemon sends at once, and needs no flush. An embedded engine gets a turn.
    fn flush(&mut self) -> io::Result<()> {
        self.pushed = self.written;
        self.endpoint.push()
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let _ = self.end(false);
    }
}
