//! Detects that a path overflows a shallow buffer all by itself.
//!
//! Such a path can keep a shorter queue, and so lose nothing, at no cost. A path on a bad cable, or
//! one that competes with TCP, cannot. To tell them apart, a path with loss tries a shorter queue,
//! and keeps that limit for as long as it halves the loss and costs no rate.

use std::time::Duration;

use super::round::Sample;
use crate::Instant;

/// Each decision rests on measurements over at least this much time.
const MIN_INTERVAL: Duration = Duration::from_millis(40);
/// Each decision rests on at least this many round trips.
const MIN_INTERVAL_ROUNDS: f64 = 8.0;

/// Above this share of lost bytes, a shorter queue is tried.
const LOSS_THRESHOLD: f64 = 0.01;
/// The limit that is tried, as a share of the mean queue so far.
const QUEUE_SHARE: f64 = 0.6;

/// A limit is lifted if the rate falls below this multiple of the rate before the limit.
const MIN_RATE_RATIO: f64 = 0.95;

/// A limit is lifted if the rate reaches this multiple of the rate before the limit, since the
/// limit was sized for that lower rate.
const MAX_RATE_RATIO: f64 = 1.5;

/// How long to wait before trying again, after a limit that never helped.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Decides whether to limit a path's queue, and to how many bytes.
pub(super) struct ShallowBufferDetector {
    /// The measurements since the last decision.
    interval: Interval,
    /// The limit that is being tried or kept; `None` if the queue is not limited.
    limit: Option<Limit>,
    /// The earliest time at which a new limit may be tried.
    try_at: Instant,
}

/// A limit on the queue, with the measurements that it is compared against.
#[derive(Clone, Copy)]
struct Limit {
    /// The most bytes that the path may keep queued.
    bytes: f64,
    /// The delivery rate before the limit, in bytes per second.
    rate: f64,
    /// The share of bytes lost before the limit.
    loss: f64,
    /// The limit has helped for at least one interval.
    has_worked: bool,
}

/// Sums over the round trips of one measurement interval.
#[derive(Default)]
struct Interval {
    start: Instant,
    rounds: f64,
    /// Bytes acknowledged.
    acked: f64,
    /// Bytes declared lost.
    lost: f64,
    /// The sum of each round's estimate of the queued bytes.
    queued: f64,
    /// In some round the window held no data back, so a low rate is not the limit's fault.
    was_app_limited: bool,
}

impl ShallowBufferDetector {
    pub(super) fn new(now: Instant) -> Self {
        Self { interval: Interval { start: now, ..Interval::default() }, limit: None, try_at: now }
    }

    /// The most bytes that the path may keep queued; infinity if there is no limit.
    pub(super) fn get(&self) -> f64 {
        self.limit.map_or(f64::INFINITY, |limit| limit.bytes)
    }

    /// Takes one round's measurements, and whether the window held data back.
    pub(super) fn on_round(&mut self, now: Instant, sample: &Sample, window_limited: bool) {
        let interval = &mut self.interval;
        (interval.rounds, interval.queued) =
            (interval.rounds + 1.0, interval.queued + sample.queued());
        (interval.acked, interval.lost) =
            (interval.acked + sample.acked, interval.lost + sample.lost);
        interval.was_app_limited |= !window_limited;
        if interval.rounds >= MIN_INTERVAL_ROUNDS && now >= interval.start + MIN_INTERVAL {
            let interval =
                std::mem::replace(interval, Interval { start: now, ..Interval::default() });
            self.update_limit(now, &interval);
        }
    }

    /// Sets, keeps or lifts the limit at the end of a measurement interval.
    fn update_limit(&mut self, now: Instant, interval: &Interval) {
        let rate = interval.acked / (now - interval.start).as_secs_f64();
        let loss = interval.lost / (interval.acked + interval.lost);
        self.limit = match self.limit {
            None if loss > LOSS_THRESHOLD && now >= self.try_at => Some(Limit {
                bytes: QUEUE_SHARE * interval.queued / interval.rounds,
                rate,
                loss,
                has_worked: false,
            }),
            None => None,
            Some(limit) => {
                let keeps_up = interval.was_app_limited || rate >= MIN_RATE_RATIO * limit.rate;
                let works =
                    loss < limit.loss / 2.0 && keeps_up && rate < MAX_RATE_RATIO * limit.rate;
                if !works && !limit.has_worked {
                    self.try_at = now + RETRY_DELAY;
                }
                works.then_some(Limit { has_worked: true, ..limit })
            }
        };
    }
}
