//! The system `floor`: a bare AF_XDP socket, which shows the least that AF_XDP can cost.
//!
//! This module uses senic's code for frame headers, but not its filter or its backend, so that a
//! slow backend cannot lower the baseline that it is measured against.

#![expect(unsafe_code, reason = "packet memory that the kernel shares")]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use senic_ebpf::{BaselineProgram, Link};
use senic_host::Netlink;
use senic_lab::wait_until;
use senic_nic::frame::Headers;
use xsk_rs::config::{BindFlags, FrameSize, LibxdpFlags, QueueSize, SocketConfig, UmemConfig};
use xsk_rs::{CompQueue, FillQueue, FrameDesc, RxQueue, Socket, TxQueue, Umem};

use super::sealed::PacketIo;
use crate::trial::Side;

/// Entries in each AF_XDP ring, and packet buffers for each direction.
const RING_SIZE: u32 = 1024;

/// Frames that the kernel sends for one wake-up call in copy mode.
const BATCH: usize = 32;

/// Packets that may be in flight: veth's own ring holds 256.
const WINDOW_PACKETS: u64 = 256;

/// An AF_XDP socket on queue 0 of the interface `r0`, with its four rings and its packet memory.
pub(crate) struct Floor {
    tx: TxQueue,
    rx: RxQueue,
    fill: FillQueue,
    completions: CompQueue,
    umem: Umem,
    /// The XDP program that redirects frames to the socket. Dropping it detaches the program.
    _program: (Link, BaselineProgram),
    /// The Ethernet, IP and UDP headers of each frame that is sent.
    headers: Headers,
    /// Bytes that one buffer holds. A longer frame spans several buffers.
    capacity: usize,
    /// Where a frame longer than `capacity` is built, before it is split over buffers.
    jumbo_out: Vec<u8>,
    /// Where a received frame that spans several buffers is joined.
    jumbo_in: Vec<u8>,
    /// Transmit buffers that are not in use.
    free: Vec<FrameDesc>,
    /// Transmit buffers that are filled, and wait for the next flush.
    queued: Vec<FrameDesc>,
    /// Scratch space for descriptors from the receive and completion rings.
    batch: [FrameDesc; 2 * BATCH],
}

impl Floor {
    pub(crate) fn open(side: &Side) -> Result<Self> {
        let own = Netlink::new()?.link("r0")?;
        let [from, to] = [side.node, 1 - side.node].map(|node| side.lab.nodes[node].endpoint(0));
        let headers = Headers::new(from?, to?).context("mixed families")?;

        let mut program = BaselineProgram::load()?;
        let attachment = program.attach(own.index)?;

        let ring = QueueSize::new(RING_SIZE)?;
        let size = FrameSize::new(if own.mtu <= 1500 { 2048 } else { 4096 })?;
        let layout = UmemConfig::builder()
            .frame_size(size)
            .fill_queue_size(ring)
            .comp_queue_size(ring)
            .build()?;
        let capacity = layout.mtu() as usize;
        let multi_buffer =
            if own.mtu > capacity { BindFlags::XDP_USE_SG } else { BindFlags::empty() };
        let config = SocketConfig::builder()
            .rx_queue_size(ring)
            .tx_queue_size(ring)
            .libxdp_flags(LibxdpFlags::XSK_LIBXDP_FLAGS_INHIBIT_PROG_LOAD)
            .bind_flags(BindFlags::XDP_USE_NEED_WAKEUP | multi_buffer)
            .build();
        let (name, buffers) = ("r0".parse()?, (2 * RING_SIZE).try_into()?);
        let (umem, mut free, (tx, rx, rings)) =
            wait_until("the queue", Duration::from_secs(5), || {
                let (umem, free) = Umem::new(layout, buffers, false).ok()?;
                // SAFETY: the UMEM is new, and has no other socket.
                let socket = unsafe { Socket::new(config, &umem, &name, 0) }.ok()?;
                Some((umem, free, socket))
            })?;
        let (mut fill, completions) = rings.context("no fill ring")?;
        // SAFETY: these buffers are this UMEM's, and leave `free` for good.
        unsafe { fill.produce(&free.split_off(RING_SIZE as usize)) };
        // SAFETY: the socket outlives both calls.
        let socket = unsafe { BorrowedFd::borrow_raw(rx.fd().as_raw_fd()) };
        program.set_socket(socket)?;
        // A frame counts against the socket's send buffer until it has arrived, and the default
        // buffer holds under a hundred frames.
        rustix::net::sockopt::set_socket_send_buffer_size_force(socket, 16 << 20)?;

        let (jumbo_out, jumbo_in) = (vec![0; own.mtu + 14], Vec::new());
        let (queued, batch) = (Vec::new(), [FrameDesc::default(); 2 * BATCH]);
        Ok(Self {
            tx,
            rx,
            fill,
            completions,
            umem,
            _program: (attachment, program),
            headers,
            capacity,
            jumbo_out,
            jumbo_in,
            free,
            queued,
            batch,
        })
    }

    /// Has `fill` write `len` bytes into a free buffer, and queues the buffer. `continues` means
    /// that the frame goes on in the next buffer.
    fn queue(&mut self, len: usize, continues: bool, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let mut descriptor = self.free.pop().context("the kernel keeps all transmit buffers")?;
        descriptor.set_options(continues.into());
        // SAFETY: a buffer from `free` is ours.
        let mut data = unsafe { self.umem.data_mut(&mut descriptor) };
        data.cursor().set_pos(len);
        fill(data.contents_mut());
        self.queued.push(descriptor);
        Ok(())
    }
}

impl PacketIo for Floor {
    fn window(&self) -> u64 {
        WINDOW_PACKETS
    }

    fn push(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let (headers, len) = (self.headers, self.headers.size() + len);
        let build = |frame: &mut [u8]| {
            fill(&mut frame[headers.size()..]);
            headers.write(frame);
        };
        if len <= self.capacity {
            self.queue(len, false, build)?;
        } else {
            let mut frame = std::mem::take(&mut self.jumbo_out);
            build(&mut frame[..len]);
            for (index, piece) in frame[..len].chunks(self.capacity).enumerate() {
                self.queue(piece.len(), (index + 1) * self.capacity < len, |buffer| {
                    buffer.copy_from_slice(piece)
                })?;
            }
            self.jumbo_out = frame;
        }
        if self.queued.len() >= BATCH { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        if self.queued.is_empty() {
            return Ok(());
        }
        // SAFETY: these buffers leave `queued`, and the ring has room for each.
        unsafe { self.tx.produce(&self.queued) };
        for _ in 0..self.queued.drain(..).len() {
            if self.tx.nb_free_exact() == RING_SIZE {
                break;
            }
            self.tx.wakeup()?;
        }
        // SAFETY: the batch is only overwritten.
        while let count @ 1.. = unsafe { self.completions.consume(&mut self.batch) } {
            self.free.extend(&self.batch[..count]);
        }
        Ok(())
    }

    fn poll(&mut self, mut deliver: impl FnMut(&mut [u8]) -> Result<()>) -> Result<bool> {
        // SAFETY: the batch is only overwritten.
        let count = unsafe { self.rx.consume(&mut self.batch) };
        for descriptor in &mut self.batch[..count] {
            let last = !descriptor.has_more_frames();
            // SAFETY: the kernel has just handed this buffer over.
            let mut data = unsafe { self.umem.data_mut(descriptor) };
            let mut frame = data.contents_mut();
            if !last || !self.jumbo_in.is_empty() {
                self.jumbo_in.extend_from_slice(frame);
                frame = &mut self.jumbo_in;
            }
            if last {
                deliver(&mut frame[self.headers.size()..])?;
                self.jumbo_in.clear();
            }
        }
        // SAFETY: nothing borrows these buffers any more.
        unsafe { self.fill.produce(&self.batch[..count]) };
        Ok(count > 0)
    }

    fn sleep(&mut self) -> Result<()> {
        Ok(self.rx.poll(10).map(drop)?)
    }
}
