//! Marks a path as slow or lossy from what it has carried in the last few seconds.

use std::collections::VecDeque;
use std::time::Duration;

use senic_ipc::comparison::Measured;
use senic_transport::Instant;
use serde::{Deserialize, Serialize};

/// A path's loss is the mean over this many ticks.
const LOSS_TICKS: usize = 10;
/// A mark needs this many ticks with loss among those, or this many slow ticks in a row.
const TICKS_TO_MARK: usize = 3;

/// How long a mark outlasts its cause.
const HOLD: Duration = Duration::from_secs(30);
/// How often the peer is told of a cause that lasts.
const RETELL_EVERY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(in crate::control) struct Marks {
    pub(in crate::control) slow: bool,
    pub(in crate::control) lossy: bool,
}

/// The recent history of one path.
#[derive(Default)]
pub(super) struct PathMarks {
    /// The share of bytes lost in each of the last ticks.
    losses: VecDeque<f64>,
    slow_ticks: usize,
    slow_until: Instant,
    lossy_until: Instant,
    /// What the peer has last been told, and when to tell it again.
    told: (Marks, Instant),
}

impl PathMarks {
    pub(super) fn get(&self, now: Instant) -> Marks {
        Marks { slow: now < self.slow_until, lossy: now < self.lossy_until }
    }

    /// Sets these marks, and clears none.
    pub(super) fn set(&mut self, now: Instant, Marks { slow, lossy }: Marks) {
        for (until, is_set) in [(&mut self.slow_until, slow), (&mut self.lossy_until, lossy)] {
            if is_set {
                *until = now + HOLD;
            }
        }
    }

    /// Forgets the last ticks, because the path is down. What it has lost then says nothing new.
    pub(super) fn on_down(&mut self) {
        (self.losses, self.slow_ticks) = Default::default();
    }

    /// Takes the share of bytes that were lost in a tick, and returns the mean of the last ticks. The
    /// first few alone count for less, since a flow that starts loses more.
    pub(super) fn add_loss(&mut self, loss: f64) -> f64 {
        self.losses.push_front(loss);
        self.losses.truncate(LOSS_TICKS);
        self.losses.iter().sum::<f64>() / self.losses.len().max(LOSS_TICKS / 2) as f64
    }

    /// Judges a tick. `path` and `all` have the tick's rates, and the losses from
    /// [`add_loss`](Self::add_loss). Returns the marks that the peer is to be told of now.
    pub(super) fn judge(
        &mut self,
        now: Instant,
        (path, all): (&Measured, &[Measured]),
        was_saturated: bool,
    ) -> Option<Marks> {
        let is_slow = was_saturated && path.faster_rate(all).is_some();
        self.slow_ticks = if is_slow { self.slow_ticks + 1 } else { 0 };
        let lossy_ticks = self.losses.iter().filter(|&&loss| loss > 0.0).count();
        let found = Marks {
            slow: self.slow_ticks >= TICKS_TO_MARK,
            lossy: lossy_ticks >= TICKS_TO_MARK && path.is_lossy(all),
        };
        self.set(now, found);
        let (told, retell_at) = self.told;
        let is_news = found.slow && !told.slow || found.lossy && !told.lossy;
        (is_news || found != Marks::default() && retell_at <= now).then(|| {
            self.told = (found, now + RETELL_EVERY);
            found
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a tick a second, each with a path's rate and loss beside a flawless path of 1,000 Mb/s.
    fn marks_after(ticks: &[(f64, f64)], was_saturated: bool) -> Marks {
        let (mut marks, mut now) = (PathMarks::default(), Instant(0));
        let measured = |net: u8, mbit_s, loss| {
            let (rail, address) = (net.to_string(), [10, 0, net, 2].into());
            Measured { rail, address, mbit_s, loss, link_mbit_s: None }
        };
        for &(rate, loss) in ticks {
            let all = [measured(0, 1000.0, 0.0), measured(1, rate, marks.add_loss(loss))];
            now = now + Duration::from_secs(1);
            marks.judge(now, (&all[1], &all), was_saturated);
        }
        marks.get(now)
    }

    #[test]
    fn a_mark_needs_three_bad_seconds_and_outlasts_them_by_thirty() {
        let (good, slow, lossy) = ((1000.0, 0.0), (100.0, 0.0), (1000.0, 0.3));
        assert_eq!(marks_after(&[slow, slow, good, slow, lossy, lossy], true), Marks::default());
        assert_eq!(marks_after(&[slow; 9], false), Marks::default());
        let then_good =
            |bad, seconds| marks_after(&[vec![bad; 3], vec![good; seconds]].concat(), true);
        assert_eq!(then_good(slow, 29), Marks { slow: true, lossy: false });
        assert_eq!(then_good(lossy, 29), Marks { slow: false, lossy: true });
        assert_eq!([then_good(slow, 30), then_good(lossy, 40)], [Marks::default(); 2]);
    }
}
