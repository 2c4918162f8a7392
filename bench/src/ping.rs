//! ICMP echo requests, from `ping`.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use senic_lab::Namespace;

/// The time between two echo requests, in milliseconds.
const INTERVAL_MS: u32 = 5;

/// What became of a series of echo requests.
pub(crate) struct Pings {
    /// The median round trip, in microseconds.
    pub(crate) median_us: f64,
    /// The percentage of requests that got no reply.
    pub(crate) lost_percent: f64,
}

impl Pings {
    /// Pings `address` from a core of `namespace`, for `time` or longer. Fails if no reply came.
    pub(crate) fn send(
        namespace: &Namespace,
        core: usize,
        address: IpAddr,
        time: Duration,
    ) -> Result<Self> {
        let (count, interval) = ((time / INTERVAL_MS).as_millis(), f64::from(INTERVAL_MS) / 1e3);
        let output =
            namespace.sh(&format!("taskset -c {core} ping -c {count} -i {interval} {address}"))?;
        let mut times: Vec<f64> = output
            .split_whitespace()
            .filter_map(|word| word.strip_prefix("time=")?.parse().ok())
            .collect();
        times.sort_by(f64::total_cmp);
        Ok(Self {
            median_us: times.get(times.len() / 2).context("no ping came back")? * 1e3,
            lost_percent: 100.0 * (1.0 - times.len() as f64 / count as f64),
        })
    }
}
