//! `udp`: a kernel socket with segmentation and receive offload.

use std::io::{self, IoSliceMut};
use std::net::{SocketAddr, UdpSocket};

use anyhow::Result;
use quinn_udp::{RecvMeta, Transmit, UdpSocketState};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt;

use super::sealed::Wire;
use crate::trial::Side;

const DATAGRAM: usize = 65_000;
const SEGMENTS: usize = 64;
const RECEIVE_BATCH: usize = 8;
const KERNEL_BUFFER: usize = 8 << 20;

pub(super) struct Udp {
    socket: UdpSocket,
    state: UdpSocketState,
    peer: SocketAddr,
    window: u64,
    outbound: Box<[u8]>,
    /// Bytes in `outbound`, and in each of its packets but a shorter last.
    queued: usize,
    segment: usize,
    inbound: [Vec<u8>; RECEIVE_BATCH],
}

impl Udp {
    pub(super) fn open(side: &Side) -> Result<Self> {
        let socket = UdpSocket::bind(side.address(side.node))?;
        sockopt::set_socket_recv_buffer_size_force(&socket, KERNEL_BUFFER)?;
        sockopt::set_socket_send_buffer_size_force(&socket, KERNEL_BUFFER)?;
        // Wire-size frames pass through veth's ring of 256.
        let window =
            if side.trial.system.offload { (1 << 20) / side.trial.mtu as u64 } else { 256 };
        Ok(Self {
            state: UdpSocketState::new((&socket).into())?,
            socket,
            peer: side.address(1 - side.node),
            window,
            outbound: vec![0; DATAGRAM].into(),
            queued: 0,
            segment: 0,
            inbound: std::array::from_fn(|_| vec![0; 1 << 16]),
        })
    }
}

impl Wire for Udp {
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
        if len < self.segment || self.queued + len > DATAGRAM.min(SEGMENTS * len) {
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
            // What the kernel does not take is lost, like what the network drops.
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
