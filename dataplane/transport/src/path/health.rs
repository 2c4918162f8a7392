//! Whether a path works, judged by its acknowledgements alone, since they prove both directions.
//!
//! Brief silence only makes a path suspect, because a descheduled peer looks just like a dead rail.
//! A suspect path sends no data, and keeps its congestion window and its packets in flight.

use std::time::Duration;

use crate::Instant;
use crate::metrics::HealthState;
use crate::time::Backoff;

/// A path that has been suspect for this long, and for three probe timeouts, is down. No scheduling
/// delay explains so long a silence.
const DOWN_AFTER: Duration = Duration::from_millis(250);

/// The first interval between probes on a new path, whose round-trip time is unknown.
const INITIAL_PROBE_INTERVAL: Duration = Duration::from_millis(10);

/// The longest interval between probes, and so about how long a repair goes unnoticed.
const MAX_PROBE_INTERVAL: Duration = Duration::from_millis(200);

/// After each probe of a path that has been up, the next waits for at most one part in this many of
/// the outage so far, or of [`DOWN_AFTER`] if that is longer, and for at least one probe timeout. So a
/// brief outage's end is noticed soon, and the probes of a long one stay rare.
const OUTAGE_DIVISOR: u32 = 16;

/// The state machine that moves a path between up, suspect and down, and says when to probe it.
pub(super) struct Health {
    pub(super) state: HealthState,
    /// A probe is to be sent at the path's next turn.
    pub(super) probe_due: bool,
    /// How long a path that is up may be idle before it is probed.
    pub(super) keepalive: Duration,
    /// When the last acknowledgement arrived, or else when the path was made.
    acked_at: Instant,
    /// When a keepalive probe came due that is still unanswered. The probe may not have been sent
    /// yet. `None` if no keepalive is outstanding.
    keepalive_pending_since: Option<Instant>,
    /// The timer for the next probe. It is used only while the path is suspect or down.
    probe_timer: Backoff,
    /// When the path will count as down. It is used only while the path is suspect.
    down_at: Instant,
    has_been_up: bool,
}

impl Health {
    /// A new path is down, and is probed at once.
    pub(super) fn new(now: Instant, keepalive: Duration) -> Self {
        Self {
            state: HealthState::Down,
            probe_due: false,
            keepalive,
            acked_at: now,
            keepalive_pending_since: None,
            probe_timer: Backoff::new(now, INITIAL_PROBE_INTERVAL, MAX_PROBE_INTERVAL),
            down_at: Instant::NEVER,
            has_been_up: false,
        }
    }

    #[inline]
    pub(super) fn on_ack(&mut self, now: Instant) {
        (self.state, self.acked_at, self.keepalive_pending_since) = (HealthState::Up, now, None);
        self.has_been_up = true;
    }

    /// Asks for a probe, unless an acknowledgement has arrived within the last `age`.
    pub(super) fn probe_if_stale(&mut self, now: Instant, age: Duration) {
        self.probe_due |= now > self.acked_at + age;
    }

    /// When to call [`on_timeout`](Self::on_timeout). `oldest_sent_at` is when the oldest packet in
    /// flight was sent, or `None` if nothing is in flight.
    #[inline]
    pub(super) fn deadline(
        &self,
        oldest_sent_at: Option<Instant>,
        probe_timeout: Duration,
    ) -> Instant {
        match (self.state, oldest_sent_at.or(self.keepalive_pending_since)) {
            (HealthState::Up, Some(oldest_sent_at)) => {
                oldest_sent_at.max(self.acked_at) + probe_timeout
            }
            (HealthState::Up, None) => self.acked_at + self.keepalive,
            (HealthState::Suspect, _) => self.probe_timer.at.min(self.down_at),
            (HealthState::Down, _) => self.probe_timer.at,
        }
    }

    /// Changes the state or asks for a probe, if the deadline has passed.
    pub(super) fn on_timeout(
        &mut self,
        now: Instant,
        oldest_sent_at: Option<Instant>,
        probe_timeout: Duration,
    ) {
        if now < self.deadline(oldest_sent_at, probe_timeout) {
            return;
        }
        match self.state {
            HealthState::Up if oldest_sent_at.or(self.keepalive_pending_since).is_none() => {
                return (self.probe_due, self.keepalive_pending_since) = (true, Some(now));
            }
            HealthState::Up => {
                self.state = HealthState::Suspect;
                self.probe_timer = Backoff::new(now, probe_timeout, MAX_PROBE_INTERVAL);
                self.down_at = now + DOWN_AFTER.max(3 * probe_timeout);
            }
            HealthState::Suspect if now >= self.down_at => self.state = HealthState::Down,
            HealthState::Suspect | HealthState::Down => {}
        }
        if self.probe_timer.fire(now) {
            self.probe_due = true;
            if self.has_been_up {
                let interval =
                    ((now - self.acked_at).max(DOWN_AFTER) / OUTAGE_DIVISOR).max(probe_timeout);
                self.probe_timer.at = self.probe_timer.at.min(now + interval);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_probes_of_a_path_that_is_down_thin_out_as_its_outage_lasts() {
        let (start, probe_timeout) = (Instant(0), Duration::from_millis(1));
        let (mut health, mut probed_at) = (Health::new(start, Duration::ZERO), Vec::new());
        health.on_ack(start);
        while probed_at.last() < Some(&Duration::from_secs(10)) {
            let now = health.deadline(Some(start), probe_timeout);
            health.on_timeout(now, Some(start), probe_timeout);
            probed_at.extend(std::mem::take(&mut health.probe_due).then(|| now - start));
        }
        for pair in probed_at.windows(2).filter(|pair| pair[0] > DOWN_AFTER / OUTAGE_DIVISOR) {
            let expected = (pair[0].max(DOWN_AFTER) / OUTAGE_DIVISOR).min(MAX_PROBE_INTERVAL);
            assert_eq!(pair[1] - pair[0], expected);
        }
    }
}
