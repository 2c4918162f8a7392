//! What the daemon's program gives the engine for hand-overs, and the format that they use.
//!
//! [`senic_ipc::hand_over`] shows the steps. The control thread takes them: in `control/upgrade` as the
//! old daemon, and in `control/take_over` as the new one.

pub(crate) mod format;
pub(crate) mod memory;
mod predecessor;

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

pub use predecessor::Predecessor;
use senic_ipc::control::{Acceptor, Connection};

/// A daemon's listening sockets, which pass to the next daemon.
pub struct Listeners {
    /// The control socket, with its path.
    pub control: (PathBuf, Arc<Acceptor>),
    /// The metrics listener, with its configured address.
    pub metrics: Option<(SocketAddr, OwnedFd)>,
}

/// What an engine needs in order to be upgraded.
pub struct Supervised {
    /// The socket to the process that can start a new daemon.
    pub supervisor: Arc<Connection>,
    /// What the program listens on.
    pub listeners: Listeners,
    /// Called when a new daemon has the node. This one should then exit, and leave its socket's file.
    pub on_handed_over: Box<dyn FnOnce() + Send>,
}
