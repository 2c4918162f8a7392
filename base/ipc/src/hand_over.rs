//! The sockets by which a daemon has its successor started, and hands the node over to it.
//!
//! ```text
//!  supervisor              old daemon                    new daemon
//!      | <--- Start -----------|
//!      |------------------- starts it ---------------------> |
//!                              | <--------- Offer -----------|
//!                              |--------- inventory -------> |  reads its files, opens its rails
//!                              | <-------- Prepared ---------|
//!             stops its workers|--------- snapshot --------> |  maps the channels
//!                              | <------- TakingOver --------|  the point of no return
//!                              | <--------- Running ---------|
//!                         exits
//! ```
//!
//! Until it has sent `TakingOver`, the new daemon reads no packet and writes to no ring, so the old one
//! can go on. The supervisor is never replaced, so [`ToSupervisor`] and the first two kinds of
//! [`Report`] must stay as they are in every release.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, Shutdown};
use senic_wire::Versions;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::control::{Connection, write_document};

/// The versions of the inventory's and the snapshot's format that this release reads and writes.
pub const FORMATS: Versions = Versions::FIRST;

/// What a daemon tells the process that has started it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToSupervisor {
    /// The daemon serves its clients.
    Ready,
    /// Start a new daemon, and give it the socket that comes with this message.
    Start,
    /// The hand-over has failed: kill the new daemon.
    Abort,
}

/// What the new daemon tells the old one.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Report {
    /// The new daemon has given up, or the supervisor could not start it.
    Failed {
        cause: String,
    },
    Offer {
        release: String,
        formats: Versions,
    },
    /// All that is slow has been done.
    Prepared,
    TakingOver,
    /// The new daemon's filter has replaced the old one's.
    Running,
}

/// What the old daemon sends: any number of `Files`, and then the document that refers to them.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Packet {
    /// This many descriptors come with the packet.
    Files(usize),
    /// A memfd with JSON comes with the packet.
    Document,
}

/// Stands in a document for a descriptor: its position among those that were sent ahead.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FileRef(usize);

/// Receives one message and its descriptors. Fails with `TimedOut` at `deadline`, and with
/// `ConnectionAborted` if the other side has closed the socket.
pub fn receive<T: DeserializeOwned>(
    socket: &Connection,
    deadline: Instant,
) -> io::Result<(T, Vec<OwnedFd>)> {
    retry_until(socket, PollFlags::IN, deadline, || socket.receive_with_files(RecvFlags::DONTWAIT))
}

/// Refuses all further messages, and returns the one that has come meanwhile, if any. So a message has
/// either been received, or its sender has got an error.
pub fn refuse_further(socket: &Connection) -> Option<Report> {
    let _ = rustix::net::shutdown(socket, Shutdown::Read);
    // If the other side has died with messages unread, the first call only reports that.
    (0..2).find_map(|_| Some(socket.receive_with_files(RecvFlags::DONTWAIT).ok()?.0))
}

fn retry_until<T>(
    socket: &Connection,
    ready: PollFlags,
    deadline: Instant,
    attempt: impl Fn() -> io::Result<T>,
) -> io::Result<T> {
    loop {
        match attempt() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
        let left =
            deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut)?;
        let _ = poll(&mut [PollFd::new(socket, ready)], Timespec::try_from(left).ok().as_ref());
    }
}

/// Sends one document, with its descriptors ahead of it.
pub struct DocumentSender<'a> {
    socket: &'a Connection,
    deadline: Instant,
    files_sent: usize,
}

impl<'a> DocumentSender<'a> {
    pub fn new(socket: &'a Connection, deadline: Instant) -> Self {
        Self { socket, deadline, files_sent: 0 }
    }

    pub fn attach(&mut self, file: impl AsFd) -> io::Result<FileRef> {
        self.send_files([file.as_fd()]).map(|[file]| file)
    }

    /// Attaches two descriptors with one system call.
    pub fn attach_pair(&mut self, one: impl AsFd, other: impl AsFd) -> io::Result<[FileRef; 2]> {
        self.send_files([one.as_fd(), other.as_fd()])
    }

    fn send_files<const N: usize>(&mut self, files: [BorrowedFd; N]) -> io::Result<[FileRef; N]> {
        self.send(&Packet::Files(N), &files)?;
        self.files_sent += N;
        Ok(std::array::from_fn(|index| FileRef(self.files_sent - N + index)))
    }

    pub fn finish(self, document: &impl Serialize) -> io::Result<()> {
        self.send(&Packet::Document, &[write_document(document)?.as_fd()])
    }

    fn send(&self, packet: &Packet, files: &[BorrowedFd]) -> io::Result<()> {
        retry_until(self.socket, PollFlags::OUT, self.deadline, || self.socket.send(packet, files))
    }
}

/// The descriptors that have come with a document. Those that are not taken close with this value.
pub struct Files(Vec<Option<OwnedFd>>);

impl Files {
    pub fn take(&mut self, FileRef(index): FileRef) -> io::Result<OwnedFd> {
        let file = self.0.get_mut(index).and_then(Option::take);
        file.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "a descriptor is missing"))
    }
}

/// Receives what a [`DocumentSender`] sends.
pub fn receive_document<T: DeserializeOwned>(
    socket: &Connection,
    deadline: Instant,
) -> io::Result<(T, Files)> {
    let mut all = Vec::new();
    loop {
        match receive(socket, deadline)? {
            (Packet::Files(count), files) if files.len() == count => {
                all.extend(files.into_iter().map(Some))
            }
            (Packet::Document, mut files) if files.len() == 1 => {
                let mut json = Vec::new();
                File::from(files.remove(0)).read_to_end(&mut json)?;
                return Ok((serde_json::from_slice(&json)?, Files(all)));
            }
            // The kernel drops the descriptors that the receiver has no room for.
            _ => return Err(rustix::io::Errno::MFILE.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_point_of_no_return_is_passed_on_both_sides_or_on_neither() {
        let (old, new) = Connection::pair().unwrap();
        assert!(refuse_further(&old).is_none());
        assert!(new.send(&Report::TakingOver, &[]).is_err());

        let (old, new) = Connection::pair().unwrap();
        old.send(&Packet::Document, &[]).unwrap();
        new.send(&Report::TakingOver, &[]).unwrap();
        drop(new);
        assert!(matches!(refuse_further(&old), Some(Report::TakingOver)));
    }
}
