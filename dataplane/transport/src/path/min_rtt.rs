//! A path's minimum RTT: its round-trip time without queueing.
//!
//! The estimate is the lowest RTT seen, so it falls at once. It must also be able to rise, as after
//! a change of route. So when the RTT has stayed well above the estimate, the path drains its share
//! of the queue for one round. If the RTT does not fall then, the extra delay may be no queue, and
//! the estimate rises. If the RTT does fall, the estimate stays. Otherwise flows that share a
//! bottleneck would take each other's queues for distance, and queue ever more on top.
//!
//! A path with a very small share of a queue cannot tell it from distance. So a rise is provisional
//! unless the RTT is steady, and is withdrawn when a lower RTT or much loss shows it to be wrong.

use std::time::Duration;

use super::competition::{Cause, FOREIGN_DELAY};
use crate::Instant;

/// The shortest time between two checks of whether the minimum RTT has risen.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// The fewest round trips between two checks.
const CHECK_INTERVAL_ROUNDS: u32 = 16;

/// When [`FOREIGN_DELAY`] first appears, the next check comes after this many round trips with it.
/// Other paths have given way by then.
const EARLY_CHECK_ROUNDS: u32 = 8;

/// The extra delay counts as a queue if draining removes at least this share of it.
const MIN_DRAINED_SHARE: f64 = 1.0 / 16.0;

/// Extra delay below this is typical of a busy host. A longer one is typical of many paths that
/// share a queue, and raises the estimate only if it starves the path or is steady.
const HOST_DELAY: Duration = Duration::from_millis(4);

/// A path whose window has fewer packets than this is starved.
const STARVED_PACKETS: f64 = 3.0;

/// Draining a window of this many packets visibly shortens any queue that they are in.
const MEASURABLE_PACKETS: f64 = 16.0;

/// Above this share of lost bytes a buffer is overflowing, so extra delay is a queue.
const OVERFLOW_LOSS: f64 = 0.02;

/// What the end of a round means for the check of the minimum RTT.
pub(super) enum Check {
    None,
    /// The path should drain its queue in the next round.
    StartDrain,
    /// The path has drained its queue.
    Drained(Drain),
}

/// What a drain has shown of the bottleneck's queue.
#[derive(Clone, Copy)]
pub(super) struct Drain {
    /// The path's share of the queue, and so of the bottleneck's rate.
    pub(super) share: f64,
    /// The queueing delay without the path's share.
    pub(super) remaining_delay: Duration,
    /// The drain before this one showed the same RTT.
    pub(super) is_steady: bool,
}

/// The estimator of a path's minimum RTT.
pub(super) struct MinRtt {
    /// The estimate; `Duration::MAX` before the first round.
    estimate: Duration,
    /// The estimate without any provisional rise.
    confirmed: Duration,
    /// The lowest RTT since the last check.
    recent_min: Duration,
    /// When the next check is due.
    check_at: Instant,
    /// How many more rounds with [`FOREIGN_DELAY`] bring the next check forward.
    rounds_to_check: u32,
    /// While the queue is being drained, the RTT of the round before. `None` at all other times.
    rtt_before_drain: Option<Duration>,
    /// The RTT that the last drain showed.
    drained_rtt: Duration,
}

impl MinRtt {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            estimate: Duration::MAX,
            confirmed: Duration::MAX,
            recent_min: Duration::MAX,
            check_at: now + CHECK_INTERVAL,
            rounds_to_check: EARLY_CHECK_ROUNDS,
            rtt_before_drain: None,
            drained_rtt: Duration::ZERO,
        }
    }

    pub(super) fn get(&self) -> Duration {
        self.estimate
    }

    /// The minimum RTT without any provisional rise. A drain's window is sized for it.
    pub(super) fn confirmed(&self) -> Duration {
        self.confirmed
    }

    /// Takes the lowest RTT of the round that has ended, the path's share of lost bytes, and its
    /// congestion window in packets.
    pub(super) fn on_round(
        &mut self,
        now: Instant,
        rtt: Duration,
        loss: f64,
        window_packets: f64,
    ) -> Check {
        (self.confirmed, self.recent_min) = (self.confirmed.min(rtt), self.recent_min.min(rtt));
        let has_fallen = rtt < self.estimate && !is_same_rtt(rtt, self.estimate);
        let is_overflowing = loss > OVERFLOW_LOSS;
        let is_wrong = has_fallen || is_overflowing && !self.has_long_rise();
        self.estimate = if is_wrong { self.confirmed } else { self.estimate.min(rtt) };

        let delay = rtt - self.estimate;
        self.rounds_to_check = match delay > FOREIGN_DELAY.max(self.estimate / 8) {
            true => self.rounds_to_check.saturating_sub(1),
            false => self.rounds_to_check.max(EARLY_CHECK_ROUNDS),
        };
        let is_early = self.rounds_to_check == 0;
        let check = match self.rtt_before_drain.take() {
            None if now < self.check_at && !is_early => return Check::None,
            None if is_early || self.recent_min > self.estimate + self.estimate / 8 => {
                self.rtt_before_drain = Some(rtt);
                return Check::StartDrain;
            }
            None => Check::None,
            Some(before) => {
                let may_rise =
                    !is_overflowing && (window_packets < STARVED_PACKETS || delay < HOST_DELAY);
                Check::Drained(self.end_drain(before, rtt, window_packets, may_rise))
            }
        };
        (self.recent_min, self.check_at) =
            (Duration::MAX, now + CHECK_INTERVAL.max(CHECK_INTERVAL_ROUNDS * rtt));
        self.rounds_to_check = if delay > FOREIGN_DELAY { u32::MAX } else { EARLY_CHECK_ROUNDS };
        check
    }

    /// Takes the RTTs `before` and `after` a drain, and raises the estimate if a short delay was no
    /// queue. A long one is left to [`on_cause`](Self::on_cause).
    fn end_drain(
        &mut self,
        before: Duration,
        after: Duration,
        window_packets: f64,
        may_rise: bool,
    ) -> Drain {
        let share = before.saturating_sub(after).div_duration_f64(before - self.confirmed);
        let is_steady = is_same_rtt(after, std::mem::replace(&mut self.drained_rtt, after));
        let remaining_delay =
            after - if self.has_long_rise() { self.estimate } else { self.confirmed };
        if share < MIN_DRAINED_SHARE && remaining_delay <= FOREIGN_DELAY {
            if is_steady && is_same_rtt(before, after) && window_packets >= MEASURABLE_PACKETS {
                (self.estimate, self.confirmed) = (self.recent_min, self.recent_min);
            } else if may_rise {
                self.estimate = self.recent_min;
            }
        }
        Drain { share, remaining_delay, is_steady }
    }

    /// Whether the estimate has provisionally risen by more than [`FOREIGN_DELAY`].
    fn has_long_rise(&self) -> bool {
        self.estimate - self.confirmed > FOREIGN_DELAY
    }

    /// Takes the cause of the delay that remained after the last drain.
    pub(super) fn on_cause(&mut self, cause: Cause) {
        match cause {
            Cause::Queue => {}
            Cause::Starvation => self.rounds_to_check = EARLY_CHECK_ROUNDS / 2,
            Cause::Distance => self.estimate = self.drained_rtt,
        }
    }
}

/// Whether two RTTs differ by no more than the jitter of an empty queue.
fn is_same_rtt(one: Duration, other: Duration) -> bool {
    one.abs_diff(other) < Duration::from_micros(100) + one / 128
}
