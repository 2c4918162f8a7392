//! How many bytes a path may keep queued once the bottleneck's buffer has overflowed.
//!
//! The limit falls by a factor at each overflow and grows a little in each round trip, as TCP's
//! window does. So the path shares a short buffer with TCP, and with other paths, at a low loss.
//!
//! BBR ignores moderate loss, and would starve a flow that gave way to each. So while loss is
//! moderate, the limit leaves the path a part of the best rate that it has had lately.

use std::time::Duration;

use super::congestion::DECREASE_FACTOR;
use super::round::Sample;
use crate::Instant;

/// The packets by which the limit grows in each round trip. TCP adds half a packet, but its bursts
/// make it lose more often than a paced flow does.
const GROWTH_PACKETS: f64 = 0.15;

/// The part of its best rate that a path keeps while loss is moderate.
const KEPT_SHARE: f64 = 0.4;

/// Above this share of lost bytes, loss is not moderate, and the best rate is forgotten.
const MODERATE_LOSS: f64 = 0.055;

/// The share of lost bytes is averaged over about this many packets, since BBR's loss comes in bursts.
const LOSS_PACKETS: f64 = 4096.0;

/// The rate is measured over at least this much time, beside which a shaper's burst is small.
const RATE_INTERVAL: Duration = Duration::from_millis(10);

/// The best rate fades to a half in this many seconds. BBR leaves the link free every ten seconds,
/// which renews it.
const RATE_HALF_LIFE: f64 = 20.0;

/// One path's limit.
pub(super) struct QueueLimit {
    /// The limit in bytes; infinity until the first overflow.
    bytes: f64,
    /// A moving average of the share of bytes lost.
    loss: f64,
    /// The fading maximum of the delivery rate, in bytes per second.
    best_rate: f64,
    /// When the current measurement of the rate began, and the bytes acknowledged since.
    interval: (Instant, f64),
}

impl QueueLimit {
    pub(super) fn new(now: Instant) -> Self {
        Self { bytes: f64::INFINITY, loss: 0.0, best_rate: 0.0, interval: (now, 0.0) }
    }

    /// Takes a round trip's measurements, and returns the limit. `overflowed` tells that the round
    /// had congestion to which the path has not yet given way.
    pub(super) fn on_round(
        &mut self,
        now: Instant,
        sample: &Sample,
        overflowed: bool,
        packet_size: f64,
    ) -> f64 {
        self.loss = sample.average_loss(self.loss, LOSS_PACKETS * packet_size);
        self.measure_rate(now, sample.acked);
        if self.loss > MODERATE_LOSS {
            self.best_rate = 0.0;
        }
        self.bytes = if overflowed {
            DECREASE_FACTOR * self.bytes.min(sample.queued())
        } else if sample.queued() < self.bytes / 8.0 {
            2.0 * self.bytes
        } else {
            self.bytes + GROWTH_PACKETS * packet_size
        };
        self.bytes = self.bytes.max(packet_size);
        self.bytes.max(KEPT_SHARE * self.best_rate * sample.delay)
    }

    fn measure_rate(&mut self, now: Instant, acked: f64) {
        let (start, bytes) = (self.interval.0, self.interval.1 + acked);
        self.interval = (start, bytes);
        if now >= start + RATE_INTERVAL {
            let seconds = (now - start).as_secs_f64();
            self.best_rate =
                (self.best_rate / (seconds / RATE_HALF_LIFE).exp2()).max(bytes / seconds);
            self.interval = (now, 0.0);
        }
    }
}
