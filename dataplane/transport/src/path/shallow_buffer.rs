//! Finds out whether the bottleneck's queue is shorter than the one that the window aims for.
//!
//! A path that overflows such a queue loses a sixth of its packets. So does one on a bad cable, or
//! beside TCP, and those must not give way. So after heavy loss the path tries a shorter queue, and
//! keeps to that for as long as it cures the loss and costs no rate.

use std::time::Duration;

use crate::Instant;

/// Each judgement rests on this much time, and so many round trips.
const SPAN: Duration = Duration::from_millis(40);
const SPAN_ROUNDS: f64 = 8.0;

/// The share of lost bytes that is worth a trial, and the share of the queue that is tried.
const LEAST_LOSS: f64 = 0.03;
const KEPT: f64 = 0.6;

/// A shorter queue stays while the rate is within these multiples of what it was before.
const SAME_RATE: (f64, f64) = (0.95, 1.5);

/// After a trial that has failed.
const PAUSE: Duration = Duration::from_secs(1);

pub(super) struct ShallowBufferDetector {
    span: Span,
    limit: Option<Limit>,
    try_at: Instant,
}

#[derive(Clone, Copy)]
struct Limit {
    bytes: f64,
    /// As they were without it.
    rate: f64,
    loss: f64,
    has_worked: bool,
}

/// Sums over some round trips.
#[derive(Default)]
struct Span {
    start: Instant,
    rounds: f64,
    acked: f64,
    lost: f64,
    queued: f64,
    /// In some round, the window held no data back.
    was_idle: bool,
}

impl ShallowBufferDetector {
    pub(super) fn new(now: Instant) -> Self {
        Self { span: Span { start: now, ..Span::default() }, limit: None, try_at: now }
    }

    /// Bytes that the path may keep queued.
    pub(super) fn get(&self) -> f64 {
        self.limit.map_or(f64::INFINITY, |limit| limit.bytes)
    }

    pub(super) fn on_round(
        &mut self,
        now: Instant,
        (acked, lost): (usize, usize),
        queued: f64,
        limited: bool,
    ) {
        let span = &mut self.span;
        (span.rounds, span.queued) = (span.rounds + 1.0, span.queued + queued);
        (span.acked, span.lost) = (span.acked + acked as f64, span.lost + lost as f64);
        span.was_idle |= !limited;
        if span.rounds >= SPAN_ROUNDS && now >= span.start + SPAN {
            let span = std::mem::replace(span, Span { start: now, ..Span::default() });
            self.judge(now, &span);
        }
    }

    fn judge(&mut self, now: Instant, span: &Span) {
        let rate = span.acked / (now - span.start).as_secs_f64();
        let loss = span.lost / (span.acked + span.lost);
        self.limit = match self.limit {
            None if loss > LEAST_LOSS && now >= self.try_at => Some(Limit {
                bytes: KEPT * span.queued / span.rounds,
                rate,
                loss,
                has_worked: false,
            }),
            None => None,
            Some(limit) => {
                let keeps_up = span.was_idle || rate >= SAME_RATE.0 * limit.rate;
                let works = loss < limit.loss / 2.0 && keeps_up && rate < SAME_RATE.1 * limit.rate;
                if !works && !limit.has_worked {
                    self.try_at = now + PAUSE;
                }
                works.then_some(Limit { has_worked: true, ..limit })
            }
        };
    }
}
