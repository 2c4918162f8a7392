//! The ways to get a connection between the two nodes.

use std::cell::Cell;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::Result;
use senic::{Class, Options};
use senic_lab::{Daemon, Lab, Setup};
use socket2::{Domain, Protocol, Socket, Type};

/// A kernel socket that makes no progress for this long has failed.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stack {
    Senic,
    /// The daemon on its `tcp` backend.
    SenicTcp,
    /// On the first rail, with the host's congestion control.
    Tcp,
    /// The same with CUBIC.
    Cubic,
    Mptcp,
}

impl Stack {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Senic => "senic-daemon",
            Self::SenicTcp => "senic-tcp",
            Self::Tcp => "tcp",
            Self::Cubic => "tcp-cubic",
            Self::Mptcp => "mptcp",
        }
    }
}

pub(super) trait Stream: Read + Write + Send {}

impl<T: Read + Write + Send> Stream for T {}

/// By node.
pub(super) type Ends = [Box<dyn Stream>; 2];

pub(super) struct Running<'a> {
    pub(super) stack: Stack,
    pub(super) lab: &'a Lab,
    /// For each node's applications. The daemons choose their own, one for each rail.
    pub(super) cores: [usize; 2],
    daemons: Vec<Daemon>,
    last_port: Cell<u16>,
}

impl<'a> Running<'a> {
    pub(super) fn start(stack: Stack, lab: &'a Lab, cores: [usize; 2]) -> Result<Self> {
        let start = |backend| lab.start_all(|_| Setup::new(backend, ""));
        let daemons = match stack {
            Stack::Senic => start("xdp")?,
            Stack::SenicTcp => start("tcp")?,
            Stack::Tcp | Stack::Cubic | Stack::Mptcp => Vec::new(),
        };
        Ok(Self { stack, lab, cores, daemons, last_port: Cell::new(0) })
    }

    /// By its own stack, or by one of the kernel's.
    pub(super) fn connect(&self, stack: Stack, class: Class) -> Result<Ends> {
        match stack {
            Stack::Tcp | Stack::Cubic | Stack::Mptcp => self.kernel(stack),
            Stack::Senic | Stack::SenicTcp => {
                let port = self.last_port.replace(self.last_port.get() + 1);
                let listener = self.lab.nodes[1].client().listen(port)?;
                let near = self.lab.nodes[0].client().connect_with(
                    "b",
                    port,
                    &Options::default().class(class),
                )?;
                Ok([Box::new(near), Box::new(listener.accept()?)])
            }
        }
    }

    fn kernel(&self, stack: Stack) -> Result<Ends> {
        let protocol = if stack == Stack::Mptcp { Protocol::MPTCP } else { Protocol::TCP };
        let socket = |node: usize| {
            self.lab.nodes[node]
                .namespace()?
                .run(|| Ok(Socket::new(Domain::IPV4, Type::STREAM, Some(protocol))?))
        };
        let (near, listener) = (socket(0)?, socket(1)?);
        if stack == Stack::Cubic {
            near.set_tcp_congestion(b"cubic")?;
        }
        // On all addresses, for MPTCP's other subflows.
        listener.bind(&SocketAddr::from(([0; 4], 0)).into())?;
        listener.listen(16)?;
        let port = listener.local_addr()?.as_socket().map_or(0, |address| address.port());
        near.connect(&SocketAddr::new(self.lab.nodes[1].addresses[0], port).into())?;
        let far = listener.accept()?.0;
        let tune = |socket: Socket, _listener| -> Result<Box<dyn Stream>> {
            socket.set_tcp_nodelay(true)?;
            socket.set_linger(Some(Duration::ZERO))?;
            socket.set_read_timeout(Some(PATIENCE))?;
            socket.set_write_timeout(Some(PATIENCE))?;
            Ok(Box::new(Kernel { stream: socket.into(), _listener }))
        };
        Ok([tune(near, None)?, tune(far, Some(listener))?])
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.daemons.iter_mut().for_each(|daemon| _ = daemon.stop());
    }
}

struct Kernel {
    stream: TcpStream,
    /// Subflows join through it.
    _listener: Option<Socket>,
}

impl Read for Kernel {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.stream.read(buffer)
    }
}

impl Write for Kernel {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
