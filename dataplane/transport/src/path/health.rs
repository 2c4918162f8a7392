//! Whether a path works, judged by its acknowledgements alone: they prove both directions.
//!
//! Brief silence only makes a path suspect, because a descheduled peer looks just like a dead
//! rail. A suspect path sends nothing but probes, and keeps its window and its packets in flight.

use std::time::Duration;

use crate::Instant;
use crate::metrics::Condition;
use crate::time::Backoff;

/// Silence that no scheduler explains.
const DOWN_AFTER: Duration = Duration::from_millis(250);

/// The first pause between probes on a path whose round-trip time is unknown.
const FIRST_PROBES: Duration = Duration::from_millis(10);

/// The longest pause between probes, and so about how long a repair goes unnoticed.
const SLOWEST_PROBES: Duration = Duration::from_millis(200);

pub(super) struct Health {
    pub(super) condition: Condition,
    pub(super) probe_due: bool,
    pub(super) keepalive: Duration,
    acked_at: Instant,
    /// When a keepalive came due that is not answered yet. It may not even have left.
    asked_at: Option<Instant>,
    /// These two count while the path is not up.
    probes: Backoff,
    down_at: Instant,
}

impl Health {
    /// An idle path is probed every `keepalive`.
    pub(super) fn new(now: Instant, keepalive: Duration) -> Self {
        Self {
            condition: Condition::Down,
            probe_due: false,
            keepalive,
            acked_at: now,
            asked_at: None,
            probes: Backoff::new(now, FIRST_PROBES, SLOWEST_PROBES),
            down_at: Instant::NEVER,
        }
    }

    #[inline]
    pub(super) fn on_ack(&mut self, now: Instant) {
        (self.condition, self.acked_at, self.asked_at) = (Condition::Up, now, None);
    }

    /// Probes, unless the path has been heard from within `age`.
    pub(super) fn refresh(&mut self, now: Instant, age: Duration) {
        self.probe_due |= now > self.acked_at + age;
    }

    /// `oldest` is when the oldest packet in flight was sent.
    #[inline]
    pub(super) fn deadline(&self, oldest: Option<Instant>, probe_timeout: Duration) -> Instant {
        match (self.condition, oldest.or(self.asked_at)) {
            (Condition::Up, Some(oldest)) => oldest.max(self.acked_at) + probe_timeout,
            (Condition::Up, None) => self.acked_at + self.keepalive,
            (Condition::Suspect, _) => self.probes.at.min(self.down_at),
            (Condition::Down, _) => self.probes.at,
        }
    }

    pub(super) fn on_timeout(
        &mut self,
        now: Instant,
        oldest: Option<Instant>,
        probe_timeout: Duration,
    ) {
        if now < self.deadline(oldest, probe_timeout) {
            return;
        }
        match self.condition {
            Condition::Up if oldest.or(self.asked_at).is_none() => {
                return (self.probe_due, self.asked_at) = (true, Some(now));
            }
            Condition::Up => {
                self.condition = Condition::Suspect;
                self.probes = Backoff::new(now, probe_timeout, SLOWEST_PROBES);
                self.down_at = now + DOWN_AFTER.max(3 * probe_timeout);
            }
            Condition::Suspect if now >= self.down_at => self.condition = Condition::Down,
            Condition::Suspect | Condition::Down => {}
        }
        self.probe_due |= self.probes.fire(now);
    }
}
