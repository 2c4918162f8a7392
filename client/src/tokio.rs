//! Channels for tokio. All of these must be made inside a runtime with I/O enabled.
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

use senic_ipc::{Half, ReadinessFd};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};

use crate::{Client, Options};

/// Makes the call until it does not fail with `WouldBlock`.
fn attempt<T>(
    signal: &AsyncFd<impl AsRawFd>,
    context: &mut Context,
    mut call: impl FnMut() -> io::Result<T>,
) -> Poll<io::Result<T>> {
    // A channel that always has bytes must not keep other tasks from running.
    let turn = ready!(tokio::task::coop::poll_proceed(context));
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                ready!(signal.poll_read_ready(context))?.clear_ready()
            }
            outcome => {
                turn.made_progress();
                return Poll::Ready(outcome);
            }
        }
    }
}

#[expect(unsafe_code, reason = "tokio cannot tell that a descriptor stays open")]
fn watch<T: AsFd + AsRawFd>(descriptor: T) -> io::Result<AsyncFd<T>> {
    // SAFETY: each type that this module passes owns or borrows one descriptor for all of its life.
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
    let signal = watch(connecting.as_fd())?;
    Channel::new(poll_fn(|context| attempt(&signal, context, || connecting.finish())).await?)
}

/// See [`crate::Listener`].
pub struct Listener {
    signal: AsyncFd<OwnedFd>,
    listener: crate::Listener,
}

impl Listener {
    /// Takes over a blocking listener.
    pub fn new(mut listener: crate::Listener) -> io::Result<Self> {
        listener.set_nonblocking(true);
        Ok(Self { signal: watch(listener.as_fd().try_clone_to_owned()?)?, listener })
    }

    /// Cancelling it loses no channel.
    pub async fn accept(&mut self) -> io::Result<Channel> {
        Channel::new(
            poll_fn(|context| attempt(&self.signal, context, || self.listener.accept())).await?,
        )
    }
}

/// See [`crate::Channel`].
pub struct Channel {
    reader: Reader,
    writer: Writer,
}

impl Channel {
    /// Takes over a blocking channel.
    pub fn new(mut channel: crate::Channel) -> io::Result<Self> {
        channel.set_nonblocking(true);
        let (reader, writer) = channel.split();
        Ok(Self {
            reader: Reader {
                signal: watch(reader.endpoint.readiness(Half::Reader)?.clone())?,
                reader,
            },
            writer: Writer {
                signal: watch(writer.endpoint.readiness(Half::Writer)?.clone())?,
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

    /// The receiving half, for whole messages.
    pub fn reader(&mut self) -> &mut Reader {
        &mut self.reader
    }

    /// The sending half, likewise.
    pub fn writer(&mut self) -> &mut Writer {
        &mut self.writer
    }

    /// For reading in one task and writing in another.
    pub fn split(self) -> (Reader, Writer) {
        (self.reader, self.writer)
    }
}

/// See [`crate::Reader`].
pub struct Reader {
    signal: AsyncFd<Arc<ReadinessFd>>,
    reader: crate::Reader,
}

impl Reader {
    /// See [`crate::Reader::recv`]. Cancelling it loses nothing.
    pub async fn recv(&mut self, message: &mut Vec<u8>) -> io::Result<bool> {
        poll_fn(|context| attempt(&self.signal, context, || self.reader.recv(message))).await
    }
}

/// See [`crate::Writer`].
pub struct Writer {
    signal: AsyncFd<Arc<ReadinessFd>>,
    writer: crate::Writer,
}

/// Cuts the stream off if it is dropped half-way through a message.
struct Sending<'a> {
    writer: &'a mut crate::Writer,
    rest: &'a [u8],
}

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        if !self.rest.is_empty() {
            let _ = self.writer.end(false);
        }
    }
}

impl Writer {
    /// Sends one message. Cancelling it sends nothing, unless the message is larger than the
    /// window: then it may cut the stream off.
    pub async fn send(&mut self, message: &[u8]) -> io::Result<()> {
        let Self { signal, writer } = self;
        poll_fn(|context| attempt(signal, context, || writer.begin(message))).await?;
        let mut sending = Sending { writer, rest: message };
        let mut resume = || sending.writer.resume(&mut sending.rest);
        // At once, since the task could be cancelled at any wait.
        match resume() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                poll_fn(|context| attempt(signal, context, &mut resume)).await
            }
            outcome => outcome,
        }
    }

    /// See [`crate::Writer::finish`].
    pub async fn finish(&mut self) -> io::Result<()> {
        poll_fn(|context| attempt(&self.signal, context, || self.writer.finish())).await
    }
}

impl AsyncRead for Reader {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let Self { signal, reader } = self.get_mut();
        attempt(signal, context, || {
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
        let Self { signal, writer } = self.get_mut();
        attempt(signal, context, || writer.write(bytes))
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
