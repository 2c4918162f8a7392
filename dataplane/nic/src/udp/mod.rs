//! The `udp` backend: kernel sockets with segmentation and receive offload. Needs no privilege.
//!
//! With privilege, the tc program can stand in front of the sockets. Single packets then arrive by
//! its bypass ring, which the worker polls without a system call.

mod backlog;

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use quinn_udp::{EcnCodepoint, RecvMeta, Transmit, UdpSocketState};
use rustix::net::sockopt;
use senic_ebpf::BypassRing;
use socket2::{Socket, Type};

use self::backlog::Backlog;
use crate::{Deliver, RailInterface, SocketFilter};

/// The most bytes that are passed to the kernel in one segmentation offload (GSO) send.
const MAX_GSO_BYTES: usize = 65_000;

/// Datagrams read in one system call.
const RECEIVE_BATCH: usize = 8;

/// The most bytes that can be queued between flushes.
const SEND_BYTES: usize = 4 * MAX_GSO_BYTES;

/// The most datagrams that can be queued between flushes.
const SEND_BATCH: usize = 256;

/// The usual upper bound, in bytes, on a packet that holds only a probe and an acknowledgement.
const SHORT_PACKET: usize = 384;

/// The size of the socket's receive and send buffers, in bytes. Without privilege,
/// `net.core.rmem_max` and `net.core.wmem_max` cap it.
const SOCKET_BUFFER: usize = 4 << 20;

/// The on/off switch and byte counter of a rail's UDP segmentation offload (GSO). The rail's
/// workers and the control thread share it.
#[derive(Default)]
pub struct Segmentation {
    is_off: AtomicBool,
    bytes: AtomicU64,
}

impl Segmentation {
    pub fn set_enabled(&self, enabled: bool) {
        self.is_off.store(!enabled, Relaxed);
    }

    /// The total bytes passed to the kernel in GSO sends, which hold several packets each.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }
}

/// A worker's handle to a `udp` rail. An `xdp` rail has one too, as its kernel socket.
pub struct UdpRail {
    pub(crate) segmentation: Arc<Segmentation>,
    pub(crate) filter: Arc<SocketFilter>,
    /// One socket for each of the rail's address families.
    endpoints: Vec<Endpoint>,
    /// The tc program has applied the filter rules, and counted each packet for its rule.
    is_behind_tc: bool,
    /// The tc program's ring for single packets, and the estimate of what waits in the sockets.
    bypass: Option<(BypassRing, Backlog)>,
    /// The receive buffers, one for each datagram of a batch.
    inbound: Box<[[u8; 1 << 16]]>,
    /// The bytes of the queued datagrams.
    outbound: Box<[u8]>,
    /// The datagrams that wait for a flush. Their bytes lie back to back in `outbound`.
    datagrams: VecDeque<Datagram>,
}

/// A UDP socket on one of the rail's addresses.
struct Endpoint {
    is_ipv4: bool,
    socket: Socket,
    /// `quinn_udp`'s record of which offloads the socket supports.
    state: UdpSocketState,
}

/// One GSO send: packets to one address, all of the same size except that the last may be shorter.
struct Datagram {
    to: SocketAddr,
    /// The datagram's bytes are `outbound[start..end]`.
    start: usize,
    end: usize,
    /// The size of each packet but the last, in bytes.
    segment_len: usize,
    /// How many more packets can be appended.
    segments_left: usize,
}

impl UdpRail {
    /// Uses those of an earlier daemon's sockets, `inherited`, that have the rail's addresses and port.
    pub fn open(
        iface: &RailInterface,
        inherited: &[OwnedFd],
        segmentation: Arc<Segmentation>,
    ) -> io::Result<Self> {
        Ok(Self {
            segmentation,
            filter: Arc::default(),
            endpoints: iface
                .addresses
                .iter()
                .map(|&ip| Endpoint::open(iface, inherited, ip))
                .collect::<io::Result<_>>()?,
            is_behind_tc: false,
            bypass: None,
            inbound: vec![[0; 1 << 16]; RECEIVE_BATCH].into(),
            outbound: vec![0; SEND_BYTES].into(),
            datagrams: VecDeque::with_capacity(SEND_BATCH),
        })
    }

    /// Records that the tc program is in front of the sockets, and which bypass ring it has for them.
    pub fn set_behind_tc(&mut self, ring: Option<BypassRing>) {
        (self.is_behind_tc, self.bypass) = (true, ring.map(|ring| (ring, Backlog::default())));
    }

    /// Delivers a batch, and returns how many packets that was. Sockets that seem empty by the tc
    /// program's count are read only if `poll_all` is set.
    #[inline]
    pub(crate) fn receive(&mut self, poll_all: bool, mut deliver: impl Deliver) -> usize {
        let Some((ring, backlog)) = &mut self.bypass else {
            return self.read_sockets(RECEIVE_BATCH, deliver).1;
        };
        let waiting = backlog.waiting(ring.passed()).map_or(RECEIVE_BATCH, |count| count as usize);
        if waiting == 0 && !poll_all {
            return ring.receive(&mut deliver);
        }
        // Asking for no more than what waits spares the kernel a look at the empty socket.
        let (datagrams, packets) = self.read_sockets(waiting.clamp(1, RECEIVE_BATCH), deliver);
        if let Some((ring, backlog)) = &mut self.bypass {
            ring.set_read(backlog.on_read(datagrams, ring.passed()));
        }
        packets
    }

    /// Reads up to `limit` datagrams from each socket, and delivers their packets after those in the
    /// bypass ring, which are older. Returns the number of datagrams, and of all packets.
    fn read_sockets(&mut self, limit: usize, mut deliver: impl Deliver) -> (usize, usize) {
        let (mut datagrams, mut packets) = (0, 0);
        for Endpoint { socket, state, .. } in &self.endpoints {
            let mut buffers = self.inbound.iter_mut().map(|buffer| IoSliceMut::new(buffer));
            let mut buffers: [_; RECEIVE_BATCH] =
                std::array::from_fn(|_| buffers.next().unwrap_or(IoSliceMut::new(&mut [])));
            let mut metas = [RecvMeta::default(); RECEIVE_BATCH];
            let count =
                state.recv(socket.into(), &mut buffers[..limit], &mut metas[..limit]).unwrap_or(0);
            datagrams += count;
            packets += self.bypass.as_mut().map_or(0, |(ring, _)| ring.receive(&mut deliver));
            for (buffer, meta) in buffers.iter_mut().zip(&metas[..count]) {
                // Keep only the IP address and port: an IPv6 flow label or scope would make the
                // address differ from the peer's configured one.
                let from = SocketAddr::new(meta.addr.ip(), meta.addr.port());
                let segments = buffer[..meta.len].chunks_mut(meta.stride.max(1));
                packets += segments.len();
                // An IPv4 socket also gets packets from interfaces that lack the tc program.
                if self.is_behind_tc && self.filter.admits(from.ip(), 0)
                    || self.filter.admits(from.ip(), segments.len())
                {
                    segments.for_each(|packet| {
                        deliver(from, meta.ecn == Some(EcnCodepoint::Ce), packet)
                    });
                }
            }
        }
        (datagrams, packets)
    }

    /// How many bytes of `outbound` are in use.
    fn used(&self) -> usize {
        self.datagrams.back().map_or(0, |last| last.end)
    }

    #[inline]
    pub(crate) fn room(&self, size: usize) -> usize {
        ((SEND_BYTES - self.used()) / size.max(1)).min(SEND_BATCH - self.datagrams.len())
    }

    #[inline]
    pub(crate) fn send(
        &mut self,
        to: SocketAddr,
        size: usize,
        fill: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) {
        let start = self.used();
        let buffer = self
            .outbound
            .get_mut(start..start + size)
            .filter(|_| self.datagrams.len() < SEND_BATCH);
        let Some(len @ 1..) = buffer.and_then(fill) else { return };
        match self.datagrams.back_mut() {
            Some(last) if last.to == to && last.can_append(len) => {
                last.end += len;
                last.segments_left =
                    if len == last.segment_len { last.segments_left - 1 } else { 0 };
            }
            _ => {
                let max_segments = Endpoint::for_destination(&self.endpoints, to)
                    .filter(|_| !self.segmentation.is_off.load(Relaxed))
                    .map_or(1, |endpoint| endpoint.state.max_gso_segments());
                let segments_left = max_segments.min(MAX_GSO_BYTES / len).saturating_sub(1);
                self.datagrams.push_back(Datagram {
                    to,
                    start,
                    end: start + len,
                    segment_len: len,
                    segments_left,
                });
            }
        }
    }

    #[inline]
    pub(crate) fn flush(&mut self) -> bool {
        while let Some(&Datagram { to, start, end, segment_len, .. }) = self.datagrams.front() {
            let (bytes, endpoint) =
                (&self.outbound[start..end], Endpoint::for_destination(&self.endpoints, to));
            // Any error except a full socket buffer counts as packet loss, which the transport
            // handles.
            if let Some(Err(error)) = endpoint.map(|endpoint| endpoint.send(to, bytes, segment_len))
                && error.kind() == io::ErrorKind::WouldBlock
            {
                return false;
            }
            if bytes.len() > segment_len {
                self.segmentation.bytes.fetch_add(bytes.len() as u64, Relaxed);
            }
            self.datagrams.pop_front();
        }
        true
    }

    /// Has the next packet in the bypass ring make [`ring_descriptor`](Self::ring_descriptor)
    /// readable.
    pub(crate) fn request_wake_up(&self) {
        self.bypass.iter().for_each(|(ring, _)| ring.request_wake_up());
    }

    /// The bypass ring's fd, if there is such a ring.
    pub(crate) fn ring_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.bypass.as_ref().map(|(ring, _)| ring.as_fd())
    }

    pub(crate) fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.endpoints.iter().map(|endpoint| endpoint.socket.as_fd())
    }
}

impl Datagram {
    /// Whether a packet of `len` bytes can be appended.
    ///
    /// A path follows each MTU probe with a short packet. Those two are sent separately, so that a
    /// NIC whose segmentation loses packets is not mistaken for a small MTU.
    #[inline]
    fn can_append(&self, len: usize) -> bool {
        let has_one_segment = self.end - self.start == self.segment_len;
        self.segments_left > 0
            && (len == self.segment_len
                || len < self.segment_len && !(has_one_segment && len <= SHORT_PACKET))
    }
}

impl Endpoint {
    fn open(iface: &RailInterface, inherited: &[OwnedFd], ip: IpAddr) -> io::Result<Self> {
        let socket =
            iface.inherit_or_bind(inherited, Type::DGRAM, SocketAddr::new(ip, iface.port))?;
        sockopt::set_socket_recv_buffer_size_force(&socket, SOCKET_BUFFER)
            .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, SOCKET_BUFFER))?;
        sockopt::set_socket_send_buffer_size_force(&socket, SOCKET_BUFFER)
            .or_else(|_| sockopt::set_socket_send_buffer_size(&socket, SOCKET_BUFFER))?;
        match ip {
            IpAddr::V4(_) => socket.set_tos_v4(EcnCodepoint::Ect0 as u32)?,
            IpAddr::V6(_) => socket.set_tclass_v6(EcnCodepoint::Ect0 as u32)?,
        }
        Ok(Self { is_ipv4: ip.is_ipv4(), state: UdpSocketState::new((&socket).into())?, socket })
    }

    /// Sends `bytes` as packets of `segment_len`. A single packet needs no control message, which
    /// makes the system call shorter.
    #[inline]
    fn send(&self, to: SocketAddr, bytes: &[u8], segment_len: usize) -> io::Result<()> {
        if bytes.len() <= segment_len {
            return self.socket.send_to(bytes, &to.into()).map(drop);
        }
        let (ecn, segment_size) = (Some(EcnCodepoint::Ect0), Some(segment_len));
        let transmit =
            Transmit { destination: to, ecn, contents: bytes, segment_size, src_ip: None };
        self.state.try_send((&self.socket).into(), &transmit)
    }

    /// The endpoint of the same address family as `to`.
    fn for_destination(endpoints: &[Self], to: SocketAddr) -> Option<&Self> {
        endpoints.iter().find(|endpoint| endpoint.is_ipv4 == to.is_ipv4())
    }
}
