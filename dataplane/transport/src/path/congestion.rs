//! Congestion control: how many bytes a path may have in flight.
//!
//! The congestion window follows delay, as in FAST TCP. Once per round trip the controller
//! estimates how many of the path's own bytes sit in the bottleneck's queue, and steers that
//! towards a small target. So the rail stays full while its queue stays short, and random loss is
//! not taken for congestion. Loss counts as congestion when it comes with a queue or is heavy. An
//! ECN mark always does.
//!
//! A short buffer lowers the target, through [`QueueLimit`] and [`ShallowBufferDetector`]. Flows
//! that fill a deep buffer make the path hold a rate, through [`Competition`].

use std::time::Duration;

use super::competition::Competition;
use super::flight::SentPacket;
use super::min_rtt::{Check, MinRtt};
use super::queue_limit::QueueLimit;
use super::round::{Round, Sample};
use super::shallow_buffer::ShallowBufferDetector;
use crate::Instant;

/// The window of a new path, and of one that comes back up after an outage, in packets.
const INITIAL_WINDOW_PACKETS: usize = 32;

/// The smallest window, in packets.
const MIN_WINDOW_PACKETS: usize = 2;

/// The largest window, in bytes. It covers 100 Gb/s at a round-trip time of 20 ms.
const MAX_WINDOW: f64 = (256 << 20) as f64;

/// The window is at most this multiple of the bandwidth-delay product plus the target queue.
const MAX_WINDOW_GAIN: f64 = 2.0;

/// Holding a rate grows the window by at most this factor in a round, whose RTT may be a pause.
const MAX_HOLD_GAIN: f64 = 1.5;

/// The window stays as it is for this many rounds from the start of a drain, until the queue has
/// filled again.
const DRAIN_ROUNDS: u32 = 3;

/// The factor by which the remembered delivery rate decays in one round trip of `rtt` seconds.
///
/// Long round trips decay it more. A shaper's first burst passes at the wire's rate, and a target
/// queue sized for that rate overflows for as long as the rate is remembered.
fn rate_decay(rtt: f64) -> f64 {
    (0.05 / (0.05 + rtt)).min(0.95)
}

/// The factor by which congestion reduces the window, as in CUBIC.
pub(super) const DECREASE_FACTOR: f64 = 0.7;

/// Above this share of lost bytes, loss counts as congestion even when no queue shows as delay.
const HEAVY_LOSS: f64 = 0.1;

/// As the share of lost bytes rises from [`HEAVY_LOSS`] to this, the [`min_queue`] that a path may
/// keep shrinks to nothing.
const SEVERE_LOSS: f64 = 0.25;

/// The bytes of queue that a path keeps unless a buffer overflows: 6 ms at `rate` bytes per second,
/// up to 64 KB. The extra packet gives a slower path a longer delay, so that rates even out.
fn min_queue(rate: f64) -> f64 {
    (rate * 0.006 + 1500.0).min(64e3)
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
    queue_limit: QueueLimit,
    competition: Competition,
    /// The bytes that the path aimed to keep queued in the last round.
    target: f64,
    /// A smaller window that applies for one round, to empty the queue while the minimum RTT is
    /// checked. `None` at all other times.
    drain_window: Option<f64>,
    /// How many of the [`DRAIN_ROUNDS`] are left.
    drain_rounds: u32,
    /// The delivery rate before the last drain, in bytes per second.
    rate_before_drain: f64,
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

impl CongestionController {
    pub(super) fn new(now: Instant, packet_size: usize) -> Self {
        let window = (INITIAL_WINDOW_PACKETS * packet_size) as f64;
        let round = Round::new(now, true);
        Self {
            window,
            packet_size: packet_size as f64,
            min_rtt: MinRtt::new(now),
            shallow_buffer: ShallowBufferDetector::new(now),
            queue_limit: QueueLimit::new(now),
            competition: Competition::new(),
            target: 0.0,
            drain_window: None,
            drain_rounds: 0,
            rate_before_drain: 0.0,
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
            self.end_round(now, has_latency_traffic());
        }
    }

    fn min_window(&self) -> f64 {
        MIN_WINDOW_PACKETS as f64 * self.packet_size
    }

    fn end_round(&mut self, now: Instant, has_latency_traffic: bool) {
        let (rtt, window_before) = (self.round.lowest_rtt, self.window);
        let check = self.min_rtt.on_round(now, rtt, self.loss, self.window / self.packet_size);
        let sample = self.round.sample(now, self.min_rtt.get());
        self.loss = sample.average_loss(self.loss, 128.0 * self.packet_size);
        let had_congestion = self.round.lost > 0 || self.round.ecn_marked;
        self.competition.on_round(sample.rate, rtt - self.min_rtt.get(), had_congestion);

        let recovering = if self.drain_rounds > 0 {
            self.drain_rounds -= 1;
            self.round.recovering
        } else {
            self.recent_rate = sample.rate.max(rate_decay(rtt.as_secs_f64()) * self.recent_rate);
            self.adjust(now, &sample, has_latency_traffic)
        };
        self.drain(check, &sample);
        if self.round.window_limited {
            // Bursts with pauses between them show no standing queue, however large they are.
            let peak_rate = self.round.peak_rate.max(self.recent_rate);
            let useful = peak_rate * self.min_rtt.get().as_secs_f64() + target_queue(peak_rate);
            let held = self.competition.rate() * rtt.as_secs_f64();
            self.window = self
                .window
                .min(MAX_WINDOW_GAIN * useful)
                .max(held.min(MAX_HOLD_GAIN * window_before));
        }
        self.window = self.window.clamp(self.min_window(), MAX_WINDOW);
        self.round = Round::new(now, recovering);
    }

    /// Starts or ends a drain, as the check of the minimum RTT asks.
    fn drain(&mut self, check: Check, sample: &Sample) {
        self.drain_window = None;
        match check {
            Check::None => {}
            Check::StartDrain => {
                let in_transit = sample.rate * self.min_rtt.confirmed().as_secs_f64();
                self.drain_window = Some(in_transit.min(self.window).max(self.min_window()));
                (self.drain_rounds, self.rate_before_drain) = (DRAIN_ROUNDS, self.round.peak_rate);
            }
            Check::Drained(drain) => {
                self.min_rtt.on_cause(self.competition.on_drain(drain, self.rate_before_drain));
            }
        }
    }

    /// Steers the window towards the target queue. Returns whether the next round is one of
    /// recovery from a reduction for congestion.
    fn adjust(&mut self, now: Instant, sample: &Sample, has_latency_traffic: bool) -> bool {
        let (round, queued, min_rtt) =
            (&self.round, sample.queued(), self.min_rtt.get().as_secs_f64());
        let has_queue = queued > self.target / 4.0 && sample.delay > min_rtt / 8.0;
        let overflowed = round.ecn_marked || round.lost > 0 && has_queue;
        let congested = overflowed || round.lost > 0 && self.loss > HEAVY_LOSS;

        self.shallow_buffer.on_round(now, sample, round.window_limited);
        let max_queue = self
            .queue_limit
            .on_round(now, sample, overflowed && !round.recovering, self.packet_size)
            .min(self.shallow_buffer.get());
        let share = if has_latency_traffic { LATENCY_TARGET_SHARE } else { 1.0 };
        let target = (share * target_queue(self.recent_rate)).min(max_queue).max(self.packet_size);
        self.target = target;

        let last_increase = std::mem::take(&mut self.last_increase);
        let min_queue = min_queue(self.recent_rate).min(max_queue);
        // Congestion does not reduce the window below this many bytes.
        let window_floor = match self.loss {
            _ if round.ecn_marked => 0.0,
            ..HEAVY_LOSS => sample.rate * min_rtt + min_queue,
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
