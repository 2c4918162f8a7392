//! The receiving half of a channel.

use std::collections::VecDeque;
use std::io::{self, BufRead, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use senic_ipc::{Half, Ring};
use senic_wire::{ChannelState, Fault, Offset, PREFIX_LEN, Progress};

use crate::endpoint::{Endpoint, Waiter};

/// How many times per window of bytes read the reader publishes its position to the worker. The
/// worker passes flow-control credit on to the peer in steps twice as large.
const UPDATES_PER_WINDOW: usize = 16;

/// In the middle of a message, whose rest is sure to come, a reader sleeps until this many bytes
/// have arrived. Waking it for every packet would cost more than the packet.
const WAKE_BATCH: usize = 64 << 10;

/// The receiving half of a [`Channel`](crate::Channel). [`BufRead`] lends the bytes directly from
/// the receive ring, without a copy.
pub struct Reader {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) waiter: Waiter,
    /// The part of a message that a `recv` had taken from the ring before it failed, for example by
    /// timing out. The next read returns these bytes first.
    partial_message: VecDeque<u8>,
    /// The offset up to which the receive ring has been read.
    consumed: Offset,
    /// The offset up to which the receive ring has data, as last read from the control block.
    filled: Offset,
    /// The value of `consumed` that was last published to the worker.
    notified: Offset,
    /// Bytes of the current message that are still to be taken from the ring; zero between
    /// messages.
    remaining: usize,
}

impl Reader {
    pub(crate) fn new(endpoint: Arc<Endpoint>) -> Self {
        let [consumed, filled, notified] = Default::default();
        Self {
            endpoint,
            waiter: Waiter::new(Half::Reader),
            partial_message: VecDeque::new(),
            consumed,
            filled,
            notified,
            remaining: 0,
        }
    }

    /// Makes a call that has waited this long for more bytes fail with `TimedOut`. The call may be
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

    /// Replaces the contents of `message` with the next message. Returns false, and no message, at
    /// the clean end of the stream. After a partial `read`, the rest of that message comes first.
    /// If the call times out or would block, the bytes received so far are kept for the next call.
    pub fn recv(&mut self, message: &mut Vec<u8>) -> io::Result<bool> {
        self.recv_while(message, || true)
    }

    /// Like [`recv`](Self::recv), but also fails with `TimedOut` if a message is still arriving at `deadline`.
    /// The timeout limits only each wait for more bytes.
    pub fn recv_by(&mut self, message: &mut Vec<u8>, deadline: Instant) -> io::Result<bool> {
        self.recv_while(message, || Instant::now() < deadline)
    }

    /// `may_go_on` is asked between the pieces of a message.
    #[inline]
    fn recv_while(
        &mut self,
        message: &mut Vec<u8>,
        may_go_on: impl Fn() -> bool,
    ) -> io::Result<bool> {
        self.endpoint.fork_guard.check()?;
        message.clear();
        if self.remaining == 0 && !self.begin_message()? {
            return Ok(false);
        }
        if !self.partial_message.is_empty() {
            *message = std::mem::take(&mut self.partial_message).into();
        }
        while self.remaining > 0 {
            let bytes = match self.fill_buf() {
                Ok(bytes) => bytes,
                Err(error) => {
                    self.partial_message = std::mem::take(message).into();
                    return Err(error);
                }
            };
            message.extend_from_slice(bytes);
            let len = bytes.len();
            self.consume(len);
            if self.remaining > 0 && !may_go_on() {
                self.partial_message = std::mem::take(message).into();
                return Err(self
                    .endpoint
                    .error(io::ErrorKind::TimedOut, "the deadline has passed"));
            }
        }
        Ok(true)
    }

    /// Reads the next message's length prefix. Returns false at the clean end of the stream.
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
        let ended = |progress: &Progress| progress.peer.end.filter(|end| end.at <= progress.filled);
        let ready = |progress: &Progress| progress.filled >= goal || ended(progress).is_some();
        let batch = self.remaining.min(WAKE_BATCH).min(endpoint.window() / 4);
        let (mut progress, wake_at) = (endpoint.progress(), goal.max(self.consumed + batch));
        while !ready(&progress) && progress.fault.is_none() {
            // The stream may end before `wake_at`, and its end may be known before its last bytes
            // arrive.
            let end = progress.peer.end;
            let at = end.map_or(wake_at, |end| end.at.min(wake_at));
            let waited = endpoint
                .wait(&self.waiter, at, |latest| latest.filled >= at || latest.peer.end != end);
            progress =
                waited.or_else(|error| Some(endpoint.progress()).filter(ready).ok_or(error))?;
        }
        self.filled = progress.filled;
        match (ended(&progress), progress.fault) {
            _ if progress.filled >= goal => Ok(true),
            (Some(end), _) if !end.complete => Err(endpoint.error(
                io::ErrorKind::UnexpectedEof,
                "the stream was cut off: its writer went away before ending it",
            )),
            (Some(end), _) if end.at == self.consumed && self.remaining == 0 => {
                endpoint.set_flags(ChannelState { read_all: true, ..ChannelState::default() })?;
                Ok(false)
            }
            (None, Some(fault)) => Err(endpoint.fault(fault)),
            _ => Err(endpoint.fault(Fault::PeerMisbehaved)),
        }
    }

    /// Marks `len` bytes of the ring as read, and tells the worker if enough have accumulated.
    #[inline]
    fn advance(&mut self, len: usize) {
        self.consumed += len;
        if self.consumed - self.notified >= self.endpoint.window() / UPDATES_PER_WINDOW {
            self.notified = self.consumed;
            self.endpoint.region.control_block().set_consumed(self.consumed);
            self.endpoint.notify();
        }
    }

    /// Reads up to `max_len` bytes, and waits only for the first. `store` is called for each piece,
    /// with the piece's offset within this read.
    pub(crate) fn read_with(
        &mut self,
        max_len: usize,
        mut store: impl FnMut(usize, &[u8]),
    ) -> io::Result<usize> {
        let mut total = 0;
        while total < max_len && (total == 0 || self.has_bytes()) {
            let bytes = self.fill_buf()?;
            let len = bytes.len().min(max_len - total);
            if len == 0 {
                break;
            }
            store(total, &bytes[..len]);
            self.consume(len);
            total += len;
            // An error can be ignored here, because the next read meets it again.
            if self.remaining == 0 && self.filled - self.consumed > PREFIX_LEN && total < max_len {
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
        if !self.partial_message.is_empty() {
            return self.partial_message.fill_buf();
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
        let bytes = self.endpoint.region.slice_ptr(Ring::Receive, self.consumed, len);
        #[expect(unsafe_code, reason = "lends the ring")]
        // SAFETY: the worker writes nothing between `consumed` and `filled`, and `consumed`
        // cannot move while `self` is borrowed.
        Ok(unsafe { &*bytes })
    }

    #[inline]
    fn consume(&mut self, len: usize) {
        // In the child of a fork, consuming would let the worker overwrite bytes that the parent
        // has yet to read.
        if !self.endpoint.fork_guard.is_this_process() {
            return;
        }
        if !self.partial_message.is_empty() {
            return self.partial_message.consume(len.min(self.partial_message.len()));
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
