//! The consumer of a bypass ring: the BPF ring buffer into which the tc program of `tc.h` copies
//! single packets for one worker.
//!
//! The kernel signals a ring's descriptor only for a record that it writes at the consumer's
//! published position, and each signal costs an interrupt. So a polling consumer keeps its published
//! position behind its real one, and catches up only before it sleeps.

#![expect(unsafe_code, reason = "memory that the kernel shares")]

use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, fence};

use aya::maps::MapData;
use aya_obj::generated::bpf_map_type::BPF_MAP_TYPE_RINGBUF;
use memmap2::{MmapOptions, MmapRaw};

use crate::to_io_error;

/// Bytes in a ring, as in `tc.h`: a whole page on every architecture. A packet that finds the ring
/// full goes to the socket.
const RING_LEN: usize = 1 << 16;

/// `MAX_BYPASS_PAYLOAD` of `tc.h`.
const MAX_PAYLOAD: usize = 1472;

/// The size of `struct socket_counts` in `tc.h`.
pub(crate) const COUNTS_LEN: usize = 128;

/// The bit of a record's length that is set while the program is still writing the record.
const IS_BUSY: u32 = 1 << 31;

/// The kernel's record header, and then `struct record` of `tc.h`. All records have this size.
#[repr(C, align(8))]
struct Record {
    length_and_flags: AtomicU32,
    _page_offset: u32,
    /// The source address, with IPv4 mapped into IPv6.
    from: [u8; 16],
    from_port: u16,
    /// How many bytes of `payload` are in use.
    len: u16,
    /// Nonzero if the packet has the ECN "congestion experienced" mark.
    is_marked: u32,
    payload: [u8; MAX_PAYLOAD],
}

/// A ring buffer and its mappings. The daemon gives up the right to make one, so a ring outlives the
/// rails that use it.
pub(crate) struct Ring {
    pub(crate) map: MapData,
    /// One page, which starts with the consumer's position.
    consumer: MmapRaw,
    /// One page that starts with the producer's position, and then the records. The records are
    /// mapped twice, end to end, so that none wraps around.
    producer: MmapRaw,
    /// The `socket_counts` map, and the offset of this ring's entry in it.
    counts: (Arc<MmapRaw>, usize),
}

impl Ring {
    /// Makes the ring that goes with entry `index` of the mapped `socket_counts`.
    pub(crate) fn new(counts: Arc<MmapRaw>, index: usize) -> io::Result<Self> {
        if (index + 1) * COUNTS_LEN > counts.len() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let definition =
            aya_obj::Map::new_from_params(BPF_MAP_TYPE_RINGBUF as u32, 0, 0, RING_LEN as u32, 0);
        let map = MapData::create(definition, "bypass_ring", None).map_err(to_io_error)?;
        let (fd, page) = (map.fd().as_fd(), rustix::param::page_size());
        let consumer = MmapOptions::new().len(page).map_raw(&fd)?;
        let producer = MmapOptions::new()
            .offset(page as u64)
            .len(page + 2 * RING_LEN)
            .map_raw_read_only(&fd)?;
        Ok(Self { map, consumer, producer, counts: (counts, index * COUNTS_LEN) })
    }

    /// The position of the first record whose space the kernel may not reuse.
    fn published(&self) -> &AtomicUsize {
        // SAFETY: the page starts with an `unsigned long`, which the kernel only reads.
        unsafe { &*self.consumer.as_ptr().cast() }
    }

    /// The position after the last record that the program has begun to write.
    #[inline]
    fn produced(&self) -> usize {
        // SAFETY: the page starts with an `unsigned long`, which the kernel writes atomically. A
        // relaxed load works on read-only memory.
        let position = unsafe { &*self.producer.as_ptr().cast::<AtomicUsize>() }.load(Relaxed);
        fence(Acquire);
        position
    }

    /// The `passed` and `read` of this ring's `struct socket_counts`.
    #[inline]
    fn counts(&self) -> &[AtomicU64; 2] {
        let (map, offset) = &self.counts;
        // SAFETY: `new` has checked that the entry lies in the mapping. The program changes the two
        // integers only atomically.
        unsafe { &*map.as_ptr().add(*offset).cast() }
    }
}

/// The only consumer of one bypass ring. Dropping it frees the ring for another rail.
pub struct BypassRing {
    ring: Arc<Ring>,
    /// The position of the next record.
    position: usize,
    /// A copy of the last payload, since the ring is read-only and packets are opened in place.
    payload: Box<[u8; MAX_PAYLOAD]>,
}

impl BypassRing {
    /// Takes a ring that has no consumer, and skips the records that an earlier rail has left in it.
    pub(crate) fn take(ring: &mut Arc<Ring>) -> Option<Self> {
        let position = Arc::get_mut(ring)?.produced();
        let consumer = Self { ring: ring.clone(), position, payload: [0; MAX_PAYLOAD].into() };
        consumer.set_read(None);
        consumer.request_wake_up();
        Some(consumer)
    }

    /// Calls `deliver` with the source, the ECN mark and the payload of each packet in the ring, and
    /// returns their number.
    #[inline]
    pub fn receive(&mut self, mut deliver: impl FnMut(SocketAddr, bool, &mut [u8])) -> usize {
        let (ring, end, mut count) = (&*self.ring, self.ring.produced(), 0);
        while self.position != end {
            let offset = ring.producer.len() - 2 * RING_LEN + self.position % RING_LEN;
            let record = ring.producer.as_ptr().wrapping_add(offset).cast::<Record>();
            // SAFETY: a record starts at `position`, in the first of the two mappings of the
            // records. The kernel writes this field atomically.
            if unsafe { &(*record).length_and_flags }.load(Relaxed) & IS_BUSY != 0 {
                break;
            }
            fence(Acquire);
            // SAFETY: the record is complete, and the kernel leaves it alone until a later position
            // is published.
            let Record { from, from_port, len, is_marked, payload, .. } = unsafe { &*record };
            let len = usize::from(*len).min(MAX_PAYLOAD);
            self.payload[..len].copy_from_slice(&payload[..len]);
            let from = SocketAddr::new(Ipv6Addr::from(*from).to_canonical(), *from_port);
            deliver(from, *is_marked != 0, &mut self.payload[..len]);
            // Publishing seldom keeps the position's cache line on the producer's core.
            if self.position.wrapping_sub(ring.published().load(Relaxed)) >= RING_LEN / 4 {
                ring.published().store(self.position, Release);
            }
            self.position = self.position.wrapping_add(size_of::<Record>());
            count += 1;
        }
        count
    }

    /// Has the next packet make the descriptor readable. Call this before sleeping.
    pub fn request_wake_up(&self) {
        self.ring.published().store(self.position, Release);
        fence(SeqCst);
    }

    /// How many datagrams the program has passed on towards the socket.
    #[inline]
    pub fn passed(&self) -> u64 {
        self.ring.counts()[0].load(Relaxed)
    }

    /// Tells the program how many of the [`passed`](Self::passed) datagrams have been read. The
    /// program uses the ring only when that is all of them, and so not at all after `None`.
    #[inline]
    pub fn set_read(&self, count: Option<u64>) {
        let (read, count) = (&self.ring.counts()[1], count.unwrap_or(u64::MAX));
        if read.load(Relaxed) != count {
            read.store(count, Release);
        }
    }
}

impl AsFd for BypassRing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.map.fd().as_fd()
    }
}
