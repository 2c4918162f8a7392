//! What a path's counters say of the time between two readings.

use std::time::Duration;

use senic_ipc::status::{Recent, Traffic};
use senic_transport::{Count, Counts, Instant, PathStats};

#[derive(Clone, Copy)]
pub(super) struct Reading {
    at: Instant,
    counts: Counts,
    lacks_credit: bool,
}

impl Reading {
    pub(super) fn of(at: Instant, stats: &PathStats) -> Self {
        Self { at, counts: stats.counts(), lacks_credit: stats.lacks_credit() }
    }
}

pub(super) struct Interval {
    seconds: f64,
    counts: Counts,
    /// In most of the readings.
    lacked_credit: bool,
}

impl Interval {
    /// `earlier` has the oldest first.
    pub(super) fn between(earlier: impl Iterator<Item = Reading> + Clone, last: Reading) -> Self {
        let all = earlier.chain([last]);
        let first = all.clone().next().unwrap_or(last);
        Self {
            seconds: (last.at - first.at).as_secs_f64().max(1e-3),
            counts: last.counts - first.counts,
            lacked_credit: 2 * all.clone().filter(|one| one.lacks_credit).count() >= all.count(),
        }
    }

    /// If data waited for most of the time, what for; and otherwise why there was none.
    pub(super) fn limit(&self) -> &'static str {
        let [network, cpu] = [Count::NetworkNanos, Count::CpuNanos].map(|one| self.counts[one]);
        match (network + cpu) as f64 > 0.5e9 * self.seconds {
            true if network >= cpu => "network",
            true => "cpu",
            false if self.lacked_credit => "receiver",
            false => "application",
        }
    }
}

/// Of some paths together.
pub(super) fn traffic(totals: Counts, intervals: &[Interval]) -> Traffic {
    let sum = intervals.iter().fold(Counts::default(), |sum, interval| sum + interval.counts);
    let rate = |count| {
        let each = intervals
            .iter()
            .map(|interval| interval.counts[count] as f64 * 8e-6 / interval.seconds);
        (each.fold(0.0, |sum, rate| sum + rate) * 1e3).round() / 1e3
    };
    let (lost, acked) = (sum[Count::LostBytes], sum[Count::AckedBytes]);
    let rtt = sum[Count::RoundTripNanos].checked_div(sum[Count::RoundTrips]);
    Traffic {
        tx_bytes: totals[Count::SentBytes],
        rx_bytes: totals[Count::ReceivedBytes],
        lost_bytes: totals[Count::LostBytes],
        retransmits: totals[Count::Retransmits],
        recent: Recent {
            tx_mbit_s: rate(Count::AckedBytes),
            rx_mbit_s: rate(Count::ReceivedBytes),
            loss: lost as f64 / (lost + acked).max(1) as f64,
            rtt_us: rtt.map(Duration::from_nanos).map(microseconds),
        },
    }
}

/// The time in microseconds, rounded to a tenth.
pub(super) fn microseconds(time: Duration) -> f64 {
    (time.as_secs_f64() * 1e7).round() / 10.0
}
