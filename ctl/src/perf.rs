//! `senicctl perf`: has the daemon load each path to a peer in turn, first at full rate and then at
//! half that rate, and shows what the path carried.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, bail};
use senic::Client;
use senic_ipc::admin::{Admin, MAX_LOAD_TIME};
use senic_ipc::control::{Reply, Request};
use senic_ipc::status::{Path, State, Status};

use crate::daemon::{self, Format};
use crate::units::{or_unknown, percent, rate, time};
use crate::{status, table};

const SHORTEST_LOAD: Duration = Duration::from_millis(100);
/// The pause between a path's two loads, to which four round trips are added.
const DRAIN_PAUSE: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    peer: String,
    /// How long to load each path, from 100ms to 10s; a load at half the rate follows, for half as
    /// long
    #[arg(short, long, default_value = "2s", value_parser = parse_load_time)]
    time: Duration,
    #[command(flatten)]
    format: Format,
}

fn parse_load_time(text: &str) -> anyhow::Result<Duration> {
    let time = Some(humantime::parse_duration(text)?);
    time.filter(|time| (SHORTEST_LOAD..=MAX_LOAD_TIME).contains(time)).context("it is 100ms to 10s")
}

/// The measurements of one path.
#[derive(serde::Serialize)]
struct PathResult {
    /// The path's statistics under full load.
    #[serde(flatten)]
    path: Path,
    /// The share of bytes lost at half the full rate. This tells a faulty link from congestion: a
    /// full queue on the way also drops packets, but not at half the rate.
    loss_at_half_rate: f64,
}

pub(crate) fn run(client: &Client, arguments: &Arguments) -> anyhow::Result<()> {
    let peer = &arguments.peer;
    // A ping waits for a peer that is still connecting, and its error says why a peer does not
    // connect.
    client.ask(&Request::Ping { peer: peer.clone() })?.reply()?;
    let Status { peers, .. } = daemon::fetch(client, &Request::Status)?;
    let paths = peers.into_iter().filter(|one| one.name == *peer).flat_map(|one| one.paths);
    let results =
        paths.map(|path| measure_path(client, arguments, path)).collect::<Result<Vec<_>, _>>()?;

    let out = &mut io::stdout().lock();
    if arguments.format.json {
        return Ok(writeln!(
            out,
            "{}",
            serde_json::json!({"version": 1, "peer": peer, "paths": results})
        )?);
    }
    let titles =
        ["rail", "address", "limit", "bit/s", "loss", "at half", "rtt", "window", "packet"];
    table::write(out, titles, 3, results.iter().map(row))?;
    for PathResult { mut path, loss_at_half_rate } in results {
        path.traffic.recent.loss = loss_at_half_rate;
        status::faults(&path).try_for_each(|fault| writeln!(out, "{fault}"))?;
    }
    Ok(())
}

/// Loads one path twice. A path that is down is returned unmeasured.
fn measure_path(
    client: &Client,
    Arguments { peer, time, .. }: &Arguments,
    path: Path,
) -> anyhow::Result<PathResult> {
    let load = |lasts: Duration, gap_ns| {
        let (peer, rail, to) = (peer.clone(), path.rail.clone(), (path.address, path.port).into());
        let lasts_ms = lasts.as_millis() as u64;
        let load = Admin::Load { peer, rail, worker: path.worker, to, lasts_ms, gap_ns };
        match client.ask(&Request::Admin(load))?.reply()? {
            (Reply::Loaded { path }, _) => Ok(*path),
            _ => bail!("senicd gave an unexpected reply"),
        }
    };
    if path.state == State::Down {
        return Ok(PathResult { path, loss_at_half_rate: 0.0 });
    }
    let full = load(*time, 0)?;
    // The full load's last losses must not be counted against the load at half the rate.
    std::thread::sleep(DRAIN_PAUSE + 4 * Duration::from_micros(full.rtt_us.p99 as u64));
    // Twice the time that one packet took at the full rate.
    let gap_ns = 2.0 * 8e3 * full.packet_size as f64 / full.traffic.recent.tx_mbit_s;
    Ok(PathResult {
        loss_at_half_rate: load(*time / 2, gap_ns as u64)?.traffic.recent.loss,
        path: full,
    })
}

fn row(PathResult { path, loss_at_half_rate }: &PathResult) -> [String; 9] {
    let recent = path.traffic.recent;
    [
        path.rail.clone(),
        path.address.to_string(),
        if path.state == State::Up { path.limit.clone() } else { "down".into() },
        rate(recent.tx_mbit_s),
        percent(recent.loss),
        percent(*loss_at_half_rate),
        or_unknown(recent.rtt_us, time),
        status::window(path),
        path.packet_size.to_string(),
    ]
}
