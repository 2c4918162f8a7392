//! Statistics intervals: the rates, loss and bottleneck of a path between two readings of its
//! counters.

use std::time::Duration;

use senic_ipc::status::{Recent, Traffic};
use senic_transport::{Count, Counts, Instant, PathStats};

/// A path's counters at one time.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    at: Instant,
    counts: Counts,
    /// A channel to the path's peer was blocked by flow control: its reader had no room.
    lacks_credit: bool,
}

impl Reading {
    pub(super) fn of(at: Instant, stats: &PathStats) -> Self {
        Self { at, counts: stats.counts(), lacks_credit: stats.lacks_credit() }
    }
}

/// What happened on a path between a first and a last reading.
pub(super) struct Interval {
    /// The length of the interval. At least a millisecond, so that it can be divided by.
    seconds: f64,
    /// How much each counter grew.
    counts: Counts,
    /// Flow control blocked a channel in at least half of the readings.
    lacked_credit: bool,
}

impl Interval {
    /// The interval from the first of `earlier`, which has the oldest reading first, to `last`.
    pub(super) fn between(earlier: impl Iterator<Item = Reading> + Clone, last: Reading) -> Self {
        let readings = earlier.chain([last]);
        let first = readings.clone().next().unwrap_or(last);
        Self {
            seconds: (last.at - first.at).as_secs_f64().max(1e-3),
            counts: last.counts - first.counts,
            lacked_credit: 2 * readings.clone().filter(|reading| reading.lacks_credit).count()
                >= readings.count(),
        }
    }

    /// What limited the path's rate, as the status report names it. If data waited for more than
    /// half of the time, that is the `network` or the worker's `cpu`. Otherwise the path lacked
    /// data, because of the `receiver`'s flow control or the sending `application`.
    pub(super) fn limit(&self) -> &'static str {
        let [network, cpu] =
            [Count::NetworkNanos, Count::CpuNanos].map(|count| self.counts[count] as f64);
        match network + cpu > 0.5e9 * self.seconds {
            true if network >= cpu => "network",
            true => "cpu",
            false if self.lacked_credit => "receiver",
            false => "application",
        }
    }
}

/// The traffic report for one path or several together, from their summed `totals` and the recent
/// interval of each. Rates are in Mbit/s, rounded to three decimals.
pub(super) fn traffic(totals: Counts, intervals: &[Interval]) -> Traffic {
    let sum = intervals.iter().fold(Counts::default(), |sum, interval| sum + interval.counts);
    let rate = |count| {
        let rates = intervals
            .iter()
            .map(|interval| interval.counts[count] as f64 * 8e-6 / interval.seconds);
        (rates.fold(0.0, |sum, rate| sum + rate) * 1e3).round() / 1e3
    };
    let (lost, acked) = (sum[Count::LostBytes] as f64, sum[Count::AckedBytes] as f64);
    let rtt = sum[Count::RoundTripNanos].checked_div(sum[Count::RoundTrips]);
    Traffic {
        tx_bytes: totals[Count::SentBytes],
        rx_bytes: totals[Count::ReceivedBytes],
        lost_bytes: totals[Count::LostBytes],
        retransmits: totals[Count::Retransmits],
        recent: Recent {
            tx_mbit_s: rate(Count::AckedBytes),
            rx_mbit_s: rate(Count::ReceivedBytes),
            loss: lost / (lost + acked).max(1.0),
            rtt_us: rtt.map(Duration::from_nanos).map(microseconds),
        },
    }
}

/// The time in microseconds, rounded to a tenth.
pub(super) fn microseconds(time: Duration) -> f64 {
    (time.as_secs_f64() * 1e7).round() / 10.0
}
