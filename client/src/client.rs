//! Asking the daemon for channels.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use senic_ipc::control::{Choices, Connection, DEFAULT_SOCKET, Reply, Request};

use crate::endpoint::Endpoint;
use crate::{Channel, Driver};

/// The way to a node's senic. It holds no connection, and is cheap to clone.
#[derive(Clone)]
pub struct Client(Way);

#[derive(Clone)]
enum Way {
    Daemon(PathBuf),
    Embedded(Arc<dyn Driver>),
}

/// Choices for one channel, in both directions. What is not set comes from the daemon's configuration.
#[derive(Clone, Debug, Default)]
pub struct Options(Choices);

/// What a channel is tuned for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Class {
    /// It fills all rails, and shares them evenly with other such channels.
    #[default]
    Bulk,
    /// It goes before bulk and takes the fastest path. Up to 16 KiB leave whole on that one.
    Latency,
}

/// What is done to a channel's bytes on the wire. Either way, nobody can change them unnoticed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protection {
    /// Only the two nodes can read them.
    #[default]
    Encrypt,
    /// Anyone on the way can read them.
    Authenticate,
}

impl Options {
    /// The bytes that can be under way or unread in each direction: 4 KiB to 512 MiB, rounded up
    /// to a power of two. To fill the rails it should be twice their summed rate times their
    /// longest round trip.
    #[must_use]
    pub fn window(self, bytes: u64) -> Self {
        Self(Choices { window: Some(bytes), ..self.0 })
    }

    /// The default is [`Class::Bulk`].
    #[must_use]
    pub fn class(self, class: Class) -> Self {
        Self(Choices { latency: class == Class::Latency, ..self.0 })
    }

    /// Sends everything on two paths, and takes the first to arrive. A rail's failure then causes
    /// no delay at all, for twice the traffic.
    #[must_use]
    pub fn redundant(self, redundant: bool) -> Self {
        Self(Choices { redundant, ..self.0 })
    }

    /// Never resends. Each message arrives whole or not at all, at most once, and in any order.
    /// It is limited to a quarter of the window and to 1 MiB. A reader that is a window behind
    /// loses messages, and does not slow the writer.
    #[must_use]
    pub fn unreliable(self, unreliable: bool) -> Self {
        Self(Choices { unreliable, ..self.0 })
    }

    /// A peer refuses [`Protection::Authenticate`] unless its configuration allows it for the port.
    #[must_use]
    pub fn protection(self, protection: Protection) -> Self {
        let protection = match protection {
            Protection::Encrypt => senic_wire::Protection::Encrypt,
            Protection::Authenticate => senic_wire::Protection::Authenticate,
        };
        Self(Choices { protection, ..self.0 })
    }

    /// Keeps to the rails of a `[[group]]` in the configuration, for as long as one of them works.
    #[must_use]
    pub fn group(self, name: &str) -> Self {
        Self(Choices { group: Some(name.into()), ..self.0 })
    }
}

impl Default for Client {
    /// The daemon at `$SENIC_SOCKET`, or else at `/run/senic/senicd.sock`.
    fn default() -> Self {
        Self::new(std::env::var_os("SENIC_SOCKET").unwrap_or(DEFAULT_SOCKET.into()))
    }
}

impl Client {
    /// The daemon whose control socket is at this path.
    pub fn new(socket: impl Into<PathBuf>) -> Self {
        Self(Way::Daemon(socket.into()))
    }

    #[doc(hidden)]
    pub fn embedded(driver: Arc<dyn Driver>) -> Self {
        Self(Way::Embedded(driver))
    }

    /// Opens a channel to a port on the peer of that name.
    ///
    /// # Errors
    /// `NotFound` for an unknown peer, `ConnectionRefused` if nothing listens there, `TimedOut`
    /// if the peer does not answer in 8 s, `NotConnected` if the daemon is not running,
    /// `PermissionDenied` if either node's access rules forbid it.
    pub fn connect(&self, peer: &str, port: u16) -> io::Result<Channel> {
        self.connect_with(peer, port, &Options::default())
    }

    /// Like [`connect`](Self::connect), with choices.
    pub fn connect_with(&self, peer: &str, port: u16, options: &Options) -> io::Result<Channel> {
        let request = Request::Connect { peer: peer.into(), port, choices: options.0.clone() };
        self.channel(self.ask(&request)?.reply()?)
    }

    /// Takes a port, for channels from any peer. These ports are senic's own, apart from UDP's.
    ///
    /// # Errors
    /// `AddrInUse` if another listener has the port, `PermissionDenied` if it is not this user's.
    pub fn listen(&self, port: u16) -> io::Result<Listener> {
        self.listener(port, None)
    }

    /// Like [`listen`](Self::listen), but all peers other than these are refused.
    pub fn listen_from(&self, port: u16, peers: &[impl AsRef<str>]) -> io::Result<Listener> {
        self.listener(port, Some(peers.iter().map(|peer| peer.as_ref().into()).collect()))
    }

    fn listener(&self, port: u16, from: Option<Vec<String>>) -> io::Result<Listener> {
        let connection = self.ask(&Request::Listen { port, from })?;
        connection.reply()?;
        Ok(Listener { client: self.clone(), connection })
    }

    #[doc(hidden)]
    pub fn ask(&self, request: &Request) -> io::Result<Connection> {
        let connection = match &self.0 {
            Way::Embedded(driver) => driver.connection()?,
            Way::Daemon(path) => Connection::open(path).map_err(|error| {
                let (kind, hint) = match error.kind() {
                    io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
                        (io::ErrorKind::NotConnected, "senicd is not running")
                    }
                    other => (other, "cannot reach senicd"),
                };
                io::Error::new(kind, format!("{hint} at {}: {error}", path.display()))
            })?,
        };
        match connection.send(request, &[]) {
            // The daemon has turned it away, and its reply says why.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(connection),
            sent => sent.map(|()| connection),
        }
    }

    fn channel(&self, (reply, files): (Reply, Vec<OwnedFd>)) -> io::Result<Channel> {
        let (Reply::Channel(particulars), Ok([memory, bell])) = (reply, <[_; 2]>::try_from(files))
        else {
            return Err(io::Error::other("no channel came; is this process out of descriptors?"));
        };
        let driver = match &self.0 {
            Way::Daemon(_) => None,
            Way::Embedded(driver) => Some(driver.clone()),
        };
        Ok(Channel::new(Endpoint::new(particulars, &memory, bell, driver)?))
    }
}

/// Holds a port until it is dropped. Channels that wait to be accepted are cut off then.
pub struct Listener {
    client: Client,
    connection: Connection,
}

impl Listener {
    /// Waits for the next channel.
    pub fn accept(&self) -> io::Result<Channel> {
        self.client.channel(self.connection.reply()?)
    }
}
