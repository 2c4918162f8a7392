//! The offsets by which any worker claims bytes of a send ring, copies them out, and learns whether
//! the copy is good. It is lock-free.
//!
//! ```text
//!        freed              claimed            limit
//!  ────────┼───────────────────┼─────────────────┼────────
//!   reused │ sent, unacked     │ waits for a path│ unwritten, or beyond the peer's credit
//! ```
//!
//! Bytes that are sent twice can be acknowledged, freed and overwritten while the second copy is
//! being made. As with a seqlock, the copier finds that out afterwards and throws its copy away.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
#[cfg(not(test))]
use std::sync::atomic::{AtomicU64, fence};

use crossbeam_utils::CachePadded;
#[cfg(test)]
use loom::sync::atomic::{AtomicU64, fence};
use senic_wire::{Offset, Span};

#[derive(Default)]
pub(super) struct SendRingOffsets {
    /// For the first copy and the second, the bytes before this have been claimed. Only a redundant
    /// channel makes a second copy. Neither offset passes `limit`.
    claimed: [CachePadded<AtomicU64>; 2],
    /// Bytes before this are written, and within the peer's credit.
    limit: AtomicU64,
    /// The application may overwrite the bytes before this.
    freed: AtomicU64,
}

/// The calls of a sending worker.
impl SendRingOffsets {
    #[inline]
    pub(super) fn freed(&self) -> Offset {
        Offset(self.freed.load(Acquire))
    }

    /// The first byte that no path has claimed for this copy. A copy skips what the other has delivered.
    #[inline]
    pub(super) fn next_unclaimed(&self, copy: usize) -> Offset {
        self.freed().max(Offset(self.claimed[copy].load(Relaxed)))
    }

    /// How many bytes wait for a path to send this copy of them.
    #[inline]
    pub(super) fn backlog(&self, copy: usize) -> usize {
        Offset(self.limit.load(Relaxed)) - self.next_unclaimed(copy)
    }

    /// Claims bytes that no other worker gets for this copy. `choose` is given the bytes that wait,
    /// perhaps more than once, and returns the part at their front that it wants.
    #[inline]
    pub(super) fn claim(
        &self,
        copy: usize,
        mut choose: impl FnMut(Span) -> Option<Span>,
    ) -> Option<Span> {
        let (limit, mut chosen) = (Offset(self.limit.load(Acquire)), None);
        let advance = |claimed: u64| {
            let start = self.freed().max(Offset(claimed));
            chosen = if start < limit { choose(Span { start, end: limit }) } else { None };
            chosen.map(|span| span.end.0)
        };
        self.claimed[copy].fetch_update(Relaxed, Relaxed, advance).ok().and(chosen)
    }

    /// Whether the bytes from `at` on, which the caller has just read, were still the ones claimed.
    /// This needs the ring's writer to issue a release fence before it overwrites freed bytes.
    #[inline]
    pub(super) fn was_intact(&self, at: Offset) -> bool {
        fence(Acquire);
        self.freed.load(Relaxed) <= at.0
    }
}

/// The calls of the channel's owner.
impl SendRingOffsets {
    pub(super) fn set_limit(&self, limit: Offset) {
        self.limit.store(limit.0, Release);
    }

    /// Call it before the application is told.
    pub(super) fn set_freed(&self, freed: Offset) {
        self.freed.store(freed.0, Release);
    }
}

/// Loom runs these in every interleaving, and with every value that the memory model lets a load see.
#[cfg(test)]
mod model {
    use loom::sync::Arc;
    use loom::thread;

    use super::*;

    /// A ring of one byte, which holds the low bits of its offset plus one.
    #[derive(Default)]
    struct Channel {
        offsets: SendRingOffsets,
        ring: AtomicU64,
        /// The two offsets of the control block, as `senic_ipc` orders them.
        written: AtomicU64,
        freed: AtomicU64,
    }

    impl Channel {
        /// The application writes the byte at this offset, if the ring has room.
        fn write(&self, at: u64) {
            if self.freed.load(Acquire) == at {
                fence(Release);
                self.ring.store(at + 1, Relaxed);
                self.written.store(at + 1, Release);
            }
        }

        /// The owner passes the application's progress on to the senders.
        fn service(&self) {
            self.offsets.set_limit(Offset(self.written.load(Acquire)));
        }

        /// A worker sends one byte, checks that it is the right one, and returns its offset.
        fn send(&self, copy: usize) -> Option<Offset> {
            let at = self.offsets.claim(copy, |mut waiting| Some(waiting.take(1)))?.start;
            let byte = self.ring.load(Relaxed);
            self.offsets.was_intact(at).then(|| {
                assert_eq!(byte, at.0 + 1);
                at
            })
        }
    }

    fn spawn<T: 'static>(channel: &Arc<Channel>, run: fn(&Channel) -> T) -> thread::JoinHandle<T> {
        let channel = channel.clone();
        thread::spawn(move || run(&channel))
    }

    #[test]
    fn a_byte_is_claimed_once_and_only_after_it_was_written() {
        loom::model(|| {
            let channel = Arc::new(Channel::default());
            let senders = [(); 2].map(|()| spawn(&channel, |channel| channel.send(0)));
            channel.write(0);
            channel.service();
            let claims = senders.map(|sender| sender.join().unwrap());
            assert_eq!(claims.into_iter().chain([channel.send(0)]).flatten().count(), 1);
        });
    }

    #[test]
    fn a_second_copy_is_right_or_thrown_away_when_its_bytes_are_reused_meanwhile() {
        loom::model(|| {
            let channel = Arc::new(Channel::default());
            channel.write(0);
            channel.service();
            assert_eq!(channel.send(0), Some(Offset(0)));
            let copier = spawn(&channel, |channel| channel.send(1));
            let application = spawn(&channel, |channel| channel.write(1));
            // The first copy has been acknowledged.
            channel.offsets.set_freed(Offset(1));
            channel.freed.store(1, Release);
            channel.service();
            copier.join().unwrap();
            application.join().unwrap();
        });
    }
}
