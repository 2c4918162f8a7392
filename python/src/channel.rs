//! A channel. One thread may receive while another sends, and any thread may close it.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use senic::{Reader, Writer};

use crate::error::closed;
use crate::{buffer, wait};

/// The most bytes that one `recv` returns.
const MAX_RECV: usize = 256 << 10;

/// The most bytes in one write, so that a long transfer notices the end of its time slice.
const MAX_WRITE: usize = 256 << 10;

#[pyclass(frozen, module = "senic._native")]
pub(crate) struct Channel {
    #[pyo3(get)]
    peer: String,
    #[pyo3(get)]
    peer_uid: Option<u32>,
    #[pyo3(get)]
    peer_user: Option<String>,
    /// The halves are `None` once closed or cut off. Their locks are held only without the GIL.
    reader: Mutex<Option<Reader>>,
    writer: Mutex<Option<Writer>>,
    /// Makes the threads that wait give up their locks.
    is_closed: AtomicBool,
    /// The process that the channel belongs to.
    pid: u32,
}

#[pymethods]
impl Channel {
    fn recv(&self, python: Python, size: usize, timeout: Option<f64>) -> PyResult<Vec<u8>> {
        let mut bytes = vec![0; size.min(MAX_RECV)];
        let len = self.read(python, timeout, |reader, _| reader.read(&mut bytes))?;
        bytes.truncate(len);
        Ok(bytes)
    }

    /// Receives into `buffer[start:end]`, and returns how many bytes. Waits for the first byte. With
    /// `wants_all`, it waits for more too, but only until the end of a time slice.
    fn recv_into(
        &self,
        buffer: &Bound<PyAny>,
        start: usize,
        end: usize,
        wants_all: bool,
        timeout: Option<f64>,
    ) -> PyResult<usize> {
        buffer::write(buffer, |bytes| {
            let space =
                bytes.get_mut(start..end).ok_or(io::Error::from_raw_os_error(libc::EINVAL))?;
            self.read(buffer.py(), timeout, |reader, slice| {
                let slice = if wants_all { slice } else { Duration::ZERO };
                repeat_for(slice, space.len(), |done| reader.read(&mut space[done..]))
            })
        })
    }

    /// Returns `None` at the end of the stream.
    fn recv_message(&self, python: Python, timeout: Option<f64>) -> PyResult<Option<Vec<u8>>> {
        let mut message = Vec::new();
        let has_message = self.read(python, timeout, |reader, slice| match slice.is_zero() {
            true => reader.recv(&mut message),
            false => reader.recv_by(&mut message, Instant::now() + slice),
        })?;
        Ok(has_message.then_some(message))
    }

    /// Sends what it can of `data[start:]` in one time slice, and returns how many bytes. Waits for room for
    /// the first. With `is_part`, the bytes belong to the message that has been begun.
    fn send(
        &self,
        data: &Bound<PyAny>,
        start: usize,
        is_part: bool,
        timeout: Option<f64>,
    ) -> PyResult<usize> {
        buffer::read(data, |bytes| {
            let bytes = bytes.get(start..).unwrap_or_default();
            self.write(data.py(), timeout, |writer, slice| {
                repeat_for(slice, bytes.len(), |done| {
                    let next = &bytes[done..bytes.len().min(done + MAX_WRITE)];
                    if is_part { writer.write_part(next) } else { writer.write(next) }
                })
            })
        })
    }

    fn begin_message(&self, python: Python, size: usize, timeout: Option<f64>) -> PyResult<()> {
        self.write(python, timeout, |writer, _| writer.begin_message(size))
    }

    /// Ends the outgoing stream: cleanly, unless a message is only partly sent.
    fn shutdown(&self, python: Python) -> PyResult<()> {
        self.write(python, None, |writer, _| writer.shutdown())
    }

    /// Cuts the outgoing stream off.
    fn cut_off(&self, python: Python) {
        if self.pid == std::process::id() {
            python.detach(|| lock(&self.writer).take());
        }
    }

    fn finish(&self, python: Python, timeout: Option<f64>) -> PyResult<()> {
        self.write(python, timeout, |writer, _| writer.finish())
    }

    fn read_fileno(&self, python: Python) -> PyResult<RawFd> {
        self.read(python, None, |reader, _| Ok(reader.descriptor()?.as_raw_fd()))
    }

    fn write_fileno(&self, python: Python) -> PyResult<RawFd> {
        self.write(python, None, |writer, _| Ok(writer.descriptor()?.as_raw_fd()))
    }

    /// Unless `is_clean`, an outgoing stream that has not been ended is cut off.
    fn close(&self, python: Python, is_clean: bool) {
        if self.is_closed.swap(true, Relaxed) || self.pid != std::process::id() {
            return;
        }
        python.detach(|| {
            let writer = lock(&self.writer).take();
            let _ = writer.filter(|_| is_clean).map(|mut writer| writer.shutdown());
            lock(&self.reader).take();
        });
    }
}

impl Channel {
    pub(crate) fn new(channel: senic::Channel) -> Self {
        let (peer, peer_uid) = (channel.peer().into(), channel.peer_uid());
        let peer_user = channel.peer_user().map(String::from);
        let (reader, writer) = channel.split();
        let (reader, writer, pid) = (Some(reader).into(), Some(writer).into(), std::process::id());
        Self { peer, peer_uid, peer_user, reader, writer, is_closed: false.into(), pid }
    }

    fn read<T: Send>(
        &self,
        python: Python,
        timeout: Option<f64>,
        mut call: impl FnMut(&mut Reader, Duration) -> io::Result<T> + Send,
    ) -> PyResult<T> {
        self.with_half(python, &self.reader, timeout, |reader, slice| {
            reader.set_nonblocking(slice.is_zero());
            reader.set_timeout(Some(slice));
            call(reader, slice)
        })
    }

    fn write<T: Send>(
        &self,
        python: Python,
        timeout: Option<f64>,
        mut call: impl FnMut(&mut Writer, Duration) -> io::Result<T> + Send,
    ) -> PyResult<T> {
        self.with_half(python, &self.writer, timeout, |writer, slice| {
            writer.set_nonblocking(slice.is_zero());
            writer.set_timeout(Some(slice));
            call(writer, slice)
        })
    }

    /// Repeats `call` for as long as its time slice runs out.
    fn with_half<H: Send, T: Send>(
        &self,
        python: Python,
        half: &Mutex<Option<H>>,
        timeout: Option<f64>,
        mut call: impl FnMut(&mut H, Duration) -> io::Result<T> + Send,
    ) -> PyResult<T> {
        wait::retry(python, timeout, |slice| {
            // In the child of a fork, a lock may be held by a thread that is not there.
            if self.pid != std::process::id() {
                return Err(io::Error::other(
                    "a channel works only in the process that has opened or accepted it",
                ));
            }
            let is_open = || !self.is_closed.load(Relaxed);
            let mut half =
                is_open().then(|| lock(half)).filter(|_| is_open()).ok_or_else(closed)?;
            call(half.as_mut().ok_or(ErrorKind::BrokenPipe)?, slice).map_err(|error| {
                match error.kind() {
                    ErrorKind::TimedOut => ErrorKind::WouldBlock.into(),
                    _ => error,
                }
            })
        })
    }
}

fn lock<T>(half: &Mutex<T>) -> MutexGuard<'_, T> {
    half.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Repeats a read or a write until it has moved `total` bytes, or `slice` has passed. Taking the GIL after
/// each would cost milliseconds beside a busy thread. An error after the first byte is left for the next call.
fn repeat_for(
    slice: Duration,
    total: usize,
    mut transfer: impl FnMut(usize) -> io::Result<usize>,
) -> io::Result<usize> {
    let (start, mut done) = (Instant::now(), transfer(0)?);
    while done > 0 && done < total && start.elapsed() < slice {
        let Ok(more @ 1..) = transfer(done) else { break };
        done += more;
    }
    Ok(done)
}
