//! The system `udp`: a kernel socket with segmentation offload (GSO) and receive offload (GRO).

use std::io::{self, IoSliceMut};
use std::net::{SocketAddr, UdpSocket};

use anyhow::Result;
use quinn_udp::{RecvMeta, Transmit, UdpSocketState};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt;

use super::sealed::PacketIo;
use crate::trial::Side;

/// The most bytes that one send passes to the kernel for segmentation.
const MAX_SEND_BYTES: usize = 65_000;
/// The most packets that the kernel makes from one send.
const MAX_SEGMENTS: usize = 64;
/// Buffers that one receive call can fill.
const RECEIVE_BATCH: usize = 8;
const SOCKET_BUFFER_BYTES: usize = 8 << 20;

/// A UDP socket that sends and receives packets in batches.
pub(super) struct Udp {
    socket: UdpSocket,
    state: UdpSocketState,
    peer: SocketAddr,
    /// How many packets may be in flight.
    window: u64,
    /// The packets that wait for the next flush, back to back.
    outbound: Box<[u8]>,
    /// Bytes in `outbound`.
    queued: usize,
    /// The length of each packet in `outbound`. Only the last packet may be shorter.
    segment: usize,
    /// The receive buffers, each of which may get several packets that GRO has joined.
    inbound: [Vec<u8>; RECEIVE_BATCH],
}

impl Udp {
    pub(super) fn open(side: &Side) -> Result<Self> {
        let socket = UdpSocket::bind(side.address(side.node))?;
        sockopt::set_socket_recv_buffer_size_force(&socket, SOCKET_BUFFER_BYTES)?;
        sockopt::set_socket_send_buffer_size_force(&socket, SOCKET_BUFFER_BYTES)?;
        // Without offload, each packet takes one of the 256 entries of veth's ring.
        let window =
            if side.trial.system.offload { (1 << 20) / side.trial.mtu as u64 } else { 256 };
        Ok(Self {
            state: UdpSocketState::new((&socket).into())?,
            socket,
            peer: side.address(1 - side.node),
            window,
            outbound: vec![0; MAX_SEND_BYTES].into(),
            queued: 0,
            segment: 0,
            inbound: std::array::from_fn(|_| vec![0; 1 << 16]),
        })
    }
}

impl PacketIo for Udp {
    fn window(&self) -> u64 {
        self.window
    }

    fn push(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        if len > self.segment {
            self.flush()?;
            self.segment = len;
        }
        fill(&mut self.outbound[self.queued..][..len]);
        self.queued += len;
        if len < self.segment || self.queued + len > MAX_SEND_BYTES.min(MAX_SEGMENTS * len) {
            self.flush()?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let (queued, segment) =
            (std::mem::take(&mut self.queued), std::mem::take(&mut self.segment));
        if queued > 0 {
            let (contents, segment_size) =
                (&self.outbound[..queued], (queued > segment).then_some(segment));
            let transmit = Transmit {
                destination: self.peer,
                ecn: None,
                contents,
                segment_size,
                src_ip: None,
            };
            // Packets that the kernel refuses are lost, like packets that the network drops.
            let _ = self.state.try_send((&self.socket).into(), &transmit);
        }
        Ok(())
    }

    fn poll(&mut self, mut deliver: impl FnMut(&mut [u8]) -> Result<()>) -> Result<bool> {
        let mut buffers = self.inbound.each_mut().map(|buffer| IoSliceMut::new(buffer));
        let mut metas = [RecvMeta::default(); RECEIVE_BATCH];
        let count = match self.state.recv((&self.socket).into(), &mut buffers, &mut metas) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            result => result?,
        };
        for (buffer, meta) in buffers.iter_mut().zip(&metas[..count]) {
            buffer[..meta.len].chunks_mut(meta.stride.max(1)).try_for_each(&mut deliver)?;
        }
        Ok(true)
    }

    fn sleep(&mut self) -> Result<()> {
        let limit = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };
        Ok(poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&limit)).map(drop)?)
    }
}
