//! One worker's AF_XDP sockets on a NIC. The worker receives on all of them, and sends on the
//! first.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use senic_config::XdpOptions;
use senic_wire::limits::MAX_PACKET;

use super::sizes::{BATCH, SEND_BUFFERS, Sizes};
use super::socket::Socket;
use super::umem::Umem;
use crate::frame::MAX_HEADERS;
use crate::interface::set_option;

/// The socket options, with their values, that hand a queue's receive work to its worker.
/// `SO_BUSY_POLL` is in microseconds, and the budget is in packets.
const BUSY_POLL: [(i32, i32); 3] = [
    (libc::SO_PREFER_BUSY_POLL, 1),
    (libc::SO_BUSY_POLL, 20),
    (libc::SO_BUSY_POLL_BUDGET, BATCH as i32),
];

/// One worker's sockets, one for each NIC queue that is assigned to it.
pub(super) struct Sockets {
    sockets: Vec<Socket>,
    options: XdpOptions,
    /// Scratch space in which a frame that is too long for one buffer is built before it is split.
    jumbo: Box<[u8]>,
}

impl Sockets {
    pub(super) fn new(options: XdpOptions) -> Self {
        Self { sockets: Vec::new(), options, jumbo: vec![0; MAX_HEADERS + MAX_PACKET].into() }
    }

    /// Binds a socket to each of these queues of the interface. A busy queue is retried until
    /// `deadline`.
    pub(super) fn add(
        &mut self,
        interface: u32,
        queues: &[u32],
        sizes: Sizes,
        deadline: Instant,
    ) -> io::Result<()> {
        let receiving = sizes.receive_buffers as usize;
        let mut sending = if self.sockets.is_empty() { SEND_BUFFERS as usize } else { 0 };
        let total = queues.len() * receiving + sending;
        if total == 0 {
            return Ok(());
        }
        let mut memory = Umem::new(total, sizes.buffer, self.options.huge_pages)?;
        for &queue in queues {
            let umem = memory.split_off(receiving + std::mem::take(&mut sending));
            let socket = Socket::bind((interface, queue), sizes, umem, deadline)?;
            for (name, value) in BUSY_POLL.into_iter().filter(|_| self.options.busy_poll) {
                set_option(socket.as_fd(), (libc::SOL_SOCKET, name), value)?;
            }
            self.sockets.push(socket);
        }
        Ok(())
    }

    /// The queue index and fd of each socket.
    pub(super) fn descriptors(&self) -> impl Iterator<Item = (u32, BorrowedFd<'_>)> {
        self.sockets.iter().map(|socket| (socket.queue, socket.as_fd()))
    }

    /// Delivers a batch from each queue, and returns how many buffers that was.
    #[inline]
    pub(super) fn receive(&mut self, mut deliver: impl FnMut(&mut [u8])) -> usize {
        let mut total = 0;
        for socket in &mut self.sockets {
            let count = socket.receive(&mut deliver);
            if self.options.busy_poll && count == 0 {
                socket.busy_poll();
            }
            total += count;
        }
        total
    }

    /// How many frames of up to `size` bytes can be sent.
    #[inline]
    pub(super) fn room(&mut self, size: usize) -> usize {
        let Some(socket) = self.sockets.first_mut() else { return 0 };
        let (free, capacity) = (socket.free_buffers(), socket.capacity());
        if size <= capacity { free } else { free / size.div_ceil(capacity) }
    }

    /// Queues one frame, over several buffers if need be. `fill` writes it into `size` bytes and
    /// returns its length, or `None` to send nothing.
    #[inline]
    pub(super) fn send(&mut self, size: usize, fill: impl FnOnce(&mut [u8]) -> Option<usize>) {
        let Some(socket) = self.sockets.first_mut() else { return };
        let capacity = socket.capacity();
        if size <= capacity {
            return socket.send(size, false, fill);
        }
        if socket.free_buffers() >= size.div_ceil(capacity)
            && let Some(len) = self.jumbo.get_mut(..size).and_then(fill)
        {
            let mut pieces = self.jumbo[..len].chunks(capacity).peekable();
            while let Some(piece) = pieces.next() {
                socket.send(piece.len(), pieces.peek().is_some(), |buffer| {
                    buffer.copy_from_slice(piece);
                    Some(piece.len())
                });
            }
        }
    }

    /// Sends the queued frames. Returns whether the kernel took all of them.
    #[inline]
    pub(super) fn flush(&mut self) -> bool {
        self.sockets.first_mut().is_none_or(Socket::flush)
    }
}
