//! The workloads: what the two nodes' applications do, which is the same on every system. Each
//! received byte is checked.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use senic_lab::Pattern;
use serde::{Deserialize, Serialize};

use crate::trial::{Rates, Side};

/// The quantiles of the round-trip time that are reported.
pub(crate) const QUANTILES: [f64; 5] = [0.5, 0.9, 0.99, 0.999, 0.9999];
/// The metric name for each of [`QUANTILES`].
pub(crate) const QUANTILE_METRICS: [&str; 5] =
    ["rtt_p50_us", "rtt_p90_us", "rtt_p99_us", "rtt_p999_us", "rtt_p9999_us"];

/// CPU seconds of both nodes for each gigabyte delivered.
pub(crate) const CPU_METRIC: &str = "cpu_s_gb";

/// One end of a connection.
pub(crate) trait Connection {
    /// Makes one write, as an application would. The call may wait for buffer space.
    fn send(&mut self, bytes: &[u8]) -> Result<()>;

    /// Flushes what was sent, waits for bytes, and passes some to `take`, each piece with its
    /// offset in the stream. Once the trial has stopped, the call fails or returns without bytes.
    fn receive(&mut self, take: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()>;
}

/// The traffic of a trial, which node 0 starts.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Workload {
    /// A ping-pong with messages of this many bytes.
    Latency(usize),
    /// A one-way stream of large writes.
    Bulk,
    /// A one-way stream of messages of this many bytes, with one write for each.
    Rate(usize),
}

impl Workload {
    pub(crate) fn metrics(self) -> &'static [&'static str] {
        match self {
            Self::Latency(_) => &QUANTILE_METRICS,
            Self::Bulk => &["gbit_s", CPU_METRIC],
            Self::Rate(_) => &["messages_s", CPU_METRIC],
        }
    }

    /// Reduces a trial's metric values to one number, for which higher is better.
    pub(crate) fn score(self, values: &[f64]) -> f64 {
        if matches!(self, Self::Latency(_)) { -values[0] } else { values[0] }
    }

    /// Returns a value for each of the workload's metrics. `returned` is the result of node 0's
    /// [`Self::run`].
    pub(crate) fn metric_values(self, returned: Vec<f64>, rates: Rates) -> Result<Vec<f64>> {
        let cost = rates.cpu_seconds / rates.bytes.max(1.0) * 1e9;
        let values = match self {
            Self::Latency(_) => returned,
            Self::Bulk => vec![rates.bytes * 8e-9, cost],
            Self::Rate(size) => vec![rates.bytes / size as f64, cost],
        };
        ensure!(values.len() == self.metrics().len(), "no round trip was completed");
        Ok(values)
    }

    /// Runs one node's side until the trial stops. Node 0 of a ping-pong returns the round-trip
    /// quantiles in microseconds, and every other side returns no values.
    pub(crate) fn run(self, side: &Side, connection: &mut impl Connection) -> Result<Vec<f64>> {
        match (self, side.node) {
            (Self::Latency(size), 0) => return ping(side, connection, size),
            (Self::Latency(size), _) => pong(side, connection, size)?,
            (Self::Bulk, 0) => send_until_stopped(side, connection, Pattern::LONGEST)?,
            (Self::Rate(size), 0) => send_until_stopped(side, connection, size)?,
            (Self::Bulk | Self::Rate(_), _) => receive_until_stopped(side, connection)?,
        }
        Ok(Vec::new())
    }
}

fn send_until_stopped(side: &Side, connection: &mut impl Connection, size: usize) -> Result<()> {
    let mut offsets = (0..).step_by(size).take_while(|_| !side.is_stopped());
    offsets.try_for_each(|offset| connection.send(Pattern::piece(offset, size)))
}

fn receive_until_stopped(side: &Side, connection: &mut impl Connection) -> Result<()> {
    let mut total = 0;
    while !side.is_stopped() {
        total += receive(connection)?;
        side.shared.goodput.0.store(total, Relaxed);
    }
    Ok(())
}

/// Receives and checks some bytes, and returns how many.
#[inline]
fn receive(connection: &mut impl Connection) -> Result<u64> {
    let mut count = 0;
    connection.receive(|offset, bytes| {
        count += bytes.len() as u64;
        Ok(Pattern::check(offset, bytes)?)
    })?;
    Ok(count)
}

/// Receives one message of `size` bytes. Returns false if the trial has stopped.
fn receive_message(side: &Side, connection: &mut impl Connection, size: usize) -> Result<bool> {
    let mut count = 0;
    while count < size as u64 && !side.is_stopped() {
        count += receive(connection)?;
    }
    Ok(!side.is_stopped())
}

fn ping(side: &Side, connection: &mut impl Connection, size: usize) -> Result<Vec<f64>> {
    let mut nanoseconds = Histogram::<u64>::new_with_max(60_000_000_000, 3)?;
    for offset in (0..).step_by(size) {
        let start = Instant::now();
        let sent = connection.send(Pattern::piece(offset, size));
        let answered = sent.and_then(|()| receive_message(side, connection, size));
        // The pings go on until the trial stops, because another host may still be measuring.
        let is_finished = side.shared.finished.load(Relaxed);
        if !answered.or_else(|error| is_finished.then_some(false).ok_or(error))? {
            break;
        }
        if side.shared.measuring.load(Relaxed) && !is_finished {
            nanoseconds.saturating_record(start.elapsed().as_nanos() as u64);
        }
    }
    let quantiles = QUANTILES.map(|quantile| nanoseconds.value_at_quantile(quantile) as f64 / 1e3);
    Ok(if nanoseconds.is_empty() { Vec::new() } else { quantiles.into() })
}

fn pong(side: &Side, connection: &mut impl Connection, size: usize) -> Result<()> {
    let mut offset = 0;
    while receive_message(side, connection, size)? {
        connection.send(Pattern::piece(offset, size))?;
        offset += size as u64;
        side.shared.goodput.0.store(offset, Relaxed);
    }
    Ok(())
}
