//! What `senicctl latency --json` prints. Fields may be added; none is renamed or removed.

use serde::{Deserialize, Serialize};

/// A histogram of round-trip times for each rail.
#[derive(Debug, Serialize, Deserialize)]
pub struct Latency {
    /// The version of this JSON format.
    pub version: u32,
    /// How many seconds the histograms cover, ending now.
    pub window_s: f64,
    pub rails: Vec<RailLatency>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RailLatency {
    pub rail: String,
    /// Pairs of a round-trip time, to two significant digits, and its number of samples. Sorted by
    /// rising time.
    pub rtt_ns: Vec<(u64, u64)>,
}

/// Returns the smallest time that `share` (0 to 1) of the samples do not exceed, or zero if there
/// are no samples. `times` is a histogram like [`RailLatency::rtt_ns`].
pub fn quantile(times: &[(u64, u64)], share: f64) -> u64 {
    let total: u64 = times.iter().map(|&(_, count)| count).sum();
    let mut left = (share * total as f64).ceil() as u64;
    let is_reached = |&&(_, count): &&(u64, u64)| {
        left = left.saturating_sub(count);
        left == 0
    };
    times.iter().find(is_reached).map_or(0, |&(time, _)| time)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_quantile_is_the_least_time_that_covers_its_share() {
        let at = |share| super::quantile(&[(10, 50), (20, 49), (30, 1)], share);
        assert_eq!([0.0, 0.5, 0.51, 0.99, 0.999, 1.0].map(at), [10, 10, 20, 20, 30, 30]);
        assert_eq!(super::quantile(&[], 0.5), 0);
    }
}
