//! The new daemon's handle to the old one.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, pidfd_send_signal};
use senic_config::Config;
use senic_ipc::control::Connection;
use senic_ipc::hand_over::{FORMATS, Files, Report, receive_document};
use senic_wire::RELEASE;

use super::Listeners;
use super::format::{Inventory, Snapshot};
use crate::{keys, with_context};

/// How long the old daemon may take to answer. It gives up on the new one sooner.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

/// The daemon that runs the node, and its inventory.
pub struct Predecessor {
    socket: Arc<Connection>,
    pub(crate) inventory: Inventory,
    /// The inventory's descriptors.
    pub(crate) files: Files,
    /// A pidfd, which is readable when the old daemon has exited.
    pub(crate) process: Arc<OwnedFd>,
}

impl Predecessor {
    /// Asks the old daemon for its inventory. Fails if `config` is not that of the same node.
    pub fn meet(socket: Arc<Connection>, config: &Config) -> io::Result<Self> {
        crate::check(config)?;
        socket.send(&Report::Offer { release: RELEASE.into(), formats: FORMATS }, &[])?;
        let (inventory, mut files): (Inventory, _) = receive(&socket)?;
        if inventory.name != config.name {
            let name = inventory.name;
            return Err(io::Error::other(format!(
                "the node is {name}; a new `name` takes a restart"
            )));
        }
        let key = keys::load(config, None)?.identity.public_key().to_string();
        if inventory.public_key.as_ref().is_some_and(|running| *running != key) {
            return Err(io::Error::other(
                "the node's key has changed; run `senicctl reload` first",
            ));
        }
        // Each doubling of the descriptor table waits for an RCU grace period, so it is grown now.
        let room = (2 * inventory.descriptors).try_into().unwrap_or(0);
        let _ = rustix::io::fcntl_dupfd_cloexec(&*socket, room);
        let process = files.take(inventory.process)?.into();
        Ok(Self { socket, inventory, files, process })
    }

    /// The old daemon's listening sockets. Only the first call succeeds.
    pub fn take_listeners(&mut self) -> io::Result<Listeners> {
        let Inventory { control_socket: (path, control), metrics, .. } = &self.inventory;
        let control = (path.into(), Arc::new(self.files.take(*control)?.into()));
        let metrics =
            metrics.map(|(address, file)| self.files.take(file).map(|file| (address, file)));
        Ok(Listeners { control, metrics: metrics.transpose()? })
    }

    /// Has the old daemon stop its workers, and returns its state.
    pub(crate) fn ask_for_snapshot(&self) -> io::Result<(Snapshot, Files)> {
        self.report(Report::Prepared)?;
        receive(&self.socket)
    }

    pub(crate) fn report(&self, report: Report) -> io::Result<()> {
        let sent = self.socket.send(&report, &[]);
        sent.map_err(|error| with_context("the running senicd has given the hand-over up", error))
    }

    /// Waits for the old daemon to exit. If that takes longer than `timeout`, it is killed.
    pub(crate) fn wait_for_exit(process: &OwnedFd, timeout: Duration) {
        let mut exited = [PollFd::new(process, PollFlags::IN)];
        if poll(&mut exited, Timespec::try_from(timeout).ok().as_ref()) != Ok(1) {
            let _ = pidfd_send_signal(process, Signal::KILL);
            let _ = poll(&mut exited, Some(&Timespec { tv_sec: 1, tv_nsec: 0 }));
        }
    }
}

fn receive<T: serde::de::DeserializeOwned>(socket: &Connection) -> io::Result<(T, Files)> {
    receive_document(socket, Instant::now() + ANSWER_TIMEOUT)
        .map_err(|error| with_context("cannot read the hand-over", error))
}
