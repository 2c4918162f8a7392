//! How large an AF_XDP socket's buffers and rings are, and how many buffers it has.

/// Descriptors read from a ring at once.
pub(super) const BATCH: u32 = 64;

/// Transmit buffers for each worker.
pub(super) const SEND_BUFFERS: u32 = 1024;

/// Receive ring slots for each worker, which are divided among its queues.
const RECEIVE_SLOTS: u32 = 8192;

/// The fewest slots in one queue's receive ring.
const MIN_QUEUE_SLOTS: u32 = 512;

/// The most slots in one queue's receive ring.
const MAX_QUEUE_SLOTS: u32 = 2048;

/// The assumed number of descriptors in a NIC's receive ring, if its driver does not report it.
const DEFAULT_NIC_RING: u32 = 1024;

/// Extra receive buffers beyond those that fill the NIC's ring and the socket's receive ring, for a
/// driver that takes buffers from the fill ring in batches.
const DRIVER_RESERVE: u32 = 256;

/// The smaller of the two buffer sizes that the kernel accepts, in bytes.
const SMALL_BUFFER: usize = 2048;
/// The larger of the two buffer sizes that the kernel accepts, in bytes.
const LARGE_BUFFER: usize = 4096;

/// Bytes of each buffer that the kernel keeps for XDP programs.
const HEADROOM: usize = 256;

/// Bytes of a frame beyond its MTU: Ethernet's header, two VLAN tags and the checksum.
const FRAMING: usize = 26;

/// The mode of one AF_XDP socket, and the dimensions of its buffers and receive ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Sizes {
    pub(super) is_zero_copy: bool,
    /// Whether a frame of the full MTU spans several buffers.
    pub(super) is_multi_buffer: bool,
    /// Bytes in a buffer.
    pub(super) buffer: usize,
    /// Slots in the socket's receive ring.
    pub(super) receive_ring: u32,
    /// How many buffers the socket has for receiving. The number is a multiple of 32, so that each
    /// socket's packet memory starts on a page boundary, even with 64 KiB pages.
    pub(super) receive_buffers: u32,
}

impl Sizes {
    /// The sizes for copy mode, on a worker that serves `queues` queues.
    pub(super) fn copy(mtu: usize, queues: u32) -> Self {
        let receive_ring =
            (RECEIVE_SLOTS / queues.next_power_of_two()).clamp(MIN_QUEUE_SLOTS, MAX_QUEUE_SLOTS);
        let fits = |buffer| mtu + FRAMING + HEADROOM <= buffer;
        Self {
            is_zero_copy: false,
            is_multi_buffer: !fits(LARGE_BUFFER),
            buffer: if fits(SMALL_BUFFER) { SMALL_BUFFER } else { LARGE_BUFFER },
            receive_ring,
            receive_buffers: receive_ring,
        }
    }

    /// The sizes for zero-copy mode, where the NIC's own receive ring of `nic_ring` descriptors
    /// holds buffers too.
    pub(super) fn zero_copy(mtu: usize, queues: u32, nic_ring: Option<u32>) -> Self {
        let copy = Self::copy(mtu, queues);
        let nic_ring = nic_ring.filter(|&slots| slots > 0).unwrap_or(DEFAULT_NIC_RING);
        Self {
            is_zero_copy: true,
            // igb and ixgbe round a buffer down to whole KiB, so a small one would hold 1,024 bytes.
            buffer: LARGE_BUFFER,
            receive_buffers: copy.receive_ring + nic_ring.next_multiple_of(32) + DRIVER_RESERVE,
            ..copy
        }
    }

    /// Bytes of a frame that one buffer holds.
    pub(super) fn capacity(self) -> usize {
        self.buffer - HEADROOM
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zero_copy_buffer_holds_a_full_frame_when_rounded_down_to_whole_kibibytes() {
        for mtu in [1280, 1500, 3046] {
            assert!(Sizes::zero_copy(mtu, 1, None).capacity() / 1024 * 1024 >= mtu + FRAMING);
        }
    }

    #[test]
    fn the_nics_ring_stays_full_while_the_worker_reads_nothing() {
        for (queues, nic_ring) in [(1, 256), (16, 4096), (128, 8191)] {
            let sizes = Sizes::zero_copy(1500, queues, Some(nic_ring));
            assert!(sizes.receive_buffers - sizes.receive_ring > nic_ring);
        }
    }
}
