//! The `tcp` backend, for networks that block UDP: a kernel connection for each peer address.
//!
//! The side that first has a packet to send connects. It starts the stream with its own listening
//! port, which tells the other side which peer address the connection belongs to. After that, each
//! packet is preceded by its length. A connection may fail at any time: that counts as ordinary
//! packet loss, and the next packet opens a new connection.

use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use slab::Slab;
use socket2::{Socket, Type};

use crate::{Deliver, RailInterface, SocketFilter};

/// Bytes in a packet's length prefix, and also in the port number that starts a connection.
const PREFIX_LEN: usize = 2;

/// Bytes in a connection's buffer for each direction. A buffer holds the longest packet that a
/// length prefix can describe.
const BUFFER_LEN: usize = 72 << 10;

/// `TCP_NOTSENT_LOWAT`: how many unsent bytes the kernel accepts. Any more would only wait there,
/// and could not move to another rail.
const NOTSENT_LOWAT: u32 = 96 << 10;

/// `TCP_USER_TIMEOUT`: a connection that gets no acknowledgement for this long is replaced, since
/// TCP's own back-off would notice a repaired network much later.
const USER_TIMEOUT: Duration = Duration::from_millis(1500);

/// If a peer's connection arrives within this time after we connected to that peer, both sides
/// connected at once. The incoming connection then does not simply replace ours: see
/// [`TcpRail::identify`].
const SIMULTANEOUS_OPEN: Duration = Duration::from_secs(1);

/// The most accepted connections that may be waiting to send their port. Beyond this, the oldest is
/// closed.
const MAX_UNIDENTIFIED: usize = 64;

/// The epoll key of every listening socket. Any other key is an index into `connections`.
const LISTENER_KEY: u64 = u64::MAX;

/// A worker's handle to a `tcp` rail: its listening sockets and its connections.
pub struct TcpRail {
    iface: RailInterface,
    /// Checks the source of each connection and packet, in user space.
    pub(crate) filter: Arc<SocketFilter>,
    /// One epoll instance that watches all listeners and connections.
    epoll: OwnedFd,
    listeners: Vec<Socket>,
    connections: Slab<Connection>,
    /// The key in `connections` of the connection that carries packets to each peer address.
    by_address: FxHashMap<SocketAddr, usize>,
    /// The keys of accepted connections that have not sent their port yet, oldest first.
    unidentified: Vec<usize>,
    /// The keys of connections that have bytes to write and are not blocked.
    unflushed: Vec<usize>,
}

/// One TCP connection to a peer address, with its receive and send buffers.
struct Connection {
    socket: Socket,
    /// The peer's IP address and listening port. On an accepted connection the port is zero until
    /// the peer has sent it.
    remote: SocketAddr,
    /// When this side called `connect`; `None` for a connection that it accepted.
    connect_started_at: Option<Instant>,
    inbound: Box<[u8]>,
    /// How many bytes at the start of `inbound` have been read but not delivered yet.
    received: usize,
    outbound: Box<[u8]>,
    /// How many bytes at the start of `outbound` are waiting to be written.
    queued: usize,
    /// Whether the socket is still connecting or its send buffer is full. `EPOLLOUT` clears this.
    blocked: bool,
}

impl TcpRail {
    /// Uses those of an earlier daemon's sockets, `inherited`, that have the rail's addresses and port.
    pub fn open(iface: &RailInterface, inherited: &[OwnedFd]) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let listen = |&ip: &IpAddr| {
            let socket =
                iface.inherit_or_bind(inherited, Type::STREAM, SocketAddr::new(ip, iface.port))?;
            socket.listen(1024)?;
            epoll::add(
                &epoll,
                &socket,
                EventData::new_u64(LISTENER_KEY),
                EventFlags::IN | EventFlags::ET,
            )?;
            Ok(socket)
        };
        let listeners = iface.addresses.iter().map(listen).collect::<io::Result<_>>()?;
        let (connections, by_address, unidentified, unflushed) = Default::default();
        let (iface, filter) = (iface.clone(), Arc::default());
        Ok(Self {
            iface,
            filter,
            epoll,
            listeners,
            connections,
            by_address,
            unidentified,
            unflushed,
        })
    }

    pub(crate) fn listeners(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.listeners.iter().map(Socket::as_fd)
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    pub(crate) fn receive(&mut self, mut deliver: impl Deliver) -> usize {
        let (mut events, mut packets) = ([MaybeUninit::uninit(); 16], 0);
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))
        else {
            return 0;
        };
        for &mut epoll::Event { flags, data, .. } in events {
            let key = data.u64() as usize;
            if data.u64() == LISTENER_KEY {
                self.accept();
            }
            let Some(connection) = self.connections.get_mut(key) else { continue };
            if flags.contains(EventFlags::OUT) && connection.blocked {
                connection.set_blocked(false, &self.epoll, key);
                self.unflushed.push(key);
            }
            let was_unidentified = connection.remote.port() == 0;
            match (flags != EventFlags::OUT).then(|| connection.read(&self.filter, &mut deliver)) {
                Some(Err(_)) => self.close(key),
                Some(Ok(count)) => {
                    packets += count;
                    if was_unidentified && connection.remote.port() != 0 {
                        self.identify(key);
                    }
                }
                None => {}
            }
        }
        packets
    }

    /// Accepts all pending connections. Listeners are edge-triggered, so that one whose `accept`
    /// fails for lack of fds does not keep the worker awake.
    fn accept(&mut self) {
        while let Some((socket, from)) =
            self.listeners.iter().find_map(|listener| listener.accept().ok())
        {
            if let Some(ip) = from.as_socket().map(|from| from.ip())
                && self.filter.admits(ip, 1)
                && let Ok(key) = self.add(socket, SocketAddr::new(ip, 0), None)
            {
                self.unidentified.push(key);
                if self.unidentified.len() > MAX_UNIDENTIFIED {
                    self.close(self.unidentified[0]);
                }
            }
        }
    }

    /// Handles an accepted connection that has just sent its port: makes it the connection for that
    /// peer address, or closes it if no peer has the address. If both sides connected at once, both
    /// keep the connection that the lower address opened.
    fn identify(&mut self, key: usize) {
        self.unidentified.retain(|&other| other != key);
        let remote = self.connections[key].remote;
        if !self.filter.is_peer(remote) {
            return self.close(key);
        }
        if let Some(&old) = self.by_address.get(&remote) {
            let simultaneous = self.connections[old]
                .connect_started_at
                .is_some_and(|at| at.elapsed() < SIMULTANEOUS_OPEN);
            let local =
                self.iface.local_address_for(remote).map(|ip| SocketAddr::new(ip, self.iface.port));
            if simultaneous && local < Some(remote) {
                return self.close(key);
            }
            self.close(old);
        }
        self.by_address.insert(remote, key);
    }

    /// Starts a non-blocking connect, queues our port as the first bytes, and returns the
    /// connection's key.
    fn connect(&mut self, to: SocketAddr) -> io::Result<usize> {
        let from = self.iface.local_address_for(to).ok_or(io::ErrorKind::AddrNotAvailable)?;
        let socket = self.iface.bind(Type::STREAM, SocketAddr::new(from, 0))?;
        // Epoll reports whether the connect succeeds.
        let _ = socket.connect(&to.into());
        let key = self.add(socket, to, Some(Instant::now()))?;
        let connection = &mut self.connections[key];
        connection.outbound[..PREFIX_LEN].copy_from_slice(&self.iface.port.to_be_bytes());
        connection.queued = PREFIX_LEN;
        connection.set_blocked(true, &self.epoll, key);
        self.by_address.insert(to, key);
        Ok(key)
    }

    fn add(
        &mut self,
        socket: Socket,
        remote: SocketAddr,
        connect_started_at: Option<Instant>,
    ) -> io::Result<usize> {
        socket.set_nonblocking(true)?;
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_notsent_lowat(NOTSENT_LOWAT)?;
        socket.set_tcp_user_timeout(Some(USER_TIMEOUT))?;
        let key = self.connections.vacant_key();
        epoll::add(&self.epoll, &socket, EventData::new_u64(key as u64), EventFlags::IN)?;
        let [inbound, outbound] = [(); 2].map(|()| vec![0; BUFFER_LEN].into());
        Ok(self.connections.insert(Connection {
            socket,
            remote,
            connect_started_at,
            inbound,
            received: 0,
            outbound,
            queued: 0,
            blocked: false,
        }))
    }

    fn close(&mut self, key: usize) {
        if let Some(Connection { socket, remote, .. }) = self.connections.try_remove(key) {
            let _ = epoll::delete(&self.epoll, socket);
            self.unidentified.retain(|&other| other != key);
            if self.by_address.get(&remote) == Some(&key) {
                self.by_address.remove(&remote);
            }
        }
    }

    #[inline]
    pub(crate) fn room(&self, to: SocketAddr, size: usize) -> usize {
        let queued =
            self.by_address.get(&to).map_or(PREFIX_LEN, |&key| self.connections[key].queued);
        (BUFFER_LEN - queued) / (PREFIX_LEN + size)
    }

    #[inline]
    pub(crate) fn send(
        &mut self,
        to: SocketAddr,
        size: usize,
        fill: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) {
        let Ok(key) = self.by_address.get(&to).copied().map_or_else(|| self.connect(to), Ok) else {
            // The packet is built and discarded, so that the transport sees loss on this path.
            fill(&mut vec![0; size]);
            return;
        };
        let Connection { outbound, queued, blocked, .. } = &mut self.connections[key];
        if let Some((prefix, buffer)) = outbound[*queued..].split_first_chunk_mut::<PREFIX_LEN>()
            && let Some(len) = buffer.get_mut(..size).and_then(fill)
        {
            *prefix = (len as u16).to_be_bytes();
            self.unflushed.extend((*queued == 0 && !*blocked).then_some(key));
            *queued += PREFIX_LEN + len;
        }
    }

    pub(crate) fn flush(&mut self) {
        while let Some(key) = self.unflushed.pop() {
            let Some(connection) = self.connections.get_mut(key) else { continue };
            match connection.write() {
                Ok(()) if connection.queued > 0 => connection.set_blocked(true, &self.epoll, key),
                Ok(()) => {}
                Err(_) => self.close(key),
            }
        }
    }
}

impl Connection {
    fn set_blocked(&mut self, blocked: bool, epoll: &OwnedFd, key: usize) {
        self.blocked = blocked;
        let flags = if blocked { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        let _ = epoll::modify(epoll, &self.socket, EventData::new_u64(key as u64), flags);
    }

    fn write(&mut self) -> io::Result<()> {
        let len =
            match self.socket.send_with_flags(&self.outbound[..self.queued], libc::MSG_NOSIGNAL) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
                result => result?,
            };
        self.outbound.copy_within(len..self.queued, 0);
        self.queued -= len;
        Ok(())
    }

    /// Reads from the socket, delivers each complete packet, and returns their number. After an
    /// error the caller must close the connection.
    fn read(&mut self, filter: &SocketFilter, mut deliver: impl Deliver) -> io::Result<usize> {
        self.received += match self.socket.read(&mut self.inbound[self.received..]) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            result => result?,
        };
        let (mut start, mut packets) = (0, 0);
        while let Some((&mut prefix, rest)) =
            self.inbound[start..self.received].split_first_chunk_mut()
        {
            let number = u16::from_be_bytes(prefix);
            if self.remote.port() == 0 {
                self.remote.set_port(number);
                start += PREFIX_LEN;
                continue;
            }
            let Some(packet) = rest.get_mut(..number.into()) else { break };
            if !filter.admits(self.remote.ip(), 1) {
                return Err(io::ErrorKind::PermissionDenied.into());
            }
            // TCP handles ECN marks itself, so no packet shows one.
            let is_marked = false;
            deliver(self.remote, is_marked, packet);
            (start, packets) = (start + PREFIX_LEN + packet.len(), packets + 1);
        }
        self.inbound.copy_within(start..self.received, 0);
        self.received -= start;
        Ok(packets)
    }
}
