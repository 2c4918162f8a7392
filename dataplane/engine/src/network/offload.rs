//! Finds out whether a `udp` rail's segmentation offload loses packets. This module has no I/O.
//!
//! When half of the segmented bytes are lost, the offload is switched off for a short test. If two
//! tests in a row end the loss, the offload stays off. One test would not do, since the network may
//! have recovered just then.

use std::time::Duration;

use senic_transport::Instant;

/// The fewest bytes on which a measurement of the loss rate is based.
const MIN_SAMPLE_BYTES: u64 = 32 << 10;

/// After the offload is switched on or off, how long to wait for earlier packets to be acknowledged
/// or declared lost.
const SETTLE_TIME: Duration = Duration::from_millis(100);

/// How often the counters are read while the offload is on.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How often the counters are read during a test.
const TEST_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// A test blames the offload if the loss rate without it is at least this many times smaller.
const MIN_LOSS_RATIO: f64 = 4.0;

/// The pause after a test that found the network to blame.
const RETEST_AFTER: Duration = Duration::from_secs(5);

/// A rail's byte counters since the start.
#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub(super) acked: u64,
    pub(super) lost: u64,
    /// The bytes that were sent with the offload.
    pub(super) segmented: u64,
}

/// The state machine that decides whether one rail uses segmentation offload.
#[derive(Default)]
pub(super) struct OffloadCheck {
    phase: Phase,
    /// The totals when the current measurement began. `None` during the pause after a switch.
    start: Option<Totals>,
    /// The last test ended the loss.
    last_test_helped: bool,
    /// When to call [`update`](Self::update) next.
    pub(super) due: Instant,
}

/// Whether the offload is in use.
#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    /// The offload is on, and the loss rate is being watched.
    #[default]
    On,
    /// The offload is off for a test. The value is the share of bytes that were lost just before.
    Testing(f64),
    /// The offload is off for good.
    Off,
}

impl OffloadCheck {
    /// Whether the rail is to use the offload now.
    pub(super) fn is_enabled(&self) -> bool {
        self.phase == Phase::On
    }

    /// Whether the offload has been found to lose packets.
    pub(super) fn has_failed(&self) -> bool {
        self.phase == Phase::Off
    }

    /// Takes the rail's current totals, and moves to the next phase if the measurement is complete.
    pub(super) fn update(&mut self, now: Instant, totals: Totals) {
        let start = *self.start.get_or_insert(totals);
        let [acked, lost, segmented] = [
            totals.acked.saturating_sub(start.acked),
            totals.lost.saturating_sub(start.lost),
            totals.segmented.saturating_sub(start.segmented),
        ];
        let loss = lost as f64 / (acked + lost).max(1) as f64;
        let (phase, pause) = match self.phase {
            Phase::Off => return,
            Phase::On if segmented < MIN_SAMPLE_BYTES => return self.due = now + CHECK_INTERVAL,
            Phase::On if 2 * lost >= segmented => (Phase::Testing(loss), SETTLE_TIME),
            Phase::On => {
                (self.start, self.last_test_helped) = (Some(totals), false);
                return self.due = now + CHECK_INTERVAL;
            }
            Phase::Testing(_) if acked + lost < MIN_SAMPLE_BYTES => {
                return self.due = now + TEST_CHECK_INTERVAL;
            }
            Phase::Testing(before) => {
                let helps = MIN_LOSS_RATIO * loss <= before;
                match (std::mem::replace(&mut self.last_test_helped, helps), helps) {
                    (true, true) => (Phase::Off, Duration::MAX),
                    (false, true) => (Phase::On, SETTLE_TIME),
                    (_, false) => (Phase::On, RETEST_AFTER),
                }
            }
        };
        (self.phase, self.start, self.due) = (phase, None, now + pause);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Simulates a minute at 10 MB/s, and returns the millisecond at which the offload is turned
    /// off for good. `loss` gives the percentage that is lost, from the time in milliseconds and
    /// whether the offload is on.
    fn turned_off_at(loss: impl Fn(u64, bool) -> u64) -> Option<u64> {
        let (mut check, mut totals) = (OffloadCheck::default(), Totals::default());
        (0..60_000).find(|&millisecond| {
            let lost = 100 * loss(millisecond, check.is_enabled());
            totals.lost += lost;
            totals.acked += 10_000 - lost;
            totals.segmented += 10_000 * u64::from(check.is_enabled());
            let now = Instant(0) + Duration::from_millis(millisecond);
            if now >= check.due {
                check.update(now, totals);
            }
            check.has_failed()
        })
    }

    #[test]
    fn an_offload_that_loses_packets_is_off_within_two_seconds() {
        for network_loss in [0, 10] {
            let at = turned_off_at(|_, segmented| if segmented { 99 } else { network_loss });
            assert!(at.is_some_and(|at| at < 2000), "{at:?}");
        }
    }

    #[test]
    fn the_networks_loss_leaves_the_offload_on_whenever_it_ends() {
        assert_eq!(turned_off_at(|_, _| 70), None);
        for end in (0..3000).step_by(10) {
            assert_eq!(turned_off_at(|now, _| if now < end { 90 } else { 0 }), None, "{end}");
        }
    }
}
