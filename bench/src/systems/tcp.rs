//! A kernel TCP connection, which blocks or spins.

use std::io::{self, IoSlice, Read, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::Result;
use rustix::net::sockopt::{Timeout, set_socket_linger, set_socket_timeout};
use senic_lab::Pattern;

use crate::trial::{SETUP_TIMEOUT, Side};
use crate::workload::Connection;

/// One end of a TCP connection, which blocks or busy-polls as the trial's tuning says.
pub(super) struct Stream<'a> {
    socket: TcpStream,
    side: &'a Side<'a>,
}

impl<'a> Stream<'a> {
    pub(super) fn open(side: &'a Side) -> Result<Self> {
        let listener = TcpListener::bind(side.address(side.node))?;
        set_socket_timeout(&listener, Timeout::Recv, Some(SETUP_TIMEOUT))?;
        side.wait_for_other_side()?;
        let socket = if side.node == 0 {
            TcpStream::connect_timeout(&side.address(1), SETUP_TIMEOUT)?
        } else {
            listener.accept()?.0
        };
        socket.set_nodelay(!side.trial.tuning.nagle)?;
        socket.set_nonblocking(side.spins())?;
        socket.set_read_timeout(Some(SETUP_TIMEOUT))?;
        socket.set_write_timeout(Some(SETUP_TIMEOUT))?;
        // With a linger time of zero, closing resets the connection, and leaves no bytes to drain
        // during the next trial.
        set_socket_linger(&socket, Some(std::time::Duration::ZERO))?;
        Ok(Self { socket, side })
    }

    /// Repeats a call that would block, until it completes or the trial stops.
    #[inline]
    fn retry(&self, mut call: impl FnMut(&TcpStream) -> io::Result<usize>) -> io::Result<usize> {
        loop {
            match call(&self.socket) {
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                Err(_) if self.side.is_stopped() => return Err(io::ErrorKind::TimedOut.into()),
                Err(_) => self.side.spin_once(),
                result => return result,
            }
        }
    }
}

impl Read for Stream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(|mut socket| socket.read(buffer))
    }
}

impl Write for Stream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(|mut socket| socket.write(bytes))
    }

    fn write_vectored(&mut self, pieces: &[IoSlice]) -> io::Result<usize> {
        self.retry(|mut socket| socket.write_vectored(pieces))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The system `tcp`: a TCP connection without encryption.
pub(super) struct Plain<'a> {
    stream: Stream<'a>,
    buffer: Vec<u8>,
    /// Bytes received so far, which is the stream offset of the next byte.
    received: u64,
}

impl<'a> Plain<'a> {
    pub(super) fn new(stream: Stream<'a>) -> Self {
        Self { stream, buffer: vec![0; Pattern::LONGEST], received: 0 }
    }
}

impl Connection for Plain<'_> {
    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.stream.write_all(bytes)?)
    }

    fn receive(&mut self, mut take: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        let len = self.stream.read(&mut self.buffer)?;
        take(self.received, &self.buffer[..len])?;
        self.received += len as u64;
        Ok(())
    }
}
