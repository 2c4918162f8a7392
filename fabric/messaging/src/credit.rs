//! Flow control between two endpoints.
//!
//! A receiver shares its ring among its partners. Each has a standing window, which is smaller the
//! more partners there are. A partner that reports a backlog gets a loan on top. Credit cannot be taken
//! back, so a loan is never more than the backlog, and the partner returns it by sending.

/// The credit that each direction starts with, and the smallest standing window, in bytes. The longest
/// segment that cannot be split fits in three quarters of it.
const MIN_WINDOW: usize = 2 << 10;

/// The largest standing window, in bytes: two of the longest eager messages.
const MAX_STANDING: usize = 128 << 10;

/// A receiver sends a segment just for credit when that adds one part in this many of the window.
const UPDATE_STEPS: usize = 4;

/// The part of the receive ring that an endpoint can grant: a quarter for the standing windows, and
/// the rest for loans.
pub(crate) struct Pool {
    /// Bytes in the ring.
    capacity: usize,
    /// Each partner's standing window.
    standing: usize,
    /// The sum of all loans.
    lent: usize,
}

impl Pool {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { capacity, standing: MIN_WINDOW, lent: 0 }
    }

    pub(crate) fn set_partners(&mut self, count: usize) {
        self.standing = (self.capacity / 4 / count.max(1)).clamp(MIN_WINDOW, MAX_STANDING);
    }
}

/// The positions of both directions between this endpoint and one partner.
pub(crate) struct Credit {
    pub(crate) sent: u64,
    /// The position up to which the partner lets this endpoint send.
    pub(crate) limit: u64,
    pub(crate) received: u64,
    /// The position up to which this endpoint has let the partner send.
    granted: u64,
    /// The backlog that the partner has last reported.
    demand: usize,
    /// This partner's part of [`Pool::lent`].
    loan: usize,
}

impl Credit {
    pub(crate) fn new() -> Self {
        let start = MIN_WINDOW as u64;
        Self { sent: 0, limit: start, received: 0, granted: start, demand: 0, loan: 0 }
    }

    /// How many bytes this endpoint may send.
    #[inline]
    pub(crate) fn available(&self) -> usize {
        (self.limit - self.sent) as usize
    }

    /// Counts a record of `len` bytes from the partner. Returns false if it exceeds the credit.
    #[inline]
    pub(crate) fn on_received(&mut self, pool: &mut Pool, len: usize, backlog: u32) -> bool {
        if self.received + len as u64 > self.granted {
            return false;
        }
        (self.received, self.demand) = (self.received + len as u64, backlog as usize);
        self.update_loan(pool);
        true
    }

    /// The window that the partner should have now. A loan takes at most half of what is left, so
    /// there is always some for the next partner.
    #[inline]
    fn window(&self, pool: &Pool) -> usize {
        let left = (pool.capacity / 4 * 3).saturating_sub(pool.lent - self.loan);
        pool.standing + self.demand.min(left / 2)
    }

    /// Whether there is enough new credit to be worth a segment.
    #[inline]
    pub(crate) fn needs_update(&self, pool: &Pool) -> bool {
        let window = self.window(pool);
        self.received + (window - window / UPDATE_STEPS) as u64 >= self.granted
    }

    /// Grants a window beyond `ack`, and returns the window to advertise.
    #[inline]
    pub(crate) fn grant(&mut self, pool: &mut Pool, ack: u64) -> u32 {
        self.granted = self.granted.max(ack + self.window(pool) as u64);
        self.update_loan(pool);
        (self.granted - ack) as u32
    }

    /// Takes back the loan of a partner that is lost.
    pub(crate) fn release(&mut self, pool: &mut Pool) {
        self.demand = 0;
        self.update_loan(pool);
    }

    #[inline]
    fn update_loan(&mut self, pool: &mut Pool) {
        let beyond_standing =
            ((self.granted - self.received) as usize).saturating_sub(pool.standing);
        let loan = beyond_standing.min(self.demand);
        pool.lent = pool.lent - std::mem::replace(&mut self.loan, loan) + loan;
    }
}
