//! Opens and accepts channels, by requests on the daemon's control socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use senic_ipc::control::{Connection, Reply, Request, read_document, socket_path};
use senic_ipc::status::Status;

use crate::endpoint::Endpoint;
use crate::interrupt::retry_when_readable;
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

/// The names of this node and of its peers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Node {
    /// This node's name, to which a channel can be opened too.
    pub name: String,
    /// The other nodes' names, whether they are up or not.
    pub peers: Vec<String>,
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

    /// Asks for the names of this node and of its peers.
    pub fn node(&self) -> io::Result<Node> {
        let document = self.ask(&Request::Status)?.reply()?.1.pop().ok_or_else(no_descriptor)?;
        let Status { name, peers, .. } = read_document(document)?;
        Ok(Node { name, peers: peers.into_iter().map(|peer| peer.name).collect() })
    }

    /// Opens a channel to a port on the peer of that name, or on this node.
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
        self.wait_for_channel(
            &self.start_connect(peer, port, options)?.connection,
            timeout,
            options.0.interruptible,
        )
    }

    /// Like [`connect_with`](Self::connect_with), without waiting for the peer.
    pub fn start_connect(
        &self,
        peer: &str,
        port: u16,
        options: &Options,
    ) -> io::Result<Connecting> {
        let request = Request::Connect { peer: peer.into(), port, choices: options.0.clone() };
        let interruptible = options.0.interruptible;
        Ok(Connecting { client: self.clone(), connection: self.ask(&request)?, interruptible })
    }

    /// Listens on a port for channels from any peer. senic's ports are separate from UDP's and
    /// TCP's.
    ///
    /// # Errors
    /// `AddrInUse` if another listener has the port, `PermissionDenied` if this user may not listen
    /// on it.
    pub fn listen(&self, port: u16) -> io::Result<Listener> {
        self.listen_with(Some(port), None)
    }

    /// Like [`listen`](Self::listen), but all peers other than these are refused.
    pub fn listen_from(&self, port: u16, peers: &[impl AsRef<str>]) -> io::Result<Listener> {
        self.listen_with(Some(port), Some(peers.iter().map(|peer| peer.as_ref().into()).collect()))
    }

    /// Listens on a free port from 49152 up, which [`Listener::port`] tells. To [`listen`](Self::listen),
    /// 0 is a port like any other.
    pub fn listen_any(&self) -> io::Result<Listener> {
        self.listen_with(None, None)
    }

    /// Listens on `port`, or for `None` on a free one. Admits the peers in `from`, or for `None` all.
    pub fn listen_with(
        &self,
        port: Option<u16>,
        from: Option<Vec<String>>,
    ) -> io::Result<Listener> {
        let connection = self.ask(&match port {
            Some(port) => Request::Listen { port, from },
            None => Request::ListenAny { from },
        })?;
        let port = match connection.reply()?.0 {
            Reply::ListeningOn { port } => port,
            _ => port.ok_or_else(|| io::Error::other("senicd gave an unexpected reply"))?,
        };
        let (timeout, nonblocking, interruptible) = Default::default();
        Ok(Listener { client: self.clone(), connection, port, timeout, nonblocking, interruptible })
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
        interruptible: bool,
    ) -> io::Result<Channel> {
        if interruptible {
            let attempt = || self.try_receive_channel(connection, true);
            return retry_when_readable(connection.as_fd(), timeout, attempt);
        }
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
    fn try_receive_channel(
        &self,
        connection: &Connection,
        interruptible: bool,
    ) -> io::Result<Channel> {
        let channel = self.channel_from_reply(connection.reply_within(Duration::ZERO)?)?;
        Ok(channel.with_interruptible(interruptible))
    }

    fn channel_from_reply(&self, (reply, files): (Reply, Vec<OwnedFd>)) -> io::Result<Channel> {
        let (Reply::Channel(info), Ok([memory, doorbell])) = (reply, <[_; 2]>::try_from(files))
        else {
            return Err(no_descriptor());
        };
        let driver = match &self.0 {
            Target::Daemon(_) => None,
            Target::Embedded(driver) => Some(driver.clone()),
        };
        Ok(Channel::new(Endpoint::new(info, &memory, doorbell, driver)?))
    }
}

fn no_descriptor() -> io::Error {
    io::Error::other("senicd's reply lacks a descriptor; is this process out of descriptors?")
}

/// A channel that is being opened. The descriptor becomes readable when the outcome is known.
/// Dropping this value abandons the attempt.
pub struct Connecting {
    client: Client,
    connection: Connection,
    interruptible: bool,
}

impl Connecting {
    /// Returns the channel, or why it could not be opened. Fails with `WouldBlock` until the
    /// outcome is known.
    pub fn finish(&self) -> io::Result<Channel> {
        self.client.try_receive_channel(&self.connection, self.interruptible)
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
    port: u16,
    timeout: Option<Duration>,
    nonblocking: bool,
    interruptible: bool,
}

impl Listener {
    /// The port that this listener has.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Waits for the next channel, which is blocking and has no timeout.
    pub fn accept(&self) -> io::Result<Channel> {
        self.accept_within((self.timeout, self.nonblocking), self.interruptible)
    }

    pub(crate) fn accept_within(
        &self,
        (timeout, nonblocking): (Option<Duration>, bool),
        interruptible: bool,
    ) -> io::Result<Channel> {
        if nonblocking {
            self.client.try_receive_channel(&self.connection, interruptible)
        } else {
            self.client.wait_for_channel(&self.connection, timeout, interruptible)
        }
    }

    /// Makes `accept` fail with `TimedOut` after this long.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// Makes `accept`, and the channels that it returns, [interruptible](Options::interruptible).
    pub fn set_interruptible(&mut self, interruptible: bool) {
        self.interruptible = interruptible;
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
