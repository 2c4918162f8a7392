//! The `udp` backend: kernel sockets with segmentation and receive offload. Needs no privilege.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use quinn_udp::{EcnCodepoint, RecvMeta, Transmit, UdpSocketState};
use rustix::net::sockopt;
use socket2::{Socket, Type};

use crate::{Deliver, RailInterface, SocketFilter};

/// Bytes that the kernel takes or gives in one offloaded datagram, at most.
const DATAGRAM: usize = 65_000;

/// Datagrams read in one system call.
const RECEIVE_BATCH: usize = 8;

/// Bytes that wait for a flush, at most.
const SEND_BYTES: usize = 4 * DATAGRAM;

/// Datagrams that wait for a flush, at most.
const SEND_BATCH: usize = 256;

/// A packet that holds only a probe and an acknowledgement is seldom longer, in bytes.
const SHORT_PACKET: usize = 384;

/// Bytes of kernel buffer in each direction. Without privilege, `net.core.rmem_max` caps it.
const KERNEL_BUFFER: usize = 4 << 20;

/// The switch for a rail's UDP segmentation offload, which its workers and the control thread share.
#[derive(Default)]
pub struct Segmentation {
    is_off: AtomicBool,
    bytes: AtomicU64,
}

impl Segmentation {
    pub fn set_enabled(&self, enabled: bool) {
        self.is_off.store(!enabled, Relaxed);
    }

    /// The bytes so far that were handed to the kernel as several packets in one datagram.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }
}

pub struct UdpRail {
    pub(crate) segmentation: Arc<Segmentation>,
    pub(crate) guard: Arc<SocketFilter>,
    endpoints: Vec<Endpoint>,
    inbound: Box<[[u8; 1 << 16]]>,
    outbound: Box<[u8]>,
    /// They lie one after the other in `outbound`.
    datagrams: VecDeque<Datagram>,
}

struct Endpoint {
    is_ipv4: bool,
    socket: Socket,
    state: UdpSocketState,
}

/// Packets to one address, all of one size but for a shorter last.
struct Datagram {
    to: SocketAddr,
    start: usize,
    end: usize,
    packet: usize,
    /// How many more packets it can take.
    spare: usize,
}

impl UdpRail {
    pub fn open(site: &RailInterface, segmentation: Arc<Segmentation>) -> io::Result<Self> {
        Ok(Self {
            segmentation,
            guard: Arc::default(),
            endpoints: site
                .addresses
                .iter()
                .map(|&ip| Endpoint::open(site, ip))
                .collect::<io::Result<_>>()?,
            inbound: vec![[0; 1 << 16]; RECEIVE_BATCH].into(),
            outbound: vec![0; SEND_BYTES].into(),
            datagrams: VecDeque::with_capacity(SEND_BATCH),
        })
    }

    pub(crate) fn receive(&mut self, mut deliver: impl Deliver) -> usize {
        let mut packets = 0;
        for Endpoint { socket, state, .. } in &self.endpoints {
            let mut buffers = self.inbound.iter_mut().map(|buffer| IoSliceMut::new(buffer));
            let mut buffers: [_; RECEIVE_BATCH] =
                std::array::from_fn(|_| buffers.next().unwrap_or(IoSliceMut::new(&mut [])));
            let mut metas = [RecvMeta::default(); RECEIVE_BATCH];
            let count = state.recv(socket.into(), &mut buffers, &mut metas).unwrap_or(0);
            for (buffer, meta) in buffers.iter_mut().zip(&metas[..count]) {
                // Not the whole address: its flow label and scope would make it differ.
                let from = SocketAddr::new(meta.addr.ip(), meta.addr.port());
                let pieces = buffer[..meta.len].chunks_mut(meta.stride.max(1));
                packets += pieces.len();
                if self.guard.admits(from.ip(), pieces.len()) {
                    pieces.for_each(|packet| {
                        deliver(from, meta.ecn == Some(EcnCodepoint::Ce), packet)
                    });
                }
            }
        }
        packets
    }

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
            Some(last) if last.to == to && last.takes(len) => {
                last.end += len;
                last.spare = if len == last.packet { last.spare - 1 } else { 0 };
            }
            _ => {
                let most = Endpoint::facing(&self.endpoints, to)
                    .filter(|_| !self.segmentation.is_off.load(Relaxed))
                    .map_or(1, |one| one.state.max_gso_segments());
                let spare = most.min(DATAGRAM / len).saturating_sub(1);
                self.datagrams.push_back(Datagram {
                    to,
                    start,
                    end: start + len,
                    packet: len,
                    spare,
                });
            }
        }
    }

    #[inline]
    pub(crate) fn flush(&mut self) -> bool {
        while let Some(&Datagram { to, start, end, packet, .. }) = self.datagrams.front() {
            let transmit = Transmit {
                destination: to,
                ecn: Some(EcnCodepoint::Ect0),
                contents: &self.outbound[start..end],
                segment_size: (end - start > packet).then_some(packet),
                src_ip: None,
            };
            // Any error but a full buffer is a lost packet, and the path's business.
            if let Some(Endpoint { socket, state, .. }) = Endpoint::facing(&self.endpoints, to)
                && let Err(error) = state.try_send(socket.into(), &transmit)
                && error.kind() == io::ErrorKind::WouldBlock
            {
                return false;
            }
            if transmit.segment_size.is_some() {
                self.segmentation.bytes.fetch_add((end - start) as u64, Relaxed);
            }
            self.datagrams.pop_front();
        }
        true
    }

    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.endpoints.iter().map(|endpoint| endpoint.socket.as_fd())
    }
}

impl Datagram {
    /// A path follows each MTU probe with a short packet. Those two go apart, so that a NIC whose
    /// segmentation loses packets cannot pass for a small MTU.
    #[inline]
    fn takes(&self, len: usize) -> bool {
        let is_lone = self.end - self.start == self.packet;
        self.spare > 0
            && (len == self.packet || len < self.packet && !(is_lone && len <= SHORT_PACKET))
    }
}

impl Endpoint {
    fn open(site: &RailInterface, ip: IpAddr) -> io::Result<Self> {
        let socket = site.bind(Type::DGRAM, SocketAddr::new(ip, site.port))?;
        sockopt::set_socket_recv_buffer_size_force(&socket, KERNEL_BUFFER)
            .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, KERNEL_BUFFER))?;
        sockopt::set_socket_send_buffer_size_force(&socket, KERNEL_BUFFER)
            .or_else(|_| sockopt::set_socket_send_buffer_size(&socket, KERNEL_BUFFER))?;
        Ok(Self { is_ipv4: ip.is_ipv4(), state: UdpSocketState::new((&socket).into())?, socket })
    }

    fn facing(endpoints: &[Self], to: SocketAddr) -> Option<&Self> {
        endpoints.iter().find(|endpoint| endpoint.is_ipv4 == to.is_ipv4())
    }
}
