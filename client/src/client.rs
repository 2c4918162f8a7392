//! Asking the daemon for channels.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use senic_ipc::control::{Connection, DEFAULT_SOCKET, Reply, Request};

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

/// Choices for one channel. What is not set comes from the daemon's configuration.
#[derive(Clone, Debug, Default)]
pub struct Options {
    window: Option<u64>,
}

impl Options {
    /// The bytes that can be under way or unread in each direction: 4 KiB to 512 MiB, rounded up
    /// to a power of two. To fill the rails it should be twice their summed rate times their
    /// longest round trip.
    #[must_use]
    pub fn window(self, bytes: u64) -> Self {
        Self { window: Some(bytes) }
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
    /// if the peer does not answer in 8 s, `NotConnected` if the daemon is not running.
    pub fn connect(&self, peer: &str, port: u16) -> io::Result<Channel> {
        self.connect_with(peer, port, &Options::default())
    }

    /// Like [`connect`](Self::connect), with choices.
    pub fn connect_with(&self, peer: &str, port: u16, options: &Options) -> io::Result<Channel> {
        let request = Request::Connect { peer: peer.into(), port, window: options.window };
        self.channel(self.ask(&request)?.reply()?)
    }

    /// Takes a port, for channels from any peer. These ports are senic's own, apart from UDP's.
    ///
    /// # Errors
    /// `AddrInUse` if another listener has the port.
    pub fn listen(&self, port: u16) -> io::Result<Listener> {
        let connection = self.ask(&Request::Listen { port })?;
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
        connection.send(request, &[])?;
        Ok(connection)
    }

    fn channel(&self, (reply, files): (Reply, Vec<OwnedFd>)) -> io::Result<Channel> {
        let (Reply::Channel { peer }, Ok([memory, bell])) = (reply, <[_; 2]>::try_from(files))
        else {
            return Err(io::Error::other("no channel came; is this process out of descriptors?"));
        };
        let driver = match &self.0 {
            Way::Daemon(_) => None,
            Way::Embedded(driver) => Some(driver.clone()),
        };
        Ok(Channel::new(Endpoint::new(peer, &memory, bell, driver)?))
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
