//! How many bytes a path may have in flight.
//!
//! The window follows delay, in the manner of FAST TCP: once per round trip it estimates how many
//! of the path's own bytes sit in the bottleneck's queue, and steers that towards a small target.
//! So the rail stays full while its queue stays short, and random loss is not taken for
//! congestion. Loss counts when it comes with a queue or is heavy; an ECN mark always does.

use std::time::Duration;

use super::flight::Sent;
use super::min_rtt::MinRtt;
use super::shallow_buffer::ShallowBufferDetector;
use crate::Instant;

/// Packets in the first window, and in the one after an outage.
const INITIAL_PACKETS: usize = 32;

const LEAST_PACKETS: usize = 4;

/// Covers 100 Gb/s for 20 ms.
const LARGEST_WINDOW: f64 = (256 << 20) as f64;

/// A window is at most this many times what fills the path and the target queue.
const SPARE: f64 = 2.0;

/// What is left of the recent rate after a round trip of this many seconds.
///
/// Long rounds forget more: a shaper's first burst passes at the wire's rate, and a target queue
/// made for that rate overflows for as long as it is remembered.
fn rate_decay(rtt: f64) -> f64 {
    (0.05 / (0.05 + rtt)).min(0.95)
}

/// What is kept of the window on congestion, as in CUBIC.
const BACK_OFF: f64 = 0.7;

/// A share of lost bytes that is congestion even when no queue shows.
const HEAVY_LOSS: f64 = 0.1;

/// From heavy loss up to this share, the min_queue shrinks to nothing.
const CRUSHING_LOSS: f64 = 0.25;

/// Bytes of queue that only heavy loss takes from a path: 6 ms, up to 64 KB. TCP fills any queue
/// until it overflows, and would drive out a flow that gave way to each loss.
fn min_queue(rate: f64) -> f64 {
    (rate * 0.006).min(64e3)
}

/// What is left of the target while latency traffic has to wait in the same queue.
const HURRIED: f64 = 0.25;

/// The queue to aim for, in bytes, at a rate in bytes per second.
///
/// It grows more slowly than the rate, so flows that share a queue settle on equal rates.
fn target_queue(rate: f64) -> f64 {
    if rate < 62.5e6 {
        return min_queue(rate);
    }
    // From about 1 Gb/s batches are full, and the ones being sealed and opened look like a queue
    // too. Six of them cover that and a worker's pauses.
    let batched = (44e3 * (rate / 62.5e6).powf(0.8)).min(384e3);
    // 630 KB (50 µs) at 100 Gb/s.
    let fast = 5.6 * rate.sqrt();
    min_queue(rate).max(batched).max(fast.min(rate * 0.004))
}

pub(super) struct Congestion {
    window: f64,
    packet: f64,
    base: MinRtt,
    shallow_buffer: ShallowBufferDetector,
    /// A smaller window for one round, while the base is measured.
    drained: Option<f64>,
    /// What the window grew by in the last round, if the queue was empty then.
    stride: f64,
    /// A running mean of the share of bytes lost.
    loss: f64,
    /// Bytes per second: the best of the last rounds, since any one may hold a pause.
    recent_rate: f64,
    round: Round,
}

/// Lasts until a packet sent after its start is acknowledged.
struct Round {
    start: Instant,
    /// The least delay is the queue that stood all round; the rest is bursts and scheduling.
    least_rtt: Duration,
    /// The highest rate of delivery seen, in bytes per second.
    peak: f64,
    acked: usize,
    lost: usize,
    marked: bool,
    /// The window held data back, so a larger one would have been used.
    limited: bool,
    /// The window was cut when it began, so its losses belong to the old window.
    recovering: bool,
}

impl Round {
    fn new(start: Instant, recovering: bool) -> Self {
        let least_rtt = Duration::MAX;
        Self {
            start,
            least_rtt,
            peak: 0.0,
            acked: 0,
            lost: 0,
            marked: false,
            limited: false,
            recovering,
        }
    }
}

impl Congestion {
    pub(super) fn new(now: Instant, packet: usize) -> Self {
        let window = (INITIAL_PACKETS * packet) as f64;
        let round = Round::new(now, true);
        Self {
            window,
            packet: packet as f64,
            base: MinRtt::new(now),
            shallow_buffer: ShallowBufferDetector::new(now),
            drained: None,
            stride: window,
            loss: 0.0,
            recent_rate: 0.0,
            round,
        }
    }

    #[inline]
    pub(super) fn window(&self) -> usize {
        self.drained.unwrap_or(self.window) as usize
    }

    /// The share of bytes that are lost.
    pub(super) fn loss(&self) -> f64 {
        self.loss
    }

    /// Bytes per second that the window allows.
    pub(super) fn rate(&self, rtt: Duration) -> f64 {
        self.window / rtt.as_secs_f64().max(1e-9)
    }

    pub(super) fn on_limited(&mut self) {
        self.round.limited = true;
    }

    pub(super) fn on_loss(&mut self, bytes: usize) {
        self.round.lost += bytes;
    }

    pub(super) fn on_mark(&mut self) {
        self.round.marked = true;
    }

    /// `rtt` is that of the newest packet acknowledged. `hurried` tells whether
    /// latency traffic shares the path.
    #[inline]
    pub(super) fn on_ack(
        &mut self,
        now: Instant,
        bytes: usize,
        newest: &Sent,
        rtt: Duration,
        hurried: impl FnOnce() -> bool,
    ) {
        self.round.least_rtt = self.round.least_rtt.min(rtt);
        self.round.acked += bytes;
        self.round.peak =
            self.round.peak.max(f64::from(newest.flight) / rtt.as_secs_f64().max(1e-9));
        if newest.at >= self.round.start {
            let cut = self.adjust(now, hurried());
            if self.round.limited {
                // Bursts with pauses between them show no standing queue, however large they are.
                let peak = self.round.peak.max(self.recent_rate);
                let useful = peak * self.base.get().as_secs_f64() + target_queue(peak);
                self.window = self.window.min(SPARE * useful);
            }
            self.window = self.window.clamp(self.least_window(), LARGEST_WINDOW);
            self.round = Round::new(now, cut);
        }
    }

    fn least_window(&self) -> f64 {
        LEAST_PACKETS as f64 * self.packet
    }

    /// Returns whether the window was cut for congestion.
    fn adjust(&mut self, now: Instant, hurried: bool) -> bool {
        let round = &self.round;
        let wants_drain = self.base.on_round(now, round.least_rtt);
        let (base, rtt) = (self.base.get().as_secs_f64(), round.least_rtt.as_secs_f64().max(1e-9));
        let rate = round.acked as f64 / (now - round.start).as_secs_f64().max(rtt);
        let queued = rate * (rtt - base);
        self.recent_rate = rate.max(rate_decay(rtt) * self.recent_rate);
        let target = target_queue(self.recent_rate) * if hurried { HURRIED } else { 1.0 };
        self.shallow_buffer.on_round(now, (round.acked, round.lost), queued, round.limited);
        let target = target.min(self.shallow_buffer.get()).max(2.0 * self.packet);
        if self.drained.take().is_some() {
            return round.recovering;
        }
        if wants_drain {
            self.drained = Some((rate * base).min(self.window).max(self.least_window()));
        }

        let bytes = (round.acked + round.lost) as f64;
        let weight = bytes / (bytes + 128.0 * self.packet);
        self.loss += weight * (round.lost as f64 / bytes - self.loss);
        let congested =
            round.marked || round.lost > 0 && (queued > target / 2.0 || self.loss > HEAVY_LOSS);

        let stride = std::mem::take(&mut self.stride);
        let min_queue = min_queue(self.recent_rate).min(self.shallow_buffer.get());
        let pipe = match self.loss {
            _ if round.marked => 0.0,
            ..HEAVY_LOSS => rate * base + min_queue,
            loss => min_queue * (CRUSHING_LOSS - loss) / (CRUSHING_LOSS - HEAVY_LOSS),
        };
        if congested && !round.recovering {
            self.window = (BACK_OFF * self.window).max(pipe.min(self.window));
            return true;
        }
        if queued > target {
            self.window -= ((queued - target) / 2.0).min(self.window / 2.0);
        } else if !round.limited || congested {
            self.stride = stride;
        } else if self.loss > HEAVY_LOSS && self.window >= pipe {
            // One round without loss proves little, and a queue that overflows may be too short to show.
            self.window += self.packet;
        } else if queued < target / 8.0 {
            self.stride = (2.0 * stride).max(target / 2.0).min(self.window);
            self.window += self.stride;
        } else {
            self.window += (target - queued) / 2.0;
        }
        false
    }
}
