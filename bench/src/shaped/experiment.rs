//! The experiments on a running bulk stream: the fault or extra load that each applies, and what it
//! measures.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use senic::Class;

use super::flow::{Bulk, goodputs, goodputs_during, ping};
use super::stack::{RunningStack, Stack};
use crate::ping::Pings;

/// A stream has recovered when it reaches this share of its earlier goodput in one sample.
const RECOVERED_SHARE: f64 = 0.8;
/// The time over which one sample of goodput is taken.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

/// A stream that has not recovered in this time is reported with this as its recovery time.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(5);

/// How long a rail is cut: long enough for senic to find the rail down, and for MPTCP's longest
/// stalls.
const OUTAGE: Duration = Duration::from_millis(800);

/// What happens while the bulk stream runs.
#[derive(Clone, Copy)]
pub(super) enum Experiment {
    /// The stream runs alone, and the first two rails lose these shares of their packets in both
    /// directions.
    Bulk([f64; 2]),
    /// The second rail drops everything for a while.
    Cut,
    /// All rails start to drop frames of over 1,400 bytes, and send no ICMP error.
    BlackHole,
    /// A 64-byte ping-pong runs beside the stream.
    Ping,
    /// A second bulk stream, on this kernel stack, competes with the stream.
    Competitor(Stack),
    /// The stream is one of this many TCP connections, and `ping` takes the same way.
    Flows(usize),
    /// Every other node also sends a stream to node 1.
    Incast,
    /// `ping` on the bare rail measures the queue that the stream keeps in the switch.
    Queue,
}

impl Experiment {
    pub(super) fn metrics(self) -> &'static [&'static str] {
        match self {
            Self::Bulk(_) => &["gbit_s"],
            Self::Cut => &["stall_ms", "recovery_ms"],
            Self::BlackHole => &["recovery_ms"],
            Self::Ping => &["rtt_p50_us", "rtt_p99_us", "gbit_s"],
            Self::Competitor(_) => &["gbit_s", "rival_gbit_s"],
            Self::Flows(_) => &["gbit_s", "stall_ms", "pings_lost_percent", "rtt_p50_us"],
            Self::Incast => &["gbit_s", "dropped_percent", "jain_index"],
            Self::Queue => &["gbit_s", "rtt_p50_us"],
        }
    }

    /// Starts the bulk stream, lets it warm up, and runs the experiment. Returns a value for each
    /// metric.
    pub(super) fn run(self, running: &RunningStack, time: Duration) -> Result<Vec<f64>> {
        let bulk = Bulk::start(running.connect(running.stack, Class::Bulk)?, running.cores);
        sleep(time / 2);
        let values = self.observe(running, &bulk, time);
        bulk.stop().and(values)
    }

    fn observe(self, running: &RunningStack, bulk: &Bulk, time: Duration) -> Result<Vec<f64>> {
        let (switch, rails) = (running.lab.switch()?, running.lab.nodes[0].addresses.len());
        Ok(match self {
            Self::Bulk(loss) => {
                for (rail, share) in loss.into_iter().enumerate().filter(|&(_, share)| share > 0.0)
                {
                    switch.set_loss(rail, share)?;
                }
                goodputs(&[bulk], time)
            }
            Self::Cut => {
                let before = goodputs(&[bulk], 2 * SAMPLE_INTERVAL)[0];
                bulk.take_stall();
                switch.set_loss(1, 1.0)?;
                sleep(OUTAGE);
                let repair = Instant::now();
                switch.set_loss(1, 0.0)?;
                let recovery = recovery(bulk, before, repair);
                vec![bulk.take_stall().as_secs_f64() * 1e3, recovery]
            }
            Self::BlackHole => {
                let (before, start) = (goodputs(&[bulk], 2 * SAMPLE_INTERVAL)[0], Instant::now());
                (0..rails)
                    .try_for_each(|rail| switch.filter(rail, 0..2, "meta length > 1400 drop"))?;
                vec![recovery(bulk, before, start)]
            }
            Self::Ping => {
                let ends = running.connect(running.stack, Class::Latency)?;
                let (goodput, times) =
                    goodputs_during(&[bulk], || ping(ends, running.cores, 2 * time));
                let times = times?;
                let [p50, p99] =
                    [50, 99].map(|percent| times[times.len() * percent / 100].as_secs_f64() * 1e6);
                vec![p50, p99, goodput[0]]
            }
            Self::Competitor(stack) => {
                // With a full queue the shaper's timers take nearly a whole core, and starve any
                // flow that runs on that core. So the competing stream shares the other core with
                // senic's workers.
                switch.set_core(0, Some(running.cores[0]))?;
                let competitor =
                    Bulk::start(running.connect(stack, Class::Bulk)?, [running.cores[1]; 2]);
                sleep(time);
                let rates = goodputs(&[bulk, &competitor], 2 * time);
                switch.set_core(0, None)?;
                competitor.stop().map(|()| rates)?
            }
            Self::Flows(count) => with_streams(running, bulk, vec![0; count - 1], time, |flows| {
                flows.iter().for_each(|flow| _ = flow.take_stall());
                let (rates, pings) = goodputs_during(flows, || pings(running, running.stack, time));
                let stall = flows.iter().map(|flow| flow.take_stall()).max().unwrap_or_default();
                let Pings { median_us, lost_percent } = pings?;
                Ok(vec![rates.iter().sum(), stall.as_secs_f64() * 1e3, lost_percent, median_us])
            })?,
            Self::Incast => {
                with_streams(running, bulk, 2..running.lab.nodes.len(), time, |flows| {
                    let before = switch.forwarded_and_dropped(1, 0)?;
                    let rates = goodputs(flows, 2 * time);
                    let after = switch.forwarded_and_dropped(1, 0)?;
                    let [forwarded, dropped] =
                        [0, 1].map(|index| (after[index] - before[index]) as f64);
                    let (sum, squares): (f64, f64) =
                        (rates.iter().sum(), rates.iter().map(|rate| rate * rate).sum());
                    let jain_index = sum * sum / squares / rates.len() as f64;
                    Ok(vec![sum, 100.0 * dropped / (forwarded + dropped), jain_index])
                })?
            }
            Self::Queue => {
                let (rates, pings) = goodputs_during(&[bulk], || pings(running, Stack::Tcp, time));
                vec![rates[0], pings?.median_us]
            }
        })
    }
}

/// Starts a stream from each of `senders` beside `first`, lets them run for `time`, and then calls
/// `measure` with all the streams.
fn with_streams(
    running: &RunningStack,
    first: &Bulk,
    senders: impl IntoIterator<Item = usize>,
    time: Duration,
    measure: impl FnOnce(&[&Bulk]) -> Result<Vec<f64>>,
) -> Result<Vec<f64>> {
    let connect = |node| running.connect_from(node, running.stack, Class::Bulk);
    let ends = senders.into_iter().map(connect).collect::<Result<Vec<_>>>()?;
    let others = Vec::from_iter(ends.into_iter().map(|ends| Bulk::start(ends, running.cores)));
    sleep(time);
    let values = measure(&Vec::from_iter(others.iter().chain([first])));
    others.into_iter().map(Bulk::stop).fold(values, |values, stopped| stopped.and(values))
}

/// Pings node 1 from node 0, at the address that `stack` uses.
fn pings(running: &RunningStack, stack: Stack, time: Duration) -> Result<Pings> {
    let lab = running.lab;
    Pings::send(lab.nodes[0].namespace()?, running.cores[0], stack.server_address(lab), time)
}

/// Returns the milliseconds from `since` to the end of the first sample in which the stream has
/// recovered. `before` is the stream's earlier goodput, in Gb/s.
fn recovery(bulk: &Bulk, before: f64, since: Instant) -> f64 {
    while goodputs(&[bulk], SAMPLE_INTERVAL)[0] < RECOVERED_SHARE * before
        && since.elapsed() < RECOVERY_TIMEOUT
    {}
    since.elapsed().min(RECOVERY_TIMEOUT).as_secs_f64() * 1e3
}
