//! One worker's packet memory and AF_XDP sockets on a NIC: whole Ethernet frames in, whole frames out.
//!
//! Every `unsafe` block here rests on one invariant: all descriptors come from this UMEM, and
//! each buffer has one owner at a time. A receive buffer is the kernel's, or ours between
//! `consume` and `produce` in [`Sockets::receive`]. A transmit buffer is in `free`, in `queued`,
//! or the kernel's until it completes. The two kinds never mix, so sending cannot starve receiving.

#![expect(unsafe_code, reason = "packet memory that the kernel shares")]

use std::error::Error;
use std::io;
use std::num::NonZeroU32;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::net::sockopt::{set_socket_send_buffer_size_force, xdp_options};
use rustix::net::xdp::XdpOptionsFlags;
use rustix::net::{RecvFlags, recv};
use senic_config::XdpOptions;
use senic_wire::limits::MAX_PACKET;
use xsk_rs::config::{BindFlags, FrameSize, LibxdpFlags, QueueSize, SocketConfig, UmemConfig};
use xsk_rs::{CompQueue, FillQueue, FrameDesc, RxQueue, Socket, TxQueue, Umem};

use crate::Site;
use crate::frame::MAX_HEADERS;
use crate::site::set_option;

/// Descriptors read from a ring at once.
const BATCH: usize = 64;

/// Receive buffers for all the queues, and the least and most that one queue gets of them.
const RECEIVE_BUFFERS: u32 = 8192;
const QUEUE_BUFFERS: (u32, u32) = (512, 2048);

const SEND_BUFFERS: u32 = 1024;

/// The rings that we fill have twice as many places as there are buffers, because the kernel can
/// hand a buffer back before it shows that it has taken it.
const SLACK: u32 = 2;

/// Bytes of each buffer that the kernel keeps for XDP programs.
const HEADROOM: usize = 256;

/// Bytes of a frame beyond its MTU: Ethernet's header and a VLAN tag.
const FRAMING: usize = 18;

/// `XDP_PKT_CONTD`: the frame goes on in the next descriptor.
const CONTINUES: u32 = 1;

/// The socket options that hand a queue's receive work to its worker: microseconds, and packets.
const BUSY_POLL: [(i32, i32); 3] = [
    (libc::SO_PREFER_BUSY_POLL, 1),
    (libc::SO_BUSY_POLL, 20),
    (libc::SO_BUSY_POLL_BUDGET, BATCH as i32),
];

/// The kernel releases a queue some time after its last socket has closed.
const RELEASE_WAIT: Duration = Duration::from_secs(2);

pub(super) struct Sockets {
    queues: Vec<Queue>,
    /// The first queue's. One is enough for one thread.
    tx: TxQueue,
    completions: CompQueue,
    umem: Umem,
    zero_copy: bool,
    busy_poll: bool,

    /// Bytes that a buffer holds.
    capacity: usize,
    /// A stack, so that a light load keeps using the few buffers that are in the cache.
    free: Vec<FrameDesc>,
    queued: Vec<FrameDesc>,
    /// The transmit ring holds descriptors that the kernel has to be told of.
    needs_kick: bool,
    batch: [FrameDesc; BATCH],
    /// A frame that is too long for one buffer is made here.
    jumbo: Box<[u8]>,
}

struct Queue {
    rx: RxQueue,
    fill: FillQueue,
    /// The start of a frame that spans several buffers. A batch can end inside one.
    partial: Vec<u8>,
}

impl Sockets {
    pub(super) fn open(site: &Site, queues: &[u32], options: XdpOptions) -> io::Result<Self> {
        let deadline = Instant::now() + RELEASE_WAIT;
        loop {
            match Self::try_open(site, queues, options) {
                Err(error)
                    if error.raw_os_error() == Some(libc::EBUSY) && Instant::now() < deadline =>
                {
                    std::thread::sleep(Duration::from_millis(20));
                }
                result => return result,
            }
        }
    }

    fn try_open(site: &Site, queues: &[u32], options: XdpOptions) -> io::Result<Self> {
        let (count, mtu) = (queues.len() as u32, site.link.mtu);
        let per_queue =
            (RECEIVE_BUFFERS / count.next_power_of_two()).clamp(QUEUE_BUFFERS.0, QUEUE_BUFFERS.1);
        let ring = |size| QueueSize::new(size).map_err(cause);
        let buffer = if mtu + FRAMING + HEADROOM <= 2048 { 2048 } else { 4096 };
        let capacity = buffer as usize - HEADROOM;
        let umem_config = UmemConfig::builder()
            .frame_size(FrameSize::new(buffer).map_err(cause)?)
            .fill_queue_size(ring(SLACK * per_queue)?)
            .comp_queue_size(ring(SEND_BUFFERS)?)
            .build()
            .map_err(cause)?;
        let count = NonZeroU32::MIN.saturating_add(count * per_queue + SEND_BUFFERS - 1);
        let (umem, mut free) = Umem::new(umem_config, count, options.huge_pages).map_err(cause)?;

        let mut flags = BindFlags::XDP_USE_NEED_WAKEUP;
        flags.set(BindFlags::XDP_USE_SG, mtu + FRAMING > capacity);
        let config = SocketConfig::builder()
            .rx_queue_size(ring(per_queue)?)
            .tx_queue_size(ring(SLACK * SEND_BUFFERS)?)
            .libxdp_flags(LibxdpFlags::XSK_LIBXDP_FLAGS_INHIBIT_PROG_LOAD)
            .bind_flags(flags)
            .build();
        let (name, mut sender, mut opened) =
            (site.interface.parse().map_err(cause)?, None, Vec::new());
        for &queue in queues {
            // SAFETY: no other socket of this UMEM is on this queue, and libxdp loads no program.
            let (tx, rx, rings) =
                unsafe { Socket::new(config, &umem, &name, queue) }.map_err(cause)?;
            let (mut fill, completions) = rings.ok_or(io::ErrorKind::AlreadyExists)?;
            // SAFETY: these buffers leave `free` for good.
            unsafe { fill.produce(&free.split_off(free.len() - per_queue as usize)) };
            sender.get_or_insert((tx, completions));
            opened.push(Queue { rx, fill, partial: Vec::with_capacity(MAX_HEADERS + MAX_PACKET) });
        }
        for queue in opened.iter().filter(|_| options.busy_poll) {
            let set =
                |(name, value)| set_option(descriptor(&queue.rx), (libc::SOL_SOCKET, name), value);
            BUSY_POLL.into_iter().try_for_each(set)?;
        }
        let (tx, completions) = sender.ok_or(io::ErrorKind::NotFound)?;
        // In copy mode a frame counts against this until it has left the host. The default holds
        // under a hundred, and the transmit buffers are limit enough.
        let _ = set_socket_send_buffer_size_force(
            descriptor(&opened[0].rx),
            2 * buffer as usize * SEND_BUFFERS as usize,
        );
        Ok(Self {
            zero_copy: xdp_options(descriptor(&opened[0].rx))?
                .contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY),
            busy_poll: options.busy_poll,
            queues: opened,
            tx,
            completions,
            umem,
            capacity,
            free,
            queued: Vec::with_capacity(SEND_BUFFERS as usize),
            needs_kick: false,
            batch: [FrameDesc::default(); BATCH],
            jumbo: vec![0; MAX_HEADERS + MAX_PACKET].into(),
        })
    }

    pub(super) fn is_zero_copy(&self) -> bool {
        self.zero_copy
    }

    /// By queue.
    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.queues.iter().map(|queue| descriptor(&queue.rx))
    }

    /// Delivers a batch from each queue, and returns how many buffers that was.
    #[inline]
    pub(super) fn receive(&mut self, mut deliver: impl FnMut(&mut [u8])) -> usize {
        let mut total = 0;
        for Queue { rx, fill, partial } in &mut self.queues {
            // SAFETY: the batch is only overwritten.
            let count = unsafe { rx.consume(&mut self.batch) };
            for descriptor in &mut self.batch[..count] {
                let continues = descriptor.has_more_frames();
                // SAFETY: the kernel has just handed this buffer over.
                let mut data = unsafe { self.umem.data_mut(descriptor) };
                let bytes = data.contents_mut();
                if partial.is_empty() && !continues {
                    deliver(bytes);
                    continue;
                }
                // A frame beyond any of senic's is cut short, and then fails to parse.
                partial.extend_from_slice(
                    &bytes[..bytes.len().min(partial.capacity() - partial.len())],
                );
                if !continues {
                    deliver(partial);
                    partial.clear();
                }
            }
            // SAFETY: nothing borrows these buffers any more. The ring has a place for each.
            unsafe { fill.produce(&self.batch[..count]) };
            if self.busy_poll && count == 0 || self.zero_copy && fill.needs_wakeup() {
                // This runs the driver's receive work, or has it run.
                let _ = recv(descriptor(rx), &mut [0; 0], RecvFlags::DONTWAIT);
            }
            total += count;
        }
        total
    }

    /// How many frames of up to `size` bytes can be sent.
    #[inline]
    pub(super) fn room(&mut self, size: usize) -> usize {
        if self.free.len() < SEND_BUFFERS as usize - BATCH {
            self.reclaim();
        }
        if size <= self.capacity {
            self.free.len()
        } else {
            self.free.len() / size.div_ceil(self.capacity)
        }
    }

    fn reclaim(&mut self) {
        // SAFETY: the batch is only overwritten.
        while let count @ 1.. = unsafe { self.completions.consume(&mut self.batch) } {
            self.free.extend(&self.batch[..count]);
        }
    }

    /// Lends `fill` a buffer of `size` bytes, and queues as many as it returns.
    #[inline]
    pub(super) fn send(&mut self, size: usize, fill: impl FnOnce(&mut [u8]) -> Option<usize>) {
        if size <= self.capacity {
            if self.free.is_empty() {
                self.reclaim();
            }
            return self.queue(size, 0, fill);
        }
        let mut jumbo = std::mem::take(&mut self.jumbo);
        if self.room(size) > 0
            && let Some(len) = jumbo.get_mut(..size).and_then(fill)
        {
            let mut pieces = jumbo[..len].chunks(self.capacity).peekable();
            while let Some(piece) = pieces.next() {
                self.queue(piece.len(), pieces.peek().map_or(0, |_| CONTINUES), |buffer| {
                    buffer.copy_from_slice(piece);
                    Some(piece.len())
                });
            }
        }
        self.jumbo = jumbo;
    }

    #[inline]
    fn queue(&mut self, size: usize, options: u32, fill: impl FnOnce(&mut [u8]) -> Option<usize>) {
        let Some(descriptor) = self.free.last_mut() else { return };
        descriptor.set_options(options);
        // SAFETY: a buffer in `free` is ours.
        let mut data = unsafe { self.umem.data_mut(descriptor) };
        data.cursor().set_pos(size);
        if let Some(len) = fill(data.contents_mut()) {
            data.cursor().set_pos(len);
            self.queued.extend(self.free.pop());
        }
    }

    /// Returns whether the kernel has taken everything.
    #[inline]
    pub(super) fn flush(&mut self) -> bool {
        if !self.queued.is_empty() {
            // SAFETY: these buffers leave `queued`. The ring has a place for every transmit buffer.
            unsafe { self.tx.produce(&self.queued) };
            self.queued.clear();
            self.needs_kick = true;
        }
        // A driver in zero-copy mode takes all from one kick. In copy mode each kick sends a few.
        while self.needs_kick {
            let before = (self.tx.nb_free_exact(), self.completions.nb_avail_exact());
            if self.busy_poll || self.tx.needs_wakeup() {
                let _ = self.tx.wakeup();
            }
            let free = self.tx.nb_free_exact();
            self.needs_kick = free < SLACK * SEND_BUFFERS;
            if self.zero_copy || before == (free, self.completions.nb_avail_exact()) {
                break;
            }
        }
        !self.needs_kick
    }
}

fn descriptor(rx: &RxQueue) -> BorrowedFd<'_> {
    // SAFETY: the socket stays open for as long as its ring lives.
    unsafe { BorrowedFd::borrow_raw(rx.fd().as_raw_fd()) }
}

/// The operating system's own error, if there is one inside.
fn cause(error: impl Error + Send + Sync + 'static) -> io::Error {
    let code = error.source().and_then(|source| source.downcast_ref::<io::Error>()?.raw_os_error());
    code.map_or_else(|| io::Error::other(error), io::Error::from_raw_os_error)
}
