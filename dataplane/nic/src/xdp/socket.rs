//! One AF_XDP socket on one queue of a NIC: whole Ethernet frames in, whole frames out.
//!
//! Every `unsafe` block here rests on one invariant: each buffer has one owner at a time. A receive
//! buffer is the kernel's, or ours between the receive ring and the fill ring. A transmit buffer is
//! in `free`, or the kernel's until it completes. The two kinds never mix, so sending cannot starve
//! receiving.
//!
//! In zero-copy mode the host's own traffic arrives in these buffers too, so the driver must never
//! depend on the worker. There are enough buffers for the NIC's ring and a full receive ring at
//! once. `XDP_USE_NEED_WAKEUP` is not set, because with it Intel's drivers stop the whole queue
//! while the receive ring is full. Without it they drop senic's frames and pass the rest.

#![expect(unsafe_code, reason = "packet memory that the kernel shares")]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::xdp::{self, SocketAddrXdp, SocketAddrXdpFlags as BindFlags};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use senic_wire::limits::MAX_PACKET;

use super::ring::{Descriptor, Ring};
use super::sizes::{BATCH, SEND_BUFFERS, Sizes};
use super::umem::Umem;
use crate::frame::MAX_HEADERS;

/// How many descriptors the kernel sends in copy mode for one kick (a `send` system call that tells
/// it to process the transmit ring).
const FRAMES_PER_KICK: u32 = 32;

/// `XDP_PKT_CONTD`: the frame goes on in the next descriptor.
const CONTINUES: u32 = 1;

/// The fill and transmit rings have at least this many slots for each buffer, because the kernel
/// can hand a buffer back before it advances the consumer index past that buffer's slot.
const SLOTS_PER_BUFFER: u32 = 2;

/// The interval between attempts to bind a queue that the kernel has not released yet.
const BIND_RETRY: Duration = Duration::from_millis(20);

/// An AF_XDP socket with its UMEM and rings.
pub(super) struct Socket {
    fd: OwnedFd,
    /// The index of the NIC queue that the socket is bound to.
    pub(super) queue: u32,
    umem: Umem,
    rx: Ring<Descriptor>,
    fill: Ring<u64>,
    /// The bytes so far of a received frame that spans several buffers. They are kept between
    /// calls, because a batch can end in the middle of a frame.
    partial: Vec<u8>,
    /// How many bytes of a frame one buffer holds.
    capacity: usize,
    is_zero_copy: bool,
    /// The transmit side; `None` for a socket that only receives.
    sender: Option<Sender>,
}

/// A socket's transmit side. Only one of a worker's sockets has one.
struct Sender {
    tx: Ring<Descriptor>,
    completions: Ring<u64>,
    /// The UMEM addresses of the unused transmit buffers. The list is a stack, so that a light load
    /// keeps using the few buffers that are in the CPU cache.
    free: Vec<u64>,
    /// Whether the transmit ring holds descriptors that the kernel has not taken yet.
    needs_kick: bool,
}

impl Socket {
    /// Creates a socket on one queue of an interface. The first `sizes.receive_buffers` buffers of
    /// the UMEM are for receiving, and any others for sending. The kernel releases a queue some
    /// time after its last socket has closed, so a busy queue is retried until `deadline`.
    pub(super) fn bind(
        (interface, queue): (u32, u32),
        sizes: Sizes,
        umem: Umem,
        deadline: Instant,
    ) -> io::Result<Self> {
        let fd = rustix::net::socket_with(
            AddressFamily::XDP,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            None,
        )?;
        umem.register(&fd)?;
        let fill_size = (SLOTS_PER_BUFFER * sizes.receive_buffers).next_power_of_two();
        sockopt::set_xdp_umem_fill_ring_size(&fd, fill_size)?;
        sockopt::set_xdp_umem_completion_ring_size(&fd, SEND_BUFFERS)?;
        sockopt::set_xdp_rx_ring_size(&fd, sizes.receive_ring)?;
        let offsets = sockopt::xdp_mmap_offsets(&fd)?;
        let rx = Ring::map(&fd, xdp::XDP_PGOFF_RX_RING, offsets.rx, sizes.receive_ring)?;
        let mut fill = Ring::map(&fd, xdp::XDP_UMEM_PGOFF_FILL_RING, offsets.fr, fill_size)?;

        // Populate the fill ring before `bind`: a driver that finds it empty then may never look
        // again.
        let mut buffers = umem.addresses();
        buffers.by_ref().take(sizes.receive_buffers as usize).for_each(|buffer| fill.push(buffer));
        fill.submit();
        let free = Vec::from_iter(buffers);
        let sender = (!free.is_empty()).then(|| Sender::new(&fd, free, sizes)).transpose()?;

        // Name the mode explicitly, or the kernel would silently fall back from zero-copy to copy.
        let mut flags =
            if sizes.is_zero_copy { BindFlags::XDP_ZEROCOPY } else { BindFlags::XDP_COPY };
        flags.set(BindFlags::XDP_USE_SG, sizes.is_multi_buffer);
        while let Err(error) = rustix::net::bind(&fd, &SocketAddrXdp::new(flags, interface, queue))
        {
            if error != Errno::BUSY || Instant::now() >= deadline {
                return Err(error.into());
            }
            std::thread::sleep(BIND_RETRY);
        }
        let (partial, capacity) = (Vec::with_capacity(MAX_HEADERS + MAX_PACKET), sizes.capacity());
        Ok(Self {
            fd,
            queue,
            umem,
            rx,
            fill,
            partial,
            capacity,
            is_zero_copy: sizes.is_zero_copy,
            sender,
        })
    }

    /// Delivers a batch, and returns how many buffers that was.
    #[inline]
    pub(super) fn receive(&mut self, deliver: &mut impl FnMut(&mut [u8])) -> usize {
        let Self { umem, rx, fill, partial, .. } = self;
        let batch = rx.pop(BATCH);
        let count = batch.len();
        for Descriptor { address, len, options } in batch {
            // SAFETY: the kernel has just handed this buffer over, and gets it back only below.
            let bytes = unsafe { umem.bytes(address, len as usize) };
            let continues = options & CONTINUES != 0;
            if partial.is_empty() && !continues {
                deliver(bytes);
            } else {
                // A frame that is longer than any of senic's is truncated, and then fails to parse.
                let room = partial.capacity() - partial.len();
                partial.extend_from_slice(&bytes[..bytes.len().min(room)]);
                if !continues {
                    deliver(partial);
                    partial.clear();
                }
            }
            fill.push(address);
        }
        if count > 0 {
            // Refill before releasing the receive slots, so that the buffers which the NIC needs
            // can never all end up in the receive ring.
            fill.submit();
            rx.release();
        }
        count
    }

    /// Runs the driver's receive work on this thread. Needs `SO_BUSY_POLL` on the socket.
    pub(super) fn busy_poll(&self) {
        let _ = rustix::net::recv(&self.fd, &mut [0; 0], RecvFlags::DONTWAIT);
    }

    /// How many bytes of a frame one buffer holds.
    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    /// How many transmit buffers are free.
    #[inline]
    pub(super) fn free_buffers(&mut self) -> usize {
        let Some(sender) = &mut self.sender else { return 0 };
        if sender.free.len() < (SEND_BUFFERS - BATCH) as usize {
            sender.reclaim();
        }
        sender.free.len()
    }

    /// Queues one buffer. `fill` writes up to `size` bytes into it and returns their number, or
    /// `None` to send nothing. If the frame `continues`, the rest of it must follow before the next
    /// flush.
    #[inline]
    pub(super) fn send(
        &mut self,
        size: usize,
        continues: bool,
        fill: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) {
        let Some(sender) = self.sender.as_mut().filter(|_| size <= self.capacity) else { return };
        if sender.free.is_empty() {
            sender.reclaim();
        }
        let Some(&address) = sender.free.last() else { return };
        // SAFETY: a buffer in `free` is ours, and `size` does not reach into the next.
        if let Some(len) = fill(unsafe { self.umem.bytes(address, size) }) {
            sender.free.pop();
            let (len, options) = (len.min(size) as u32, if continues { CONTINUES } else { 0 });
            sender.tx.push(Descriptor { address, len, options });
            sender.needs_kick = true;
        }
    }

    /// Submits the queued descriptors and kicks the kernel. Returns whether it took all of them.
    #[inline]
    pub(super) fn flush(&mut self) -> bool {
        let Some(sender) = self.sender.as_mut().filter(|sender| sender.needs_kick) else {
            return true;
        };
        sender.tx.submit();
        let mut backlog = sender.tx.backlog();
        // A driver in zero-copy mode takes all from one kick. In copy mode each kick sends a batch,
        // and before Linux 6.17 the ring shows no progress until the last of them.
        let mut kicks_left = backlog.div_ceil(FRAMES_PER_KICK);
        while backlog > 0 {
            let _ = rustix::net::send(&self.fd, &[], SendFlags::DONTWAIT);
            let before = std::mem::replace(&mut backlog, sender.tx.backlog());
            kicks_left = kicks_left.saturating_sub(1);
            if self.is_zero_copy || backlog == before && kicks_left == 0 {
                break;
            }
        }
        sender.needs_kick = backlog > 0;
        !sender.needs_kick
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Sender {
    fn new(socket: &OwnedFd, free: Vec<u64>, sizes: Sizes) -> io::Result<Self> {
        sockopt::set_xdp_tx_ring_size(socket, SLOTS_PER_BUFFER * SEND_BUFFERS)?;
        // In copy mode a frame counts against the socket's send buffer until it has left the host.
        // The default size holds under a hundred frames, and the number of transmit buffers is
        // limit enough.
        let _ = sockopt::set_socket_send_buffer_size_force(socket, 2 * sizes.buffer * free.len());
        let offsets = sockopt::xdp_mmap_offsets(socket)?;
        Ok(Self {
            tx: Ring::map(
                socket,
                xdp::XDP_PGOFF_TX_RING,
                offsets.tx,
                SLOTS_PER_BUFFER * SEND_BUFFERS,
            )?,
            completions: Ring::map(
                socket,
                xdp::XDP_UMEM_PGOFF_COMPLETION_RING,
                offsets.cr,
                SEND_BUFFERS,
            )?,
            free,
            needs_kick: false,
        })
    }

    /// Moves the buffers that the kernel has finished sending from the completion ring to `free`.
    fn reclaim(&mut self) {
        let before = self.free.len();
        self.free.extend(self.completions.pop(SEND_BUFFERS));
        if self.free.len() > before {
            self.completions.release();
        }
    }
}
