//! A fixed amount of memory for queues of packets, so that queueing never allocates.

use senic_transport::Instant;

/// The bytes in one block. A packet takes as many consecutive blocks of its queue as it needs.
const BLOCK_BYTES: usize = 2048;

/// The blocks of all of one worker's queues, with the free ones.
pub(super) struct PacketPool {
    /// The capacity is reserved at the start, and a block is added when none is free. So memory that
    /// was never needed is never touched.
    blocks: Vec<Block>,
    /// The first free block, if `free_count` is above zero.
    free: usize,
    free_count: usize,
}

struct Block {
    /// The index of the next block in the same queue, or among the free blocks.
    next: usize,
    /// The length of the packet that this block belongs to.
    len: usize,
    /// When that packet was queued.
    queued_at: Instant,
    bytes: [u8; BLOCK_BYTES],
}

/// A first-in, first-out queue of packets in a pool.
#[derive(Default)]
pub(super) struct PacketQueue {
    /// The first block and the last. They mean nothing while the queue is empty.
    ends: (usize, usize),
    pub(super) packets: usize,
    pub(super) bytes: usize,
}

impl PacketPool {
    pub(super) fn new(bytes: usize) -> Self {
        Self { blocks: Vec::with_capacity(bytes / BLOCK_BYTES), free: 0, free_count: 0 }
    }

    pub(super) fn has_room_for(&self, len: usize) -> bool {
        len.div_ceil(BLOCK_BYTES) <= self.free_count + self.blocks.capacity() - self.blocks.len()
    }

    /// Appends a packet, which must not be empty, and for which the pool must have room.
    pub(super) fn push(&mut self, queue: &mut PacketQueue, now: Instant, packet: &[u8]) {
        for piece in packet.chunks(BLOCK_BYTES) {
            let index = self.take_block();
            let block = &mut self.blocks[index];
            (block.len, block.queued_at) = (packet.len(), now);
            block.bytes[..piece.len()].copy_from_slice(piece);
            match queue.bytes {
                0 => queue.ends.0 = index,
                _ => self.blocks[queue.ends.1].next = index,
            }
            (queue.ends.1, queue.bytes) = (index, queue.bytes + piece.len());
        }
        queue.packets += 1;
    }

    /// When the queue's first packet was queued; `None` if the queue is empty.
    pub(super) fn oldest(&self, queue: &PacketQueue) -> Option<Instant> {
        (queue.packets > 0).then(|| self.blocks[queue.ends.0].queued_at)
    }

    /// Removes the first packet of a queue that is not empty, and returns its length. The packet is
    /// copied to `buffer`, if one is given.
    pub(super) fn pop(&mut self, queue: &mut PacketQueue, mut buffer: Option<&mut [u8]>) -> usize {
        let len = self.blocks[queue.ends.0].len;
        for start in (0..len).step_by(BLOCK_BYTES) {
            let (index, piece) = (queue.ends.0, BLOCK_BYTES.min(len - start));
            let block = &mut self.blocks[index];
            if let Some(buffer) = &mut buffer {
                buffer[start..][..piece].copy_from_slice(&block.bytes[..piece]);
            }
            queue.ends.0 = std::mem::replace(&mut block.next, self.free);
            (self.free, self.free_count) = (index, self.free_count + 1);
        }
        (queue.packets, queue.bytes) = (queue.packets - 1, queue.bytes - len);
        len
    }

    fn take_block(&mut self) -> usize {
        if self.free_count == 0 {
            self.blocks.push(Block {
                next: 0,
                len: 0,
                queued_at: Instant(0),
                bytes: [0; BLOCK_BYTES],
            });
            return self.blocks.len() - 1;
        }
        let index = self.free;
        (self.free, self.free_count) = (self.blocks[index].next, self.free_count - 1);
        index
    }
}
