//! Judges whether a path is slow or lossy, by comparing it with the other paths to the same peer.
//! Congestion and a busy host affect all of those alike, and a bad port or cable affects one.

use std::net::IpAddr;

/// A path is slow if another carries this many times as much.
pub const SLOW_RATIO: f64 = 4.0;

/// A path that loses this share of its bytes is lossy whatever the others lose. Congestion alone has
/// caused up to 12%, with shallow queues on a host that lacked CPU.
const HEAVY_LOSS: f64 = 0.15;
/// A path is also lossy if it loses this share more than [`LOSS_RATIO`] times what another loses.
const LIGHT_LOSS: f64 = 0.02;
const LOSS_RATIO: f64 = 4.0;

/// What a path has carried, in the same time as the others that it is compared with.
pub struct Measured {
    pub rail: String,
    pub address: IpAddr,
    pub mbit_s: f64,
    /// The share of the bytes that were lost, from 0 to 1.
    pub loss: f64,
    pub link_mbit_s: Option<u32>,
}

impl Measured {
    /// The rate of a path among `all` that is far faster, unless their links' speeds explain that.
    pub fn faster_rate(&self, all: &[Self]) -> Option<f64> {
        let expected_share = |other: &Self| match self.link_mbit_s.zip(other.link_mbit_s) {
            Some((own, others)) if own < others => f64::from(own) / f64::from(others),
            _ => 1.0,
        };
        let own = self.nic_rate(all);
        let faster = self.others(all).map(|other| (other.nic_rate(all), expected_share(other)));
        faster.filter(|(rate, share)| rate * share > SLOW_RATIO * own).map(|(rate, _)| rate).next()
    }

    pub fn is_lossy(&self, all: &[Self]) -> bool {
        // A path that carries far less may be spared by congestion that this one meets.
        let mut others = self.others(all).filter(|other| SLOW_RATIO * other.mbit_s >= self.mbit_s);
        self.loss >= HEAVY_LOSS
            || others.any(|other| self.loss >= LIGHT_LOSS + LOSS_RATIO * other.loss)
    }

    fn others<'a>(&self, all: &'a [Self]) -> impl Iterator<Item = &'a Self> {
        all.iter().filter(|other| (&other.rail, other.address) != (&self.rail, self.address))
    }

    /// What the busier of the path's two NICs carries, since several paths may share one.
    fn nic_rate(&self, all: &[Self]) -> f64 {
        let sum = |shares_nic: &dyn Fn(&&Self) -> bool| {
            all.iter().filter(shares_nic).map(|path| path.mbit_s).sum::<f64>()
        };
        sum(&|path| path.rail == self.rail).max(sum(&|path| path.address == self.address))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(nics: [u8; 2], mbit_s: f64, loss: f64, link_mbit_s: u32) -> Measured {
        let (rail, address) = (format!("r{}", nics[0]), [10, 0, nics[1], 2].into());
        Measured { rail, address, mbit_s, loss, link_mbit_s: Some(link_mbit_s) }
    }

    #[test]
    fn neither_a_slower_link_nor_a_shared_nic_makes_a_path_slow() {
        let is_second_slow = |all: &[Measured]| all[1].faster_rate(all).is_some();
        let fast = || path([0, 0], 9000.0, 0.0, 10_000);
        assert!(is_second_slow(&[fast(), path([1, 1], 900.0, 0.0, 10_000)]));
        assert!(!is_second_slow(&[fast(), path([1, 1], 900.0, 0.0, 1000)]));
        let shared = (1..8).map(|remote| path([1, remote], 1300.0, 0.0, 10_000));
        assert!(!is_second_slow(&Vec::from_iter([fast()].into_iter().chain(shared))));
    }

    #[test]
    fn light_loss_on_all_paths_alike_is_taken_for_congestion() {
        let lossy = |losses: [f64; 2]| {
            let all = [0, 1].map(|nic| path([nic; 2], 100.0, losses[usize::from(nic)], 1000));
            all.each_ref().map(|path| path.is_lossy(&all))
        };
        assert_eq!(lossy([0.03, 0.04]), [false, false]);
        assert_eq!(lossy([0.0, 0.04]), [false, true]);
        assert_eq!(lossy([0.3, 0.3]), [true, true]);
        let beside_a_slow_one = [path([0; 2], 200.0, 0.04, 1000), path([1; 2], 20.0, 0.0, 1000)];
        assert!(!beside_a_slow_one[0].is_lossy(&beside_a_slow_one));
    }
}
