//! What the two applications do, the same on every system. Each received byte is checked.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use senic_lab::Pattern;
use serde::{Deserialize, Serialize};

use crate::trial::{Rates, Side};

/// Of round trips, each with its metric.
pub(crate) const QUANTILES: [f64; 5] = [0.5, 0.9, 0.99, 0.999, 0.9999];
pub(crate) const QUANTILE_METRICS: [&str; 5] =
    ["rtt_p50_us", "rtt_p90_us", "rtt_p99_us", "rtt_p999_us", "rtt_p9999_us"];

/// CPU seconds of both nodes for each gigabyte delivered.
pub(crate) const CPU_METRIC: &str = "cpu_s_gb";

/// One end of a connection.
pub(crate) trait Pipe {
    /// One write, as an application would make it. It may wait for room.
    fn send(&mut self, bytes: &[u8]) -> Result<()>;

    /// Waits for bytes, and gives `take` some, each piece with its offset in the stream. What was
    /// sent leaves first. It returns with nothing or fails when the trial has stopped.
    fn receive(&mut self, take: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()>;
}

/// The numbers are bytes in a message.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Workload {
    Latency(usize),
    Bulk,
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

    /// More is better.
    pub(crate) fn merit(self, figures: &[f64]) -> f64 {
        if matches!(self, Self::Latency(_)) { -figures[0] } else { figures[0] }
    }

    /// `returned` is what node 0 has.
    pub(crate) fn figures(self, returned: Vec<f64>, rates: Rates) -> Result<Vec<f64>> {
        let cost = rates.cpu_seconds / rates.bytes.max(1.0) * 1e9;
        let figures = match self {
            Self::Latency(_) => returned,
            Self::Bulk => vec![rates.bytes * 8e-9, cost],
            Self::Rate(size) => vec![rates.bytes / size as f64, cost],
        };
        ensure!(figures.len() == self.metrics().len(), "no round trip was completed");
        Ok(figures)
    }

    pub(crate) fn run(self, side: &Side, pipe: &mut impl Pipe) -> Result<Vec<f64>> {
        match (self, side.node) {
            (Self::Latency(size), 0) => return ping(side, pipe, size),
            (Self::Latency(size), _) => pong(side, pipe, size)?,
            (Self::Bulk, 0) => pour(side, pipe, Pattern::LONGEST)?,
            (Self::Rate(size), 0) => pour(side, pipe, size)?,
            (Self::Bulk | Self::Rate(_), _) => drain(side, pipe)?,
        }
        Ok(Vec::new())
    }
}

fn pour(side: &Side, pipe: &mut impl Pipe, size: usize) -> Result<()> {
    let mut offsets = (0..).step_by(size).take_while(|_| !side.is_stopped());
    offsets.try_for_each(|offset| pipe.send(Pattern::piece(offset, size)))
}

fn drain(side: &Side, pipe: &mut impl Pipe) -> Result<()> {
    let mut total = 0;
    while !side.is_stopped() {
        total += receive(pipe)?;
        side.shared.goodput.0.store(total, Relaxed);
    }
    Ok(())
}

/// Returns how many bytes came.
#[inline]
fn receive(pipe: &mut impl Pipe) -> Result<u64> {
    let mut count = 0;
    pipe.receive(|offset, bytes| {
        count += bytes.len() as u64;
        Ok(Pattern::check(offset, bytes)?)
    })?;
    Ok(count)
}

/// Returns false if the trial stops first.
fn receive_message(side: &Side, pipe: &mut impl Pipe, size: usize) -> Result<bool> {
    let mut count = 0;
    while count < size as u64 && !side.is_stopped() {
        count += receive(pipe)?;
    }
    Ok(!side.is_stopped())
}

fn ping(side: &Side, pipe: &mut impl Pipe, size: usize) -> Result<Vec<f64>> {
    let mut nanoseconds = Histogram::<u64>::new_with_max(60_000_000_000, 3)?;
    for offset in (0..).step_by(size) {
        let start = Instant::now();
        let sent = pipe.send(Pattern::piece(offset, size));
        let answered = sent.and_then(|()| receive_message(side, pipe, size));
        if side.shared.over.load(Relaxed) || !answered? {
            break;
        }
        if side.shared.measuring.load(Relaxed) {
            nanoseconds.saturating_record(start.elapsed().as_nanos() as u64);
        }
    }
    let quantiles = QUANTILES.map(|quantile| nanoseconds.value_at_quantile(quantile) as f64 / 1e3);
    Ok(if nanoseconds.is_empty() { Vec::new() } else { quantiles.into() })
}

fn pong(side: &Side, pipe: &mut impl Pipe, size: usize) -> Result<()> {
    let mut offset = 0;
    while receive_message(side, pipe, size)? {
        pipe.send(Pattern::piece(offset, size))?;
        offset += size as u64;
        side.shared.goodput.0.store(offset, Relaxed);
    }
    Ok(())
}
