//! Opens and accepts channels. `socket` is the path of the daemon's control socket, or `None` for the default.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use senic::{Class, Client, Options};

use crate::channel::Channel;
use crate::error::{closed, to_python};
use crate::wait;

fn client(socket: Option<PathBuf>) -> Client {
    socket.map_or_else(Client::default, Client::new)
}

/// The names of this node and of its peers.
#[pyfunction]
pub(crate) fn node(python: Python, socket: Option<PathBuf>) -> PyResult<(String, Vec<String>)> {
    let client = client(socket);
    wait::for_daemon(python, move || client.node()).map(|node| (node.name, node.peers))
}

/// A channel that is being opened.
#[pyclass(frozen, module = "senic._native")]
pub(crate) struct Connecting(senic::Connecting);

#[pymethods]
impl Connecting {
    #[new]
    fn new(
        python: Python,
        socket: Option<PathBuf>,
        address: (String, u16),
        timeout: Option<Duration>,
        window: Option<u64>,
        latency: bool,
        group: Option<&str>,
    ) -> PyResult<Self> {
        let options = Options::default().class(if latency { Class::Latency } else { Class::Bulk });
        let options = timeout.into_iter().fold(options, Options::timeout);
        let options = window.into_iter().fold(options, Options::window);
        let (client, options) = (client(socket), group.into_iter().fold(options, Options::group));
        let started = python.detach(|| client.start_connect(&address.0, address.1, &options));
        started.map(Self).map_err(|error| to_python(&error))
    }

    fn fileno(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }

    fn finish(&self, python: Python, timeout: Option<f64>) -> PyResult<Channel> {
        wait::retry(python, timeout, |slice| {
            wait::until_readable(&self.0, slice);
            self.0.finish().map(Channel::new)
        })
    }
}

#[pyclass(frozen, module = "senic._native")]
pub(crate) struct Listener {
    #[pyo3(get)]
    port: u16,
    /// `None` once closed. The lock is held only with the GIL, so the child of a `fork` finds it free.
    listener: Mutex<Option<Arc<senic::Listener>>>,
}

#[pymethods]
impl Listener {
    #[new]
    fn new(
        python: Python,
        socket: Option<PathBuf>,
        port: Option<u16>,
        peers: Option<Vec<String>>,
    ) -> PyResult<Self> {
        let client = client(socket);
        let mut listener = wait::for_daemon(python, move || client.listen_with(port, peers))?;
        listener.set_nonblocking(true);
        Ok(Self { port: listener.port(), listener: Some(listener.into()).into() })
    }

    fn fileno(&self) -> RawFd {
        self.lock().as_ref().map_or(-1, |listener| listener.as_fd().as_raw_fd())
    }

    fn accept(&self, python: Python, timeout: Option<f64>) -> PyResult<Channel> {
        let listener = self.lock().as_ref().map(Arc::downgrade).unwrap_or_default();
        wait::retry(python, timeout, |slice| -> io::Result<_> {
            wait::until_readable(listener.upgrade().ok_or_else(closed)?, slice);
            listener.upgrade().ok_or_else(closed)?.accept().map(Channel::new)
        })
    }

    fn close(&self) {
        self.lock().take();
    }
}

impl Listener {
    fn lock(&self) -> MutexGuard<'_, Option<Arc<senic::Listener>>> {
        self.listener.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
