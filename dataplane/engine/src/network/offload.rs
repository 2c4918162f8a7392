//! Finds out whether a `udp` rail's segmentation offload loses packets. It has no I/O.
//!
//! When half of the segmented bytes are lost, the rail goes without the offload for a moment. If
//! that ends the loss twice in a row, the offload stays off. Once would not do, since the network
//! may have recovered just then.

use std::time::Duration;

use senic_transport::Instant;

/// Bytes whose outcome a measurement rests on, at least.
const SAMPLE: u64 = 32 << 10;

/// After a switch, how long the outcomes of earlier packets take to come in.
const SETTLE: Duration = Duration::from_millis(100);

/// How often to look while nothing is amiss, and during a trial.
const IDLE_LOOK: Duration = Duration::from_millis(500);
const TRIAL_LOOK: Duration = Duration::from_millis(100);

/// The loss without the offload must be this many times smaller.
const GAIN: f64 = 4.0;

/// The pause after a trial that found the network to blame.
const REST: Duration = Duration::from_secs(5);

/// A rail's bytes so far.
#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub(super) acked: u64,
    pub(super) lost: u64,
    /// Those that were sent with the offload.
    pub(super) segmented: u64,
}

#[derive(Default)]
pub(super) struct OffloadCheck {
    phase: Phase,
    /// The totals when the measurement began; none while the rail settles.
    start: Option<Totals>,
    /// The last trial ended the loss.
    has_helped: bool,
    pub(super) due: Instant,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    On,
    /// With the share of bytes that were lost just before.
    Trial(f64),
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

    pub(super) fn look(&mut self, now: Instant, totals: Totals) {
        let start = *self.start.get_or_insert(totals);
        let [acked, lost, segmented] = [
            totals.acked.saturating_sub(start.acked),
            totals.lost.saturating_sub(start.lost),
            totals.segmented.saturating_sub(start.segmented),
        ];
        let loss = lost as f64 / (acked + lost).max(1) as f64;
        let (phase, pause) = match self.phase {
            Phase::Off => return,
            Phase::On if segmented < SAMPLE => return self.due = now + IDLE_LOOK,
            Phase::On if 2 * lost >= segmented => (Phase::Trial(loss), SETTLE),
            Phase::On => {
                (self.start, self.has_helped) = (Some(totals), false);
                return self.due = now + IDLE_LOOK;
            }
            Phase::Trial(_) if acked + lost < SAMPLE => return self.due = now + TRIAL_LOOK,
            Phase::Trial(before) => {
                let helps = GAIN * loss <= before;
                match (std::mem::replace(&mut self.has_helped, helps), helps) {
                    (true, true) => (Phase::Off, Duration::MAX),
                    (false, true) => (Phase::On, SETTLE),
                    (_, false) => (Phase::On, REST),
                }
            }
        };
        (self.phase, self.start, self.due) = (phase, None, now + pause);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When the offload is turned off for good, in a minute of 10 MB/s. `loss` gives the percentage
    /// that is lost at a time in milliseconds, with the offload or without.
    fn turned_off_at(loss: impl Fn(u64, bool) -> u64) -> Option<u64> {
        let (mut check, mut totals) = (OffloadCheck::default(), Totals::default());
        (0..60_000).find(|&millisecond| {
            let lost = 100 * loss(millisecond, check.is_enabled());
            totals.lost += lost;
            totals.acked += 10_000 - lost;
            totals.segmented += 10_000 * u64::from(check.is_enabled());
            let now = Instant(0) + Duration::from_millis(millisecond);
            if now >= check.due {
                check.look(now, totals);
            }
            check.has_failed()
        })
    }

    #[test]
    fn an_offload_that_loses_packets_is_off_within_two_seconds() {
        for floor in [0, 10] {
            let at = turned_off_at(|_, segmented| if segmented { 99 } else { floor });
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
