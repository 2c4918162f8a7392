//! Estimates how many datagrams wait in a socket, from the tc program's count of those that it has
//! passed on. This module has no I/O.
//!
//! While none waits, the worker spends no system call on the socket, and the program puts single
//! packets into the bypass ring. The count can be wrong both ways: the kernel may drop a datagram
//! after the program, and the program does not count fragments or what other interfaces receive. The
//! worker then reads the socket in every turn until it has stayed empty for a while.
//!
//! Only a datagram that has come through the socket puts a wrong count right. So once a
//! firewall that blocks the port has dropped a datagram, the bypass ring stays unused too.

/// How many reads in a row must find the socket empty before a counted datagram is taken for lost.
const READS_UNTIL_LOST: u32 = 16;

/// How many reads in a row must find the socket empty before the count is trusted again, after a
/// datagram that the program did not count. More such datagrams are likely.
const READS_AFTER_UNCOUNTED: u32 = 4096;

/// The estimate for one worker's sockets on a rail. The default is for new sockets.
#[derive(Default)]
pub(super) struct Backlog {
    /// How many of the counted datagrams have been read or were lost. `None` while that is unknown.
    read: Option<u64>,
    /// The program's count at the last read.
    passed: u64,
    /// How many more empty reads put the count right, and how many that was at first. `None` if no
    /// datagram has been read since the count was last right.
    countdown: Option<(u32, u32)>,
}

impl Backlog {
    /// How many datagrams wait, or `None` if that is unknown. `passed` is the program's count.
    #[inline]
    pub(super) fn waiting(&self, passed: u64) -> Option<u64> {
        passed.checked_sub(self.read?)
    }

    /// Records that a read has returned this many `datagrams`, after which the program's count was
    /// `passed`. Returns how many of the counted datagrams have been read, if that is known.
    #[inline]
    pub(super) fn on_read(&mut self, datagrams: usize, passed: u64) -> Option<u64> {
        let read = self.read.map(|read| read + datagrams as u64);
        let has_changed = std::mem::replace(&mut self.passed, passed) != passed;
        (self.read, self.countdown) = match (read, self.countdown) {
            (Some(read), _) if read == passed => (Some(read), None),
            (Some(read), _) if read > passed => {
                (None, Some((READS_AFTER_UNCOUNTED, READS_AFTER_UNCOUNTED)))
            }
            (_, None) => (read, (datagrams > 0).then_some((READS_UNTIL_LOST, READS_UNTIL_LOST))),
            (_, Some((_, reads))) if datagrams > 0 || has_changed => (read, Some((reads, reads))),
            (_, Some((1, _))) => (Some(passed), None),
            (_, Some((left, reads))) => (read, Some((left - 1, reads))),
        };
        self.read
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many empty reads it takes until nothing seems to wait, or `None` if that never happens.
    fn reads_until_empty(backlog: &mut Backlog, passed: u64) -> Option<u32> {
        (1..10_000).find(|_| backlog.on_read(0, passed) == Some(passed))
    }

    /// A backlog whose count has been right since the program's seventh datagram.
    fn in_step() -> Backlog {
        let mut backlog = Backlog::default();
        assert_eq!(reads_until_empty(&mut backlog, 6), None);
        backlog.on_read(1, 7);
        assert_eq!(reads_until_empty(&mut backlog, 7), Some(READS_UNTIL_LOST));
        backlog
    }

    #[test]
    fn counted_datagrams_wait_until_they_are_read() {
        let mut backlog = in_step();
        assert_eq!([7, 10].map(|passed| backlog.waiting(passed)), [Some(0), Some(3)]);
        assert_eq!(
            [(2, 10), (0, 10), (1, 10)].map(|(n, passed)| backlog.on_read(n, passed)),
            [9, 9, 10].map(Some)
        );
    }

    #[test]
    fn a_dropped_datagram_is_forgotten_only_after_another_has_arrived() {
        let mut backlog = in_step();
        assert_eq!(reads_until_empty(&mut backlog, 8), None);
        backlog.on_read(1, 9);
        assert_eq!(reads_until_empty(&mut backlog, 9), Some(READS_UNTIL_LOST));
    }

    #[test]
    fn an_uncounted_datagram_has_the_socket_read_in_every_turn_for_a_while() {
        let mut backlog = in_step();
        assert_eq!((backlog.on_read(1, 7), backlog.waiting(7)), (None, None));
        assert_eq!(reads_until_empty(&mut backlog, 7), Some(READS_AFTER_UNCOUNTED));
    }
}
