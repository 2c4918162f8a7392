//! The sending half of a channel.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use senic_ipc::{Half, Ring};
use senic_wire::{ChannelState, End, Offset, PREFIX_LEN, Progress};

use crate::endpoint::{Endpoint, Waiter};

/// A writer that has filled the ring sleeps until the window divided by this number is free.
const REFILL_DIVISOR: usize = 4;

/// The most bytes that are copied into the ring before the worker is told, so that it can send
/// while the rest is copied. A path sends as many bytes in one turn.
const COMMIT_BATCH: usize = 56 << 10;

/// The sending half of a [`Channel`](crate::Channel). Each `write` sends one message. With a
/// timeout or without blocking, a `write` of over a quarter of the window may accept only part of
/// its bytes.
///
/// Dropping the writer without a [`shutdown`](Self::shutdown) cuts the stream off.
pub struct Writer {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) waiter: Waiter,
    /// The offset up to which the send ring has been written.
    written: Offset,
    /// The offset up to which the send ring may be written, as last read from the control block.
    limit: Offset,
    /// The value of `written` at the last flush, which is when an embedded engine was last polled.
    flushed: Offset,
    /// Bytes of a message from [`begin_message`](Self::begin_message) that are still to be written.
    owed: usize,
    /// Whether the stream has been ended, cleanly or not.
    ended: bool,
}

impl Writer {
    pub(crate) fn new(endpoint: Arc<Endpoint>) -> Self {
        let [written, limit, flushed] = Default::default();
        Self {
            endpoint,
            waiter: Waiter::new(Half::Writer),
            written,
            limit,
            flushed,
            owed: 0,
            ended: false,
        }
    }

    /// Makes a call that has waited this long for room fail with `TimedOut`. The call may be
    /// retried. `None`, the default, waits for as long as the channel lasts.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.waiter.timeout = timeout;
    }

    /// Makes a call that would wait fail with `WouldBlock`. The call may be retried.
    pub fn set_nonblocking(&mut self, nonblocking: bool) {
        self.waiter.nonblocking = nonblocking;
    }

    /// A descriptor for `poll`, `epoll` or `select`, created on first use. After a `WouldBlock`, it
    /// becomes *readable* when the call is worth retrying, and stays so until the next
    /// `WouldBlock`.
    pub fn descriptor(&self) -> io::Result<BorrowedFd<'_>> {
        self.endpoint.readiness(&self.waiter.readiness).map(|readiness| readiness.as_fd())
    }

    /// Bytes in the longest message: 1 GiB, and less on an unreliable channel.
    pub fn max_message(&self) -> usize {
        self.endpoint.info.max_message
    }

    /// Sends one message, which may be empty or larger than the window. Returns when the last byte
    /// is in the send ring.
    ///
    /// A call that times out or would block has sent nothing. The exception is a message larger
    /// than the window: a non-blocking writer refuses it, and a timeout half-way cuts the stream
    /// off.
    ///
    /// # Errors
    /// `InvalidInput` above [`max_message`](Self::max_message), `BrokenPipe` if the other side has
    /// closed.
    #[inline]
    pub fn send(&mut self, mut message: &[u8]) -> io::Result<()> {
        if self.waiter.nonblocking && !self.fits(message.len()) {
            let cause = "without blocking, a message must be smaller than the window";
            return Err(self.endpoint.error(io::ErrorKind::InvalidInput, cause));
        }
        self.begin(message.len())?;
        self.resume(&mut message).inspect_err(|_| _ = self.end(false))
    }

    /// Begins a message of `len` bytes, which [`write_part`](Self::write_part) must then be given. That
    /// sends a message of any size without blocking. Until it is whole, other writes fail, and an end of the
    /// stream cuts the stream off. A call that fails has sent nothing.
    pub fn begin_message(&mut self, len: usize) -> io::Result<()> {
        self.begin(len)?;
        self.owed = len;
        if len == 0 { self.commit() } else { Ok(()) }
    }

    /// Writes the next bytes of the message that has been begun, and returns how many. Bytes beyond the
    /// message's end are left out. A call that fails has written nothing.
    pub fn write_part(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.endpoint.fork_guard.check()?;
        let len = bytes.len().min(self.owed);
        let mut rest = &bytes[..len];
        let outcome = self.resume(&mut rest);
        let written = len - rest.len();
        self.owed -= written;
        if written > 0 { Ok(written) } else { outcome.map(|()| 0) }
    }

    #[inline]
    fn check_nothing_owed(&self) -> io::Result<()> {
        if self.owed == 0 {
            return Ok(());
        }
        Err(self
            .endpoint
            .error(io::ErrorKind::InvalidInput, "an earlier message is only partly sent"))
    }

    /// Whether the ring can hold a message of `len` bytes and its length prefix at once.
    #[inline]
    fn fits(&self, len: usize) -> bool {
        PREFIX_LEN + len <= self.endpoint.window()
    }

    /// Waits for room, and writes a message's length prefix. The caller must then call
    /// [`resume`](Self::resume) until it succeeds, or else end the stream.
    #[inline]
    pub(crate) fn begin(&mut self, len: usize) -> io::Result<()> {
        self.check_nothing_owed()?;
        if len > self.max_message() {
            let cause = format!("a message is limited to {} bytes", self.max_message());
            return Err(self.endpoint.error(io::ErrorKind::InvalidInput, cause));
        }
        let whole = self.waiter.has_wait_limit() && self.fits(len);
        self.wait_for_room(PREFIX_LEN + if whole { len } else { 1 })?;
        self.put(&(len as u32).to_be_bytes());
        Ok(())
    }

    /// Copies `rest`, the unsent part of a message, into the ring. Advances `rest` past the bytes
    /// that were copied, even on failure.
    #[inline]
    pub(crate) fn resume(&mut self, rest: &mut &[u8]) -> io::Result<()> {
        loop {
            let len = rest.len().min(self.limit - self.written).min(COMMIT_BATCH);
            self.put(rest.split_off(..len).unwrap_or_default());
            self.commit()?;
            if rest.is_empty() {
                return Ok(());
            }
            self.wait_for_room(1)?;
        }
    }

    /// Calls `fill` with free space in the send ring, at least one byte. `fill` returns how many
    /// bytes it wrote, and those are sent as one message; zero sends nothing. This saves a copy,
    /// for example when `fill` reads a file.
    pub fn write_in_place(
        &mut self,
        fill: impl FnOnce(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        self.check_nothing_owed()?;
        self.wait_for_room(PREFIX_LEN + 1)?;
        let start = self.written + PREFIX_LEN;
        let max_len = (self.limit - start)
            .min(self.endpoint.window() / REFILL_DIVISOR)
            .min(self.max_message());
        let space = self.endpoint.region.slice_ptr(Ring::Send, start, max_len);
        #[expect(unsafe_code, reason = "lends the ring")]
        // SAFETY: the worker sends nothing from between `written` and `limit`, and `written`
        // cannot move while `self` is borrowed.
        let len = fill(unsafe { &mut *space })?.min(space.len());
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
        let is_read_or_closed = |progress: &Progress| progress.peer.read_all || progress.peer.gone;
        let progress = self.endpoint.wait(&self.waiter, Offset(u64::MAX), is_read_or_closed)?;
        if progress.peer.read_all { Ok(()) } else { self.check_open(&progress) }
    }

    /// Ends the stream: cleanly if `complete`, and otherwise as cut off. Only the first call
    /// counts.
    pub(crate) fn end(&mut self, complete: bool) -> io::Result<()> {
        if std::mem::replace(&mut self.ended, true) {
            return Ok(());
        }
        self.limit = self.written;
        let end = Some(End { at: self.written, complete: complete && self.owed == 0 });
        self.endpoint.set_flags(ChannelState { end, ..ChannelState::default() })
    }

    /// Copies `bytes` into the ring, which must have room, without telling the worker.
    #[inline]
    fn put(&mut self, bytes: &[u8]) {
        self.endpoint.region.write(Ring::Send, self.written, bytes);
        self.written += bytes.len();
    }

    /// Publishes the bytes written so far to the worker.
    #[inline]
    fn commit(&mut self) -> io::Result<()> {
        self.endpoint.region.control_block().set_written(self.written);
        self.endpoint.notify();
        if self.written - self.flushed >= COMMIT_BATCH { self.flush() } else { Ok(()) }
    }

    /// Waits until `needed` bytes of the ring are free.
    #[inline]
    fn wait_for_room(&mut self, needed: usize) -> io::Result<()> {
        self.endpoint.fork_guard.check()?;
        if self.limit - self.written >= needed && self.endpoint.is_open() {
            return Ok(());
        }
        if self.ended {
            return Err(self
                .endpoint
                .error(io::ErrorKind::BrokenPipe, "the stream has been ended"));
        }
        let (window, mut progress) = (self.endpoint.window(), self.endpoint.progress());
        if progress.freed + window < self.written + needed {
            let goal =
                Offset((self.written + needed.max(window / REFILL_DIVISOR)).0 - window as u64);
            progress = self
                .endpoint
                .wait(&self.waiter, goal, |latest| latest.freed >= goal || latest.peer.gone)?;
        }
        self.limit = progress.freed + window;
        self.check_open(&progress)
    }

    /// Fails if the peer's application has closed the channel, or the channel has a fault.
    fn check_open(&self, progress: &Progress) -> io::Result<()> {
        if progress.peer.gone {
            let cause = "the other side closed it before reading everything";
            return Err(self.endpoint.error(io::ErrorKind::BrokenPipe, cause));
        }
        progress.fault.map_or(Ok(()), |fault| Err(self.endpoint.fault(fault)))
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut message = &bytes[..bytes.len().min(self.max_message())];
        if self.waiter.has_wait_limit() && !message.is_empty() {
            self.wait_for_room(
                PREFIX_LEN + message.len().min(self.endpoint.window() / REFILL_DIVISOR),
            )?;
            message = &message[..message.len().min(self.limit - self.written - PREFIX_LEN)];
        }
        if !message.is_empty() {
            self.send(message)?;
        }
        Ok(message.len())
    }

    /// Polls an embedded engine once, so that it sends. A daemon sends at once, and needs no flush.
    fn flush(&mut self) -> io::Result<()> {
        self.flushed = self.written;
        self.endpoint.poll_engine()
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let _ = self.end(false);
    }
}
