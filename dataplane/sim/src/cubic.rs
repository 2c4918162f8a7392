//! A TCP sender with CUBIC (RFC 9438), as cross traffic in a switch's queue.
//!
//! The model has the congestion window and nothing else. The sender learns of each loss one round
//! trip later, so it never needs a retransmission timeout.

use senic_transport::Instant;

/// The bytes of TCP payload in a segment.
pub(crate) const SEGMENT: usize = 1448;

/// The factor by which a loss reduces the window.
const BETA: f64 = 0.7;
/// The coefficient of the cubic function, in segments per second cubed.
const C: f64 = 0.4;

/// One endless connection. Windows count segments.
pub(crate) struct Cubic {
    /// The node to whose first rail the segments go.
    pub(crate) to: usize,
    /// How many segments have been acknowledged.
    pub(crate) acked: u64,
    in_flight: usize,
    window: f64,
    /// The window that Reno would have, below which CUBIC does not stay.
    reno_window: f64,
    /// The time of the last reduction, and the window before it; `None` during slow start.
    reduction: Option<(Instant, f64)>,
}

impl Cubic {
    pub(crate) fn new(to: usize) -> Self {
        Self { to, acked: 0, in_flight: 0, window: 10.0, reno_window: 0.0, reduction: None }
    }

    /// Counts the segments that the window now allows as sent, and returns how many they are.
    pub(crate) fn send(&mut self) -> usize {
        let count = (self.window as usize).saturating_sub(self.in_flight);
        self.in_flight += count;
        count
    }

    pub(crate) fn on_ack(&mut self, now: Instant) {
        (self.acked, self.in_flight) = (self.acked + 1, self.in_flight - 1);
        let Some((reduced_at, peak)) = self.reduction else { return self.window += 1.0 };
        let from_peak = (now - reduced_at).as_secs_f64() - (peak * (1.0 - BETA) / C).cbrt();
        self.reno_window += 3.0 * (1.0 - BETA) / (1.0 + BETA) / self.window;
        let target = (C * from_peak.powi(3) + peak).max(self.reno_window);
        self.window += ((target - self.window) / self.window).clamp(0.0, 0.5);
    }

    pub(crate) fn on_loss(&mut self, now: Instant, sent_at: Instant) {
        self.in_flight -= 1;
        if self.reduction.is_none_or(|(reduced_at, _)| sent_at > reduced_at) {
            self.reduction = Some((now, self.window));
            self.window = (BETA * self.window).max(2.0);
            self.reno_window = self.window;
        }
    }
}
