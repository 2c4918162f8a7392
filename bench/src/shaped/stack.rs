//! The network stacks that the shaped scenarios compare, and how each connects the two nodes.

use std::cell::Cell;
use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::Result;
use senic::{Class, Options};
use senic_lab::{Daemon, Lab, Setup};
use socket2::{Domain, Protocol, Socket, Type};

/// A kernel socket that makes no progress for this long has failed.
const SOCKET_TIMEOUT: Duration = Duration::from_secs(20);

/// A network stack that can carry a stream between two nodes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stack {
    /// The daemon with default settings.
    Senic,
    /// The daemon on its `tcp` backend.
    SenicTcp,
    /// Kernel TCP on the first rail, with the host's default congestion control.
    Tcp,
    /// Kernel TCP on the first rail, with CUBIC.
    Cubic,
    /// Kernel TCP in the daemon's tunnel, with the host's default congestion control.
    TcpInTunnel,
    /// Kernel TCP in the daemon's tunnel, with CUBIC.
    CubicInTunnel,
    /// The kernel's Multipath TCP, on all rails.
    Mptcp,
}

impl Stack {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Senic => "senic-daemon",
            Self::SenicTcp => "senic-tcp",
            Self::Tcp => "tcp",
            Self::Cubic => "tcp-cubic",
            Self::TcpInTunnel => "tunnel-tcp",
            Self::CubicInTunnel => "tunnel-cubic",
            Self::Mptcp => "mptcp",
        }
    }

    /// The address of node 1, as the kernel's sockets on this stack reach it.
    pub(super) fn server_address(self, lab: &Lab) -> IpAddr {
        match self {
            Self::TcpInTunnel | Self::CubicInTunnel => lab.nodes[1].tunnel[0],
            _ => lab.nodes[1].addresses[0],
        }
    }
}

/// One end of a connection, on any stack.
pub(crate) trait Stream: Read + Write + Send {}

impl<T: Read + Write + Send> Stream for T {}

/// The two ends of a connection: the client's, and node 1's.
pub(crate) type Ends = [Box<dyn Stream>; 2];

/// A stack that is ready to make connections. Dropping this value stops its daemons.
pub(super) struct RunningStack<'a> {
    pub(super) stack: Stack,
    pub(super) lab: &'a Lab,
    /// The core for each node's application threads. The daemons choose their own cores, one for
    /// each rail.
    pub(super) cores: [usize; 2],
    /// Each node's daemon; empty for a kernel stack.
    daemons: Vec<Daemon>,
    /// The senic port for the next connection.
    next_port: Cell<u16>,
}

impl<'a> RunningStack<'a> {
    pub(super) fn start(stack: Stack, lab: &'a Lab, cores: [usize; 2]) -> Result<Self> {
        let start = |backend| lab.start_all(|_| Setup::new(backend, ""));
        let daemons = match stack {
            Stack::Senic => start("auto")?,
            Stack::SenicTcp => start("tcp")?,
            Stack::TcpInTunnel | Stack::CubicInTunnel => {
                lab.start_all(|_| Setup::new("auto", "").with_tunnel())?
            }
            Stack::Tcp | Stack::Cubic | Stack::Mptcp => Vec::new(),
        };
        Ok(Self { stack, lab, cores, daemons, next_port: Cell::new(0) })
    }

    /// Connects node 0 to node 1. `stack` is the running stack or one of the kernel's, and `class`
    /// matters only to senic.
    pub(super) fn connect(&self, stack: Stack, class: Class) -> Result<Ends> {
        self.connect_from(0, stack, class)
    }

    /// Like [`connect`](Self::connect), from any node.
    pub(super) fn connect_from(&self, node: usize, stack: Stack, class: Class) -> Result<Ends> {
        match stack {
            Stack::Senic | Stack::SenicTcp => {
                let port = self.next_port.replace(self.next_port.get() + 1);
                let listener = self.lab.nodes[1].client().listen(port)?;
                let client = self.lab.nodes[node].client().connect_with(
                    "b",
                    port,
                    &Options::default().class(class),
                )?;
                Ok([Box::new(client), Box::new(listener.accept()?)])
            }
            _ => self.kernel(node, stack),
        }
    }

    /// Connects node `from` to node 1 by TCP or MPTCP.
    fn kernel(&self, from: usize, stack: Stack) -> Result<Ends> {
        let protocol = if stack == Stack::Mptcp { Protocol::MPTCP } else { Protocol::TCP };
        let socket = |node: usize| {
            self.lab.nodes[node]
                .namespace()?
                .run(|| Ok(Socket::new(Domain::IPV4, Type::STREAM, Some(protocol))?))
        };
        let (client, listener) = (socket(from)?, socket(1)?);
        if matches!(stack, Stack::Cubic | Stack::CubicInTunnel) {
            client.set_tcp_congestion(b"cubic")?;
        }
        // The listener binds all addresses, so that MPTCP's subflows on the other rails reach it.
        listener.bind(&SocketAddr::from(([0; 4], 0)).into())?;
        listener.listen(16)?;
        let port = listener.local_addr()?.as_socket().map_or(0, |address| address.port());
        client.connect(&SocketAddr::new(stack.server_address(self.lab), port).into())?;
        let server = listener.accept()?.0;
        let tune = |socket: Socket, _listener| -> Result<Box<dyn Stream>> {
            socket.set_tcp_nodelay(true)?;
            socket.set_linger(Some(Duration::ZERO))?;
            socket.set_read_timeout(Some(SOCKET_TIMEOUT))?;
            socket.set_write_timeout(Some(SOCKET_TIMEOUT))?;
            Ok(Box::new(KernelStream { stream: socket.into(), _listener }))
        };
        Ok([tune(client, None)?, tune(server, Some(listener))?])
    }
}

impl Drop for RunningStack<'_> {
    fn drop(&mut self) {
        self.daemons.iter_mut().for_each(|daemon| _ = daemon.stop());
    }
}

/// One end of a TCP or MPTCP connection.
struct KernelStream {
    stream: TcpStream,
    /// The server's listener, which stays open because MPTCP's subflows join through it. `None` at
    /// the client.
    _listener: Option<Socket>,
}

impl Read for KernelStream {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.stream.read(buffer)
    }
}

impl Write for KernelStream {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
