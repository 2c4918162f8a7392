//! Congestion control: how many bytes a path may have in flight.
//!
//! The congestion window follows delay, as in FAST TCP. Once per round trip the controller
//! estimates how many of the path's own bytes sit in the bottleneck's queue, and steers that
//! towards a small target. So the rail stays full while its queue stays short, and random loss is
//! not taken for congestion. Loss counts as congestion when it comes with a queue or is heavy. An
//! ECN mark always does.

use std::time::Duration;

use super::flight::SentPacket;
use super::min_rtt::MinRtt;
use super::shallow_buffer::ShallowBufferDetector;
use crate::Instant;

/// The window of a new path, and of one that comes back up after an outage, in packets.
const INITIAL_WINDOW_PACKETS: usize = 32;

/// The smallest window, in packets.
const MIN_WINDOW_PACKETS: usize = 4;

/// The largest window, in bytes. It covers 100 Gb/s at a round-trip time of 20 ms.
const MAX_WINDOW: f64 = (256 << 20) as f64;

/// The window is at most this multiple of the bandwidth-delay product plus the target queue.
const MAX_WINDOW_GAIN: f64 = 2.0;

/// The factor by which the remembered delivery rate decays in one round trip of `rtt` seconds.
///
/// Long round trips decay it more. A shaper's first burst passes at the wire's rate, and a target
/// queue sized for that rate overflows for as long as the rate is remembered.
fn rate_decay(rtt: f64) -> f64 {
    (0.05 / (0.05 + rtt)).min(0.95)
}

/// The factor by which congestion reduces the window, as in CUBIC.
const DECREASE_FACTOR: f64 = 0.7;

/// Above this share of lost bytes, loss counts as congestion even when no queue shows as delay.
const HEAVY_LOSS: f64 = 0.1;

/// As the share of lost bytes rises from [`HEAVY_LOSS`] to this, the [`min_queue`] that a path may
/// keep shrinks to nothing.
const SEVERE_LOSS: f64 = 0.25;

/// The bytes of queue that a path keeps unless loss is heavy: 6 ms at `rate` bytes per second, up
/// to 64 KB. TCP fills any queue until it overflows, and would starve a flow that gave way to each
/// loss.
fn min_queue(rate: f64) -> f64 {
    (rate * 0.006).min(64e3)
}

/// The share of the target queue that is used while latency traffic waits in the same queue.
const LATENCY_TARGET_SHARE: f64 = 0.25;

/// The queue to aim for, in bytes, at a rate in bytes per second.
///
/// The target grows more slowly than the rate, so flows that share a queue settle on equal rates.
fn target_queue(rate: f64) -> f64 {
    if rate < 62.5e6 {
        return min_queue(rate);
    }
    // From about 1 Gb/s, the 64 KB bursts of packets are full, and the bursts that are being sealed
    // and opened look like a queue too. Six bursts cover that and a worker's pauses.
    let for_bursts = (44e3 * (rate / 62.5e6).powf(0.8)).min(384e3);
    // This term is 630 KB (50 µs) at 100 Gb/s.
    let for_high_rates = 5.6 * rate.sqrt();
    min_queue(rate).max(for_bursts).max(for_high_rates.min(rate * 0.004))
}

/// One path's congestion controller.
pub(super) struct CongestionController {
    /// The congestion window, in bytes.
    window: f64,
    /// The bytes in the largest packet that the path may use.
    packet_size: f64,
    min_rtt: MinRtt,
    shallow_buffer: ShallowBufferDetector,
    /// A smaller window that applies for one round, to empty the queue while the minimum RTT is
    /// checked. `None` at all other times.
    drain_window: Option<f64>,
    /// The bytes that the window last grew by while the queue was nearly empty. The next such
    /// increase is twice as large. Zero after any other change to the window.
    last_increase: f64,
    /// A moving average of the share of bytes lost, from 0 to 1.
    loss: f64,
    /// The delivery rate in bytes per second. It is a decaying maximum over recent rounds, since
    /// any one round may include a pause.
    recent_rate: f64,
    round: Round,
}

/// The measurements of one round trip. A round ends when a packet that was sent after its start is
/// acknowledged.
struct Round {
    start: Instant,
    /// The lowest RTT sample. It shows the queue that stood for the whole round, whereas higher
    /// samples include bursts and scheduling delays.
    lowest_rtt: Duration,
    /// The highest delivery rate seen, in bytes per second.
    peak_rate: f64,
    /// Bytes acknowledged.
    acked: usize,
    /// Bytes declared lost.
    lost: usize,
    /// The peer has reported a new ECN "congestion experienced" mark.
    ecn_marked: bool,
    /// The window held data back, so a larger one would have been used.
    window_limited: bool,
    /// The window was reduced as this round began, so the round's losses belong to the old window
    /// and cause no second reduction. A path's first round counts as such a round too.
    recovering: bool,
}

impl Round {
    fn new(start: Instant, recovering: bool) -> Self {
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
}

impl CongestionController {
    pub(super) fn new(now: Instant, packet_size: usize) -> Self {
        let window = (INITIAL_WINDOW_PACKETS * packet_size) as f64;
        let round = Round::new(now, true);
        Self {
            window,
            packet_size: packet_size as f64,
            min_rtt: MinRtt::new(now),
            shallow_buffer: ShallowBufferDetector::new(now),
            drain_window: None,
            last_increase: window,
            loss: 0.0,
            recent_rate: 0.0,
            round,
        }
    }

    /// The bytes that may be in flight now.
    #[inline]
    pub(super) fn window(&self) -> usize {
        self.drain_window.unwrap_or(self.window) as usize
    }

    /// The share of bytes that are lost.
    pub(super) fn loss(&self) -> f64 {
        self.loss
    }

    /// The bytes per second that the window allows at this round-trip time.
    pub(super) fn rate(&self, rtt: Duration) -> f64 {
        self.window / rtt.as_secs_f64().max(1e-9)
    }

    /// Records that data had to wait for the window.
    pub(super) fn on_window_limited(&mut self) {
        self.round.window_limited = true;
    }

    pub(super) fn on_loss(&mut self, bytes: usize) {
        self.round.lost += bytes;
    }

    pub(super) fn on_ecn_mark(&mut self) {
        self.round.ecn_marked = true;
    }

    /// Records that `bytes` were acknowledged, and adjusts the window if that ends the round. `rtt`
    /// is the sample from `newest`, the newest packet acknowledged. `has_latency_traffic` tells
    /// whether latency traffic shares the path.
    #[inline]
    pub(super) fn on_ack(
        &mut self,
        now: Instant,
        bytes: usize,
        newest: &SentPacket,
        rtt: Duration,
        has_latency_traffic: impl FnOnce() -> bool,
    ) {
        self.round.lowest_rtt = self.round.lowest_rtt.min(rtt);
        self.round.acked += bytes;
        self.round.peak_rate = self
            .round
            .peak_rate
            .max(f64::from(newest.bytes_in_flight) / rtt.as_secs_f64().max(1e-9));
        if newest.at >= self.round.start {
            let reduced = self.adjust(now, has_latency_traffic());
            if self.round.window_limited {
                // Bursts with pauses between them show no standing queue, however large they are.
                let peak_rate = self.round.peak_rate.max(self.recent_rate);
                let useful_window =
                    peak_rate * self.min_rtt.get().as_secs_f64() + target_queue(peak_rate);
                self.window = self.window.min(MAX_WINDOW_GAIN * useful_window);
            }
            self.window = self.window.clamp(self.min_window(), MAX_WINDOW);
            self.round = Round::new(now, reduced);
        }
    }

    fn min_window(&self) -> f64 {
        MIN_WINDOW_PACKETS as f64 * self.packet_size
    }

    /// Adjusts the window at the end of a round. Returns whether the next round is one of recovery
    /// from a reduction for congestion.
    fn adjust(&mut self, now: Instant, has_latency_traffic: bool) -> bool {
        let round = &self.round;
        let wants_drain = self.min_rtt.on_round(now, round.lowest_rtt);
        let (min_rtt, rtt) =
            (self.min_rtt.get().as_secs_f64(), round.lowest_rtt.as_secs_f64().max(1e-9));
        let rate = round.acked as f64 / (now - round.start).as_secs_f64().max(rtt);
        let queued = rate * (rtt - min_rtt);
        self.recent_rate = rate.max(rate_decay(rtt) * self.recent_rate);
        let target = target_queue(self.recent_rate)
            * if has_latency_traffic { LATENCY_TARGET_SHARE } else { 1.0 };
        self.shallow_buffer.on_round(now, (round.acked, round.lost), queued, round.window_limited);
        let target = target.min(self.shallow_buffer.get()).max(2.0 * self.packet_size);
        if self.drain_window.take().is_some() {
            return round.recovering;
        }
        if wants_drain {
            self.drain_window = Some((rate * min_rtt).min(self.window).max(self.min_window()));
        }

        let bytes = (round.acked + round.lost) as f64;
        let weight = bytes / (bytes + 128.0 * self.packet_size);
        self.loss += weight * (round.lost as f64 / bytes - self.loss);
        let congested =
            round.ecn_marked || round.lost > 0 && (queued > target / 2.0 || self.loss > HEAVY_LOSS);

        let last_increase = std::mem::take(&mut self.last_increase);
        let min_queue = min_queue(self.recent_rate).min(self.shallow_buffer.get());
        // Congestion does not reduce the window below this many bytes.
        let window_floor = match self.loss {
            _ if round.ecn_marked => 0.0,
            ..HEAVY_LOSS => rate * min_rtt + min_queue,
            loss => min_queue * (SEVERE_LOSS - loss) / (SEVERE_LOSS - HEAVY_LOSS),
        };
        if congested && !round.recovering {
            self.window = (DECREASE_FACTOR * self.window).max(window_floor.min(self.window));
            return true;
        }
        if queued > target {
            self.window -= ((queued - target) / 2.0).min(self.window / 2.0);
        } else if !round.window_limited || congested {
            self.last_increase = last_increase;
        } else if self.loss > HEAVY_LOSS && self.window >= window_floor {
            // Grow slowly: one round without loss proves little, and a queue that overflows may be
            // too short to show as delay.
            self.window += self.packet_size;
        } else if queued < target / 8.0 {
            self.last_increase = (2.0 * last_increase).max(target / 2.0).min(self.window);
            self.window += self.last_increase;
        } else {
            self.window += (target - queued) / 2.0;
        }
        false
    }
}
