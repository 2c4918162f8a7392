//! The rate that a path holds against flows that fill a deep buffer, as CUBIC does.
//!
//! A path that follows delay would starve beside such flows. It notices them when it drains its own
//! share of the queue, and more delay remains than senic's paths ever cause. It then holds a rate,
//! whatever the delay, and gives way only to loss.
//!
//! The path holds a rate and not a window. So when the other flows end, the queue drains by itself,
//! and no two paths can keep each other competing.

use std::time::Duration;

use super::min_rtt::Drain;

/// More queueing delay than this is taken for the work of flows that fill the buffer. Paths keep
/// about 6 ms among themselves, and the margin stops them from competing with each other.
pub(super) const FOREIGN_DELAY: Duration = Duration::from_millis(12);

/// The largest share of the bottleneck that a path aims for beside other flows.
const MAX_SHARE: f64 = 0.5;

/// The smallest share that a path aims for, from which it recovers within some 20 drains.
const MIN_SHARE: f64 = 0.01;

/// The factor by which a round trip with congestion reduces the rate, and the share aimed for. One
/// TCP flow overflows a deep buffer once in hundreds of round trips. More frequent loss means more
/// flows, and so a smaller fair share.
const DECREASE_FACTOR: f64 = 0.9;

/// The factor by which the share aimed for recovers from one drain to the next, without congestion.
const RECOVERY_FACTOR: f64 = 1.2;

/// One drain raises the rate by at most this factor, since a small share is measured badly.
const MAX_GAIN: f64 = 2.5;

/// A path is starved if it has less than this part of the share that it aims for.
const STARVED_RATIO: f64 = 0.4;

/// The factor by which the rate fades in each round trip while there is no competitor.
const FADE_FACTOR: f64 = 0.98;

/// A path that gets less than this part of the rate that it holds has filled the bottleneck alone.
const SATURATED_RATIO: f64 = 0.85;

/// What the delay that remained after a drain is taken for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cause {
    /// The delay is short, or it is a queue of which the path has a fair part.
    Queue,
    /// The delay is a queue in which other flows starve the path.
    Starvation,
    /// The way through the network has become longer.
    Distance,
}

/// One path's state.
pub(super) struct Competition {
    /// The rate to hold, in bytes per second.
    rate: f64,
    /// The share of the bottleneck to aim for.
    share: f64,
    /// The last drain has found flows that fill the buffer.
    has_competitor: bool,
    /// A round trip since the last drain had a loss or an ECN mark.
    had_congestion: bool,
    /// A round trip since the last drain had [`FOREIGN_DELAY`].
    had_long_delay: bool,
}

impl Competition {
    pub(super) fn new() -> Self {
        let (rate, has_competitor, had_congestion, had_long_delay) = Default::default();
        Self { rate, share: MAX_SHARE, has_competitor, had_congestion, had_long_delay }
    }

    /// The rate below which delay does not push the path, in bytes per second.
    pub(super) fn rate(&self) -> f64 {
        self.rate
    }

    /// Takes a round trip's delivery rate and queueing delay, and whether it had a loss or an ECN
    /// mark.
    pub(super) fn on_round(&mut self, rate: f64, delay: Duration, had_congestion: bool) {
        self.had_congestion |= had_congestion;
        self.had_long_delay |= delay > FOREIGN_DELAY;
        if had_congestion {
            self.rate *= DECREASE_FACTOR;
            if self.has_competitor {
                self.share = (DECREASE_FACTOR * self.share).max(MIN_SHARE);
            }
        }
        if delay <= FOREIGN_DELAY && !self.has_competitor {
            self.rate = (FADE_FACTOR * self.rate).max(self.share * rate);
        }
    }

    /// Takes the result of a drain, and the path's delivery rate before it.
    ///
    /// Added distance looks like the queue of other flows, so at first the path competes with it.
    /// Distance shows when the path cannot have the rate that it asks for, and the remaining delay
    /// has not changed. Flows that fill a buffer would have given way.
    pub(super) fn on_drain(&mut self, drain: Drain, rate: f64) -> Cause {
        let had_congestion = std::mem::take(&mut self.had_congestion);
        let had_long_delay = std::mem::take(&mut self.had_long_delay);
        // The more of the queue the path holds, the less remains of the competitor's.
        let threshold = FOREIGN_DELAY / if self.has_competitor && had_long_delay { 2 } else { 1 };
        self.has_competitor = drain.remaining_delay > threshold;
        if !had_congestion {
            self.share = (RECOVERY_FACTOR * self.share).min(MAX_SHARE);
        }
        let fair_rate = rate * self.share / drain.share;
        if !self.has_competitor {
            self.rate = self.rate.min(fair_rate);
            return Cause::Queue;
        }
        if drain.is_steady && (had_congestion || rate < SATURATED_RATIO * self.rate) {
            (self.rate, self.has_competitor) = (self.share * rate, false);
            return Cause::Distance;
        }
        let is_starved = drain.share < STARVED_RATIO * self.share;
        if is_starved || !had_congestion {
            self.rate = self.rate.max(rate.midpoint(fair_rate).min(MAX_GAIN * rate));
        }
        self.rate = self.rate.min(fair_rate);
        if is_starved { Cause::Starvation } else { Cause::Queue }
    }
}
