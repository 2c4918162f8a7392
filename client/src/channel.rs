//! A channel: a [`Reader`] and a [`Writer`] together.

use std::io::{self, BufRead, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use crate::endpoint::Endpoint;
use crate::{Protection, Reader, Writer};

/// A connection to an application on a peer: reliable and ordered, unless opened otherwise.
///
/// A channel carries messages. [`Read`] and [`Write`] treat them as one stream of bytes, so either
/// side may use either view. What was written is still delivered after the channel is dropped.
///
/// A channel belongs to the process that opened or accepted it: in the child of a `fork`, calls
/// fail.
pub struct Channel {
    reader: Reader,
    writer: Writer,
}

impl Channel {
    pub(crate) fn new(endpoint: Endpoint) -> Self {
        let endpoint = Arc::new(endpoint);
        Self { reader: Reader::new(endpoint.clone()), writer: Writer::new(endpoint) }
    }

    pub(crate) fn with_interruptible(mut self, interruptible: bool) -> Self {
        (self.reader.waiter.interruptible, self.writer.waiter.interruptible) =
            (interruptible, interruptible);
        self
    }

    /// The authenticated name of the node at the other end.
    pub fn peer(&self) -> &str {
        &self.reader.endpoint.info.peer
    }

    /// On an accepted channel, the id of the user who opened it, as that node's kernel gave it.
    pub fn peer_uid(&self) -> Option<u32> {
        self.reader.endpoint.info.uid
    }

    /// On an accepted channel, the name of the user who opened it. `None` unless that user has a
    /// name on the peer that consists of ASCII letters, digits, dots, hyphens and underscores.
    pub fn peer_user(&self) -> Option<&str> {
        self.reader.endpoint.info.user.as_deref()
    }

    /// The channel's protection, which the side that opened it chose for both directions.
    pub fn protection(&self) -> Protection {
        match self.reader.endpoint.info.protection {
            senic_wire::Protection::Encrypt => Protection::Encrypt,
            senic_wire::Protection::Authenticate => Protection::Authenticate,
        }
    }

    /// Separates the two halves, so that one thread can read while another writes.
    pub fn split(self) -> (Reader, Writer) {
        (self.reader, self.writer)
    }

    /// The receiving half, which has its own timeout and descriptor.
    pub fn reader(&mut self) -> &mut Reader {
        &mut self.reader
    }

    /// The sending half, which has its own timeout and descriptor.
    pub fn writer(&mut self) -> &mut Writer {
        &mut self.writer
    }

    /// Sets the timeout of both halves. See [`Reader::set_timeout`].
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.reader.set_timeout(timeout);
        self.writer.set_timeout(timeout);
    }

    /// Sets whether both halves are non-blocking. See [`Reader::set_nonblocking`].
    pub fn set_nonblocking(&mut self, nonblocking: bool) {
        self.reader.set_nonblocking(nonblocking);
        self.writer.set_nonblocking(nonblocking);
    }

    /// See [`Writer::max_message`].
    pub fn max_message(&self) -> usize {
        self.writer.max_message()
    }

    /// See [`Writer::send`].
    #[inline]
    pub fn send(&mut self, message: &[u8]) -> io::Result<()> {
        self.writer.send(message)
    }

    /// See [`Reader::recv`].
    #[inline]
    pub fn recv(&mut self, message: &mut Vec<u8>) -> io::Result<bool> {
        self.reader.recv(message)
    }

    /// See [`Writer::write_in_place`].
    pub fn write_in_place(
        &mut self,
        fill: impl FnOnce(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        self.writer.write_in_place(fill)
    }

    /// See [`Writer::shutdown`].
    pub fn shutdown(&mut self) -> io::Result<()> {
        self.writer.shutdown()
    }

    /// See [`Writer::finish`].
    pub fn finish(&mut self) -> io::Result<()> {
        self.writer.finish()
    }
}

impl Read for Channel {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.reader.read(buffer)
    }
}

impl BufRead for Channel {
    #[inline]
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.reader.fill_buf()
    }

    #[inline]
    fn consume(&mut self, len: usize) {
        self.reader.consume(len);
    }
}

impl Write for Channel {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}
