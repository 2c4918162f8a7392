//! The control socket: a Unix `SOCK_SEQPACKET` socket with one JSON message per packet.
//!
//! A client connects and sends one [`Request`]. It gets one [`Reply`], or as a listener one and
//! then another for each channel. What may be large travels as a file beside the message, so the
//! daemon never holds half a message for a slow client.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, IoSlice, IoSliceMut, Seek};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::retry_on_intr;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use senic_wire::Protection;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::admin::Admin;
use crate::status::{Path as PathStatus, Pong};
use crate::version_offer::VersionOffer;

pub const DEFAULT_SOCKET: &str = "/run/senic/senicd.sock";

/// Bytes in the longest message.
const MAX_MESSAGE: usize = 16 << 10;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum Request {
    Connect {
        peer: String,
        port: u16,
        #[serde(default)]
        choices: ChannelOptions,
    },
    Listen {
        port: u16,
        /// None is every peer.
        from: Option<Vec<String>>,
    },
    Status,
    Jobs,
    /// Answered by a document of [`Latency`](crate::latency::Latency).
    Latency {
        /// None is all.
        peer: Option<String>,
    },
    /// The same of all peers, since the daemon started.
    LatencyTotals,
    Ping {
        peer: String,
    },
    Admin(Admin),
}

/// A request as it travels.
#[derive(Serialize, Deserialize)]
struct VersionedRequest<R> {
    terms: VersionOffer,
    #[serde(flatten)]
    request: R,
}

/// For one channel.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ChannelOptions {
    pub window: Option<u64>,
    pub latency: bool,
    pub redundant: bool,
    pub unreliable: bool,
    pub protection: Protection,
    pub group: Option<String>,
    /// For the peer's answer.
    pub wait_ms: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "reply", rename_all = "snake_case")]
pub enum Reply {
    /// Comes with the channel's region and doorbell.
    Channel(ChannelInfo),
    Listening,
    Done {
        warning: Option<String>,
    },
    /// Comes with a file, for [`read_document`].
    Document,
    Pongs {
        paths: Vec<Pong>,
    },
    /// With the figures of the time under load.
    Loaded {
        path: Box<PathStatus>,
    },
    Error(Failure),
}

/// What an application is told of its channel.
#[derive(Debug, Serialize, Deserialize)]
pub struct ChannelInfo {
    pub peer: String,
    /// Of the user who opened it, for the side that accepts.
    pub uid: Option<u32>,
    pub user: Option<String>,
    pub protection: Protection,
    pub max_message: usize,
    /// Those of the daemon's workers. Any of them may carry the channel's packets.
    pub worker_cores: Vec<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    Invalid,
    UnknownPeer,
    Unreachable,
    Refused,
    PortInUse,
    Exhausted,
    Denied,
    #[serde(other)]
    Other,
}

impl FailureKind {
    pub fn because(self, message: impl ToString) -> Failure {
        Failure { kind: self, message: message.to_string() }
    }
}

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        let kind = match failure.kind {
            FailureKind::Invalid => io::ErrorKind::InvalidInput,
            FailureKind::UnknownPeer => io::ErrorKind::NotFound,
            FailureKind::Unreachable => io::ErrorKind::TimedOut,
            FailureKind::Refused => io::ErrorKind::ConnectionRefused,
            FailureKind::PortInUse => io::ErrorKind::AddrInUse,
            FailureKind::Exhausted => io::ErrorKind::QuotaExceeded,
            FailureKind::Denied => io::ErrorKind::PermissionDenied,
            FailureKind::Other => io::ErrorKind::Other,
        };
        Self::new(kind, failure)
    }
}

pub struct Connection(OwnedFd);

impl Connection {
    pub fn open(path: &Path) -> io::Result<Self> {
        let (socket, address) = (new_socket()?, SocketAddrUnix::new(path)?);
        retry_on_intr(|| net::connect(&socket, &address))?;
        Ok(Self(socket))
    }

    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        Ok((Self(one), Self(other)))
    }

    /// Never waits: it fails with `WouldBlock` if the other side is far behind.
    pub fn send(&self, message: &impl Serialize, files: &[BorrowedFd]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(files));
        let (json, flags) =
            (serde_json::to_vec(message)?, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        net::sendmsg(&self.0, &[IoSlice::new(&json)], &mut ancillary, flags)?;
        Ok(())
    }

    pub fn ask(&self, request: &Request) -> io::Result<()> {
        self.send(&VersionedRequest { terms: VersionOffer::own(), request }, &[])
    }

    /// Answers before the request has been read. Closing with that unread would reset the
    /// connection, and the client would not see the answer.
    pub fn turn_away(self, failure: Failure) {
        let _ = net::shutdown(&self.0, net::Shutdown::Read);
        let _ = (self.request(), self.send(&Reply::Error(failure), &[]));
    }

    pub fn send_document(&self, document: &impl Serialize) -> io::Result<()> {
        let mut file = File::from(memfd_create("senic-reply", MemfdFlags::CLOEXEC)?);
        let mut buffered = BufWriter::new(&file);
        serde_json::to_writer(&mut buffered, document)?;
        buffered.into_inner()?;
        file.rewind()?;
        self.send(&Reply::Document, &[file.as_fd()])
    }

    /// Never waits. Any files that came with the request are closed unseen.
    pub fn request(&self) -> io::Result<Request> {
        let VersionedRequest::<serde_json::Value> { terms, request } =
            self.receive(&mut RecvAncillaryBuffer::default(), RecvFlags::DONTWAIT)?;
        terms.check()?;
        serde_json::from_value(request).map_err(|error| terms.refusal(error).into())
    }

    /// Waits for it. A [`Reply::Error`] becomes an error.
    pub fn reply(&self) -> io::Result<(Reply, Vec<OwnedFd>)> {
        self.take_reply(RecvFlags::empty())
    }

    /// Fails with `WouldBlock` if none has come in that time.
    pub fn reply_within(&self, limit: Duration) -> io::Result<(Reply, Vec<OwnedFd>)> {
        let start = Instant::now();
        loop {
            match (self.take_reply(RecvFlags::DONTWAIT), limit.saturating_sub(start.elapsed())) {
                (Err(error), left)
                    if error.kind() == io::ErrorKind::WouldBlock && !left.is_zero() =>
                {
                    let _ = poll(
                        &mut [PollFd::new(&self.0, PollFlags::IN)],
                        Timespec::try_from(left).ok().as_ref(),
                    );
                }
                (outcome, _) => return outcome,
            }
        }
    }

    fn take_reply(&self, flags: RecvFlags) -> io::Result<(Reply, Vec<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let reply = self.receive(&mut ancillary, flags | RecvFlags::CMSG_CLOEXEC)?;
        let files = ancillary.drain().flat_map(|message| match message {
            RecvAncillaryMessage::ScmRights(files) => files.collect(),
            _ => Vec::new(),
        });
        match reply {
            Reply::Error(failure) => Err(failure.into()),
            reply => Ok((reply, files.collect())),
        }
    }

    fn receive<T: DeserializeOwned>(
        &self,
        ancillary: &mut RecvAncillaryBuffer,
        flags: RecvFlags,
    ) -> io::Result<T> {
        let mut json = vec![0; MAX_MESSAGE];
        let got = retry_on_intr(|| {
            net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut json)], ancillary, flags)
        })?;
        if got.flags.contains(ReturnFlags::TRUNC) {
            return Err(io::Error::other("a control message is limited to 16 KiB"));
        }
        if got.bytes == 0 {
            return Err(io::Error::new(io::ErrorKind::ConnectionAborted, "senicd has stopped"));
        }
        Ok(serde_json::from_slice(&json[..got.bytes])?)
    }

    /// Until the other side reads or closes, the files that it was sent count against this process.
    pub fn has_unread(&self) -> bool {
        crate::options::has_unread(&self.0)
    }

    /// The user at the other end, all of its groups, and its process if that can be seen from here.
    pub fn credentials(&self) -> io::Result<(u32, Vec<u32>, Option<u32>)> {
        let (ids, mut groups) =
            (crate::options::peer(&self.0)?, crate::options::peer_groups(&self.0)?);
        groups.push(ids.gid);
        Ok((ids.uid, groups, u32::try_from(ids.pid).ok().filter(|&pid| pid != 0)))
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub struct Acceptor(OwnedFd);

impl Acceptor {
    /// The file must not exist yet.
    pub fn bind(path: &Path) -> io::Result<Self> {
        let socket = new_socket()?;
        crate::options::refuse_rights(&socket);
        net::bind(&socket, &SocketAddrUnix::new(path)?)?;
        net::listen(&socket, 4096)?;
        Ok(Self(socket))
    }

    /// Waits for a client.
    pub fn accept(&self) -> io::Result<Connection> {
        Ok(Connection(retry_on_intr(|| net::accept_with(&self.0, SocketFlags::CLOEXEC))?))
    }
}

fn new_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

pub fn read_document<T: DeserializeOwned>(file: OwnedFd) -> io::Result<T> {
    Ok(serde_json::from_reader(BufReader::new(File::from(file)))?)
}
