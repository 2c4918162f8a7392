//! The `tcp` backend, for networks that block UDP: a kernel connection for each peer address.
//!
//! Whoever first has a packet to send connects, and begins with its own port, by which the other
//! side knows it. Each packet follows its length. A connection may fail at any time: that is loss
//! like any other, and the next packet opens a new one.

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

/// Bytes of a length, and of the port that a connection begins with.
const PREFIX: usize = 2;

/// Bytes of buffer in each direction. One holds the longest packet that a length can name.
const BUFFER: usize = 72 << 10;

/// Unsent bytes that the kernel takes. Any more would only wait, and could not move to another
/// rail.
const UNSENT: u32 = 96 << 10;

/// A connection that acknowledges nothing for this long is replaced, since TCP's own back-off
/// would notice a repair much later.
const GIVE_UP: Duration = Duration::from_millis(1500);

/// A connection that comes this soon after ours has crossed it, and does not replace it.
const CROSSING: Duration = Duration::from_secs(1);

/// Accepted connections that have not named their port yet.
const NAMELESS: usize = 64;

/// Epoll's key for a listener. All others are connections.
const LISTENER: u64 = u64::MAX;

pub struct TcpRail {
    site: RailInterface,
    pub(crate) guard: Arc<SocketFilter>,
    epoll: OwnedFd,
    listeners: Vec<Socket>,
    connections: Slab<Connection>,
    by_address: FxHashMap<SocketAddr, usize>,
    /// Oldest first.
    nameless: Vec<usize>,
    /// The connections that have bytes to write and may be able to.
    unflushed: Vec<usize>,
}

struct Connection {
    socket: Socket,
    /// Its port is zero until the other side has named it.
    remote: SocketAddr,
    /// When we opened it, if we did.
    opened: Option<Instant>,
    inbound: Box<[u8]>,
    received: usize,
    outbound: Box<[u8]>,
    queued: usize,
    /// The kernel takes no more, and epoll will say when it does.
    blocked: bool,
}

impl TcpRail {
    pub fn open(site: &RailInterface) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let listen = |&ip: &IpAddr| {
            let socket = site.bind(Type::STREAM, SocketAddr::new(ip, site.port))?;
            socket.listen(1024)?;
            epoll::add(
                &epoll,
                &socket,
                EventData::new_u64(LISTENER),
                EventFlags::IN | EventFlags::ET,
            )?;
            Ok(socket)
        };
        let listeners = site.addresses.iter().map(listen).collect::<io::Result<_>>()?;
        let (connections, by_address, nameless, unflushed) = Default::default();
        let (site, guard) = (site.clone(), Arc::default());
        Ok(Self { site, guard, epoll, listeners, connections, by_address, nameless, unflushed })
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
            if data.u64() == LISTENER {
                self.accept();
            }
            let Some(connection) = self.connections.get_mut(key) else { continue };
            if flags.contains(EventFlags::OUT) && connection.blocked {
                connection.set_blocked(false, &self.epoll, key);
                self.unflushed.push(key);
            }
            let was_nameless = connection.remote.port() == 0;
            match (flags != EventFlags::OUT).then(|| connection.read(&self.guard, &mut deliver)) {
                Some(Err(_)) => self.close(key),
                Some(Ok(count)) => {
                    packets += count;
                    if was_nameless && connection.remote.port() != 0 {
                        self.adopt(key);
                    }
                }
                None => {}
            }
        }
        packets
    }

    /// Listeners tell by edge, so one that fails for want of descriptors does not keep us awake.
    fn accept(&mut self) {
        while let Some((socket, from)) =
            self.listeners.iter().find_map(|listener| listener.accept().ok())
        {
            if let Some(ip) = from.as_socket().map(|from| from.ip())
                && self.guard.admits(ip, 1)
                && let Ok(key) = self.add(socket, SocketAddr::new(ip, 0), None)
            {
                self.nameless.push(key);
                if self.nameless.len() > NAMELESS {
                    self.close(self.nameless[0]);
                }
            }
        }
    }

    /// Makes an accepted connection the one for its address. Of two that have crossed, both sides
    /// keep the one that the lower address opened.
    fn adopt(&mut self, key: usize) {
        self.nameless.retain(|&other| other != key);
        let remote = self.connections[key].remote;
        if !self.guard.is_peer(remote) {
            return self.close(key);
        }
        if let Some(&old) = self.by_address.get(&remote) {
            let crossed = self.connections[old].opened.is_some_and(|at| at.elapsed() < CROSSING);
            let own = self.site.facing(remote).map(|ip| SocketAddr::new(ip, self.site.port));
            if crossed && own < Some(remote) {
                return self.close(key);
            }
            self.close(old);
        }
        self.by_address.insert(remote, key);
    }

    fn connect(&mut self, to: SocketAddr) -> io::Result<usize> {
        let from = self.site.facing(to).ok_or(io::ErrorKind::AddrNotAvailable)?;
        let socket = self.site.bind(Type::STREAM, SocketAddr::new(from, 0))?;
        // Its outcome comes by epoll.
        let _ = socket.connect(&to.into());
        let key = self.add(socket, to, Some(Instant::now()))?;
        let connection = &mut self.connections[key];
        connection.outbound[..PREFIX].copy_from_slice(&self.site.port.to_be_bytes());
        connection.queued = PREFIX;
        connection.set_blocked(true, &self.epoll, key);
        self.by_address.insert(to, key);
        Ok(key)
    }

    fn add(
        &mut self,
        socket: Socket,
        remote: SocketAddr,
        opened: Option<Instant>,
    ) -> io::Result<usize> {
        socket.set_nonblocking(true)?;
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_notsent_lowat(UNSENT)?;
        socket.set_tcp_user_timeout(Some(GIVE_UP))?;
        let key = self.connections.vacant_key();
        epoll::add(&self.epoll, &socket, EventData::new_u64(key as u64), EventFlags::IN)?;
        let [inbound, outbound] = [(); 2].map(|()| vec![0; BUFFER].into());
        Ok(self.connections.insert(Connection {
            socket,
            remote,
            opened,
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
            self.nameless.retain(|&other| other != key);
            if self.by_address.get(&remote) == Some(&key) {
                self.by_address.remove(&remote);
            }
        }
    }

    #[inline]
    pub(crate) fn room(&self, to: SocketAddr, size: usize) -> usize {
        let queued = self.by_address.get(&to).map_or(PREFIX, |&key| self.connections[key].queued);
        (BUFFER - queued) / (PREFIX + size)
    }

    #[inline]
    pub(crate) fn send(
        &mut self,
        to: SocketAddr,
        size: usize,
        fill: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) {
        let Ok(key) = self.by_address.get(&to).copied().map_or_else(|| self.connect(to), Ok) else {
            // The packet is lost, which is how its path learns of the trouble.
            fill(&mut vec![0; size]);
            return;
        };
        let Connection { outbound, queued, blocked, .. } = &mut self.connections[key];
        if let Some((prefix, buffer)) = outbound[*queued..].split_first_chunk_mut::<PREFIX>()
            && let Some(len) = buffer.get_mut(..size).and_then(fill)
        {
            *prefix = (len as u16).to_be_bytes();
            self.unflushed.extend((*queued == 0 && !*blocked).then_some(key));
            *queued += PREFIX + len;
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

    /// Returns how many packets it has delivered.
    fn read(&mut self, guard: &SocketFilter, mut deliver: impl Deliver) -> io::Result<usize> {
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
                start += PREFIX;
                continue;
            }
            let Some(packet) = rest.get_mut(..number.into()) else { break };
            if !guard.admits(self.remote.ip(), 1) {
                return Err(io::ErrorKind::PermissionDenied.into());
            }
            deliver(self.remote, false, packet);
            (start, packets) = (start + PREFIX + packet.len(), packets + 1);
        }
        self.inbound.copy_within(start..self.received, 0);
        self.received -= start;
        Ok(packets)
    }
}
