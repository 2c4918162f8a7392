//! iperf3, with one TCP stream from node 0 to node 1.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use senic_lab::Lab;

use crate::cpu::busy_seconds;
use crate::trial::Rates;

/// Runs iperf3 over the first rail.
pub(crate) fn run(lab: &Lab, cores: [usize; 2], time: Duration) -> Result<Rates> {
    run_to(lab, cores, lab.nodes[1].addresses[0], time)
}

/// Runs iperf3 to this address of node 1. iperf3 takes whole seconds, so `time` is rounded down, to
/// no less than one second.
pub(crate) fn run_to(
    lab: &Lab,
    cores: [usize; 2],
    address: IpAddr,
    time: Duration,
) -> Result<Rates> {
    let _server =
        lab.nodes[1].serve(&format!("taskset -c {} iperf3 --server --one-off", cores[1]), 5201)?;
    let client = format!(
        "taskset -c {} iperf3 --json --client {address} --time {}",
        cores[0],
        time.as_secs().max(1)
    );
    let (before, start) = (busy_seconds(Some(&cores))?, Instant::now());
    let report: serde_json::Value = serde_json::from_str(&lab.nodes[0].namespace()?.sh(&client)?)?;
    let cpu_seconds = (busy_seconds(Some(&cores))? - before) / start.elapsed().as_secs_f64();
    let bits = report["end"]["sum_received"]["bits_per_second"].as_f64();
    Ok(Rates { bytes: bits.context("iperf3 gave no rate")? / 8.0, cpu_seconds })
}
