//! The receiving half of a channel.

use std::collections::VecDeque;
use std::io::{self, BufRead, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use senic_ipc::{Half, Ring};
use senic_wire::{ChannelState, Fault, Offset, PREFIX_LEN, Progress};

use crate::endpoint::{Endpoint, Waiter};

/// The worker is told each time this fraction of the window has been read. It passes credit on
/// in steps twice as large.
const NOTICES_PER_WINDOW: usize = 16;

/// In the middle of a message, whose rest is sure to come, a reader sleeps until this many bytes
/// have. Waking it for every packet would cost more than the packet.
const BATCH: usize = 64 << 10;

/// The receiving half of a [`Channel`](crate::Channel). [`BufRead`] lends the bytes where they
/// are, without a copy.
pub struct Reader {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) waiter: Waiter,
    /// The start of a message whose `recv` gave up.
    held: VecDeque<u8>,
    consumed: Offset,
    /// As last seen on the board.
    filled: Offset,
    notified: Offset,
    /// Bytes left of the message that is being read.
    remaining: usize,
}

impl Reader {
    pub(crate) fn new(endpoint: Arc<Endpoint>) -> Self {
        let [consumed, filled, notified] = Default::default();
        Self {
            endpoint,
            waiter: Waiter::new(Half::Reader),
            held: VecDeque::new(),
            consumed,
            filled,
            notified,
            remaining: 0,
        }
    }

    /// Makes a call that has waited this long for more bytes fail with `TimedOut`. It may be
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
        self.endpoint.readiness(Half::Reader).map(|readiness| readiness.as_fd())
    }

    /// Puts the next message in place of what `message` holds. Returns false, and no message, at
    /// the clean end of the stream. After a partial `read`, the rest of that message comes first.
    /// If it times out or would block, it keeps what has come for the next call.
    pub fn recv(&mut self, message: &mut Vec<u8>) -> io::Result<bool> {
        self.endpoint.fork_guard.check()?;
        message.clear();
        if self.remaining == 0 && !self.begin_message()? {
            return Ok(false);
        }
        if !self.held.is_empty() {
            *message = std::mem::take(&mut self.held).into();
        }
        while self.remaining > 0 {
            let bytes = match self.fill_buf() {
                Ok(bytes) => bytes,
                Err(error) => {
                    self.held = std::mem::take(message).into();
                    return Err(error);
                }
            };
            message.extend_from_slice(bytes);
            let len = bytes.len();
            self.consume(len);
        }
        Ok(true)
    }

    /// Returns false at the clean end of the stream.
    #[inline]
    fn begin_message(&mut self) -> io::Result<bool> {
        if self.filled - self.consumed < PREFIX_LEN && !self.wait_for(PREFIX_LEN)? {
            return Ok(false);
        }
        let mut prefix = [0; PREFIX_LEN];
        self.endpoint.region.read(Ring::Receive, self.consumed, &mut prefix);
        let len = u32::from_be_bytes(prefix) as usize;
        if len > self.endpoint.info.max_message {
            return Err(self.endpoint.fault(Fault::PeerMisbehaved));
        }
        self.remaining = len;
        self.advance(PREFIX_LEN);
        self.endpoint.region.hints().of(Half::Reader).set_next_message(self.consumed + len);
        Ok(true)
    }

    /// Waits for `len` unread bytes. Returns false at the clean end of the stream.
    fn wait_for(&mut self, len: usize) -> io::Result<bool> {
        let (endpoint, goal) = (&self.endpoint, self.consumed + len);
        let ended = |seen: &Progress| seen.peer.end.filter(|end| end.at <= seen.filled);
        let ready = |seen: &Progress| seen.filled >= goal || ended(seen).is_some();
        let batch = self.remaining.min(BATCH).min(endpoint.window() / 4);
        let (mut seen, worth_waking) = (endpoint.progress(), goal.max(self.consumed + batch));
        while !ready(&seen) && seen.fault.is_none() {
            // The end may come short of that, and be known before the bytes that lead to it.
            let end = seen.peer.end;
            let at = end.map_or(worth_waking, |end| end.at.min(worth_waking));
            let waited =
                endpoint.wait(&self.waiter, at, |now| now.filled >= at || now.peer.end != end);
            seen = waited.or_else(|error| Some(endpoint.progress()).filter(ready).ok_or(error))?;
        }
        self.filled = seen.filled;
        match (ended(&seen), seen.fault) {
            _ if seen.filled >= goal => Ok(true),
            (Some(end), _) if !end.complete => Err(endpoint.error(
                io::ErrorKind::UnexpectedEof,
                "the stream was cut off: its writer went away before ending it",
            )),
            (Some(end), _) if end.at == self.consumed && self.remaining == 0 => {
                endpoint.raise(ChannelState { read_all: true, ..ChannelState::default() })?;
                Ok(false)
            }
            (None, Some(fault)) => Err(endpoint.fault(fault)),
            _ => Err(endpoint.fault(Fault::PeerMisbehaved)),
        }
    }

    #[inline]
    fn advance(&mut self, len: usize) {
        self.consumed += len;
        if self.consumed - self.notified >= self.endpoint.window() / NOTICES_PER_WINDOW {
            self.notified = self.consumed;
            self.endpoint.region.control_block().set_consumed(self.consumed);
            self.endpoint.notify();
        }
    }

    /// Reads up to `most` bytes, and waits only for the first. `store` is given each piece, and its
    /// place among the bytes of this read.
    pub(crate) fn read_with(
        &mut self,
        most: usize,
        mut store: impl FnMut(usize, &[u8]),
    ) -> io::Result<usize> {
        let mut total = 0;
        while total < most && (total == 0 || self.has_bytes()) {
            let bytes = self.fill_buf()?;
            let len = bytes.len().min(most - total);
            if len == 0 {
                break;
            }
            store(total, &bytes[..len]);
            self.consume(len);
            total += len;
            // An error here is met again by the next read.
            if self.remaining == 0 && self.filled - self.consumed > PREFIX_LEN && total < most {
                let _ = self.begin_message();
            }
        }
        Ok(total)
    }

    /// Whether a read would give bytes without waiting.
    fn has_bytes(&self) -> bool {
        self.remaining > 0 && self.filled > self.consumed
    }
}

impl BufRead for Reader {
    #[inline]
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.endpoint.fork_guard.check()?;
        if !self.held.is_empty() {
            return self.held.fill_buf();
        }
        while self.remaining == 0 {
            if !self.begin_message()? {
                return Ok(&[]);
            }
        }
        if self.filled <= self.consumed {
            self.wait_for(1)?;
        }
        let len = self.remaining.min(self.filled - self.consumed);
        let place = self.endpoint.region.place(Ring::Receive, self.consumed, len);
        #[expect(unsafe_code, reason = "lends the ring")]
        // SAFETY: the worker writes nothing between `consumed` and `filled`, and `consumed`
        // cannot move while `self` is borrowed.
        Ok(unsafe { &*place })
    }

    #[inline]
    fn consume(&mut self, len: usize) {
        // In the child of a fork, this would let the worker overwrite what the parent has yet to read.
        if !self.endpoint.fork_guard.is_this_process() {
            return;
        }
        if !self.held.is_empty() {
            return self.held.consume(len.min(self.held.len()));
        }
        let len = len.min(self.remaining).min(self.filled - self.consumed);
        self.remaining -= len;
        self.advance(len);
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_with(buffer.len(), |at, bytes| buffer[at..][..bytes.len()].copy_from_slice(bytes))
    }
}
