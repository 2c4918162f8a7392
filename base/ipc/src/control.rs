//! The control socket: a Unix `SOCK_SEQPACKET` socket with one JSON message per packet.
//!
//! A client connects, sends one [`Request`] and gets one [`Reply`]. A listener then gets a further
//! reply for each incoming channel. A reply that may be large is passed as a memfd beside the
//! message, so the daemon never holds half a message for a slow client.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, IoSlice, IoSliceMut, Seek};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::retry_on_intr;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use senic_wire::{EndpointAddress, Protection};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::admin::Admin;
use crate::status::{Path as PathStatus, Pong};
use crate::version_offer::VersionOffer;

pub const DEFAULT_SOCKET: &str = "/run/senic/senicd.sock";

/// Where programs find the daemon: `$SENIC_SOCKET`, or else [`DEFAULT_SOCKET`].
pub fn socket_path() -> PathBuf {
    std::env::var_os("SENIC_SOCKET").unwrap_or(DEFAULT_SOCKET.into()).into()
}

/// Bytes in the longest message.
const MAX_MESSAGE: usize = 16 << 10;

/// What a client asks of the daemon.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum Request {
    /// Opens a channel to a port on the peer of this name.
    Connect {
        peer: String,
        port: u16,
        #[serde(default)]
        choices: ChannelOptions,
    },
    /// Accepts channels on a port for as long as the connection stays open.
    Listen {
        port: u16,
        /// The names of the peers that may connect; `None` admits every peer.
        from: Option<Vec<String>>,
    },
    /// Like `Listen`, on a free port that the daemon chooses. Answered by [`Reply::ListeningOn`].
    ListenAny {
        from: Option<Vec<String>>,
    },
    /// Opens an endpoint. Answered by [`Reply::Endpoint`].
    OpenEndpoint,
    /// Answered by [`Reply::Done`] if the daemon has endpoints. It opens none.
    ProbeEndpoints,
    /// Answered by a document that holds a [`Status`](crate::status::Status).
    Status,
    /// Answered by a document that holds [`Events`](crate::events::Events).
    Events,
    /// Answered by a document that holds [`Jobs`](crate::jobs::Jobs).
    Jobs,
    /// Asks for recent round-trip times. Answered by a document that holds a
    /// [`Latency`](crate::latency::Latency).
    Latency {
        /// The peer to report on; `None` means all peers.
        peer: Option<String>,
    },
    /// Asks for the round-trip times to all peers since the daemon started. Answered like
    /// `Latency`.
    LatencyTotals,
    /// Measures a round trip on each path to a peer. Answered by [`Reply::Pongs`].
    Ping {
        peer: String,
    },
    Admin(Admin),
}

/// A request as it is sent on the socket, together with the versions that the client supports.
#[derive(Serialize, Deserialize)]
struct VersionedRequest<R> {
    #[serde(rename = "terms")]
    offer: VersionOffer,
    #[serde(flatten)]
    request: R,
}

/// The options that a client asks for when it opens a channel. Those without a comment are as in
/// [`ChannelParams`](senic_wire::ChannelParams).
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ChannelOptions {
    /// The flow-control window in bytes; `None` leaves it to the daemon's configuration.
    pub window: Option<u64>,
    pub latency: bool,
    pub redundant: bool,
    pub unreliable: bool,
    pub protection: Protection,
    pub group: Option<String>,
    /// How long to wait for the peer's answer; `None` means the default.
    pub wait_ms: Option<u64>,
    /// Whether a signal interrupts the application's waits. That is not the daemon's concern.
    #[serde(skip)]
    pub interruptible: bool,
}

/// What the daemon sends to a client.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "reply", rename_all = "snake_case")]
pub enum Reply {
    /// A channel has been opened or accepted. Two descriptors come with the message: the channel's
    /// region and its doorbell.
    Channel(ChannelInfo),
    /// An endpoint has been opened. Its region and its doorbell come with the message.
    Endpoint(EndpointInfo),
    /// The client now holds the port that it asked for.
    Listening,
    /// The client now holds this port.
    ListeningOn {
        port: u16,
    },
    /// An administrator's command has succeeded, possibly with a warning to display.
    Done {
        warning: Option<String>,
        /// What the command has changed, for the commands that cannot know that beforehand.
        summary: Option<String>,
    },
    /// The answer is JSON in a memfd that comes with the message. [`read_document`] reads it.
    Document,
    /// The answer to a ping, with one entry for each path.
    Pongs {
        paths: Vec<Pong>,
    },
    /// A load test has ended. `path` has the path's statistics for the time under load.
    Loaded {
        path: Box<PathStatus>,
    },
    Error(Failure),
}

/// What the daemon tells an application about a new channel.
#[derive(Debug, Serialize, Deserialize)]
pub struct ChannelInfo {
    /// The name of the node at the other end.
    pub peer: String,
    /// The uid, on the peer, of the user who opened the channel. `None` on the side that opened it.
    pub uid: Option<u32>,
    /// The name of the user with that `uid`, if the peer sent one.
    pub user: Option<String>,
    pub protection: Protection,
    /// Bytes in the longest message that the channel carries.
    pub max_message: usize,
    /// The cores that the daemon's workers run on. Any worker may carry the channel's packets.
    pub worker_cores: Vec<usize>,
}

/// What the daemon tells an application about a new endpoint.
#[derive(Debug, Serialize, Deserialize)]
pub struct EndpointInfo {
    pub address: EndpointAddress,
    /// The cores that the daemon's workers run on.
    pub worker_cores: Vec<usize>,
}

/// Why a request failed: a kind for programs, and a message for people.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

/// The category of a [`Failure`], which a client maps to an [`io::ErrorKind`].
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
    /// Any other failure, including a kind that only a later release knows.
    #[serde(other)]
    Other,
}

impl FailureKind {
    /// Makes a failure of this kind with the given message.
    pub fn with_message(self, message: impl ToString) -> Failure {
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

/// Either end of a connection to the control socket.
pub struct Connection(OwnedFd);

impl Connection {
    pub fn open(path: &Path) -> io::Result<Self> {
        let (socket, address) = (new_socket()?, SocketAddrUnix::new(path)?);
        retry_on_intr(|| net::connect(&socket, &address))?;
        Ok(Self(socket))
    }

    /// Connects to the daemon at `path` and sends it a request. Fails with `NotConnected` if no daemon
    /// runs there.
    pub fn to_daemon(path: &Path, request: &Request) -> io::Result<Self> {
        let connection = Self::open(path).map_err(|error| {
            let (kind, hint) = match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
                    (io::ErrorKind::NotConnected, "senicd is not running")
                }
                other => (other, "cannot reach senicd"),
            };
            io::Error::new(kind, format!("{hint} at {}: {error}", path.display()))
        })?;
        connection.ask(request).map(|()| connection)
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

    /// Sends one message with up to two descriptors. Never blocks: fails with `WouldBlock` if the
    /// other side has left too much unread.
    pub fn send(&self, message: &impl Serialize, files: &[BorrowedFd]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(files));
        let (json, flags) =
            (serde_json::to_vec(message)?, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        net::sendmsg(&self.0, &[IoSlice::new(&json)], &mut ancillary, flags)?;
        Ok(())
    }

    /// Sends a request, with this release's version offer.
    pub fn ask(&self, request: &Request) -> io::Result<()> {
        match self.send(&VersionedRequest { offer: VersionOffer::own(), request }, &[]) {
            // The daemon rejected the connection before reading the request. Its reply says why.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            sent => sent,
        }
    }

    /// Rejects a client whose request has not been read yet. The request is read and discarded,
    /// because closing with unread data would reset the connection and hide the reply.
    pub fn reject(self, failure: Failure) {
        let _ = net::shutdown(&self.0, net::Shutdown::Read);
        let _ = (self.request(), self.send(&Reply::Error(failure), &[]));
    }

    /// Sends a [`Reply::Document`], with `document` as JSON in a memfd.
    pub fn send_document(&self, document: &impl Serialize) -> io::Result<()> {
        self.send(&Reply::Document, &[write_document(document)?.as_fd()])
    }

    /// Receives a request and checks its version offer. Never blocks. Any descriptors that came
    /// with the request are closed unused.
    pub fn request(&self) -> io::Result<Request> {
        let VersionedRequest::<serde_json::Value> { offer, request } =
            self.receive(&mut RecvAncillaryBuffer::default(), RecvFlags::DONTWAIT)?;
        offer.check()?;
        serde_json::from_value(request).map_err(|error| offer.failure(error).into())
    }

    /// Waits for a reply, and returns it with its descriptors. A [`Reply::Error`] becomes an `Err`.
    pub fn reply(&self) -> io::Result<(Reply, Vec<OwnedFd>)> {
        self.receive_reply(RecvFlags::empty())
    }

    /// Like [`reply`](Self::reply), but fails with `WouldBlock` if none comes within `timeout`.
    pub fn reply_within(&self, timeout: Duration) -> io::Result<(Reply, Vec<OwnedFd>)> {
        let start = Instant::now();
        loop {
            match (self.receive_reply(RecvFlags::DONTWAIT), timeout.saturating_sub(start.elapsed()))
            {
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

    fn receive_reply(&self, flags: RecvFlags) -> io::Result<(Reply, Vec<OwnedFd>)> {
        match self.receive_with_files(flags)? {
            (Reply::Error(failure), _) => Err(failure.into()),
            reply => Ok(reply),
        }
    }

    /// Receives one message with up to two descriptors.
    pub(crate) fn receive_with_files<T: DeserializeOwned>(
        &self,
        flags: RecvFlags,
    ) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let message = self.receive(&mut ancillary, flags | RecvFlags::CMSG_CLOEXEC)?;
        let files = ancillary.drain().flat_map(|message| match message {
            RecvAncillaryMessage::ScmRights(files) => files.collect(),
            _ => Vec::new(),
        });
        Ok((message, files.collect()))
    }

    fn receive<T: DeserializeOwned>(
        &self,
        ancillary: &mut RecvAncillaryBuffer,
        flags: RecvFlags,
    ) -> io::Result<T> {
        let mut json = vec![0; MAX_MESSAGE];
        let received = retry_on_intr(|| {
            net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut json)], ancillary, flags)
        })?;
        if received.flags.contains(ReturnFlags::TRUNC) {
            return Err(io::Error::other("a control message is limited to 16 KiB"));
        }
        if received.bytes == 0 {
            return Err(io::Error::new(io::ErrorKind::ConnectionAborted, "senicd has stopped"));
        }
        Ok(serde_json::from_slice(&json[..received.bytes])?)
    }

    /// Lets at least `count` short messages wait unread. Without `CAP_NET_ADMIN`, `net.core.wmem_max`
    /// caps that.
    pub fn make_room_for(&self, count: usize) {
        // The kernel doubles the size, and charges a short message up to twice this.
        let bytes = count * 1024;
        let _ = rustix::net::sockopt::set_socket_send_buffer_size_force(&self.0, bytes)
            .or_else(|_| rustix::net::sockopt::set_socket_send_buffer_size(&self.0, bytes));
    }

    /// Whether the other side has yet to read something that was sent to it. Until it reads or
    /// closes, the descriptors in those messages count against this process's limit.
    pub fn has_unread(&self) -> bool {
        crate::sockopt::has_unread(&self.0)
    }

    /// Returns the other side's uid, all of its group ids, and its pid. The pid is `None` if that
    /// process is not visible in this PID namespace.
    pub fn credentials(&self) -> io::Result<(u32, Vec<u32>, Option<u32>)> {
        let (ids, mut groups) =
            (crate::sockopt::peer_credentials(&self.0)?, crate::sockopt::peer_groups(&self.0)?);
        groups.push(ids.gid);
        Ok((ids.uid, groups, u32::try_from(ids.pid).ok().filter(|&pid| pid != 0)))
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<OwnedFd> for Connection {
    fn from(socket: OwnedFd) -> Self {
        Self(socket)
    }
}

/// The daemon's listening control socket.
pub struct Acceptor(OwnedFd);

impl AsFd for Acceptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<OwnedFd> for Acceptor {
    fn from(socket: OwnedFd) -> Self {
        Self(socket)
    }
}

impl Acceptor {
    /// Listens at `path`, which must not exist yet.
    pub fn bind(path: &Path) -> io::Result<Self> {
        let socket = new_socket()?;
        crate::sockopt::refuse_passed_fds(&socket);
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

/// Returns a memfd that holds `document` as JSON.
pub(crate) fn write_document(document: &impl Serialize) -> io::Result<File> {
    let mut file = File::from(memfd_create("senic-document", MemfdFlags::CLOEXEC)?);
    let mut buffered = BufWriter::new(&file);
    serde_json::to_writer(&mut buffered, document)?;
    buffered.into_inner()?;
    file.rewind().map(|()| file)
}

/// Parses the memfd that came with a [`Reply::Document`].
pub fn read_document<T: DeserializeOwned>(file: OwnedFd) -> io::Result<T> {
    Ok(serde_json::from_reader(BufReader::new(File::from(file)))?)
}
