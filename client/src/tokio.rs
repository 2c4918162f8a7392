//! Channels for tokio. Create them inside a runtime that has I/O enabled.
//!
//! ```no_run
//! use tokio::io::AsyncWriteExt;
//!
//! # async fn example() -> std::io::Result<()> {
//! let (client, options) = (senic::Client::default(), senic::Options::default());
//! let mut channel = senic::tokio::connect(&client, "b", 9000, &options).await?;
//! channel.write_all(b"hello").await?;
//! channel.writer().finish().await?;
//! # Ok(())
//! # }
//! ```

use std::future::poll_fn;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use senic_ipc::ReadinessFd;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};

use crate::{Client, Options};

/// Retries `operation` each time that `readiness` becomes readable, until it does not fail with
/// `WouldBlock`.
fn poll_io<T>(
    readiness: &AsyncFd<impl AsRawFd>,
    context: &mut Context,
    mut operation: impl FnMut() -> io::Result<T>,
) -> Poll<io::Result<T>> {
    // A channel that always has bytes must not keep other tasks from running.
    let budget = ready!(tokio::task::coop::poll_proceed(context));
    loop {
        match operation() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                ready!(readiness.poll_read_ready(context))?.clear_ready()
            }
            outcome => {
                budget.made_progress();
                return Poll::Ready(outcome);
            }
        }
    }
}

/// Registers a descriptor with tokio's reactor, to be polled for readability.
#[expect(unsafe_code, reason = "tokio cannot tell that a descriptor stays open")]
fn register<T: AsFd + AsRawFd>(descriptor: T) -> io::Result<AsyncFd<T>> {
    // SAFETY: each type that this module passes owns or borrows one descriptor while it exists.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?)
}

/// See [`Client::connect_with`].
pub async fn connect(
    client: &Client,
    peer: &str,
    port: u16,
    options: &Options,
) -> io::Result<Channel> {
    let connecting = client.start_connect(peer, port, options)?;
    let readiness = register(connecting.as_fd())?;
    Channel::new(poll_fn(|context| poll_io(&readiness, context, || connecting.finish())).await?)
}

/// See [`crate::Listener`].
pub struct Listener {
    /// A duplicate of the listener's descriptor, which is readable while a channel waits.
    readiness: AsyncFd<OwnedFd>,
    listener: crate::Listener,
}

impl Listener {
    /// Converts a blocking listener into an asynchronous one.
    pub fn new(mut listener: crate::Listener) -> io::Result<Self> {
        listener.set_nonblocking(true);
        Ok(Self { readiness: register(listener.as_fd().try_clone_to_owned()?)?, listener })
    }

    /// Waits for the next channel. Cancelling the call loses no channel.
    pub async fn accept(&mut self) -> io::Result<Channel> {
        Channel::new(
            poll_fn(|context| poll_io(&self.readiness, context, || self.listener.accept())).await?,
        )
    }
}

/// See [`crate::Channel`].
pub struct Channel {
    reader: Reader,
    writer: Writer,
}

impl Channel {
    /// Converts a blocking channel into an asynchronous one.
    pub fn new(mut channel: crate::Channel) -> io::Result<Self> {
        channel.set_nonblocking(true);
        let (reader, writer) = channel.split();
        Ok(Self {
            reader: Reader {
                readiness: register(reader.endpoint.readiness(&reader.waiter.readiness)?.clone())?,
                reader,
            },
            writer: Writer {
                readiness: register(writer.endpoint.readiness(&writer.waiter.readiness)?.clone())?,
                writer,
            },
        })
    }

    /// See [`crate::Channel::peer`].
    pub fn peer(&self) -> &str {
        &self.reader.reader.endpoint.info.peer
    }

    /// See [`crate::Channel::peer_uid`].
    pub fn peer_uid(&self) -> Option<u32> {
        self.reader.reader.endpoint.info.uid
    }

    /// See [`crate::Channel::peer_user`].
    pub fn peer_user(&self) -> Option<&str> {
        self.reader.reader.endpoint.info.user.as_deref()
    }

    /// The receiving half, which can receive whole messages.
    pub fn reader(&mut self) -> &mut Reader {
        &mut self.reader
    }

    /// The sending half, which can send whole messages.
    pub fn writer(&mut self) -> &mut Writer {
        &mut self.writer
    }

    /// Separates the two halves, so that one task can read while another writes.
    pub fn split(self) -> (Reader, Writer) {
        (self.reader, self.writer)
    }
}

/// See [`crate::Reader`].
pub struct Reader {
    readiness: AsyncFd<Arc<ReadinessFd>>,
    reader: crate::Reader,
}

impl Reader {
    /// See [`crate::Reader::recv`]. Cancelling the call loses no bytes.
    pub async fn recv(&mut self, message: &mut Vec<u8>) -> io::Result<bool> {
        poll_fn(|context| poll_io(&self.readiness, context, || self.reader.recv(message))).await
    }
}

/// See [`crate::Writer`].
pub struct Writer {
    readiness: AsyncFd<Arc<ReadinessFd>>,
    writer: crate::Writer,
}

/// A message that is being sent. Dropping the guard half-way through cuts the stream off.
struct SendGuard<'a> {
    writer: &'a mut crate::Writer,
    /// The part of the message that is not in the ring yet.
    rest: &'a [u8],
}

impl Drop for SendGuard<'_> {
    fn drop(&mut self) {
        if !self.rest.is_empty() {
            let _ = self.writer.end(false);
        }
    }
}

impl Writer {
    /// Sends one message. A cancelled call sends nothing, unless the message is larger than the
    /// window: then cancelling may cut the stream off.
    pub async fn send(&mut self, message: &[u8]) -> io::Result<()> {
        let Self { readiness, writer } = self;
        poll_fn(|context| poll_io(readiness, context, || writer.begin(message.len()))).await?;
        let mut guard = SendGuard { writer, rest: message };
        let mut resume = || guard.writer.resume(&mut guard.rest);
        // The first try bypasses `poll_io`, which may yield. The task could be cancelled at any
        // yield, and the length prefix is already written.
        match resume() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                poll_fn(|context| poll_io(readiness, context, &mut resume)).await
            }
            outcome => outcome,
        }
    }

    /// See [`crate::Writer::finish`].
    pub async fn finish(&mut self) -> io::Result<()> {
        poll_fn(|context| poll_io(&self.readiness, context, || self.writer.finish())).await
    }
}

impl AsyncRead for Reader {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let Self { readiness, reader } = self.get_mut();
        poll_io(readiness, context, || {
            reader.read(buffer.initialize_unfilled()).map(|len| buffer.advance(len))
        })
    }
}

impl AsyncWrite for Writer {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { readiness, writer } = self.get_mut();
        poll_io(readiness, context, || writer.write(bytes))
    }

    fn poll_flush(mut self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(self.writer.flush())
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(self.writer.shutdown())
    }
}

impl AsyncRead for Channel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.reader).poll_read(context, buffer)
    }
}

impl AsyncWrite for Channel {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.writer).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_shutdown(context)
    }
}
