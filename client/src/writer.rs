//! The sending half of a channel.

use std::io::{self, Write};
use std::sync::Arc;

use senic_ipc::{Half, Ring};
use senic_wire::{ChannelState, End, Offset, PREFIX_LEN, Progress};

use crate::endpoint::Endpoint;

/// A writer that has filled the ring sleeps until this fraction of it is free.
const REFILL_FRACTION: usize = 4;

/// Bytes that are copied before the worker is told, so that it sends while the rest is copied.
const PIECE: usize = 64 << 10;

/// The sending half of a [`Channel`](crate::Channel). Each `write` is one message.
///
/// Dropping it without a [`shutdown`](Self::shutdown) cuts the stream off.
pub struct Writer {
    endpoint: Arc<Endpoint>,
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
        Self { endpoint, written, limit, pushed, ended: false }
    }

    /// Bytes in the longest message: 1 GiB, and less on an unreliable channel.
    pub fn max_message(&self) -> usize {
        self.endpoint.particulars.max_message
    }

    /// Sends one message, which may be empty or larger than the window. It returns when the last
    /// byte is in the ring.
    ///
    /// # Errors
    /// `InvalidInput` above [`max_message`](Self::max_message), `BrokenPipe` if the other side has closed.
    #[inline]
    pub fn send(&mut self, mut message: &[u8]) -> io::Result<()> {
        if message.len() > self.endpoint.particulars.max_message {
            let cause = format!("a message is limited to {} bytes", self.max_message());
            return Err(self.endpoint.error(io::ErrorKind::InvalidInput, cause));
        }
        self.room(PREFIX_LEN + 1)?;
        self.put(&(message.len() as u32).to_be_bytes());
        loop {
            let (piece, rest) =
                message.split_at(message.len().min(self.limit - self.written).min(PIECE));
            self.put(piece);
            self.commit()?;
            if rest.is_empty() {
                return Ok(());
            }
            message = rest;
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
        let seen = self.endpoint.wait(Half::Writer, Offset(u64::MAX), settled)?;
        if seen.peer.read_all { Ok(()) } else { self.check(&seen) }
    }

    fn end(&mut self, complete: bool) -> io::Result<()> {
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
        self.endpoint.region.board().set_written(self.written);
        self.endpoint.notify();
        if self.written - self.pushed >= PIECE { self.flush() } else { Ok(()) }
    }

    /// Waits until `least` bytes are free.
    #[inline]
    fn room(&mut self, least: usize) -> io::Result<()> {
        self.endpoint.owner.check()?;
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
            let goal = Offset((self.written + window / REFILL_FRACTION).0 - window as u64);
            seen =
                self.endpoint.wait(Half::Writer, goal, |now| now.freed >= goal || now.peer.gone)?;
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
        let message = &bytes[..bytes.len().min(self.endpoint.particulars.max_message)];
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
