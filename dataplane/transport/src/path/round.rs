//! What a path measures in one round trip, for its congestion control.

use std::time::Duration;

use crate::Instant;

/// The measurements of one round trip. A round ends when a packet that was sent after its start is
/// acknowledged.
pub(super) struct Round {
    pub(super) start: Instant,
    /// The lowest RTT sample. It shows the queue that stood for the whole round, whereas higher
    /// samples include bursts and scheduling delays.
    pub(super) lowest_rtt: Duration,
    /// The highest delivery rate seen, in bytes per second.
    pub(super) peak_rate: f64,
    /// Bytes acknowledged.
    pub(super) acked: usize,
    /// Bytes declared lost.
    pub(super) lost: usize,
    /// The peer has reported a new ECN "congestion experienced" mark.
    pub(super) ecn_marked: bool,
    /// The window held data back, so a larger one would have been used.
    pub(super) window_limited: bool,
    /// The window was reduced as this round began, so the round's losses belong to the old window
    /// and cause no second reduction. A path's first round counts as such a round too.
    pub(super) recovering: bool,
}

impl Round {
    pub(super) fn new(start: Instant, recovering: bool) -> Self {
        let lowest_rtt = Duration::MAX;
        Self {
            start,
            lowest_rtt,
            peak_rate: 0.0,
            acked: 0,
            lost: 0,
            ecn_marked: false,
            window_limited: false,
            recovering,
        }
    }

    /// What the round, which ends `now`, has shown of a path with this minimum RTT.
    pub(super) fn sample(&self, now: Instant, min_rtt: Duration) -> Sample {
        let rtt = self.lowest_rtt.as_secs_f64().max(1e-9);
        Sample {
            acked: self.acked as f64,
            lost: self.lost as f64,
            rate: self.acked as f64 / (now - self.start).as_secs_f64().max(rtt),
            delay: rtt - min_rtt.as_secs_f64(),
        }
    }
}

/// What a round has shown of the bottleneck.
pub(super) struct Sample {
    /// Bytes acknowledged.
    pub(super) acked: f64,
    /// Bytes declared lost.
    pub(super) lost: f64,
    /// The delivery rate, in bytes per second.
    pub(super) rate: f64,
    /// The queueing delay that stood for the whole round, in seconds.
    pub(super) delay: f64,
}

impl Sample {
    /// The path's own bytes in the bottleneck's queue.
    pub(super) fn queued(&self) -> f64 {
        self.rate * self.delay
    }

    /// Returns the next value of `average`, the share of bytes lost over about `horizon` bytes.
    pub(super) fn average_loss(&self, average: f64, horizon: f64) -> f64 {
        (self.lost + average * horizon) / (self.acked + self.lost + horizon)
    }
}
