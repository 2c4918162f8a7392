//! Opens and accepts channels, by requests on the daemon's control socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use senic_ipc::control::{Connection, Reply, Request, socket_path};

use crate::endpoint::Endpoint;
use crate::{Channel, Driver, Options};

/// How much longer than a connect timeout the client waits for the daemon's reply. The daemon
/// enforces the timeout itself and can name the cause, so this passes only if the daemon is stuck.
const DAEMON_GRACE: Duration = Duration::from_millis(500);

/// A handle to the local senic, for opening channels and listening. It holds no connection, and is
/// cheap to clone.
#[derive(Clone)]
pub struct Client(Target);

/// Where a client sends its requests.
#[derive(Clone)]
enum Target {
    /// A daemon, by the path of its control socket.
    Daemon(PathBuf),
    /// An engine in this process.
    Embedded(Arc<dyn Driver>),
}

impl Default for Client {
    /// A client of the daemon at `$SENIC_SOCKET`, or else at `/run/senic/senicd.sock`.
    fn default() -> Self {
        Self::new(socket_path())
    }
}

impl Client {
    /// A client of the daemon whose control socket is at this path.
    pub fn new(socket: impl Into<PathBuf>) -> Self {
        Self(Target::Daemon(socket.into()))
    }

    #[doc(hidden)]
    pub fn embedded(driver: Arc<dyn Driver>) -> Self {
        Self(Target::Embedded(driver))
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

    /// Like [`connect`](Self::connect), with options for the channel.
    pub fn connect_with(&self, peer: &str, port: u16, options: &Options) -> io::Result<Channel> {
        let timeout = options.0.wait_ms.map(|wait| Duration::from_millis(wait) + DAEMON_GRACE);
        self.wait_for_channel(&self.start_connect(peer, port, options)?.connection, timeout)
    }

    /// Like [`connect_with`](Self::connect_with), without waiting for the peer.
    pub fn start_connect(
        &self,
        peer: &str,
        port: u16,
        options: &Options,
    ) -> io::Result<Connecting> {
        let request = Request::Connect { peer: peer.into(), port, choices: options.0.clone() };
        Ok(Connecting { client: self.clone(), connection: self.ask(&request)? })
    }

    /// Listens on a port for channels from any peer. senic's ports are separate from UDP's and
    /// TCP's.
    ///
    /// # Errors
    /// `AddrInUse` if another listener has the port, `PermissionDenied` if this user may not listen
    /// on it.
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
        Ok(Listener { client: self.clone(), connection, timeout: None, nonblocking: false })
    }

    #[doc(hidden)]
    pub fn ask(&self, request: &Request) -> io::Result<Connection> {
        match &self.0 {
            Target::Embedded(driver) => {
                let connection = driver.connection()?;
                connection.ask(request).map(|()| connection)
            }
            Target::Daemon(path) => Connection::to_daemon(path, request),
        }
    }

    fn wait_for_channel(
        &self,
        connection: &Connection,
        timeout: Option<Duration>,
    ) -> io::Result<Channel> {
        let reply =
            timeout.map_or_else(|| connection.reply(), |timeout| connection.reply_within(timeout));
        self.channel_from_reply(reply.map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => {
                io::Error::new(io::ErrorKind::TimedOut, "no channel came within the timeout")
            }
            _ => error,
        })?)
    }

    /// Fails with `WouldBlock` if the daemon has not sent a channel yet.
    fn try_receive_channel(&self, connection: &Connection) -> io::Result<Channel> {
        self.channel_from_reply(connection.reply_within(Duration::ZERO)?)
    }

    fn channel_from_reply(&self, (reply, files): (Reply, Vec<OwnedFd>)) -> io::Result<Channel> {
        let (Reply::Channel(info), Ok([memory, doorbell])) = (reply, <[_; 2]>::try_from(files))
        else {
            return Err(io::Error::other("no channel came; is this process out of descriptors?"));
        };
        let driver = match &self.0 {
            Target::Daemon(_) => None,
            Target::Embedded(driver) => Some(driver.clone()),
        };
        Ok(Channel::new(Endpoint::new(info, &memory, doorbell, driver)?))
    }
}

/// A channel that is being opened. The descriptor becomes readable when the outcome is known.
/// Dropping this value abandons the attempt.
pub struct Connecting {
    client: Client,
    connection: Connection,
}

impl Connecting {
    /// Returns the channel, or why it could not be opened. Fails with `WouldBlock` until the
    /// outcome is known.
    pub fn finish(&self) -> io::Result<Channel> {
        self.client.try_receive_channel(&self.connection)
    }
}

impl AsFd for Connecting {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
    }
}

/// Listens on a port until it is dropped, which also cuts off any channels that wait to be
/// accepted. The listener's descriptor is readable while a channel waits.
pub struct Listener {
    client: Client,
    /// The control connection on which the daemon sends each incoming channel.
    connection: Connection,
    timeout: Option<Duration>,
    nonblocking: bool,
}

impl Listener {
    /// Waits for the next channel, which is blocking and has no timeout.
    pub fn accept(&self) -> io::Result<Channel> {
        self.accept_within(self.timeout, self.nonblocking)
    }

    pub(crate) fn accept_within(
        &self,
        timeout: Option<Duration>,
        nonblocking: bool,
    ) -> io::Result<Channel> {
        if nonblocking {
            self.client.try_receive_channel(&self.connection)
        } else {
            self.client.wait_for_channel(&self.connection, timeout)
        }
    }

    /// Makes `accept` fail with `TimedOut` after this long.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// Makes `accept` fail with `WouldBlock` when no channel waits.
    pub fn set_nonblocking(&mut self, nonblocking: bool) {
        self.nonblocking = nonblocking;
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
    }
}
