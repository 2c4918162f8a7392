//! `senicctl latency`: shows each rail's recent round-trip times.

use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use hdrhistogram::Histogram;
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};
use senic::Client;
use senic_ipc::control::Request;
use senic_ipc::latency::{Latency, RailLatency, quantile};

use crate::daemon::{self, Format};
use crate::table;
use crate::units::{count, or_unknown, percent, time};

/// The width of a histogram bar that holds all the samples.
const FULL_BAR_COLUMNS: f64 = 50.0;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Count only the paths to this peer
    peer: Option<String>,
    /// Print HdrHistogram's log format, in nanoseconds and with a tag for each rail
    #[arg(long, conflicts_with = "json")]
    hdr_log: bool,
    #[command(flatten)]
    format: Format,
}

pub(crate) fn run(
    client: &Client,
    Arguments { peer, hdr_log, format }: &Arguments,
) -> anyhow::Result<()> {
    let request = Request::Latency { peer: peer.clone() };
    if *hdr_log {
        return export(&mut io::stdout().lock(), &daemon::fetch(client, &request)?);
    }
    daemon::print(client, &request, format, show)
}

fn show(out: &mut dyn Write, Latency { window_s, rails, .. }: &Latency) -> io::Result<()> {
    writeln!(out, "round trips in the last {window_s:.0} s\n")?;
    let row = |RailLatency { rail, rtt_ns }: &RailLatency| {
        let at = |share| or_unknown(rtt_ns.first().map(|_| quantile(rtt_ns, share)), nanoseconds);
        [
            rail.clone(),
            count(samples(rtt_ns)),
            at(0.0),
            at(0.5),
            at(0.9),
            at(0.99),
            at(0.999),
            at(1.0),
        ]
    };
    let titles = ["rail", "samples", "min", "p50", "p90", "p99", "p99.9", "max"];
    table::write(out, titles, 1, rails.iter().map(row))?;
    rails.iter().try_for_each(|rail| histogram(out, rail))
}

fn nanoseconds(nanos: u64) -> String {
    time(nanos as f64 / 1e3)
}

/// Counts the samples in a list of (time, count) pairs.
fn samples(times: &[(u64, u64)]) -> u64 {
    times.iter().map(|&(_, count)| count).sum()
}

/// Prints one rail's histogram. The buckets' upper bounds are 1, 2 and 5 times the powers of ten,
/// from the first bucket that has samples to the last.
fn histogram(out: &mut dyn Write, RailLatency { rail, rtt_ns }: &RailLatency) -> io::Result<()> {
    let (mut rest, total) = (&rtt_ns[..], samples(rtt_ns));
    if total > 0 {
        writeln!(out, "\n{rail}")?;
    }
    for bound in (3..12).flat_map(|power| [1, 2, 5].map(|step| step * 10_u64.pow(power))) {
        let (within, beyond) = rest.split_at(rest.partition_point(|&(time, _)| time <= bound));
        if !rest.is_empty() && beyond.len() < rtt_ns.len() {
            let share = samples(within) as f64 / total as f64;
            let bar = "█".repeat((share * FULL_BAR_COLUMNS).ceil() as usize);
            let line = format!(
                "  ≤ {:>6} {:>6} {:>6} {bar}",
                nanoseconds(bound),
                count(samples(within)),
                percent(share)
            );
            writeln!(out, "{}", line.trim_end())?;
        }
        rest = beyond;
    }
    Ok(())
}

/// Writes an HdrHistogram interval log, with one histogram for each rail.
fn export(out: &mut impl Write, Latency { window_s, rails, .. }: &Latency) -> anyhow::Result<()> {
    let (window, mut serializer) =
        (Duration::try_from_secs_f64(*window_s)?, V2DeflateSerializer::new());
    let start = SystemTime::now().checked_sub(window).unwrap_or(SystemTime::UNIX_EPOCH);
    let mut log = IntervalLogWriterBuilder::new()
        .add_comment("senic's round-trip times, in nanoseconds")
        .with_start_time(start)
        .with_base_time(start)
        .with_max_value_divisor(1e6)
        .begin_log_with(out, &mut serializer)?;
    for RailLatency { rail, rtt_ns } in rails {
        let mut histogram = Histogram::<u64>::new(2)?;
        rtt_ns.iter().try_for_each(|&(time, count)| histogram.record_n(time, count))?;
        let tag = rail.replace([',', ' '], "_");
        log.write_histogram(&histogram, Duration::ZERO, window, Tag::new(&tag))?;
    }
    Ok(())
}
